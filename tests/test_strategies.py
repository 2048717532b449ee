"""Pareto fronts, selection operators, and each strategy against random search."""

import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuroevo as ne
from neuroevo.core import operators as selection
from neuroevo.core.builtins import REGISTRY
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Trial, TrialResult, get_genome_key
from neuroevo.core.registry import read_toml, resolve_entry
from neuroevo.core.strategy import ProposalRequest
from neuroevo.encodings import make_encoding
from neuroevo.results.selection import select_by_rule
from neuroevo.stages.asha import AshaScheduler
from neuroevo.stages.final_training import BestPerSizeBucket, select_finalists
from neuroevo.stages.time_budget import allocate_time_slots
from neuroevo.strategies.sampling import filter_proposals, propose_initial_genomes

ERROR_AND_PARAMS = ObjectiveSet.parse(["error", "params"])


def create_completed_trial(trial_id, params, error, genome=None):
    return CompletedTrial(
        Trial(trial_id, trial_id, genome, "", {"params": params}), TrialResult(trial_id, {"error": error})
    )


def create_trials(*points):
    return [create_completed_trial(trial_id, *point) for trial_id, point in enumerate(points)]


def get_ids(completed_trials):
    return [completed.id for completed in completed_trials]


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6)), min_size=1, max_size=25))
def test_front_is_the_nondominated_set(points):
    expected = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)}
    assert get_ids(ERROR_AND_PARAMS.compute_front(create_trials(*points))) == [
        points.index(point) for point in sorted(expected)
    ]


def test_front_minimizes_violation_when_no_trial_is_feasible():
    points = create_trials((10, 0.5), (20, 0.3), (30, 0.2))
    assert get_ids(ObjectiveSet.parse(["error", "params"], ["error<=0.3"]).compute_front(points)) == [1, 2]
    assert get_ids(ObjectiveSet.parse(["error", "params"], ["error<=0.1"]).compute_front(points)) == [2]


@pytest.mark.parametrize(
    ("points", "knee"),
    [([(10, 0.9), (30, 0.1), (1000, 0.09), (9000, 0.08)], 1), ([(5, 0.5)], 0), ([(5, 0.5), (50, 0.0)], 1)],
)
def test_pick_selects_the_knee_point(points, knee):
    assert select_by_rule(create_trials(*points), ERROR_AND_PARAMS, "knee").id == knee


def test_survival_orders_by_feasibility_then_rank_then_crowding_distance():
    points = np.array([[0, 0], [1, 9], [5, 5], [5.1, 4.9], [9, 1], [9, 9]])
    keys = selection.select_by_rank_and_crowding(points, np.array([1.0, 0, 0, 0, 0, 0]), 6, np.random.default_rng(0))
    order = sorted(keys, key=keys.get)
    assert set(order[:2]) == {1, 4}
    assert order[-2:] == [5, 0]


def test_tournament_is_independent_of_the_global_random_state():
    initial_state = random.getstate()
    keys = [(value,) for value in range(10)]
    winners = selection.select_by_tournament(keys, 4000, 2, np.random.default_rng(0))
    assert random.getstate() == initial_state
    random.random()
    assert winners == selection.select_by_tournament(keys, 4000, 2, np.random.default_rng(0))
    assert winners.count(0) / 4000 == pytest.approx(1 - 0.9**2, abs=0.02)


def test_asha_stops_dominated_trials_and_keeps_small_networks_promotable():
    asha, results = AshaScheduler(ERROR_AND_PARAMS), create_trials((10, 0.6), (1000, 0.1), (2000, 0.5), (1000, 0.3))
    asha.record_results(results, {0, 1, 2, 3})
    [(promotable, max_count)] = asha.iterate_due_promotions(ERROR_AND_PARAMS.compute_front(results))
    assert (sorted(get_ids(promotable)), max_count) == ([0, 1], 1)


def test_initial_genomes_span_the_size_range():
    space = make_encoding(read_toml("encoding", "mlp"), (8,), 3)
    proposals = itertools.islice(
        propose_initial_genomes(space, ProposalRequest(9, lambda _: True, np.random.default_rng(0))), 9
    )
    sizes = np.log10(sorted(space.cost(proposal.genome)["params"] for proposal in proposals))
    assert sizes[0] < 1.5 < 5 < sizes[-1]
    assert np.diff(sizes).max() < 0.7


def test_finalists_span_the_front_and_include_the_best():
    front = create_trials(*((2**power, 1 / power) for power in range(1, 17)))
    assert sorted(get_ids(select_finalists(front, ERROR_AND_PARAMS, 4))) == [3, 7, 11, 15]


