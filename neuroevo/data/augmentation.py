"""Synthetic rows near a table's training rows, for a teacher to label (after MUNGE; Bucila et al. 2006)."""

import numpy as np
from numpy.random import Generator

from neuroevo.data.table_profile import MAX_BIN_COUNT, TableProfile

_SWAP_PROBABILITY = 0.5  # For each column.
_JITTER_PROBABILITY, _JITTER_STD = 0.2, 0.15  # Inputs are standardized.
# A donor is the nearest of this many random rows. That keeps the time linear, and gives a row different donors.
_DONOR_CANDIDATE_COUNT, _CHUNK_ROW_COUNT = 256, 1024


def augment_rows(x: np.ndarray, row_indices: np.ndarray, profile: TableProfile, rng: Generator) -> np.ndarray:
    """Return copies of the rows `row_indices`, with some columns from a similar row and some numbers jittered."""
    rows, weights = x[row_indices], np.sqrt(profile.importances, dtype=np.float32).repeat(profile.widths)
    for start in range(0, len(rows), _CHUNK_ROW_COUNT):
        chunk, indices = rows[start : start + _CHUNK_ROW_COUNT], row_indices[start : start + _CHUNK_ROW_COUNT]
        candidate_indices = rng.integers(len(x), size=_DONOR_CANDIDATE_COUNT)
        candidates = x[candidate_indices] * weights
        distances = np.square(candidates).sum(axis=1) - 2 * (chunk * weights) @ candidates.T  # Less a row's own norm.
        distances[indices[:, None] == candidate_indices] = np.inf
        is_swapped = rng.random((len(chunk), len(profile.widths)), np.float32) < _SWAP_PROBABILITY
        np.copyto(chunk, x[candidate_indices[distances.argmin(axis=1)]], where=is_swapped.repeat(profile.widths, 1))
    continuous_inputs = profile.input_offsets[[len(knots) > MAX_BIN_COUNT // 2 for knots in profile.knots]]
    shape = len(rows), len(continuous_inputs)
    is_jittered = rng.random(shape, np.float32) < _JITTER_PROBABILITY
    rows[:, continuous_inputs] += _JITTER_STD * rng.standard_normal(shape, np.float32) * is_jittered
    return rows
