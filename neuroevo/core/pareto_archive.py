"""An incrementally updated Pareto front."""

import operator
from collections.abc import Sequence

from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import REPEATED_LOSS, CompletedTrial


class ParetoArchive:
    """Maintains the result of `ObjectiveSet.compute_archive` as trials complete."""

    def __init__(self, objectives: ObjectiveSet) -> None:
        self._objectives = objectives
        self.front: list[CompletedTrial] = []
        self.retained: list[CompletedTrial] = []  #: The trials that are needed to update the front.
        self._feasible_points: list[list[float]] = []

    def add_trials(self, trials: Sequence[CompletedTrial]) -> None:
        """Update the front. Late in a run most trials are dominated, which is much faster to test than to sort."""
        if not all(map(self._is_dominated, trials)):
            self.front, self.retained = self._objectives.compute_archive([*self.retained, *trials])
            feasible = (
                completed for completed in self.front if not self._objectives.compute_violation(completed.values)
            )
            self._feasible_points = list(map(self._get_point, feasible))

    def _get_point(self, completed: CompletedTrial) -> list[float]:
        return [completed.values[name] for name in self._objectives.objectives]

    def _is_dominated(self, completed: CompletedTrial) -> bool:
        point = self._get_point(completed)
        is_dominated = any(other != point and all(map(operator.le, other, point)) for other in self._feasible_points)
        result = completed.result
        may_displace = result.cross_validation_loss is not None or result.supersedes or REPEATED_LOSS in result.metrics
        return is_dominated and not may_displace
