"""Categorical declarations of columns, and warnings about suspected missing-value sentinels."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, format_names
from neuroevo.data.config import DataConfig
from neuroevo.data.preprocessing import apply_column_names, find_column, find_target_columns
from neuroevo.data.readers.cells import convert_to_text, find_ambiguous_missing_labels, is_nested, parse_numbers
from neuroevo.data.readers.raw import RawData

_MAX_LABELS, _MAX_NOTES, _MIN_SENTINEL_ROWS, _MIN_DISTINCT_VALUES = 20, 3, 3, 10


def declare_categories(
    table: pd.DataFrame, settings: DataConfig, known_names: Sequence[str], has_target: bool
) -> pd.DataFrame:
    """Return `table` with a categorical dtype for `settings.categorical`, and for a target that parsing would alter.

    Column indices in `settings` refer to `known_names`, if given.
    """
    names, table = list(known_names or table.columns), table.copy(deep=False)
    declared = {find_column(names, name, "categorical").casefold() for name in settings.categorical or ()}
    targets = [name.casefold() for name in _find_targets_or_empty(names, settings)] if has_target else []
    aliases = apply_column_names(table, [names]).columns if len(names) == table.shape[1] else table.columns
    for name, alias in zip(table.columns, map(str.casefold, aliases), strict=True):
        if alias in declared:
            table[name] = _convert_to_categorical(table[name])
        elif [alias] == targets:
            table[name] = preserve_label_text(table[name], settings)
    return table


def preserve_label_text(labels: pd.Series, settings: DataConfig) -> pd.Series:
    """Return `labels` as a categorical if parsing would merge or drop some of them; otherwise unchanged."""
    return _convert_to_categorical(labels) if _is_parsing_lossy(labels, settings) else labels


def _find_targets_or_empty(names: list[str], settings: DataConfig) -> list[str]:
    with suppress(InputError):  # `prepare_data` reports an unknown target.
        return find_target_columns(names, settings.target)
    return []


def _is_parsing_lossy(labels: pd.Series, settings: DataConfig) -> bool:
    """Return whether parsing would lose a label: `1.10` beside `1.1` or in a classification, or a requested `NA`."""
    if settings.task == "regress" or not isinstance(labels.dtype, pd.StringDtype):
        return False
    if settings.na_values == [] and convert_to_text(labels).count() < labels.count():
        numbers, invalid_cells = parse_numbers(labels)
        return bool(len(invalid_cells) > np.isfinite(numbers).sum())
    counts = labels.str.strip().value_counts()
    if settings.task is None and len(counts) > _MAX_LABELS:
        return False
    decimals = counts.index[counts.index.str.fullmatch(r"\d+[.,]\d*[1-9]\d*")]
    if settings.task == "classify":
        return bool(decimals.str.endswith("0").any())
    return bool(decimals[counts[decimals] > 1].str.rstrip("0").has_duplicates)


def _convert_to_categorical(cells: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.StringDtype):
        cells = cells.str.strip().replace("", None)
    return cells.astype("category")


def check_values(rows: RawData, settings: DataConfig, has_target: bool) -> list[str]:
    """Return notes on suspected sentinels in the input columns, and warn about suspect values in the targets.

    Raise InputError if a target is nested.
    """
    table = rows.x
    if rows.y is None or not has_target:
        targets = table[_find_targets_or_empty(list(table), settings) if has_target else []]
    else:
        targets = pd.DataFrame({"y": rows.y} if rows.y.ndim == 1 else rows.y)
    for name, cells in targets.items():
        if is_nested(cells):
            raise InputError(f"The target {name!r} holds lists or nested records. Choose another --target.")
        if message := settings.task != "classify" and _describe_sentinel(cells):
            warnings.warn(f"The target {message}", stacklevel=1)
        elif cells.dtype.kind == "O" and len(labels := find_ambiguous_missing_labels(cells)):
            warnings.warn(
                f"The target {name!r} is {format_names(labels.unique())} in {len(labels):,} rows, which are dropped as "
                f"missing. If that is a class, give --set 'categorical=[\"{name}\"]'.",
                stacklevel=1,
            )
    messages = (_describe_sentinel(cells) for name, cells in table.items() if name not in targets)
    return [f"The column {message}" for message in islice(filter(None, messages), _MAX_NOTES)]


def _describe_sentinel(cells: pd.Series) -> str | None:
    """Return a message if an extreme, repeated integer is far from the other values, or is the only negative one."""
    if cells.dtype.kind not in "iuf":
        return None
    numbers = cells.array.to_numpy(float, na_value=np.nan)
    if not (numbers := numbers[np.isfinite(numbers)]).size:
        return None
    for value in (numbers.min(), numbers.max()):
        # A positive sentinel consists of nines, unlike an ordinary maximum such as a cap or a price.
        if not value.is_integer() or not (value < 0 or re.fullmatch("9{2,}[789]?", f"{value:.0f}")):
            continue
        others = numbers[numbers != value]
        if (count := len(numbers) - len(others)) < _MIN_SENTINEL_ROWS or not len(others):
            continue
        is_isolated = np.abs(others - value).min() > np.ptp(others) / 2 or (value < -1 and others.min() >= 0)
        if is_isolated and len(np.unique(others)) > _MIN_DISTINCT_VALUES:
            return (
                f"{cells.name!r} is {value:.0f} in {count:,} rows, and otherwise from {others.min():g} to "
                f"{others.max():g}. If {value:.0f} means missing, give --set 'na_values=[{value:.0f}]'."
            )
    return None
