"""Comparison of several runs at an equal cost in seconds or evaluations."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.records import CompletedTrial
from neuroevo.core.registry import list_entries
from neuroevo.results.run import Run
from neuroevo.results.timeline import FrontSnapshot, compute_hypervolumes

COST_UNITS = ("seconds", "evaluations")
_FULL_BUDGET_FRACTION = 0.9


@dataclass(frozen=True)
class Comparison:
    """The result of `ne.compare`: each run's state at a common cost."""

    by: str  #: The unit of `cost`: "seconds" or "evaluations".
    cost: float  #: The lowest total cost of any run. Every run is truncated to it.
    runs: pd.DataFrame  #: One row per run.
    methods: pd.DataFrame  #: Medians over runs that differ only in their seed. Empty if there are no such runs.
    front: pd.DataFrame  #: The Pareto front of all the runs' models at `cost`.


def compare_runs(runs: Sequence[Run], by: str | None = None) -> Comparison:
    """Truncate `runs` to the lowest cost that any of them spent, and tabulate their results.

    `by` defaults to "seconds" if any run has a time budget, and otherwise to "evaluations".
    """
    _validate_comparable(runs)
    statuses = [run.status() for run in runs]
    by = by or ("evaluations" if all(status["budget_seconds"] is None for status in statuses) else "seconds")
    if by not in COST_UNITS:
        raise make_unknown_name_error("cost", by, COST_UNITS)
    if by == "evaluations" and len({run.counts_candidates for run in runs}) > 1:
        raise InputError("Evaluations are candidates in some runs and objective calls in others. Pass --by seconds.")
    run_costs = [_get_total_cost(status[by], status[f"budget_{by}"], status["state"]) for status in statuses]
    common_cost, objectives = min(run_costs), runs[0].objectives
    snapshots = [
        _get_snapshot_at_cost(run, by, common_cost, use_full_run=run_cost == common_cost)
        for run, run_cost in zip(runs, run_costs, strict=True)
    ]
    volumes = compute_hypervolumes(objectives, [snapshot.front for snapshot in snapshots], None)
    run_names = _get_run_names(runs)
    loss_column = runs[0].view.best_loss_column
    rows = [
        {
            "run": name,
            "method": method,
            "seed": run.settings["seed"],
            by: run_cost,
            loss_column: snapshot.best_trial.loss,
        }
        | {"its_test_error": run.get_model_rows([snapshot.best_trial])[0].get("test_error"), "hypervolume": volume}
        for run, name, method, run_cost, snapshot, volume in zip(
            runs, run_names, _get_method_labels(runs), run_costs, snapshots, volumes, strict=True
        )
    ]
    table = pd.DataFrame(rows).astype({"its_test_error": float})
    merged_front = _merge_fronts(runs, run_names, snapshots)
    return Comparison(by, common_cost, table, _summarize_methods(table, loss_column), merged_front)


def _validate_comparable(runs: Sequence[Run]) -> None:
    if len({run.path for run in runs}) < max(len(runs), 2):
        raise InputError("Pass two or more distinct runs to compare.")
    first = runs[0]
    for run in runs[1:]:
        pair = f"{first.path} and {run.path}"
        identity = run.view.get_comparison_identity()
        for description, expected in first.view.get_comparison_identity().items():
            if identity.get(description) != expected:
                raise InputError(f"{pair} have different {description}, so their errors are not comparable.")
        if first.objectives.target_names != run.objectives.target_names:
            raise InputError(f"Only one of {pair} standardizes the error of its targets.")
        has_objectives = {*first.objectives.objectives} <= {*run.objectives.required_names, "params", "flops"}
        if not has_objectives or run.objectives.primary != first.objectives.primary:
            raise InputError(f"{run.path} lacks objectives of the first run: {', '.join(first.objectives.objectives)}.")


def _get_total_cost(spent: float, budget: float | None, state: str) -> float:
    """Return `budget` for a finished run that used nearly all of it, and otherwise `spent`.

    Runs with the same budget end at slightly different costs, which must not truncate their last trials.
    """
    return budget if state == "finished" and budget and spent >= _FULL_BUDGET_FRACTION * budget else spent


