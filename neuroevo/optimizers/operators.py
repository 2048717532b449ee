"""Variation operators of the genetic algorithm, batched over rows of weights."""

from typing import Literal

import torch
from torch import Tensor

from neuroevo.kernels.layout import ACTIVATIONS, ParameterLayout
from neuroevo.kernels.random import RandomSource

Crossover = Literal["none", "one-point", "two-point", "uniform", "arithmetic", "two-point-arithmetic"]
_MIN_DIFFERING_GENE_COUNT = 4


def draw_crossover_fractions(kind: Crossover, pair_count: int, gene_count: int, random_source: RandomSource) -> Tensor:
    """Return the fraction of each gene that a child takes from its second parent. Its sibling takes the rest."""
    if kind == "uniform":
        return random_source.draw_uniform(pair_count, gene_count).round_()
    fractions = random_source.draw_uniform(pair_count, 1)
    if kind == "arithmetic":
        return fractions.expand(pair_count, gene_count)
    cut_points = random_source.draw_integers(gene_count + 1, 2, pair_count, 1)
    if kind == "one-point":
        cut_points[1] = gene_count
    indices = torch.arange(gene_count, device=cut_points.device)
    is_between_cuts = (indices >= cut_points[0]) != (indices >= cut_points[1])
    return is_between_cuts * (fractions if kind == "two-point-arithmetic" else torch.ones_like(fractions))


def can_mate(first: Tensor, second: Tensor, threshold: float) -> Tensor:
    """Return whether each pair differs by more than `threshold` in enough genes for crossover to have an effect."""
    return ((first - second).abs_() > threshold).sum(dim=-1) >= _MIN_DIFFERING_GENE_COUNT


def encode_binary(values: Tensor, lower_bounds: Tensor, upper_bounds: Tensor, bit_count: int) -> Tensor:
    """Return the index of the nearest of 2^bit_count evenly spaced levels between the bounds."""
    max_code = 2**bit_count - 1
    return ((values - lower_bounds) / (upper_bounds - lower_bounds) * max_code).round_().clamp_(0, max_code).int()


def decode_binary(codes: Tensor, lower_bounds: Tensor, upper_bounds: Tensor, bit_count: int) -> Tensor:
    """Return the values of the levels that `encode_binary` returned."""
    return torch.lerp(lower_bounds, upper_bounds, codes.to(lower_bounds.dtype) / (2**bit_count - 1))


def flip_bits(codes: Tensor, bit_count: int, probability: float, random_source: RandomSource) -> Tensor:
    """Return `codes` with each of the lowest `bit_count` bits flipped independently."""
    for bit in range(bit_count):
        codes = codes ^ ((random_source.draw_uniform(*codes.shape) < probability).int() << bit)
    return codes


def remove_dead_neurons(population: Tensor, layout: ParameterLayout) -> None:
    """Zero, in place, every weight of a hidden unit that has no inputs or no outputs. No network's output changes."""
    assert layout.stack is not None
    parameters = layout.split_parameters(population)
    for layer, activation in enumerate(layout.stack.activations[:-1]):
        incoming, bias, outgoing, next_bias = parameters[2 * layer : 2 * layer + 4]
        is_constant = ~incoming.any(dim=2)
        # A unit without inputs still outputs the activation of its bias, which is folded into the next layer's bias.
        next_bias += (outgoing @ (ACTIVATIONS[activation](bias) * is_constant)[..., None])[..., 0]
        is_alive = ~is_constant & outgoing.any(dim=1)
        incoming *= is_alive[:, :, None]
        bias *= is_alive
        outgoing *= is_alive[:, None, :]
