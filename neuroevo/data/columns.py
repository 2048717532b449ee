"""Encoders that convert one table column to network inputs. They are fitted on training rows only."""

import re
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from neuroevo.core.schema import Schema
from neuroevo.data.readers import cells
from neuroevo.data.readers.numbers import normalize_number_text

MAX_LEVEL_COUNT = 64
#: A column whose values all repeat may have more than MAX_LEVEL_COUNT, within this count and this many one-hot values.
_MAX_REPEATED_LEVELS, _MAX_ONE_HOT_VALUES = 1024, 2**26
_LOW_CARDINALITY, _MAX_SPELLINGS = 20, 4000
_BOOLEAN_LEVELS = (("false", "true"), ("no", "yes"), ("0", "1"))
CYCLE_DAYS = {"year": 365.2425, "week": 7, "day": 1}  #: Periods in days.
_HEAVY_TAIL_STDS = 8  # In robust standard deviations from the median.
_ID_NAME_PATTERN = re.compile(r"(?:^|[\W_])(?i:id|index|key|uuid)$|[a-z](?:Id|ID)$|^(?i:id)[\W_]|^(?i:unnamed)")
_POSTAL_CODE_NAME_PATTERN = re.compile(r"(?i)(?:^|[\W_])(?:zip(?:[\W_]?code)?|post(?:al)?[\W_]?code)$")


class Scaling(Schema):
    """Standardization of a numeric column, after median imputation and compression of heavy tails."""

    median: float
    tail_scale: float | None  #: If set, values pass through asinh((value - median) / tail_scale).
    mean: float
    deviation: float  #: The divisor after `mean` is subtracted.

    @classmethod
    def fit(cls, values: np.ndarray, tolerance: float = 0) -> "Scaling":
        """Return the scaling of `values`, ignoring differences up to `tolerance` as rounding errors."""
        non_missing = values[~np.isnan(values)]
        low, median, high = np.percentile(non_missing, [25, 50, 75])
        distances = np.abs(non_missing - median)
        if distances.max() <= tolerance:
            return cls(median=median, tail_scale=None, mean=0, deviation=max(abs(median), 1))
        robust_std = (
            (high - low) / 1.349 if high - low > tolerance else float(np.median(distances[distances > tolerance]))
        )
        tail_scale = 2 * robust_std if distances.max() > _HEAVY_TAIL_STDS * robust_std else None
        centered = cls(median=median, tail_scale=tail_scale, mean=0, deviation=1).transform(values)
        # The lower bound keeps the rare values of a nearly constant column from becoming huge inputs.
        std = max(centered.std(), np.abs(centered).max() / _HEAVY_TAIL_STDS)
        return cls(median=median, tail_scale=tail_scale, mean=centered.mean(), deviation=std)

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return the standardized `values`, with NaN replaced by the median."""
        centered = np.where(np.isnan(values), 0, values - self.median)
        if self.tail_scale:
            centered = np.arcsinh(centered / self.tail_scale)
        return (centered - self.mean) / self.deviation


class NumberColumn(Schema):
    """The encoder of a numeric column: one standardized input, and optionally a missing-value indicator."""

    kind: Literal["number"] = "number"
    name: str
    scaling: Scaling
    flags_missing: bool  #: Whether a second input indicates a missing value.
    unit: str = ""  #: An optional suffix of each number.

    @property
    def input_count(self) -> int:
        """The number of network inputs."""
        return 1 + self.flags_missing

    def scale_input(self, factor: float) -> "NumberColumn":
        """Return a copy whose standardized input is multiplied by `factor`."""
        scaling = self.scaling.model_copy(update={"deviation": float(self.scaling.deviation / factor)})
        return self.model_copy(update={"scaling": scaling})

    def parse_cells(self, series: pd.Series) -> np.ndarray:
        """Return the cells as floats, with NaN for missing ones. Raise InputError for a non-numeric cell."""
        numbers, invalid_values = cells.parse_numbers(cells.strip_unit(series, self.unit))
        cells.reject_invalid_values(invalid_values, "numbers")
        return numbers

    def encode(self, series: pd.Series) -> list[np.ndarray]:
        """Return one array for each network input."""
        numbers = self.parse_cells(series)
        return [self.scaling.transform(numbers), *([np.isnan(numbers)] if self.flags_missing else [])]


class TextColumn(Schema):
    """The one-hot encoder of a categorical column."""

    kind: Literal["text"] = "text"
    name: str
    levels: list[str]  #: One input each; "" represents missing cells. Any other value encodes as all zeros.
    rare: float = 1  #: The fraction of training rows whose value is not in `levels`.
    spellings: list[str] = Field(default_factory=list)  #: Raw training values of the levels, for exported models.
    keeps_decimals: bool = False  #: Whether 1.1 and 1.10 are different levels.
    missing_level: str = ""  #: The level of missing cells: "none" if training had that level and no missing cell.

    @property
    def input_count(self) -> int:
        """The number of network inputs."""
        return 1 if len(self.levels) == 2 else len(self.levels)

    def parse_cells(self, series: pd.Series) -> np.ndarray:
        """Return the index of each cell's level, or -1 for an unknown level."""
        keys = cells.normalize_categories(series, self.keeps_decimals).fillna(self.missing_level)
        if (known_levels := tuple(level for level in self.levels if level)) in _BOOLEAN_LEVELS:
            keys = keys.replace(
                {level: known_levels[index] for pair in _BOOLEAN_LEVELS for index, level in enumerate(pair)}
            )
        codes = pd.Index(self.levels).get_indexer(keys)
        # The reader normalizes the numbers of a mostly numeric training column, so "10%" must match the level "10".
        for decimal_comma in (False, True):
            if (is_unknown := (codes < 0) & keys.str.contains(r"\d").to_numpy()).any():
                normalized_keys = cells.normalize_categories(
                    normalize_number_text(keys[is_unknown].reset_index(drop=True), decimal_comma)
                )
                codes[is_unknown] = pd.Index(self.levels).get_indexer(normalized_keys)
        return codes

    def encode(self, series: pd.Series) -> list[np.ndarray]:
        """Return one array for each network input."""
        codes = self.parse_cells(series)
        inputs = [codes == level for level in range(len(self.levels))]
        # Two levels need one input, with an unseen value midway between them.
        return [inputs[0].astype(np.float32) - inputs[1]] if len(inputs) == 2 else inputs


