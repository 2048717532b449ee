"""Assignment of rows to splits that keeps groups and duplicates together, and held-out rows later than the rest."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import create_rng
from neuroevo.data.splits import compute_quantile_strata, hold_out_groups, hold_out_last, hold_out_stratified

SPLITS = ("train", "val", "test")
EXCLUDED, TRAIN, VAL, TEST = -1, 0, 1, 2
MIN_ROW_COUNT, _MIN_LEVEL_COUNT = 10, 3


@dataclass(frozen=True)
class SplitConstraints:
    """The keys to stratify, group and order by. Each array has one entry for each of the source's training rows."""

    targets: np.ndarray  #: Integer class codes, or the float values of a regression target.
    groups: np.ndarray | None = None
    times: np.ndarray | None = None


@dataclass(frozen=True)
class Partition:
    """The split of each row, and log messages about the excluded rows."""

    split_indices: np.ndarray  #: For each row, an index into SPLITS, or EXCLUDED.
    notes: list[str] = field(default_factory=list)


def partition_rows(
    source_splits: np.ndarray,
    row_ids: np.ndarray,
    constraints: SplitConstraints,
    fractions: dict[str, float],
    seed: int,
) -> Partition:
    """Hold out `fractions` of the source's training rows, which come first in `source_splits` and `row_ids`.

    `source_splits` has the split that the source gives each row. Equal rows have equal `row_ids`.
    """
    split_indices, notes = source_splits.copy(), []
    for split_index, name in ((TEST, "test"), (VAL, "validation")):
        if (is_copy := _find_copies(split_indices, row_ids, split_index)).any():
            shared_count = np.isin(row_ids[split_indices == split_index], row_ids[is_copy]).sum()
            split_indices[is_copy] = EXCLUDED
            notes.append(
                f"{shared_count:,} {name} rows also occur in the training data. "
                f"Their {is_copy.sum():,} duplicates are kept out of training."
            )
    pool = np.flatnonzero(split_indices == TRAIN)
    if len(pool) < MIN_ROW_COUNT:
        cause = f"{' '.join(notes)} Only {len(pool)} rows remain" if notes else f"Only {len(pool)} rows have a target"
        raise InputError(f"{cause}; a search needs at least {MIN_ROW_COUNT}.")
    groups, times = (None if keys is None else keys[pool] for keys in (constraints.groups, constraints.times))
    if any(keys is not None and len(pd.unique(keys)) < _MIN_LEVEL_COUNT for keys in (groups, times)):
        raise InputError(f"The column of --group or --order-by needs {_MIN_LEVEL_COUNT} different values or more.")
    counts = {name: max(1, round(fraction * len(pool))) for name, fraction in fractions.items()}
    if times is None:
        split_indices[pool] = _split_randomly(constraints.targets[pool], merge_ids(groups, row_ids[pool]), counts, seed)
    elif groups is None:
        split_indices[pool] = _split_by_time(times, counts)
    else:
        split_indices[pool] = _split_by_group_and_time(groups, times, counts, seed)
        if excluded_count := (split_indices[pool] == EXCLUDED).sum():
            notes.append(f"Excluded {excluded_count:,} rows whose group and time belong to different splits.")
    if groups is not None or times is not None:
        notes += _exclude_copies(split_indices, row_ids)
    return Partition(split_indices, notes)


def merge_ids(groups: np.ndarray | None, row_ids: np.ndarray) -> np.ndarray:
    """Return IDs from 0 for the sets of rows that must stay together: groups, joined by the rows that they share.

    If shared rows would join most of the data into one set, the groups are returned unjoined.
    """
    row_ids = (np.bincount(row_ids) > 0).cumsum()[row_ids] - 1  # Consecutive from 0.
    if groups is None:
        return row_ids
    groups = pd.factorize(groups)[0]
    if row_ids.max() + 1 == len(row_ids):
        return groups
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    node_count = groups.max() + row_ids.max() + 2
    edges = coo_array((np.ones(len(groups), bool), (groups, groups.max() + 1 + row_ids)), (node_count, node_count))
    merged = pd.factorize(connected_components(edges, directed=False)[1][groups])[0]
    is_usable = merged.max() + 1 >= _MIN_LEVEL_COUNT and np.bincount(merged).max() <= len(merged) / 2
    return merged if is_usable else groups


def _find_copies(split_indices: np.ndarray, row_ids: np.ndarray, split_index: int) -> np.ndarray:
    """Mark the rows of earlier splits that equal a row of the split `split_index`."""
    is_held_out = np.zeros(len(row_ids), bool)
    is_held_out[row_ids[split_indices == split_index]] = True
    return is_held_out[row_ids] & (split_indices > EXCLUDED) & (split_indices < split_index)


def _exclude_copies(split_indices: np.ndarray, row_ids: np.ndarray) -> list[str]:
    """Exclude, in place, the duplicates that groups or times put into different splits. Return the notes."""
    is_copy = _find_copies(split_indices, row_ids, TEST) | _find_copies(split_indices, row_ids, VAL)
    if not is_copy.any():
        return []
    if any(is_copy[split_indices == index].mean() > 0.5 for index in (TRAIN, VAL)):
        return ["Most inputs recur in other groups or at other times, so equal rows occur in several splits."]
    split_indices[is_copy] = EXCLUDED
    return [f"Excluded {is_copy.sum():,} duplicates of held-out rows from other groups or times."]


def _split_randomly(targets: np.ndarray, groups: np.ndarray, counts: dict[str, int], seed: int) -> np.ndarray:
    sizes = np.bincount(groups)
    has_groups = len(sizes) < len(groups)
    if targets.dtype.kind == "f":
        strata = compute_quantile_strata(np.bincount(groups, targets) / sizes)
    elif has_groups:  # The stratum of a group is its rarest class.
        frequency_ranks = np.bincount(targets).argsort(kind="stable").argsort()
        strata = np.full(len(sizes), len(frequency_ranks))
        np.minimum.at(strata, groups, frequency_ranks[targets])
    else:
        strata = targets
    split_indices = np.full(len(sizes), TRAIN)
    for name, count in counts.items():
        pool, rng = np.flatnonzero(split_indices == TRAIN), create_rng(seed, name)
        is_held_out = (
            hold_out_groups(strata[pool], sizes[pool], count, rng)
            if has_groups
            else hold_out_stratified(strata[pool], count, rng)
        )
        split_indices[pool[is_held_out]] = SPLITS.index(name)
    return split_indices[groups]


def _split_by_time(times: np.ndarray, counts: dict[str, int]) -> np.ndarray:
    split_indices = np.full(len(times), TRAIN)
    for name, count in counts.items():
        pool = np.flatnonzero(split_indices == TRAIN)
        split_indices[pool[hold_out_last(times[pool], count)]] = SPLITS.index(name)
    return split_indices


def _split_by_group_and_time(groups: np.ndarray, times: np.ndarray, counts: dict[str, int], seed: int) -> np.ndarray:
    """Hold out the latest groups and the latest times. A row on which the two disagree is excluded."""
    by_time, groups = _split_by_time(times, counts), pd.factorize(groups)[0]
    mean_splits = np.bincount(groups, by_time) / np.bincount(groups)
    group_ranks = np.lexsort((create_rng(seed, "groups").random(len(mean_splits)), mean_splits)).argsort()
    return np.where(_split_by_time(group_ranks[groups], counts) == by_time, by_time, EXCLUDED)
