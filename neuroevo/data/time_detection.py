"""Detection of a date column along which the target drifts, so that a shuffled split would be optimistic."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.columns import convert_to_days
from neuroevo.data.periods import find_calendar_columns, is_period_column, parse_calendar_columns, parse_periods
from neuroevo.data.probe import SAMPLE_SIZE, TrainingSampler
from neuroevo.data.readers import cells

_MIN_ROWS, _MIN_TIMES, _MIN_SERIES_LENGTH, _MAX_COLUMNS = 30, 8, 6, 4
_MIN_CORRELATION, _MIN_Z_SCORE = 0.35, 4.5
_SORTED_FRACTION, _MAX_MISSING_FRACTION = 0.9, 0.2
_WIDE_WINDOW, _ROWS_PER_FEATURE = 10, 5
_YEAR_DAYS = 365.2425
_TIMESTAMP_NAME_PATTERN = re.compile(r"(?:^|[\W_])(?:date|datetime|time|timestamp|ts)(?:$|[\W_])", re.IGNORECASE)
_MIN_TIMESTAMP = 1e7  # Both 20240131 and Unix times exceed it.


def get_time_columns(table: pd.DataFrame, time_key: str) -> list[str]:
    """Return the columns of `time_key`, which is a column's name, or the names of calendar fields joined by commas."""
    return [time_key] if time_key in table else time_key.split(",")


def find_period_keys(table: pd.DataFrame) -> list[str]:
    """Return the time keys of the period columns and of the sets of calendar fields."""
    periods = [name for name, dtype in table.dtypes.items() if dtype.kind == "O" and is_period_column(table[name])]
    return periods + [",".join(names) for names in find_calendar_columns(table)]


def parse_times(table: pd.DataFrame, day_first: bool | None) -> np.ndarray:
    """Return the times in the columns of a time key: dates and periods as days, numbers unchanged, NaN if missing."""
    if table.shape[1] > 1:
        return parse_calendar_columns(table)
    column = table.iloc[:, 0]
    if cells.is_date_column(column):
        return convert_to_days(column, day_first)[0]
    if is_period_column(column):
        values = parse_periods(column)
        invalid_cells = cells.convert_to_value_text(column[np.isnan(values)]).dropna()
    else:
        values, invalid_cells = cells.parse_numbers(column)
    cells.reject_invalid_values(invalid_cells, "the numbers or dates to order by")
    return values


def detect_time_key(
    sampler: TrainingSampler, group_column: str | None, day_first: dict[str, bool | None], period_keys: list[str]
) -> str | None:
    """Return the time key to order by. `day_first` has the format of each date column."""
    timestamps = [
        name
        for name, dtype in sampler.table.dtypes.items()
        if dtype.kind in "iuf" and _TIMESTAMP_NAME_PATTERN.search(name) and sampler.table[name].min() >= _MIN_TIMESTAMP
    ]
    # Periods are a fallback: next to a date column, they are usually derived from it and coarser.
    for time_keys in ([*sampler.date_columns, *timestamps], period_keys):
        drifts = {}
        for time_key in list(dict.fromkeys(time_keys))[:_MAX_COLUMNS]:
            with suppress(InputError):  # An ignored column may hold invalid dates.
                drifts[time_key] = _measure_drift(sampler, time_key, group_column, day_first.get(time_key))
        if any(drifts.values()):
            return max(drifts, key=drifts.__getitem__)
    return None


