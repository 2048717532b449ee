"""The Kalman filters against the exact posterior of a linear model."""

import numpy as np
import pandas as pd
import pytest
import torch
from local_optimizer_support import DESIGN_MATRIX, Y, create_local_optimizer, run_steps
from torch import nn

import neuroevo as ne

ZERO_LINEAR = nn.Linear(4, 1)
nn.init.zeros_(ZERO_LINEAR.weight)
nn.init.zeros_(ZERO_LINEAR.bias)
EXACT_SETTINGS = {"prior": 2, "noise": 1, "drift": 0}
POSTERIOR_COVARIANCE = torch.linalg.inv(DESIGN_MATRIX.T @ DESIGN_MATRIX + torch.eye(5) / 2)
POSTERIOR_MEAN = (POSTERIOR_COVARIANCE @ DESIGN_MATRIX.T @ Y)[:, 0]


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(("name", "settings"), [("ekf", {}), ("ekf-decoupled", {}), ("ukf", {"alpha": 1})])
def test_one_epoch_gives_exact_posterior_of_linear_model(name, settings, batch_size):
    run_steps(
        optimizer := create_local_optimizer(name, ZERO_LINEAR, batch_size=batch_size, **EXACT_SETTINGS, **settings),
        -(-60 // batch_size),
    )
    torch.testing.assert_close(optimizer.weights, POSTERIOR_MEAN, atol=1e-8, rtol=0)
    torch.testing.assert_close(optimizer.covariance.view(5, 5), POSTERIOR_COVARIANCE, atol=1e-8, rtol=0)


def test_ekf_covariance_stays_symmetric_positive_definite():
    run_steps(optimizer := create_local_optimizer("ekf"), 300)
    torch.testing.assert_close(optimizer.covariance, optimizer.covariance.mT)
    assert torch.linalg.eigvalsh(optimizer.covariance).min() > 0


def test_enkf_approaches_posterior_as_ensemble_grows():
    errors = []
    for ensemble_size in (40, 4000):
        run_steps(
            optimizer := create_local_optimizer(
                "enkf", ZERO_LINEAR, members=ensemble_size, batch_size=60, **EXACT_SETTINGS
            ),
            1,
        )
        errors.append(
            [(optimizer.weights - POSTERIOR_MEAN).norm(), (optimizer.ensemble.T.cov() - POSTERIOR_COVARIANCE).norm()]
        )
    assert (np.array(errors[1]) < np.array(errors[0]) / 3).all()
    assert errors[1][1] < 0.1 * POSTERIOR_COVARIANCE.norm()


def test_eki_stays_in_initial_span_and_variance_never_grows():
    optimizer = create_local_optimizer("eki", ZERO_LINEAR, members=3, **EXACT_SETTINGS)
    initial_ensemble, variances = optimizer.ensemble.clone(), []
    for _ in range(6):
        optimizer.step()
        variances.append(float(optimizer.ensemble.var(0).sum()))
    assert variances == sorted(variances, reverse=True)
    assert (
        torch.linalg.matrix_rank(torch.cat([initial_ensemble, optimizer.ensemble]) - initial_ensemble[0], atol=1e-8)
        == 2
    )


def test_predictive_std_is_calibrated_and_grows_outside_training_range(tmp_path, command):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": (x := rng.uniform(-2, 2, 2400)), "y": 50 * np.sin(x) + rng.normal(0, 5, len(x))})
    run = ne.run("ekf", table[:1200], layers=[8], count=1, steps=150, evaluations=1, quiet=True)
    table[1200:].to_csv(tmp_path / "new.csv", index=False)
    command("predict", run.path, tmp_path / "new.csv", "--deviations", "--out", tmp_path / "out.csv")
    predictions = pd.read_csv(tmp_path / "out.csv")
    is_covered = (predictions["prediction"] - table["y"][1200:].to_numpy()).abs() < 1.96 * predictions["deviation"]
    assert is_covered.mean() == pytest.approx(0.95, abs=0.04)
    assert run.pick().deviations({"x": 9}) > 1.2 * predictions["deviation"].median()
