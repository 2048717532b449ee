"""Regressors that predict the mean and standard deviation of a standardized target from genome features.

Each fit function takes features, targets, each target's additional noise variance, and a seed.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

#: Maps a feature matrix to the posterior mean and standard deviation of each row.
Predictor = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# The hyperparameter grid. A few results cannot identify the values, so each maps to its negative log prior.
_LENGTH_SCALE_PENALTIES = {2.1: 0, 1.0: 2, 0.45: 5, 4.5: 3}
_NOISE_VARIANCE_PENALTIES = {0.003: 0, 0.04: 2, 1e-5: 4}
_SIGNAL_VARIANCE = 1.5
_MAX_TUNING_ROW_COUNT = 80


def fit_gaussian_process(x: np.ndarray, y: np.ndarray, extra_noise_variance: np.ndarray, seed: int) -> Predictor:
    """Fit a Gaussian process with a Matern 5/2 kernel and maximum a posteriori hyperparameters.

    `extra_noise_variance` is added to the shared noise variance, per target. The fit uses only SciPy, because the
    workers would be idle for the second that importing scikit-learn takes.
    """
    subset = slice(None, None, math.ceil(len(y) / _MAX_TUNING_ROW_COUNT))
    kernels = {scale: _compute_matern_kernel(x[subset], x[subset], scale) for scale in _LENGTH_SCALE_PENALTIES}

    def compute_log_posterior(hyperparameters: tuple[float, float]) -> float:
        scale, variance = hyperparameters
        cholesky = np.linalg.cholesky(kernels[scale] + np.diag(variance + extra_noise_variance[subset]))
        whitened = solve_triangular(cholesky, y[subset], lower=True, check_finite=False)
        log_likelihood = -whitened @ whitened / 2 - np.log(cholesky.diagonal()).sum()
        return log_likelihood - _LENGTH_SCALE_PENALTIES[scale] - _NOISE_VARIANCE_PENALTIES[variance]

    grid = itertools.product(_LENGTH_SCALE_PENALTIES, _NOISE_VARIANCE_PENALTIES)
    length_scale, noise_variance = max(grid, key=compute_log_posterior)
    covariance = _compute_matern_kernel(x, x, length_scale) + np.diag(noise_variance + extra_noise_variance)
    cholesky = np.linalg.cholesky(covariance)
    whitened_targets = solve_triangular(cholesky, y, lower=True, check_finite=False)

    def predict(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cross_covariance = _compute_matern_kernel(features, x, length_scale).T
        whitened = solve_triangular(cholesky, cross_covariance, lower=True, check_finite=False)
        variance = _SIGNAL_VARIANCE - np.einsum("ij,ij->j", whitened, whitened)
        return whitened_targets @ whitened, np.sqrt(variance.clip(0))

    return predict


def _compute_matern_kernel(first: np.ndarray, second: np.ndarray, length_scale: float) -> np.ndarray:
    distances = cdist(first, second) * (5**0.5 / length_scale)
    return _SIGNAL_VARIANCE * (1 + distances + distances**2 / 3) * np.exp(-distances)


def fit_boosted_trees(x: np.ndarray, y: np.ndarray, extra_noise_variance: np.ndarray, seed: int) -> Predictor:
    """Fit gradient-boosted trees. They estimate no uncertainty, so every prediction's std is the out-of-bag RMSE."""
    from sklearn.ensemble import GradientBoostingRegressor

    model = GradientBoostingRegressor(n_estimators=40, learning_rate=0.2, subsample=0.7, random_state=seed).fit(x, y)
    std = max(math.sqrt(model.oob_scores_.mean()), 0.1)
    return lambda features: (model.predict(features), np.full(len(features), std))


#: By the value of the `surrogate` setting.
REGRESSORS = {"gaussian-process": fit_gaussian_process, "trees": fit_boosted_trees}
