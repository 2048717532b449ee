"""Evolution strategies that move a Gaussian search distribution along an estimate of its fitness gradient."""

import math
from typing import TYPE_CHECKING, Annotated

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.kernels.adam import Adam
from neuroevo.kernels.scoring.population import AntitheticPopulation, LowRankPopulation
from neuroevo.kernels.state_dict import StateKey
from neuroevo.optimizers.base import Optimizer, OptimizerConfig, PopulationOptimizer
from neuroevo.optimizers.cma_es import compute_logarithmic_population_size

if TYPE_CHECKING:
    from neuroevo.kernels.triton_updates import FusedUpdate

_ADAM = Adam(first_moment_rate=0.1, second_moment_rate=0.001, uses_lerp=True)
_ADAM_EPSILON = 1e-8
_MAX_RELATIVE_SIGMA_CHANGE = 0.2


class GradientEsConfig(OptimizerConfig):
    """The settings that `OpenAiEs` and `Pgpe` share."""

    sigma: float = Field(default=0.02, gt=0)  #: The standard deviation of the perturbations.
    rate: float = Field(default=0.01, gt=0)  #: The learning rate of Adam, which updates the mean.
    weight_decay: float = Field(default=0, ge=0)
    ranks: bool = True  #: Whether to replace fitnesses by centered ranks.


