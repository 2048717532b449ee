"""Representations of a population of weight vectors.

A population is either a matrix with one individual per row, or a center plus structured perturbations, which is cheaper
to score.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from neuroevo.kernels.layout import ParameterLayout


@dataclass(frozen=True)
class AntitheticPopulation:
    """Mirrored samples: individuals 2i and 2i + 1 are `center` plus and minus `scale` times perturbation i."""

    center: Tensor
    noise: Tensor  #: One row per pair.
    scale: float = 1.0

    def __len__(self) -> int:
        return 2 * len(self.noise)

    def __getitem__(self, individuals: slice) -> Tensor:
        """Return the weight vectors of a contiguous range of individuals, one per row."""
        start, stop, _ = individuals.indices(len(self))
        perturbations = self.scale * self.get_perturbations(slice(start // 2, (stop + 1) // 2))
        interleaved = torch.stack([self.center + perturbations, self.center - perturbations], dim=1).flatten(0, 1)
        return interleaved[start % 2 :][: stop - start]

    def get_perturbations(self, pairs: slice) -> Tensor:
        """Return the unscaled perturbations of a range of pairs, one per row."""
        return self.noise[pairs]

    def compute_weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the unscaled perturbations, given one weight per pair."""
        return weights @ self.noise


@dataclass(frozen=True)
class LowRankPopulation(AntitheticPopulation):
    """Mirrored samples in which the perturbation of each weight matrix is A B' / sqrt(rank).

    `noise` holds the factors A and B of each matrix, and the full perturbation of each vector parameter.
    """

    layout: ParameterLayout = ParameterLayout(())  # noqa: RUF009
    rank: int = 1

    @staticmethod
    def get_noise_sizes(layout: ParameterLayout, rank: int) -> list[int]:
        """Return the number of `noise` columns that each parameter of `layout` requires."""
        return [
            rank * (shape[0] + math.prod(shape[1:])) if len(shape) > 1 else math.prod(shape) for shape in layout.shapes
        ]

    def iterate_factors(self, pairs: slice) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield (A / sqrt(rank), B') for each matrix parameter, and (perturbations, None) for each vector parameter."""
        segments = self.noise[pairs].split(self.get_noise_sizes(self.layout, self.rank), dim=1)
        for segment, shape in zip(segments, self.layout.shapes, strict=True):
            if len(shape) > 1:
                factors = segment.unflatten(1, (-1, self.rank))
                yield factors[:, : shape[0]] / math.sqrt(self.rank), factors[:, shape[0] :].mT
            else:
                yield segment, None

    def get_perturbations(self, pairs: slice) -> Tensor:
        """Return the unscaled perturbations of a range of pairs, with the factors multiplied out."""
        return torch.cat([a if b is None else (a @ b).flatten(1) for a, b in self.iterate_factors(pairs)], dim=1)

    def compute_weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the unscaled perturbations, without materializing any of them."""
        sums = [
            weights @ a if b is None else torch.einsum("pok,pki->oi", weights[:, None, None] * a, b).flatten()
            for a, b in self.iterate_factors(slice(None))
        ]
        return torch.cat(sums)


Population = Tensor | AntitheticPopulation


def split_range(count: int, size: int) -> list[slice]:
    """Return consecutive slices of length `size` (at least 1) that cover `range(count)`. The last may be shorter."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
