"""Interpretation of table cells as numbers, dates, categories or missing values."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from neuroevo.core.errors import InputError

#: Lower-case tokens that are missing values in every column.
MISSING_TOKENS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null")
#: Tokens that are missing values in a numeric or date column, but valid categories in a text column.
NON_NUMERIC_TOKENS = (
    "none",
    "-",
    "--",
    ".",
    "n.a.",
    "missing",
    "unknown",
    "inf",
    "-inf",
    "#div/0!",
    "#value!",
    "#num!",
)
NUMBER_PATTERN = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TIME_OF_DAY_PATTERN = r"(?:(?:[01]?\d|2[0-4]):[0-5]\d|\d+:[0-5]\d:[0-5]\d(?:\.\d+)?)(?: ?[AaPp][Mm])?"
TIME_OF_DAY_UNIT = "hours of the day"  #: The unit of a column of times of day, whose values are hours from midnight.
_MIN_FACTORIZED_ROWS = 5000
_NESTED_TYPES = (list, dict, np.ndarray)
_MONTH_PATTERN = r"[A-Za-z]{3,9}\.?"
DATE_PATTERN = (
    rf"(?:{_MONTH_PATTERN},? )?(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}}|\d{{4}}-\d\d"
    rf"|\d\d?[- ]?{_MONTH_PATTERN}[- ,]*\d{{2,4}}|{_MONTH_PATTERN} (?:\d\d?,? )?\d{{4}})(?:[T ,].*)?"
)


def _strip_text(cells: pd.Series) -> pd.Series:
    """Return the cells as stripped, NFKC-normalized text."""
    text = cells.astype("str").str.strip()
    return text if text.str.isascii().all() else text.str.normalize("NFKC")


def _factorize_cells(cells: pd.Series) -> tuple[pd.Series, np.ndarray] | None:
    """Return each distinct value's first cell, and every cell's index into those, so that a value is parsed once.

    Return None if the column is too short, or too diverse, for that to save time.
    """
    if len(cells) <= _MIN_FACTORIZED_ROWS or cells.head(_MIN_FACTORIZED_ROWS).nunique() > 0.9 * _MIN_FACTORIZED_ROWS:
        return None
    codes = pd.factorize(cells, use_na_sentinel=False)[0]
    first_indices = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    return (cells.iloc[first_indices], codes) if len(first_indices) < len(cells) else None


def _expand_distinct(distinct: pd.Series, codes: np.ndarray, cells: pd.Series) -> pd.Series:
    return distinct.take(codes).set_axis(cells.index)


def convert_to_text(cells: pd.Series) -> pd.Series:
    """Return stripped text, with NaN for each cell in `MISSING_TOKENS`."""
    text = _strip_text(cells)
    return text.mask(text.str.lower().isin(MISSING_TOKENS))


def parse_numbers(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Return the cells as floats, and the invalid cells, which are neither numeric nor missing.

    Missing, invalid and infinite cells are NaN in the array. Durations are in seconds.
    """
    if cells.dtype.kind == "m":
        cells = cells.dt.total_seconds()
    if cells.dtype.kind in "iuf":
        numbers, invalid_cells = cells.to_numpy(float, na_value=np.nan), cells.iloc[:0]
    elif factorized := _factorize_cells(cells):
        distinct_cells, codes = factorized
        distinct_numbers, invalid_cells = parse_numbers(distinct_cells)
        return distinct_numbers[codes], cells[distinct_cells.index.isin(invalid_cells.index)[codes]].astype("str")
    else:
        text = _strip_text(cells)
        is_numeric = text.str.fullmatch(NUMBER_PATTERN)
        numbers = text.where(is_numeric).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        invalid_cells = text[~is_numeric].dropna()
        invalid_cells = invalid_cells[~invalid_cells.str.lower().isin(MISSING_TOKENS + NON_NUMERIC_TOKENS)]
    return np.where(np.isfinite(numbers), numbers, np.nan), invalid_cells


def detect_unit(cells: pd.Series) -> str:
    """Return the unit that follows every number, as in `36.7 mm`; `TIME_OF_DAY_UNIT` for times; or an empty string."""
    if cells.dtype.kind != "O":
        return ""
    sample = convert_to_text(cells.dropna().head(1000)).dropna()
    if convert_to_value_text(sample).dropna().str.fullmatch(_TIME_OF_DAY_PATTERN).mean() >= 0.95:
        return TIME_OF_DAY_UNIT
    units = sample.str.extract(rf"^{NUMBER_PATTERN} ?([^\d\s.,+-]\S{{0,7}})$")[0]
    return units.iloc[0] if units.notna().all() and units.nunique() == 1 else ""


