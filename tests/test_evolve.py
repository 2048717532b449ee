"""`ne.evolve` through its public interface: reported scores, budgets, resuming and argument errors."""

import copy
import functools
import os
import random
import time

import numpy as np
import pytest
import torch
from registry_names import LOCAL_OPTIMIZER_NAMES
from test_contract import SimulatedKill, kill_after_events
from torch import nn

import neuroevo as ne
from neuroevo.core.builtins import REGISTRY
from neuroevo.trainers import budget as budget_module

torch.manual_seed(0)
X = torch.randn(80, 3)
Y = X[:, 0] * X[:, 1]
MODULE = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))


def run_evolve(module=MODULE, **options):
    """Call `ne.evolve` without output, on (X, Y) unless `options` has a score or other data."""
    return ne.evolve(module, **{"quiet": True} | ({} if "score" in options else {"data": (X, Y)}) | options)


def compute_mse(module):
    """Return the mean squared error of `module` on (X, Y)."""
    return (module(X)[:, 0] - Y).square().mean().item()


@pytest.mark.parametrize("method", REGISTRY["optimizer"])
def test_every_optimizer_reports_loss_of_returned_module(method):
    run = run_evolve(method=method, population=10, generations=8)
    best = run.pick()
    assert run.evaluations >= 10 + 7 * 2
    assert best.score == pytest.approx(compute_mse(best.module), rel=1e-5)
    assert best.score <= compute_mse(MODULE) * (1 + 1e-6)


@pytest.mark.parametrize("then", ["auto", *LOCAL_OPTIMIZER_NAMES])
def test_every_fine_tuner_lowers_loss_after_search(then):
    run = run_evolve(method="pso", population=8, generations=2, then={"method": then, "steps": 40})
    assert run.pick().score == pytest.approx(compute_mse(run.pick().module), rel=1e-5)
    assert run.pick().score < run.stages()["error_before"].iloc[-1]


def test_evolve_preserves_buffers_frozen_weights_input_module_and_rng_states():
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(18, 3))
    module[0].bias.requires_grad_(False)
    x, y = torch.randn(30, 1, 5, 5), torch.arange(30) % 3
    initial_state = copy.deepcopy(module.state_dict())
    rng_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    best = run_evolve(
        module, data=(x, y), method="filter-genes", generations=5, then={"method": "adam", "steps": 5}
    ).pick()
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == rng_states
    torch.testing.assert_close(module.state_dict(), initial_state, atol=0, rtol=0)
    assert module.training
    changed_names = {name for name, value in best.module.state_dict().items() if not value.equal(initial_state[name])}
    assert changed_names == {"0.weight", "1.weight", "1.bias", "4.weight", "4.bias"}
    assert best.score == pytest.approx(nn.functional.cross_entropy(best.module(x), y).item(), rel=1e-5)


@pytest.mark.parametrize(
    "options", [{"method": "cma-es"}, {"method": "mgo"}, {"method": "nsga2"}, {"then": "adam", "data": (X, Y)}]
)
def test_evaluation_count_equals_score_call_count(options):
    scores = []

    def compute_sign_error(module):
        scores.append((module(X)[:, 0].sign() != Y.sign()).float().mean().item() - 1)
        return scores[-1]

    run = run_evolve(score=compute_sign_error, evaluations=777, **options)
    assert run.evaluations == len(scores) == 777
    assert run.pick().score == min(scores) == compute_sign_error(run.pick().module) < scores[0]


@pytest.mark.parametrize("method", ["pso", "ga", "rmhc"])
def test_optimizer_outperforms_random_search_on_sphere_regression(method):
    """The best constant prediction has a mean squared error of 4/9 on this data."""
    x = torch.rand(300, 5, generator=torch.Generator().manual_seed(0))
    module, options = nn.Sequential(nn.Linear(5, 10), nn.ReLU(), nn.Linear(10, 1)), {"data": (x, x.square().sum(1))}
    actual, random_baseline = (
        run_evolve(module, method=name, evaluations=3750, **options).pick().score for name in (method, "random-search")
    )
    assert actual < min(random_baseline, 4 / 9) / 2


def test_each_generation_evaluates_full_population():
    assert run_evolve(method="pso", population=26, generations=30).evaluations == 26 * 30


