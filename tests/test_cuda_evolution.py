"""Captured generations and the Triton kernel against eager evolution and a float64 forward pass."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from support import make_bar_images, run_small_search
from torch import nn

import neuroevo as ne
from neuroevo.kernels.cuda_graphs import EagerRunner, GraphRunner
from neuroevo.kernels.layout import ACTIVATIONS
from neuroevo.kernels.objective import Examples, FlatObjective
from neuroevo.kernels.scoring import vectorized
from neuroevo.kernels.scoring.population import AntitheticPopulation
from neuroevo.kernels.scoring.scorers import (
    BatchedScorer,
    LoopedScorer,
    _can_vectorize,
    supports_triton_scorer,
    verify_scorer,
)
from neuroevo.optimizers.es import OpenAiEs
from neuroevo.optimizers.pso import ParticleSwarm
from neuroevo.trainers.captured_evolution import CapturedGenerations, verify_fused_update


def compute_sphere_losses(population):
    """Return each individual's squared distance from the point (0.5, ..., 0.5)."""
    return (population[:] - 0.5).square().sum(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer_type", [ParticleSwarm, OpenAiEs])
def test_captured_generations_match_ask_and_tell(device, optimizer_type):
    weights = torch.linspace(-1, 1, 12, device=device)
    eager_optimizer, optimizer = (
        optimizer_type(optimizer_type.config_type(population=10), weights, 0) for _ in range(2)
    )
    runner = GraphRunner(weights.device, 0, optimizer.random_source.generator) if weights.is_cuda else EagerRunner()
    with runner.select_stream():
        captured = CapturedGenerations(optimizer, compute_sphere_losses, runner, weights, torch.inf)
        for _ in range(20):
            captured.advance_generations(1)
    runner.close()
    expected_best_loss = torch.inf
    for _ in range(20):
        eager_optimizer.tell(losses := compute_sphere_losses(eager_optimizer.ask()[:]))
        expected_best_loss = min(expected_best_loss, losses.min().item())
    torch.testing.assert_close(optimizer.ask()[:], eager_optimizer.ask()[:])
    assert captured.best_loss.item() == pytest.approx(expected_best_loss, rel=1e-4)
    assert compute_sphere_losses(captured.best_weights[None]).item() == pytest.approx(expected_best_loss, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("widths", "activation", "is_antithetic", "tolerance"),
    [
        *(((5, 17, 1), activation, index % 2, 1e-4) for index, activation in enumerate(ACTIVATIONS)),
        ((20, 64, 3, 10), "relu", False, 1e-4),
        ((20, 64, 3, 10), "sigmoid", True, 1e-4),
        ((3, 1), "identity", False, 1e-4),
        ((100, 24, 3), "relu", False, 2e-2),
        ((100, 24, 3), "tanh", True, 2e-2),
    ],
)
def test_triton_kernel_matches_float64_forward_pass(widths, activation, is_antithetic, tolerance):
    from neuroevo.kernels.scoring.triton_mlp import run_population

    torch.manual_seed(0)
    shapes, activations = list(itertools.pairwise(widths)), [activation] * (len(widths) - 1)
    sizes = [size for fan_in, fan_out in shapes for size in (fan_in * fan_out, fan_out)]
    population = 0.3 * torch.randn(6, sum(sizes), device="cuda")
    if is_antithetic:
        population = AntitheticPopulation(population[0], population[1:], 0.5)
    x, y = torch.randn(300, widths[0], device="cuda"), torch.randn(300, widths[-1], device="cuda")
    parameters, expected = population[:].double().split(sizes, 1), x.double()
    for matrix, bias, (fan_in, _) in zip(parameters[::2], parameters[1::2], shapes, strict=True):
        expected = ACTIVATIONS[activation](expected @ matrix.unflatten(1, (-1, fan_in)).mT + bias[:, None])
    torch.testing.assert_close(
        run_population(population, widths, activations, x), expected.float(), atol=tolerance, rtol=tolerance
    )
    expected_losses = (expected - y).square().mean((1, 2)).float()
    torch.testing.assert_close(
        run_population(population, widths, activations, x, y), expected_losses, atol=0, rtol=tolerance / 4
    )


def iterate_fused_and_eager_updates(optimizer_type, **settings):
    """Yield the previous population and two optimizers, after a fused and an eager update from the same state."""
    weights, best_loss = torch.linspace(-1, 1, 150, device="cuda"), torch.inf
    config = optimizer_type.config_type(population=42, **settings)
    optimizer, eager_optimizer = (optimizer_type(config, weights, 0) for _ in range(2))
    update = optimizer.create_fused_update(weights, best_loss)
    for _ in range(4):
        eager_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        population = optimizer.ask()[:].clone()
        losses = compute_sphere_losses(population)
        losses[[2, 5]], losses[7] = torch.inf, losses.max()
        update.update_state(losses)
        optimizer.generation += 1
        eager_optimizer.tell(losses)
        best_loss = min(best_loss, losses.min().item())
        assert update.best_loss.item() == best_loss
        assert compute_sphere_losses(update.best_weights[None]).item() == pytest.approx(best_loss, rel=1e-5)
        yield population, optimizer, eager_optimizer


def assert_independent_draws(draws, mean, std):
    """Check the moments of a (generation, row, column) tensor, and that it has no correlation along any axis."""
    draws = (draws - mean) / std
    assert abs(draws.nanmean()) < 0.04
    assert draws.square().nanmean().item() == pytest.approx(1, abs=0.05)
    for axis, shift in [(0, 1), (1, 1), (1, 16), (2, 1), (2, 2), (2, 64)]:
        assert abs((draws * draws.roll(shift, axis)).nanmean()) < 0.04


@pytest.mark.gpu
def test_fused_es_update_matches_eager_update():
    draws = []
    for _, optimizer, eager_optimizer in iterate_fused_and_eager_updates(OpenAiEs):
        for name in ("mean", "first_moment", "second_moment"):
            torch.testing.assert_close(getattr(optimizer, name), getattr(eager_optimizer, name), atol=1e-4, rtol=1e-4)
        draws.append(optimizer.perturbations.clone())
    assert_independent_draws(torch.stack(draws), 0, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("c1", "c2"), [(0, 1.5), (1.5, 0)])
def test_fused_swarm_update_matches_eager_update(c1, c2, monkeypatch):
    """With one coefficient at zero, the change in velocity reveals the other's uniform random factor."""
    initialize_state, draws = ParticleSwarm._initialize_state, []

    def initialize_moving_swarm(swarm):
        initialize_state(swarm)
        swarm.velocities += 1

    monkeypatch.setattr(ParticleSwarm, "_initialize_state", initialize_moving_swarm)
    previous_velocities = 1
    for positions, swarm, eager_swarm in iterate_fused_and_eager_updates(ParticleSwarm, c1=c1, c2=c2, speed_limit=9):
        assert torch.equal(swarm.archive, eager_swarm.archive)
        assert torch.equal(swarm.archive_losses, eager_swarm.archive_losses)
        expected_positions = (positions + swarm.velocities).clamp(swarm.lower_bounds, swarm.upper_bounds)
        torch.testing.assert_close(swarm.population, expected_positions)
        attraction = c1 * (swarm.archive - positions) + c2 * (swarm.archive[swarm.archive_losses.argmin()] - positions)
        change = swarm.velocities - swarm.config.inertia * previous_velocities
        draws.append(torch.where(attraction.abs() > 0.01, change / attraction, torch.nan))
        previous_velocities = swarm.velocities.clone()
    assert_independent_draws(torch.stack(draws), 0.5, 12**-0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer_type", [ParticleSwarm, OpenAiEs])
def test_graph_of_many_generations_matches_single_eager_generations(optimizer_type):
    weights, populations = torch.linspace(-1, 1, 150, device="cuda"), []
    for runner, max_count in ((GraphRunner(weights.device, 0), 16), (EagerRunner(), 1)):
        with runner.select_stream():
            optimizer = optimizer_type(optimizer_type.config_type(population=42), weights, 0)
            update = optimizer.create_fused_update(weights, torch.inf)
            captured = CapturedGenerations(optimizer, compute_sphere_losses, runner, weights, torch.inf, update)
            while optimizer.generation < 128:
                count = captured.advance_generations(max_count)
        runner.close()
        assert count == max_count
        populations.append(optimizer.ask()[:])
    assert torch.equal(*populations)


@pytest.mark.parametrize("optimizer_type", [ParticleSwarm, OpenAiEs])
def test_verification_rejects_fused_update_that_leaves_state_unchanged(optimizer_type, monkeypatch):
    def create_inert_update(optimizer, weights, best_loss):
        return SimpleNamespace(best_weights=weights, best_loss=weights.square().mean(), update_state=lambda _: None)

    monkeypatch.setattr(optimizer_type, "create_fused_update", create_inert_update)
    with pytest.raises(RuntimeError, match="differs from the eager one"):
        verify_fused_update(optimizer_type(optimizer_type.config_type(), torch.ones(3), 0))


@pytest.mark.parametrize(
    ("widths", "expected"), [((64, 64), [True, True]), ((65, 64), [False, True]), ((64, 65), [False, False])]
)
def test_triton_takes_wide_input_only_if_tf32_is_allowed(widths, expected):
    x = torch.ones(2, widths[0])
    objective = FlatObjective(nn.Linear(*widths), Examples(2, lambda rows: (x[rows], x[rows])), "mse")
    scorer = BatchedScorer(objective, objective.layout.stack, None, torch.float32)
    objective.weights = SimpleNamespace(is_cuda=True, dtype=torch.float32)
    assert [supports_triton_scorer(scorer, allows_tf32) for allows_tf32 in (False, True)] == expected


def test_verification_rejects_scorer_with_wrong_losses():
    population = torch.tensor([[0.0, 1.0], [torch.nan, 0.0], [2.0, 3.0]])
    verify_scorer(lambda rows: 1.001 * compute_sphere_losses(rows), compute_sphere_losses, population)
    with pytest.raises(RuntimeError, match=r"a loss of 0\.55, expected 0\.5"):
        verify_scorer(lambda rows: 1.1 * compute_sphere_losses(rows), compute_sphere_losses, population)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Scoring without Triton")
@pytest.mark.parametrize("method", ["pso", "pso-neighbourhood", "pso-binary", "openai-es"])
@pytest.mark.parametrize("width", [8, 100])
def test_evolve_on_cuda_reports_loss_of_saved_weights(method, width):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)), torch.randn(200, 4)
    y = x[:, :3].argmax(1)
    run = ne.evolve(module, data=(x, y), loss="cross-entropy", method=method, evaluations=3005, device="cuda")
    best = run.pick()
    assert run.evaluations == 3005
    assert best.score == pytest.approx(nn.functional.cross_entropy(best.module.cpu()(x), y).item(), rel=1e-4)
    assert best.score < nn.functional.cross_entropy(module(x), y).item()


