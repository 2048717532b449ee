"""The inner search of a one-shot trainer: any optimizer, on the parameters that have no closed-form solution."""

import math
import time
from collections.abc import Callable

from torch import Tensor

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import resolve_entry
from neuroevo.optimizers.base import Optimizer
from neuroevo.trainers.evaluator import TrainingRequest
from neuroevo.trainers.one_shot import InnerSearchConfig


def run_inner_search(
    compute_loss: Callable[[Tensor], float],
    initial_vector: Tensor,
    spread: float | None,
    config: InnerSearchConfig,
    request: TrainingRequest,
) -> Tensor:
    """Return the vector with the lowest loss among `initial_vector` and those evaluated before the deadline."""
    assert config.optimizer
    optimizer_type: type[Optimizer] = resolve_entry("optimizer", config.optimizer)
    settings = {**REGISTRY["optimizer"][config.optimizer].preset, "population": config.population, "spread": spread}
    optimizer = optimizer_type(optimizer_type.config_type.parse(settings), initial_vector, request.seed)
    initial_loss = compute_loss(initial_vector)
    best_vector, best_loss = initial_vector, initial_loss if math.isfinite(initial_loss) else math.inf
    while optimizer.generation < config.generations:
        population, losses = optimizer.ask(), []
        for candidate in population[0 : len(population)]:
            if time.monotonic() >= request.budget_tracker.deadline:
                return best_vector
            losses.append(compute_loss(candidate))
            if losses[-1] < best_loss:
                best_vector, best_loss = candidate.clone(), losses[-1]
        optimizer.progress = (optimizer.generation + 1) / config.generations
        optimizer.tell(initial_vector.new_tensor(losses))
    return best_vector
