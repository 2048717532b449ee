"""TimeBudget and SearchStage on a fake clock. Nothing trains or sleeps."""

import heapq
import math
from types import SimpleNamespace

import pytest

from neuroevo.core.budget import Concurrency
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Job, Quota, Trial, TrialResult
from neuroevo.stages.search import SearchOptions, SearchStage
from neuroevo.stages.time_budget import TimeBudget
from neuroevo.strategies.sampling import RandomSearch

INITIAL_STEPS = 10
SECONDS_PER_PARAMETER_STEP = 1e-4


def create_trial(trial_id, **fields):
    return Trial(trial_id, trial_id, {"width": trial_id + 1}, "", {"params": trial_id + 1}, **fields)


def create_job(*trial_ids, **fields):
    return Job(tuple(map(create_trial, trial_ids)), **{"steps": INITIAL_STEPS, "step_seconds": 0.01} | fields)


def create_time_budget(worker_count=1, **fields):
    defaults = {
        "start_time": 0,
        "deadline": 100.5,
        "time_fraction": 1,
        "final_training_fraction": 0.25,
        "max_job_seconds": 1000,
    }
    return TimeBudget(**defaults | fields, concurrency=Concurrency(worker_count, worker_count), test_rows_per_val_row=2)


@pytest.mark.parametrize(
    ("fields", "expected_search_end", "expected_training_end"),
    [
        ({}, 75, 100),
        ({"start_time": 20}, 80, 100),
        ({"start_time": 20, "time_fraction": 0.5}, 50, 60),
        ({"final_training_fraction": 0}, 100, 100),
        ({"max_search_end": 40}, 40, 100),
        ({"deadline": 5}, 3.6, 4.8),  # The shutdown reserve is at most 4% of the budget.
    ],
)
def test_time_budget_divides_the_remaining_time(fields, expected_search_end, expected_training_end):
    time_budget = create_time_budget(**fields)
    assert time_budget.search_end == pytest.approx(expected_search_end)
    assert time_budget.compute_training_end(()) == pytest.approx(expected_training_end)


@pytest.mark.parametrize(("worker_count", "expected_reserve"), [(1, 10.04), (2, 5.02), (8, 4.01)])
def test_time_budget_reserves_time_to_score_the_front(worker_count, expected_reserve):
    """The four test scores take 2.01, 2.01, 2.01 and 4.01 s, and one cannot be divided among workers."""
    front = [CompletedTrial(create_trial(0), TrialResult(0, scoring_seconds=seconds)) for seconds in (1, 1, 1, 2)]
    assert create_time_budget(worker_count).compute_training_end(front) == pytest.approx(100 - expected_reserve)


def test_time_budget_tracks_measured_speed_without_scoring_time_or_failures():
    time_budget, job = create_time_budget(), create_job(0, 1, step_seconds=0.1)
    assert time_budget.estimate_duration(0.1, 10) == pytest.approx(1)
    for slowdown in (4, 0.5):
        for _ in range(100):
            results = [TrialResult(index, steps=10, seconds=slowdown / 2 + 7, scoring_seconds=7) for index in (0, 1)]
            time_budget.record_job_timing(job, results)
            time_budget.record_job_timing(job, [TrialResult(0, failure="Timed out", seconds=600)])
            time_budget.record_job_timing(job, [])
        assert time_budget.estimate_duration(0.1, 10) == pytest.approx(slowdown, rel=1e-3)


def test_time_budget_accepts_only_trials_that_fit():
    time_budget = create_time_budget(deadline=600, time_fraction=0.5)
    assert [time_budget.can_afford_first_trial(step_seconds, 10) for step_seconds in (0.49, 0.51)] == [True, False]
    assert [create_time_budget().can_complete_one_shot_fit(step_seconds, clock=55) for step_seconds in (9.9, 10.1)] == [
        True,
        False,
    ]
    assert [
        create_time_budget(max_job_seconds=3).can_complete_one_shot_fit(step_seconds, clock=55)
        for step_seconds in (2.9, 3.1)
    ] == [True, False]


class WidthSpace:
    def get_initial_genomes(self):
        return [{"width": 1, "variant": 0}]

    def sample(self, rng):
        return {"width": int(rng.integers(1, 1000)), "variant": int(rng.integers(10**6))}

    def cost(self, genome):
        return {"params": genome["width"]}

    def describe(self, genome):
        return str(genome["width"])


class UnpackedTrainer:
    proposal_batch_size, is_one_shot = 1, False

    def estimate_step_seconds(self, genomes):
        return SECONDS_PER_PARAMETER_STEP * sum(genome["width"] for genome in genomes)

    def group_genomes(self, genomes):
        return [[index] for index in range(len(genomes))]

    def check_genome(self, genome):
        return None


def create_search(time_budget, **options):
    strategy = RandomSearch(WidthSpace(), ObjectiveSet.parse(["error", "params"]), population=4, seed=0)
    search_options = SearchOptions(
        **{"seed": 0, "initial_steps": INITIAL_STEPS, "max_candidate_count": None} | options,
        concurrency=time_budget.concurrency,
    )
    return SearchStage(strategy, UnpackedTrainer(), search_options, time_budget)


