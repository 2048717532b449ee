"""Final training: the end of a search's budget goes to longer training of models spread along the Pareto front."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import CompletedTrial, Job, Trial
from neuroevo.stages.job_factory import JobFactory, create_continuations
from neuroevo.stages.rounds import RoundScheduler
from neuroevo.stages.time_budget import TimeBudget

_FIXED_STEP_MULTIPLIER = 10  # Times a first trial's steps, when the length is not set by the remaining time.
_MIN_FINALIST_COUNT, _MAX_FINALIST_COUNT = 8, 24
_WORKER_SECONDS_PER_FINALIST = 40  # A longer run therefore trains a denser front.
_MAX_NEAR_FEASIBLE_COUNT = 4
_MIN_CHALLENGER_SIZE_RATIO = 2.5


def select_finalists(front: Sequence[CompletedTrial], goal: ObjectiveSet, count: int) -> list[CompletedTrial]:
    """Return the lowest-loss trial in each of `count` bins that divide the front's cost range at equal ratios."""
    if len(front) <= count:
        return list(front)
    costs = np.delete(goal.get_scaled_points(front), goal.objectives.index(goal.primary), axis=1).sum(axis=1)
    bin_indices = np.minimum((costs.max() - costs) / (np.ptp(costs) or 1) * count, count - 1).astype(int)
    worst_first = sorted(zip(bin_indices, front, strict=True), key=lambda pair: -pair[1].loss)
    return list(dict(worst_first).values())


class BestPerSizeBucket:
    """The lowest-loss trial in each power-of-two bucket of the parameter count.

    A large CNN converges slowly, so a smaller one that was trained longer can keep it off the front permanently.
    These trials let final training include one such network, the challenger.
    """

    def __init__(self) -> None:
        self.best_by_bucket: dict[int, CompletedTrial] = {}

    def add_trial(self, completed: CompletedTrial) -> None:
        """Store `completed` if its loss is the lowest in its bucket."""
        bucket = int(completed.values["params"]).bit_length()
        if bucket not in self.best_by_bucket or completed.loss < self.best_by_bucket[bucket].loss:
            self.best_by_bucket[bucket] = completed

    def find_challenger(self, front: Sequence[CompletedTrial]) -> CompletedTrial | None:
        """Return the lowest-loss trial that is several times larger than the front's largest, if there is one."""
        min_params = _MIN_CHALLENGER_SIZE_RATIO * max(completed.values["params"] for completed in front)
        larger = (completed for completed in self.best_by_bucket.values() if completed.values["params"] >= min_params)
        return min(larger, key=lambda completed: completed.loss, default=None)


