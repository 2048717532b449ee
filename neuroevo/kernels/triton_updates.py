"""The updates of global-best PSO and of OpenAI-ES as two Triton kernels each, which pass over the population once.

The first kernel compares the losses. In the second, a program owns a block of columns in every row, so no two programs
touch the same weight. Random numbers are a function of the seed and the generation (Philox), and the generation is
counted on the device, so one CUDA graph can hold many generations.
"""

from abc import ABC, abstractmethod

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_POPULATION_SIZE = 4096  #: One program holds all the losses.
_TILE_ROW_COUNT, _TILE_COLUMN_COUNT = 16, 64
# Indices in the tensor of counters. The best individual's index is -1 if the generation did not lower the best loss.
_SEED, _GENERATION, _BEST_INDIVIDUAL, _BEST_ARCHIVED = (tl.constexpr(index) for index in range(4))


def pad_columns(values: Tensor) -> Tensor:
    """Return a copy of `values` that is a view of a buffer whose rows are zero-padded to a whole number of tiles."""
    column_count = values.shape[-1]
    buffer = values.new_zeros(*values.shape[:-1], column_count + -column_count % _TILE_COLUMN_COUNT)
    return buffer[..., :column_count].copy_(values)


@triton.jit
def _record_generation(losses: tl.tensor, best_loss: tl.tensor, counters: tl.tensor) -> None:
    min_loss, index = tl.min(losses, 0, return_indices=True)
    previous_loss, generation = tl.load(best_loss), tl.load(counters + _GENERATION)
    tl.store(counters + _BEST_INDIVIDUAL, tl.where(min_loss < previous_loss, index, -1))
    tl.store(best_loss, tl.minimum(min_loss, previous_loss))
    tl.store(counters + _GENERATION, generation + 1)


