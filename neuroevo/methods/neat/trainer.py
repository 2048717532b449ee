"""The trainer that evolves one network's topology and weights with NEAT. It can pause after any generation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.kernels.losses import compute_loss
from neuroevo.kernels.state_dict import flatten_state
from neuroevo.methods.neat.encoding import NeatEncoding
from neuroevo.methods.neat.kernels import propagate_values
from neuroevo.methods.neat.links import compute_node_indices
from neuroevo.methods.neat.module import Neat, TensorFunction
from neuroevo.methods.neat.population import Genes, NeatConfig, NeatPopulation
from neuroevo.trainers.base import TrainerConfig
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest
from neuroevo.trainers.flat import SECONDS_PER_FLOP, FlatTrainer, is_checkpoint_step
from neuroevo.trainers.interfaces import TaskInfo
from neuroevo.trainers.reevaluation import Reevaluator

if TYPE_CHECKING:
    from neuroevo.problems.module_evaluator import ModuleEvaluator

_SECONDS_PER_INDIVIDUAL = 2e-4

type _Links = list[Tensor]  # The keys and the weights of a genome's enabled links.


class NeatTrainerConfig(NeatConfig):
    """NEAT's settings, and the batch on which a generation is scored."""

    batch_size: int | None = Field(default=None, ge=1)

    @property
    def max_weight_count(self) -> int:
        """The maximum number of links of the initial network."""
        return 100_000


class NeatTrainer(FlatTrainer):
    """Evolves a `Neat` or `HyperNeat` module. One step is one generation."""

    default_steps, large_network_methods = 300, "hyperneat"
    settings: NeatTrainerConfig

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        if not isinstance(getattr(encoding, "module", encoding), NeatEncoding | Neat):
            raise InputError(
                f"{config.name} evolves only an ne.Neat or ne.HyperNeat module, or a network of the encoding neat."
            )
        super().__init__(config, encoding, task_info)
        self.settings = NeatTrainerConfig.parse(config.settings)
        self.batch_size = min(self.settings.batch_size or task_info.population_batch_size, task_info.row_count)

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Return the estimated seconds of one generation."""
        link_count = self.encoding.cost(genomes[0])["params"]
        return self.settings.population * (
            _SECONDS_PER_INDIVIDUAL + 20 * SECONDS_PER_FLOP * self.batch_size * link_count
        )

    @torch.no_grad()
    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Run generations until the budget ends or the job may pause, and return the best network."""
        module, budget, output = cast(Neat, request.modules[0]), request.budget_tracker, TrainingOutput("float32")
        keys = module.links.cpu().numpy()
        initial_genes = Genes(keys, module.weight[:, 0].float().cpu().numpy().copy(), np.ones(len(keys), bool))
        population = NeatPopulation(self.settings, initial_genes, module.inputs, module.outputs, request.seed)
        if request.state:
            population.load_state_dict(request.state)
        reevaluator = _create_reevaluator(evaluator, request, initial_genes)
        compute_losses = self._create_scorer(evaluator, request, population, reevaluator)
        best_genes, best_loss = initial_genes, math.inf
        # Losses on different batches, or on training rows when there are validation rows, cannot select the result.
        selects_at_checkpoints = evaluator.has_validation_split or self.batch_size < evaluator.validation_row_count
        while budget.remaining_evaluation_count >= 1:
            remaining_count = (
                max(1, reevaluator.remaining_search_evaluation_count)
                if reevaluator
                else budget.remaining_evaluation_count
            )
            losses = np.array(compute_losses(population.genomes[: int(min(remaining_count, len(population.genomes)))]))
            losses[~np.isfinite(losses)] = math.inf
            budget.evaluation_count, budget.step_count = budget.evaluation_count + len(losses), budget.step_count + 1
            if reevaluator:
                reevaluator.record_generation(losses.tolist(), lambda index: _to_links(population.genomes[index]))
            is_finished = budget.is_finished() or len(losses) < len(population.genomes)
            is_finished = is_finished or bool(reevaluator and reevaluator.is_search_finished())
            output.paused = not is_finished and budget.may_pause()
            is_checkpoint_due = is_finished or output.paused or is_checkpoint_step(population.generation + 1)
            if is_checkpoint_due if selects_at_checkpoints else losses.min() < best_loss:
                best_genes, best_loss = population.genomes[int(losses.argmin())], float(losses.min())
                module.set_links(*best_genes.get_enabled_links())
                if evaluator.has_score_function:
                    output.update_best({"error": best_loss}, module)
                else:
                    output.evaluate_checkpoint(evaluator, module)
            if not is_finished:
                population.tell(losses)
            if is_finished or output.paused:
                break
        if reevaluator and (estimates := reevaluator.finish_trial(_to_links(best_genes), best_loss, output.paused)):
            output = TrainingOutput("float32", paused=output.paused, supersedes=not output.paused)
            module.load_state_dict(_to_state_dict(estimates[0].candidate))
            output.update_best(estimates[0].get_metrics(), module)
        if output.weights is None and evaluator.last_error:
            raise evaluator.last_error
        if output.paused:
            output.state = flatten_state(
                population.state_dict() | {"reevaluator": reevaluator and reevaluator.state_dict()}
            )
        return [output]

    def _create_scorer(
        self,
        evaluator: NetworkEvaluator,
        request: TrainingRequest,
        population: NeatPopulation,
        reevaluator: Reevaluator[_Links] | None,
    ) -> Callable[[list[Genes]], list[float]]:
        """Return a function that scores individuals: by the user's score, or else by the loss on one shared batch."""
        if reevaluator:
            return lambda individuals: _score_links(
                evaluator, list(map(_to_links, individuals)), reevaluator.search_deadline
            )
        objective, module = evaluator.create_objective(request), cast(Neat, request.modules[0])

        def compute_losses(individuals: list[Genes]) -> list[float]:
            rows: slice | Tensor = slice(None)
            if self.batch_size < objective.examples.row_count:
                indices = population.rng.choice(objective.examples.row_count, self.batch_size, replace=False)
                rows = torch.as_tensor(indices, device=evaluator.device)
            x, y = objective.examples.get_batch(rows)
            graphs = (create_compiled_graph(module, *genes.get_enabled_links()) for genes in individuals)
            return [float(compute_loss(objective.loss, module.forward_with_graph(graph, x), y)) for graph in graphs]

        return compute_losses


