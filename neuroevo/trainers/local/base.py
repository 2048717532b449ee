"""The interface of the local optimizers, which fine-tune one weight vector."""

import math
from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

from torch import Tensor

from neuroevo.core.schema import Schema
from neuroevo.kernels.objective import FlatObjective
from neuroevo.kernels.random import RandomSource
from neuroevo.kernels.state_dict import Stateful, StateKey


class LocalOptimizerConfig(Schema):
    """The base of the local optimizers' settings, with the limits and costs that follow from them."""

    @property
    def max_weight_count(self) -> int | None:
        """The largest number of weights that the optimizer's memory and time allow; None if there is no limit."""
        return None

    def estimate_extra_flops(self, weight_count: float, row_count: int, forward_flops: float) -> float:
        """Return the FLOPs of a step beyond one gradient. Most optimizers with a size limit factorize a matrix."""
        return weight_count**2 * (2 * row_count + weight_count) if self.max_weight_count else 0

    @property
    def batch_row_count(self) -> int | None:
        """The number of rows that a step uses; None for the full batch."""
        return None


class LocalOptimizer[ConfigT: LocalOptimizerConfig](Stateful, ABC):
    """An iterative minimizer of a `FlatObjective`, starting from its current weights.

    A subclass implements `_initialize_state` and `_update_weights`, and annotates with a `StateKey` each attribute that
    a resume needs.
    """

    config_type: ClassVar[type[LocalOptimizerConfig]] = LocalOptimizerConfig
    default_steps = 1000
    supported_losses: ClassVar[tuple[str, ...] | None] = None  #: The names of the supported losses; None for any loss.

    random_source: Annotated[RandomSource, StateKey("noise")]
    weights: Annotated[Tensor, StateKey("weights")]
    step_count: Annotated[int, StateKey("steps")]
    has_converged: Annotated[bool, StateKey("converged")]

    def __init__(self, config: ConfigT, objective: FlatObjective, seed: int) -> None:
        self.config, self._objective, self.random_source = config, objective, RandomSource(seed, objective.weights)
        self.weights = objective.weights.clone()
        self.step_count, self.has_converged = 0, False
        self._initialize_state()

    def step(self, deadline: float = math.inf) -> None:
        """Update `weights` once. An optimizer with long steps stops early at `deadline`, on the monotonic clock."""
        self._deadline = deadline
        self._update_weights()
        self.step_count += 1

    def sample_posterior_offsets(self) -> Tensor | None:
        """Return samples of the weights' posterior minus its mean, one per row; None if there is no posterior."""
        return None

    @abstractmethod
    def _initialize_state(self) -> None: ...

    @abstractmethod
    def _update_weights(self) -> None: ...


class CachedGradientOptimizer[ConfigT: LocalOptimizerConfig](LocalOptimizer[ConfigT]):
    """A local optimizer that keeps the full-batch loss and gradient at `weights`."""

    loss: Annotated[float, StateKey("loss")]
    gradient: Annotated[Tensor, StateKey("gradient")]

    def _initialize_state(self) -> None:
        self.loss, self.gradient = self._objective.compute_loss_and_gradient(self.weights)