class DateColumn(Schema):
    """The encoder of a date column: a standardized trend, and a sine and a cosine for each cycle."""

    kind: Literal["date"] = "date"
    name: str
    day_first: bool | None
    span: tuple[float, float]  #: The training range in days since 1970. The trend input is clipped to it.
    scaling: Scaling
    cycles: list[str]  #: Keys of CYCLES whose period the training rows cover, and whose phase varies.

    @classmethod
    def fit(cls, series: pd.Series, day_first: bool | None) -> "DateColumn | str":
        """Return the encoder of `series`, or the reason for dropping the column."""
        days, day_first = convert_to_days(series, day_first)
        if not _has_variation(days):
            return "constant"
        first, last = np.nanmin(days), np.nanmax(days)
        cycles = [
            name for name, period in CYCLE_DAYS.items() if last - first > 0.9 * period and _has_variation(days % period)
        ]
        return cls(
            name=str(series.name), day_first=day_first, span=(first, last), scaling=Scaling.fit(days), cycles=cycles
        )

    @property
    def input_count(self) -> int:
        """The number of network inputs."""
        return 1 + 2 * len(self.cycles)

    def parse_cells(self, series: pd.Series) -> np.ndarray:
        """Return the cells as days since 1970, with NaN for missing ones."""
        return convert_to_days(series, self.day_first)[0]

    def encode(self, series: pd.Series) -> list[np.ndarray]:
        """Return one array for each network input."""
        days = self.parse_cells(series)
        angles = [2 * np.pi * days / CYCLE_DAYS[cycle] for cycle in self.cycles]
        periodic_features = [np.nan_to_num(function(angle)) for angle in angles for function in (np.sin, np.cos)]
        return [self.scaling.transform(days.clip(*self.span)), *periodic_features]


Column = NumberColumn | TextColumn | DateColumn


def convert_to_days(series: pd.Series, day_first: bool | None) -> tuple[np.ndarray, bool | None]:
    """Return the dates as days since 1970, and `day_first`, which is detected if it was None."""
    dates, day_first = cells.parse_dates(series, day_first)
    return ((dates - pd.Timestamp(0, unit="s")) / np.timedelta64(1, "D")).to_numpy(float, na_value=np.nan), day_first


def _has_variation(values: np.ndarray) -> bool:
    non_missing = values[~np.isnan(values)]
    return len(non_missing) > 0 and non_missing.min() < non_missing.max()


