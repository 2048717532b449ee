"""Downscaling of the columns of a wide table that are unrelated to the target, whose noise a network would overfit."""

import numpy as np

_MIN_INPUT_COUNT, _MAX_ROWS_PER_INPUT = 200, 20
_SIGNIFICANT_Z_SCORE = 4.0  # An input at or above it is not scaled down.
_MIN_FACTOR = 0.1  # For an input with no measurable association.


def is_wide_table(row_count: int, input_count: int) -> bool:
    """Return whether a table has enough inputs, and few enough rows per input, to need downscaling."""
    return input_count >= _MIN_INPUT_COUNT and row_count <= _MAX_ROWS_PER_INPUT * input_count


def compute_relevance_factors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a scale factor for each input, from how much its mean differs between classes or target quartiles."""
    target_columns = y.reshape(len(y), -1).T
    groupings = target_columns if y.dtype.kind == "i" else target_columns.argsort(axis=1).argsort(axis=1) * 4 // len(y)
    z_scores = np.max([_compute_z_scores(x, groups) for groups in groupings], axis=0)
    # With at most one significant input, the target depends on interactions, which a univariate test cannot detect.
    return (
        ((z_scores / _SIGNIFICANT_Z_SCORE).clip(0, 1) ** 4).clip(_MIN_FACTOR)
        if (z_scores > _SIGNIFICANT_Z_SCORE).sum() > 1
        else np.ones(x.shape[1])
    )


def _compute_z_scores(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the significance of each input's between-group variance as a z-score.

    That variance is chi-squared under the null hypothesis, and the Wilson-Hilferty cube root makes it normal.
    """
    membership = (groups == np.unique(groups)[:, None]).astype(x.dtype)
    between_sum_of_squares = ((membership @ (x - x.mean(axis=0))) ** 2 / membership.sum(axis=1, keepdims=True)).sum(
        axis=0
    )
    degrees_of_freedom = max(len(membership) - 1, 1)
    null_variance = 2 / (9 * degrees_of_freedom)
    return (
        np.cbrt(between_sum_of_squares / (degrees_of_freedom * x.var(axis=0).clip(1e-12))) - 1 + null_variance
    ) / null_variance**0.5
