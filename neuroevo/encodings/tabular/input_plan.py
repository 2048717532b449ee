"""Expands input genes into the terms, knots and table entries of an input layer."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from neuroevo.data.table_profile import TableProfile
from neuroevo.encodings.tabular.input_genes import EMBEDDING, PERIODIC, PIECEWISE, QUANTILE, RAW, TARGET, THRESHOLD

# Inputs are standardized, so this ramp is a step for any two values that float32 can tell apart well.
_THRESHOLD_SLOPE = 1e5
_UNBOUNDED = (-3e38, 3e38)
_ZERO_KNOT = 0  # The index of a constant 0 that precedes the stored knots.
_REFERENCE_BIN_COUNT = 8  # Finer bins are more correlated, so training scales them down from this count.
_IMPORTANCE_FLOOR = 0.003  # Relative to the most important column.


class Term(NamedTuple):
    """The function clamp(factor * (x - start) / (end - start) + shift, lower, upper) of one input x.

    `start` and `end` are indices of knots. If they are equal, the divisor is 1.
    """

    source: int
    start: int = _ZERO_KNOT
    end: int = _ZERO_KNOT
    factor: float = 1.0
    shift: float = 0.0
    lower: float = _UNBOUNDED[0]
    upper: float = _UNBOUNDED[1]


class FeatureKey(NamedTuple):
    """Identifies a feature. Features of two networks that have equal keys have equal terms."""

    kind: int
    column: int
    position: int = 0
    resolution: int = 0


@dataclass
class InputPlan:
    """An input layer as plain lists. Features are single terms, then sines of terms, then weighted sums of terms."""

    keys: list[FeatureKey] = field(default_factory=list)  #: One per feature.
    scales: list[float] = field(default_factory=list)  #: The factor of each feature during training.
    terms: list[Term] = field(default_factory=list)
    knots: list[float] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)  #: The number of terms of each weighted sum.
    trainable_entries: list[float] = field(default_factory=list)  #: The weights of the first of those terms.
    frozen_entries: list[float] = field(default_factory=list)
    #: By column: the input that training appends to a row to make that column's target statistic out-of-fold.
    correction_inputs: dict[int, int] = field(default_factory=dict)

    def add_knots(self, values: list[float]) -> int:
        """Append `values`, and return the index of the first."""
        self.knots += values
        return len(self.knots) - len(values) + 1

    def add_feature(self, key: FeatureKey, terms: list[Term], scale: float) -> None:
        """Append a feature of `terms`."""
        self.keys.append(key)
        self.scales.append(scale)
        self.terms += terms
        if key.kind >= QUANTILE:
            self.table_sizes.append(len(terms))


def create_input_plan(profile: TableProfile, sizes: np.ndarray, offsets: np.ndarray, emphasis: float) -> InputPlan:
    """Return the plan for a matrix of `sizes` by kind and column. `offsets` has each column's first input index."""
    plan, importances = InputPlan(), np.array(profile.importances)
    column_scales = (importances / importances.max() + _IMPORTANCE_FLOOR) ** emphasis
    column_scales /= np.sqrt(np.mean(column_scales[sizes.any(axis=0)] ** 2))
    for kind, column in np.argwhere(sizes).tolist():
        size, offset, scale = int(sizes[kind, column]), int(offsets[column]), float(column_scales[column])
        input_terms = [Term(offset + index) for index in range(profile.widths[column])]
        if kind == RAW:
            for position, term in enumerate(input_terms):
                plan.add_feature(FeatureKey(kind, column, position), [term], scale)
        elif kind == PIECEWISE:
            scale *= min(1, math.sqrt(_REFERENCE_BIN_COUNT / size))
            for position, term in enumerate(_add_bins(plan, profile.knots[column], size, offset)):
                plan.add_feature(FeatureKey(kind, column, position, size), [term], scale)
        elif kind == THRESHOLD:
            for position, split_index in enumerate(np.flatnonzero(profile.split_columns == column)[:size]):
                source, threshold = profile.splits[split_index]
                knot, source = plan.add_knots([threshold]), source - int(profile.input_offsets[column]) + offset
                term = Term(source, knot, knot, _THRESHOLD_SLOPE, 0.5, 0, 1)
                plan.add_feature(FeatureKey(kind, column, position), [term], scale)
        elif kind == PERIODIC:
            # The period exceeds the range by one mean gap, so that hour 23 is next to hour 0 and not equal to it.
            first, *inner, last = profile.knots[column]
            knot = plan.add_knots([first, last + (last - first) / (len(inner) + 1)])
            for position in range(2 * size):
                term = Term(offset, knot, knot + 1, math.tau * (position // 2 + 1), position % 2 * math.pi / 2)
                plan.add_feature(FeatureKey(kind, column, position), [term], scale / math.sqrt(size))
        elif kind == QUANTILE:
            terms = _add_bins(plan, profile.knots[column], size, offset)
            plan.add_feature(FeatureKey(kind, column, 0, size), terms, scale)
            plan.trainable_entries += [math.sqrt(12) / size] * size  # A uniform variable with a variance of 1.
        else:
            for position in range(size):
                plan.add_feature(FeatureKey(kind, column, position), input_terms, scale)
            if kind == EMBEDDING:
                plan.trainable_entries += [math.nan] * (size * len(input_terms))  # The module draws them at random.
            elif kind == TARGET:
                plan.frozen_entries += profile.level_statistics[column]
                plan.correction_inputs[column] = sum(profile.widths) + sum(map(bool, profile.level_statistics[:column]))
    return plan


def _add_bins(plan: InputPlan, knots: list[float], bin_count: int, source: int) -> list[Term]:
    """Store the edges of `bin_count` quantile bins, and return a ramp from 0 to 1 across each."""
    start = plan.add_knots([knots[round(index * (len(knots) - 1) / bin_count)] for index in range(bin_count + 1)])
    return [Term(source, knot, knot + 1, lower=0, upper=1) for knot in range(start, start + bin_count)]
