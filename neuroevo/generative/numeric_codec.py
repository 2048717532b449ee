"""The codec of a numeric, date or duration column for a generator."""

from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from neuroevo.core.schema import Schema
from neuroevo.data.columns import convert_to_days
from neuroevo.data.readers import cells

_MAX_DECIMALS = 9
_MIN_MASS_FRACTION, _MIN_MASS_COUNT, _MAX_POINT_MASSES = 0.03, 8, 8
_MASS_TO_NEIGHBOR_RATIO = 4  # Of a point mass's count to the median count of the adjacent distinct values.
_HEAVY_TAIL_STDS = 8  # Robust standard deviations from the median.
_MAX_NANOSECOND_DAYS = 100_000  # From 1970. datetime64[ns] overflows at 106,751 days.
_DAY_SECONDS = 86_400
_DURATION_STEPS = (_DAY_SECONDS, 3600, 60)
#: The formats of dates that are written as integers, by their NumPy datetime unit.
_DATE_FORMATS = {"M": "%Y%m", "D": "%Y%m%d", "h": "%Y%m%d%H", "m": "%Y%m%d%H%M", "s": "%Y%m%d%H%M%S"}
_MIN_YEAR, _MAX_YEAR, _MAX_DATE_SENTINELS = 1800, 2200, 3


class NumericCodec(Schema):
    """One standardized value, and a choice between that value, a missing value and each of `point_masses`."""

    kind: Literal["amount"] = "amount"
    name: str
    is_date: bool
    day_first: bool | None = None
    unit: str = ""
    mean: float = 0
    deviation: float = 1  #: The standard deviation.
    span: tuple[float, float] = (0, 0)  #: The training range, to which samples are clipped.
    decimals: int | None = None
    has_gaps: bool = False  #: Whether the column has missing values.
    point_masses: list[float] = Field(default_factory=list)  #: Frequent exact values, such as a balance of 0.
    median: float = 0
    tail_scale: float | None = None  #: If set, asinh((value - median) / tail_scale) is standardized.
    date_unit: str | None = None  #: For dates like 20240131: a key of `_DATE_FORMATS`, and the unit of `span`.
    duration_dtype: str | None = None
    duration_step: int = 1  #: Seconds in one unit of a duration's values.

    def fit_parameters(self, series: pd.Series) -> "NumericCodec":
        """Return a copy with the range, decimals, point masses and standardization fitted on `series`."""
        values = self._read_values(series)
        non_missing = values[~np.isnan(values)]
        fields: dict[str, object] = self.model_dump() | {"has_gaps": len(non_missing) < len(values)}
        point_masses = _find_point_masses(non_missing)
        if series.dtype.kind == "m":
            step = next((step for step in _DURATION_STEPS if not (non_missing % step).any()), 1)
            fields |= {"duration_dtype": str(series.dtype), "duration_step": step}
            non_missing, point_masses = non_missing / step, point_masses / step
        elif not self.is_date:
            fields["date_unit"], sentinels = _detect_date_unit(non_missing)
            point_masses = np.union1d(point_masses, sentinels)
        fields |= {"point_masses": point_masses.tolist(), "decimals": _count_decimals(non_missing)}
        continuous = NumericCodec.parse(fields)._to_ordinals(non_missing[~np.isin(non_missing, point_masses)])
        fields |= {"span": (continuous.min(), continuous.max()), **_fit_tails(continuous)}
        compressed = NumericCodec.parse(fields)._compress_tails(continuous)
        return NumericCodec.parse(fields | {"mean": compressed.mean(), "deviation": compressed.std() or 1})

    @property
    def choice_count(self) -> int:
        """The width of the one-hot block; 0 without missing values and point masses."""
        special_count = self.has_gaps + len(self.point_masses)
        return special_count and 1 + special_count

    def encode(self, series: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized values and their choice indices: continuous (0), missing, then the point masses."""
        values = self._read_values(series) / self.duration_step
        choice_indices = (np.isnan(values) & self.has_gaps).astype(int)
        for index, point_mass in enumerate(self.point_masses, 1 + self.has_gaps):
            choice_indices[values == point_mass] = index
        return self._standardize_values(self._to_ordinals(values), choice_indices), choice_indices

    def decode(self, standardized: np.ndarray, choice_indices: np.ndarray) -> pd.Series:
        """Return the values in the column's original units and format."""
        values = pd.Series(self._from_ordinals(self._unstandardize_values(standardized)))
        for index, special_value in enumerate([np.nan] * self.has_gaps + self.point_masses, 1):
            values = values.mask(choice_indices == index, special_value)
        magnitude = max(map(abs, (*self.span, *self.point_masses)))
        if self.is_date and magnitude > _MAX_NANOSECOND_DAYS:
            return (values * _DAY_SECONDS).round().astype("datetime64[s]")
        if self.is_date:
            return (pd.Timestamp(0) + pd.to_timedelta(values, "D")).dt.round("s")
        if self.unit == cells.TIME_OF_DAY_UNIT:
            return pd.to_datetime((values * 3600).round(), unit="s").dt.strftime("%H:%M:%S")
        if self.duration_dtype:
            return pd.to_timedelta(values * self.duration_step, "s").astype(self.duration_dtype)
        if self.decimals == 0 and magnitude < 2**53:
            return values.astype("Int64" if self.has_gaps else "int64")
        return values

    def quantize_values(self, standardized: np.ndarray, choice_indices: np.ndarray) -> np.ndarray:
        """Return `standardized` after the clipping and rounding of `decode`, as `encode` would give it."""
        return self._standardize_values(self._unstandardize_values(standardized), choice_indices)

    def _read_values(self, series: pd.Series) -> np.ndarray:
        if self.is_date:
            return convert_to_days(series, self.day_first)[0]
        return cells.parse_numbers(cells.strip_unit(series, self.unit))[0]

    def _to_ordinals(self, values: np.ndarray) -> np.ndarray:
        return _parse_integer_dates(values, self.date_unit) if self.date_unit else values

    def _from_ordinals(self, ordinals: np.ndarray) -> np.ndarray:
        if not self.date_unit:
            return ordinals
        dates = ordinals.astype("int64").astype(f"datetime64[{self.date_unit}]").astype("datetime64[s]")
        return pd.DatetimeIndex(dates).strftime(_DATE_FORMATS[self.date_unit]).to_numpy(float)

    def _compress_tails(self, values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - self.median) / self.tail_scale) if self.tail_scale else values

    def _standardize_values(self, values: np.ndarray, choice_indices: np.ndarray) -> np.ndarray:
        standardized = np.nan_to_num((self._compress_tails(values) - self.mean) / self.deviation)
        return np.where(choice_indices == 0, standardized, 0)[:, None]

    def _unstandardize_values(self, standardized: np.ndarray) -> np.ndarray:
        values = standardized[:, 0].astype(float) * self.deviation + self.mean
        if self.tail_scale:
            with np.errstate(over="ignore"):
                values = self.median + self.tail_scale * np.sinh(values)
        values = values.clip(*self.span)
        return values if self.decimals is None else values.round(self.decimals)


