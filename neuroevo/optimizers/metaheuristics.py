"""Swarm metaheuristics: GWO, WOA, MRFO and MGO.

Updates are synchronous, as batched operations require: each individual moves from the others' previous positions.
"""

import math

import torch
from torch import Tensor

from neuroevo.optimizers.base import ArchiveOptimizer, OptimizerConfig


class _SwarmMetaheuristic(ArchiveOptimizer[OptimizerConfig]):
    min_population_size = 3

    def _initialize_state(self) -> None:
        self.population = self._sample_initial_population(self.population_size)

    def _draw_per_row(self, positions: Tensor) -> Tensor:
        """Return one uniform value per individual, as a column."""
        return self.random_source.draw_uniform(len(positions), 1)

    def _draw_per_weight(self, positions: Tensor) -> Tensor:
        """Return one uniform value per element of `positions`."""
        return self.random_source.draw_uniform(len(positions), self.dimension)


class Gwo(_SwarmMetaheuristic):
    """The grey wolf optimizer (Mirjalili, Mirjalili & Lewis 2014). The archive holds the three best solutions."""

    def _update_state(self, losses: Tensor) -> None:
        self._archive_best(losses, 3)
        a = 2 * (1 - self.progress)

        def move_rows(rows: slice) -> Tensor:
            x = self.population[rows]
            steps = [
                a * (2 * self._draw_per_weight(x) - 1) * (2 * self._draw_per_weight(x) * leader - x).abs()
                for leader in self.archive
            ]
            return self.archive.mean(0) - torch.stack(steps).mean(0)

        self.population = self._build_population(self.population_size, move_rows)


class Woa(_SwarmMetaheuristic):
    """The whale optimization algorithm (Mirjalili & Lewis 2016). The archive holds the best solution."""

    def _update_state(self, losses: Tensor) -> None:
        self._archive_best(losses, 1)
        best, a = self.archive[0], 2 * (1 - self.progress)

        def move_rows(rows: slice) -> Tensor:
            x = self.population[rows]
            step_scale, turns = a * (2 * self._draw_per_row(x) - 1), 2 * self._draw_per_row(x) - 1
            peers = self.population[self.random_source.draw_integers(self.population_size, len(x))]
            target = torch.where(step_scale.abs() < 1, best, peers)
            encircling = target - step_scale * (2 * self._draw_per_row(x) * target - x).abs()
            spiral = best + (best - x).abs() * turns.exp() * torch.cos(2 * math.pi * turns)
            return torch.where(self._draw_per_row(x) < 0.5, encircling, spiral)

        self.population = self._build_population(self.population_size, move_rows)


class Mrfo(_SwarmMetaheuristic):
    """Manta ray foraging optimization (Zhao, Zhang & Wang 2020).

    A generation is two asks: the paper's chain or cyclone move, and then its somersault move.
    """

    def _update_state(self, losses: Tensor) -> None:
        if self.generation == 0:
            self.archive, self.archive_losses = self.population, losses
        else:
            self._archive_accepted(losses < self.archive_losses, losses)
            self.phase = 1 - self.phase
        move_rows = self._apply_somersault if self.phase else self._apply_chain_or_cyclone
        self.population = self._build_population(self.population_size, move_rows)

    def _apply_chain_or_cyclone(self, rows: slice) -> Tensor:
        x, best = self.archive[rows], self._get_best_archived()
        r, turns, uses_chain = self._draw_per_weight(x), self._draw_per_row(x), self._draw_per_row(x) < 0.5
        is_exploring = ~uses_chain & (self.progress < self._draw_per_row(x))
        target = torch.where(is_exploring, self._sample_uniform(len(x), self.radius), best)
        predecessors = torch.cat([target[:1] if rows.start == 0 else self.archive[rows.start - 1][None], x[:-1]])
        chain = x + r * (predecessors - x) + 2 * r * r.clamp_min(1e-30).log().abs().sqrt() * (best - x)
        beta = 2 * (turns * (1 - self.progress)).exp() * torch.sin(2 * math.pi * turns)
        return torch.where(uses_chain, chain, target + r * (predecessors - x) + beta * (target - x))

    def _apply_somersault(self, rows: slice) -> Tensor:
        x = self.archive[rows]
        return x + 2 * (self._draw_per_row(x) * self._get_best_archived() - self._draw_per_row(x) * x)


class Mgo(_SwarmMetaheuristic):
    """The mountain gazelle optimizer (Abdollahzadeh et al. 2022). A generation is four asks, one per move.

    Survivors are selected after each move instead of after all four, so that only two populations are in memory.
    """

    def _update_state(self, losses: Tensor) -> None:
        self._archive_best(losses, self.population_size)
        if self.generation:
            self.phase = (self.phase + 1) % 4
        self.population = self._build_population(self.population_size, self._move_rows)

    def _move_rows(self, rows: slice) -> Tensor:
        x, best, size = self.archive[rows], self._get_best_archived(), self.population_size
        if self.phase == 3:
            return self._sample_uniform(len(x), self.radius)
        subsets = self.random_source.draw_uniform(len(x), size).topk(math.ceil(size / 3)).indices
        subset_means = x.new_zeros(len(x), size).scatter_(1, subsets, 1 / subsets.shape[1]) @ self.archive
        k1, k2 = 1 + self.random_source.draw_integers(2, 2, len(x), 1)  # Each is 1 or 2.
        if self.phase == 0:
            decaying_noise = self.random_source.draw_normal(len(x), self.dimension) * math.exp(2 - 2 * self.progress)
            return best - ((k1 * subset_means - k2 * x) * decaying_noise).abs() * self._draw_coefficients(x)
        if self.phase == 1:
            peers = self.archive[self.random_source.draw_integers(size, len(x))]
            return subset_means + self._draw_coefficients(x) + (k1 * best - k2 * peers) * self._draw_coefficients(x)
        steps = (x.abs() + best.abs()) * (2 * self._draw_per_row(x) - 1)
        return x - steps + (k1 * best - k2 * subset_means) * self._draw_coefficients(x)

    def _draw_coefficients(self, x: Tensor) -> Tensor:
        """Return a coefficient vector per row of `x`, each from one of four distributions chosen at random."""
        a, r = -1 - self.progress, self._draw_per_weight(x)
        first, second = (self.random_source.draw_normal(len(x), self.dimension) for _ in range(2))
        options = torch.stack([r, a + 1 + r, a * first, first * second.square() * torch.cos(2 * r * first)])
        return options[self.random_source.draw_integers(4, len(x)), torch.arange(len(x), device=x.device)]
