"""A stage's wall-clock budget: its deadlines, and job duration estimates calibrated by measured training speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neuroevo.core.budget import Concurrency
from neuroevo.core.records import CompletedTrial, Job, TrialResult

_SHUTDOWN_SECONDS = 0.5
_CHECKPOINT_LOAD_SECONDS = 0.01
_SPEED_EMA_DECAY = 0.9  # Applied once per job.
# A network whose first trial takes a larger fraction of the budget could not be trained to convergence.
_MAX_FIRST_TRIAL_FRACTION = 1 / 60
# A time slot grows sublinearly with the step time: a slower network gets more time, but still fewer steps.
_SLOT_LENGTH_EXPONENT = 0.75


@dataclass
class TimeBudget:
    """The time available to one stage. Points in time are seconds on the run clock."""

    start_time: float
    deadline: float  #: The end of the whole run.
    time_fraction: float  #: This stage's fraction of the time between `start_time` and `deadline`.
    final_training_fraction: float  #: The fraction of this stage's time that is reserved for final training.
    concurrency: Concurrency
    max_job_seconds: float
    test_rows_per_val_row: float
    test_setup_seconds: float = 0.0  #: The fixed cost of scoring one model on the test split, besides loading it.
    max_search_end: float = math.inf  #: When training must end for the current front to be scored in time.
    max_promotion_fraction: float = 1.0  #: Of the run's time, for one promoted trial.
    reserved_seconds: float = 0.0  #: For work that follows the training, such as the selection of ensembles.
    # Exponentially decayed sums of training time. Their ratio calibrates the trainer's estimates to this machine.
    _measured_seconds: float = 1.0
    _estimated_seconds: float = 1.0

    @property
    def worker_count(self) -> int:
        """The current number of workers, which can change during a run."""
        return self.concurrency.worker_count

    @property
    def search_end(self) -> float:
        """The time at which proposals and promotions stop, and final training starts."""
        stage_seconds = self.compute_training_end(()) - self.start_time
        return min(self.start_time + (1 - self.final_training_fraction) * stage_seconds, self.max_search_end)

    def compute_training_end(self, front: Sequence[CompletedTrial]) -> float:
        """Return when this stage's training must end, reserving time to test `front` and to stop the workers."""
        test_seconds = [
            _CHECKPOINT_LOAD_SECONDS
            + self.test_setup_seconds
            + completed.result.scoring_seconds * self.test_rows_per_val_row
            for completed in front
        ] or [0]
        shutdown_seconds = min(_SHUTDOWN_SECONDS, self.deadline / 25)
        run_end = self.deadline - shutdown_seconds - max(sum(test_seconds) / self.worker_count, *test_seconds)
        run_end -= self.reserved_seconds
        return self.start_time + self.time_fraction * (run_end - self.start_time)

    def record_job_timing(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Update the speed calibration with a job's training time. A job that took no steps is ignored."""
        if step_count := max((result.steps for result in results), default=0):
            training_seconds = sum(result.seconds - result.scoring_seconds for result in results)
            self._measured_seconds = _SPEED_EMA_DECAY * self._measured_seconds + training_seconds
            self._estimated_seconds = _SPEED_EMA_DECAY * self._estimated_seconds + step_count * job.step_seconds

    def estimate_duration(self, step_seconds: float, step_count: int) -> float:
        """Return the seconds of `step_count` steps on this machine, given `step_seconds` on the reference core."""
        return step_seconds * step_count * self._measured_seconds / self._estimated_seconds

    def can_afford_first_trial(self, step_seconds: float, step_count: int) -> bool:
        """Return whether a candidate's first trial is short enough to leave time for its further training."""
        max_seconds = _MAX_FIRST_TRIAL_FRACTION * self.time_fraction * self.deadline
        return self.estimate_duration(step_seconds, step_count) <= max_seconds

    def can_complete_one_shot_fit(self, fit_seconds: float, clock: float) -> bool:
        """Return whether an uninterruptible fit takes at most `max_job_seconds` and half the remaining search time.

        The other half is a margin, because the job may first wait for a worker.
        """
        return self.estimate_duration(fit_seconds, 1) <= min((self.search_end - clock) / 2, self.max_job_seconds)


def allocate_time_slots(
    step_seconds: Sequence[float], worker_count: int, start_time: float, end_time: float
) -> list[tuple[int, float]]:
    """Divide an interval among jobs, one per entry of `step_seconds`, so that every worker is busy until `end_time`.

    Jobs are assigned to workers longest first. The result is (job index, deadline) pairs in order of start time.
    """
    weights = [seconds**_SLOT_LENGTH_EXPONENT for seconds in step_seconds]
    worker_queues: list[list[int]] = [[] for _ in range(worker_count)]
    for job_index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        min(worker_queues, key=lambda queue: sum(weights[index] for index in queue)).append(job_index)
    slots: list[tuple[float, int, float]] = []
    for queue in filter(None, worker_queues):
        cumulative_weights = np.cumsum([0, *(weights[index] for index in queue)])
        boundaries = start_time + (end_time - start_time) * cumulative_weights / cumulative_weights[-1]
        slots += zip(boundaries[:-1], queue, boundaries[1:], strict=True)
    return [(job_index, float(deadline)) for _, job_index, deadline in sorted(slots)]
