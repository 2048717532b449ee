"""The stages that process their input models one by one: `MapStage`, and `RefinementStage` for evolve and train."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal, TypedDict, Unpack

from neuroevo.core.interfaces import JobPlanner
from neuroevo.core.records import CompletedTrial, Job, Purpose, Quota, Trial, TrialBudget, TrialResult, Usage
from neuroevo.stages.time_budget import TimeBudget

_CHECKPOINT_INTERVAL_SECONDS = 20  # The estimated seconds of training between two checkpoints of a reproducible run.


class MapStage:
    """A `Stage` of independent trials that take no training steps, such as pruning.

    It outputs `passthrough`, and the successful `trials` for which `is_accepted` returns True.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        passthrough: Sequence[CompletedTrial] = (),
        is_accepted: Callable[[CompletedTrial], bool] = lambda _: True,
    ) -> None:
        self._trials, self._outputs, self._is_accepted = trials, list(passthrough), is_accepted
        self._is_submitted = False

    def ask(self, clock: float, first_id: int) -> list[Job]:
        """Return one job per trial, or none once they are submitted. A trial with no warm start is a new candidate."""
        trials = [
            replace(trial, id=trial_id, candidate_id=trial_id if trial.warm_start_id is None else trial.candidate_id)
            for trial_id, trial in enumerate(() if self._is_submitted else self._trials, first_id)
        ]
        return [Job((trial,), 0, 0) for trial in trials]

    def record_submission(self, job: Job) -> None:
        self._is_submitted = True

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        self._outputs += filter(self._is_accepted, job.get_completed_trials(results))

    def extend_budget(self, clock: float) -> bool:
        return False

    def get_required_checkpoints(self) -> set[int]:
        return {completed.id for completed in self._outputs}

    def get_outputs(self) -> list[CompletedTrial]:
        return sorted(self._outputs, key=lambda completed: completed.id)


class _TrialOverrides(TypedDict, total=False):
    id: int
    rung: int
    is_sparse: bool
    sparsity: float
    alternative_index: int


def create_continuation(parent: CompletedTrial, purpose: Purpose, **overrides: Unpack[_TrialOverrides]) -> Trial:
    """Return a trial that warm-starts from the weights of `parent`, with `overrides` applied to its fields."""
    trial = replace(
        parent.trial,
        purpose=purpose,
        warm_start_id=parent.id,
        parents=(parent.id,),
        sparsity=None,
        alternative_index=None,
        fold_count=0,
        predicted_loss=None,
        teacher_ids=(),
    )
    return replace(trial, **overrides)


@dataclass
class _Lineage:
    """One input model, and the chain of trials that continue from it."""

    best: CompletedTrial
    latest: CompletedTrial  #: The warm start of the next trial.
    spent: Usage = field(default_factory=Usage)
    #: "has alternatives": training ended with a Pareto front of weights, whose trials are not submitted yet.
    state: Literal["ready", "running", "paused", "has alternatives", "ended"] = "ready"
    alternatives: list[CompletedTrial] = field(default_factory=list)


@dataclass(frozen=True)
class RefinementOptions:
    """The count limits of a `RefinementStage`, and how it divides training into trials. None is unlimited."""

    max_steps_per_model: int | None
    max_total_evaluations: int | None  #: Divided equally among the models.
    is_reproducible: bool  #: Whether trials pause after a fixed number of steps, instead of a duration.


