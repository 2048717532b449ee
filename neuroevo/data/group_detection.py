"""Detection of an identifier column whose repeated values mark near-duplicate rows."""

import numpy as np

from neuroevo.data.probe import TrainingSampler, has_identifier_name

_MIN_IDENTIFIERS, _MIN_UNNAMED_IDENTIFIERS = 6, 15
_MAX_WITHIN_VARIANCE = 0.25  # As a fraction of the total variance.
_NEAR_COPY_RATE, _PARTIAL_COPY_RATE, _MIN_CHANCE_RATIO = 0.5, 0.1, 3
_MIN_ERROR_RATIO, _MIN_Z_SCORE = 1.1, 3


def detect_group_column(sampler: TrainingSampler) -> str | None:
    """Return the column to group by. Of several, return the one whose groups are the hardest to predict."""
    ratios = {name: _measure_group_leak(sampler, name) for name in sampler.key_columns}
    return max((name for name in ratios if ratios[name]), key=ratios.__getitem__, default=None)


def _measure_group_leak(sampler: TrainingSampler, name: str) -> float:
    """Return 0 unless the groups of column `name` are near-duplicates; otherwise a score that grows with the leak.

    A nearest-neighbor model predicts each row twice: from all other rows, and from the rows of other groups.
    A column without an identifier's name could be a category, so it needs stronger evidence.
    """
    is_named = has_identifier_name(name)
    min_group_count = _MIN_IDENTIFIERS if is_named else _MIN_UNNAMED_IDENTIFIERS
    if sampler.table[name].iloc[sampler.sample_indices].astype("str").nunique() < min_group_count:
        return 0
    rows, groups = sampler.sample_groups(name)
    if len(sizes := np.bincount(groups)) < min_group_count:
        return 0
    features = sampler.get_features(rows, [name, *filter(has_identifier_name, sampler.key_columns)])
    if not features.any() or not (is_named or _compute_within_variance(features, groups) <= _MAX_WITHIN_VARIANCE):
        return 0
    order = np.random.default_rng(0).permutation(len(rows))  # Ties must not favor adjacent rows.
    rows, groups, features = rows[order], groups[order], features[order]
    distances = features @ (-2 * features.T) + (features**2).sum(axis=1)
    np.fill_diagonal(distances, np.inf)
    neighbors = distances.argmin(axis=1)
    distances[groups[:, None] == groups] = np.inf
    copy_rate, chance_rate = (groups[neighbors] == groups).mean(), (sizes[groups] - 1).mean() / (len(rows) - 1)
    if copy_rate < max(_MIN_CHANCE_RATIO * chance_rate, _PARTIAL_COPY_RATE if is_named else _NEAR_COPY_RATE):
        return 0
    targets = sampler.targets[rows].reshape(len(rows), -1)
    shuffled_errors, grouped_errors = (
        (targets != targets[nearest] if targets.dtype.kind == "i" else np.abs(targets - targets[nearest])).mean(axis=1)
        for nearest in (neighbors, distances.argmin(axis=1))
    )
    error_increases = grouped_errors - shuffled_errors
    is_significant = error_increases.mean() > _MIN_Z_SCORE * error_increases.std() / np.sqrt(len(error_increases))
    is_optimistic = is_significant and grouped_errors.mean() >= _MIN_ERROR_RATIO * shuffled_errors.mean()
    if not (is_optimistic or (is_named and copy_rate >= _NEAR_COPY_RATE)):
        return 0
    return float(1 + grouped_errors.mean())


def _compute_within_variance(features: np.ndarray, groups: np.ndarray) -> float:
    """Return the variance within groups as a fraction of the total."""
    sizes = np.bincount(groups)
    between_sum_of_squares = sum((np.bincount(groups, feature) ** 2 / sizes).sum() for feature in features.T)
    return float(
        (1 - between_sum_of_squares / (features**2).sum()) * (len(groups) - 1) / max(len(groups) - len(sizes), 1)
    )
