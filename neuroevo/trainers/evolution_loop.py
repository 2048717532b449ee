"""The generation loop of weight evolution: ask, score, tell, validate and pause."""

import math
import warnings
from contextlib import ExitStack
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.core.schema import Schema
from neuroevo.kernels.cuda_graphs import GraphRunner
from neuroevo.kernels.objective import FlatObjective
from neuroevo.kernels.scoring.population import Population, split_range
from neuroevo.kernels.scoring.scorers import (
    Scorer,
    TritonScorer,
    create_capturable_scorer,
    supports_triton_scorer,
    verify_scorer,
)
from neuroevo.kernels.state_dict import flatten_state
from neuroevo.optimizers.base import Optimizer, replace_nan_with_inf
from neuroevo.trainers.captured_evolution import CapturedGenerations, verify_fused_update
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest
from neuroevo.trainers.flat import create_paused_state, create_reevaluator, is_checkpoint_step, should_pause

_PENALTY_BLOCK_SIZE = 16  # The number of individuals whose squared weights are in memory at once.
_GENERATIONS_PER_BATCH = 10  # For optimizers with an archive, which must be rescored on each new batch.


class ScoringConfig(Schema):
    """Settings that every optimizer has when it trains a network."""

    batch_size: int | None = Field(default=None, ge=1)  #: The number of rows that a generation is scored on.
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"
    loss: Literal["mse", "mae", "cross-entropy", "error"] | None = None
    l2_penalty: float = Field(default=0, ge=0)  #: The coefficient of the sum of squared weights in the loss.


