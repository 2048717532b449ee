"""The readers' output before preprocessing, and the size limits that all readers enforce."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError

MAX_VALUES, MAX_COLUMNS = 2_000_000_000, 20_000


@dataclass(frozen=True)
class RawData:
    """The inputs and targets of one split or batch, before preprocessing."""

    x: Any  #: A DataFrame, or images as an array (count, channels, height, width).
    y: Any = None  #: None while the target is still a column of `x`.
    files: Sequence[str] = ()  #: The name of each image file.
    notes: Sequence[str] = ()  #: What the reader decided or skipped, printed at the start of a run.

    @property
    def is_table(self) -> bool:
        return isinstance(self.x, pd.DataFrame)

    def __len__(self) -> int:
        return len(self.x)

    def select_rows(self, indices: np.ndarray) -> "RawData":
        """Return the rows at `indices`, which must be ascending. `y` must be a pandas object."""
        if len(indices) == len(self):
            return self
        return RawData(self.x.iloc[indices] if self.is_table else self.x[indices], self.y.iloc[indices])


def check_width(column_count: int) -> None:
    """Raise InputError if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise InputError(f"The table has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.")


def check_size(shape: Sequence[int], source: object) -> None:
    """Raise InputError if `shape` has more than `MAX_VALUES` values: each worker keeps all the data in memory."""
    if (value_count := math.prod(shape)) > MAX_VALUES:
        raise InputError(f"{source} would take {value_count:,} input values; the limit is {MAX_VALUES:,}.")