def fit_column(
    series: pd.Series, full_series: pd.Series, allow_identifier: bool, day_first: bool | None
) -> Column | str:
    """Return the encoder fitted on the training cells `series`, or the reason for dropping the column.

    `full_series` has the cells of all splits. It determines only the column type, which must not depend on the split.
    With `allow_identifier`, a column of unique integers may be dropped as an identifier. Runs store the reasons.
    """
    if cells.is_nested(series):
        return "a list or a nested record"
    name, unit = str(series.name), cells.detect_unit(full_series)
    numbers = cells.parse_numbers(cells.strip_unit(series, unit))[0]
    invalid_values = cells.parse_numbers(cells.strip_unit(full_series, unit))[1]
    non_missing = numbers[~np.isnan(numbers)]
    if not len(non_missing) and not len(invalid_values):
        return "empty"
    if isinstance(full_series.dtype, pd.CategoricalDtype):
        keeps_decimals = (
            cells.normalize_categories(series, True).nunique() > cells.normalize_categories(series).nunique()
        )
        return _fit_categorical(series, keeps_decimals)
    is_postal_code = (
        _POSTAL_CODE_NAME_PATTERN.search(name) and not (non_missing % 1).any() and len(series) >= 5 * series.nunique()
    )
    if cells.has_leading_zeros(full_series) or is_postal_code:
        return _fit_categorical(series)
    # Categorical codes, such as ticket numbers, can mix digits and letters. Non-integers indicate a numeric column.
    max_invalid_count = len(non_missing) if (non_missing % 1).any() else 0.05 * len(non_missing)
    if 0 < len(invalid_values) <= max_invalid_count and len(np.unique(non_missing)) > _LOW_CARDINALITY:
        cells.reject_invalid_values(invalid_values, "numbers")
    if not len(invalid_values) and _has_variation(non_missing):
        if allow_identifier and _is_identifier(name, non_missing, len(full_series)):
            return "an identifier"
        has_missing, tolerance = len(non_missing) < len(numbers), cells.get_rounding_error(non_missing, series.dtype)
        if np.ptp(non_missing) <= tolerance and not has_missing:
            return "constant"
        return NumberColumn(name=name, scaling=Scaling.fit(numbers, tolerance), flags_missing=has_missing, unit=unit)
    if len(invalid_values) and cells.is_date_column(series):
        return DateColumn.fit(series, day_first)
    return _fit_categorical(series)


def _fit_categorical(series: pd.Series, keeps_decimals: bool = False) -> TextColumn | str:
    name = str(series.name)
    counts = (keys := cells.normalize_categories(series, keeps_decimals).fillna("")).value_counts().sort_index()
    if len(counts) == 1:
        return "constant"
    # An input for a rare level would only let the network memorize those rows' targets.
    min_count = 1 if len(counts) <= min(_LOW_CARDINALITY, len(series) / 2) else 5
    level_limit = int(np.clip(_MAX_ONE_HOT_VALUES // len(series), MAX_LEVEL_COUNT, _MAX_REPEATED_LEVELS))
    # The fraction of rows whose value is unique estimates how often a new row has an unseen one.
    if MAX_LEVEL_COUNT < len(counts) <= level_limit and (counts == 1).sum() <= 0.05 * len(series):
        min_count = 1
    level_counts = counts[counts >= min_count].nlargest(level_limit)
    is_mostly_rare = level_counts.drop("", errors="ignore").sum() < 0.05 * counts.drop("", errors="ignore").sum()
    if level_counts.empty or (len(counts) > _LOW_CARDINALITY and is_mostly_rare):
        return "an identifier or free text"
    spellings = series[keys.isin(level_counts.index)].astype("str").value_counts().head(_MAX_SPELLINGS).index
    return TextColumn(
        name=name,
        levels=sorted(level_counts.index),
        rare=1 - level_counts.sum() / len(series),
        spellings=sorted(spellings),
        keeps_decimals=keeps_decimals,
        # pandas reads the category None as missing.
        missing_level="none" if "none" in level_counts and "" not in counts else "",
    )


def _is_identifier(name: str, numbers: np.ndarray, row_count: int) -> bool:
    is_row_number = len(numbers) > _LOW_CARDINALITY and numbers.min() >= 0 and numbers.max() <= row_count
    if not (is_row_number or _ID_NAME_PATTERN.search(name)):
        return False
    return not (numbers % 1).any() and len(np.unique(numbers)) == len(numbers)
