"""Differential evolution (Storn & Price 1997)."""

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.optimizers.base import ArchiveOptimizer, OptimizerConfig


class DifferentialEvolutionConfig(OptimizerConfig):
    """The settings of `DifferentialEvolution`."""

    scale: float = Field(default=0.5, gt=0)  #: The differential weight F.
    crossover_rate: float = Field(default=0.9, ge=0, le=1)


class DifferentialEvolution(ArchiveOptimizer[DifferentialEvolutionConfig]):
    """DE/rand/1/bin. The archive holds the target vectors, and the population their trial vectors."""

    config_type = DifferentialEvolutionConfig
    default_population_size = 50
    min_population_size = 4

    def _initialize_state(self) -> None:
        self.population = self._sample_initial_population(self.population_size)
        self._copy_population_to_archive()

    def _update_state(self, losses: Tensor) -> None:
        size = self.population_size
        self._archive_accepted(losses <= self.archive_losses, losses)
        # Three distinct non-zero offsets, so that the donors differ from each other and from the target.
        offsets = 1 + self.random_source.draw_uniform(size, size - 1).topk(3).indices
        donor_rows = (torch.arange(size, device=offsets.device)[:, None] + offsets) % size

        def create_trial_vectors(rows: slice) -> Tensor:
            base, first, second = self.archive[donor_rows[rows].T]
            is_mutated = self.random_source.draw_uniform(len(base), self.dimension) < self.config.crossover_rate
            is_mutated.scatter_(1, self.random_source.draw_integers(self.dimension, len(base), 1), True)
            return torch.where(is_mutated, base.add_(first - second, alpha=self.config.scale), self.archive[rows])

        self.population = self._build_population(size, create_trial_vectors)
