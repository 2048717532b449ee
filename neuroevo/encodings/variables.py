"""The gene types of a user's search space: `Float`, `Int` and `Choice`.

Each maps a coordinate in [0, 1] to one of its values, so that any continuous optimizer can search the space.
"""

import copy
import json
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.random import Generator

from neuroevo.core.errors import InputError, format_names, make_unknown_name_error

#: A gene is active only if each named gene has the given value, or one of a list of values.
GeneConditions = Mapping[str, object] | None
type Label = Any  #: The JSON value that represents a choice in a genome.
_FEATURE_SCALE = 2.2  # Makes two random coordinates as far apart in feature space as two random choices.
_MUTATION_STDS = (0.01, 0.04, 0.12, 0.3)  # As fractions of the range. Each mutation picks one at random.
_MAX_EXACT_FLOAT = 2**52  # Above it, float64 cannot represent an integer plus 0.5.


@dataclass(frozen=True)
class Float:
    """A gene whose values are the real numbers from `low` to `high`, inclusive.

    Args:
        low: The lower bound.
        high: The upper bound.
        log: Sample and mutate on a logarithmic scale. Requires `low` > 0.
        when: Makes the gene conditional. It maps names of earlier genes to a value or a list of values, and the gene
            is active only if all of them match. An inactive gene is omitted from the genes that your function receives.

    Raises:
        InputError: If a bound or the length of the range is not finite, `low` > `high`, or `log` with `low` <= 0.
    """

    low: float
    high: float
    _: KW_ONLY
    log: bool = False
    when: GeneConditions = None

    def __post_init__(self) -> None:
        if not all(isinstance(bound, numbers.Real) and math.isfinite(bound) for bound in (self.low, self.high)):
            raise InputError(f"`low` and `high` must be finite numbers; got {self.low!r} and {self.high!r}.")
        if self.low > self.high:
            raise InputError(f"`low` ({self.low}) is above `high` ({self.high}).")
        if math.isinf(float(self.high) - float(self.low)):
            raise InputError(f"The range from {self.low} to {self.high} is too wide: its length overflows float64.")
        if self.log and self.low <= 0:
            raise InputError(f"A logarithmic range requires `low` above 0; got {self.low}.")

    def _get_sampling_bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def decode_value(self, coordinate: float) -> float:
        """Return the value at `coordinate`, where 0 is `low` and 1 is `high`."""
        low, high = self._get_sampling_bounds()
        value = low * (high / low) ** coordinate if self.log else low + (high - low) * coordinate
        return float(self.high if coordinate >= 1 else min(max(value, self.low), self.high))

    def get_coordinate(self, value: float) -> float:
        """Return the coordinate of `value` in [0, 1]."""
        low, high = self._get_sampling_bounds()
        if low == high:
            return 0.5
        return math.log(value / low) / math.log(high / low) if self.log else (value - low) / (high - low)

    def mutate_value(self, value: float, rng: Generator) -> float:
        """Return `value` after a Gaussian step in its coordinate, clipped to the range."""
        step = rng.normal(0, _MUTATION_STDS[rng.integers(len(_MUTATION_STDS))])
        return self.decode_value(min(max(self.get_coordinate(value) + step, 0), 1))

    def encode_value(self, value: float) -> list[float]:
        """Return the surrogate's feature for `value`: its centered and scaled coordinate."""
        return [_FEATURE_SCALE * (self.get_coordinate(value) - 0.5)]

    def parse_value(self, value: Any) -> float:
        """Return a user's value as a genome stores it. Raise InputError unless it is a number in the range."""
        if not (isinstance(value, numbers.Real) and float(self.low) <= float(value) <= float(self.high)):
            raise InputError(f"{value!r} is not a number from {self.low} to {self.high}.")
        return float(value)

    def get_argument(self, value: float) -> float:
        """Return a genome's value as the user's function receives it, which for a number is unchanged."""
        return value

    def serialize_domain(self) -> str:
        """Return the type, bounds and scale as a string. Runs store it, so its format must not change."""
        return f"{type(self).__name__}({float(self.low)!r}, {float(self.high)!r}, log={self.log})"


class Int(Float):
    """A gene whose values are the integers from `low` to `high`, inclusive.

    Args:
        low: The smallest value.
        high: The largest value.
        log: Sample and mutate on a logarithmic scale. Requires `low` > 0.
        when: Makes the gene conditional on earlier genes, as for `Float`.

    Raises:
        InputError: If a bound is not an integer, or for the same reasons as `Float`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1:
            raise InputError(f"Int requires integer bounds; got {self.low} and {self.high}. Use Float.")

    def _get_sampling_bounds(self) -> tuple[float, float]:
        return self.low - 0.5, self.high + 0.5  # After rounding, the bounds are as likely as their neighbors.

    def decode_value(self, coordinate: float) -> int:
        """Return the integer at `coordinate`, where 0 is `low` and 1 is `high`."""
        low, high = int(self.low), int(self.high)
        if self._requires_integer_arithmetic():
            return min(low + int(Fraction(coordinate) * (high - low + 1)), high)
        return min(max(round(super().decode_value(coordinate)), low), high)

    def get_coordinate(self, value: float) -> float:
        """Return the coordinate of `value` in [0, 1]."""
        if self._requires_integer_arithmetic():
            return (value - int(self.low) + 0.5) / (int(self.high) - int(self.low) + 1)
        return super().get_coordinate(value)

    def _requires_integer_arithmetic(self) -> bool:
        return not self.log and max(-int(self.low), int(self.high)) > _MAX_EXACT_FLOAT

    def mutate_value(self, value: float, rng: Generator) -> float:
        """Return `value` after a Gaussian step, or after a step of 1 if the Gaussian step rounds to no change."""
        if (mutated := super().mutate_value(value, rng)) != value:
            return mutated
        return min(max(value + int(rng.choice([-1, 1])), int(self.low)), int(self.high))

    def parse_value(self, value: Any) -> int:
        """Return a user's value as a genome stores it. Raise InputError unless it is an integer in the range."""
        if super().parse_value(value) % 1:
            raise InputError(f"{value!r} is not an integer.")
        if not int(self.low) <= int(value) <= int(self.high):
            raise InputError(f"{value!r} is not a number from {self.low} to {self.high}.")
        return int(value)