class RefinementStage:
    """A `Stage` that evolves or trains each input model, in a chain of trials that each end in a checkpoint.

    For each input it outputs the model with the lowest validation loss, which may be the input itself, and the
    alternatives that a multi-objective optimizer found.
    """

    def __init__(
        self,
        inputs: Sequence[CompletedTrial],
        purpose: Purpose,
        planner: JobPlanner,
        options: RefinementOptions,
        time_budget: TimeBudget | None,
    ) -> None:
        self._purpose, self._planner, self._options, self._time_budget = purpose, planner, options, time_budget
        self._lineages = [_Lineage(model, model) for model in inputs if not planner.check_genome(model.trial.genome)]
        #: The inputs that the trainer rejects, for example as too large. They are output unchanged.
        self.unsupported_inputs = [model for model in inputs if planner.check_genome(model.trial.genome)]
        self._lineage_by_job_id: dict[int, _Lineage] = {}

    def ask(self, clock: float, first_id: int) -> list[Job]:
        """Return the next jobs of each lineage that is idle and has budget left."""
        trial_ids, jobs = count(first_id), []
        for lineage in self._lineages:
            if lineage.state == "has alternatives":
                jobs += self._create_alternative_jobs(lineage, trial_ids)
            elif lineage.state in ("ready", "paused") and (job := self._create_training_job(lineage, trial_ids, clock)):
                jobs.append(job)
        return jobs

    def record_submission(self, job: Job) -> None:
        trial = job.trials[0]
        lineage = next(lineage for lineage in self._lineages if lineage.latest.id == trial.warm_start_id)
        self._lineage_by_job_id[job.id] = lineage
        lineage.state = "running" if trial.alternative_index is None else "ended"

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Update the job's lineage. It ends if the trial failed or never started."""
        lineage, completed_trials = self._lineage_by_job_id.pop(job.id), job.get_completed_trials(results)
        if job.trials[0].alternative_index is not None:
            lineage.alternatives += completed_trials
            return
        lineage.state = "ended"
        for result in results:
            lineage.spent += Usage(result.steps, result.evaluation_count, result.seconds)
        for completed in completed_trials:
            lineage.latest = completed
            if completed.result.supersedes or completed.loss < lineage.best.loss:
                lineage.best = completed
            if completed.result.paused:
                lineage.state = "paused"
            elif completed.result.alternative_count:
                lineage.state = "has alternatives"

    def extend_budget(self, clock: float) -> bool:
        """Restart each lineage from its best weights, with a new optimizer state and the added budget."""
        for lineage in self._lineages:
            lineage.state, lineage.latest = "ready", lineage.best
        if self._time_budget:
            self._time_budget.start_time = clock
        return True

    def get_required_checkpoints(self) -> set[int]:
        return {completed.id for completed in self.get_outputs()} | {lineage.latest.id for lineage in self._lineages}

    def get_outputs(self) -> list[CompletedTrial]:
        refined = [model for lineage in self._lineages for model in (lineage.best, *lineage.alternatives)]
        return self.unsupported_inputs + refined

    def _create_training_job(self, lineage: _Lineage, trial_ids: Iterator[int], clock: float) -> Job | None:
        """Return the lineage's next job, or None if its quota is spent."""
        genome, spent = lineage.latest.trial.genome, lineage.spent
        max_steps, max_evaluations = self._options.max_steps_per_model, self._options.max_total_evaluations
        max_seconds = deadline = None
        if max_evaluations is not None:
            max_evaluations //= len(self._lineages)
        if self._time_budget:
            deadline = self._time_budget.compute_training_end([other.best for other in self._lineages])
            active_count = sum(other.state != "ended" for other in self._lineages)
            lineages_per_worker = math.ceil(active_count / self._time_budget.worker_count)
            max_seconds = spent.seconds + (deadline - clock) / lineages_per_worker
        elif max_steps is None and max_evaluations is None:
            max_steps = self._planner.get_default_step_count(genome)
        limits = ((max_steps, spent.steps), (max_evaluations, spent.evaluation_count), (max_seconds, spent.seconds))
        if any(limit is not None and used >= limit for limit, used in limits):
            return None
        step_seconds = self._planner.estimate_step_seconds([genome])
        budget = TrialBudget(
            Quota(max_steps, max_evaluations, max_seconds),
            spent,
            pause_after=max(1, int(_CHECKPOINT_INTERVAL_SECONDS / step_seconds))
            if self._options.is_reproducible
            else "by time",
            resumes=lineage.state == "paused",
        )
        trial = create_continuation(lineage.latest, self._purpose, id=next(trial_ids))
        return Job((trial,), max_steps, step_seconds, deadline, budget=budget)

    def _create_alternative_jobs(self, lineage: _Lineage, trial_ids: Iterator[int]) -> list[Job]:
        """Return a job that scores each weight vector on the Pareto front in the lineage's latest checkpoint."""
        parent = lineage.latest
        trials = [
            create_continuation(parent, self._purpose, id=next(trial_ids), alternative_index=index, is_sparse=True)
            for index in range(parent.result.alternative_count)
        ]
        return [Job((trial,), 0, 0, budget=TrialBudget(resumes=True)) for trial in trials]