def test_individual_with_raising_or_nan_score_is_never_selected():
    def compute_failing_score(module):
        if module[0].bias[0] > MODULE[0].bias[0] + 0.1:
            raise ZeroDivisionError
        return float("nan") if module[0].bias[1] > MODULE[0].bias[1] + 0.1 else compute_mse(module)

    best = run_evolve(score=compute_failing_score, method="pso", generations=20).pick()
    assert best.score == compute_failing_score(best.module) < compute_mse(MODULE)
    with pytest.raises(ne.NoCandidateError, match="ZeroDivisionError"):
        run_evolve(score=lambda _: 1 / 0, generations=2)
    with pytest.raises(ne.NoCandidateError, match="StopIteration"):
        run_evolve(score=lambda _, values=iter([1.0]): next(values), generations=2)  # noqa: B008


def test_failed_stage_is_reported_as_warning_or_error():
    def compute_nondifferentiable_loss(outputs, y):
        return (outputs[:, 0] - y).abs().median().item()

    with pytest.warns(UserWarning, match="Every trial of the train stage failed"):
        run_evolve(loss=compute_nondifferentiable_loss, generations=2, then="adam")
    with pytest.raises(ne.NoCandidateError, match="evolve stage failed"):
        run_evolve(loss=compute_nondifferentiable_loss, generations=2, method="pso-sgd")


def test_in_place_module_does_not_modify_data():
    x = X.clone()
    best = run_evolve(
        nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(3, 1)), data=(x, Y), generations=4
    ).pick()
    assert x.equal(X)
    assert best.score == pytest.approx((best.module(x)[:, 0] - Y).square().mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    "loss", [lambda outputs, y: (outputs - y).square().mean(), lambda outputs, y: (outputs[:, 0] - y).square().mean()]
)
def test_custom_loss_pairs_outputs_and_targets_without_broadcasting(loss):
    best = run_evolve(loss=loss, generations=10).pick()
    assert best.score == pytest.approx(compute_mse(best.module), rel=1e-5)


def test_evolve_accepts_module_with_tuple_output():
    best = run_evolve(
        nn.LSTM(3, 1), loss=lambda outputs, y: (outputs[0][:, 0] - y).square().mean(), generations=3
    ).pick()
    assert best.score == pytest.approx(compute_mse(lambda x: best.module(x)[0]), rel=1e-5)


def test_buffer_changes_by_score_do_not_affect_next_individual():
    def compute_score_and_update_buffers(module):
        score = compute_mse(module)
        module.train()(X + 3)
        return score

    best = run_evolve(
        nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), score=compute_score_and_update_buffers, generations=3
    ).pick()
    assert best.score == compute_mse(best.module)


def create_offset_score(offset):
    """Return a score function that has `offset` in its closure."""
    return lambda module: compute_mse(module) + offset


@pytest.mark.parametrize(
    ("original_options", "changed_options"),
    [
        ({"score": create_offset_score(0)}, {"score": create_offset_score(1)}),
        ({"loss": nn.HuberLoss(delta=1)}, {"loss": nn.HuberLoss(delta=0.1)}),
        ({"score": functools.partial(compute_mse)}, {"score": functools.partial(create_offset_score(0))}),
    ],
)
def test_resume_rejects_function_with_different_bound_values(original_options, changed_options, tmp_path):
    for generations in (1, 2):
        run_evolve(**original_options, generations=generations, out=tmp_path)
    with pytest.raises(ne.InputError, match="a different run"):
        run_evolve(**changed_options, generations=3, out=tmp_path)


def test_slow_score_stops_at_deadline_within_generation():
    run = run_evolve(score=lambda module: time.sleep(0.05) or compute_mse(module), population=500, time=1.5)
    assert 1 < run.evaluations < 31


def test_dask_workers_give_same_result_as_in_process_run(tmp_path, client):
    def compute_score(module):
        (tmp_path / str(os.getpid())).touch()
        return compute_mse(module)

    distributed, in_process = (
        run_evolve(score=compute_score, method="de", generations=4, client=scorer_client).pick()
        for scorer_client in (client, None)
    )
    assert len(list(tmp_path.iterdir())) == 3
    torch.testing.assert_close(distributed.state_dict, in_process.state_dict, atol=0, rtol=0)
    distributed, in_process = (
        run_evolve(method="pso", generations=4, batch_size=40, client=scorer_client).pick()
        for scorer_client in (client, None)
    )
    assert distributed.score == in_process.score


