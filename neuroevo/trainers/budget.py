"""Tracking of the steps, evaluations and time that a trial uses against its budget."""

from __future__ import annotations

import math
import time

from neuroevo.core.records import TrialBudget

#: The longest time between pauses of a resumable method, and so about the most work that a crash can lose.
MAX_PAUSE_INTERVAL_SECONDS = 20
_MIN_PAUSE_INTERVAL_SECONDS = 3  # The interval doubles from this, so that a short run shows progress and loses little.


class BudgetTracker:
    """Counts one trial's usage, and reports when it must stop or may pause.

    The trainer increments `step_count` and `evaluation_count`. They exclude the usage of the paused trials that this
    one resumes, which is in `trial_budget.spent`. `deadline` is a `time.monotonic` value.
    """

    def __init__(self, trial_budget: TrialBudget, deadline: float) -> None:
        self.trial_budget, self.start_time = trial_budget, time.monotonic()
        self.step_count = 0
        self.evaluation_count = 0
        spent_seconds = trial_budget.spent.seconds
        self.deadline = min(deadline, self.start_time + _get_limit(trial_budget.quota.seconds) - spent_seconds)
        self._total_seconds = spent_seconds + self.deadline - self.start_time

    @property
    def total_step_count(self) -> int:
        """The number of steps, including those of the resumed trials."""
        return self.trial_budget.spent.steps + self.step_count

    @property
    def remaining_evaluation_count(self) -> float:
        """The number of evaluations left in the quota; infinity if it sets no limit."""
        return (
            _get_limit(self.trial_budget.quota.evaluation_count)
            - self.trial_budget.spent.evaluation_count
            - self.evaluation_count
        )

    def get_progress(self) -> float:
        """Return the largest used fraction of any quota. Time counts only if it has a quota, or nothing else has."""
        quota, spent = self.trial_budget.quota, self.trial_budget.spent
        fraction = max(
            self.total_step_count / _get_limit(quota.steps),
            (spent.evaluation_count + self.evaluation_count) / _get_limit(quota.evaluation_count),
        )
        if quota.seconds is not None or (quota.steps is None and quota.evaluation_count is None):
            elapsed_seconds = spent.seconds + time.monotonic() - self.start_time
            fraction = max(fraction, elapsed_seconds / max(self._total_seconds, 1e-9))
        return min(fraction, 1)

    def is_finished(self) -> bool:
        """Return whether a quota is exhausted or the deadline has passed."""
        return self.get_progress() >= 1 or time.monotonic() >= self.deadline

    def may_pause(self) -> bool:
        """Return whether the trial has run for the time or the steps that `trial_budget.pause_after` requires."""
        if self.trial_budget.pause_after == "by time":
            interval = min(
                max(self.trial_budget.spent.seconds, _MIN_PAUSE_INTERVAL_SECONDS), MAX_PAUSE_INTERVAL_SECONDS
            )
            return time.monotonic() - self.start_time >= interval
        return self.trial_budget.pause_after is not None and self.step_count >= self.trial_budget.pause_after

    def create_child(self, remaining_trainer_count: int) -> BudgetTracker:
        """Return a tracker for the next of several sequential trainers, with the same quota and part of the time."""
        now = time.monotonic()
        deadline = now + (self.deadline - now) / remaining_trainer_count
        return BudgetTracker(TrialBudget(self.trial_budget.quota, self.trial_budget.spent), deadline)


def _get_limit(quota: float | None) -> float:
    return math.inf if quota is None else quota