def simulate_search(search, clock=0.0, first_id=0, slowdown=1, failure=None):
    """Run the search to its end on simulated workers. Return a record (job, asked_at, ended_at) for each job."""
    worker_free_times, pending, records, step_counts = [clock] * search.time_budget.worker_count, [], [], {}
    while True:
        while len(pending) < len(worker_free_times) and (jobs := search.ask(clock, first_id + len(records))):
            for job in jobs:
                search.record_submission(job)
                [trial], started_at = job.trials, max(clock, heapq.heappop(worker_free_times))
                step_seconds = slowdown * job.step_seconds
                seconds = max(0, min((job.steps or math.inf) * step_seconds, job.deadline - started_at))
                steps = round(seconds / step_seconds)
                step_counts[trial.id] = step_counts.get(trial.warm_start_id, 0) + steps
                error = 1 / trial.genome["width"] + 1 / (1 + step_counts[trial.id])
                result = TrialResult(trial.id, {"error": error}, failure, steps, seconds)
                heapq.heappush(worker_free_times, started_at + seconds)
                heapq.heappush(pending, (started_at + seconds, job.id, job, result))
                records.append(SimpleNamespace(job=job, asked_at=clock, ended_at=started_at + seconds))
                assert len(records) < 5000, "the search does not end"
        if not pending:
            return records
        clock, _, job, result = heapq.heappop(pending)
        search.tell(job, [result])


def filter_records(records, *purposes):
    return [record for record in records if record.job.trials[0].purpose in purposes]


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize("slowdown", [1, 5])
def test_search_explores_then_trains_finalists_until_the_deadline(worker_count, slowdown):
    records = simulate_search(create_search(create_time_budget(worker_count)), slowdown=slowdown)
    exploration, final_training = filter_records(records, "new", "promoted"), filter_records(records, "finishing")
    assert filter_records(records, "promoted")
    assert {record.job.deadline for record in exploration} == {75}
    assert max(record.asked_at for record in exploration) < 75
    assert {(record.asked_at, record.job.steps) for record in final_training} == {(75, None)}
    end_times = sorted(record.ended_at for record in final_training)
    assert all(99 < end_time < 100 for end_time in end_times[-worker_count:])


def test_search_skips_candidates_that_are_too_slow_for_the_measured_speed():
    """A first trial may take 1/60 of the budget: 1.675 s, which is width 335 on a host that is 5 times slower."""
    fast_widths, slow_widths = (
        [record.job.trials[0].genome["width"] for record in filter_records(records, "new") if record.asked_at > 40]
        for records in (simulate_search(create_search(create_time_budget()), slowdown=slowdown) for slowdown in (1, 5))
    )
    assert max(slow_widths) <= 340
    assert max(fast_widths) > 800


def test_search_promotes_only_trials_that_can_end_in_time():
    promotions = filter_records(simulate_search(create_search(create_time_budget())), "promoted")
    assert promotions
    for record in promotions:
        assert record.asked_at + record.job.steps * record.job.step_seconds <= 75


def test_search_splits_final_training_into_rounds_of_at_most_max_job_seconds():
    records = simulate_search(create_search(create_time_budget(max_job_seconds=10)))
    final_training = filter_records(records, "finishing")
    assert sorted({record.asked_at for record in final_training}) == pytest.approx([75, 85, 95])
    assert max(record.ended_at - record.asked_at for record in final_training) == pytest.approx(10)


def test_search_with_spent_evaluation_budget_trains_finalists_for_fixed_steps():
    records = simulate_search(create_search(create_time_budget(), max_candidate_count=8))
    assert len(filter_records(records, "new")) == 8
    assert {record.job.steps for record in filter_records(records, "finishing")} == {10 * INITIAL_STEPS}
    assert records[-1].ended_at < 75


def test_search_without_final_training_ends_at_the_deadline():
    records = simulate_search(create_search(create_time_budget(final_training_fraction=0), use_final_training=False))
    assert not filter_records(records, "finishing")
    assert 99 < records[-1].ended_at <= 100


@pytest.mark.parametrize(("failure", "expected_count"), [(None, 1), ("Diverged", 2)])
def test_search_that_starts_after_the_deadline_tries_few_candidates(failure, expected_count):
    records = simulate_search(create_search(create_time_budget()), clock=200, failure=failure)
    assert len(records) == len(filter_records(records, "new")) == expected_count


def test_search_stops_proposing_once_a_job_has_missed_its_deadline():
    search = create_search(create_time_budget())
    for job_id, results in enumerate([[TrialResult(0, {"error": 0.5})], []]):
        [job] = search.ask(74, job_id)
        search.record_submission(job)
        search.tell(job, results)
    assert [job.trials[0].purpose for job in search.ask(74.5, 2)] == ["finishing"]


def test_reopened_search_divides_the_added_time():
    search = create_search(create_time_budget())
    trial_count = len(simulate_search(search))
    search.time_budget.deadline = 200.5
    assert search.extend_budget(100)
    records = simulate_search(search, clock=100, first_id=trial_count)
    assert {record.job.deadline for record in filter_records(records, "new")} == {175}
    assert 199 < records[-1].ended_at < 200


def test_truncate_steps_limits_first_trials_to_fit_three_generations():
    [job] = create_search(create_time_budget(2), truncate_steps=True).ask(0, 0)
    assert job.budget.quota == Quota(INITIAL_STEPS, seconds=75 * 2 / (3 * 4))
