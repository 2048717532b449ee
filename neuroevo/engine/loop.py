"""The driver's loop: ask the planner for jobs, submit them, record their results, and tell the planner."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from neuroevo.core import signals
from neuroevo.core.budget import Concurrency
from neuroevo.core.errors import InputError, NoCandidateError
from neuroevo.core.interfaces import Planner
from neuroevo.core.records import Job
from neuroevo.engine.jobs import JobRunner
from neuroevo.storage.integrity import make_resume_error
from neuroevo.storage.run_directory import RunWriter, disable_garbage_collection

_MAX_EARLY_FAILURES = 8  # This many failures of one kind, with no success, end the run.


class Loop:
    """Runs a planner's jobs and writes each event to the journal. The constructor replays an existing journal.

    If `in_order`, results are told in the order of their asks; otherwise, as they arrive. In order, every tell is
    followed by the same asks whichever results have arrived, so the run does not depend on timing.
    """

    def __init__(
        self, planner: Planner, directory: RunWriter, job_runner: JobRunner, concurrency: Concurrency, in_order: bool
    ) -> None:
        self.planner, self.directory, self.job_runner = planner, directory, job_runner
        self.concurrency, self.in_order = concurrency, in_order
        self.state = directory.state
        self._pending_jobs: dict[int, Job] = {}  #: Asked but not yet told, by id, in the order of their asks.
        self._previous_failure_count = len(self.state.failures)
        try:
            self._replay_journal()
            directory.verify_resumable(self._get_required_checkpoints())
        except InputError:
            directory.revert_launch()
            raise
        directory.commit_launch()

    def _replay_journal(self) -> None:
        with disable_garbage_collection():
            try:
                for kind, clock, job in self.state.replay_events:
                    if job is None:
                        self.planner.extend_budget(clock)
                    elif kind == "asked":
                        self._register_job(job, clock)
                    else:
                        self._tell_job(job)
            except (LookupError, StopIteration) as error:
                raise make_resume_error(self.directory.describe_damage("its events cannot be replayed")) from error

    def run_until_done(self, report_progress: Callable[[], None]) -> None:
        """Run jobs until the planner has none left. Raise NoCandidateError if no trial has succeeded."""
        for job in self._pending_jobs.values():
            if job.id not in self.state.results:
                self.job_runner.add_job(self._clamp_to_budget(job))
        self._ask_for_jobs()
        while self._pending_jobs:
            signals.raise_if_interrupted()
            previous_max_pending = self.concurrency.max_pending_jobs
            if (ready_job := self._find_job_to_tell()) is not None:
                self.directory.append_event("told", durable=False, job=ready_job.id)
                self._tell_job(ready_job)
                self._ask_for_jobs()
                self._delete_unused_checkpoints()
            else:
                self._record_ended_jobs()
            if self._find_job_to_tell() is None:
                report_progress()
                if self.concurrency.max_pending_jobs > previous_max_pending:
                    self._ask_for_jobs()
        self._delete_unused_checkpoints()
        if not self.state.completed_trials:
            raise self._make_no_candidate_error()

    def _clamp_to_budget(self, job: Job) -> Job:
        """Return `job` limited to the current budget. An earlier launch may have planned it for a larger one."""
        budget, trial_budget = self.state.budget, job.budget
        if budget.seconds and (job.deadline is None or job.deadline > budget.seconds):
            job = replace(job, deadline=budget.seconds)
        if budget.evaluations and trial_budget and trial_budget.quota.evaluation_count is not None:
            evaluation_count = min(
                trial_budget.quota.evaluation_count,
                trial_budget.spent.evaluation_count + max(1, budget.evaluations - self.state.evaluation_count),
            )
            job = replace(
                job, budget=replace(trial_budget, quota=replace(trial_budget.quota, evaluation_count=evaluation_count))
            )
        return job

    def _register_job(self, job: Job, clock: float) -> None:
        self._pending_jobs[job.id] = job
        self.planner.record_submission(job, clock)

    def _tell_job(self, job: Job) -> None:
        del self._pending_jobs[job.id]
        self.planner.tell(job, self.state.results[job.id])

    def _ask_for_jobs(self) -> None:
        while len(self._pending_jobs) < self.concurrency.max_pending_jobs and (
            jobs := self.planner.ask(self.directory.clock())
        ):
            self.directory.append_event("asked", durable=False, jobs=jobs)
            for job in (self.state.jobs[job.id] for job in jobs):
                self._register_job(job, self.state.clock)
                self.job_runner.add_job(job)

    def _find_job_to_tell(self) -> Job | None:
        for job in self._pending_jobs.values():
            if job.id in self.state.results:
                return job
            if self.in_order:
                break
        return None

    def _record_ended_jobs(self) -> None:
        """Store the weights and results of the jobs that have ended. Raise NoCandidateError on repeated failures."""
        for job, outcomes in self.job_runner.collect_ended_jobs():
            checksums = [
                (result.trial_id, self.directory.save_weights(result.trial_id, weights))
                for result, weights in outcomes
                if weights is not None
            ]
            results = [result for result, _ in outcomes]
            self.directory.append_event("done", job=job.id, results=results, weights_checksums=checksums)
        failures = self.state.failures[self._previous_failure_count :] if not self.state.completed_trials else []
        failure_kinds = {str(result.failure).partition(":")[0] for result in failures}
        if len(failures) >= _MAX_EARLY_FAILURES and len(failure_kinds) == 1:
            raise self._make_no_candidate_error()

    def _delete_unused_checkpoints(self) -> None:
        self.directory.retain_checkpoints(self._get_required_checkpoints())

    def _get_required_checkpoints(self) -> set[int]:
        trials = [trial for job in self._pending_jobs.values() for trial in job.trials]
        pending_ids = {trial_id for trial in trials for trial_id in (trial.id, *trial.required_checkpoint_ids)}
        return self.planner.get_required_checkpoints() | pending_ids

    def _make_no_candidate_error(self) -> NoCandidateError:
        failure_counts = Counter(result.failure for result in self.state.failures)
        cause = f" The most frequent failure: {failure_counts.most_common(1)[0][0]}" if failure_counts else ""
        return NoCandidateError(f"No candidate succeeded; {failure_counts.total()} failed.{cause}")
