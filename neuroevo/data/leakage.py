"""Detection of target leakage: columns that alone determine the target."""

import numpy as np
import pandas as pd

from neuroevo.data.readers import cells

_MIN_ROW_COUNT, _MAX_SAMPLE_SIZE = 50, 2000
_MAX_UNEXPLAINED_FRACTION = 0.002  # Relative to the target's variation between rows in random order.


def find_leaky_columns(table: pd.DataFrame, targets: np.ndarray) -> list[str]:
    """Return the columns for which sorting by the column gives adjacent rows nearly equal targets.

    Integer `targets` are class indices; float `targets` are regression values.
    """
    if len(table) < _MIN_ROW_COUNT or table.shape[1] < 2:
        return []
    row_indices = np.random.default_rng(0).permutation(len(table))[:_MAX_SAMPLE_SIZE]
    y, leaky_columns = targets[row_indices].reshape(len(row_indices), -1), []
    class_count = len(np.unique(y)) if y.dtype.kind == "i" else 0
    # Ranks keep the large differences in the tails from dominating the variation.
    y = y if class_count else pd.DataFrame(y).rank().to_numpy()

    def compute_variation(sorted_targets: np.ndarray) -> np.ndarray:
        differences = np.diff(sorted_targets, axis=0)
        return differences != 0 if class_count else differences**2

    baseline_variation = compute_variation(y).sum(axis=0)
    for name, series in table.iloc[row_indices].items():
        values, invalid_values = cells.parse_numbers(series)
        values = pd.factorize(series)[0] if len(invalid_values) else values
        values = np.nan_to_num(values, nan=-1e300)
        order = values.argsort(kind="stable")
        variation, is_tied = compute_variation(y[order]), np.diff(values[order]) == 0
        # In a low-cardinality column, only rows with equal values count as adjacent.
        variation = (
            variation[is_tied].sum(axis=0) if is_tied.mean() > 0.9 else variation.sum(axis=0) - max(class_count - 1, 0)
        )
        if ((variation <= _MAX_UNEXPLAINED_FRACTION * baseline_variation) & (baseline_variation >= 10)).any():
            leaky_columns.append(str(name))
    return leaky_columns
