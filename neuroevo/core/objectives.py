"""The objectives and constraints of a run, and the Pareto front that they define."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import moocore
import numpy as np

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.constraints import Constraint, parse_constraints
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.records import DEFAULT_METRIC, REPEATED_LOSS, CompletedTrial

#: The objectives that describe a network. All others are metrics of its predictions.
NETWORK_PROPERTIES = ("params", "flops", "connections", "weight_norm", "latency", *REGISTRY["cost"])
_MAX_SMOOTH_LOSS_RATIO = 1.15


def list_quantity_names() -> tuple[str, ...]:
    """Return the names that an objective or a constraint of a network search may use."""
    return (*REGISTRY["objective"], *NETWORK_PROPERTIES)


@dataclass(frozen=True)
class ObjectiveSet:
    """The quantities that a run minimizes, and its constraints."""

    objectives: tuple[str, ...]
    constraints: tuple[Constraint, ...] = ()
    primary: str = DEFAULT_METRIC  #: The objective that is a trial's `loss`.
    log_scale: bool = True  #: True for networks. False for a user's function, which may be negative.
    reported_metrics: Sequence[str] = ()  #: Further metrics that the front displays.
    target_names: Sequence[str] = ()  #: Regression targets that share a standardized error and each report an RMSE.

    @classmethod
    def parse(cls, objectives: Sequence[str], constraints: Sequence[str] = ()) -> "ObjectiveSet":
        """Return the objective set of a network search. The first metric in `objectives` is the primary one."""
        names = [name if name in list_quantity_names() else name.lower().replace("-", "_") for name in objectives]
        for name in names:
            if name not in list_quantity_names():
                raise make_unknown_name_error("objective", name, list_quantity_names())
        if not (metric_names := [name for name in names if name not in NETWORK_PROPERTIES]):
            raise InputError("The objectives must include 'error' or another prediction metric to train for.")
        return cls(tuple(dict.fromkeys(names)), parse_constraints(constraints, list_quantity_names()), metric_names[0])

    def to_json(self) -> dict[str, object]:
        """Return the manifest's `goal`. Its keys are part of the run format."""
        return {
            "objectives": self.objectives,
            "limits": [str(constraint) for constraint in self.constraints],
            "lead": self.primary,
            "logarithmic": self.log_scale,
            "reported": self.reported_metrics,
            **({"targets": self.target_names} if self.target_names else {}),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ObjectiveSet":
        """Invert `to_json`. Names are not validated, so a run opens without the plugin that defined them."""
        return cls(
            objectives=tuple(stored["objectives"]),
            constraints=parse_constraints(stored["limits"], None),
            primary=stored["lead"],
            log_scale=stored["logarithmic"],
            reported_metrics=stored["reported"],
            target_names=stored.get("targets", ()),
        )

    @property
    def secondary(self) -> tuple[str, ...]:
        """The objectives other than the primary one."""
        return tuple(name for name in self.objectives if name != self.primary)

    @property
    def sort_key(self) -> str:
        """The name of the quantity by which a front is sorted."""
        return "params" if self.log_scale else (*self.secondary, self.primary)[0]

    @property
    def size_tradeoff(self) -> "ObjectiveSet":
        """The same objectives without constraints, and with `params` if there is no secondary objective."""
        return ObjectiveSet((self.primary, *(self.secondary or ("params",))), primary=self.primary)

    @property
    def required_names(self) -> tuple[str, ...]:
        """The quantities that every trial must report, the primary objective first."""
        constrained_names = (constraint.name for constraint in self.constraints)
        return tuple(dict.fromkeys((self.primary, *self.objectives, *constrained_names)))

    def compute_violation(self, values: Mapping[str, float]) -> float:
        """Return the total violation of the constraints whose quantity is in `values`, which may be only costs."""
        return sum(constraint.compute_violation(values) for constraint in self.constraints if constraint.name in values)

    def get_points(self, trials: Sequence[CompletedTrial]) -> np.ndarray:
        """Return a matrix with one row for each trial and one column for each objective."""
        rows = [[completed.values[name] for name in self.objectives] for completed in trials]
        return np.array(rows, dtype=float).reshape(len(trials), len(self.objectives))

    def scale_points(self, points: np.ndarray) -> np.ndarray:
        """Return `points` in the space used for distances: with `log_scale`, equal ratios are equal distances."""
        if not self.log_scale:
            return points
        # Zero is replaced by half the smallest positive value of its column.
        floor = np.where(points > 0, points, np.inf).min(axis=0, initial=np.inf) / 2
        log_points = np.log(np.maximum(points, np.where(np.isfinite(floor), floor, 1)))
        return np.where((points < 0).any(axis=0), points, log_points)

    def get_scaled_points(self, trials: Sequence[CompletedTrial]) -> np.ndarray:
        """Return the objective values of `trials`, transformed by `scale_points`."""
        return self.scale_points(self.get_points(trials))

    def compute_front(self, trials: Iterable[CompletedTrial]) -> list[CompletedTrial]:
        """Return the non-dominated feasible trials by `sort_key`; if none is feasible, those of least violation."""
        return self.compute_archive(trials)[0]

    def compute_archive(self, trials: Iterable[CompletedTrial]) -> tuple[list[CompletedTrial], list[CompletedTrial]]:
        """Return the front, and the trials that must be retained to update it with further results.

        Once there are cross-validated trials, only those that are non-dominated by their cross-validation loss, and
        later trials, are eligible. A validation loss that is low by chance therefore cannot displace them.
        """
        # Of trials with equal objectives, only the smallest, and then the earliest, is kept.
        ordered = sorted(trials, key=lambda completed: (completed.values.get(self.sort_key, 0), completed.id))
        if not ordered:
            return [], []
        first_id = max((completed.id for completed in ordered if completed.result.supersedes), default=0)
        ordered = [completed for completed in ordered if completed.id >= first_id]
        violations = [self.compute_violation(completed.values) for completed in ordered]
        min_violation = min(violations)
        ordered = [
            completed for completed, violation in zip(ordered, violations, strict=True) if violation == min_violation
        ]
        confirmed: dict[int, CompletedTrial] = {}
        if cross_validated := [
            completed for completed in ordered if completed.result.cross_validation_loss is not None
        ]:
            points = self.get_points(cross_validated)
            points[:, self.objectives.index(self.primary)] = [
                completed.result.cross_validation_loss for completed in cross_validated
            ]
            confirmed = {completed.id: completed for completed in _filter_nondominated(cross_validated, points)}
            last_id = max(completed.id for completed in cross_validated)
            ordered = [completed for completed in ordered if completed.id in confirmed or completed.id > last_id]
        if reference := self._find_repeated_rows_reference(ordered):
            confirmed[reference.id], max_smooth_loss = reference, _MAX_SMOOTH_LOSS_RATIO * reference.smooth_loss
            ordered = [each for each in ordered if each.loss > reference.loss or each.smooth_loss <= max_smooth_loss]
        front = _filter_nondominated(ordered, self.get_points(ordered))
        retained = list(({completed.id: completed for completed in front} | confirmed).values())
        return self._drop_latency_duplicates(front), retained

    def _find_repeated_rows_reference(self, trials: Sequence[CompletedTrial]) -> CompletedTrial | None:
        """Return the trial with the lowest smooth loss if the table has repeated rows, unless its error is constrained.

        Validation rows cannot show which models fit such rows. A model whose smooth loss is much higher must therefore
        not displace this one by an equal or lower validation error.
        """
        if self.primary != DEFAULT_METRIC or any(constraint.name == self.primary for constraint in self.constraints):
            return None
        measured = (completed for completed in trials if REPEATED_LOSS in completed.result.metrics)
        return min(measured, key=lambda completed: completed.smooth_loss, default=None)

    def _drop_latency_duplicates(self, front: list[CompletedTrial]) -> list[CompletedTrial]:
        """Compare the trials of one architecture by the other objectives only: their latency differences are noise."""
        if not self.log_scale or "latency" not in self.objectives:
            return front
        kept_ids: set[int] = set()
        for architecture in {completed.architecture for completed in front}:
            group = [completed for completed in front if completed.architecture == architecture]
            points = np.delete(self.get_points(group), self.objectives.index("latency"), axis=1)
            kept_ids.update(completed.id for completed in _filter_nondominated(group, points))
        return [completed for completed in front if completed.id in kept_ids]


def _filter_nondominated(trials: Sequence[CompletedTrial], points: np.ndarray) -> list[CompletedTrial]:
    points, first_indices = np.unique(points, axis=0, return_index=True)
    kept_indices = first_indices[moocore.is_nondominated(points)] if points.shape[1] > 1 else first_indices[:1]
    return [trials[index] for index in sorted(kept_indices)]