class EvolutionLoop:
    """Runs one trial's generations, and writes the best weights and the state to resume from into `output`."""

    def __init__(
        self,
        optimizer: Optimizer,
        objective: FlatObjective,
        evaluator: NetworkEvaluator,
        scoring: ScoringConfig,
        batch_size: int,
        request: TrainingRequest,
        output: TrainingOutput,
    ) -> None:
        self.optimizer, self.objective, self.evaluator = optimizer, objective, evaluator
        self.output, self.tracker = output, request.budget_tracker
        self.dtype = torch.bfloat16 if scoring.precision == "bfloat16" else objective.weights.dtype
        self.batch_size = (
            batch_size if batch_size < objective.examples.row_count and not evaluator.has_score_function else None
        )
        state = request.state or {"best": objective.weights.clone(), "best_loss": math.inf, "rows": None}
        self.best_weights, self.best_loss, self.batch_indices = state["best"], state["best_loss"], state["rows"]
        self.reevaluator = create_reevaluator(evaluator, objective, request.budget_tracker, state.get("reevaluator"))
        self.scorer: Scorer | None = None
        self.captured_generations: CapturedGenerations | None = None
        self.l2_penalty, self.allows_tf32 = scoring.l2_penalty, scoring.precision == "tf32"
        optimizer.compute_gradients = lambda population: torch.stack(
            [objective.compute_loss_and_gradient(row, self.batch_indices)[1] for row in population]
        )

    def capture_generations(self, stack: ExitStack) -> None:
        """On CUDA, run whole generations as a graph if the optimizer and the network allow it."""
        optimizer, weights = self.optimizer, self.objective.weights
        if not (weights.is_cuda and optimizer.is_capturable) or self.batch_size or self.evaluator.has_score_function:
            return
        if self.reevaluator or (scorer := create_capturable_scorer(self.objective, self.dtype)) is None:
            return
        self.scorer, fused_update = scorer, None
        # Compilation takes seconds for each architecture, which one of a search's many short trials cannot repay.
        is_long_run = self.tracker.trial_budget.pause_after is not None
        if is_long_run and supports_triton_scorer(scorer, self.allows_tf32):
            try:
                verify_fused_update(optimizer)
                fused_update = optimizer.create_fused_update(self.best_weights, self.best_loss)
                self.scorer = TritonScorer(self.objective, scorer.stack, None, self.dtype)
                verify_scorer(self.scorer, scorer, optimizer.ask())
            except Exception as error:  # Triton may be absent, lack a C compiler, or not support this GPU.
                warnings.warn(f"Scoring without Triton, which failed: {error}", stacklevel=1)
                self.scorer, fused_update = scorer, None
        runner = GraphRunner(weights.device, 0, None if fused_update else optimizer.random_source.generator)
        stack.callback(runner.close)
        stack.enter_context(runner.select_stream())
        self.captured_generations = CapturedGenerations(
            optimizer, self._compute_losses, runner, self.best_weights, self.best_loss, fused_update
        )

    def _advance_generations(self) -> bool:
        """Ask, score and tell once, or queue a block of generations. Return False if the budget ended within one."""
        optimizer, tracker = self.optimizer, self.tracker
        population = optimizer.ask()
        if self.captured_generations and tracker.remaining_evaluation_count >= (population_size := len(population)):
            remaining_step_count = (tracker.trial_budget.quota.steps or math.inf) - tracker.total_step_count
            max_count = min(remaining_step_count, tracker.remaining_evaluation_count / population_size)
            tracker.evaluation_count += population_size * self.captured_generations.advance_generations(max_count)
            return True
        self._read_captured_best()
        self.captured_generations = None
        losses = self._score_population(population)
        if len(losses) < len(population):
            return False
        optimizer.progress = tracker.get_progress()
        optimizer.tell(losses)
        return True

    def _read_captured_best(self) -> None:
        if self.captured_generations:
            self.best_weights = self.captured_generations.best_weights
            self.best_loss = self.captured_generations.best_loss.item()

    def run_generations(self) -> None:
        """Run until the budget ends or a pause is due, then complete `output`."""
        optimizer, tracker, initial_generation = self.optimizer, self.tracker, self.optimizer.generation
        reevaluator = self.reevaluator
        while not (reevaluator and reevaluator.status.is_noisy and reevaluator.is_search_finished()):
            if self.batch_size and optimizer.phase == 0:
                self._resample_batch()
            if not self._advance_generations():
                break
            tracker.step_count = optimizer.generation - initial_generation
            if tracker.is_finished() or (reevaluator and reevaluator.is_search_finished()):
                break
            if optimizer.phase == 0 and should_pause(optimizer, tracker):
                self.output.paused = True
                break
            if (
                optimizer.phase == 0
                and self.evaluator.has_validation_split
                and is_checkpoint_step(optimizer.generation)
            ):
                self._evaluate_checkpoint()
        self._complete_output()

    def _complete_output(self) -> None:
        """Store the final weights, and either the state to resume from or the Pareto front."""
        optimizer, reevaluator = self.optimizer, self.reevaluator
        self._read_captured_best()
        front_rows = optimizer.select_front_rows() if optimizer.generation and not self.output.paused else []
        alternatives = [optimizer.archive[row] for row in front_rows]
        alternative_losses = optimizer.archive_losses[front_rows].tolist() if front_rows else []
        if reevaluator and (
            estimates := reevaluator.finish_trial(
                self.best_weights, self.best_loss, self.output.paused, optimizer.get_recommendation(), alternatives
            )
        ):
            self.objective.load_weights(estimates[0].candidate)
            self.output.update_best(estimates[0].get_metrics(), self.objective.module)
            self.output.supersedes = not self.output.paused
            alternatives = [estimate.candidate for estimate in estimates[1:] if estimate.scores]
            alternative_losses = [estimate.get_metrics()["error"] for estimate in estimates[1:] if estimate.scores]
        else:
            self._evaluate_checkpoint()
        if self.output.paused:
            extra_state = {"best": self.best_weights, "best_loss": self.best_loss, "rows": self.batch_indices}
            self.output.state = create_paused_state(
                optimizer, **extra_state, reevaluator=reevaluator and reevaluator.state_dict()
            )
        elif alternatives:
            front_state = {"alternatives": torch.stack(alternatives), "losses": alternative_losses}
            self.output.alternative_count, self.output.state = len(alternatives), flatten_state(front_state)

    def _resample_batch(self) -> None:
        """Draw a new batch if one is due, and rescore the optimizer's archive on it."""
        optimizer = self.optimizer
        has_archive = optimizer.generation > 0 and hasattr(optimizer, "archive")
        if has_archive and optimizer.generation % _GENERATIONS_PER_BATCH:
            return
        assert self.batch_size
        indices = optimizer.random_source.rng.choice(self.objective.examples.row_count, self.batch_size, replace=False)
        self.batch_indices, self.scorer = torch.as_tensor(indices, device=self.best_weights.device), None
        self.best_loss = math.inf  # Losses on different batches are not comparable.
        if has_archive and self.tracker.remaining_evaluation_count > len(optimizer.archive):
            optimizer.archive_losses = self._score_population(optimizer.get_archive_weights())

    def _compute_losses(self, population: Population) -> Tensor:
        assert self.scorer
        losses = replace_nan_with_inf(self.scorer(population))
        if self.reevaluator:
            self.reevaluator.record_generation(losses.tolist(), lambda index: population[index : index + 1][0].clone())
        if self.l2_penalty:
            squared_norms = [
                population[rows].square().sum(dim=1) for rows in split_range(len(losses), _PENALTY_BLOCK_SIZE)
            ]
            losses = losses + self.l2_penalty * torch.cat(squared_norms).to(losses)
        return losses

    def _score_population(self, population: Population) -> Tensor:
        """Return the losses of as many individuals as the budget allows, and track the best."""
        reevaluator = self.reevaluator
        remaining_count = (
            max(1, reevaluator.remaining_search_evaluation_count)
            if reevaluator
            else self.tracker.remaining_evaluation_count
        )
        if remaining_count < len(population):
            population = population[: int(remaining_count)]
        if reevaluator or self.scorer is None:
            deadline = reevaluator.search_deadline if reevaluator else self.tracker.deadline
            self.scorer = self.evaluator.create_scorer(self.objective, self.batch_indices, self.dtype, deadline)
        losses = self._compute_losses(population)
        self.tracker.evaluation_count += len(losses)
        host_losses = losses.cpu()  # One synchronization for both the minimum and its index.
        if (loss := host_losses.min().item()) < self.best_loss:
            index = int(host_losses.argmin())
            self.best_weights, self.best_loss = population[index : index + 1][0].clone(), loss
        return losses.to(torch.promote_types(losses.dtype, self.best_weights.dtype))

    @torch.inference_mode(False)  # A fine-tuner later needs autograd on the tensors that the evaluator caches here.
    def _evaluate_checkpoint(self) -> None:
        """Update `output` with the best individual, and with the optimizer's recommendation if it has one."""
        self._read_captured_best()
        self.objective.load_weights(self.best_weights)
        if self.evaluator.has_score_function:  # It is deterministic, so `best_loss` needs no further call.
            self.output.update_best({"error": self.best_loss}, self.objective.module)
            return
        self.output.evaluate_checkpoint(self.evaluator, self.objective.module)
        if (center := self.optimizer.get_recommendation()) is not None:
            self.objective.load_weights(center)
            self.output.evaluate_checkpoint(self.evaluator, self.objective.module)