@pytest.mark.parametrize("method", ["pso", "openai-es"])
def test_interrupted_run_resumes_within_stage_and_extends_with_larger_budget(method, tmp_path, monkeypatch):
    options = {"method": method, "population": 10, "generations": 12, "then": {"method": "l-bfgs", "steps": 4}}
    uninterrupted = run_evolve(**options)
    monkeypatch.setattr(budget_module, "MAX_PAUSE_INTERVAL_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        kill_after_events(patch, 20)
        run_evolve(**options, out=tmp_path)
    assert 0 < ne.load(tmp_path).evaluations < 120
    resumed = run_evolve(**options, out=tmp_path)
    assert (resumed.evaluations, resumed.pick().score) == (120, uninterrupted.pick().score)
    assert run_evolve(**options | {"generations": 20}, out=tmp_path).evaluations == 200
    assert compute_mse(ne.load(tmp_path, MODULE).pick().module) == pytest.approx(
        ne.load(tmp_path).pick().score, rel=1e-5
    )


def test_resume_rejects_different_score_or_initial_weights(tmp_path):
    run_evolve(score=lambda module: compute_mse(module), generations=1, out=tmp_path)
    with pytest.raises(ne.InputError, match="the score was"):
        run_evolve(score=lambda module: 2 * compute_mse(module), generations=2, out=tmp_path)
    modified_module = copy.deepcopy(MODULE)
    nn.init.zeros_(modified_module[0].bias)
    with pytest.raises(ne.InputError, match="weights"):
        run_evolve(modified_module, score=lambda module: compute_mse(module), generations=2, out=tmp_path)


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"batch_size": 16}, {"loss": nn.MSELoss()}])
def test_reported_score_is_float32_loss_on_all_rows(options):
    best = run_evolve(method="pso", generations=30, **options).pick()
    assert best.score == pytest.approx(compute_mse(best.module), rel=1e-5)
    assert best.score < compute_mse(MODULE)


def test_nsga2_returns_front_of_error_and_connection_count():
    run = run_evolve(method="nsga2", generations=60)
    front = run.front().sort_values("connections")
    assert len(front) > 3
    assert front["val_error"].is_monotonic_decreasing
    sparsest = run.pick(front["id"].iloc[0])
    assert sum(int(sparsest.module[i].weight.count_nonzero()) for i in (0, 2)) == sparsest.connections < 12


LARGE_MODULE = nn.Linear(3, 250_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": LARGE_MODULE, "score": compute_mse, "method": "cma-es"}, "at most 2,000 weights.*sep-cma-es"),
        (
            {"module": LARGE_MODULE, "data": (X[:2], torch.zeros(2, 250_000)), "then": "levenberg-marquardt"},
            "5,000.*l-bfgs",
        ),
        ({"module": LARGE_MODULE, "score": compute_mse, "population": 1000}, "limit of"),
        ({"score": compute_mse, "then": "adam"}, "needs data"),
        ({"score": compute_mse, "method": "pso-sgd"}, "needs data"),
        ({"method": "pos"}, "Did you mean 'pso'"),
        ({"populaton": 3}, "Did you mean 'population'"),
        ({"loss": "msee"}, "Did you mean 'mse'"),
        ({"then": "soap"}, "use adam"),
        ({"data": (X, X)}, "gives 1 values for each row, but y has 3"),
        ({"data": (X[:, :2], Y)}, "run the module on x"),
        ({"data": (X, Y[:5])}, "same number of rows"),
        ({"data": (X, Y / 0)}, "NaN or infinity"),
        ({"data": None}, "Give data"),
    ],
)
def test_invalid_arguments_raise_input_error_with_cause(options, message):
    with pytest.raises(ne.InputError, match=message):
        run_evolve(generations=1, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("method", REGISTRY["optimizer"])
def test_every_optimizer_reports_loss_of_returned_module_on_cuda(method):
    best = run_evolve(method=method, population=10, generations=8, then={"steps": 3}, device="cuda").pick()
    assert best.score == pytest.approx(compute_mse(best.module), rel=1e-3)


def test_reduced_budget_applies_to_interrupted_trial(tmp_path):
    calls = []

    def compute_score(module):
        calls.append(1)
        if len(calls) == 30:
            raise KeyboardInterrupt
        return module.bias**2

    module = nn.Linear(1, 1)
    with pytest.raises(KeyboardInterrupt):
        ne.evolve(module, score=compute_score, evaluations=100_000, out=tmp_path, quiet=True)
    assert ne.evolve(module, score=compute_score, evaluations=60, out=tmp_path, quiet=True).evaluations == 60
