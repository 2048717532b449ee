"""Optimizers that choose a direction and run a line search along it: conjugate gradient, BFGS and Newton's method."""

import math
import warnings
from functools import cache
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import line_search
from torch import Tensor

from neuroevo.kernels.state_dict import StateKey
from neuroevo.trainers.local.base import CachedGradientOptimizer, LocalOptimizerConfig

_BACKTRACKING_STEP_COUNT = 30


class LineSearchConfig(LocalOptimizerConfig):
    """The settings of a `LineSearchOptimizer`."""

    curvature: float = Field(default=0.9, gt=0, lt=1)  #: The Wolfe conditions' c2. A smaller value is more exact.


class LineSearchOptimizer[ConfigT: LineSearchConfig](CachedGradientOptimizer[ConfigT]):
    """A local optimizer that finds each step size with SciPy's line search, and backtracks if that fails."""

    def _search_line(self, direction: Tensor) -> float:
        """Move by a multiple of `direction` that meets the Wolfe conditions, or at least lowers the loss.

        Return that step size, or 0 if there is none.
        """

        @cache
        def evaluate_step(step_size: float) -> tuple[float, Tensor]:
            if step_size == 0:
                return self.loss, self.gradient
            loss, gradient = self._objective.compute_loss_and_gradient(self.weights + step_size * direction)
            return (loss, gradient) if math.isfinite(loss) else (math.inf, self.gradient)

        def compute_slope(step_size: float) -> float:
            return float(evaluate_step(step_size)[1] @ direction)

        with warnings.catch_warnings(action="ignore"):  # A failed search is handled below.
            proposed_size = line_search(
                lambda point: evaluate_step(float(point[0]))[0],
                lambda point: np.array([compute_slope(float(point[0]))]),
                np.zeros(1),
                np.ones(1),
                c1=min(1e-4, self.config.curvature / 10),
                c2=self.config.curvature,
            )[0]
        if proposed_size is None:  # SciPy's cubic interpolation fails on a parabola, where the secant method is exact.
            start_slope, end_slope = compute_slope(0), compute_slope(1)
            proposed_size = start_slope / (start_slope - end_slope) if end_slope > start_slope else 1
        candidate_sizes = [float(proposed_size), *(0.5**power for power in range(_BACKTRACKING_STEP_COUNT))]
        step_size = next((size for size in candidate_sizes if evaluate_step(size)[0] < self.loss), 0)
        self.weights, (self.loss, self.gradient) = self.weights + step_size * direction, evaluate_step(step_size)
        return step_size


class ConjugateGradientConfig(LineSearchConfig):
    """The settings of `ConjugateGradient`."""

    rule: Literal["fletcher-reeves", "polak-ribiere", "powell-beale"]
    curvature: float = Field(default=0.1, gt=0, lt=1)


class ConjugateGradient(LineSearchOptimizer[ConjugateGradientConfig]):
    """Nonlinear conjugate gradient.

    The rule "powell-beale" is Polak-Ribiere that also restarts when successive gradients are far from orthogonal.
    """

    config_type = ConjugateGradientConfig

    direction: Annotated[Tensor, StateKey("direction")]
    steps_since_restart: Annotated[int, StateKey("since_reset")]
    expected_decrease: Annotated[float, StateKey("expected_gain")]  #: Of the loss, to first order.

    def _initialize_state(self) -> None:
        super()._initialize_state()
        self.direction, self.steps_since_restart = -self.gradient, 0
        self.expected_decrease = float(self.gradient.norm())

    def _update_weights(self) -> None:
        last_gradient, slope = self.gradient, -float(self.gradient @ self.direction)
        # Scaled so that a step size of 1 lowers the loss, to first order, by as much as the last step did.
        step_size = self._search_line(self.direction * (self.expected_decrease / slope)) if slope > 0 else 0
        self.has_converged = step_size == 0 and self.steps_since_restart == 0
        self.expected_decrease *= step_size or 1
        gradient, rule = self.gradient, self.config.rule
        squared_norm, dot_product = float(gradient @ gradient), float(gradient @ last_gradient)
        numerator = squared_norm if rule == "fletcher-reeves" else max(0, squared_norm - dot_product)
        beta = numerator / (float(last_gradient @ last_gradient) or 1)
        self.direction, self.steps_since_restart = beta * self.direction - gradient, self.steps_since_restart + 1
        is_restart_due = self.steps_since_restart >= len(gradient)
        has_lost_orthogonality = rule == "powell-beale" and abs(dot_product) >= 0.2 * squared_norm
        if is_restart_due or has_lost_orthogonality or step_size == 0 or gradient @ self.direction >= 0:
            self.direction, self.steps_since_restart = -gradient, 0


class BfgsConfig(LineSearchConfig):
    """The settings of `Bfgs`."""

    @property
    def max_weight_count(self) -> int:
        return 5000


class Bfgs(LineSearchOptimizer[BfgsConfig]):
    """BFGS with a dense inverse Hessian, which is reset to the identity after a failed line search."""

    config_type = BfgsConfig

    inverse_hessian: Annotated[Tensor, StateKey("inverse")]
    is_hessian_identity: Annotated[bool, StateKey("fresh")]

    def _initialize_state(self) -> None:
        super()._initialize_state()
        self.inverse_hessian, self.is_hessian_identity = torch.eye(len(self.weights)).to(self.weights), True

    def _update_weights(self) -> None:
        last_weights, last_gradient = self.weights, self.gradient
        if not self._search_line(-(self.inverse_hessian @ last_gradient)):
            self.has_converged = self.is_hessian_identity
            self._initialize_state()
            return
        s, y = self.weights - last_weights, self.gradient - last_gradient
        if (curvature := float(y @ s)) > 0:
            # (I - rho s y') H (I - rho y s') + rho s s', expanded to H + s u' + u s' so that it costs O(n^2).
            hy = self.inverse_hessian @ y
            u = ((1 + float(y @ hy) / curvature) / 2 * s - hy) / curvature
            self.inverse_hessian.addr_(s, u).addr_(u, s)
            self.is_hessian_identity = False


class NewtonConfig(LineSearchConfig):
    """The settings of `Newton`."""

    @property
    def max_weight_count(self) -> int:
        return 1000


class Newton(LineSearchOptimizer[NewtonConfig]):
    """Newton's method. A multiple of the identity is added to the Hessian until it is positive definite."""

    config_type = NewtonConfig
    default_steps = 100

    def _update_weights(self) -> None:
        hessian = self._objective.compute_hessian(self.weights).double().nan_to_num(0, 0, 0)
        identity, shift = torch.eye(len(hessian)).to(hessian), 0.0
        while (cholesky := torch.linalg.cholesky_ex(hessian + shift * identity)).info:
            shift = 4 * shift or 1e-6 * (float(hessian.abs().max()) or 1)
        direction = -torch.cholesky_solve(self.gradient.double()[:, None], cholesky.L)[:, 0]
        self.has_converged = not self._search_line(direction.to(self.weights.dtype))
