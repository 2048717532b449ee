"""Kalman filters whose state is a network's weights. Each step takes a minibatch as one measurement, in float64."""

import copy
from abc import abstractmethod
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from neuroevo.core.errors import InputError
from neuroevo.kernels.jacobian import compute_jacobian
from neuroevo.kernels.state_dict import StateKey
from neuroevo.trainers.local.base import LocalOptimizer, LocalOptimizerConfig

_POSTERIOR_SAMPLE_COUNT = 128
_MAX_STATE_VALUE_COUNT = 2**27


class KalmanConfig(LocalOptimizerConfig):
    """The settings that all Kalman filters share."""

    prior: float = Field(default=1, gt=0)  #: P0, the initial variance of each weight.
    drift: float = Field(default=1e-6, ge=0)  #: Q, the process noise: the variance that each step adds.
    noise: float = Field(default=0.01, gt=0)  #: R, the measurement noise: a target's variance around the output.
    batch_size: int = Field(default=16, ge=1, le=8192)

    @property
    def batch_row_count(self) -> int:
        return self.batch_size


class KalmanFilter[ConfigT: KalmanConfig](LocalOptimizer[ConfigT]):
    """A filter that visits every row once per epoch, in random order. `weights` is its posterior mean."""

    supported_losses = ("mse", "cross-entropy", "bce")

    mean: Annotated[Tensor, StateKey("mean")]  #: `weights` in float64.
    remaining_rows: Annotated[Tensor, StateKey("waiting")]  #: Of the current epoch.

    def _initialize_state(self) -> None:
        self.mean, self.remaining_rows = self.weights.double(), self.weights.new_empty(0, dtype=torch.long)
        self._initialize_prior()

    def _update_weights(self) -> None:
        examples, batch_size = self._objective.examples, self.config.batch_size
        if not len(self.remaining_rows):
            self.remaining_rows = torch.as_tensor(
                self.random_source.rng.permutation(examples.row_count), device=self.mean.device
            )
        rows, self.remaining_rows = self.remaining_rows[:batch_size], self.remaining_rows[batch_size:]
        self._update_posterior(*self._objective.examples.get_batch(rows))
        self.weights = self.mean.to(self.weights.dtype)

    @abstractmethod
    def _initialize_prior(self) -> None: ...

    @abstractmethod
    def _update_posterior(self, x: Tensor, y: Tensor) -> None: ...

    @cached_property
    def _float64_module(self) -> nn.Module:
        return copy.deepcopy(self._objective.module).double()

    @torch.no_grad()
    def _compute_residuals(self, points: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return outputs minus targets for each weight vector in `points`, as (point, measurement)."""
        objective, module, x = self._objective, self._float64_module, x.double() if x.is_floating_point() else x
        names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        stacked_parameters = dict(
            zip(names, objective.layout.split_parameters(objective.apply_mask(points)), strict=True)
        )
        outputs = torch.func.vmap(lambda values: torch.func.functional_call(module, values, x))(stacked_parameters)
        targets = y.expand(len(points), *y.shape)
        return objective.compute_residuals(outputs.flatten(0, 1), targets.flatten(0, 1)).view(len(points), -1)


class EkfConfig(KalmanConfig):
    """The settings of `Ekf`."""

    decoupled: bool = False  #: Whether the covariance is block-diagonal, with one block per unit.

    @property
    def max_weight_count(self) -> int:
        return 100_000 if self.decoupled else 4000

    def estimate_extra_flops(self, weight_count: float, row_count: int, forward_flops: float) -> float:
        return 8 * row_count * weight_count ** (1.5 if self.decoupled else 2)


class Ekf(KalmanFilter[EkfConfig]):
    """The extended Kalman filter (Singhal & Wu 1989), optionally decoupled (Puskorius & Feldkamp 1991).

    The full filter is the decoupled one with a single block.
    """

    config_type = EkfConfig

    covariance: Annotated[Tensor, StateKey("covariance")]  #: (block, weight, weight).

    def _initialize_prior(self) -> None:
        block_ids = self._objective.layout.get_unit_indices(self.mean.device) * self.config.decoupled
        blocks = block_ids.argsort(stable=True).split(block_ids.bincount().tolist())
        #: The weight indices of each block. Shorter blocks are padded with the index after the last weight.
        self._block_indices = nn.utils.rnn.pad_sequence(list(blocks), batch_first=True, padding_value=len(block_ids))
        block_count, block_size = self._block_indices.shape
        if (value_count := block_count * block_size**2) > _MAX_STATE_VALUE_COUNT:
            raise InputError(
                f"The filter's covariance would have {value_count:,} values; the limit is {_MAX_STATE_VALUE_COUNT:,}."
            )
        self.covariance = torch.diag_embed(self.mean.new_full((block_count, block_size), self.config.prior))

    def _update_posterior(self, x: Tensor, y: Tensor) -> None:
        transposed_jacobian, residuals = (
            tensor.double() for tensor in compute_jacobian(self._objective, self.weights, x, y)
        )
        jacobian_blocks = nn.functional.pad(transposed_jacobian, (0, 0, 0, 1))[self._block_indices]
        self.covariance.diagonal(dim1=1, dim2=2).add_(self.config.drift)
        cross_covariance = (self.covariance @ jacobian_blocks).flatten(0, 1)
        factor = _factorize_with_noise(jacobian_blocks.flatten(0, 1).T @ cross_covariance, self.config.noise)
        # P - G G' is the expanded Joseph form, and like that form it stays symmetric.
        gain = torch.linalg.solve_triangular(factor.T, cross_covariance, upper=True, left=False)
        gain = gain.view_as(jacobian_blocks)
        whitened_residuals = torch.linalg.solve_triangular(factor, residuals[:, None], upper=False)
        self.mean = self.mean - self._merge_blocks(gain @ whitened_residuals)[0]
        self.covariance.baddbmm_(gain, gain.mT, alpha=-1)

    def sample_posterior_offsets(self) -> Tensor:
        return self._merge_blocks(_sample_gaussians(self.covariance))

    def _merge_blocks(self, values: Tensor) -> Tensor:
        """Convert (block, weight in block, k) to (k, weight)."""
        merged = values.new_zeros(len(self.mean) + 1, values.shape[2])
        merged[self._block_indices] = values
        return merged[:-1].T


class UkfConfig(KalmanConfig):
    """The settings of `Ukf`, with the parameters of the scaled unscented transform."""

    alpha: float = Field(default=1e-3, gt=0)
    beta: float = Field(default=2, ge=0)
    kappa: float = Field(default=0, ge=0)

    @property
    def max_weight_count(self) -> int:
        return 1000


class Ukf(KalmanFilter[UkfConfig]):
    """The unscented Kalman filter (Wan & van der Merwe 2000)."""

    config_type = UkfConfig

    covariance: Annotated[Tensor, StateKey("covariance")]

    def _initialize_prior(self) -> None:
        self.covariance = torch.diag(torch.full_like(self.mean, self.config.prior))

    def _update_posterior(self, x: Tensor, y: Tensor) -> None:
        config, weight_count = self.config, len(self.mean)
        scale = config.alpha**2 * (weight_count + config.kappa)
        # The sigma points, relative to the mean.
        offsets = _factorize_with_noise(self.covariance, config.drift).T * scale**0.5
        offsets = torch.cat([torch.zeros_like(offsets[:1]), offsets, -offsets])
        residuals = self._compute_residuals(self.mean + offsets, x, y)
        point_weights = self.mean.new_full((len(offsets), 1), 1 / (2 * scale))
        point_weights[0] = 1 - weight_count / scale
        mean_residual = (point_weights * residuals).sum(0)
        point_weights[0] += 1 - config.alpha**2 + config.beta
        centered_residuals = residuals - mean_residual
        weighted_residuals = point_weights * centered_residuals
        factor = _factorize_with_noise(centered_residuals.T @ weighted_residuals, config.noise)
        gain = torch.linalg.solve_triangular(factor, weighted_residuals.T @ offsets, upper=False)
        whitened_residual = torch.linalg.solve_triangular(factor, mean_residual[:, None], upper=False)
        self.mean = self.mean - (gain.T @ whitened_residual)[:, 0]
        self.covariance.addmm_(gain.T, gain, alpha=-1)

    def sample_posterior_offsets(self) -> Tensor:
        return _sample_gaussians(self.covariance[None])[0].T


class EnkfConfig(KalmanConfig):
    """The settings of `Enkf`."""

    members: int = Field(default=100, ge=2, le=5000)  #: The ensemble size.
    step: float = Field(default=1, gt=0)  #: Divides the measurement noise.
    perturbed: bool = True  #: Whether independent noise is added to the targets for each ensemble member.

    @property
    def max_weight_count(self) -> int:
        return _MAX_STATE_VALUE_COUNT // self.members

    def estimate_extra_flops(self, weight_count: float, row_count: int, forward_flops: float) -> float:
        return 2 * self.members * (row_count * forward_flops + 4 * weight_count * min(row_count, self.members))


class Enkf(KalmanFilter[EnkfConfig]):
    """The ensemble Kalman filter (Evensen 1994).

    Iterated on one large batch, it is ensemble Kalman inversion (Iglesias et al. 2013).
    """

    config_type = EnkfConfig

    ensemble: Annotated[Tensor, StateKey("members")]  #: One weight vector per row.

    def _initialize_prior(self) -> None:
        self.ensemble = self.mean + self.config.prior**0.5 * self._draw_normal(self.config.members, len(self.mean))

    def _draw_normal(self, *shape: int) -> Tensor:
        return torch.as_tensor(self.random_source.rng.standard_normal(shape), device=self.mean.device)

    def _update_posterior(self, x: Tensor, y: Tensor) -> None:
        config, ensemble = self.config, self.ensemble
        if config.drift:
            ensemble = ensemble + config.drift**0.5 * self._draw_normal(*ensemble.shape)
        residuals, noise_variance = self._compute_residuals(ensemble, x, y), config.noise / config.step
        centered_weights, centered_outputs = ensemble - ensemble.mean(0), residuals - residuals.mean(0)
        if config.perturbed:
            residuals = residuals + noise_variance**0.5 * self._draw_normal(*residuals.shape)
        scaled_variance = noise_variance * (len(ensemble) - 1)
        if centered_outputs.shape[1] <= len(ensemble):
            factor = _factorize_with_noise(centered_outputs.T @ centered_outputs, scaled_variance)
            updates = residuals @ torch.cholesky_solve(centered_outputs.T @ centered_weights, factor)
        else:  # The same update by the Woodbury identity, with a smaller matrix.
            factor = _factorize_with_noise(centered_outputs @ centered_outputs.T, scaled_variance)
            updates = residuals @ centered_outputs.T @ torch.cholesky_solve(centered_weights, factor)
        self.ensemble = ensemble - updates
        self.mean = self.ensemble.mean(0)

    def sample_posterior_offsets(self) -> Tensor:
        return (self.ensemble - self.mean)[:_POSTERIOR_SAMPLE_COUNT]


def _factorize_with_noise(covariance: Tensor, noise_variance: float) -> Tensor:
    """Add `noise_variance` to the diagonal of `covariance`, in place, and return the Cholesky factor.

    The factor of an indefinite matrix is NaN, which ends training at its best checkpoint.
    """
    covariance.diagonal().add_(noise_variance)
    factor, error_code = torch.linalg.cholesky_ex(covariance)
    return factor.masked_fill_(error_code > 0, torch.nan)


def _sample_gaussians(covariances: Tensor) -> Tensor:
    """Return zero-mean samples as (block, weight, sample). A fixed seed leaves the run's random state unchanged."""
    normal = torch.randn(*covariances.shape[:2], _POSTERIOR_SAMPLE_COUNT, generator=torch.Generator().manual_seed(0))
    factors, error_codes = torch.linalg.cholesky_ex(covariances)
    return factors.masked_fill_(error_codes[:, None, None] > 0, 0) @ normal.to(covariances)
