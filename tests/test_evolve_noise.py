"""`ne.evolve` reports an unbiased estimate of a noisy score."""

import numpy as np
import pytest
import torch
from test_contract import SimulatedKill, kill_after_events
from torch import nn

import neuroevo as ne
from neuroevo.trainers import budget as budget_module

X = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


@torch.no_grad()
def compute_mse(module):
    """Return the noise-free mean squared error of `module`."""
    return float((module(X) - Y).square().mean())


class NoisyScore:
    """The mean squared error plus standard normal noise."""

    def __init__(self):
        self.rng, self.values = np.random.default_rng(0), []

    def __call__(self, module):
        self.values.append(compute_mse(module) + self.rng.normal())
        return self.values[-1]


def create_module(method=None):
    """Return a seeded linear module, or a `Neat` module if `method` requires one."""
    torch.manual_seed(0)
    return ne.Neat(3, 1) if method == "neat" else nn.Linear(3, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "sep-cma-es"},
        {"method": "pso"},
        {"method": "nsga2", "keep": 2},
        {"method": "neat", "population": 30},
        {"data": (X, Y), "then": {"method": "l-bfgs", "steps": 5}},
    ],
)
def test_evolve_reports_unbiased_noisy_score(options):
    """The minimum of 1,000 evaluations is about 3 too low. The mean of 50 has a standard error of 0.14."""
    score = NoisyScore()
    run = ne.evolve(create_module(options.get("method")), score=score, evaluations=1000, quiet=True, **options)
    best = run.pick()
    assert run.evaluations == len(score.values) == 1000
    assert best.score == pytest.approx(compute_mse(best.module), abs=0.5)
    assert run.front()["val_error"].min() == best.score


@pytest.mark.parametrize("budget", [{"evaluations": 400}, {"generations": 30}, {"time": 1}])
def test_reported_score_is_mean_of_evaluations_after_selection(budget):
    score = NoisyScore()
    best = ne.evolve(create_module(), score=score, quiet=True, **budget).pick()
    counts = [n for n in range(2, len(score.values)) if np.mean(score.values[-n:]) == pytest.approx(best.score)]
    assert counts
    assert best.standard_error == pytest.approx(np.std(score.values[-counts[0] :], ddof=1) / counts[0] ** 0.5)


def test_evolve_selects_by_mean_when_score_saturates():
    """Most individuals reach the lower bound -500 in some episodes, so the minimum does not identify the best."""
    rng = np.random.default_rng(0)

    def get_success_probability(module):
        return 0.95 if module.weight[0, 0] > 0.15 else 0.4

    def run_episode(module):
        return -500 if rng.random() < get_success_probability(module) else -100

    module = create_module()
    assert get_success_probability(module) == 0.4
    best = ne.evolve(module, score=run_episode, method="random-search", evaluations=1500, quiet=True).pick()
    assert get_success_probability(best.module) == 0.95
    assert best.score == pytest.approx(-480, abs=25)


@pytest.mark.parametrize("noise_scale", [0, 1])
def test_paused_fine_tuner_stays_within_evaluation_budget(noise_scale, monkeypatch):
    monkeypatch.setattr(budget_module, "MAX_PAUSE_INTERVAL_SECONDS", 0)
    rng, options = np.random.default_rng(0), {"method": "random-search", "evaluations": 100, "quiet": True}

    def compute_score(module):
        return compute_mse(module) + noise_scale * 0.1 * rng.normal()

    run = ne.evolve(create_module(), data=(X, Y), score=compute_score, then={"method": "l-bfgs", "steps": 8}, **options)
    assert run.evaluations == 100
    assert compute_mse(run.pick().module) < 0.01


def test_outlier_initial_score_does_not_remain_on_front():
    noise = iter([-100.0, *np.random.default_rng(0).normal(size=1000)])
    best = ne.evolve(
        create_module(), score=lambda module: compute_mse(module) + next(noise), evaluations=300, quiet=True
    ).pick()
    assert best.score == pytest.approx(compute_mse(best.module), abs=0.7)


@pytest.mark.parametrize("method", ["sep-cma-es", "neat"])
def test_noisy_run_resumes_and_extends(method, tmp_path, monkeypatch):
    monkeypatch.setattr(budget_module, "MAX_PAUSE_INTERVAL_SECONDS", 0)
    options = {"score": NoisyScore(), "method": method, "population": 40, "out": tmp_path, "quiet": True}
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        kill_after_events(patch, 15)
        ne.evolve(create_module(method), evaluations=400, **options)
    for evaluations in (400, 600):
        run = ne.evolve(create_module(method), evaluations=evaluations, **options)
        assert run.evaluations == evaluations
        assert run.front()["id"].tolist() == [run.trials()["id"].max()]
        assert run.pick().score == pytest.approx(compute_mse(run.pick().module), abs=0.6)


def test_deterministic_score_is_rarely_repeated():
    evaluated_weights = []

    def compute_score(module):
        evaluated_weights.append(tuple(module.weight.flatten().tolist()))
        return compute_mse(module)

    best = ne.evolve(create_module(), score=compute_score, evaluations=500, quiet=True).pick()
    assert len(evaluated_weights) - len(set(evaluated_weights)) <= 10
    assert (best.score, best.standard_error) == (compute_mse(best.module), None)
