"""NSGA-II on weights and sparsity masks: the loss against the number of connections or the weight norm."""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from neuroevo.core import operators as selection
from neuroevo.optimizers.base import ArchiveOptimizer, OptimizerConfig

_MASK_MUTATION_RATE = 0.3  # The fraction of children whose masks change.
_MAX_FLIPPED_FRACTION = 0.05  # Of the connections.


class WeightNsga2Config(OptimizerConfig):
    """The settings of `WeightNsga2`."""

    objective: Literal["connections", "weight_norm"] = "connections"  #: Minimized together with the loss.
    sigma: float | None = Field(default=None, gt=0)  #: The largest standard deviation of a mutation. None: spread / 2.
    crossover_rate: float = Field(default=0.3, ge=0, le=1)
    keep: int = Field(default=8, ge=1)  #: The number of individuals of the final Pareto front that are passed on.


class WeightNsga2(ArchiveOptimizer[WeightNsga2Config]):
    """NSGA-II in which a zero weight is a pruned connection.

    Mutation perturbs the non-zero weights, and prunes or restores a few connections.
    """

    config_type = WeightNsga2Config
    default_population_size = 50
    min_population_size = 4

    def _initialize_state(self) -> None:
        point = self.initial_point
        self._is_connection = self.layout.get_connection_mask(point.device)
        if not self._is_connection.any():
            self._is_connection = ~self._is_connection
        # The initial population spans the trade-off: the initial point, pruned by magnitude to increasing sparsity.
        magnitudes = point[self._is_connection].abs().sort().values
        indices = torch.linspace(0, 0.95 * (len(magnitudes) - 1), self.population_size, device=point.device).long()
        self.population = point * ((point.abs() >= magnitudes[indices, None]) | ~self._is_connection)

    def _compute_costs(self, individuals: Tensor) -> Tensor:
        if self.config.objective == "weight_norm":
            return individuals.norm(dim=1)
        return torch.stack([((individual != 0) & self._is_connection).sum() for individual in individuals])

    def select_front_rows(self) -> list[int]:
        """Return up to `keep` archive rows of the Pareto front, evenly spaced in order of cost."""
        keys = self._rank_survivors(self.archive_losses, self._compute_costs(self.archive))
        front_rows = [row for row, key in keys.items() if key[:2] == (0, 0)]
        rows_by_cost = sorted({float(self._compute_costs(self.archive[[row]])): row for row in front_rows}.items())
        indices = np.linspace(0, len(rows_by_cost) - 1, min(self.config.keep, len(rows_by_cost))).round().astype(int)
        return [rows_by_cost[index][1] for index in indices]

    def _rank_survivors(self, losses: Tensor, costs: Tensor) -> dict[int, tuple[float, float, float]]:
        """Return the sort key of each survivor, by row. A non-finite loss counts as a constraint violation."""
        has_failed = ~losses.isfinite()
        points = torch.stack([losses.masked_fill(has_failed, 0), costs.to(losses.dtype)], dim=1)
        return selection.select_by_rank_and_crowding(
            points.double().cpu().numpy(),
            has_failed.double().cpu().numpy(),
            self.population_size,
            self.random_source.rng,
        )

    def _update_state(self, losses: Tensor) -> None:
        if self.generation == 0:
            self.archive, self.archive_losses = self.population, losses
        else:
            costs = torch.cat([self._compute_costs(self.archive), self._compute_costs(self.population)])
            self._archive_survivors(list(self._rank_survivors(torch.cat([self.archive_losses, losses]), costs)), losses)
        keys = self._rank_survivors(self.archive_losses, self._compute_costs(self.archive))
        parent_rows = selection.select_by_tournament(
            list(keys.values()), 2 * self.population_size, 2, self.random_source.rng
        )
        pair_rows = torch.tensor(parent_rows, device=losses.device).view(2, -1)
        self.population = self.initial_point.new_empty(self.population_size, self.dimension)
        for rows in self._population_chunks:
            self.population[rows] = self._create_children(*self.archive[pair_rows[:, rows]])

    def _create_children(self, first: Tensor, second: Tensor) -> Tensor:
        row_count, dimension, draw_uniform = len(first), self.dimension, self.random_source.draw_uniform
        is_crossed = draw_uniform(row_count, 1) < self.config.crossover_rate
        children = torch.where(is_crossed & (draw_uniform(row_count, dimension) < 0.5), second, first)
        is_active = (children != 0) | ~self._is_connection
        # The probability of a flip is divided by the size of its group, so pruning and restoring are equally frequent.
        group_sizes = torch.where(is_active, is_active.sum(1, keepdim=True), (~is_active).sum(1, keepdim=True))
        is_mask_mutated = draw_uniform(row_count, 1) < _MASK_MUTATION_RATE
        flip_counts = is_mask_mutated * (1 + _MAX_FLIPPED_FRACTION * dimension) ** draw_uniform(row_count, 1) / 2
        is_flipped = (draw_uniform(row_count, dimension) * group_sizes < flip_counts) & self._is_connection
        # Step sizes span two orders of magnitude, because a front holds both converged and unconverged individuals.
        stds = (self.config.sigma or self.spread / 2) * 10 ** (-2 * draw_uniform(row_count, 1))
        return (children + stds * self.random_source.draw_normal(row_count, dimension)) * (is_active != is_flipped)
