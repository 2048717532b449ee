"""The defining properties of the particle swarm variants and the swarm metaheuristics."""

import pytest
import torch
from optimizer_support import OPTIMUM, compute_sphere, create_optimizer, find_best_loss, run_asks

from neuroevo.optimizers.pso import compute_constriction


def test_personal_bests_never_worsen():
    optimizer = create_optimizer("pso")
    for _ in range(20):
        previous_losses = optimizer.archive_losses
        run_asks(optimizer, 1)
        assert (optimizer.archive_losses <= previous_losses).all()
        assert compute_sphere(optimizer._get_best_archived()[None]) == optimizer.archive_losses.min()


def test_velocity_decays_by_inertia_without_acceleration():
    optimizer = create_optimizer("pso", c1=0, c2=0)
    optimizer.velocities += 0.01
    run_asks(optimizer, 5)
    torch.testing.assert_close(optimizer.velocities, torch.full_like(optimizer.velocities, 0.01 * 0.7298**5))


def test_decaying_and_adaptive_inertia_have_expected_values():
    decaying, adaptive = create_optimizer("pso-decay"), create_optimizer("pso-adaptive")
    losses = torch.tensor([1.0, 2, 3, 10])
    assert decaying.compute_inertia(losses) == 0.9
    decaying.progress = 1
    assert decaying.compute_inertia(losses) == pytest.approx(0.4)
    assert adaptive.compute_inertia(losses).tolist() == pytest.approx([0.4, 0.4 + 0.5 / 3, 0.4 + 1 / 3, 0.9])
    assert adaptive.compute_inertia(torch.ones(4)).isfinite().all()


def test_constriction_equals_scaled_inertia_and_coefficients():
    chi = compute_constriction(4.1)
    assert chi == pytest.approx(0.72984, abs=1e-5)
    reference = create_optimizer("pso", inertia=chi, c1=2.05 * chi, c2=2.05 * chi)
    torch.testing.assert_close(run_asks(create_optimizer("pso-constriction")), run_asks(reference))


def test_binary_swarm_finds_target_mask():
    optimizer, target = create_optimizer("pso-binary", torch.ones(40).double()), torch.arange(40) % 3 == 0
    assert find_best_loss(optimizer, 3000, lambda points: (points != target).sum(1).double()) == 0


def test_binary_swarm_sets_half_of_bits_at_zero_velocity():
    optimizer = create_optimizer("pso-binary", torch.ones(500).double(), c1=0, c2=0)
    assert run_asks(optimizer, 5, lambda points: points.sum(1))[25:].mean() == pytest.approx(0.5, abs=0.01)


def test_regeneration_preserves_global_best():
    optimizer = create_optimizer("pso-regeneration", regeneration=0.05)
    assert find_best_loss(optimizer, 1000) == optimizer.archive_losses.min()


def test_fuzzy_neighborhood_converges():
    assert find_best_loss(create_optimizer("pso-neighbourhood", fuzzy=True), 6000) < 1e-4


def test_pso_sgd_without_swarm_terms_is_gradient_descent():
    points = run_asks(create_optimizer("pso-sgd", inertia=0, c1=0, c2=0, descent_rate=0.1), 6)
    torch.testing.assert_close(points[-25:] - OPTIMUM, (points[:25] - OPTIMUM) * 0.8**5)


def test_gwo_ends_at_mean_of_best_three():
    optimizer = create_optimizer("gwo")
    optimizer.progress = 1
    run_asks(optimizer, 1)
    torch.testing.assert_close(optimizer.population, optimizer.archive.mean(0).expand(25, -1))


def test_woa_ignores_random_peers_in_second_half_of_budget():
    reference, perturbed = create_optimizer("woa"), create_optimizer("woa")
    perturbed.population[1:13] += 0.3  # An individual that targeted one of these would move differently.
    for optimizer in (reference, perturbed):
        optimizer.progress = 0.51
        optimizer.tell(torch.arange(25.0).double())
    assert perturbed.population[13:].equal(reference.population[13:])


@pytest.mark.parametrize(("name", "asks_per_generation"), [("mrfo", 2), ("mgo", 4)])
def test_generation_takes_expected_number_of_asks(name, asks_per_generation):
    optimizer, ask_count = create_optimizer(name), 1 + 3 * asks_per_generation
    assert len(run_asks(optimizer, ask_count)) == 25 * ask_count
    assert (optimizer.generation, optimizer.phase) == (4, 0)
