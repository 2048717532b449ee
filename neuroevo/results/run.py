"""`Run`, the user's read-only interface to a run directory. Only the methods that need pandas or torch import them."""

from __future__ import annotations

import html
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuroevo.core.constraints import parse_constraints
from neuroevo.core.errors import InputError, NoCandidateError, make_unknown_name_error
from neuroevo.core.objectives import NETWORK_PROPERTIES
from neuroevo.core.records import CompletedTrial
from neuroevo.results.files import list_run_inputs
from neuroevo.results.selection import (
    select_by_rule,
    select_by_weights,
    select_ensemble_members,
    select_smallest_within,
)
from neuroevo.results.timeline import FrontSnapshot, compute_front_snapshots, compute_hypervolumes
from neuroevo.results.views import Row, UserCode, create_view
from neuroevo.storage.run_directory import RunDirectory
from neuroevo.storage.run_state import RunState
from neuroevo.storage.schema import JsonObject

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from plotly.graph_objects import Figure

Where = str | Iterable[str] | None
Tolerance = float | str | None
Weights = Mapping[str, float] | str | None


class Run:
    """The results of a finished, interrupted or running run. `ne.load` and the search functions return one.

    Each method reads the run directory again, so a run can be monitored while it is in progress.

    Args:
        path: The run directory.
        user_code: The module or genome decoder that the directory does not store.

    Attributes:
        path: The absolute path of the run directory.
        manifest: The contents of its run.json.

    Raises:
        InputError: If `path` is not a run directory, or its run.json is corrupt or of a newer format.
    """

    def __init__(self, path: str | os.PathLike[str], user_code: UserCode | None = None) -> None:
        self.original_path, self.path = Path(path), Path(path).expanduser().absolute()
        self._full_directory = RunDirectory(self.path)  # Replays the whole journal, so it has every trial.
        self.manifest = self._full_directory.read_manifest()
        self._directory = RunDirectory(self.path).load_snapshot()  # Replays only the events after the snapshot.
        self.view = create_view(self._directory, user_code)  #: What depends on the kind of problem.
        if damage := self._directory.find_journal_damage():
            warnings.warn(f"Some models may be absent. {damage}", stacklevel=3)
        #: The files that no output of this run may replace.
        self.input_paths = list_run_inputs(self.path, self.manifest)
        self.objectives = self.view.objectives

    @property
    def front_columns(self) -> list[str]:
        """The names of the front's columns, in order."""
        return self.view.get_front_columns(self._is_cross_validated)

    @property
    def _is_cross_validated(self) -> bool:
        return any(
            completed.trial.purpose == "cross-validation" for completed in self._directory.state.completed_trials
        )

    @property
    def settings(self) -> JsonObject:
        """The pipeline configuration that the run was launched with."""
        return self.manifest["settings"]

    @property
    def evaluations(self) -> int:
        """The number of evaluations so far: distinct candidates if `counts_candidates`, else objective calls."""
        state = self._directory.read_journal()
        return state.completed_count + state.failed_count if self.counts_candidates else state.evaluation_count

    @property
    def counts_candidates(self) -> bool:
        """Whether an evaluation is one candidate, as opposed to one call of a weight optimizer's objective."""
        return any(stage["kind"] in ("search", "minimize", "gan") for stage in self.settings["stage"])

    def status(self) -> Row:
        """Return the run's progress.

        Returns:
            A dictionary with these keys:

            - `state`: "running", "interrupted" or "finished".
            - `completed`, `failed`: the numbers of candidates that succeeded and that failed.
            - `evaluations`, `trials`, `seconds`: the totals so far. `busy_seconds` is summed over workers.
            - `budget_seconds`, `budget_evaluations`: the budget; None where there is no limit.
            - `front_size`: the number of models on the Pareto front.
            - `best_val_error`, or `best_<objective>` for `ne.minimize`: None while the front is empty.
            - `last_failure`: the reason of the latest failed trial, or None.
        """
        is_running = self._directory.has_driver()
        state = self._directory.read_journal()
        front = self.objectives.compute_front(self._directory.list_usable_trials())
        return {
            "state": "finished" if state.is_finished else "running" if is_running else "interrupted",
            "completed": state.completed_count,
            "failed": state.failed_count,
            "evaluations": self.evaluations,
            "trials": state.trial_count,
            "seconds": state.clock,
            "busy_seconds": round(state.busy_seconds, 3),
            "budget_seconds": state.budget.seconds,
            "budget_evaluations": state.budget.evaluations,
            "front_size": len(front),
            **self.view.summarize_best(front),
            "last_failure": state.failures[-1].failure if state.failures else None,
        }

    def get_front_rows(self, where: Where = None) -> list[Row]:
        """Return the rows of `front` as dictionaries, without importing pandas."""
        return self.get_model_rows(self.get_front_trials(where))

    def front(self, where: Where = None) -> pd.DataFrame:
        """Return the Pareto front: the models that no other model dominates.

        If no model satisfies the run's constraints, this warns and returns the nearest, with `feasible` False.

        Args:
            where: One or more constraints on the rows, such as "params<=5000".

        Returns:
            One row per model, smallest first. The test columns are empty until the run has finished.

        Raises:
            InputError: If `where` is malformed, or names an unknown or non-numeric column.
        """
        return self._create_frame(self.get_front_rows(where))

    def population(self) -> pd.DataFrame:
        """Return the last stage's final population, such as the elites of map-elites, with the columns of `front`.

        It is empty until the run has finished.
        """
        state = self._directory.read_journal()
        final_ids = set(state.stage_summaries[-1]["models"] if state.is_finished else ())
        final_trials = [completed for completed in state.completed_trials if completed.id in final_ids]
        return self._create_frame(self.get_model_rows(final_trials))

    def trials(self) -> pd.DataFrame:
        """Return every trial that has ended: each period of training, or each call of the user's function.

        Returns:
            One row per trial, in the order of ids. A failed trial has its reason in `failure`, and if it raised an
            exception, the `traceback`.
        """
        import pandas as pd

        state = self._full_directory.read_journal()
        entries = sorted(
            (result.trial_id, job_id, result) for job_id, results in state.results.items() for result in results
        )
        rows = [
            self.view.create_trial_row(state.trials[trial_id], result, state.jobs[job_id], state.end_times[job_id])
            for trial_id, job_id, result in entries
        ]
        frame = pd.DataFrame(rows)
        return frame.astype(self.view.get_column_dtypes(frame))

    def stages(self) -> pd.DataFrame:
        """Return one row per stage of a finished run: its models, and its best validation error before and after."""
        import pandas as pd

        return pd.DataFrame(self._directory.read_journal().stage_summaries)

    def rows(self, split: str) -> np.ndarray:
        """Return the zero-based indices of the data rows in a split.

        Args:
            split: "train", "val" or "test".

        Raises:
            InputError: If the run has no such split.
        """
        indices = self._directory.read_split_indices()
        if split not in indices:
            raise make_unknown_name_error("split", split, indices)
        return indices[split]

    def read_full_state(self) -> RunState:
        """Return the state that replaying the whole journal produces."""
        return self._full_directory.read_journal()

    def compute_front_snapshots(self) -> list[FrontSnapshot]:
        """Return the front at each time that it changed, oldest first."""
        return compute_front_snapshots(self.read_full_state(), self.objectives, self.counts_candidates)

    def hypervolume(self, reference: Mapping[str, float] | None = None) -> pd.DataFrame:
        """Return the front's hypervolume and lowest loss at each time that the front changed.

        Args:
            reference: The reference point: an upper bound for each objective, by name. By default the hypervolume is
                a fraction of the bounding box of all the run's fronts, with logarithmic axes for networks.

        Returns:
            The columns `seconds`, `evaluations`, `hypervolume` and `best`.

        Raises:
            InputError: If the names in `reference` are not the run's objectives.
        """
        import pandas as pd

        snapshots = self.compute_front_snapshots()
        volumes = compute_hypervolumes(self.objectives, [snapshot.front for snapshot in snapshots], reference)
        rows = [
            (snapshot.seconds, snapshot.evaluations, volume, snapshot.best_trial.loss)
            for snapshot, volume in zip(snapshots, volumes, strict=True)
        ]
        return pd.DataFrame(rows, columns=["seconds", "evaluations", "hypervolume", "best"])

    def plot(self, x: str | None = None, y: str | None = None) -> Figure:
        """Return a Plotly figure of the trials, the front and its knee point.

        Args:
            x: A column of `front`; by default the last secondary objective.
            y: A column of `front`; by default the primary objective.

        Raises:
            InputError: If `x` or `y` is not a column of the front.
        """
        from neuroevo.results.plot import plot_front

        front, (default_x, default_y) = self.front(), self.view.default_axes
        knee_id = self._select_trial("knee").id if len(front) else None
        return plot_front(front, self.trials(), knee_id, x or default_x, y or default_y, self.objectives.log_scale)

    def _select_trial(
        self, which: str | int | None, where: Where = None, within: Tolerance = None, weights: Weights = None
    ) -> CompletedTrial:
        """Return the trial that the arguments of `pick` select."""
        which = None if which == "smallest" and within is not None else which  # `within` implies "smallest".
        if sum(option is not None for option in (which, within, weights)) > 1:
            raise InputError("Give only one of a pick, a tolerance and weights.")
        if str(which).isdecimal():
            return self._find_stored_trial(int(str(which)))
        if not self._directory.list_usable_trials():
            raise NoCandidateError(f"The run in {self.path} has no trained model yet.")
        if not (trials := self.get_front_trials(where)):
            raise InputError(
                f"No model on the front meets {where if isinstance(where, str) else ' and '.join(where or ())}."
            )
        if within is not None:
            return select_smallest_within(trials, self.objectives, within)
        if weights is not None:
            return select_by_weights(trials, self.objectives, weights)
        return select_by_rule(trials, self.objectives, str(which or "best"))

    def pick(
        self, which: str | int | None = None, where: Where = None, *, within: Tolerance = None, weights: Weights = None
    ) -> Any:  # The class depends on the run's kind of problem; a union would make every caller narrow it.
        """Select and load one model.

        Args:
            which: "best" (the default), "knee", "smallest", "ensemble", or a trial id.
            where: One or more constraints on the models to select from, such as "params<=5000". An id ignores them.
            within: A relative tolerance, such as "5%". Selects the smallest model whose loss is within it of the best.
            weights: A weight per objective, such as `{"error": 3, "params": 1}`. Selects the model with the lowest
                weighted sum of normalized objectives.

        Returns:
            A `Model`; or for a run of `ne.evolve`, `ne.gan` or `ne.minimize`, an `Evolved`, `Generator` or `Candidate`.

        Raises:
            InputError: If an argument is invalid, more than one of `which`, `within` and `weights` is given, no model
                satisfies `where`, the model's weights are not stored, or the run's models cannot form an ensemble.
            NoCandidateError: If no trial has succeeded yet.
        """
        if (which, within, weights) == ("ensemble", None, None):
            return self.view.load_ensemble(lambda: self._select_ensemble_members(where))
        return self.view.load_model(self._select_trial(which, where, within, weights))

    def _select_ensemble_members(self, where: Where) -> list[CompletedTrial]:
        best, stored_ids = self._select_trial("best", where), self._directory.list_checkpoint_ids()
        feasible_trials = [
            completed
            for completed in self._directory.state.completed_trials
            if completed.id in stored_ids and not self.objectives.compute_violation(completed.values)
        ]
        return select_ensemble_members(best, self._filter_trials(feasible_trials, where))

    def get_model_rows(self, trials: Iterable[CompletedTrial]) -> list[Row]:
        """Return a row for each of `trials`, with the columns of the front."""
        self._directory.read_journal()
        return self.view.create_model_rows(trials, self._is_cross_validated)

    def _create_frame(self, rows: list[Row]) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame(rows, columns=self.front_columns)
        return frame.astype(self.view.get_column_dtypes(frame))

    def get_front_trials(self, where: Where = None) -> list[CompletedTrial]:
        """Return the trials of the front that satisfy `where`. Warn if none satisfies the run's constraints."""
        front = self.objectives.compute_front(self._directory.list_usable_trials())
        if front and self.objectives.compute_violation(front[0].values):
            constraints = " and ".join(map(str, self.objectives.constraints))
            warnings.warn(f"No model meets {constraints}. This is the nearest.", stacklevel=4)
        return self._filter_trials(front, where)

    def _filter_trials(self, trials: list[CompletedTrial], where: Where) -> list[CompletedTrial]:
        value_names = {name: None for completed in trials for name in completed.values}
        known_names = value_names or (*NETWORK_PROPERTIES, *self.objectives.required_names)
        column_names = (name for name in self.front_columns if name != "architecture")
        constraints = parse_constraints(where or (), [*known_names, *column_names])
        for constraint in constraints:
            if any(isinstance(completed.trial.genome.get(constraint.name), str | list) for completed in trials):
                raise InputError(f"{constraint.name!r} is not a number, so it cannot be compared with one.")
        pairs = zip(trials, self.get_model_rows(trials), strict=True)
        return [
            completed
            for completed, row in pairs
            if all(constraint.is_satisfied({**completed.values, **row}) for constraint in constraints)
        ]

    def _find_stored_trial(self, trial_id: int) -> CompletedTrial:
        has_weights = self.view.has_weights
        for completed in (self._directory if has_weights else self._full_directory).read_journal().completed_trials:
            if completed.id == trial_id and (not has_weights or trial_id in self._directory.list_checkpoint_ids()):
                return completed
        raise InputError(f"The run has no stored model with the id {trial_id}. Its front lists those that it has.")

    def _repr_html_(self) -> str:
        table = self.front().drop(columns="feasible").to_html(index=False, float_format="{:.4g}".format, na_rep="")
        return f"<p>{html.escape(repr(self))}</p>{table}"

    def __repr__(self) -> str:
        status = self.status()
        return f"Run({str(self.path)!r}, {status['state']}, {status['front_size']} models on the front)"