def strip_unit(cells: pd.Series, unit: str) -> pd.Series:
    """Return `cells` without the suffix `unit`. Times of day become hours from midnight."""
    if not unit or cells.dtype.kind != "O":
        return cells.dt.total_seconds() / 3600 if unit == TIME_OF_DAY_UNIT and cells.dtype.kind == "m" else cells
    text = convert_to_text(cells)
    return _convert_to_hours(text) if unit == TIME_OF_DAY_UNIT else text.str.removesuffix(unit)


def _convert_to_hours(text: pd.Series) -> pd.Series:
    """Replace each time of day with its hours from midnight. Other cells are unchanged."""
    is_time = text.str.fullmatch(_TIME_OF_DAY_PATTERN)
    times = text[is_time].str.lower()
    hours, minutes, seconds = times.str.extract(r"(\d+):(\d+):?([\d.]+)?").astype(float).fillna(0).to_numpy().T
    hours = np.where(times.str.endswith("m"), hours % 12 + 12 * times.str.endswith("pm"), hours)
    return text.mask(is_time, pd.Series(hours + minutes / 60 + seconds / 3600, times.index).astype("str"))


def parse_na_values(na_values: Sequence[float | str]) -> tuple[pd.Series, np.ndarray, pd.Series]:
    """Return all of `na_values` as lower-case text, then those that are numbers, then those that are ISO dates."""
    text = _strip_text(pd.Series(na_values, dtype=object))
    numbers = parse_numbers(text)[0]
    dates = pd.to_datetime(text[np.isnan(numbers)], format="ISO8601", errors="coerce").dropna()
    return text.str.lower(), numbers[~np.isnan(numbers)], dates


def mask_values(table: pd.DataFrame, na_values: Sequence[float | str] | None) -> pd.DataFrame:
    """Return `table` with NaN in every cell that equals one of `na_values` as text, number or date."""
    if not na_values:
        return table
    (tokens, numbers, dates), table = parse_na_values(na_values), table.copy(deep=False)
    for name, cells in table.items():
        if is_nested(cells):
            continue
        if cells.dtype.kind == "M":
            is_missing = cells.dt.tz_localize(None).isin(dates).to_numpy()
        else:
            codes = numbers.astype(np.float32) if cells.dtype == np.float32 else numbers
            is_missing = np.isin(parse_numbers(strip_unit(cells, detect_unit(cells)))[0], codes)
        if cells.dtype.kind == "O":
            text_codes = [*tokens, *dates.dt.strftime("%Y-%m-%d %H:%M:%S")]  # A workbook's date format.
            is_missing = is_missing | _strip_text(cells).str.lower().isin(text_codes).to_numpy()
        if is_missing.any():
            table[name] = (cells.convert_dtypes() if cells.dtype.kind in "iu" else cells).mask(is_missing)
    return table


def convert_to_labels(cells: pd.Series) -> pd.Series:
    """Return the text of class labels, with NaN for missing ones.

    `NA` is a label among upper-case codes such as `EU` and `APAC`, and `Na` is one among chemical symbols.
    """
    text = convert_to_text(cells)
    if not text.hasnans:
        return text
    labels, stripped = pd.Series(text.dropna().unique(), dtype="str"), _strip_text(cells)
    for label, pattern in (("NA", "[A-Z]{2,5}"), ("Na", "[A-Z][a-z]?")):
        is_binary_label = labels.str.lower().isin(("yes", "true", "false", "pass", "fail", "high", "low", "male"))
        if len(labels) and labels.str.fullmatch(pattern).all() and not is_binary_label.any():
            text = text.mask(stripped == label, label)
    return text


def find_ambiguous_missing_labels(cells: pd.Series) -> pd.Series:
    """Return the cells of a text column that are read as missing but could be labels, such as `NA` or `null`."""
    if isinstance(cells.dtype, pd.CategoricalDtype) or not len(parse_numbers(cells)[1]):
        return cells.iloc[:0]
    missing = _strip_text(cells[convert_to_labels(cells).isna()].dropna())
    return missing[missing.str.isalpha()]


def normalize_categories(cells: pd.Series, keep_decimals: bool = False) -> pd.Series:
    """Return a canonical key for each cell, so that `3` equals `3.0` and `Male` equals `male`.

    `1.1` also equals `1.10`, unless `keep_decimals` is true.
    """
    if factorized := _factorize_cells(cells):
        return _expand_distinct(normalize_categories(factorized[0], keep_decimals), factorized[1], cells)
    number_pattern = r"^\+?(-?\d+)(?:\.0*|(\.\d+))?$" if keep_decimals else r"^\+?(-?\d+)(?:\.0*|(\.\d*[1-9])0*)?$"
    text = convert_to_text(cells).str.replace(number_pattern, r"\1\2", regex=True)
    # Codes of one or two characters, such as genotypes, are usually case-sensitive.
    folded = text.str.lower().str.replace(r"\s+", " ", regex=True).str.replace(r"\b\.$", "", regex=True)
    return text.mask((text.str.len() > 2) | text.isin(("No", "NO")), folded)


