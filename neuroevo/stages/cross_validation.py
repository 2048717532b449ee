"""Cross-validation, which replaces final training when a search's improvement is within the validation noise."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Job, Trial
from neuroevo.stages.final_training import select_finalists
from neuroevo.stages.job_factory import JobFactory, create_continuations
from neuroevo.stages.rounds import RoundScheduler

MAX_VALIDATION_ROW_COUNT = 1000  #: A run with a larger validation split is never cross-validated.
# In standard errors: about the margin by which the best of a few hundred equally good candidates leads by chance.
_SELECTION_BIAS = 2.5
_SHORTLIST_SIZE = 12
# Training lengths to try, as multiples of a first trial's steps. The length matters as much as the architecture.
_STEP_MULTIPLIERS = (1, 1 / 4, 4, 16)
_UNTIMED_MULTIPLIER_COUNT = 2  # How many of them are tried when there is no remaining time to fill.


@dataclass(frozen=True)
class CrossValidationConfig:
    """The fold count, and the properties of a search that determine whether it needs cross-validation."""

    fold_count: int
    validation_row_count: int
    is_loss_a_fraction: bool  #: Whether the loss is a fraction of the validation rows, as a classification error is.
    population_size: int


@dataclass
class CrossValidation:
    """Decides whether a search ends with cross-validation, and creates the jobs for it."""

    config: CrossValidationConfig
    goal: ObjectiveSet
    job_factory: JobFactory
    rounds: RoundScheduler
    _first_trial_losses: list[float] = field(default_factory=list)
    _submission_counts: Counter[int] = field(default_factory=Counter)  #: Cross-validation trials by candidate id.

    def record_submission(self, trial: Trial) -> None:
        """Count a cross-validation trial toward its candidate's training lengths. Other trials are ignored."""
        if trial.fold_count:
            self._submission_counts[trial.candidate_id] += 1

    def record_result(self, completed: CompletedTrial) -> None:
        """Store the loss of a candidate's first trial. Other trials are ignored."""
        if completed.trial.purpose == "new":
            self._first_trial_losses.append(completed.loss)

    def is_required(self, best_trials: Iterable[CompletedTrial]) -> bool:
        """Return whether the best loss improves on the initial population's by no more than selection bias explains.

        It is false for fewer than two populations of candidates: so short a search has not overfitted the validation
        split, and gains more from final training.
        """
        population_size, row_count = self.config.population_size, self.config.validation_row_count
        if len(self._first_trial_losses) < 2 * population_size:
            return False
        baseline = min(self._first_trial_losses[:population_size])
        variance = max(baseline * (1 - baseline), 1 / row_count) if self.config.is_loss_a_fraction else baseline**2 / 2
        improvement = baseline - min(completed.loss for completed in best_trials)
        return improvement <= _SELECTION_BIAS * math.sqrt(variance / row_count)

    def create_jobs(
        self,
        front: Sequence[CompletedTrial],
        best_trials: Iterable[CompletedTrial],
        trial_ids: Iterator[int],
        clock: float,
        initial_steps: int,
        fill_remaining_time: bool,
    ) -> list[Job]:
        """Return the next round of jobs, which train a shortlist of `best_trials` from scratch for one length."""
        shortlist, step_multiplier = self._select_round(best_trials, fill_remaining_time)
        packs, fold_count, jobs = self.job_factory.group_trials(shortlist), self.config.fold_count, []
        for pack, deadline in self.rounds.assign_deadlines(packs, front, clock, "cross-validation"):
            continuations = create_continuations(pack, trial_ids, "cross-validation")
            trials = [replace(trial, warm_start_id=None, fold_count=fold_count) for trial in continuations]
            job = self.job_factory.create_job(trials, math.ceil(step_multiplier * initial_steps), deadline)
            jobs.append(
                replace(job, step_seconds=job.step_seconds * (fold_count + 1))
            )  # One model per fold, and the saved one.
        return jobs

    def _select_round(
        self, best_trials: Iterable[CompletedTrial], fill_remaining_time: bool
    ) -> tuple[list[CompletedTrial], float]:
        """Return the shortlist and its step multiplier. Only `fill_remaining_time` allows a further shortlist."""
        counts = self._submission_counts
        feasible = [completed for completed in best_trials if not self.goal.compute_violation(completed.values)]
        length_count = len(_STEP_MULTIPLIERS) if fill_remaining_time else _UNTIMED_MULTIPLIER_COUNT
        if in_progress := [
            completed for completed in feasible if 0 < counts[completed.trial.candidate_id] < length_count
        ]:
            return in_progress, _STEP_MULTIPLIERS[counts[in_progress[0].trial.candidate_id]]
        if self.rounds.last_submitted_purpose == "cross-validation" and not fill_remaining_time:
            return [], 0
        untried = [completed for completed in feasible if not counts[completed.trial.candidate_id]]
        return select_finalists(untried, self.goal.size_tradeoff, _SHORTLIST_SIZE), _STEP_MULTIPLIERS[0]