def _measure_drift(sampler: TrainingSampler, time_key: str, group_column: str | None, day_first: bool | None) -> float:
    """Return the first significant autocorrelation: of the table as one series, or of a panel's series."""
    names = get_time_columns(sampler.table, time_key)
    columns, group_column = sampler.table[names], None if group_column in names else group_column
    is_date = len(names) > 1 or time_key in sampler.date_columns or is_period_column(columns[time_key])
    steps = np.diff(parse_times(columns.iloc[sampler.row_indices[:SAMPLE_SIZE]], day_first))
    is_sorted = bool(max((steps > 0).sum(), (steps < 0).sum()) >= _SORTED_FRACTION * (np.abs(steps) > 0).sum())
    for key in (None, *(key for key in sampler.key_columns if key not in names)):
        rows, series = (
            sampler.sample_groups(key) if key else (sampler.sample_indices, np.zeros(len(sampler.sample_indices), int))
        )
        if len(rows) < max(_MIN_ROWS, _MIN_SERIES_LENGTH * (series.max(initial=0) + 1)):
            continue
        times = parse_times(columns.iloc[rows], day_first)
        if np.isnan(times).mean() > _MAX_MISSING_FRACTION or len(np.unique(times)) < _MIN_TIMES:
            continue
        order = np.lexsort((np.random.default_rng(0).random(len(rows)), times, series))
        order = order[~np.isnan(times[order])]
        rows, series, times = rows[order], series[order], times[order]
        groups = np.arange(len(rows))
        if group_column and not key:  # The rows of one group resemble each other at any distance in time.
            groups = pd.factorize(sampler.table[group_column].iloc[rows].astype("str"))[0]
        targets, features = sampler.get_targets(rows), sampler.get_features(rows, [*names, key or time_key])
        features = features[:, : len(rows) // _ROWS_PER_FEATURE]
        calendar = _encode_calendar(times, is_sorted, is_date)
        correlation = _measure_autocorrelation(targets, np.column_stack([features, *calendar]), series, groups)
        if correlation >= _MIN_CORRELATION:
            return correlation
    return 0


def _encode_calendar(times: np.ndarray, is_sorted: bool, is_date: bool) -> list[np.ndarray]:
    """Return features for the effects of a date that do not count as drift.

    Those are the cycles that repeat in the data; and, of a date that does not order the rows, such as a date of
    birth, also a smooth trend.
    """
    features, span = [], np.ptp(times)
    if not is_sorted:
        ranks = pd.Series(times).rank(pct=True).to_numpy()
        features += [ranks, ranks**2, ranks**3, (times - times.min()) / (span or 1)]
    for period, bin_count in ((1, 24), (7, 7), (_YEAR_DAYS, 12)) if is_date else ():
        if span >= (2 if is_sorted else 0.9) * period:
            phases = times % period / period
            bins = np.floor(phases * bin_count + 1e-6)
            features += [np.sin(2 * np.pi * phases), np.cos(2 * np.pi * phases)]
            features += [bins == value for value in np.unique(bins)[1:] if len(times) >= 10 * bin_count]
    return features


def _measure_autocorrelation(
    targets: np.ndarray, features: np.ndarray, series: np.ndarray, groups: np.ndarray
) -> float:
    """Return how well a row's neighbors in time predict what a linear model cannot, or 0 if that is insignificant.

    The rows are sorted by series and time. A neighbor is of the same series and of another group.
    """

    def center_by_series(values: np.ndarray) -> np.ndarray:
        return values - pd.DataFrame(values).groupby(series).transform("mean").to_numpy()

    def average_neighbors(values: np.ndarray, radius: int) -> np.ndarray:
        sums, counts = np.zeros_like(values), np.zeros((len(values), 1))
        for lag in range(1, radius + 1):
            is_pair = ((series[lag:] == series[:-lag]) & (groups[lag:] != groups[:-lag]))[:, None]
            for destination, origin in ((slice(lag, None), slice(-lag)), (slice(-lag), slice(lag, None))):
                sums[destination] += is_pair * values[origin]
                counts[destination] += is_pair
        return sums / np.maximum(counts, 1)

    if not targets.size:
        return 0
    targets, features = center_by_series(targets), center_by_series(features.astype(float))
    projection = np.linalg.solve(features.T @ features + 1e-4 * np.eye(features.shape[1]), features.T)
    residuals = targets - features @ (projection @ targets)
    is_unexplained = residuals.var(axis=0) > 1e-4 * targets.var(axis=0) + 1e-12
    max_correlation = 0.0
    for values, radius in ((targets, 1), (residuals, 1), (residuals, _WIDE_WINDOW)):
        predictions = average_neighbors(values, radius)
        predictions -= features @ (projection @ predictions)
        norms = np.linalg.norm(predictions, axis=0) * np.linalg.norm(residuals, axis=0)
        max_correlation = max(
            max_correlation, ((predictions * residuals).sum(axis=0) / (norms + 1e-12))[is_unexplained].max(initial=0)
        )
    # Each pair of neighbors enters the correlation twice, which halves the effective sample size.
    effective_size = (groups[1:] != groups[:-1]).sum() / 2
    return max_correlation if np.arctanh(min(max_correlation, 0.999)) * np.sqrt(effective_size) >= _MIN_Z_SCORE else 0
