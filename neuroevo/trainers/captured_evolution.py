"""A whole generation of weight evolution (ask, score, tell) as one CUDA graph, with no synchronization."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from neuroevo.kernels.cuda_graphs import EagerRunner
from neuroevo.kernels.scoring.population import Population
from neuroevo.optimizers.base import Optimizer

if TYPE_CHECKING:
    from neuroevo.kernels.triton_updates import FusedUpdate

_BLOCK_GENERATION_COUNT = 16  # The host stays at most two such blocks ahead of the device.
# From this generation on, every checkpoint is at the end of a block, so a block can be one graph.
_FIRST_BLOCK_GENERATION = 4 * _BLOCK_GENERATION_COUNT
_VERIFICATION_WEIGHT_COUNT, _VERIFICATION_GENERATION_COUNT = 100, 2


def verify_fused_update(optimizer: Optimizer) -> None:
    """Raise RuntimeError unless the fused update of `optimizer`'s settings agrees with `tell` on a small problem.

    The two draw different random numbers, so each generation starts them from the same state.
    """
    weights = torch.linspace(-1, 1, _VERIFICATION_WEIGHT_COUNT, device=optimizer.initial_point.device)
    fused, eager = (type(optimizer)(optimizer.config, weights, 0) for _ in range(2))
    if (update := fused.create_fused_update(weights, torch.inf)) is None:
        return
    for _ in range(_VERIFICATION_GENERATION_COUNT):
        eager.load_state_dict(copy.deepcopy(fused.state_dict()))
        population = fused.ask()[:].clone()
        losses = population.square().mean(1)
        update.update_state(losses)
        fused.generation += 1
        eager.tell(losses)
        actual, expected = (
            other.archive if (mean := other.get_recommendation()) is None else mean for other in (fused, eager)
        )
        tracks_best = update.best_weights.square().mean().isclose(update.best_loss, rtol=1e-4)
        distance, expected_distance = ((other.ask()[:] - population).norm() for other in (fused, eager))
        if not (tracks_best and actual.allclose(expected, 1e-3, 1e-3) and distance.isclose(expected_distance, 0.5)):
            raise RuntimeError(f"its update of {type(optimizer).__name__} differs from the eager one.")


class CapturedGenerations:
    """Advances a capturable optimizer, and tracks its best individual on the device."""

    def __init__(
        self,
        optimizer: Optimizer,
        compute_losses: Callable[[Population], Tensor],
        runner: EagerRunner,
        best_weights: Tensor,
        best_loss: float,
        fused_update: "FusedUpdate | None" = None,
    ) -> None:
        self._optimizer, self._compute_losses, self._runner = optimizer, compute_losses, runner
        self._fused_update = fused_update
        if fused_update:
            self.best_weights, self.best_loss = fused_update.best_weights, fused_update.best_loss
        else:
            self.best_weights, self.best_loss = best_weights.clone(), best_weights.new_tensor(best_loss)

    def advance_generations(self, max_count: float) -> int:
        """Queue from 1 to `max_count` generations, and return their number."""
        optimizer, runner, count = self._optimizer, self._runner, 1
        is_block_start = optimizer.generation % _BLOCK_GENERATION_COUNT == 0
        if not self._fused_update:
            runner.run_function(self._run_generation, *optimizer.get_scheduled_values())
        elif (
            is_block_start and optimizer.generation >= _FIRST_BLOCK_GENERATION and max_count >= _BLOCK_GENERATION_COUNT
        ):
            runner.run_function(self._run_fused_block)
            count = _BLOCK_GENERATION_COUNT
        else:
            runner.run_function(self._run_fused_generation)
        optimizer.generation += count
        if optimizer.generation % _BLOCK_GENERATION_COUNT == 0:
            runner.end_block()
            while not runner.is_ready():
                pass
        return count

    def _run_fused_block(self) -> None:
        for _ in range(_BLOCK_GENERATION_COUNT):
            self._run_fused_generation()

    def _run_fused_generation(self) -> None:
        assert self._fused_update
        self._fused_update.update_state(self._compute_losses(self._optimizer.ask()))

    def _run_generation(self, *scheduled_values: Tensor | float) -> None:
        population = self._optimizer.ask()[:]
        losses = self._compute_losses(population)
        loss, index = losses.min(0, keepdim=True)
        torch.where(
            loss < self.best_loss, population.index_select(0, index)[0], self.best_weights, out=self.best_weights
        )
        torch.minimum(loss[0], self.best_loss, out=self.best_loss)
        self._optimizer.update_in_place(losses, *scheduled_values)
