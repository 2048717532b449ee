"""A user's training loop as a trainer of neuroevo's networks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

from neuroevo.core.interfaces import Encoding
from neuroevo.trainers.base import TrainerConfig
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest
from neuroevo.trainers.gradient import AdamWTrainer
from neuroevo.trainers.interfaces import TaskInfo

if TYPE_CHECKING:
    from torch import Tensor


class CallableTrainer(AdamWTrainer):
    """Runs the user's training function `config.target`.

    A step is estimated to cost as much as an AdamW step; the time budget corrects that from measured durations.
    """

    proposal_batch_size, can_capture = 1, False

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        super().__init__(config, encoding, task_info)
        self._training_loop = cast("Callable[..., object]", config.target)

    def is_packable(self, genome: object) -> bool:
        """Return False, since the user's function takes one module."""
        return False

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Call the user's function with the module, an iterator of (inputs, targets, progress), and the genes."""
        [module], tracker, output = request.modules, request.budget_tracker, TrainingOutput("float32")
        genome = request.genomes[0]

        def iterate_batches() -> Iterator[tuple[Tensor, Tensor, float]]:
            augment = self.get_training_genes(genome)["augment"]
            for x, y in evaluator.iterate_batches(self.get_batch_size(genome), augment):
                yield x, y, tracker.get_progress()
                tracker.step_count += 1
                if tracker.is_finished():
                    return

        self._training_loop(module.train(), iterate_batches(), dict(genome))
        output.evaluate_checkpoint(evaluator, module)
        return [output]
