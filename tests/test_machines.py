"""Extreme learning machines and probabilistic neural networks, against scikit-learn, SciPy and exact identities."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from support import make_orders_table

import neuroevo as ne
from neuroevo.kernels.ridge import solve_ridge
from neuroevo.methods.elm import least_squares
from neuroevo.methods.pnn import module as pnn_module

TABLE = make_orders_table().eval("y = size ** 2")
RNG = np.random.default_rng(0)
FEATURES, TARGETS = np.tanh(RNG.normal(size=(500, 400))), RNG.normal(size=(500, 2))


def create_blocks(features=FEATURES, y=TARGETS, block_size=200):
    return lambda: zip(torch.tensor(features).split(block_size), torch.tensor(y).split(block_size), strict=True)


def fit_reference_ridge(alpha, features=FEATURES, y=TARGETS, weights=None):
    return Ridge(alpha, fit_intercept=False).fit(features, y, weights).coef_.T


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("row_count", [500, 100], ids=["primal", "dual"])
def test_ridge_matches_scikit_learn_and_the_pseudo_inverse(row_count):
    assert_close(
        solve_ridge(create_blocks(FEATURES[:row_count], TARGETS[:row_count]), 0.5),
        fit_reference_ridge(0.5, FEATURES[:row_count], TARGETS[:row_count]),
    )
    assert_close(
        solve_ridge(create_blocks(FEATURES[:row_count], TARGETS[:row_count]), 0),
        np.linalg.lstsq(FEATURES[:row_count], TARGETS[:row_count])[0],
    )


def test_square_design_matrix_interpolates_targets():
    assert_close(
        FEATURES[:20, :20] @ solve_ridge(create_blocks(FEATURES[:20, :20], TARGETS[:20]), 0).numpy(),
        TARGETS[:20],
    )


def test_incremental_rule_matches_ridge_or_greedy_residual_fitting():
    assert_close(least_squares.solve_incremental(create_blocks(), 0.5, refit=True), fit_reference_ridge(0.5))
    residuals, norms = TARGETS.copy(), []
    for unit, weights in zip(
        FEATURES.T, least_squares.solve_incremental(create_blocks(), 0, refit=False).numpy(), strict=True
    ):
        assert_close(weights, unit @ residuals / (unit @ unit))
        residuals -= np.outer(unit, weights)
        norms.append(np.linalg.norm(residuals))
    assert norms == sorted(norms, reverse=True)


@given(st.integers(1, 70), st.sampled_from([1, 0.98, 0.9]))
def test_online_rule_equals_exponentially_weighted_ridge_for_any_chunk_size(chunk, forgetting):
    features, y, ages = FEATURES[:60, :9], TARGETS[:60], 59 // chunk - np.arange(60) // chunk
    expected = fit_reference_ridge(0.5 * forgetting ** (ages[0] + 1), features, y, forgetting**ages)
    assert_close(least_squares.solve_online(create_blocks(features, y), 0.5, forgetting, chunk), expected)


def test_forgetting_is_stable_on_a_long_rank_deficient_stream():
    features, y = np.tile(FEATURES[:4, :9], (4000, 1)), np.tile(TARGETS[:4], (4000, 1))
    np.testing.assert_allclose(
        features[:4] @ least_squares.solve_online(create_blocks(features, y), 1e-6, 0.98, 4).numpy(), y[:4], atol=1e-6
    )


def test_integer_row_weights_equal_repeated_rows():
    repeats = 1 + (TARGETS[:, 0] > 0)
    assert_close(
        solve_ridge(create_blocks(), 0.5, lambda _, y: 1.0 + (y[:, 0] > 0).double()),
        fit_reference_ridge(0.5, FEATURES.repeat(repeats, 0), TARGETS.repeat(repeats, 0)),
    )


def test_robust_rules_ignore_outliers_on_sinc():
    rng, x = np.random.default_rng(0), np.linspace(-3, 3, 300)[:, None]
    features, is_outlier = np.tanh(x * rng.uniform(-3, 3, 30) + rng.uniform(-5, 5, 30)), rng.random((300, 1)) < 0.2
    y = np.sinc(x) + rng.normal(0, 0.01, x.shape) + is_outlier * rng.choice([-3, 4], x.shape)
    solutions = [
        fit(create_blocks(features, y), 1e-3)
        for fit in (least_squares.solve_ridge, least_squares.solve_reweighted, least_squares.solve_outlier_robust)
    ]
    ridge_rmse, *robust_rmses = (
        np.sqrt(np.mean((features @ weights.numpy() - np.sinc(x)) ** 2)) for weights in solutions
    )
    assert max(robust_rmses) < ridge_rmse / 4
    assert (
        least_squares.create_huber_weight_function(create_blocks(features, y), solutions[1])(
            torch.tensor(features), torch.tensor(y)
        )[is_outlier[:, 0]].max()
        < 0.05
    )


def fit_network(encoding, method, settings=None, **genes):
    stages = [
        {"kind": "network", "encoding": encoding, **genes},
        {"kind": "train", "method": method, **(settings or {})},
    ]
    return ne.run({"stage": stages}, TABLE, evaluations=1, quiet=True)


def test_every_similarity_center_is_a_training_row():
    model = (run := fit_network("elm", "elm-regularised", units=30, activation="similarity")).pick(1)
    training_inputs = model.inputs(TABLE.iloc[run.rows("train")])
    assert (model.module.hidden.weight[:, None] == training_inputs).all(2).any(1).all()


@pytest.mark.parametrize("optimizer", ["ga", "pso", "gwo"])
@pytest.mark.slow
def test_inner_search_lowers_the_validation_error(optimizer):
    inner_search = {"optimizer": optimizer, "generations": 4}
    assert (
        fit_network("elm", "elm-swarm", inner_search, units=4).pick().val_error
        < fit_network("elm", "elm-regularised", units=4).pick().val_error
    )
    # Without leave-one-out evaluation, the smallest sigma would have the lowest loss.
    tuned = fit_network("pnn", "pnn-evolved", inner_search, stored=999, sigma=0.05).pick()
    assert tuned.val_error < fit_network("pnn", "pnn", stored=999, sigma=0.05).pick().val_error
    assert tuned.module.log_sigma.exp().mean() > 0.02 * len(tuned.module.log_sigma) ** 0.5


def test_pnn_matches_kernel_density_and_tends_to_nearest_neighbor(monkeypatch):
    monkeypatch.setattr(pnn_module, "_BLOCK_ROW_COUNT", 16)
    x, y, queries = FEATURES[:50, :4], np.arange(50) % 7 % 3, FEATURES[50:90, :4]

    def compute_probabilities(sigma):
        module = pnn_module.PnnModule(50, 4, 3, True, {"sigma": sigma / 2, "unit_length": False}).double()
        module.rows[:], module.answers[:, 0] = torch.tensor(x), torch.tensor(y)
        return module(torch.tensor(queries)).detach().exp().numpy()

    densities = np.array(
        [sum(multivariate_normal(row, 0.49).pdf(queries) for row in x[y == label]) for label in range(3)]
    )
    np.testing.assert_allclose(compute_probabilities(0.7), (densities / densities.sum(0)).T, atol=1e-6)
    assert compute_probabilities(1e-3).argmax(1).tolist() == KNeighborsClassifier(1).fit(x, y).predict(queries).tolist()
