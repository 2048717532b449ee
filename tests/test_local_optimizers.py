"""The local optimizers against torch.optim, SciPy and closed-form solutions, in float64."""

import copy

import numpy as np
import pytest
import torch
from local_optimizer_support import (
    DESIGN_MATRIX,
    LINEAR,
    MLP,
    X,
    Y,
    create_local_optimizer,
    create_objective,
    run_steps,
)
from optimizer_support import round_trip_state
from registry_names import LOCAL_OPTIMIZER_NAMES
from scipy.optimize import least_squares
from torch import nn

from neuroevo.core.registry import read_toml
from neuroevo.encodings import make_encoding
from neuroevo.kernels import jacobian

LEAST_SQUARES = torch.linalg.lstsq(DESIGN_MATRIX, Y).solution[:, 0]


@pytest.mark.parametrize("name", LOCAL_OPTIMIZER_NAMES)
def test_optimizer_lowers_loss_and_resumes_bit_equal(name):
    settings = {"batch_size": 16} if name in ("sgd", "adam", "sag") else {}
    uninterrupted, optimizer = (
        run_steps(create_local_optimizer(name, **settings), 12),
        create_local_optimizer(name, **settings),
    )
    for step in range(12):
        assert run_steps(optimizer, 1)[1].equal(uninterrupted[step + 1])
        state = round_trip_state(optimizer.state_dict())
        optimizer = create_local_optimizer(name, **settings)
        optimizer.load_state_dict(state)
    assert create_objective(MLP).compute_loss(run_steps(optimizer, 400)[-1]) < 0.4 * create_objective(MLP).compute_loss(
        uninterrupted[0]
    )


@pytest.mark.parametrize(
    ("name", "create_reference"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1)),
        ("momentum", lambda p: torch.optim.SGD(p, 0.01, momentum=0.9)),
        ("adagrad", torch.optim.Adagrad),
        ("rmsprop", torch.optim.RMSprop),
        ("adam", torch.optim.Adam),
        ("rprop", torch.optim.Rprop),
        ("l-bfgs", lambda p: torch.optim.LBFGS(p, max_iter=1, max_eval=25, line_search_fn="strong_wolfe")),
    ],
)
def test_adapter_matches_torch_optim(name, create_reference):
    module = copy.deepcopy(MLP).double()
    optimizer = create_reference(module.parameters())

    def evaluate_loss():
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(module(X), Y)).backward()
        return loss

    for _ in range(8):
        optimizer.step(evaluate_loss)
    expected = nn.utils.parameters_to_vector(module.parameters()).detach()
    torch.testing.assert_close(run_steps(create_local_optimizer(name), 8)[-1], expected, atol=1e-12, rtol=0)


def test_momentum_and_adam_step_sizes_on_linear_loss():
    linear_objective = create_objective(LINEAR, loss=lambda outputs, _: outputs.mean())
    gradient = linear_objective.compute_loss_and_gradient(linear_objective.weights.clone())[1]
    torch.testing.assert_close(
        run_steps(create_local_optimizer("momentum", objective=linear_objective), 300).diff(dim=0)[-1],
        -0.01 * gradient / 0.1,
    )
    torch.testing.assert_close(
        run_steps(create_local_optimizer("adam", objective=linear_objective), 1).diff(dim=0)[0],
        -0.001 * gradient.sign(),
    )


def test_degenerate_delta_bar_delta_and_sag_equal_gradient_descent():
    expected = run_steps(create_local_optimizer("sgd", rate=0.05), 10)
    torch.testing.assert_close(
        run_steps(create_local_optimizer("delta-bar-delta", rate=0.05, kappa=0, phi=0), 10), expected
    )
    one_row_objectives = [create_objective(MLP, X[:1], Y[:1]) for _ in range(2)]
    torch.testing.assert_close(
        run_steps(create_local_optimizer("sag", objective=one_row_objectives[0], rate=0.05), 10),
        run_steps(create_local_optimizer("sgd", objective=one_row_objectives[1], rate=0.05), 10),
    )


def test_sag_reaches_exact_minimum_at_constant_learning_rate():
    torch.testing.assert_close(
        run_steps(create_local_optimizer("sag", LINEAR, batch_size=1), 4000)[-1], LEAST_SQUARES, atol=1e-6, rtol=0
    )


def test_adaptive_rate_rejects_step_that_raises_loss():
    large_rate, small_rate = (
        create_local_optimizer("adaptive-rate", rate=100),
        create_local_optimizer("adaptive-rate", rate=0.01),
    )
    assert not run_steps(large_rate, 1).diff(dim=0).any()
    assert run_steps(small_rate, 1).diff(dim=0).any()
    assert (large_rate.learning_rate, small_rate.learning_rate) == pytest.approx((70, 0.0105))


