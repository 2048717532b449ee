"""The domains of chain genes: a range of integers, or a list of choices."""

import math
from typing import Annotated, Any, Self, cast

from numpy.random import Generator
from pydantic import Field, RootModel, model_validator

from neuroevo.core.errors import InputError
from neuroevo.core.schema import Schema

_MUTATION_LOG_STD = 0.3  # Standard deviation of the natural logarithm of the factor that mutates an integer.


class IntRangeGene(Schema):
    """A gene whose values are the integers from `min` to `max` inclusive, on a logarithmic scale."""

    min: int = Field(ge=0)
    max: int = Field(le=65_536)

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min > self.max:
            raise InputError(f"min ({self.min}) is above max ({self.max}).")
        return self

    @property
    def is_fixed(self) -> bool:
        """Whether the gene has only one possible value."""
        return self.min == self.max

    def sample_value(self, rng: Generator) -> int:
        """Return a random value, such that `value + 1` is log-uniform."""
        return self.get_nearest_value(int(math.exp(rng.uniform(math.log(self.min + 1), math.log(self.max + 2)))) - 1)

    def mutate_value(self, value: int, rng: Generator) -> int:
        """Return `value` scaled by a log-normal factor, changed by at least 1, and clipped to the range."""
        log_factor = rng.normal(0, _MUTATION_LOG_STD)
        return self.get_nearest_value(value + math.copysign(max(1, abs(value * math.expm1(log_factor))), log_factor))

    def get_nearest_value(self, value: float | None) -> int:
        """Return `value` rounded and clipped to the range, or `min` if it is None."""
        return self.min if value is None else min(self.max, max(self.min, round(value)))


class PositiveIntRangeGene(IntRangeGene):
    """An integer range that excludes 0."""

    min: int = Field(ge=1)


class CategoricalGene[T: (str | float)](RootModel[Annotated[list[T], Field(min_length=1)]]):
    """A gene whose values are listed. The first is the default; strings are unordered and numbers are ordinal."""

    @property
    def is_fixed(self) -> bool:
        """Whether the gene has only one possible value."""
        return len(set(self.root)) == 1

    def sample_value(self, rng: Generator) -> T:
        """Return one of the choices, uniformly at random."""
        return self.root[rng.integers(len(self.root))]

    def mutate_value(self, value: T, rng: Generator) -> T:
        """Return any other string, or the next lower or higher number. Return `value` if there is no other choice."""
        candidates = [choice for choice in self.root if choice != value]
        if not isinstance(value, str):
            numbers = cast("list[float]", candidates)
            lower, higher = sorted(n for n in numbers if n < value), sorted(n for n in numbers if n > value)
            candidates = cast("list[T]", lower[-1:] + higher[:1])
        return candidates[rng.integers(len(candidates))] if candidates else value

    def encode_value(self, value: T) -> list[float]:
        """Return the surrogate's features for `value`: a scaled one-hot vector of a string, or rank of a number."""
        if isinstance(value, str):
            return [0.5 * (value == choice) for choice in self.root]
        return [1.5 * sum(choice < value for choice in self.root) / len(self.root)]  # type: ignore[operator]

    def get_nearest_value(self, value: T | None) -> T:
        """Return the choice closest to `value`. None and unlisted strings map to the default."""
        if value is None or isinstance(value, str):
            return value if value in self.root else self.root[0]
        return min(self.root, key=lambda choice: abs(choice - value))  # type: ignore[operator]


Gene = IntRangeGene | CategoricalGene


def define_default_choice(value: str | float) -> Any:
    """Return the pydantic field of a `CategoricalGene` that is fixed to `value` if the encoding file omits it."""
    return Field(default=[value], validate_default=True)


class GeneSet(Schema):
    """A schema in which every field is a gene. Field order is the order of random draws, so it must not change."""

    def get_genes(self) -> dict[str, Gene]:
        """Return the genes by name, in field order."""
        return dict(self)
