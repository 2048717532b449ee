"""First-order optimizers that torch.optim lacks. All except SAG use the full batch in every step."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.kernels.state_dict import StateKey
from neuroevo.trainers.local.base import CachedGradientOptimizer, LocalOptimizer, LocalOptimizerConfig

_MAX_TABLE_VALUE_COUNT = 2**26  # SAG enlarges its row groups to keep its gradient table within this.


class AdaptiveRateConfig(LocalOptimizerConfig):
    """The settings of `AdaptiveRate`."""

    rate: float = Field(default=0.1, gt=0)  #: The learning rate, or its initial value if it adapts.


class AdaptiveRate(CachedGradientOptimizer[AdaptiveRateConfig]):
    """Gradient descent with an adaptive learning rate.

    A step that raises the loss by more than 4% is rejected and lowers the rate; one that lowers the loss raises it.
    """

    config_type = AdaptiveRateConfig

    learning_rate: Annotated[float, StateKey("rate")]

    def _initialize_state(self) -> None:
        super()._initialize_state()
        self.learning_rate = self.config.rate

    def _update_weights(self) -> None:
        candidate = self.weights - self.learning_rate * self.gradient
        loss, gradient = self._objective.compute_loss_and_gradient(candidate)
        if loss <= self.loss + 0.04 * abs(self.loss):
            self.learning_rate *= 1.05 if loss < self.loss else 1
            self.weights, self.loss, self.gradient = candidate, loss, gradient
        else:
            self.learning_rate *= 0.7


class SagConfig(AdaptiveRateConfig):
    """The settings of `Sag`."""

    rate: float = Field(default=0.01, gt=0)
    batch_size: int = Field(default=32, ge=1)  #: The number of rows that share a stored gradient; 1 in the paper.

    @property
    def batch_row_count(self) -> int:
        return self.batch_size


class Sag(LocalOptimizer[SagConfig]):
    """Stochastic average gradient (Le Roux, Schmidt & Bach 2012).

    Each step recomputes the stored gradient of one group of rows, and descends along the mean of all stored gradients.
    """

    config_type = SagConfig
    default_steps = 5000

    group_gradients: Annotated[Tensor, StateKey("table")]  #: Each is weighted by its group's fraction of the rows.
    mean_gradient: Annotated[Tensor, StateKey("mean")]

    def _initialize_state(self) -> None:
        row_count, weight_count = self._objective.examples.row_count, len(self.weights)
        group_count = max(1, min(math.ceil(row_count / self.config.batch_size), _MAX_TABLE_VALUE_COUNT // weight_count))
        self.group_gradients = self.weights.new_zeros(group_count, weight_count)
        self.mean_gradient = torch.zeros_like(self.weights)

    def _update_weights(self) -> None:
        row_count, group_count = self._objective.examples.row_count, len(self.group_gradients)
        group = int(self.random_source.rng.integers(group_count))
        rows = torch.arange(group, row_count, group_count, device=self.weights.device)
        gradient = self._objective.compute_loss_and_gradient(self.weights, rows)[1] * (len(rows) / row_count)
        self.mean_gradient += gradient - self.group_gradients[group]
        self.group_gradients[group] = gradient
        self.weights -= self.config.rate * self.mean_gradient


class QuickpropConfig(AdaptiveRateConfig):
    """The settings of `Quickprop`."""

    growth: float = Field(default=1.75, gt=0)  #: The maximum ratio of a step to the previous one.


class Quickprop(LocalOptimizer[QuickpropConfig]):
    """Quickprop (Fahlman 1988): each weight moves to the minimum of the parabola given by its last two gradients."""

    config_type = QuickpropConfig

    last_step: Annotated[Tensor, StateKey("change")]
    last_gradient: Annotated[Tensor, StateKey("gradient")]

    def _initialize_state(self) -> None:
        self.last_step, self.last_gradient = torch.zeros_like(self.weights), torch.zeros_like(self.weights)

    def _update_weights(self) -> None:
        gradient = self._objective.compute_loss_and_gradient(self.weights)[1]
        step = self.last_step * gradient / (self.last_gradient - gradient)
        max_step = self.config.growth * self.last_step.abs()
        step = torch.where((step * gradient <= 0) & (step.abs() <= max_step), step, -gradient.sign() * max_step)
        self.last_step = torch.where(self.last_step == 0, -self.config.rate * gradient, step)
        self.last_gradient = gradient
        self.weights += self.last_step


class DeltaBarDeltaConfig(AdaptiveRateConfig):
    """The settings of `DeltaBarDelta`."""

    rate: float = Field(default=0.01, gt=0)
    kappa: float = Field(default=0.01, ge=0)  #: Added to a weight's learning rate while its gradient keeps its sign.
    phi: float = Field(default=0.2, ge=0, lt=1)  #: The fraction removed from that rate when the sign changes.
    theta: float = Field(default=0.7, ge=0, lt=1)  #: The decay of the gradient's moving average.


class DeltaBarDelta(LocalOptimizer[DeltaBarDeltaConfig]):
    """Delta-bar-delta (Jacobs 1988): gradient descent with an adaptive learning rate per weight."""

    config_type = DeltaBarDeltaConfig

    learning_rates: Annotated[Tensor, StateKey("rates")]
    average_gradient: Annotated[Tensor, StateKey("average")]

    def _initialize_state(self) -> None:
        self.learning_rates = torch.full_like(self.weights, self.config.rate)
        self.average_gradient = torch.zeros_like(self.weights)

    def _update_weights(self) -> None:
        config, gradient = self.config, self._objective.compute_loss_and_gradient(self.weights)[1]
        agreement = self.average_gradient * gradient
        rates = torch.where(agreement > 0, self.learning_rates + config.kappa, self.learning_rates)
        self.learning_rates = torch.where(agreement < 0, rates * (1 - config.phi), rates)
        self.average_gradient.lerp_(gradient, 1 - config.theta)
        self.weights -= self.learning_rates * gradient
