"""CMA-ES as in Hansen's tutorial (arXiv:1604.00772), without negative weights; separable after Ros & Hansen 2008.

Coefficients are named after the tutorial's symbols, and equation numbers are the tutorial's.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.kernels.state_dict import StateKey
from neuroevo.optimizers.base import OptimizerConfig, PopulationOptimizer


class CmaEsConfig(OptimizerConfig):
    """The settings of `CmaEs`."""

    sigma: float | None = Field(default=None, gt=0)  #: The initial step size. None: spread / 2.
    separable: bool = False  #: Whether the covariance matrix is diagonal.

    @property
    def max_weight_count(self) -> int | None:
        return None if self.separable else 2000


def compute_logarithmic_population_size(dimension: int) -> int:
    """Return the default population size of CMA-ES (eq. 48)."""
    return 4 + int(3 * math.log(dimension))


class CmaEs(PopulationOptimizer[CmaEsConfig]):
    """The covariance matrix adaptation evolution strategy."""

    config_type = CmaEsConfig
    min_population_size = 4

    mean: Annotated[Tensor, StateKey("mean")]
    sigma: Annotated[float, StateKey("sigma")]
    sigma_path: Annotated[Tensor, StateKey("sigma_path")]
    covariance_path: Annotated[Tensor, StateKey("path")]
    covariance: Annotated[Tensor, StateKey("covariance")]  #: Only the diagonal, if separable.
    #: The symmetric square root, so that the normal sample z of a step y is C^(-1/2) y.
    covariance_root: Annotated[Tensor, StateKey("root")]
    normal_samples: Annotated[Tensor, StateKey("draws")]

    def _get_default_population_size(self) -> int:
        return compute_logarithmic_population_size(self.dimension)

    def _initialize_state(self) -> None:
        n, is_separable = self.dimension, self.config.separable
        # A full matrix needs float64 to stay positive definite.
        self.mean = self.initial_point.clone() if is_separable else self.initial_point.double()
        ranks = torch.arange(1, self.population_size // 2 + 1).to(self.mean)
        weights = math.log((self.population_size + 1) / 2) - ranks.log()  # Eq. 49.
        self._recombination_weights = weights / weights.sum()
        self._mu_eff = mu_eff = float(1 / self._recombination_weights.square().sum())
        self._c_sigma = (mu_eff + 2) / (n + mu_eff + 5)  # Eq. 55.
        self._d_sigma = 1 + self._c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
        self._c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)  # Eq. 56.
        rate_scale = (n + 2) / 3 if is_separable else 1
        self._c_1 = rate_scale * 2 / ((n + 1.3) ** 2 + mu_eff)  # Eq. 57.
        self._c_mu = min(1 - self._c_1, rate_scale * 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))  # Eq. 58.
        self._expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))  # Of a standard normal vector.

        self.sigma = self.config.sigma or self.spread / 2
        self.sigma_path, self.covariance_path = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        self.covariance = torch.ones_like(self.mean) if is_separable else torch.eye(n).to(self.mean)
        self.covariance_root = self.covariance.clone()
        self._sample_population()

    def get_recommendation(self) -> Tensor:
        return self.mean.to(self.initial_point.dtype)

    def _transform_samples(self, samples: Tensor) -> Tensor:
        return samples * self.covariance_root if self.config.separable else samples @ self.covariance_root

    def _sample_population(self) -> None:
        self.normal_samples = self.random_source.draw_normal(self.population_size, self.dimension).to(self.mean.dtype)
        steps = self._transform_samples(self.normal_samples)
        self.population = steps.mul_(self.sigma).add_(self.mean).to(self.initial_point.dtype)

    def _update_state(self, losses: Tensor) -> None:
        c_sigma, c_c, c_1, c_mu, mu_eff = self._c_sigma, self._c_c, self._c_1, self._c_mu, self._mu_eff
        weights = self._recombination_weights
        samples = self.normal_samples[losses.argsort(stable=True)[: len(weights)]]
        steps = self._transform_samples(samples)
        mean_step = weights @ steps  # Eq. 41.
        self.mean = self.mean + self.sigma * mean_step
        sigma_gain = math.sqrt(c_sigma * (2 - c_sigma) * mu_eff)
        self.sigma_path = (1 - c_sigma) * self.sigma_path + sigma_gain * (weights @ samples)
        relative_norm = float(self.sigma_path.norm()) / self._expected_norm
        unbiased_norm = relative_norm / math.sqrt(1 - (1 - c_sigma) ** (2 * self.generation + 2))
        h_sigma = unbiased_norm < 1.4 + 2 / (self.dimension + 1)
        path_gain = h_sigma * math.sqrt(c_c * (2 - c_c) * mu_eff)
        self.covariance_path = path = (1 - c_c) * self.covariance_path + path_gain * mean_step  # Eq. 45.
        self.covariance.mul_(1 - c_1 - c_mu + (not h_sigma) * c_1 * c_c * (2 - c_c))  # Eq. 47.
        if self.config.separable:
            self.covariance.add_(c_1 * path.square() + c_mu * (weights @ steps.square_()))
            self.covariance_root = self.covariance.sqrt()
        else:
            self.covariance.addr_(path, path, alpha=c_1).addmm_(steps.T * weights, steps, alpha=c_mu)
            self._refresh_covariance_root()
        self.sigma *= math.exp(min(1, c_sigma / self._d_sigma * (relative_norm - 1)))
        self._sample_population()

    def _refresh_covariance_root(self) -> None:
        """Run the O(n^3) eigendecomposition only every few generations, because the covariance changes slowly."""
        if self.generation % max(1, int(1 / (2 * self.dimension * (self._c_1 + self._c_mu)))) == 0:
            values, vectors = torch.linalg.eigh(self.covariance)
            self.covariance_root = vectors * values.clamp_min(float(values[-1]) * 1e-14).sqrt() @ vectors.T