def test_challenger_is_the_best_network_much_larger_than_the_front():
    trials = create_trials((1000, 0.1), (2000, 0.11), (4000, 0.15), (4050, 0.13), (20_000, 0.2))
    buckets = BestPerSizeBucket()
    for completed in trials:
        buckets.add_trial(completed)
    assert buckets.find_challenger(ERROR_AND_PARAMS.compute_front(trials)).id == 3
    assert buckets.find_challenger(trials) is None


@given(st.lists(st.floats(0.001, 1), min_size=1, max_size=12), st.integers(1, 5))
def test_time_slots_keep_every_worker_busy_until_the_end_time(step_seconds, worker_count):
    slots = allocate_time_slots(step_seconds, worker_count, 10, 20)
    assert sorted(index for index, _ in slots) == list(range(len(step_seconds)))
    assert sum(deadline == pytest.approx(20) for _, deadline in slots) == min(worker_count, len(step_seconds))


def compute_best_loss(name, seed):
    """Return the lowest loss after 150 evaluations, where the loss is the distance from a fixed target genome."""
    rng, history, seen_keys = np.random.default_rng(seed), [], set()
    space = make_encoding(read_toml("encoding", "mlp"), (8,), 3)
    space.get_initial_genomes = list
    strategy_type = resolve_entry("strategy", name)
    goal = ObjectiveSet.parse(["error", "params"][: min(2, strategy_type.max_objective_count)])
    settings = {"map-elites": {"descriptors": {"params": 4}}, "slack-ga": {"alpha": 0.01}}.get(name, {})
    strategy = strategy_type(space, goal, 10, seed, **REGISTRY["strategy"][name].preset, **settings)
    while len(history) < 150:
        request = ProposalRequest(
            10, lambda genome: get_genome_key(genome) not in seen_keys, rng, [completed.trial for completed in history]
        )
        for proposal in filter_proposals(strategy.propose(request), request.count, request.is_admissible):
            genome, cost = proposal.genome, space.cost(proposal.genome)
            error = abs(len(genome["layers"]) - 2) + abs(math.log(genome["rate"] / 0.008)) + 10 * genome["dropout"]
            error += (genome["activation"] != "tanh") + abs(math.log(cost["params"] / 300)) + 3 * genome["weight_decay"]
            seen_keys.add(get_genome_key(genome))
            history.append(
                CompletedTrial(
                    Trial(len(history), len(history), genome, "", cost), TrialResult(0, {"error": error + 0.1})
                )
            )
            strategy.tell(history[-1])
    return min(completed.loss for completed in history)


@pytest.mark.parametrize("name", sorted(set(REGISTRY["strategy"]) - {"random", "nsga2-bayes"}))
@pytest.mark.slow
def test_every_strategy_beats_random_search(name):
    actual, random_baseline = (
        np.median([compute_best_loss(strategy, seed) for seed in range(5)]) for strategy in (name, "random")
    )
    assert actual < 0.7 * random_baseline


def test_nsga2_bayes_beats_random_search_on_onemax():
    def compute_min_zero_count(name):
        space, rng, history = make_encoding(read_toml("encoding", "nsga-net"), (8,), 3), np.random.default_rng(0), {}
        strategy = resolve_entry("strategy", name)(space, ObjectiveSet(("error",)), 10, 0)
        while len(history) < 300:
            request = ProposalRequest(
                10,
                lambda genome: get_genome_key(genome) not in history,
                rng,
                list(history),
                progress=len(history) / 300,
            )
            for proposal in filter_proposals(strategy.propose(request), request.count, request.is_admissible):
                history[get_genome_key(proposal.genome)] = zero_count = "".join(proposal.genome["phases"]).count("0")
                strategy.tell(create_completed_trial(len(history), 1, zero_count, proposal.genome))
        return min(history.values())

    assert compute_min_zero_count("nsga2-bayes") < 0.7 * compute_min_zero_count("random")


@pytest.mark.parametrize("name", ["ga-elitist", "pso", "de", "cma-es", "snes", "mgo"])
def test_optimizer_strategy_beats_random_search(name):
    options = {"strategy": name, "population": 16, "evaluations": 480, "quiet": True}
    space = dict.fromkeys("abcde", ne.Float(0, 1))
    best = ne.minimize(lambda genes: sum((x - 0.7) ** 2 for x in genes.values()), space, **options).pick().score
    # The bound is half the squared radius of the 5-ball that 480 uniform samples hit with probability 1/2.
    assert best < (np.log(2) / 480 / (8 * np.pi**2 / 15)) ** 0.4 / 2
