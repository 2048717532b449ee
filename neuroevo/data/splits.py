"""Reproducible hold-out sampling: stratified, by group or by time."""

import numpy as np

_MAX_QUANTILE_STRATA = 10
_MAX_DRAWS, _SIZE_TOLERANCE = 16, 0.1


def compute_quantile_strata(values: np.ndarray) -> np.ndarray:
    """Return the quantile bin of each value, so that each split spans a regression target's range."""
    stratum_count = min(_MAX_QUANTILE_STRATA, max(1, len(values) // 10))
    return values.argsort(kind="stable").argsort() * stratum_count // len(values)


def hold_out_stratified(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of about `count` rows, drawn proportionally from `strata`. Every stratum keeps a training row.

    scikit-learn's splitters reject a class with one row, and take a second to import.
    """
    _, codes, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    exact_quotas = sizes * count / len(strata)
    quotas = np.floor(exact_quotas).astype(int)
    # The two largest strata are rounded up from 0 first: a split with a single class cannot rank classifiers.
    is_required = (quotas == 0) & (sizes >= np.sort(sizes)[-2:][0])
    by_remainder = np.lexsort((rng.random(len(sizes)), quotas - exact_quotas, ~is_required))
    incrementable = by_remainder[quotas[by_remainder] + 1 < sizes[by_remainder]]
    quotas[incrementable[: count - quotas.sum()]] += 1
    order = np.lexsort((rng.random(len(strata)), codes))
    index_in_stratum = np.arange(len(strata)) - np.repeat(sizes.cumsum() - sizes, sizes)
    is_held_out = np.zeros(len(strata), bool)
    is_held_out[order] = index_in_stratum < np.repeat(np.minimum(quotas, sizes - 1), sizes)
    return is_held_out


def hold_out_groups(strata: np.ndarray, sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a stratified mask of groups with about `count` rows in total. `sizes` has their row counts."""
    eligible = np.flatnonzero(sizes <= max(1.5 * count, np.median(sizes)))  # An oversized group stays in training.
    group_count = round(count / sizes[eligible].mean())
    group_count = max(1, min(group_count, (len(eligible) + 1) // 2))
    candidates = []
    for _ in range(_MAX_DRAWS):
        selected = eligible[hold_out_stratified(strata[eligible], group_count, rng)]
        if not len(selected) and len(sizes) > 1:  # No stratum has two groups.
            selected = rng.choice(eligible, group_count, replace=False)
        candidates.append((abs(sizes[selected].sum() - count), selected))
        if candidates[-1][0] <= _SIZE_TOLERANCE * count:
            break
    is_held_out = np.zeros(len(sizes), bool)
    is_held_out[min(candidates, key=lambda candidate: candidate[0])[1]] = True
    return is_held_out


def hold_out_last(times: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of about `count` latest rows. Equal `times` stay together, and the earliest is never held out."""
    values, sizes = np.unique(times, return_counts=True)
    if len(values) < 2:
        return np.zeros(len(times), bool)
    return times > values[np.abs(len(times) - sizes.cumsum()[:-1] - count).argmin()]
