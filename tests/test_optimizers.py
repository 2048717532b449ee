"""The contract of every registered optimizer, and the properties of DE, ant colonies and local search."""

import itertools
import math

import numpy as np
import pytest
import torch
from optimizer_support import (
    OPTIMUM,
    ORIGIN,
    compute_sphere,
    create_optimizer,
    find_best_loss,
    iterate_asks,
    round_trip_state,
    run_asks,
)

from neuroevo.core.builtins import REGISTRY
from neuroevo.kernels.random import RandomSource

SPHERE_SETTINGS = {"deep-ga": {"population": 50, "sigma": 0.05}, "ga-reverse": {"mutation_rate": 0.2}}


def compute_median_best_loss(name):
    initial_point, settings = torch.full_like(ORIGIN, 0.01), SPHERE_SETTINGS.get(name, {})
    optimizers = (create_optimizer(name, initial_point, seed, spread=1, radius=1, **settings) for seed in range(3))
    return np.median([find_best_loss(optimizer, 6000) for optimizer in optimizers])


@pytest.fixture(scope="module")
def random_baseline():
    return compute_median_best_loss("random-search")


@pytest.mark.parametrize("name", sorted(set(REGISTRY["optimizer"]) - {"random-search", "pso-binary"}))
@pytest.mark.slow
def test_optimizer_beats_random_search_on_shifted_sphere(name, random_baseline):
    assert compute_median_best_loss(name) < 0.8 * random_baseline


@pytest.mark.parametrize("name", REGISTRY["optimizer"])
def test_seed_determines_run_with_resume_before_every_ask(name):
    def create_seeded(seed):
        return create_optimizer(name, OPTIMUM.flip(0), seed, population=8)

    global_rng_state, optimizer, populations = torch.get_rng_state(), create_seeded(0), []
    for _ in range(12):
        state, optimizer = round_trip_state(optimizer.state_dict()), create_seeded(99)
        optimizer.load_state_dict(state)
        populations.append(run_asks(optimizer, 1))
    assert torch.cat(populations).equal(run_asks(create_seeded(0), 12))
    assert not torch.cat(populations).equal(run_asks(create_seeded(1), 12))
    assert torch.get_rng_state().equal(global_rng_state)


@pytest.mark.parametrize("name", REGISTRY["optimizer"])
def test_non_finite_losses_rank_last_and_keep_population_finite(name):
    def run_with_failures(failure_loss):
        ask_indices = itertools.count()

        def compute_losses(points):
            # Every individual fails in the first and fourth asks, and some fail in all others.
            has_failed = (points[:, 0] > 0.3) | (next(ask_indices) in (0, 3))
            return compute_sphere(points).masked_fill(has_failed, failure_loss)

        return run_asks(create_optimizer(name, population=8), 12, compute_losses)

    points = run_with_failures(math.nan)
    assert points.isfinite().all()
    assert points.equal(run_with_failures(math.inf))
    assert points.equal(run_with_failures(-math.inf))


@pytest.mark.parametrize(
    ("name", "settings", "base_name", "base_settings"),
    [
        ("ga-no-crossover", {}, "ga", {"crossover_rate": 0}),
        ("pso-neighbourhood", {"neighbours": 13}, "pso", {}),
        ("pso-regeneration", {"regeneration": 0}, "pso", {}),
        ("pso-velocity-boost", {"boost_after": 10**9}, "pso", {}),
        ("pso-sgd", {"descent_rate": 0}, "pso", {}),
        ("h-aco-r", {"heuristic": 0}, "aco-r", {}),
        ("simulated-annealing", {"temperature": 0}, "rmhc", {}),
    ],
)
def test_disabled_variant_equals_base_method(name, settings, base_name, base_settings):
    expected = run_asks(create_optimizer(base_name, **base_settings), 150)
    assert run_asks(create_optimizer(name, **settings), 150).equal(expected)
    assert name == "ga-no-crossover" or not run_asks(create_optimizer(name), 150).equal(expected)


def test_noise_table_samples_have_expected_moments():
    random_source = RandomSource(0, ORIGIN)
    normal, uniform = random_source.draw_normal(64, 20_000), random_source.draw_uniform(64, 20_000)
    assert (normal.mean(), normal.var(), uniform.mean()) == pytest.approx((0, 1, 0.5), abs=0.01)
    assert (torch.corrcoef(normal) - torch.eye(64)).abs().max() < 0.05


def test_differential_evolution_mutates_at_least_one_gene_and_never_worsens_a_target():
    optimizer = create_optimizer("de", crossover_rate=0)
    run_asks(optimizer, 1)
    for _ in range(5):
        assert ((optimizer.population != optimizer.archive).sum(1) == 1).all()
        previous_losses = optimizer.archive_losses
        run_asks(optimizer, 1)
        assert (optimizer.archive_losses <= previous_losses).all()


def test_discrete_aco_stays_on_grid_and_matches_exhaustive_search():
    optimizer = create_optimizer("aco-discrete", ORIGIN[:3], levels=5, radius=1)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 5).double()] * 3)
    points = run_asks(optimizer, 60)
    assert torch.cdist(points, grid).min(1).values.max() < 1e-7
    assert compute_sphere(points).min() == compute_sphere(grid).min()
    assert optimizer.pheromone.min() > 0


def test_aco_r_archive_never_worsens_and_small_locality_selects_best_guide():
    optimizer = create_optimizer("aco-r", locality=1e-4)
    run_asks(optimizer, 1)
    for _ in range(10):
        previous_losses = optimizer.archive_losses.sort().values
        run_asks(optimizer, 1)
        assert (optimizer.archive_losses.sort().values <= previous_losses).all()
        assert (optimizer.select_guides() == optimizer.archive_losses.argmin()).all()


def test_random_search_ignores_losses():
    points = run_asks(create_optimizer("random-search"), compute_losses=lambda points: -compute_sphere(points))
    assert points.equal(run_asks(create_optimizer("random-search")))


def test_hill_climbing_evaluates_one_point_and_never_worsens():
    optimizer = create_optimizer("rmhc")
    history = [(len(points), optimizer.archive_losses.item()) for points, _ in iterate_asks(optimizer, 100)]
    assert history == sorted(history, reverse=True)
    assert history[0][0] == 1


def test_annealing_accepts_with_boltzmann_probability():
    optimizer = create_optimizer("simulated-annealing", population=20_000, temperature=0.3)
    optimizer.tell(torch.zeros(20_000).double())
    optimizer.tell(torch.full((20_000,), 0.3).double())
    assert (optimizer.archive_losses > 0).double().mean() == pytest.approx(math.exp(-1), abs=0.01)
