"""Adam (Kingma & Ba 2015) on tensors that the caller owns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Adam:
    """Adam's update rule, without state.

    The moments are stored without bias correction. The caller folds `compute_bias_corrections` into the step size and
    epsilon, which may be 0-d tensors, so that a CUDA graph can capture the update.
    """

    first_moment_rate: float  #: 1 - beta1.
    second_moment_rate: float  #: 1 - beta2.
    #: Selects between two forms of the second moment's update. They round differently, which changes seeded results.
    uses_lerp: bool = False

    def compute_bias_corrections(self, step: int) -> tuple[float, float]:
        """Return 1 - beta1^step and sqrt(1 - beta2^step). The first step is 1."""
        return 1 - (1 - self.first_moment_rate) ** step, math.sqrt(1 - (1 - self.second_moment_rate) ** step)

    def update_moments(self, first_moment: Tensor, second_moment: Tensor, gradient: Tensor) -> None:
        """Add `gradient` to both moving averages, in place."""
        first_moment.lerp_(gradient, self.first_moment_rate)
        if self.uses_lerp:
            second_moment.lerp_(gradient.square(), self.second_moment_rate)
        else:
            second_moment.mul_(1 - self.second_moment_rate).addcmul_(gradient, gradient, value=self.second_moment_rate)

    @staticmethod
    def compute_direction(first_moment: Tensor, second_moment: Tensor, epsilon: Tensor | float, out: Tensor) -> None:
        """Write first_moment / (sqrt(second_moment) + epsilon) to `out`, without allocating."""
        torch.div(first_moment, torch.sqrt(second_moment, out=out).add_(epsilon), out=out)

    @staticmethod
    def apply_step(
        weights: Tensor, first_moment: Tensor, second_moment: Tensor, epsilon: Tensor | float, step_size: Tensor | float
    ) -> None:
        """Add `step_size` times the direction to `weights`. A negative `step_size` descends."""
        denominator = second_moment.sqrt().add_(epsilon)
        if isinstance(step_size, Tensor):
            weights.addcdiv_(first_moment * step_size, denominator)
        else:
            weights.addcdiv_(first_moment, denominator, value=step_size)
