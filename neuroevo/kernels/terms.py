"""Clipped affine functions of single inputs, from which every input encoding of a table is composed."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Terms(NamedTuple):
    """The functions clamp((x[source] - origin) * slope, lower, upper). Each field has one entry per function."""

    sources: Tensor
    origins: Tensor
    slopes: Tensor
    lower_bounds: Tensor
    upper_bounds: Tensor

    @classmethod
    def concatenate_parts(cls, parts: Sequence["Terms"]) -> Self:
        """Return the functions of all `parts`, in order."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def select_range(self, start: int, stop: int | None = None) -> "Terms":
        """Return the functions from index `start` up to `stop`."""
        return Terms(*(field[start:stop] for field in self))

    def compute_values(self, inputs: Tensor) -> Tensor:
        """Return a (function, example) tensor for `inputs` of shape (input, example)."""
        values = inputs.index_select(0, self.sources).sub_(self.origins[:, None]).mul_(self.slopes[:, None])
        # On a CPU, `clamp` is not vectorized for two broadcast bounds.
        return values.clamp_min_(self.lower_bounds[:, None]).clamp_max_(self.upper_bounds[:, None])
