"""The search stage for a table: teachers, their ensemble, a search for students of it, and final ensembles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from neuroevo.core.interfaces import TeacherSpace
from neuroevo.core.records import CompletedTrial, Job, Proposal, Trial, TrialResult
from neuroevo.core.seeds import create_rng
from neuroevo.stages.search import SearchStage
from neuroevo.stages.teachers import TeacherSearch

_PRUNED_TEACHER_COUNT = 2
# Relative to the best network of the search so far. An ensemble above it had too little time, and teaches nothing.
_MAX_TEACHER_LOSS_RATIO = 1.25
_MAX_FINAL_CANDIDATE_COUNT = 24
_FINAL_SIZE_DIVISORS = (4, 16)  # Smaller final ensembles have at most these fractions of the teacher's parameters.
# Cross-validated students cannot use the teacher, which has seen every fold. Only this few rows justify that loss.
_MAX_VALIDATION_ROW_COUNT = 150
_SUMMED_COSTS = ("params", "flops", "inputs")


class DistillationStage:
    """Runs a `SearchStage` whose trials learn from an ensemble of teachers.

    The search's first candidates come first, so that a run soon has a front. In a timed run the search also fills the
    workers that would wait for the ensemble.
    """

    def __init__(self, search: SearchStage, teachers: TeacherSearch, space: TeacherSpace) -> None:
        self._search, self._teachers, self._space = search, teachers, space
        self._pending_jobs: dict[int, Job] = {}
        self._has_submitted = False
        self._ensemble_job_count = 0  #: Since the budget was last extended: 1 after the teachers, more at the end.
        self._ensemble: CompletedTrial | None = None
        self._limits = [str(limit) for limit in search.goal.constraints if limit.name in _SUMMED_COSTS]
        self._is_ensemble_reliable = self._has_final_ensembles = False
        search.reserved_candidate_count = teachers.options.max_count or 0
        validation = search.cross_validation
        if self.teacher_fraction and validation and validation.config.validation_row_count > _MAX_VALIDATION_ROW_COUNT:
            search.cross_validation = None
        if search.time_budget:
            search.time_budget.final_training_fraction *= 1 - self.teacher_fraction

    @property
    def teacher_fraction(self) -> float:
        """The teachers' fraction of the stage's time; 0 if the evaluation budget is too small for any."""
        return 0 if self._teachers.options.max_count == 0 else self._teachers.options.time_fraction

    def ask(self, clock: float, first_id: int) -> list[Job]:
        """Return the jobs of the current phase."""
        trial_ids, purposes = count(first_id), {job.trials[0].purpose for job in self._pending_jobs.values()}
        time_budget = self._search.time_budget
        if not (self.teacher_fraction or self._teachers.submitted_count):
            return self._search.ask(clock, first_id)
        if not self._has_submitted:
            return self._search.ask(clock, first_id)[:1]
        if self._ensemble_job_count == 0:
            # A teacher that waited in the queue would lose that time, since the teachers share one deadline.
            if time_budget and len(self._pending_jobs) >= time_budget.worker_count:
                return []
            if jobs := self._teachers.create_jobs(trial_ids, first_id, clock):
                return jobs
            if "teacher" not in purposes and len(teachers := self._teachers.best_teachers) > 1:
                limits = [] if self._teachers.options.ignores_limits else self._limits
                return [self._create_ensemble_job(teachers, trial_ids, [limits])]
        jobs = self._search.ask(clock, first_id)
        is_searching = all(job.trials[0].purpose in ("new", "promoted") for job in jobs)
        if purposes & {"teacher", "ensemble"}:
            has_idle_worker = time_budget and len(self._pending_jobs) < time_budget.worker_count
            return list(map(self._attach_teacher, jobs[:1])) if is_searching and has_idle_worker else []
        if jobs or self._pending_jobs or self._has_final_ensembles:
            return list(map(self._attach_teacher, jobs))
        return self._create_final_jobs(trial_ids, clock)

    def record_submission(self, job: Job) -> None:
        """Record that `job` was submitted."""
        self._pending_jobs[job.id], self._has_submitted = job, True
        self._has_final_ensembles = job.trials[0].purpose == "ensemble" and self._ensemble_job_count > 0
        if job.trials[0].purpose == "teacher":
            self._teachers.record_submission(job)
        elif job.trials[0].purpose == "ensemble":
            self._ensemble_job_count += 1
            self._search.reserved_candidate_count = self._teachers.submitted_count
        else:
            self._search.record_submission(job)

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Record a job's results."""
        del self._pending_jobs[job.id]
        completed_trials, time_budget = job.get_completed_trials(results), self._search.time_budget
        if job.trials[0].purpose == "teacher":
            self._teachers.record_results(completed_trials)
            if time_budget:
                time_budget.record_job_timing(job, results)
        elif job.trials[0].purpose != "ensemble":
            self._search.tell(job, results)
        elif completed_trials and self._ensemble_job_count == 1:
            self._ensemble = completed_trials[0]
            best_loss = min((model.smooth_loss for model in self._search.front), default=math.inf)
            self._is_ensemble_reliable = self._ensemble.smooth_loss <= _MAX_TEACHER_LOSS_RATIO * best_loss
            self._search.suggestions = self._create_students(job.id) if self._is_ensemble_reliable else []
            if time_budget:
                # The search's own reserve has neither the final selection nor the tests of ensembles and teachers.
                test_seconds = 2 * results[0].scoring_seconds * time_budget.test_rows_per_val_row
                time_budget.reserved_seconds = results[0].seconds + test_seconds

    def extend_budget(self, clock: float) -> bool:
        """Start every phase again with the added budget."""
        self._ensemble_job_count = 0
        self._search.reserved_candidate_count = max(
            self._teachers.options.max_count or 0, self._teachers.submitted_count
        )
        return self._search.extend_budget(clock)

    def get_outputs(self) -> list[CompletedTrial]:
        """Return the search's outputs and the best teacher. An ensemble cannot be trained further."""
        return sorted([*self._search.get_outputs(), *self._teachers.best_teachers[:1]], key=lambda model: model.id)

    def get_required_checkpoints(self) -> set[int]:
        """Return the ids of the search's checkpoints, the best teachers' and the ensemble's."""
        models = [*self._teachers.best_teachers, *filter(None, [self._ensemble])]
        suggested_ids = {parent_id for proposal in self._search.suggestions for parent_id in proposal.parents}
        return self._search.get_required_checkpoints() | {model.id for model in models} | suggested_ids

    def _attach_teacher(self, job: Job) -> Job:
        teacher_ids = (self._ensemble.id,) if self._ensemble and self._is_ensemble_reliable else ()
        trials = (
            replace(trial, teacher_ids=teacher_ids)
            if trial.genome["labels"] == "teacher" and not trial.fold_count
            else trial
            for trial in job.trials
        )
        return replace(job, trials=tuple(trials))

    def _create_students(self, job_id: int) -> list[Proposal]:
        rng = create_rng(self._teachers.options.seed, "students", job_id)
        return [
            Proposal(genome, (teacher.id,))
            for teacher in self._teachers.best_teachers[:_PRUNED_TEACHER_COUNT]
            for genome in self._space.create_students(teacher.trial.genome, teacher.result, rng)
        ]

    def _create_final_jobs(self, trial_ids: Iterator[int], clock: float) -> list[Job]:
        """Return ensembles of the teacher and the search's front, if there is time to select and to test them."""
        time_budget, ensemble = self._search.time_budget, self._ensemble
        if not ensemble or (time_budget and clock + 0.7 * time_budget.reserved_seconds > time_budget.deadline):
            return []
        models = {model.id: model for model in (*self._search.front, *self._teachers.best_teachers)}
        members, goal = ensemble.trial.genome["members"], self._search.goal
        candidates = [
            model
            for model in (ensemble, *sorted(models.values(), key=lambda model: model.loss))
            if model.trial.genome not in members
            and not goal.compute_violation({name: model.values[name] for name in _SUMMED_COSTS})
        ][:_MAX_FINAL_CANDIDATE_COUNT]
        if len(sizes := sorted(candidate.values["params"] for candidate in candidates)) < 2:
            return []
        max_sizes = (int(sizes[-1]) // divisor for divisor in _FINAL_SIZE_DIVISORS)
        size_limits = [[f"params<={max_size}"] for max_size in max_sizes if sum(sizes[:2]) <= max_size]
        return [self._create_ensemble_job(candidates, trial_ids, [self._limits + each for each in ([], *size_limits)])]

    def _create_ensemble_job(
        self, candidates: Sequence[CompletedTrial], trial_ids: Iterator[int], limit_lists: Sequence[list[str]]
    ) -> Job:
        """Return a job that selects an ensemble of `candidates` within each list of limits."""
        ids, cost = tuple(candidate.id for candidate in candidates), candidates[0].trial.cost
        trials = tuple(
            Trial(trial_id, trial_id, {"limits": limits}, "ensemble", cost, "ensemble", parents=ids, teacher_ids=ids)
            for limits, trial_id in zip(limit_lists, trial_ids, strict=False)
        )
        return Job(trials, None, 0, self._search.time_budget.deadline if self._search.time_budget else None)
