"""The adapter that runs any `Optimizer` as a trainer of a network's flat weight vector."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

import torch
from pydantic import create_model

from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.kernels import threads
from neuroevo.kernels.module_state import disable_cudnn_if_recurrent
from neuroevo.kernels.scoring.scorers import supports_fused_scorer
from neuroevo.optimizers.base import Optimizer, OptimizerConfig
from neuroevo.trainers.base import TrainerConfig
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest
from neuroevo.trainers.evolution_loop import EvolutionLoop, ScoringConfig
from neuroevo.trainers.flat import SECONDS_PER_FLOP, SECONDS_PER_STEP, FlatTrainer
from neuroevo.trainers.interfaces import TaskInfo

_MAX_POPULATION_VALUE_COUNT = 2**29  # The population size times the number of weights.


class EvolutionTrainer(FlatTrainer):
    """Searches one network's weights with the `Optimizer` class `config.target`. One step is one generation."""

    default_steps, large_network_methods = 200, "sep-cma-es, snes or openai-es"
    settings: OptimizerConfig

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        super().__init__(config, encoding, task_info)
        optimizer_type = cast("type[Optimizer]", config.target)
        combined_type = create_model("Settings", __base__=(optimizer_type.config_type, ScoringConfig))
        all_settings = combined_type.parse(config.settings)
        # A name that both schemas define belongs to the optimizer only.
        optimizer_fields = set(optimizer_type.config_type.model_fields)
        self.scoring = ScoringConfig(**all_settings.model_dump(exclude=optimizer_fields))
        self.settings = settings = optimizer_type.config_type(**all_settings.model_dump(include=optimizer_fields))
        self.optimizer_type = optimizer_type
        self.population_size = settings.population or optimizer_type.default_population_size
        self.batch_size = min(self.scoring.batch_size or task_info.population_batch_size, task_info.row_count)
        if self.scoring.loss and self.scoring.loss not in task_info.loss_names:
            raise InputError(
                f"The loss {self.scoring.loss!r} does not suit this task. Use {' or '.join(task_info.loss_names)}."
            )
        if self.scoring.l2_penalty and not task_info.row_count:
            raise InputError("l2_penalty needs data and a loss. With a score, add the penalty to the score.")
        if settings.needs_gradients and not task_info.row_count:
            raise InputError(f"{self.name} uses gradients, so it needs data and a loss.")

    def check_genome(self, genome: Genome) -> str | None:
        """Return an error message if the network or the population is too large."""
        weight_count = self.encoding.cost(genome)["params"]
        if weight_count * self.population_size > _MAX_POPULATION_VALUE_COUNT:
            return (
                f"population={self.population_size:,} times {weight_count:,} weights "
                f"exceeds the limit of {_MAX_POPULATION_VALUE_COUNT:,} values."
            )
        return super().check_genome(genome)

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Return the estimated duration of one generation."""
        cost = self.encoding.cost(genomes[0])
        flop_count = self.population_size * (self.batch_size * cost["flops"] + 300 * cost["params"])
        return SECONDS_PER_STEP + flop_count * SECONDS_PER_FLOP

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Run generations and return the best weights, or return the stored `request.alternative_index` of a front."""
        objective = evaluator.create_objective(request, self.scoring.loss)
        output, state = TrainingOutput(self.scoring.precision), request.state
        if state and request.alternative_index is not None:
            objective.load_weights(state["alternatives"][request.alternative_index])
            if evaluator.has_score_function:
                output.update_best({"error": state["losses"][request.alternative_index]}, objective.module)
            else:
                output.evaluate_checkpoint(evaluator, objective.module)
            return [output]
        optimizer = self.optimizer_type(self.settings, objective.weights, request.seed, objective.layout)
        if state:
            optimizer.load_state_dict(state["method"])
        loop = EvolutionLoop(optimizer, objective, evaluator, self.scoring, self.batch_size, request, output)
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(disable_cudnn_if_recurrent(objective.module))
            if not evaluator.has_score_function and supports_fused_scorer(objective, loop.dtype):
                stack.enter_context(threads.use_thread_pool())
                if isinstance(objective.loss, str) and not self.settings.needs_gradients:
                    # Per-operation overhead dominates a small generation. These two contexts halve it.
                    stack.enter_context(torch.inference_mode())
                    stack.enter_context(torch._C.DisableTorchFunction())
            loop.capture_generations(stack)
            loop.run_generations()
        if output.weights is None and evaluator.last_error:
            raise evaluator.last_error
        return [output]
