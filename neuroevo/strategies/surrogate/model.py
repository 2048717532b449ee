"""The surrogate model: predicts the metrics of untrained genomes from the results so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import Genome
from neuroevo.strategies.surrogate.hypervolume import QUADRATURE_NODES
from neuroevo.strategies.surrogate.regressors import REGRESSORS, Predictor

# How far the target transform's range extends below and above the best value, in units of (median - best).
_LOWER_MARGIN, _UPPER_MARGIN = 0.85, 12
# Noise variance per squared regret. Poor results are erratic, and must not distort the fit near the good ones.
_REGRET_NOISE_SCALE = 0.02
# The scales of the cost and log-step input columns, relative to the genome features.
_COST_INPUT_SCALE, _STEP_INPUT_SCALE = 0.42, 0.15


@dataclass(frozen=True)
class Observation:
    """One trial in the surrogate's training set."""

    features: Sequence[float]
    cost: Mapping[str, float]  #: The objectives that are known without training.
    metrics: Mapping[str, float]  #: Empty for a failed trial, which is imputed with the worst observed values.
    cumulative_steps: float = 0.0  #: The training steps of its weights, including those before a warm start.


class TargetTransform:
    """A shifted and standardized logarithm, which concentrates a regressor's precision on the good results.

    With `is_ratio_scale` and non-negative values, the origin is zero, or just below it if a value is zero. Otherwise
    the origin lies below the best value, and outliers are clipped.
    """

    def __init__(self, values: np.ndarray, is_ratio_scale: bool) -> None:
        best = values.min()
        self.is_ratio_scale = is_ratio_scale and best >= 0
        if self.is_ratio_scale:
            self._origin, self._max_value = 0 if best else -values[values > 0].min(initial=1) / 2, np.inf
        else:
            scale = max(np.median(values) - best or np.ptp(values) or 1, 1e-9 * abs(best))
            self._origin, self._max_value = best - _LOWER_MARGIN * scale, best + _UPPER_MARGIN * scale
        logarithms = np.log(np.minimum(values, self._max_value) - self._origin)
        self._mean, self._std = logarithms.mean(), max(logarithms.std(), 1e-3)

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        """Return the regression targets for metric values."""
        return (np.log(np.clip(values - self._origin, 1e-300, self._max_value - self._origin)) - self._mean) / self._std

    def invert_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the metric values for regression targets."""
        return np.exp(targets * self._std + self._mean) + self._origin


def _estimate_learning_slope(features: Sequence[Sequence[float]], log_steps: np.ndarray, targets: np.ndarray) -> float:
    """Return the non-positive change in the target per log step, estimated within genomes measured more than once.

    An estimate across genomes would be confounded by selection, because the better ones are trained longer.
    """
    groups = np.unique(features, axis=0, return_inverse=True)[1].ravel()
    centered = log_steps - (np.bincount(groups, log_steps) / np.bincount(groups))[groups]
    return min(centered @ targets / (centered @ centered + 1e-3), 0)


class SurrogateModel:
    """One regressor per measured objective or constraint. Costs that are known without training are used exactly.

    Trials differ in training length, so every prediction is for the same reference length: the 90th percentile of the
    observed cumulative steps.
    """

    def __init__(
        self,
        space: SearchSpace,
        goal: ObjectiveSet,
        observations: Sequence[Observation],
        regressor_name: str,
        rng: Generator,
    ) -> None:
        self.space, self.goal = space, goal
        self._cost_names = list(observations[0].cost)
        costs = self._stack_costs([observation.cost for observation in observations])
        log_steps = np.log1p([observation.cumulative_steps for observation in observations])
        self._is_cost_positive = (costs > 0).all(axis=0)
        log_costs = self._compute_log_costs(costs)
        self._cost_mean, self._cost_std = log_costs.mean(axis=0), log_costs.std(axis=0)
        self._reference_log_steps = np.quantile(log_steps, 0.9)
        features = [observation.features for observation in observations]
        inputs = self._build_inputs(features, costs, log_steps)
        succeeded = np.array([bool(observation.metrics) for observation in observations])
        #: The regressor inputs of all observations, at the reference length.
        self.observed_inputs = self._build_inputs(features, costs, self._reference_log_steps)
        #: Each quantity's values for the successful observations, at the reference length.
        self.observed_values = dict(zip(self._cost_names, costs[succeeded].T, strict=True))
        self._transforms: dict[str, TargetTransform] = {}
        self._predictors: dict[str, Predictor] = {}
        self._reference_offsets: dict[str, float] = {}  #: The target's change from the mean to the reference length.
        for name in (name for name in goal.required_names if name not in self._cost_names):
            values = np.array([observation.metrics[name] for observation in observations if observation.metrics])
            transform = self._transforms[name] = TargetTransform(values, goal.log_scale)
            imputed = np.array([observation.metrics.get(name, values.max()) for observation in observations])
            targets = transform.transform_values(imputed)
            slope = _estimate_learning_slope(features, log_steps, targets)
            targets -= slope * (log_steps - log_steps.mean())
            offset = self._reference_offsets[name] = slope * (self._reference_log_steps - log_steps.mean())
            regrets = self._compute_regrets(targets, costs) if name == goal.primary else np.zeros(len(observations))
            noise_variance, seed = _REGRET_NOISE_SCALE * regrets**2, int(rng.integers(2**31))
            predict = self._predictors[name] = REGRESSORS[regressor_name](inputs, targets, noise_variance, seed)
            if np.ptp(log_steps):
                values = transform.invert_targets(predict(self.observed_inputs[succeeded])[0] + offset)
            self.observed_values[name] = values

    def predict(self, genomes: Sequence[Genome]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return each quantity's predictions in its own units, and the regressor inputs of `genomes`.

        A prediction array has one row per genome, and one column for a known cost or one per quadrature node.
        """
        # An encoding caches the layout of its last genome, so both calls for a genome are made consecutively.
        pairs = ((self.space.features(genome), self.space.cost(genome)) for genome in genomes)
        features, cost_mappings = zip(*pairs, strict=True)
        costs = self._stack_costs(cost_mappings)
        inputs = self._build_inputs(features, costs, self._reference_log_steps)
        predictions = {name: costs[:, [index]] for index, name in enumerate(self._cost_names)}
        for name, predict in self._predictors.items():
            mean, std = predict(inputs)
            targets = mean[:, None] + self._reference_offsets[name] + std[:, None] * QUADRATURE_NODES
            predictions[name] = self._transforms[name].invert_targets(targets)
        return predictions, inputs

    def scale_objective(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return the values of objective `name` on the scale in which hypervolumes are computed."""
        if name in self._cost_names:
            return np.log1p(values) if self.goal.log_scale else values
        transform = self._transforms[name]
        return transform.transform_values(values) if transform.is_ratio_scale else values

    def _stack_costs(self, costs: Sequence[Mapping[str, float]]) -> np.ndarray:
        return np.array([[cost[name] for name in self._cost_names] for cost in costs], dtype=float)

    def _compute_log_costs(self, costs: np.ndarray) -> np.ndarray:
        """Return `costs` with the logarithm applied to each column whose observed values are all positive."""
        return np.where(self._is_cost_positive, np.log(np.maximum(costs, 1e-12)), costs)

    def _build_inputs(
        self, features: Sequence[Sequence[float]], costs: np.ndarray, log_steps: np.ndarray
    ) -> np.ndarray:
        cost_std = np.where(self._cost_std > 1e-9, self._cost_std, 1)
        standardized_costs = (self._compute_log_costs(costs) - self._cost_mean) / cost_std
        cost_columns = standardized_costs * _COST_INPUT_SCALE / max(len(self._cost_names), 1) ** 0.5
        return np.column_stack([features, cost_columns, np.broadcast_to(_STEP_INPUT_SCALE * log_steps, len(costs))])

    def _compute_regrets(self, targets: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return each target's excess over the lowest target among the observations with no higher cost."""
        costs = costs[:, [name in self.goal.secondary for name in self._cost_names]]
        if len(self.goal.secondary) > costs.shape[1]:  # A high loss may be a trade-off for another measured objective.
            return np.zeros(len(targets))
        has_no_higher_cost = (costs[None] <= costs[:, None]).all(axis=2)
        return targets - np.where(has_no_higher_cost, targets, np.inf).min(axis=1)
