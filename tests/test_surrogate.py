"""The surrogate-assisted strategy, its regressors, and expected hypervolume improvement (EHVI)."""

import moocore
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import neuroevo as ne
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Trial, TrialResult
from neuroevo.core.strategy import ProposalRequest
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.strategies.surrogate import regressors
from neuroevo.strategies.surrogate.hypervolume import QUADRATURE_NODES, compute_ehvi
from neuroevo.strategies.surrogate.strategy import SurrogateNsga2

UNIT_INTERVAL = GeneSpace({"x": ne.Float(0, 1)})


@given(st.integers(2, 3), st.integers(0, 1000))
def test_ehvi_of_exact_values_matches_moocore(objective_count, seed):
    rng, reference = np.random.default_rng(seed), np.full(objective_count, 0.9)
    front, candidates = moocore.filter_dominated(rng.random((8, objective_count))), rng.random((5, objective_count))
    volumes = [moocore.hypervolume(np.vstack([front, point]), ref=reference) for point in candidates]
    ehvi = compute_ehvi(front, reference, list(candidates.T[:, :, None]))
    assert ehvi == pytest.approx(np.array(volumes) - moocore.hypervolume(front, ref=reference), abs=1e-12)


@pytest.mark.parametrize("mean", [-1.0, 0.0, 1.0, 2.0])
def test_single_objective_ehvi_equals_expected_improvement(mean):
    ehvi = compute_ehvi(np.array([[0.0]]), np.array([9.0]), [mean + QUADRATURE_NODES[None]])
    assert ehvi[0] == pytest.approx(norm.pdf(mean) - mean * norm.cdf(-mean), rel=0.1)


def create_fitted_strategy(results):
    """Return a strategy that was told each (x, steps, error) in `results`, and a function that proposes its next x."""
    strategy = SurrogateNsga2(UNIT_INTERVAL, ObjectiveSet(("error",)), 24, 0)
    trials = [Trial(index, index, {"x": x}, "", {}) for index, (x, _, _) in enumerate(results)]
    for trial, (_, steps, error) in zip(trials, results, strict=True):
        strategy.tell(CompletedTrial(trial, TrialResult(trial.id, {"error": error}, steps=steps)))

    def propose_x(pending=()):
        pending_trials = [Trial(10**6 + index, 0, {"x": x}, "", {}) for index, x in enumerate(pending)]
        request = ProposalRequest(1, lambda _: True, np.random.default_rng(0), trials + pending_trials, pending_trials)
        return next(iter(strategy.propose(request))).genome["x"]

    return strategy, propose_x


def test_surrogate_corrects_for_training_length():
    """The best genome is at 0.8, but only those near 0.2 were trained for 1,000 steps."""
    results = [(x, 100, 1 + (x - 0.8) ** 2) for x in np.linspace(0, 1, 11)]
    results += [(x, 1000, 0.6 * (1 + (x - 0.8) ** 2)) for x in (0.1, 0.2, 0.3)]
    assert create_fitted_strategy(results)[1]() == pytest.approx(0.8, abs=0.15)


def test_proposal_avoids_pending_trials():
    _, propose_x = create_fitted_strategy([(x, 0, 2 + np.cos(14 * x)) for x in np.linspace(0, 1, 9)])
    assert abs(propose_x(pending=[propose_x()]) - propose_x()) > 0.01


def test_training_set_is_bounded_and_retains_the_best_trials():
    strategy, propose_x = create_fitted_strategy([(x, 0, (x - 0.01) ** 2) for x in np.linspace(0, 1, 3000)])
    assert len(strategy._training_set) == 256
    assert propose_x() < 0.2


@pytest.mark.parametrize("strategy", ["guided", "guided-trees"])
def test_surrogate_beats_random_search_on_an_additive_function_and_reports_measured_scores(strategy):
    table = np.random.default_rng(0).random((8, 4))

    def sum_table_entries(genes):
        return sum(table[int(name), choice] for name, choice in genes.items())

    space = {str(gene): [0, 1, 2, 3] for gene in range(8)}
    actual, random_baseline = (
        ne.minimize(sum_table_entries, space, strategy=name, evaluations=50, quiet=True)
        for name in (strategy, "random")
    )
    optimum = table.min(axis=1).sum()
    assert actual.pick().score - optimum < (random_baseline.pick().score - optimum) / 2
    assert actual.pick().score == sum_table_entries(actual.pick().genes)
    assert actual.stages()["forecast_tau"][0] > 0.2


def test_gaussian_process_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(regressors, "_LENGTH_SCALE_PENALTIES", {2.1: 0})
    monkeypatch.setattr(regressors, "_NOISE_VARIANCE_PENALTIES", {0.04: 0})
    rng = np.random.default_rng(0)
    x, y, noise_variance, test_x = rng.random((30, 3)), rng.normal(size=30), rng.random(30), rng.random((9, 3))
    kernel = 1.5 * Matern(2.1, nu=2.5)
    reference = GaussianProcessRegressor(kernel, alpha=0.04 + noise_variance, optimizer=None).fit(x, y)
    predict = regressors.fit_gaussian_process(x, y, noise_variance, 0)
    np.testing.assert_allclose(predict(test_x), reference.predict(test_x, return_std=True))
