"""The defining properties of CMA-ES, OpenAI-ES, PGPE and SNES."""

import pytest
import torch
from optimizer_support import OPTIMUM, ORIGIN, compute_sphere, create_optimizer, find_best_loss, run_asks

from neuroevo.kernels.layout import ParameterLayout
from neuroevo.kernels.random import RandomSource


@pytest.mark.parametrize("name", ["cma-es", "sep-cma-es", "snes", "openai-es", "pgpe"])
def test_run_is_invariant_to_monotone_transform_of_loss(name):
    points = run_asks(create_optimizer(name), compute_losses=lambda points: compute_sphere(points) ** 3 + 5)
    assert points.equal(run_asks(create_optimizer(name)))


def test_cma_es_solves_sphere_and_rotated_ellipsoid():
    optimizer = create_optimizer("cma-es")
    assert find_best_loss(optimizer, 3000) < 1e-10
    assert torch.linalg.eigvalsh(optimizer.covariance).min() > 0
    axes = torch.linalg.qr(RandomSource(0, ORIGIN).draw_normal(10, 10)).Q * torch.logspace(0, 3, 10)
    optimizer = create_optimizer("cma-es")
    assert find_best_loss(optimizer, 9000, lambda points: ((points - OPTIMUM) @ axes).square().sum(1)) < 1e-10


def test_separable_cma_es_solves_ellipsoid_with_diagonal_covariance():
    optimizer, scales = create_optimizer("sep-cma-es"), torch.logspace(0, 6, 10).double()
    assert find_best_loss(optimizer, 6000, lambda points: (points - OPTIMUM).square() @ scales) < 1e-10
    assert optimizer.covariance.shape == optimizer.covariance_root.shape == (10,)


@pytest.mark.parametrize("name", ["openai-es", "low-rank-es"])
def test_gradient_estimate_matches_linear_fitness(name):
    optimizer = create_optimizer(name, layout=ParameterLayout(((2, 4), (2,))), population=6000, ranks=False)
    losses = -(optimizer.ask()[:] @ OPTIMUM)
    torch.testing.assert_close(optimizer.estimate_gradient(losses), OPTIMUM, atol=0.15, rtol=0)
    torch.testing.assert_close(optimizer.estimate_gradient(losses + 7), optimizer.estimate_gradient(losses))


def test_low_rank_perturbations_have_unit_variance_and_full_rank_sum():
    layout = ParameterLayout(((20, 30),))
    population = create_optimizer("low-rank-es", torch.zeros(600).double(), layout=layout, population=800, rank=2).ask()
    offsets, weights = population.get_perturbations(slice(None)), torch.randn(400, dtype=torch.float64)
    assert offsets.var() == pytest.approx(1, abs=0.05)
    assert torch.linalg.matrix_rank(offsets[0].view(20, 30)) == 2
    torch.testing.assert_close(population.compute_weighted_sum(weights), weights @ offsets)
    assert torch.linalg.matrix_rank(population.compute_weighted_sum(weights).view(20, 30)) == 20


def test_pgpe_keeps_sigma_on_linear_loss():
    optimizer = create_optimizer("pgpe", ranks=False)
    run_asks(optimizer, 5, lambda points: points @ OPTIMUM)
    torch.testing.assert_close(optimizer.sigma, torch.full_like(ORIGIN, 0.05))


def test_pgpe_limits_relative_change_of_sigma():
    optimizer = create_optimizer("pgpe", ranks=False, sigma_rate=1e6)
    run_asks(optimizer, 1)
    assert {round(ratio, 9) for ratio in (optimizer.sigma / 0.05).tolist()} <= {0.8, 1.2}


def test_snes_utilities_sum_to_zero():
    assert create_optimizer("snes").utilities.sum() == pytest.approx(0, abs=1e-12)