class _GradientEs[ConfigT: GradientEsConfig](Optimizer[ConfigT]):
    """Antithetic pairs around a mean that Adam updates. An odd population size is rounded up."""

    default_population_size = 64
    min_population_size = 2

    mean: Annotated[Tensor, StateKey("centre")]
    first_moment: Annotated[Tensor, StateKey("mean")]
    second_moment: Annotated[Tensor, StateKey("square")]
    perturbations: Annotated[Tensor, StateKey("draws")]  #: One row per pair.

    def _initialize_state(self) -> None:
        self.mean = self.initial_point.clone()
        self.first_moment, self.second_moment = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        self.perturbations = self._draw_perturbations((self.population_size + 1) // 2)

    def _draw_perturbations(self, pair_count: int) -> Tensor:
        return self.random_source.draw_normal(pair_count, self.dimension)

    def get_recommendation(self) -> Tensor:
        return self.mean

    def get_scheduled_values(self) -> tuple[float]:
        """Return Adam's learning rate with its bias corrections."""
        first_bias, root_bias = _ADAM.compute_bias_corrections(self.generation + 1)
        return (self.config.rate * root_bias / first_bias,)

    def _ascend_gradient(self, gradient: Tensor, step_size: Tensor | float | None = None) -> None:
        if self.config.weight_decay:
            gradient = gradient - self.config.weight_decay * self.mean
        if step_size is None:
            step_size = self.get_scheduled_values()[0]
        _ADAM.update_moments(self.first_moment, self.second_moment, gradient)
        _ADAM.apply_step(self.mean, self.first_moment, self.second_moment, _ADAM_EPSILON, step_size)


def _compute_pair_fitness(losses: Tensor, use_ranks: bool) -> Tensor:
    """Return (pair, sign) fitnesses; larger is better. Equal losses share a rank, so a plateau has no gradient."""
    if use_ranks:
        ordered = losses.sort().values
        doubled_ranks = torch.searchsorted(ordered, losses) + torch.searchsorted(ordered, losses, right=True)
        return (len(losses) - doubled_ranks).to(losses.dtype).div_(2 * len(losses) - 2).view(-1, 2)
    max_finite_loss = losses.nan_to_num(posinf=-torch.inf).max().clamp_min(torch.finfo(losses.dtype).min / 4)
    return -torch.minimum(losses, max_finite_loss).view(-1, 2)


class OpenAiEsConfig(GradientEsConfig):
    """The settings of `OpenAiEs`."""

    weight_decay: float = Field(default=0.005, ge=0)
    rank: int | None = Field(default=None, ge=1)  #: The rank of each weight matrix's perturbation. None: full rank.


class OpenAiEs(_GradientEs[OpenAiEsConfig]):
    """OpenAI-ES (Salimans et al. 2017). With a `rank`, the low-rank form of Sarkar et al. 2025 (arXiv:2511.16652)."""

    config_type = OpenAiEsConfig

    def _draw_perturbations(self, pair_count: int) -> Tensor:
        rank = self.config.rank
        column_count = sum(LowRankPopulation.get_noise_sizes(self.layout, rank)) if rank else self.dimension
        return self.random_source.draw_normal(pair_count, column_count)

    def ask(self) -> AntitheticPopulation:
        if self.config.rank:
            return LowRankPopulation(self.mean, self.perturbations, self.config.sigma, self.layout, self.config.rank)
        return AntitheticPopulation(self.mean, self.perturbations, self.config.sigma)

    def estimate_gradient(self, losses: Tensor) -> Tensor:
        """Return the estimated gradient of the fitness at the mean."""
        positive, negative = _compute_pair_fitness(losses, self.config.ranks).unbind(1)
        return self.ask().compute_weighted_sum(
            (positive - negative).div_(len(losses) * self.config.sigma).to(self.mean.dtype)
        )

    @property
    def is_capturable(self) -> bool:
        return not self.config.rank

    def create_fused_update(self, best_weights: Tensor, best_loss: float) -> "FusedUpdate | None":
        from neuroevo.kernels.triton_updates import MAX_POPULATION_SIZE, EsUpdate, pad_columns

        config = self.config
        if not config.ranks or self.population_size > MAX_POPULATION_SIZE:
            return None
        state = (self.perturbations, self.mean, self.first_moment, self.second_moment)
        buffers = self.perturbations, self.mean, self.first_moment, self.second_moment = tuple(map(pad_columns, state))
        adam_settings = (config.rate, _ADAM.first_moment_rate, _ADAM.second_moment_rate, _ADAM_EPSILON)
        arguments: tuple[Tensor | float, ...]
        arguments = (*buffers, config.sigma, float(config.weight_decay), *adam_settings)
        return EsUpdate(best_weights, best_loss, self.random_source.seed, self.generation, arguments)

    def _update_state(self, losses: Tensor, step_size: Tensor | float | None = None) -> None:
        self._ascend_gradient(self.estimate_gradient(losses), step_size)
        self.perturbations = self._draw_perturbations(len(self.perturbations))


class PgpeConfig(GradientEsConfig):
    """The settings of `Pgpe`."""

    sigma: float = Field(default=0.05, gt=0)
    sigma_rate: float = Field(default=0.1, ge=0)  #: The learning rate of the standard deviations.


class Pgpe(_GradientEs[PgpeConfig]):
    """Parameter-exploring policy gradients (Sehnke et al. 2010), which learn a standard deviation per weight."""

    config_type = PgpeConfig

    sigma: Annotated[Tensor, StateKey("sigma")]

    def _initialize_state(self) -> None:
        self.sigma = torch.full_like(self.initial_point, self.config.sigma)
        super()._initialize_state()

    def _draw_perturbations(self, pair_count: int) -> Tensor:
        return super()._draw_perturbations(pair_count).mul_(self.sigma)

    def ask(self) -> AntitheticPopulation:
        return AntitheticPopulation(self.mean, self.perturbations)

    def _update_state(self, losses: Tensor) -> None:
        fitness, perturbations = _compute_pair_fitness(losses, self.config.ranks), self.perturbations
        pair_count = len(perturbations)
        differences = (fitness[:, 0] - fitness[:, 1]).to(perturbations.dtype)
        self._ascend_gradient(differences / (2 * pair_count) @ perturbations)
        # The advantages sum to zero, so the sigma^2 in (e^2 - sigma^2) / sigma cancels.
        advantages = (fitness.mean(1) - fitness.mean()).to(perturbations.dtype) / pair_count
        change = self.config.sigma_rate * (advantages @ perturbations.square_()) / self.sigma.square()
        change = change.nan_to_num(0).clamp(-_MAX_RELATIVE_SIGMA_CHANGE, _MAX_RELATIVE_SIGMA_CHANGE)
        self.sigma = self.sigma * (1 + change)
        self.perturbations = self._draw_perturbations(pair_count)


class SnesConfig(OptimizerConfig):
    """The settings of `Snes`."""

    sigma: float | None = Field(default=None, gt=0)  #: The initial standard deviation. None: spread / 2.
    sigma_rate: float | None = Field(default=None, ge=0)  #: Its learning rate. None: 0.2 (3 + ln n) / sqrt(n).


class Snes(PopulationOptimizer[SnesConfig]):
    """Separable natural evolution strategies (Schaul, Glasmachers & Schmidhuber 2011)."""

    config_type = SnesConfig
    min_population_size = 2

    utilities: Annotated[Tensor, StateKey("utilities")]  #: By rank, best first.
    mean: Annotated[Tensor, StateKey("centre")]
    sigma: Annotated[Tensor, StateKey("sigma")]
    normal_samples: Annotated[Tensor, StateKey("draws")]

    def _get_default_population_size(self) -> int:
        return compute_logarithmic_population_size(self.dimension)

    def _initialize_state(self) -> None:
        ranks = torch.arange(1, self.population_size + 1).to(self.initial_point)
        weights = (math.log(self.population_size / 2 + 1) - ranks.log()).clamp_min(0)
        self.utilities = weights / weights.sum() - 1 / self.population_size
        self.mean = self.initial_point.clone()
        self.sigma = torch.full_like(self.mean, self.config.sigma or self.spread / 2)
        self._sample_population()

    def get_recommendation(self) -> Tensor:
        return self.mean

    def _sample_population(self) -> None:
        self.normal_samples = self.random_source.draw_normal(self.population_size, self.dimension)
        self.population = torch.addcmul(self.mean, self.sigma, self.normal_samples)

    def _update_state(self, losses: Tensor) -> None:
        if (learning_rate := self.config.sigma_rate) is None:
            learning_rate = 0.2 * (3 + math.log(self.dimension)) / math.sqrt(self.dimension)
        utilities = self.utilities[losses.argsort(stable=True).argsort()]
        self.mean = self.mean + self.sigma * (utilities @ self.normal_samples)
        # The utilities sum to zero, so the 1 in (z^2 - 1) cancels.
        self.sigma = self.sigma * (learning_rate / 2 * (utilities @ self.normal_samples.square_())).exp()
        self._sample_population()
