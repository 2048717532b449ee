"""Selection of one trial from a Pareto front, or of the members of an ensemble."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial

_RULE_NAMES = ("best", "knee", "smallest", "ensemble")
_MAX_ENSEMBLE_SIZE = 5
_ENSEMBLE_TOLERANCE = 0.15  # Relative to the best loss.


def select_by_rule(front: Sequence[CompletedTrial], objectives: ObjectiveSet, rule: str) -> CompletedTrial:
    """Return the trial of `front` that `rule` selects: "best" (lowest loss), "smallest" or "knee"."""
    match rule:
        case "best":
            return min(front, key=lambda trial: trial.loss)
        case "smallest":
            return min(front, key=lambda trial: (trial.values.get(objectives.sort_key, 0), trial.loss))
        case "knee":
            return _minimize_weighted_sum(front, objectives, np.ones(len(objectives.objectives)))
    raise make_unknown_name_error("pick", rule, (*_RULE_NAMES, "a model's id"))


def select_ensemble_members(best: CompletedTrial, others: Sequence[CompletedTrial]) -> list[CompletedTrial]:
    """Return `best` and the trials with the next lowest losses within a tolerance, at most one per candidate.

    If `best` was cross-validated, only cross-validated trials are eligible. If it is an ensemble, it is alone.
    """
    if best.trial.purpose == "ensemble":
        return [best]
    members = {best.trial.candidate_id: best}
    max_loss = best.loss + _ENSEMBLE_TOLERANCE * abs(best.loss)
    for other in sorted(others, key=lambda trial: trial.loss):
        is_comparable = other.trial.fold_count or best.trial.purpose != "cross-validation"
        if (
            is_comparable
            and other.trial.purpose != "ensemble"
            and len(members) < _MAX_ENSEMBLE_SIZE
            and other.loss <= max_loss
        ):
            members.setdefault(other.trial.candidate_id, other)
    return list(members.values())


def select_smallest_within(
    front: Sequence[CompletedTrial], objectives: ObjectiveSet, tolerance: float | str
) -> CompletedTrial:
    """Return the smallest trial whose loss is within a relative `tolerance` of the best, such as 0.05 or "5%"."""
    fraction = _parse_float_or_nan(str(tolerance).removesuffix("%")) / (100 if str(tolerance).endswith("%") else 1)
    if not fraction >= 0:
        raise InputError(f"The tolerance must be a non-negative number, like 5% or 0.05; got {tolerance!r}.")
    best_loss = min(trial.loss for trial in front)
    max_loss = best_loss + fraction * abs(best_loss)
    return select_by_rule([trial for trial in front if trial.loss <= max_loss], objectives, "smallest")


def select_by_weights(
    front: Sequence[CompletedTrial], objectives: ObjectiveSet, weights: Mapping[str, float] | str
) -> CompletedTrial:
    """Return the trial with the lowest weighted sum of normalized objectives.

    `weights` is like {"error": 3, "params": 1} or "error=3,params=1". An omitted objective has weight 0.
    """
    pairs = (item.partition("=")[::2] for item in weights.split(",")) if isinstance(weights, str) else weights.items()
    weight_by_name = {name.strip(): _parse_float_or_nan(weight) for name, weight in pairs}
    for name in weight_by_name.keys() - set(objectives.objectives):
        raise make_unknown_name_error("objective", name, objectives.objectives)
    if not (all(0 <= weight < math.inf for weight in weight_by_name.values()) and any(weight_by_name.values())):
        raise InputError(f"Weights must be finite, non-negative and not all 0, like error=3,params=1; got {weights!r}.")
    weight_vector = np.array([weight_by_name.get(name, 0) for name in objectives.objectives])
    return _minimize_weighted_sum(front, objectives, weight_vector / max(weight_by_name.values()))


def normalize_min_max(points: np.ndarray) -> np.ndarray:
    """Scale each column of `points` to [0, 1]. A constant column becomes 0."""
    ranges = np.ptp(points, axis=0)
    return (points - points.min(axis=0)) / np.where(ranges > 0, ranges, 1)


def _parse_float_or_nan(text: str | float) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _minimize_weighted_sum(
    front: Sequence[CompletedTrial], objectives: ObjectiveSet, weights: np.ndarray
) -> CompletedTrial:
    """Return the trial with the lowest weighted sum of its scaled objectives, each normalized over `front`.

    Ties go to the lower loss. Equal weights give the knee: the point furthest below the line between the extremes.
    """
    sums = (normalize_min_max(objectives.get_scaled_points(front)) @ weights).round(9)
    return min(zip(sums, front, strict=True), key=lambda pair: (pair[0], pair[1].loss))[1]
