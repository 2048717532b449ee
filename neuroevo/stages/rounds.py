"""Schedules the rounds that end a search, for both final training and cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass

from neuroevo.core.records import CompletedTrial, Purpose
from neuroevo.stages.job_factory import JobFactory
from neuroevo.stages.time_budget import TimeBudget, allocate_time_slots

_MIN_REPEAT_ROUND_SECONDS = 2.0


@dataclass
class RoundScheduler:
    """Divides the remaining time among the jobs of a round. A round starts only when no job is pending."""

    job_factory: JobFactory
    time_budget: TimeBudget | None
    last_submitted_purpose: Purpose | None = None
    last_job_succeeded: bool = False  #: Whether the most recently reported job had a successful trial.

    def assign_deadlines(
        self, packs: Sequence[Sequence[CompletedTrial]], front: Sequence[CompletedTrial], clock: float, purpose: Purpose
    ) -> Sequence[tuple[Sequence[CompletedTrial], float | None]]:
        """Return (pack, deadline) pairs in order of start time. Without a time budget, every deadline is None.

        The result is empty if no time remains. A repeated round of the same `purpose` also requires
        `_MIN_REPEAT_ROUND_SECONDS`, and that the last job succeeded.
        """
        if (time_budget := self.time_budget) is None:
            return [(pack, None) for pack in packs]
        training_end = time_budget.compute_training_end(front)
        can_repeat = training_end - clock >= _MIN_REPEAT_ROUND_SECONDS and self.last_job_succeeded
        if training_end <= clock or (self.last_submitted_purpose == purpose and not can_repeat):
            return []
        step_seconds = [self.job_factory.estimate_step_seconds(pack) for pack in packs]
        round_end = min(training_end, clock + time_budget.max_job_seconds)
        slots = allocate_time_slots(step_seconds, time_budget.worker_count, clock, round_end)
        return [(packs[index], deadline) for index, deadline in slots]
