"""Runs jobs through an executor, with deadlines, timeouts, and retries after a worker's death."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from neuroevo.core import signals
from neuroevo.core.evaluation import Checkpoint, Evaluator, TestScores, TrialOutcome
from neuroevo.core.records import Job, TrialResult
from neuroevo.engine.executor import Deadline, Executor, Task, WorkerLostError
from neuroevo.storage.run_directory import RunWriter

_MAX_WORKER_DEATHS = 3
_GRACE_SECONDS = 15  # A job that still runs this long after its deadline is considered hung.
_GRACE_FRACTION = 0.03  # Of the deadline; it applies if it is longer than `_GRACE_SECONDS`.
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class RunJobTask:
    """The task that trains one job."""

    job: Job
    checkpoints: Mapping[int, Checkpoint]
    deadline: Deadline

    def __call__(self, evaluator: Evaluator) -> list[TrialOutcome]:
        return evaluator.run_job(self.job, self.checkpoints, self.deadline.monotonic_time)


@dataclass(frozen=True)
class ScoreTestSplitTask:
    """The task that scores one model on the test split."""

    checkpoint: Checkpoint

    def __call__(self, evaluator: Evaluator) -> TestScores:
        return evaluator.score_test_split(self.checkpoint)


@dataclass(frozen=True)
class ExecutorPool:
    """An executor as a `WorkerPool`. `timeout` applies to each task."""

    executor: Executor
    timeout: float | None

    @property
    def worker_count(self) -> int:
        """The number of usable workers, and at least 1: the executor waits for one."""
        return max(self.executor.worker_count, 1)

    def map_tasks[T](self, tasks: Iterable[Task[T]]) -> list[T | None]:
        """Return the tasks' values in order; None for one that timed out, or whose workers kept dying."""
        waiting, death_counts = deque(enumerate(tasks)), Counter[int]()
        values: list[T | None] = [None] * len(waiting)
        running: dict[Future[T], tuple[int, Task[T]]] = {}
        while waiting or running:
            signals.raise_if_interrupted()
            while waiting and self.executor.free_slot_count > 0:
                index, task = waiting.popleft()
                running[self.executor.submit(task, key="score", timeout=self.timeout)] = index, task
            for future in self.executor.wait_for_any(running, _POLL_SECONDS):
                index, task = running.pop(future)
                if (error := future.exception()) is None:
                    values[index] = future.result()
                elif isinstance(error, WorkerLostError):
                    death_counts[index] += 1
                    if death_counts[index] < _MAX_WORKER_DEATHS:
                        waiting.append((index, task))
        return values


@dataclass
class _JobState:
    """A job's outcomes so far. They arrive separately after a failed pack has been split."""

    job: Job
    pending_count: int = 1
    outcomes: list[TrialOutcome] = field(default_factory=list)


@dataclass(frozen=True)
class _Attempt:
    """One submission of a job, with the number of worker deaths in its earlier submissions."""

    job: Job  #: The whole job, or one trial of a split pack.
    state: _JobState
    death_count: int = 0


class JobRunner:
    """Queues jobs for an executor, and turns timeouts and worker deaths into retries or failed trials.

    A `trial_timeout` of None is for a user's code on the driver, which is never interrupted.
    """

    def __init__(self, executor: Executor, directory: RunWriter, trial_timeout: float | None) -> None:
        self._executor, self._directory, self._trial_timeout = executor, directory, trial_timeout
        self._waiting: deque[_Attempt] = deque()
        self._running: dict[Future[list[TrialOutcome]], tuple[_Attempt, float | None]] = {}  #: With its timeout.
        self._ended: list[_JobState] = []

    def add_job(self, job: Job) -> None:
        """Queue `job`, and submit it if the executor has a free slot."""
        self._waiting.append(_Attempt(job, _JobState(job)))
        self._submit_waiting()

    def collect_ended_jobs(self) -> list[tuple[Job, list[TrialOutcome]]]:
        """Wait briefly, and return the jobs that have ended. Free workers get their next job first."""
        if not self._ended:
            for future in self._executor.wait_for_any(self._running, _POLL_SECONDS):
                self._handle_completion(future, *self._running.pop(future))
        self._submit_waiting()
        ended, self._ended = self._ended, []
        return [(state.job, sorted(state.outcomes, key=lambda outcome: outcome[0].trial_id)) for state in ended]

    def score_test_split(self, trial_ids: Sequence[int]) -> dict[int, TestScores]:
        """Return the test scores of stored trials, by id. A trial that cannot be scored is omitted."""
        tasks = [ScoreTestSplitTask(self._load_checkpoint(trial_id)) for trial_id in trial_ids]
        all_scores = ExecutorPool(self._executor, self._trial_timeout).map_tasks(tasks)
        return {trial_id: scores for trial_id, scores in zip(trial_ids, all_scores, strict=True) if scores}

    def _load_checkpoint(self, trial_id: int) -> Checkpoint:
        return Checkpoint(self._directory.state.trials[trial_id].genome, self._directory.read_weights(trial_id))

    def _submit_waiting(self) -> None:
        while self._waiting and self._executor.free_slot_count > 0:
            attempt = self._waiting.popleft()
            job, remaining_seconds, timeout = attempt.job, math.inf, self._trial_timeout
            if timeout and job.budget and job.budget.quota.seconds:  # A time quota extends the timeout.
                timeout += job.budget.quota.seconds - job.budget.spent.seconds
            if job.deadline is not None:
                remaining_seconds = job.deadline - self._directory.clock()
                has_result = bool(self._directory.state.completed_trials)
                if has_result and remaining_seconds <= 0:
                    self._end_attempt(attempt, [])
                    continue
                if has_result and timeout:  # Until the run has a result, a job may overrun its deadline.
                    timeout = min(timeout, remaining_seconds + max(_GRACE_SECONDS, _GRACE_FRACTION * job.deadline))
            required_ids = {trial_id for trial in job.trials for trial_id in trial.required_checkpoint_ids}
            checkpoints = {trial_id: self._load_checkpoint(trial_id) for trial_id in sorted(required_ids)}
            task = RunJobTask(job, checkpoints, Deadline.from_now(remaining_seconds))
            self._running[self._executor.submit(task, key="job", timeout=timeout)] = attempt, timeout

    def _handle_completion(self, future: Future[list[TrialOutcome]], attempt: _Attempt, timeout: float | None) -> None:
        if (error := future.exception()) is None:
            self._end_attempt(attempt, future.result())
            return
        job, has_died = attempt.job, isinstance(error, WorkerLostError)
        death_count = attempt.death_count + has_died
        if has_died and death_count < _MAX_WORKER_DEATHS - (len(job.trials) > 1):
            # The machine may have caused the death. An unchanged retry gives the result that the job would have had.
            self._waiting.appendleft(replace(attempt, death_count=death_count))
        elif len(job.trials) > 1:
            attempt.state.pending_count += len(job.trials) - 1
            attempts = [_Attempt(replace(job, trials=(trial,)), attempt.state, death_count) for trial in job.trials]
            self._waiting.extendleft(reversed(attempts))
        else:
            if isinstance(error, WorkerLostError):
                failure = f"Its worker died {death_count} times" + (f": {error.reason}" if error.reason else ".")
            else:
                failure = f"Timed out: no result within {timeout:.0f} s."
            self._end_attempt(attempt, [(TrialResult(job.id, failure=failure), None)])

    def _end_attempt(self, attempt: _Attempt, outcomes: list[TrialOutcome]) -> None:
        attempt.state.outcomes += outcomes
        attempt.state.pending_count -= 1
        if not attempt.state.pending_count:
            self._ended.append(attempt.state)