@triton.jit
def _get_random_offsets(counters: tl.tensor, row: tl.tensor, stride: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Return `count` Philox offsets per row, which no other row, program or generation has."""
    column = tl.program_id(0) * count + tl.arange(0, count)[None, :]
    return (tl.load(counters + _GENERATION) << 32) + row * stride + column


@triton.jit
def _compare_particles(
    losses: tl.tensor,
    best_loss: tl.tensor,
    counters: tl.tensor,
    archive_losses: tl.tensor,
    improvement_flags: tl.tensor,
    size: tl.tensor,
    padded_size: tl.constexpr,
) -> None:
    row = tl.arange(0, padded_size)
    current = tl.load(losses + row, row < size, float("inf"))
    archived = tl.load(archive_losses + row, row < size, float("inf"))
    tl.debug_barrier()
    tl.store(improvement_flags + row, (current < archived).to(tl.int32), row < size)
    archived = tl.minimum(current, archived)
    tl.store(archive_losses + row, archived, row < size)
    tl.store(counters + _BEST_ARCHIVED, tl.argmin(archived, 0))
    _record_generation(current, best_loss, counters)


@triton.jit
def _move_particles(
    best_weights: tl.tensor,
    counters: tl.tensor,
    improvement_flags: tl.tensor,
    positions: tl.tensor,
    velocities: tl.tensor,
    archive: tl.tensor,
    lower_bounds: tl.tensor,
    upper_bounds: tl.tensor,
    inertia: tl.tensor,
    c1: tl.tensor,
    c2: tl.tensor,
    max_velocity: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    tile_row_count: tl.constexpr,
    tile_column_count: tl.constexpr,
) -> None:
    column = (tl.program_id(0) * tile_column_count + tl.arange(0, tile_column_count))[None, :]
    best_individual, best_archived = tl.load(counters + _BEST_INDIVIDUAL), tl.load(counters + _BEST_ARCHIVED)
    if best_individual >= 0:
        tl.store(best_weights + column, tl.load(positions + best_individual * stride + column))
    best_offset = best_archived * stride + column
    global_best = tl.where(
        tl.load(improvement_flags + best_archived) != 0,
        tl.load(positions + best_offset),
        tl.load(archive + best_offset),
    )
    lower, upper = tl.load(lower_bounds + column), tl.load(upper_bounds + column)
    tl.debug_barrier()  # The loop overwrites the rows that were just read.
    for start in range(0, size, tile_row_count):
        row = (start + tl.arange(0, tile_row_count))[:, None]
        offset, is_valid = row * stride + column, row < size
        is_improved = tl.load(improvement_flags + row, is_valid, 0) != 0
        position, velocity = tl.load(positions + offset, is_valid), tl.load(velocities + offset, is_valid)
        personal_best = tl.where(is_improved, position, tl.load(archive + offset, is_valid & ~is_improved))
        tl.store(archive + offset, position, is_improved)
        random_offsets = _get_random_offsets(counters, row, stride, tile_column_count // 2)
        u1, u2, u3, u4 = tl.rand4x(tl.load(counters + _SEED), random_offsets)
        velocity = inertia * velocity + c1 * tl.interleave(u1, u2) * (personal_best - position)
        velocity += c2 * tl.interleave(u3, u4) * (global_best - position)
        velocity = tl.minimum(tl.maximum(velocity, -max_velocity), max_velocity)
        tl.store(velocities + offset, velocity, is_valid)
        tl.store(positions + offset, tl.minimum(tl.maximum(position + velocity, lower), upper), is_valid)


@triton.jit
def _compare_pairs(
    losses: tl.tensor,
    best_loss: tl.tensor,
    counters: tl.tensor,
    fitness_differences: tl.tensor,
    size: tl.tensor,
    padded_size: tl.constexpr,
) -> None:
    """One program computes one pair's difference of centered ranks. Equal losses share a rank."""
    pair, row = tl.program_id(0), tl.arange(0, padded_size)
    current = tl.load(losses + row, row < size, float("inf"))
    positive, negative = tl.load(losses + 2 * pair), tl.load(losses + 2 * pair + 1)
    counts = (current < negative).to(tl.int32) + (current <= negative).to(tl.int32)
    counts -= (current < positive).to(tl.int32) + (current <= positive).to(tl.int32)
    tl.store(fitness_differences + pair, tl.sum(tl.where(row < size, counts, 0)) / (2.0 * size - 2))
    if pair == 0:
        _record_generation(current, best_loss, counters)


@triton.jit
def _move_mean(
    best_weights: tl.tensor,
    counters: tl.tensor,
    fitness_differences: tl.tensor,
    perturbations: tl.tensor,
    means: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    sigma: tl.tensor,
    weight_decay: tl.tensor,
    rate: tl.tensor,
    first_moment_rate: tl.tensor,
    second_moment_rate: tl.tensor,
    epsilon: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    tile_row_count: tl.constexpr,
    tile_column_count: tl.constexpr,
) -> None:
    column = tl.program_id(0) * tile_column_count + tl.arange(0, tile_column_count)
    mean, best_individual = tl.load(means + column), tl.load(counters + _BEST_INDIVIDUAL)
    if best_individual >= 0:
        perturbation = tl.load(perturbations + best_individual // 2 * stride + column)
        tl.store(best_weights + column, mean + tl.where(best_individual % 2 == 0, sigma, -sigma) * perturbation)
    first_moment, second_moment = tl.load(first_moments + column), tl.load(second_moments + column)
    terms = tl.zeros((tile_row_count, tile_column_count), tl.float32)
    for start in range(0, size // 2, tile_row_count):
        row = (start + tl.arange(0, tile_row_count))[:, None]
        offset, is_valid = row * stride + column[None, :], row < size // 2
        terms += tl.load(fitness_differences + row, is_valid, 0.0) * tl.load(perturbations + offset, is_valid, 0.0)
        random_offsets = _get_random_offsets(counters, row, stride, tile_column_count // 4)
        n1, n2, n3, n4 = tl.randn4x(tl.load(counters + _SEED), random_offsets)
        tl.debug_barrier()  # Other threads must have read the perturbations that are replaced.
        tl.store(perturbations + offset, tl.interleave(tl.interleave(n1, n2), tl.interleave(n3, n4)), is_valid)
    gradient = tl.sum(terms, 0) / (size * sigma) - weight_decay * mean
    first_moment += first_moment_rate * (gradient - first_moment)
    second_moment += second_moment_rate * (gradient * gradient - second_moment)
    step = tl.load(counters + _GENERATION).to(tl.float32)
    root_bias = tl.sqrt(1 - tl.exp(step * tl.log(1 - second_moment_rate)))
    step_size = rate * root_bias / (1 - tl.exp(step * tl.log(1 - first_moment_rate)))
    tl.store(first_moments + column, first_moment)
    tl.store(second_moments + column, second_moment)
    tl.store(means + column, mean + step_size * first_moment / (tl.sqrt(second_moment) + epsilon))


class FusedUpdate(ABC):
    """An optimizer's in-place update, which also tracks the best individual on the device."""

    def __init__(self, best_weights: Tensor, best_loss: float, seed: int, generation: int) -> None:
        self.best_weights, self.best_loss = pad_columns(best_weights), best_weights.new_tensor(best_loss)
        self._counters = torch.tensor([seed, generation, -1, 0], device=best_weights.device)
        self._grid = (triton.cdiv(len(best_weights), _TILE_COLUMN_COUNT),)
        self._tiling = (self._grid[0] * _TILE_COLUMN_COUNT, _TILE_ROW_COUNT, _TILE_COLUMN_COUNT)

    @abstractmethod
    def update_state(self, losses: Tensor) -> None:
        """Update the state from float32 losses that are finite or +inf, and prepare the next population."""


class SwarmUpdate(FusedUpdate):
    """`arguments` are those of `_move_particles` from `positions` to `max_velocity`, padded by `pad_columns`."""

    def __init__(
        self,
        best_weights: Tensor,
        best_loss: float,
        seed: int,
        generation: int,
        archive_losses: Tensor,
        arguments: tuple[Tensor | float, ...],
    ) -> None:
        super().__init__(best_weights, best_loss, seed, generation)
        self._archive_losses, self._arguments = archive_losses, arguments

    def update_state(self, losses: Tensor) -> None:
        size, flags = len(losses), torch.empty_like(losses, dtype=torch.int32)
        _compare_particles[(1,)](
            losses, self.best_loss, self._counters, self._archive_losses, flags, size, triton.next_power_of_2(size)
        )
        _move_particles[self._grid](self.best_weights, self._counters, flags, *self._arguments, size, *self._tiling)


class EsUpdate(FusedUpdate):
    """`arguments` are those of `_move_mean` from `perturbations` to `epsilon`, padded by `pad_columns`."""

    def __init__(
        self, best_weights: Tensor, best_loss: float, seed: int, generation: int, arguments: tuple[Tensor | float, ...]
    ) -> None:
        super().__init__(best_weights, best_loss, seed, generation)
        self._arguments = arguments

    def update_state(self, losses: Tensor) -> None:
        size, differences = len(losses), losses.new_empty(len(losses) // 2)
        _compare_pairs[(size // 2,)](
            losses, self.best_loss, self._counters, differences, size, triton.next_power_of_2(size)
        )
        _move_mean[self._grid](self.best_weights, self._counters, differences, *self._arguments, size, *self._tiling)
