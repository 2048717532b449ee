"""Random search, hill climbing and simulated annealing: optimizers whose individuals are independent."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from neuroevo.kernels.state_dict import StateKey
from neuroevo.optimizers.base import DEFAULT_MUTATION_STD, ArchiveOptimizer, OptimizerConfig, PopulationOptimizer

_RELATIVE_INITIAL_TEMPERATURE = 0.01  # Times the magnitude of the initial loss.


class RandomSampling(PopulationOptimizer[OptimizerConfig]):
    """Random search: every generation is uniform within `spread` of the initial point."""

    def _initialize_state(self) -> None:
        self.population = self._sample_uniform(self.population_size, self.spread)

    def _update_state(self, losses: Tensor) -> None:
        self._initialize_state()


class SimulatedAnnealingConfig(OptimizerConfig):
    """The settings of `SimulatedAnnealing`."""

    sigma: float = Field(default=DEFAULT_MUTATION_STD, gt=0)
    temperature: float | None = Field(default=None, ge=0)  #: 0 is hill climbing. None: 1% of the initial loss.
    cooling: float = Field(default=0.95, gt=0, le=1)  #: Multiplies the temperature every `stage_length` steps.
    stage_length: int = Field(default=10, ge=1)


class SimulatedAnnealing(ArchiveOptimizer[SimulatedAnnealingConfig]):
    """Simulated annealing (Kirkpatrick, Gelatt & Vecchi 1983), with one independent chain per individual."""

    config_type = SimulatedAnnealingConfig
    default_population_size = 1

    temperature: Annotated[float, StateKey("temperature")]

    def _initialize_state(self) -> None:
        self.population = self.initial_point.repeat(self.population_size, 1)
        self._copy_population_to_archive()
        self.temperature = self.config.temperature or 0.0

    def _update_state(self, losses: Tensor) -> None:
        config = self.config
        if self.generation == 0 and config.temperature is None:
            self.temperature = _RELATIVE_INITIAL_TEMPERATURE * float(losses.min().nan_to_num(posinf=0).abs())
        # A loss increase of d is accepted with probability exp(-d / temperature).
        max_increases = -self.temperature * (-self.random_source.draw_uniform(1, self.population_size)[0]).log1p()
        self._archive_accepted(losses <= self.archive_losses + max_increases, losses)
        if (self.generation + 1) % config.stage_length == 0:
            self.temperature *= config.cooling
        steps = self.random_source.draw_normal(self.population_size, self.dimension).mul_(config.sigma)
        self.population = steps.add_(self.archive)
