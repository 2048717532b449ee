"""Creating a trainer from its name, and running several in sequence. This module imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.core.registry import resolve_target
from neuroevo.core.registry_entry import TrainingStage
from neuroevo.data.task import SupervisedTask
from neuroevo.trainers.base import BaseTrainer, TrainerConfig
from neuroevo.trainers.interfaces import TaskInfo, Trainer

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest

#: The limit on rows times weights squared. Above it, other methods gain more in the time of one step.
_MAX_LEVENBERG_MARQUARDT_COST = 2e9
_MAX_FULL_BATCH_COST = 2e8  #: Rows times weights.


def make_trainer(
    name: str, settings: Mapping[str, object], encoding: Encoding, task_info: TaskInfo, stage: TrainingStage
) -> Trainer:
    """Return the trainer for the registered trainer or optimizer `name`, in a stage of the kind `stage`.

    Raises InputError if the name is unknown, or does not suit the stage, the settings, the encoding or the task.
    """
    if name == "auto" and stage != "evolve" and not isinstance(task_info, SupervisedTask):
        name = _select_module_trainer(encoding.cost({})["params"], task_info)
    if name == "auto":
        name = getattr(encoding, "trainer", None) or name
    entries = REGISTRY["trainer"] | REGISTRY["optimizer"]
    if (entry := entries.get(name)) is None:
        raise make_unknown_name_error("method", name, [key for key in entries if stage in entries[key].stages])
    if stage not in entry.stages:
        usage = "an evolve stage, or method=" if "evolve" in entry.stages else "a train stage, or then="
        raise InputError(f"{name!r} belongs in {usage}.")
    config = TrainerConfig(name, {**entry.preset, **settings}, resolve_target(entry.target))
    return resolve_target(entry.factory or entry.target)(config, encoding, task_info)


def _select_module_trainer(weight_count: float, task_info: TaskInfo) -> str:
    """Return the name of the trainer that "auto" means for a user's module."""
    is_least_squares = task_info.loss_names[0] == "mse" and getattr(task_info, "has_row_gradients", True)
    step_cost = weight_count**2 * max(task_info.row_count * task_info.output_count, weight_count)
    if is_least_squares and step_cost <= _MAX_LEVENBERG_MARQUARDT_COST:
        return "levenberg-marquardt"
    return "l-bfgs" if weight_count * task_info.row_count <= _MAX_FULL_BATCH_COST else "adam"


class SequentialTrainer(BaseTrainer):
    """Runs several trainers in order, each for the full step quota and from the best weights so far."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers

    def get_default_step_count(self, genome: Genome) -> int:
        """Return the smallest of the trainers' default step counts."""
        return min(trainer.get_default_step_count(genome) for trainer in self.trainers)

    def check_genome(self, genome: Genome) -> str | None:
        """Return the first reason that a trainer gives for rejecting `genome`, or None."""
        return next(filter(None, (trainer.check_genome(genome) for trainer in self.trainers)), None)

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Return the estimated duration of one step of every trainer."""
        return sum(trainer.estimate_step_seconds(genomes) for trainer in self.trainers)

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Divide the time among the trainers, and return the output with the lowest loss."""
        outputs: list[TrainingOutput] = []
        for completed_count, trainer in enumerate(self.trainers):
            tracker = request.budget_tracker.create_child(len(self.trainers) - completed_count)
            outputs += trainer.train(evaluator, replace(request, budget_tracker=tracker))
            request.budget_tracker.step_count = max(request.budget_tracker.step_count, tracker.step_count)
            request.budget_tracker.evaluation_count += tracker.evaluation_count
            best_output = min(outputs, key=lambda output: output.loss)
            if best_output.weights is None:
                break
            request.modules[0].load_state_dict(best_output.weights)
        return [replace(best_output, state={}, alternative_count=0)]
