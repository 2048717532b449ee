"""The history of a run's Pareto front, and the hypervolume indicator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import moocore
import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import CompletedTrial
from neuroevo.results.selection import normalize_min_max
from neuroevo.storage.run_state import RunState

# The default reference point lies this far beyond the worst values, so that extreme points contribute volume.
_REFERENCE_MARGIN = 0.1


@dataclass(frozen=True)
class FrontSnapshot:
    """The Pareto front after a run had used `seconds` and `evaluations`."""

    seconds: float
    evaluations: int
    front: list[CompletedTrial]

    @property
    def best_trial(self) -> CompletedTrial:
        """The trial on the front with the lowest loss."""
        return min(self.front, key=lambda trial: trial.loss)


def compute_front_snapshots(state: RunState, objectives: ObjectiveSet, counts_candidates: bool) -> list[FrontSnapshot]:
    """Return a snapshot for each change of the front, starting with the first feasible trial.

    An evaluation is a new candidate if `counts_candidates` is true, and otherwise a call of the objective.
    """
    archive, evaluation_count, snapshots = ParetoArchive(objectives), 0, list[FrontSnapshot]()
    for job_id, results in state.results.items():
        previous_front = archive.front
        new_count = sum(state.trials[result.trial_id].is_new_candidate for result in results)
        evaluation_count += new_count if counts_candidates else sum(result.evaluation_count for result in results)
        archive.add_trials(state.jobs[job_id].get_completed_trials(results))
        front = archive.front
        has_changed = front is not previous_front and [t.id for t in front] != [t.id for t in previous_front]
        if has_changed and not objectives.compute_violation(front[0].values):
            snapshots.append(FrontSnapshot(state.end_times[job_id], evaluation_count, front))
    return snapshots


def compute_hypervolumes(
    objectives: ObjectiveSet, fronts: Sequence[Sequence[CompletedTrial]], reference: Mapping[str, float] | None
) -> list[float]:
    """Return each front's hypervolume up to the point `reference`, in the objectives' units.

    Without `reference`, it is a fraction of the bounding box of all `fronts`, on the objectives' scaled axes.
    """
    if reference is not None and set(reference) != set(objectives.objectives):
        raise InputError(f"The reference needs a value for each objective: {', '.join(objectives.objectives)}.")
    if not fronts:
        return []
    points = np.concatenate([objectives.get_points(front) for front in fronts])
    if reference is None:
        points = normalize_min_max(objectives.scale_points(points)) / (1 + _REFERENCE_MARGIN)
    reference_point = [1 if reference is None else reference[name] for name in objectives.objectives]
    points_by_front = np.split(points, np.cumsum([len(front) for front in fronts])[:-1])
    return [float(moocore.hypervolume(front_points, reference_point)) for front_points in points_by_front]
