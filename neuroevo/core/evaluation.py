"""The worker side of a problem, as the engine sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from neuroevo.core.records import Genome, Job, TrialResult

#: A trial's result, and its weights in safetensors format if it has any.
type TrialOutcome = tuple[TrialResult, bytes | None]
#: JSON data: metrics by name, and the diagnostics that a report shows.
type TestScores = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """A trial's genome and its trained weights."""

    genome: Genome
    weights: bytes  #: In safetensors format.


class Evaluator(Protocol):
    """Runs the jobs of one problem on one worker. It owns the data on that worker's device."""

    def run_job(self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float) -> list[TrialOutcome]:
        """Return an outcome for each trial, or none if the job cannot end by `deadline`, a `time.monotonic` value.

        `checkpoints` has the warm starts, by trial id. A candidate's failure is a result; an exception ends the run.
        """

    def score_test_split(self, checkpoint: Checkpoint) -> TestScores:
        """Return a model's scores on the test split, or no scores if it cannot be evaluated."""


class WorkerPool(Protocol):
    """The workers, as seen by an evaluator that runs on the driver and distributes parts of its job."""

    @property
    def worker_count(self) -> int:
        """The number of usable workers."""

    # `Any` is the caller's own evaluator class, which the engine cannot name.
    def map_tasks[T](self, tasks: Sequence[Callable[[Any], T]]) -> list[T | None]:
        """Call each task with a worker's evaluator of the same problem, and return the values in order.

        The value is None for a task that timed out, or whose workers kept dying.
        """
