"""Times that are not in a date column: periods such as `2020Q3`, and separate year, month and day columns."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from neuroevo.data.columns import CYCLE_DAYS
from neuroevo.data.readers import cells

_SAMPLE_SIZE, _MIN_VALID_FRACTION = 200, 0.95
_PERIOD_PATTERNS = (
    r"^(?P<year>\d{4})[-/_ ]?(?P<unit>[hqmw]|[-/])(?P<number>\d\d?)$",
    r"^(?P<unit>[hqmw]?)(?P<number>\d\d?)[-/_ ](?P<year>\d{4})$",
)
_PERIODS_PER_YEAR = {"h": 2, "q": 4, "m": 12, "-": 12, "/": 12, "": 12, "w": 53}
_FIELD_BY_WORD = {
    word: words[0]
    for words in (
        ("year", "yr", "yyyy"),
        ("quarter", "qtr"),
        ("month", "mnth", "mon", "mo"),
        ("week", "wk"),
        ("day", "dom"),
        ("hour", "hr"),
    )
    for word in words
}
_FIELD_RANGES = {
    "year": (0, 9999),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (0, 53),
    "day": (1, 31),
    "hour": (0, 24),
}
#: The combinations of fields that identify a time, in order of preference.
_FIELD_COMBINATIONS = (
    ("year", "month", "day", "hour"),
    ("year", "month", "day"),
    ("year", "week"),
    ("year", "month"),
    ("year", "quarter"),
    ("year",),
)
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def is_period_column(column: pd.Series) -> bool:
    """Return whether 95% of a sample of the values are periods such as `1900Q1`, `2021-W07` or `2020M03`."""
    if column.dtype.kind != "O":
        return False
    sample = column.head(_SAMPLE_SIZE).dropna()
    if not any(re.search(r"\d{4}", str(cell)) for cell in sample.head(10)):  # A fast path for categories.
        return False
    sample = cells.convert_to_value_text(sample).dropna()
    return len(sample) > 0 and bool(np.isfinite(parse_periods(sample)).mean() >= _MIN_VALID_FRACTION)


def parse_periods(column: pd.Series) -> np.ndarray:
    """Return the midpoint of each period in days since 1970, and NaN for a cell that is not a period."""
    codes, values = pd.factorize(column.astype("str"), use_na_sentinel=False)
    text = cells.convert_to_value_text(pd.Series(values)).str.lower()
    fields = text.str.extract(_PERIOD_PATTERNS[0]).fillna(text.str.extract(_PERIOD_PATTERNS[1]))
    numbers, period_counts = fields["number"].astype(float), fields["unit"].map(_PERIODS_PER_YEAR).astype(float)
    fractions = ((numbers - 0.5) / period_counts).where(numbers <= period_counts).clip(lower=0)
    return ((fields["year"].astype(float) - 1970 + fractions) * CYCLE_DAYS["year"]).to_numpy()[codes]


def find_calendar_columns(table: pd.DataFrame) -> list[list[str]]:
    """Return each year column with the finer fields whose names match it, such as `YrSold` and `MoSold`."""
    combinations = []
    for qualifier, names in _group_field_names(table.columns).items():
        if "year" not in names:
            continue
        samples = {field: table[name].dropna().head(_SAMPLE_SIZE) for field, name in names.items()}
        values = {field: _parse_field(sample, field) for field, sample in samples.items() if len(sample)}
        valid_fields = {field for field in values if np.isfinite(values[field]).mean() >= _MIN_VALID_FRACTION}
        fields = next((fields for fields in _FIELD_COMBINATIONS if valid_fields.issuperset(fields)), ())
        # A column such as `visits_per_year` holds counts, not years.
        if fields and (len(fields) > 1 or not qualifier or np.nanmin(values["year"]) >= 1000):
            combinations.append([names[field] for field in fields])
    return combinations


def parse_calendar_columns(table: pd.DataFrame) -> np.ndarray:
    """Return days since 1970 for one result of `find_calendar_columns`. A missing or invalid field gives NaN."""
    (names,) = _group_field_names(table.columns).values()
    values = {field: _parse_field(table[name], field) for field, name in names.items()}
    years = values["year"] - 1970
    if "day" in values:
        months = 12 * years + values["month"] - 1
        first_days = np.nan_to_num(months).astype(int).astype("datetime64[M]").astype("datetime64[D]").astype(float)
        return np.where(np.isnan(months), np.nan, first_days) + values["day"] - 1 + values.get("hour", 0) / 24
    for field in values.keys() - {"year"}:
        low, high = _FIELD_RANGES[field]
        years = years + (values[field] - low + 0.5) / (high - low + 1)
    return years * CYCLE_DAYS["year"]


def _group_field_names(names: Iterable[str]) -> dict[tuple[str, ...], dict[str, str]]:
    """Return the column of each calendar field, grouped by the other words of the column's name."""
    groups: dict[tuple[str, ...], dict[str, str]] = {}
    for name in names:
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        if words[1:2] == ["of"] and (words[0], words[-1]) in (("day", "month"), ("week", "year"), ("hour", "day")):
            words = words[:1]
        fields = [_FIELD_BY_WORD[word] for word in words if word in _FIELD_BY_WORD]
        if len(fields) == 1 and "," not in name:  # A run stores the names joined by commas.
            qualifier = tuple(word for word in words if word not in _FIELD_BY_WORD)
            groups.setdefault(qualifier, {}).setdefault(fields[0], name)
    return groups


def _parse_field(column: pd.Series, field: str) -> np.ndarray:
    """Return the integers of a calendar field, and NaN for other cells. `March`, `Q1` and `W07` are valid."""
    if column.dtype.kind == "O":
        column = column.astype("str").str.strip().str.lower().str.removeprefix(field[0] if field != "month" else "")
        if field == "month":
            column = (
                column.str[:3].map({name: str(index + 1) for index, name in enumerate(_MONTH_NAMES)}).fillna(column)
            )
    values, (low, high) = cells.parse_numbers(column)[0], _FIELD_RANGES[field]
    return np.where((low <= values) & (values <= high) & (values % 1 == 0), values, np.nan)