def _count_decimals(values: np.ndarray) -> int | None:
    """Return the fewest decimals that reproduce `values` in the narrowest of float32 and float64 that holds them."""
    with np.errstate(over="ignore", invalid="ignore"):
        is_float32 = np.array_equal(values.astype(np.float32), values)
        tolerance = 0 if is_float32 else 2 * np.spacing(np.abs(values))  # Covers results such as 0.1 + 0.2.
        for decimals in range(_MAX_DECIMALS + 1):
            rounded = values.round(decimals).astype(np.float32 if is_float32 else np.float64)
            if (np.abs(rounded - values) <= tolerance).all():
                return decimals
    return None


def _find_point_masses(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    frequent = np.flatnonzero(counts >= max(_MIN_MASS_COUNT, _MIN_MASS_FRACTION * len(values)))
    indices = [
        index
        for index in sorted(frequent, key=lambda index: -counts[index])
        if len(neighbor_counts := [*counts[max(0, index - 2) : index], *counts[index + 1 : index + 3]])
        and counts[index] >= _MASS_TO_NEIGHBOR_RATIO * np.median(neighbor_counts)
    ]
    return distinct[sorted(indices[:_MAX_POINT_MASSES])]


def _fit_tails(values: np.ndarray) -> dict[str, float]:
    """Return `median` and `tail_scale` if outliers would dominate the standard deviation."""
    low, median, high = np.percentile(values, [25, 50, 75])
    robust_std = (high - low) / 1.349
    is_heavy_tailed = 0 < _HEAVY_TAIL_STDS * robust_std < np.abs(values - median).max()
    return {"median": median, "tail_scale": 2 * robust_std} if is_heavy_tailed else {}


def _detect_date_unit(values: np.ndarray) -> tuple[str | None, np.ndarray]:
    """Return the unit of dates that are written as integers, and the few values that are not dates, such as 0."""
    distinct = np.unique(values)
    for unit in _DATE_FORMATS if not (distinct % 1).any() else ():
        sentinels = distinct[np.isnan(_parse_integer_dates(distinct, unit))]
        if len(sentinels) <= min(_MAX_DATE_SENTINELS, len(distinct) / 10):
            return unit, sentinels
    return None, distinct[:0]


def _parse_integer_dates(values: np.ndarray, unit: str) -> np.ndarray:
    """Return the number of `unit` periods since 1970 for each value, or NaN if it is not a valid date."""
    date_format, ordinals = _DATE_FORMATS[unit], np.full(len(values), np.nan)
    year_factor = 10 ** (len(date_format) - len("%Y"))
    in_range = (values >= _MIN_YEAR * year_factor) & (values < _MAX_YEAR * year_factor)
    text = values[in_range].astype("int64").astype(str)
    dates = pd.to_datetime(text, format=date_format, errors="coerce").to_numpy().astype(f"datetime64[{unit}]")
    ordinals[in_range] = np.where(np.isnat(dates), np.nan, dates.astype("int64"))
    return ordinals