def test_rprop_is_invariant_to_loss_scale():
    scaled = create_objective(MLP, loss=lambda outputs, y: 1000 * (outputs - y).square().mean())
    assert run_steps(create_local_optimizer("rprop"), 20).equal(
        run_steps(create_local_optimizer("rprop", objective=scaled), 20)
    )


def test_unbounded_quickprop_minimizes_parabola_in_two_steps():
    x = X[:, :1]
    optimizer = create_local_optimizer(
        "quickprop", objective=create_objective(nn.Linear(1, 1, bias=False), x, 3 * x), growth=1e9
    )
    assert run_steps(optimizer, 2)[-1].item() == pytest.approx(3, abs=1e-12)


def test_quadratic_takes_one_newton_step_or_n_conjugate_gradient_or_bfgs_steps():
    torch.testing.assert_close(run_steps(create_local_optimizer("newton", LINEAR), 1)[-1], LEAST_SQUARES)
    names = ("bfgs", "cg-fletcher-reeves", "cg-polak-ribiere", "cg-powell-beale")
    trajectories = [run_steps(create_local_optimizer(name, LINEAR, curvature=1e-8), 5) for name in names]
    for trajectory in trajectories:
        torch.testing.assert_close(trajectory, trajectories[0], atol=1e-7, rtol=0)
        torch.testing.assert_close(trajectory[-1], LEAST_SQUARES, atol=1e-7, rtol=0)
    torch.testing.assert_close(
        run_steps(create_local_optimizer("cg-scaled", LINEAR), 5)[-1], LEAST_SQUARES, atol=1e-5, rtol=0
    )


def test_bfgs_satisfies_secant_equation():
    optimizer = create_local_optimizer("bfgs")
    for _ in range(6):
        gradient, step = optimizer.gradient, run_steps(optimizer, 1).diff(dim=0)[0]
        torch.testing.assert_close(optimizer.inverse_hessian @ (optimizer.gradient - gradient), step)


@pytest.mark.parametrize("name", ["levenberg-marquardt", "cg-scaled", "newton"])
def test_accepted_steps_never_raise_the_loss(name):
    losses = [create_objective(MLP).compute_loss(point) for point in run_steps(create_local_optimizer(name), 40)]
    assert (np.diff(losses) <= 1e-15).all()


def test_levenberg_marquardt_matches_least_squares_and_scipy():
    torch.testing.assert_close(
        run_steps(create_local_optimizer("levenberg-marquardt", LINEAR, damping=1e-12), 1)[-1], LEAST_SQUARES
    )
    module = nn.Sequential(copy.deepcopy(LINEAR), nn.Tanh())
    reference = least_squares(
        lambda w: np.tanh(X.numpy() @ w[:4] + w[4]) - Y[:, 0].numpy(), np.zeros(5), method="lm", ftol=1e-14
    )
    np.testing.assert_allclose(
        run_steps(create_local_optimizer("levenberg-marquardt", module), 60)[-1], reference.x, atol=1e-4
    )


def build_skip_network():
    space = make_encoding(read_toml("encoding", "mlp"), (4,), 3)
    module = space.build_module(space.create_genome([5, {"kind": "skip"}], {"activation": "tanh"}))
    nn.init.normal_(module[1].linear.weight)
    return module


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
@pytest.mark.parametrize(
    "module",
    [
        nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 3)),
        nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 3)),
        build_skip_network(),
    ],
    ids=["stack", "general", "skips"],
)
def test_chunked_normal_equations_match_full_jacobian(module, loss, monkeypatch):
    monkeypatch.setattr(jacobian, "_JACOBIAN_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(jacobian, "_MIN_CHUNK_ROW_COUNT", 7)
    y = X[:, :3].sin() if loss == "mse" else torch.arange(60) % 3
    objective = create_objective(module, X, y, loss)
    residuals = objective.compute_residuals(objective.module(X), y).flatten()
    rows = [torch.autograd.grad(residual, objective.parameters, retain_graph=True) for residual in residuals]
    full_jacobian = torch.stack([torch.cat([gradient.flatten() for gradient in row]) for row in rows])
    expected = (full_jacobian.T @ full_jacobian, full_jacobian.T @ residuals.detach())
    torch.testing.assert_close(jacobian.compute_normal_equations(objective, objective.weights.clone()), expected)