class Choice:
    """A gene that takes one of several values. A plain list is equivalent, but cannot have `when`.

    Args:
        values: The choices, which may be any objects. Three or more numbers are treated as ordinal, unless they are
            0, 1, 2 and so on. A run stores classes and functions by name, and other non-JSON objects by their `repr`.
        when: Makes the gene conditional on earlier genes, as for `Float`.

    Raises:
        InputError: If `values` is empty, or two values would be stored identically.
    """

    def __init__(self, values: Iterable[object], *, when: GeneConditions = None) -> None:
        self.values, self.when = list(values), when
        self.labels = [_convert_to_label(value) for value in self.values]
        self._indices = {repr(label): index for index, label in enumerate(self.labels)}
        if not self.values or len(self._indices) < len(self.values):
            raise InputError(f"Choices must be non-empty and distinct; got [{format_names(self.labels)}].")
        # The values 0, 1, 2 and so on are usually category codes, whose order is arbitrary.
        is_numeric = all(type(label) in (int, float) for label in self.labels)
        self.is_ordinal = is_numeric and len(self.values) > 2 and self.labels != list(range(len(self.values)))
        self._ranks = np.argsort(self.labels).argsort().tolist() if self.is_ordinal else range(len(self.values))
        ranked_labels = sorted(zip(self._ranks, self.labels, strict=True), key=lambda pair: pair[0])
        self._labels_by_rank = [label for _, label in ranked_labels]

    def decode_value(self, coordinate: float) -> Label:
        """Return the label at `coordinate`. Each choice covers an equal interval; ordinal choices are sorted."""
        return self._labels_by_rank[min(int(coordinate * len(self.values)), len(self.values) - 1)]

    def get_coordinate(self, label: Label) -> float:
        """Return the midpoint of the interval of coordinates that maps to `label`."""
        return (self._ranks[self._indices[repr(label)]] + 0.5) / len(self.values)

    def mutate_value(self, label: Label, rng: Generator) -> Label:
        """Return another label at random. An ordinal gene instead steps to an adjacent rank with probability 0.7."""
        count = len(self.values)
        if self.is_ordinal and rng.random() < 0.7:
            return self.decode_value(max(self.get_coordinate(label) + rng.choice([-1, 1]) / count, 0))
        return self.labels[(self._indices[repr(label)] + rng.integers(1, max(count, 2))) % count]

    def encode_value(self, label: Label) -> list[float]:
        """Return the surrogate's features for `label`: a scaled one-hot vector, plus the coordinate if ordinal."""
        one_hot = [0.0] * len(self.values)
        one_hot[self._indices[repr(label)]] = 0.25 if self.is_ordinal else 0.5**0.5
        return [*one_hot, _FEATURE_SCALE * (self.get_coordinate(label) - 0.5)] if self.is_ordinal else one_hot

    def parse_value(self, value: object) -> Label:
        """Return the label of a user's value. Raise InputError unless it is one of the choices."""
        if repr(label := _convert_to_label(value)) in self._indices:
            return label
        if label not in self.labels:
            raise InputError(f"{value!r} is not one of {format_names(self.labels)}.")
        return self.labels[self.labels.index(label)]  # An equal value of another type, such as 1.0 for 1.

    def get_argument(self, label: Label) -> object:
        """Return the user's original object for `label`, copied if it is mutable."""
        return _copy_mutable(self.values[self._indices[repr(label)]])

    def serialize_domain(self) -> str:
        """Return the labels as a JSON list. Runs store it, so its format must not change."""
        return json.dumps(self.labels)


Variable = Float | Choice


def _copy_mutable(value: object) -> object:
    """Copy unhashable values, which the user's function could modify. Hashable objects keep their identity."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copy_mutable, value))
    if type(value) is dict:
        return {key: _copy_mutable(item) for key, item in value.items()}
    return value if isinstance(value, Hashable) else copy.deepcopy(value)


def _convert_to_label(value: object) -> Label:
    """Return `value` as JSON data. Classes and functions become their names, and other objects their `repr`."""

    def convert_non_json(item: object) -> object:
        return item.tolist() if isinstance(item, np.generic | np.ndarray) else getattr(item, "__name__", repr(item))

    return json.loads(json.dumps(value, default=convert_non_json, sort_keys=True), parse_constant=str)


def parse_variable(definition: object) -> Variable:
    """Return the gene for a definition: a `Variable`, a sequence of choices, or a TOML table."""
    if isinstance(definition, Variable):
        return definition
    if isinstance(definition, list | range | np.ndarray):
        return Choice(definition)
    if not isinstance(definition, Mapping):
        raise InputError(f"Expected a list of choices, ne.Int(low, high) or ne.Float(low, high); got {definition!r}.")
    valid_keys = ("choices", "when") if "choices" in definition else ("min", "max", "log", "when")
    for key in definition.keys() - valid_keys:
        raise make_unknown_name_error("setting", key, valid_keys)
    if "choices" in definition:
        return Choice(definition["choices"], when=definition.get("when"))
    low, high = definition.get("min"), definition.get("max")
    gene_type: Any = Int if isinstance(low, int) and isinstance(high, int) else Float  # It rejects a missing bound.
    return gene_type(low, high, log=bool(definition.get("log")), when=definition.get("when"))
