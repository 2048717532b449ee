"""Second-order optimizers that control their step by damping instead of a line search."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.kernels.jacobian import compute_normal_equations, compute_squared_error
from neuroevo.kernels.state_dict import StateKey
from neuroevo.trainers.local.base import CachedGradientOptimizer, LocalOptimizer, LocalOptimizerConfig

_MAX_DAMPING, _MIN_DAMPING = 1e10, 1e-15


class LevenbergMarquardtConfig(LocalOptimizerConfig):
    """The settings of `LevenbergMarquardt`."""

    damping: float = Field(default=0.01, gt=0)  #: The initial value.
    factor: float = Field(default=10, gt=1)  #: A rejected step multiplies the damping by it; an accepted one divides.
    step_factor: float = Field(default=1, gt=0, le=1)  #: Scales each step.

    @property
    def max_weight_count(self) -> int:
        return 5000


class LevenbergMarquardt(LocalOptimizer[LevenbergMarquardtConfig]):
    """Levenberg-Marquardt (Hagan & Menhaj 1994). For a classifier it fits the probabilities by least squares."""

    config_type = LevenbergMarquardtConfig
    default_steps = 200
    supported_losses = ("mse", "cross-entropy", "bce")

    damping: Annotated[float, StateKey("damping")]
    error: Annotated[float, StateKey("error")]  #: The squared error at `weights`.

    def _initialize_state(self) -> None:
        self.damping, self.error = self.config.damping, compute_squared_error(self._objective, self.weights)

    def _update_weights(self) -> None:
        curvature, gradient = compute_normal_equations(self._objective, self.weights)
        diagonal = curvature.diagonal().clone()
        while self.damping <= _MAX_DAMPING:
            curvature.diagonal().copy_(diagonal + self.damping)
            cholesky_factor, is_indefinite = torch.linalg.cholesky_ex(curvature)
            if not is_indefinite:
                step = torch.cholesky_solve(gradient[:, None], cholesky_factor)[:, 0].to(self.weights.dtype)
                candidate = self.weights - self.config.step_factor * step
                if (error := compute_squared_error(self._objective, candidate)) < self.error:
                    self.weights, self.error = candidate, error
                    self.damping = max(self.damping / self.config.factor, _MIN_DAMPING)
                    return
            self.damping *= self.config.factor
        self.has_converged = True


class ScaledConjugateGradient(CachedGradientOptimizer[LocalOptimizerConfig]):
    """Scaled conjugate gradient (Moller 1993), which takes its step size from a finite-difference curvature."""

    direction: Annotated[Tensor, StateKey("direction")]
    damping: Annotated[float, StateKey("damping")]
    accepted_step_count: Annotated[int, StateKey("accepted")]

    def _initialize_state(self) -> None:
        super()._initialize_state()
        self.direction, self.damping, self.accepted_step_count = -self.gradient, 5e-7, 0

    def _update_weights(self) -> None:
        direction = self.direction
        squared_norm, descent_slope = float(direction @ direction), -float(direction @ self.gradient)
        if not squared_norm or not descent_slope or self.damping > _MAX_DAMPING:
            self.has_converged = True
            return
        # Moller's 5e-5 suits float64; in float32, rounding errors would dominate so small a difference.
        epsilon = (5e-5 if direction.dtype == torch.float64 else 2e-3) / math.sqrt(squared_norm)
        shifted_gradient = self._objective.compute_loss_and_gradient(self.weights + epsilon * direction)[1]
        curvature = float(direction @ (shifted_gradient - self.gradient)) / epsilon + self.damping * squared_norm
        if curvature <= 0:
            raised_damping = 2 * (self.damping - curvature / squared_norm)
            curvature, self.damping = self.damping * squared_norm - curvature, raised_damping
        candidate = self.weights + descent_slope / curvature * direction
        loss, gradient = self._objective.compute_loss_and_gradient(candidate)
        # The actual decrease of the loss divided by the decrease that the quadratic model predicts.
        gain_ratio = 2 * curvature * (self.loss - loss) / descent_slope**2 if math.isfinite(loss) else -1
        if gain_ratio < 0.25:
            self.damping += curvature * (1 - max(gain_ratio, -100)) / squared_norm
        elif gain_ratio >= 0.75:
            self.damping = max(self.damping / 4, _MIN_DAMPING)
        if gain_ratio >= 0:
            self.accepted_step_count += 1
            is_restart = self.accepted_step_count % len(direction) == 0
            beta = 0 if is_restart else float(gradient @ (gradient - self.gradient)) / descent_slope
            self.weights, self.loss, self.gradient = candidate, loss, gradient
            self.direction = beta * direction - gradient
