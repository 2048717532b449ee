"""The interfaces of a trainer and of its task. The driver imports them without torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from neuroevo.core.interfaces import JobPlanner

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest

#: The worker side of a stage, such as `Trainer.train`.
type TrainFunction = Callable[[NetworkEvaluator, TrainingRequest], list[TrainingOutput]]


class TaskInfo(Protocol):
    """What a trainer must know of a task before it sees the data."""

    @property
    def row_count(self) -> int:
        """The number of training rows; 0 if there is only a score function."""

    @property
    def output_count(self) -> int:
        """The number of values that a network returns for each row."""

    @property
    def population_batch_size(self) -> int:
        """The default number of rows that a generation is scored on."""

    @property
    def loss_names(self) -> tuple[str, ...]:
        """The names of the applicable losses, the default first."""


class Trainer(JobPlanner, Protocol):
    """A training method. `train` runs on a worker, and the methods of `JobPlanner` on the driver."""

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest, /) -> list[TrainingOutput]:
        """Train the modules of `request`, and return one output for each."""