class FinalTraining:
    """Tracks possible finalists during a search, and creates their jobs when it ends."""

    def __init__(
        self,
        goal: ObjectiveSet,
        job_factory: JobFactory,
        rounds: RoundScheduler,
        use_challenger: bool,
        use_near_feasible: bool,
    ) -> None:
        self._goal, self._job_factory, self._rounds, self._use_challenger = goal, job_factory, rounds, use_challenger
        # A network that violates a constraint on its loss may satisfy it after more training.
        relaxed_goal = replace(
            goal, constraints=tuple(limit for limit in goal.constraints if limit.name != goal.primary)
        )
        self._relaxed_archive = ParetoArchive(relaxed_goal) if use_near_feasible and relaxed_goal != goal else None
        self._size_buckets = BestPerSizeBucket()
        self._warm_start_ids: set[int | None] = set()  #: The trials that final training has already continued.

    def record_submission(self, trial: Trial) -> None:
        """Remember which checkpoint a final-training trial continues. Other trials are ignored."""
        if trial.purpose == "finishing":
            self._warm_start_ids.add(trial.warm_start_id)

    def record_results(self, completed_trials: Sequence[CompletedTrial], improved_ids: set[int]) -> None:
        """Update the possible finalists. `improved_ids` are the trials that are their candidate's best so far."""
        if self._use_challenger:
            for completed in completed_trials:
                if completed.id in improved_ids:
                    self._size_buckets.add_trial(completed)
        if self._relaxed_archive:
            self._relaxed_archive.add_trials(completed_trials)

    def reset_submissions(self) -> None:
        """Make every finalist eligible again, after the run's budget was extended."""
        self._warm_start_ids.clear()

    def get_required_checkpoints(self) -> set[int]:
        """Return the ids of the possible finalists that the search's own Pareto archive may not retain."""
        near_feasible = self._relaxed_archive.retained if self._relaxed_archive else ()
        return {completed.id for completed in (*near_feasible, *self._size_buckets.best_by_bucket.values())}

    def create_fixed_step_jobs(
        self,
        front: Sequence[CompletedTrial],
        trial_ids: Iterator[int],
        initial_steps: int,
        time_budget: TimeBudget | None,
    ) -> list[Job]:
        """Return a single round of jobs with a fixed step count, for a search that did not run out of time."""
        if self._rounds.last_submitted_purpose == "finishing":
            return []
        deadline = time_budget.compute_training_end(front) if time_budget else None
        # In a nearly exhausted space, a late proposal can restart the search, which then ends here a second time.
        finalists = [finalist for finalist in self._select_trials(front, 1) if finalist.id not in self._warm_start_ids]
        step_count = initial_steps * _FIXED_STEP_MULTIPLIER
        return [
            self._job_factory.create_job(create_continuations(pack, trial_ids, "finishing"), step_count, deadline)
            for pack in self._job_factory.group_trials(finalists)
        ]

    def create_timed_jobs(
        self,
        front: Sequence[CompletedTrial],
        fallback_trials: Iterable[CompletedTrial],
        trial_ids: Iterator[int],
        clock: float,
        time_budget: TimeBudget,
    ) -> list[Job]:
        """Return a round of jobs that fill the remaining time. Idle workers train the best of `fallback_trials`."""
        worker_count = time_budget.worker_count
        worker_seconds = (time_budget.compute_training_end(()) - time_budget.search_end) * worker_count
        affordable_count = min(int(worker_seconds / _WORKER_SECONDS_PER_FINALIST), _MAX_FINALIST_COUNT)
        finalists = self._select_trials(front, max(worker_count, affordable_count))
        packs = self._job_factory.group_trials(finalists)
        if (idle_count := worker_count - len(packs)) > 0:
            candidate_ids = {finalist.trial.candidate_id for finalist in finalists}
            others = (completed for completed in fallback_trials if completed.trial.candidate_id not in candidate_ids)
            packs += [[completed] for completed in sorted(others, key=lambda other: other.loss)[:idle_count]]
        return [
            self._job_factory.create_job(create_continuations(pack, trial_ids, "finishing"), None, deadline)
            for pack, deadline in self._rounds.assign_deadlines(packs, front, clock, "finishing")
        ]

    def _select_trials(self, front: Sequence[CompletedTrial], min_bin_count: int) -> list[CompletedTrial]:
        """Return the trials to continue: finalists along the front, and the challenger.

        Under a satisfied constraint on the loss, priority goes to the smallest feasible model and to smaller ones
        that are nearly feasible.
        """
        goal = self._goal
        if self._relaxed_archive and not goal.compute_violation(front[0].values):
            infeasible = [
                completed for completed in self._relaxed_archive.front if goal.compute_violation(completed.values)
            ]
            near_feasible = sorted(infeasible, key=lambda completed: completed.loss)[:_MAX_NEAR_FEASIBLE_COUNT]
            return [*near_feasible, front[0], *select_finalists(front[1:], goal, max(2, min_bin_count))]
        bin_count = max(_MIN_FINALIST_COUNT, self._job_factory.trainer.proposal_batch_size, min_bin_count)
        finalists, challenger = select_finalists(front, goal, bin_count), self._size_buckets.find_challenger(front)
        return [*finalists, challenger] if challenger else finalists
