"""JobRunner's deadlines, timeouts and retries, on a fake clock. Nothing trains or sleeps."""

import math
import pickle
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from neuroevo.core.records import Job, Quota, Trial, TrialBudget, TrialResult, Usage
from neuroevo.engine.executor import TrialTimeoutError, WorkerLostError
from neuroevo.engine.jobs import JobRunner

INITIAL_STEPS = 10
MONOTONIC_TIME = 5000.0


def create_trial(trial_id, **fields):
    return Trial(trial_id, trial_id, {"width": trial_id + 1}, "", {"params": trial_id + 1}, **fields)


def create_job(*trial_ids, **fields):
    return Job(tuple(map(create_trial, trial_ids)), **{"steps": INITIAL_STEPS, "step_seconds": 0.01} | fields)


class FakeEngine:
    """A JobRunner with a one-worker executor and a run directory that the test controls."""

    def __init__(self, clock=0, has_result=True, trial_timeout=600):
        self.now, self.submissions, self.free_slot_count = clock, [], 1
        self.state = SimpleNamespace(completed_trials=[object()] * has_result, trials={7: create_trial(7)})
        self.job_runner = JobRunner(self, self, trial_timeout)

    def clock(self):
        return self.now

    def read_weights(self, trial_id):
        return f"weights {trial_id}".encode()

    def submit(self, task, *, key, timeout):
        self.submissions.append(SimpleNamespace(task=task, timeout=timeout, future=Future()))
        self.free_slot_count = 0
        return self.submissions[-1].future

    def wait_for_any(self, futures, timeout):
        return [future for future in futures if future.done()]

    def complete_task(self, error=None):
        """End the running task. Return {job id: [each trial's failure]} for the jobs that have ended."""
        submission, self.free_slot_count = self.submissions[-1], 1
        if error:
            submission.future.set_exception(error)
        else:
            submission.future.set_result([(TrialResult(trial.id), b"") for trial in submission.task.job.trials])
        ended = self.job_runner.collect_ended_jobs()
        return {job.id: [result.failure for result, _ in outcomes] for job, outcomes in ended}

    def get_submitted_ids(self):
        return [[trial.id for trial in submission.task.job.trials] for submission in self.submissions]


@pytest.fixture
def monotonic_clock(monkeypatch):
    clock = SimpleNamespace(now=MONOTONIC_TIME)
    monkeypatch.setattr("neuroevo.engine.executor.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(
    ("engine_options", "job_fields", "expected_timeout", "expected_seconds"),
    [
        ({}, {}, 600, math.inf),
        ({"clock": 40}, {"deadline": 100}, 60 + 15, 60),
        ({"clock": 1900}, {"deadline": 2000}, 100 + 60, 100),  # The grace period is at least 3% of the deadline.
        ({}, {"deadline": 2000}, 600, 2000),
        ({"clock": 40, "has_result": False}, {"deadline": 100}, 600, 60),
        ({"clock": 130, "has_result": False}, {"deadline": 100}, 600, -30),
        ({"clock": 40, "trial_timeout": None}, {"deadline": 100}, None, 60),
        ({}, {"budget": TrialBudget(Quota(seconds=1000), Usage(seconds=300))}, 600 + 700, math.inf),
    ],
)
def test_job_runner_sets_timeout_and_deadline(
    monotonic_clock, engine_options, job_fields, expected_timeout, expected_seconds
):
    engine = FakeEngine(**engine_options)
    engine.job_runner.add_job(create_job(0, **job_fields))
    [submission] = engine.submissions
    assert submission.timeout == expected_timeout
    assert submission.task.deadline.monotonic_time == MONOTONIC_TIME + expected_seconds


def test_task_gets_the_seconds_that_remain_when_it_is_sent_and_its_parent_weights(monotonic_clock):
    engine = FakeEngine(clock=40)
    engine.job_runner.add_job(replace(create_job(8, deadline=100), trials=(create_trial(8, warm_start_id=7),)))
    monotonic_clock.now += 25
    message = pickle.dumps(engine.submissions[0].task)
    monotonic_clock.now = 100  # The worker's host has another clock.
    evaluator = SimpleNamespace(run_job=lambda job, checkpoints, deadline: (checkpoints[7].weights, deadline))
    assert pickle.loads(message)(evaluator) == (b"weights 7", 100 + 35)


def test_job_runner_drops_a_job_whose_deadline_passes_in_the_queue():
    engine = FakeEngine()
    for trial_id, deadline in enumerate([50, 50, 80]):
        engine.job_runner.add_job(create_job(trial_id, deadline=deadline))
    engine.now = 50
    assert engine.complete_task() == {0: [None], 1: []}
    assert engine.get_submitted_ids() == [[0], [2]]
    assert engine.submissions[-1].timeout == 30 + 15


def test_job_runner_retries_first_with_the_remaining_time_and_not_after_the_deadline():
    engine = FakeEngine()
    engine.job_runner.add_job(create_job(0, deadline=50))
    engine.job_runner.add_job(create_job(1))
    engine.now = 20
    assert engine.complete_task(WorkerLostError()) == {}
    engine.now = 51
    assert engine.complete_task(WorkerLostError()) == {0: []}
    assert engine.get_submitted_ids() == [[0], [0], [1]]
    assert [submission.timeout for submission in engine.submissions] == [65, 45, 600]


@pytest.mark.parametrize(
    ("reason", "expected"), [(None, "Its worker died 3 times."), ("No memory.", "Its worker died 3 times: No memory.")]
)
def test_job_runner_fails_a_trial_at_its_third_worker_death(reason, expected):
    engine = FakeEngine()
    engine.job_runner.add_job(create_job(0))
    assert [engine.complete_task(WorkerLostError(reason)) for _ in range(3)] == [{}, {}, {0: [expected]}]


@pytest.mark.parametrize(
    ("error", "pack_attempt_count", "expected"),
    [
        (WorkerLostError(), 2, "Its worker died 3 times."),
        (TrialTimeoutError(), 1, "Timed out: no result within 600 s."),
    ],
)
def test_job_runner_splits_a_failed_pack_and_fails_only_the_faulty_trial(error, pack_attempt_count, expected):
    engine = FakeEngine()
    engine.job_runner.add_job(create_job(0, 1, 2))
    for attempt_error in [error] * pack_attempt_count + [None, error]:
        assert engine.complete_task(attempt_error) == {}
    assert engine.complete_task() == {0: [None, expected, None]}
    assert engine.get_submitted_ids() == [[0, 1, 2]] * pack_attempt_count + [[0], [1], [2]]
