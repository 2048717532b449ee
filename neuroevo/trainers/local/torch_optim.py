"""The optimizers of torch.optim as local optimizers."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.kernels.state_dict import StateDict, StateKey
from neuroevo.trainers.local.base import LocalOptimizer, LocalOptimizerConfig


class TorchOptimizerConfig(LocalOptimizerConfig):
    """The settings of `TorchOptimizer`."""

    optimizer: Literal["SGD", "Adagrad", "RMSprop", "Adam", "Rprop", "LBFGS"]
    rate: float = Field(gt=0)  #: The learning rate.
    momentum: float = Field(default=0, ge=0, lt=1)  #: For SGD and RMSprop.
    batch_size: int | None = Field(default=256, ge=1)  #: Rprop and LBFGS always use the full batch.

    @property
    def batch_row_count(self) -> int | None:
        return None if self.optimizer in ("Rprop", "LBFGS") else self.batch_size


class TorchOptimizer(LocalOptimizer[TorchOptimizerConfig]):
    """An adapter for the torch.optim class that `config.optimizer` names."""

    config_type = TorchOptimizerConfig

    torch_state: Annotated[StateDict, StateKey("library")]  #: The dict that torch updates for `weights`.

    def _initialize_state(self) -> None:
        config = self.config
        options: dict[str, object] = {"momentum": config.momentum} if config.optimizer in ("SGD", "RMSprop") else {}
        if config.optimizer == "LBFGS":
            options = {"max_iter": 1, "max_eval": 25, "history_size": 10, "line_search_fn": "strong_wolfe"}
            options |= {"tolerance_grad": 0, "tolerance_change": 1e-30}
        self._optimizer = getattr(torch.optim, config.optimizer)([self.weights], config.rate, **options)
        self.torch_state = self._optimizer.state[self.weights]
        self._last_evaluation: tuple[Tensor, float, Tensor] | None = None  # Weights, loss and gradient.

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        # torch keeps its step counter on the CPU, and identifies a parameter by its tensor, which was just replaced.
        loaded_state = {key: value.cpu() if key == "step" else value for key, value in self.torch_state.items()}
        self._initialize_state()
        self._optimizer.state[self.weights] = self.torch_state = loaded_state

    def _update_weights(self) -> None:
        batch_size, row_count = self.config.batch_row_count, self._objective.examples.row_count
        rows = (
            self.random_source.draw_integers(row_count, batch_size) if batch_size and batch_size < row_count else None
        )
        has_line_search = self.config.optimizer == "LBFGS"

        def evaluate_objective() -> float:
            # L-BFGS begins each step by evaluating again the point at which its last line search ended.
            if not (has_line_search and self._last_evaluation and self._last_evaluation[0].equal(self.weights)):
                self._last_evaluation = (
                    self.weights.clone(),
                    *self._objective.compute_loss_and_gradient(self.weights, rows),
                )
            assert self._last_evaluation
            _, loss, self.weights.grad = self._last_evaluation
            return loss

        last_weights = self.weights.clone() if has_line_search else None
        self._optimizer.step(evaluate_objective)
        self.has_converged = last_weights is not None and last_weights.equal(self.weights)
