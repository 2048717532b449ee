"""Expected hypervolume improvement (EHVI) of candidates whose objectives have independent predictive distributions.

The objectives after the first are partitioned into boxes at the front's values. Within a box the front attains one
level of the first objective, so the improvement is a sum of products of one-dimensional expectations.
"""

import itertools
from collections.abc import Sequence

import numpy as np

#: A predictive distribution is represented by its values at these z-scores. The grid extends further below the mean,
#: because improvements come from the lower tail.
QUADRATURE_NODES = np.linspace(-3.75, 3, 19)
_QUADRATURE_WEIGHTS = np.exp(-(QUADRATURE_NODES**2) / 2) / np.exp(-(QUADRATURE_NODES**2) / 2).sum()
_MAX_BOX_COUNT = 128


def compute_ehvi(front: np.ndarray, reference_point: np.ndarray, predictions: Sequence[np.ndarray]) -> np.ndarray:
    """Return each candidate's expected hypervolume improvement over `front`, with all objectives minimized.

    `predictions` has one array per objective, with one row per candidate. A row holds either one exact value or one
    value per quadrature node. The result is approximate if the front needs more than `_MAX_BOX_COUNT` boxes.
    """
    max_cut_count = max(1, int(_MAX_BOX_COUNT ** (1 / max(len(predictions) - 1, 1))) - 1)
    volumes, lower_bounds = np.ones((len(predictions[0]), 1)), []
    for axis in range(1, len(predictions)):
        cuts = np.unique(front[front[:, axis] < reference_point[axis], axis])
        if len(cuts) > max_cut_count:
            cuts = cuts[np.linspace(0, len(cuts) - 1, max_cut_count).round().astype(int)]
        lower_bounds.append([-np.inf, *cuts])
        edges = np.array([*lower_bounds[-1], reference_point[axis]])
        side_lengths = np.diff(_compute_expected_improvement(predictions[axis], edges), axis=1)
        volumes = (volumes[:, :, None] * side_lengths[:, None, :]).reshape(len(volumes), -1)
    corners = np.array(list(itertools.product(*lower_bounds)))
    dominates_corner = (front[:, 1:] <= corners[:, None]).all(axis=2)
    attained_levels = np.where(dominates_corner, front[:, 0], np.inf).min(axis=1, initial=reference_point[0])
    levels, level_indices = np.unique(attained_levels, return_inverse=True)
    return (volumes * _compute_expected_improvement(predictions[0], levels)[:, level_indices]).sum(axis=1)


def compute_expectation(values: np.ndarray) -> np.ndarray:
    """Return the expectation over the last axis, which holds one exact value or one value per quadrature node."""
    return values @ _QUADRATURE_WEIGHTS if values.shape[-1] > 1 else values[..., 0]


def _compute_expected_improvement(predictions: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return E[max(level - prediction, 0)], with one row per candidate and one column per level."""
    return compute_expectation(np.maximum(levels[:, None] - predictions[:, None, :], 0))