def create_small_cnn():
    """Return a classifier of 2x8x8 images with batch normalization, in-place activations and a frozen parameter."""
    module = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.SiLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 2, groups=2), nn.ReLU(inplace=True), nn.Flatten(), nn.Dropout(), nn.Linear(24, 3)),
    )
    module[0].bias.requires_grad_(False)
    return module


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_vectorized_cnn_losses_match_loop(device, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(vectorized, "_MAX_BLOCK_ELEMENTS", 2**20)
    x, y = torch.randn(2100, 2, 8, 8, device=device), torch.randint(3, (2100,), device=device)
    examples = Examples(len(x), lambda rows: (x[rows], y[rows]))
    objective = FlatObjective(create_small_cnn().to(device), examples, "cross-entropy")
    population = objective.weights + 0.3 * torch.randn(5, len(objective.weights), device=device)
    assert vectorized.supports_vectorized_scorer(objective)
    for dtype, rows, tolerance in [
        (torch.float32, None, 1e-3),
        (torch.bfloat16, torch.arange(50, device=device), 0.03),
    ]:
        actual = vectorized.VectorizedScorer(objective, rows, dtype)(population)
        torch.testing.assert_close(
            actual, LoopedScorer(objective, rows, torch.float32)(population), atol=0, rtol=tolerance
        )
    objective.module[4].register_forward_hook(lambda *_: None)
    assert not vectorized.supports_vectorized_scorer(objective)


@torch.no_grad()
def test_incorrect_vectorized_scorer_is_rejected_with_one_warning(monkeypatch):
    x, y = torch.ones(4, 2, 8, 8), torch.zeros(4, dtype=torch.int64)
    objective = FlatObjective(create_small_cnn(), Examples(4, lambda rows: (x[rows], y[rows])), "cross-entropy")
    weights = objective.weights.clone()
    monkeypatch.setattr(vectorized.VectorizedScorer, "__call__", lambda _, population: torch.zeros(len(population)))
    with pytest.warns(UserWarning, match="vectorization failed: it gave a loss of 0,") as records:
        assert not any(_can_vectorize(objective, None) for _ in range(2))
    assert len(records) == 1
    assert torch.equal(objective.weights, weights)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Scoring individuals separately")
@pytest.mark.parametrize("method", ["pso", "openai-es", "de"])
def test_evolve_cnn_on_cuda_reports_loss_of_saved_weights(method):
    torch.manual_seed(0)
    module, x = create_small_cnn().eval(), torch.randn(200, 2, 8, 8)
    y = x[:, 0, :3].mean(2).argmax(1)
    best = ne.evolve(module, data=(x, y), loss="cross-entropy", method=method, generations=30, device="cuda").pick()
    assert best.score == pytest.approx(nn.functional.cross_entropy(best.module.cpu()(x), y).item(), rel=1e-3)
    assert best.score < nn.functional.cross_entropy(module(x), y).item()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The best model is no better than a constant")
@pytest.mark.filterwarnings("error:Scoring individuals separately")
def test_search_trains_cnns_by_evolution_on_cuda():
    run = run_small_search(make_bar_images(), evaluations=4, effort=4, finish=0, trainer="openai-es", device="cuda")
    assert run.trials()["failure"].isna().all()