def _to_links(genes: Genes) -> _Links:
    return [torch.tensor(array) for array in genes.get_enabled_links()]


def _to_state_dict(links: _Links) -> dict[str, Tensor]:
    return {"links": links[0], "weight": links[1].view(-1, 1)}


def _score_links(evaluator: NetworkEvaluator, candidates: list[_Links], deadline: float) -> list[float]:
    """Return the user's score of each candidate. Only a `ModuleEvaluator` has one."""
    return cast("ModuleEvaluator", evaluator).score_state_dicts(list(map(_to_state_dict, candidates)), deadline)


def _create_reevaluator(
    evaluator: NetworkEvaluator, request: TrainingRequest, initial_genes: Genes
) -> Reevaluator[_Links] | None:
    """Return the `Reevaluator` for a user's score, which may be noisy; None for a loss on data."""
    if not evaluator.has_score_function:
        return None
    noise_status, state = cast("ModuleEvaluator", evaluator).noise_status, (request.state or {}).get("reevaluator")
    return Reevaluator(
        noise_status, request.budget_tracker, partial(_score_links, evaluator), _to_links(initial_genes), state
    )


def create_compiled_graph(module: Neat, keys: np.ndarray, weights: np.ndarray) -> TensorFunction:
    """Return the equivalent of `module.evaluate_graph` for these links. It runs on the CPU, without gradients."""

    def evaluate_graph(inputs: Tensor) -> Tensor:
        indices, first_hidden_index = compute_node_indices(keys, module.inputs, module.mixed), module.inputs + 1
        values = np.zeros((first_hidden_index + len(indices.activations) + module.outputs, len(inputs)), np.float32)
        values[: module.inputs], values[module.inputs] = inputs.cpu().numpy().T, 1
        propagate_values(*indices, weights, first_hidden_index, values)
        return torch.from_numpy(values[-module.outputs :].T).to(module.weight)

    return evaluate_graph
