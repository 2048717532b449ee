"""Detection of rows and images whose inputs are equal."""

import hashlib
import math
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from neuroevo.data.readers import cells

_MIN_DISTINCT_ROWS, _MAX_GRID_ROWS = 10, 64
_KEY_SAMPLE_SIZE, _MIN_UNIQUE_FRACTION = 1000, 0.95  # Random timestamps and record numbers collide occasionally.
#: Limits on the chance matches per distinct row, where the duplicates have equal targets and where they do not.
_MAX_CHANCE_RATE, _MAX_CHANCE_RATE_UNEQUAL_TARGETS = 1e-2, 1e-4
_MIN_CHANCE_RATIO, _MIN_EQUAL_TARGET_FRACTION = 20, 0.9


def find_duplicates(inputs: Sequence[pd.DataFrame] | Sequence[np.ndarray]) -> np.ndarray:
    """Return an ID for each row of the concatenated `inputs`. Equal rows share one; IDs count up from 0."""
    if isinstance(inputs[0], pd.DataFrame):
        return _find_duplicate_rows(inputs)
    dtype = np.result_type(*(images.dtype for images in inputs))
    hashes = [hashlib.sha256(np.ascontiguousarray(image, dtype)).digest() for images in inputs for image in images]
    return pd.factorize(np.array(hashes, object))[0]


def _find_duplicate_rows(tables: Sequence[pd.DataFrame]) -> np.ndarray:
    """Compare column by column, and only the rows that are still tied: one continuous column ends the search."""
    table = pd.concat(tables, ignore_index=True) if len(tables) > 1 else tables[0]
    tied_rows, codes = np.arange(len(table)), np.zeros(len(table), np.int64)
    for column_index in np.argsort([dtype.kind != "f" for dtype in table.dtypes], kind="stable"):
        values = encode_values(table.iloc[:, column_index].iloc[tied_rows])
        codes = pd.factorize(codes * len(values) + values)[0] if codes.any() else values
        is_tied = np.bincount(codes)[codes] > 1
        tied_rows, codes = tied_rows[is_tied], codes[is_tied]
        if not len(tied_rows):
            return np.arange(len(table))
    row_ids = np.arange(len(table))
    row_ids[tied_rows] = len(table) + codes
    return pd.factorize(row_ids)[0]


def find_record_keys(table: pd.DataFrame, date_columns: Collection[str], targets: np.ndarray) -> list[str]:
    """Return the unique date and integer columns of `table`, if rows repeat in the others far more than by chance.

    The chance of a match is estimated as if the other columns were independent. Correlated columns match more often,
    so the limit is stricter unless the duplicates have equal `targets` too.
    """
    keys = [name for name, column in table.items() if _is_record_key(column, name in date_columns)]
    if not 0 < len(keys) < table.shape[1]:
        return []
    row_ids = _find_duplicate_rows([others := table.drop(columns=keys)])
    sizes = np.bincount(row_ids)
    if (sizes > 1).sum() < _MIN_DISTINCT_ROWS or is_enumerable(others, row_ids):
        return []
    match_probability = math.prod(
        ((np.bincount(encode_values(column)) / len(table)) ** 2).sum() for _, column in others.items()
    )
    chance_count, duplicate_count = match_probability * math.comb(len(sizes), 2), len(table) - len(sizes)
    unequal_count = (targets != targets[get_first_indices(row_ids)][row_ids]).sum()
    has_equal_targets = 1 - unequal_count / duplicate_count >= _MIN_EQUAL_TARGET_FRACTION
    max_rate = _MAX_CHANCE_RATE if has_equal_targets else _MAX_CHANCE_RATE_UNEQUAL_TARGETS
    return keys if chance_count <= min(max_rate * len(sizes), duplicate_count / _MIN_CHANCE_RATIO) else []


def _is_record_key(column: pd.Series, is_date: bool) -> bool:
    sample = column.array[:_KEY_SAMPLE_SIZE]
    if not is_date and (column.dtype.kind not in "iuf" or (sample.to_numpy(float, na_value=np.nan) % 1).any()):
        return False
    return all(len(values.unique()) >= _MIN_UNIQUE_FRACTION * len(values) for values in (sample, column.array))


def encode_values(column: pd.Series) -> np.ndarray:
    """Return a code for each cell. Spellings of one value share a code, and so do missing cells."""
    values = column if column.dtype.kind in "biufmM" else cells.normalize_categories(column)
    return pd.factorize(values, use_na_sentinel=False)[0]


def is_enumerable(inputs: pd.DataFrame | np.ndarray, row_ids: np.ndarray) -> bool:
    """Return whether the distinct rows enumerate a small input space, as those of a truth table do.

    New rows then repeat known ones, and a model needs every distinct row in its training split.
    """
    distinct_count = row_ids.max(initial=-1) + 1
    if 2 * distinct_count > len(row_ids):
        return False
    if distinct_count < _MIN_DISTINCT_ROWS:
        return True
    if not isinstance(inputs, pd.DataFrame):
        return False
    is_categorical = all(dtype.kind not in "iufmM" for dtype in inputs.dtypes)
    if distinct_count > _MAX_GRID_ROWS and not is_categorical:
        return False
    distinct_rows = inputs.iloc[get_first_indices(row_ids)]
    level_counts = [int(encode_values(column).max()) + 1 for _, column in distinct_rows.items()]
    if is_categorical and distinct_count in level_counts:  # A held-out row would have an unseen category.
        return True
    return bool(distinct_count <= _MAX_GRID_ROWS and math.prod(level_counts) <= 4 * distinct_count)


def get_first_indices(ids: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each ID, in ascending order."""
    return np.flatnonzero(~pd.Index(ids).duplicated())
