"""Parsing of numeric text columns, including locale formats such as `1.234,5` and `$1,234.50`."""

from collections.abc import Collection
from contextlib import suppress

import pandas as pd
import pyarrow as pa
from pyarrow import compute

from neuroevo.core.errors import InputError
from neuroevo.data.readers.cells import NUMBER_PATTERN, convert_to_value_text

_SYMBOL_PATTERN = "[$€£¥% \u00a0\u202f'\u2019]"
_DECIMAL_POINT_PATTERN = rf"{NUMBER_PATTERN}|[-+]?[1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d*)?"
_DECIMAL_COMMA_PATTERN = r"[-+]?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?"
_SAMPLE_ROWS, _PROBE_ROWS = 2000, 20


def convert_numeric_columns(
    table: pd.DataFrame, separator: str | None, decimal_comma: bool | None, text_columns: Collection[str] = ()
) -> pd.DataFrame:
    """Return `table` with a numeric dtype for each column that contains only numbers, except `text_columns`.

    `decimal_comma` is the convention of earlier rows, if known. The one used is in `attrs["decimal_comma"]`.
    """
    columns = {name: cells if name in text_columns else _cast_to_numeric(cells) for name, cells in table.items()}
    unparsed_columns = [name for name, cells in columns.items() if cells.dtype.kind == "O" and name not in text_columns]
    sample = table.iloc[:: max(1, len(table) // _SAMPLE_ROWS)].drop(columns=list(text_columns))
    # If any cell has a comma between digits, the point in 1.234 may be a thousands separator.
    is_ambiguous = decimal_comma or any(sample[name].str.contains(r"\d,\d").any() for name in unparsed_columns)
    sample = sample if is_ambiguous else sample[unparsed_columns]
    names, decimal_comma = _detect_number_format(sample, separator, decimal_comma)
    columns |= {name: _cast_to_numeric(normalize_number_text(table[name], decimal_comma)) for name in names}
    table = pd.DataFrame(columns)
    table.attrs["decimal_comma"] = decimal_comma
    return table


def _cast_to_numeric(cells: pd.Series) -> pd.Series:
    """Return `cells` as int64 or float64, or unchanged if neither cast succeeds."""
    text = pa.array(cells)
    if not compute.any(compute.match_substring_regex(text, "^0[0-9xX]")).as_py():  # 007 is a code.
        for arrow_type in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                text[:_PROBE_ROWS].cast(arrow_type)  # A failing cast is slow, so test a few rows first.
                return pd.Series(pd.arrays.ArrowExtensionArray(text.cast(arrow_type)), cells.index, name=cells.name)
    return cells


def _detect_number_format(sample: pd.DataFrame, separator: str | None, default: bool | None) -> tuple[list[str], bool]:
    """Return the numeric columns, and whether the decimal mark is a comma.

    The mark is decided for the whole file, because `1,234` is valid with either. `default` breaks a tie.
    """
    numeric_columns, point_count, comma_count, message = [], 0, 0, None
    for name in sample:
        text = _strip_symbols(convert_to_value_text(sample[name]).dropna())
        is_point, is_comma = text.str.fullmatch(_DECIMAL_POINT_PATTERN), text.str.fullmatch(_DECIMAL_COMMA_PATTERN)
        if len(text) and (is_point | is_comma).mean() > 0.9:
            numeric_columns.append(name)
            point_count += (is_point & ~is_comma).sum()
            comma_count += (is_comma & ~is_point).sum()
            if len(cells := text[is_point & is_comma & text.str.contains(",")]):
                message = f"In column {name!r}, {cells.iloc[0]!r} could have a decimal comma or a thousands separator."
    if point_count != comma_count:
        return numeric_columns, bool(comma_count > point_count)
    if default is not None and separator not in (",", None):
        return numeric_columns, default
    if message and separator not in (",", ";"):
        raise InputError(f"{message} Save the numbers with a decimal point and no grouping.")
    return numeric_columns, bool(message) and separator == ";"


def _strip_symbols(text: pd.Series) -> pd.Series:
    """Remove currency, percent and spacing symbols, and convert `(5)` and `5-` to `-5`."""
    signed = text.str.replace("\u2212", "-").str.replace(r"^\((.+)\)$|^(.*\d)-$", r"-\1\2", regex=True)
    return signed.str.replace(_SYMBOL_PATTERN, "", regex=True)


def normalize_number_text(cells: pd.Series, decimal_comma: bool) -> pd.Series:
    """Return `cells` with each formatted number as a plain decimal literal. Other cells are unchanged."""
    formatted = cells.dropna() if decimal_comma else cells[~cells.str.fullmatch(NUMBER_PATTERN)].dropna()
    if formatted.empty:
        return cells
    stripped = _strip_symbols(formatted)
    with_point = stripped[stripped.str.fullmatch(_DECIMAL_POINT_PATTERN)].str.replace(",", "")
    with_comma = stripped[stripped.str.fullmatch(_DECIMAL_COMMA_PATTERN)].str.replace(".", "").str.replace(",", ".")
    preferred, alternative = (with_comma, with_point) if decimal_comma else (with_point, with_comma)
    return preferred.reindex(cells.index).fillna(alternative).fillna(cells)
