"""Early stopping by asynchronous successive halving (ASHA; Li et al. 2020), with Pareto dominance as the ranking.

Every candidate starts with one short trial in rung 0. It is stopped once another candidate in the same rung has a
lower loss at the same or a lower cost, so a small network never competes with a large one. Of the others, a limited
number are promoted to a longer trial in the next rung.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import CompletedTrial, Trial

RUNG_STEP_MULTIPLIER = 3  #: A trial has this many times the steps of one in the rung below.
_MAX_RUNG = 5
_REDUCTION_FACTOR = 4  # A rung promotes at most one trial for this many results.


class AshaScheduler:
    """Tracks the non-dominated trials of each rung, and decides which of them may be promoted."""

    def __init__(self, goal: ObjectiveSet) -> None:
        self._goal = goal
        self._rung_archives: defaultdict[int, ParetoArchive] = defaultdict(lambda: ParetoArchive(goal.size_tradeoff))
        self._promotion_counts = Counter[int]()  #: By destination rung.
        self._result_counts = Counter[int]()  #: By rung.
        self._ineligible_ids: set[int] = set()  #: Trials that were already continued, or did not lower their loss.

    def record_submission(self, trial: Trial) -> None:
        """Count a promotion, and make the trial that `trial` continues ineligible for another one."""
        if trial.purpose != "new" and trial.warm_start_id is not None:
            self._ineligible_ids.add(trial.warm_start_id)
        if trial.purpose == "promoted":
            self._promotion_counts[trial.rung] += 1

    def record_results(self, completed_trials: Sequence[CompletedTrial], improved_ids: set[int]) -> None:
        """Add one job's trials, which all have the same rung. Only those in `improved_ids` can be promoted."""
        if completed_trials and completed_trials[0].trial.purpose in ("new", "promoted"):
            rung = completed_trials[0].trial.rung
            self._result_counts[rung] += len(completed_trials)
            self._rung_archives[rung].add_trials(completed_trials)
            self._ineligible_ids |= {completed.id for completed in completed_trials} - improved_ids

    def get_promotable_ids(self) -> set[int]:
        """Return the ids of the trials that may still be promoted, in any rung."""
        return {completed.id for rung in range(_MAX_RUNG) for completed in self._get_promotable_trials(rung)}

    def iterate_due_promotions(self, front: Sequence[CompletedTrial]) -> Iterator[tuple[list[CompletedTrial], int]]:
        """Yield (promotable trials, maximum number to promote) for each rung that may promote, highest rung first.

        The trials are sorted by their distance from `front`, nearest first.
        """
        for rung in reversed(range(_MAX_RUNG)):
            max_count = self._result_counts[rung] // _REDUCTION_FACTOR - self._promotion_counts[rung + 1]
            if max_count > 0:
                promotable = self._get_promotable_trials(rung)
                yield sorted(promotable, key=lambda completed: self._compute_sort_key(completed, front)), max_count

    def _get_promotable_trials(self, rung: int) -> list[CompletedTrial]:
        return [completed for completed in self._rung_archives[rung].front if completed.id not in self._ineligible_ids]

    def _compute_sort_key(self, completed: CompletedTrial, front: Sequence[CompletedTrial]) -> tuple[float, float]:
        """Return the loss divided by the front's lowest loss at no higher cost, then the loss itself to break ties."""
        cost_names, values = self._goal.secondary, completed.values
        losses = (other.loss for other in front if all(other.values[name] <= values[name] for name in cost_names))
        return (completed.loss + 1e-12) / (min(losses, default=completed.loss) + 1e-12), completed.loss
