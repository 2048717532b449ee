"""Computes, for a report, the diagnostics that a run has not stored, by reading its data again."""

import warnings
from collections.abc import Mapping

from neuroevo.core.errors import InputError
from neuroevo.core.records import CompletedTrial
from neuroevo.results.run import Run

type _DiagnosticsById = dict[int, Mapping[str, object]]


def compute_missing_diagnostics(run: Run, data: object = None) -> _DiagnosticsById:
    """Return, by trial id, the diagnostics of the front's models that have none stored.

    They use the validation split, since an unfinished run must not see its test split. `data` defaults to the run's
    recorded source. If that is unreadable or has changed, this warns; for explicit `data` it raises InputError.
    """
    test_scores = run.read_full_state().test_scores
    trials = [model for model in run.get_front_trials() if "diagnosis" not in test_scores.get(model.id, {})]
    source, test_source = run.manifest.get("sources", (None, None))
    if not trials or not run.view.has_diagnostics or (data is None and source is None):
        return {}
    try:
        return _compute_validation_diagnostics(run, trials, source if data is None else data, test_source)
    except InputError as error:
        if data is not None:
            raise
        warnings.warn(f"The report lacks the models' errors and inputs. {error}", stacklevel=1)
        return {}


def _compute_validation_diagnostics(
    run: Run, trials: list[CompletedTrial], source: object, test_source: object
) -> _DiagnosticsById:
    import torch

    from neuroevo.data.prepare import prepare_data
    from neuroevo.kernels.device_data import DeviceData, compute_outputs
    from neuroevo.kernels.pointwise_conv import subsample_pointwise_convolutions
    from neuroevo.problems.diagnostics import compute_diagnostics
    from neuroevo.problems.supervised import read_stored_data
    from neuroevo.results.model import Model

    stored = read_stored_data(run.path)
    assert stored is not None
    prepared = prepare_data(source, test_source, stored.settings, stored)
    if prepared.digest != run.manifest["digest"]:
        raise InputError("The data is not what the run was given.")
    task = prepared.task
    diagnostics: _DiagnosticsById = {}
    inputs = DeviceData(task.splits["val"].x, task.normalization, torch.device("cpu"))
    for completed in trials:  # Unlike those of `pick`, these modules take all the columns.
        model = Model.from_trial(completed, {}, run.manifest, run.view.directory.read_weights(completed.id))
        module = subsample_pointwise_convolutions(model.module)
        diagnostics[completed.id] = compute_diagnostics(
            module, inputs, task.decode_outputs(compute_outputs(module, inputs)), task, "val"
        )
    return diagnostics
