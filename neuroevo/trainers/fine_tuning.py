"""The adapter that runs a `LocalOptimizer` as a trainer."""

import time
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.kernels.module_state import disable_cudnn_if_recurrent
from neuroevo.kernels.state_dict import flatten_state
from neuroevo.trainers.base import TrainerConfig
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest
from neuroevo.trainers.flat import (
    SECONDS_PER_FLOP,
    SECONDS_PER_STEP,
    FlatTrainer,
    create_paused_state,
    create_reevaluator,
    is_checkpoint_step,
    should_pause,
)
from neuroevo.trainers.interfaces import TaskInfo
from neuroevo.trainers.local.base import LocalOptimizer, LocalOptimizerConfig


class FineTuningTrainer(FlatTrainer):
    """Trains one network with the `LocalOptimizer` class `config.target`."""

    large_network_methods = "l-bfgs or adam"
    settings: LocalOptimizerConfig

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        super().__init__(config, encoding, task_info)
        name = config.name
        optimizer_type = cast("type[LocalOptimizer]", config.target)
        self.settings = optimizer_type.config_type.parse(config.settings)
        self.optimizer_type, self.default_steps = optimizer_type, optimizer_type.default_steps
        self.batch_size = min(self.settings.batch_row_count or task_info.row_count, task_info.row_count)
        if not task_info.row_count or task_info.loss_names[0] == "error":
            raise InputError("Fine-tuning uses gradients, so it needs data and a differentiable loss.")
        if optimizer_type.supported_losses and task_info.loss_names[0] not in optimizer_type.supported_losses:
            raise InputError(
                f"{name} needs one of the losses {', '.join(optimizer_type.supported_losses)}. Use l-bfgs or adam."
            )
        if optimizer_type.supported_losses and getattr(task_info, "row_dependence", None) == "all-required":
            raise InputError(f"{name} passes single rows to the module, which requires all rows. Use l-bfgs or adam.")

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Return the estimated duration of a gradient computation and the optimizer's update."""
        cost = self.encoding.cost(genomes[0])
        extra_flops = self.settings.estimate_extra_flops(cost["params"], self.batch_size, cost["flops"])
        return 2 * SECONDS_PER_STEP + (6 * self.batch_size * cost["flops"] + extra_flops) * SECONDS_PER_FLOP

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Take steps until convergence, divergence, a pause or the end of the budget, and return the best weights."""
        with disable_cudnn_if_recurrent(request.modules[0]):
            return self._run_optimizer(evaluator, request)

    def _run_optimizer(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        objective, tracker = evaluator.create_objective(request), request.budget_tracker
        initial_weights, reevaluator = objective.weights.clone(), create_reevaluator(evaluator, objective, tracker)
        reevaluator = reevaluator if reevaluator and reevaluator.status.is_noisy else None
        deadline = reevaluator.search_deadline if reevaluator else tracker.deadline
        output = TrainingOutput(str(objective.weights.dtype).removeprefix("torch."))
        optimizer = self.optimizer_type(self.settings, objective, request.seed)
        if request.state:
            optimizer.load_state_dict(request.state["method"])
        # A pass over the validation rows should not cost more than the steps since the last.
        first_checkpoint_step, extra_state = evaluator.validation_row_count / self.batch_size, dict[str, Tensor]()
        while True:
            optimizer.step(deadline)
            tracker.step_count += 1
            is_finished = optimizer.has_converged or tracker.is_finished() or not optimizer.weights.sum().isfinite()
            is_finished = is_finished or time.monotonic() >= deadline
            output.paused = not is_finished and should_pause(optimizer, tracker)
            is_checkpoint_due = (
                optimizer.step_count >= first_checkpoint_step
                and is_checkpoint_step(optimizer.step_count)
                and not evaluator.has_score_function
            )
            if output.paused and evaluator.start_score is not None:
                # Only the last trial has a budget for the user's score, so a pause stores the initial weights.
                objective.load_weights(initial_weights)
                output.update_best({"error": evaluator.start_score}, objective.module)
            elif reevaluator and is_finished:
                estimate = reevaluator.finish_fine_tuning(optimizer.weights)
                objective.load_weights(estimate.candidate)
                output.update_best(estimate.get_metrics(), objective.module)
                output.supersedes = not evaluator.has_several_lineages
            elif is_finished or output.paused or is_checkpoint_due:
                objective.load_weights(optimizer.weights)
                previous_loss = output.loss
                output.evaluate_checkpoint(evaluator, objective.module)
                if output.loss < previous_loss:
                    extra_state = self._compute_extra_state(optimizer, evaluator, objective.module)
                tracker.evaluation_count += evaluator.has_score_function
            if is_finished or output.paused:
                break
        if output.paused:
            output.state = create_paused_state(optimizer, **extra_state)
        elif extra_state:
            output.state = flatten_state(extra_state)
        return [output]

    def _compute_extra_state(
        self, optimizer: LocalOptimizer, evaluator: NetworkEvaluator, module: nn.Module
    ) -> dict[str, Tensor]:
        """Return tensors to store with the weights of `module`, which is the best checkpoint so far."""
        return {}