def _get_snapshot_at_cost(run: Run, by: str, cost: float, use_full_run: bool) -> FrontSnapshot:
    snapshots = [
        snapshot for snapshot in run.compute_front_snapshots() if use_full_run or getattr(snapshot, by) <= cost
    ]
    if not snapshots:
        raise InputError(f"{run.path} had no feasible model after {cost:,.4g} {by}, the lowest cost of these runs.")
    return snapshots[-1]


def _get_run_names(runs: Sequence[Run]) -> list[str]:
    """Return the directory names if they are unique, and otherwise the full paths."""
    names = [run.path.name for run in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run in runs]


def _get_method_labels(runs: Sequence[Run]) -> list[str]:
    """Return a label per run. Runs that differ only in their seed get the same label."""
    pipelines = [run.settings["stage"] for run in runs]
    descriptions = [run.settings["description"] for run in runs]
    if len(set(descriptions)) > 1 or len({tuple(stage["kind"] for stage in stages) for stages in pipelines}) > 1:
        return _label_by_pipeline(pipelines, descriptions)
    return _label_by_settings(pipelines)


def _label_by_pipeline(pipelines: Sequence[Sequence[Mapping[str, object]]], descriptions: Sequence[str]) -> list[str]:
    """Label each run with its registered pipeline's name, or else its stages. Variants of one label are numbered."""
    registered_names = {entry["description"]: entry["name"] for entry in list_entries() if entry["kind"] == "pipeline"}
    labels = [
        registered_names.get(description) or " > ".join(map(_get_stage_label, stages))
        for description, stages in zip(descriptions, pipelines, strict=True)
    ]
    labeled_configs = list(zip(labels, map(json.dumps, pipelines), strict=True))
    variants = {label: sorted({config for other, config in labeled_configs if other == label}) for label in labels}
    return [
        f"{label} ({index + 1})" if (index := variants[label].index(config)) else label
        for label, config in labeled_configs
    ]


def _label_by_settings(pipelines: Sequence[Sequence[Mapping[str, object]]]) -> list[str]:
    """Label each run with the stage settings whose values differ between the runs."""
    configs = [
        {(index, name): value for index, stage in enumerate(stages) for name, value in stage.items()}
        for stages in pipelines
    ]
    all_keys = dict.fromkeys(key for config in configs for key in config)
    varying_keys = [key for key in all_keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    return [", ".join(f"{key[1]}={config.get(key)}" for key in varying_keys) or "same settings" for config in configs]


def _get_stage_label(stage: Mapping[str, object]) -> str:
    return str(stage.get("method") or stage.get("strategy") or stage["kind"])


def _summarize_methods(table: pd.DataFrame, loss_column: str) -> pd.DataFrame:
    """Return each method's medians over seeds, highest hypervolume first.

    `p` is from a two-sided Mann-Whitney U test of a method's hypervolumes against the first method's.
    """
    groups = table.groupby("method", sort=False)
    if groups.ngroups == len(table):
        return pd.DataFrame()
    from scipy.stats import mannwhitneyu

    medians = groups[[loss_column, "its_test_error", "hypervolume"]].median().add_prefix("median_")
    medians = medians.sort_values("median_hypervolume", ascending=False)
    best_volumes, *other_volumes = (groups.get_group(method)["hypervolume"] for method in medians.index)
    medians.insert(0, "runs", groups.size())
    p_values = [None, *(mannwhitneyu(best_volumes, volumes).pvalue for volumes in other_volumes)]
    return medians.assign(p=p_values).reset_index()


def _merge_fronts(runs: Sequence[Run], run_names: Sequence[str], snapshots: Sequence[FrontSnapshot]) -> pd.DataFrame:
    entries = [
        (run, name, completed)
        for run, name, snapshot in zip(runs, run_names, snapshots, strict=True)
        for completed in snapshot.front
    ]
    # Trial ids are unique only within a run, so each is replaced by its index in `entries`.
    renumbered = [
        CompletedTrial(replace(completed.trial, id=index), replace(completed.result, cross_validation_loss=None))
        for index, (_, _, completed) in enumerate(entries)
    ]
    front = (
        entries[completed.id] for completed in replace(runs[0].objectives, constraints=()).compute_front(renumbered)
    )
    return pd.DataFrame([{"run": name} | run.get_model_rows([completed])[0] for run, name, completed in front])
