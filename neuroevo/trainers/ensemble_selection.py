"""Greedy ensemble selection with replacement (Caruana et al. 2004), on stored predictions."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

_STEP_COUNT, _SEEDED_MEMBER_COUNT = 20, 3
_MAX_MEMBER_COUNT = 12
_PERTURBATION_STDS, _PERTURBATION_COUNT = (0.4, 0.8, 1.2, 1.6, 2.0), 60  # Of the logarithm of a weight.
_ADDED_MEMBER_COUNT, _ADDED_MEMBER_FRACTION = 2, 0.08

type LossFunction = Callable[[np.ndarray], float]
#: Receives a mask of the candidates, and returns whether they may form an ensemble.
type MemberFilter = Callable[[np.ndarray], bool]


def select_member_weights(predictions: np.ndarray, compute_loss: LossFunction, is_allowed: MemberFilter) -> np.ndarray:
    """Return an integer weight for each candidate's `predictions`, such that their weighted mean has a low loss.

    The few best candidates start with a weight of 1, which keeps the selection from overfitting. Each step then adds 1
    to the weight that lowers the loss most.
    """
    weights = np.zeros(len(predictions), np.float32)

    def can_add(index: int) -> bool:
        members = (weights > 0) | (np.arange(len(weights)) == index)
        return bool(weights[index]) or (members.sum() <= _MAX_MEMBER_COUNT and is_allowed(members))

    for index in np.argsort(list(map(compute_loss, predictions)), kind="stable"):
        if np.count_nonzero(weights) < _SEEDED_MEMBER_COUNT and can_add(index):
            weights[index] = 1
    for _ in range(_STEP_COUNT):
        total, scale = np.tensordot(weights, predictions, 1), 1 / (weights.sum() + 1)
        indices = filter(can_add, range(len(weights)))
        weights[min(indices, key=lambda index: compute_loss((total + predictions[index]) * scale))] += 1
    return weights


def perturb_member_weights(
    weights: np.ndarray, predictions: np.ndarray, compute_loss: LossFunction, is_allowed: MemberFilter, rng: Generator
) -> np.ndarray | None:
    """Return weights near `weights` whose mean has a lower loss than every single candidate, or None if none is found.

    A smooth loss selects better ensembles than a misclassification rate does, but the latter decides the front. Without
    this step, a network whose rate is low by chance would displace an ensemble that generalizes better.
    """
    losses, weights = np.array(list(map(compute_loss, predictions))), weights / weights.sum()
    best_indices = np.argsort(losses, kind="stable")[: 4 * _ADDED_MEMBER_COUNT]
    for std in np.repeat(_PERTURBATION_STDS, _PERTURBATION_COUNT):
        perturbed = weights.copy()
        perturbed[rng.choice(best_indices, _ADDED_MEMBER_COUNT)] += _ADDED_MEMBER_FRACTION
        perturbed = (perturbed if is_allowed(perturbed > 0) else weights) * rng.lognormal(0, std, len(weights))
        perturbed = (perturbed / perturbed.sum()).astype(np.float32)
        if compute_loss(np.tensordot(perturbed, predictions, 1)) < losses.min():
            return perturbed
    return None