def is_nested(cells: pd.Series) -> bool:
    """Return whether the cells are lists or records, as Parquet and JSON allow."""
    return cells.dtype == object and any(isinstance(cell, _NESTED_TYPES) for cell in cells.dropna().head(100))


def has_leading_zeros(cells: pd.Series) -> bool:
    """Return whether the column has codes such as `007`, which are categories rather than quantities."""
    return cells.dtype.kind == "O" and bool(cells.astype("str").str.fullmatch(r"0\d+").any())


def get_rounding_error(numbers: np.ndarray, dtype: object) -> float:
    """Return the largest difference among `numbers` that floating-point rounding in `dtype` explains."""
    return float(np.median(np.abs(numbers))) * (5e-7 if dtype == np.float32 else 1e-14)


def convert_to_value_text(cells: pd.Series) -> pd.Series:
    """Return stripped text, with NaN for each cell that is missing in a numeric or date column."""
    text = convert_to_text(cells)
    return text.mask(text.str.lower().isin(NON_NUMERIC_TOKENS))


def is_date_column(cells: pd.Series) -> bool:
    """Return whether the column has a datetime dtype, or 95% of a sample of its values parse as dates."""
    if pd.api.types.is_datetime64_any_dtype(cells):
        return True
    text = convert_to_value_text(cells.dropna().head(1000)).dropna()
    return text.str.fullmatch(DATE_PATTERN).mean() >= 0.95 and _parse_date_text(text, False).notna().mean() >= 0.95


def parse_dates(cells: pd.Series, day_first: bool | None) -> tuple[pd.Series, bool | None]:
    """Return the local datetimes, and `day_first`, which is inferred from the cells if it is None.

    Raise InputError if a cell is not a date, or if the order of day and month is ambiguous.
    """
    if pd.api.types.is_datetime64_any_dtype(cells):
        return cells.dt.tz_localize(None), day_first
    if factorized := _factorize_cells(cells):
        dates, day_first = parse_dates(factorized[0], day_first)
        return _expand_distinct(dates, factorized[1], cells), day_first
    text = convert_to_value_text(cells)
    fields = text.str.extract(r"^(\d{1,2})[-/.](\d{1,2})[-/.]").dropna().astype(int)
    if day_first is None and (fields > 12).any(axis=None):
        day_first = bool((fields[0] > 12).any())
    if day_first is not None:
        is_invalid_month = fields[int(day_first)] > 12
        reject_invalid_values(
            text[fields.index[is_invalid_month]], f"dates with the {'day' if day_first else 'month'} first"
        )
    elif (ambiguous_rows := fields.index[fields[0] != fields[1]]).size:
        raise InputError(
            f"In column {cells.name!r}, {text[ambiguous_rows[0]]!r} could be day/month or month/day. "
            "Write the dates as 2024-01-31, or search with --set day_first=true or false."
        )
    dates = _parse_date_text(text, bool(day_first))
    reject_invalid_values(text[dates.isna()].dropna(), "dates")
    return dates, day_first


def _parse_date_text(text: pd.Series, day_first: bool) -> pd.Series:
    """Return datetimes without their UTC offsets, and NaT for cells that do not parse."""
    local_text = text.str.replace(r"(:\d\d(?:\.\d+)?) ?(?:Z|UTC|[-+]\d\d:?\d\d)$", r"\1", regex=True)
    local_text = local_text.str.replace(r"(\.\d{6})\d+$", r"\1", regex=True)  # Nanosecond dates end in 2262.
    dates = pd.to_datetime(local_text, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    with warnings.catch_warnings(action="ignore"):
        # One inferred format parses most columns quickly. The remaining cells are parsed individually.
        for is_per_cell in (False, True):
            if not (unparsed := local_text[dates.isna()].dropna()).empty:
                dayfirst = day_first and not unparsed.iloc[0][:4].isdigit()
                date_format = "mixed" if is_per_cell else guess_datetime_format(unparsed.iloc[0], dayfirst) or "mixed"
                parsed = pd.to_datetime(unparsed, format=date_format, dayfirst=dayfirst, errors="coerce", utc=True)
                dates = dates.fillna(parsed.dt.as_unit("us"))
    return dates.dt.tz_localize(None)


def reject_invalid_values(cells: pd.Series, expected: str) -> None:
    """Raise InputError for the first of the invalid `cells`, if any. `expected` describes the column's valid values."""
    if len(cells):
        raise InputError(
            f"Column {cells.name!r} holds {expected}, but data row {cells.index[0] + 1} has {cells.iloc[0]!r}. "
            "Correct or empty that cell."
        )
