"""Ant colony optimization, on a grid and in a continuous space."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.kernels.state_dict import StateKey
from neuroevo.optimizers.base import ArchiveOptimizer, OptimizerConfig, PopulationOptimizer, compute_inverse_fitness


class DiscreteAcoConfig(OptimizerConfig):
    """The settings of `DiscreteAco`."""

    levels: int = Field(default=20, ge=2, le=1000)  #: The number of values per weight, evenly spaced in the search box.
    evaporation: float = Field(default=0.1, gt=0, lt=1)  #: The fraction of pheromone lost per generation.
    deposit: float = Field(default=1, gt=0)


class DiscreteAco(PopulationOptimizer[DiscreteAcoConfig]):
    """Ant colony optimization on a grid.

    Each ant selects a level for each weight in proportion to its pheromone, and adds `deposit` / loss to those levels.
    """

    config_type = DiscreteAcoConfig

    pheromone: Annotated[Tensor, StateKey("pheromone")]  #: (weight, level).
    level_indices: Annotated[Tensor, StateKey("picks")]  #: (ant, weight).

    def _initialize_state(self) -> None:
        self.pheromone = self.initial_point.new_ones(self.dimension, self.config.levels)
        self._sample_population()

    def _sample_population(self) -> None:
        max_level, cumulative = self.config.levels - 1, self.pheromone.cumsum(1)
        self.level_indices = cumulative.new_empty(self.population_size, self.dimension, dtype=torch.int16)

        def sample_ants(rows: slice) -> Tensor:
            thresholds = self.random_source.draw_uniform(rows.stop - rows.start, self.dimension).T * cumulative[:, -1:]
            self.level_indices[rows] = torch.searchsorted(cumulative, thresholds.contiguous()).clamp_max_(max_level).T
            fractions = self.level_indices[rows].to(cumulative.dtype) / max_level
            return torch.lerp(self.lower_bounds, self.upper_bounds, fractions)

        self.population = self._build_population(self.population_size, sample_ants)

    def _update_state(self, losses: Tensor) -> None:
        deposits = (self.config.deposit * compute_inverse_fitness(losses)).to(self.pheromone.dtype)
        self.pheromone.mul_(1 - self.config.evaporation).clamp_min_(1e-30)
        for rows in self._population_chunks:
            self.pheromone.scatter_add_(1, self.level_indices[rows].T.long(), deposits[rows].expand(self.dimension, -1))
        self._sample_population()


class AcoRConfig(OptimizerConfig):
    """The settings of `AcoR`."""

    archive: int = Field(default=50, ge=2, le=10_000)  #: The number of archived solutions.
    locality: float = Field(default=0.1, gt=0)  #: The paper's q. Smaller values favor the best solutions as guides.
    persistence: float = Field(default=0.85, gt=0)  #: The paper's xi, which scales the standard deviations.
    heuristic: float = Field(default=0, ge=0)  #: The size of a gradient descent step applied to each guide.

    @property
    def needs_gradients(self) -> bool:
        return self.heuristic > 0


class AcoR(ArchiveOptimizer[AcoRConfig]):
    """ACO_R (Socha & Dorigo 2008): each ant samples a Gaussian around a guide from an archive of the best solutions."""

    config_type = AcoRConfig
    default_population_size = 10

    def _initialize_state(self) -> None:
        self.population = self._sample_initial_population(self.config.archive)

    def select_guides(self) -> Tensor:
        """Return an archive row for each ant, drawn with a probability that is Gaussian in the row's rank."""
        archive_size = self.config.archive
        ranks = torch.arange(archive_size).to(self.initial_point)
        cumulative = (-ranks.square() / (2 * (self.config.locality * archive_size) ** 2)).exp().cumsum(0)
        thresholds = self.random_source.draw_uniform(1, self.population_size)[0] * cumulative[-1]
        return self.archive_losses.argsort(stable=True)[torch.searchsorted(cumulative, thresholds)]

    def _update_state(self, losses: Tensor) -> None:
        config = self.config
        self._archive_best(losses, config.archive)
        guide_rows, guide_indices = self.select_guides().unique(return_inverse=True)
        means, stds = self.archive[guide_rows], self.initial_point.new_zeros(len(guide_rows), self.dimension)
        for mean, std in zip(means, stds, strict=True):
            for rows in self._split_rows(config.archive):
                std += (self.archive[rows] - mean).abs_().sum(0)
        stds *= config.persistence / (config.archive - 1)
        if config.heuristic:
            means -= config.heuristic * self.compute_gradients(means).nan_to_num(0, 0, 0)

        def sample_ants(rows: slice) -> Tensor:
            indices = guide_indices[rows]
            return means[indices].addcmul_(stds[indices], self.random_source.draw_normal(len(indices), self.dimension))

        self.population = self._build_population(self.population_size, sample_ants)
