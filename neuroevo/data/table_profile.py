"""Statistics of a table's training rows from which input encodings are built: quantiles, splits and target means."""

from functools import cached_property
from typing import Self

import numpy as np

from neuroevo.core.schema import Schema
from neuroevo.core.seeds import create_rng
from neuroevo.data.task import SupervisedTask

MAX_BIN_COUNT = 64
_MAX_BINNED_COLUMN_COUNT = 64  # Only the most important numeric columns get knots, which bounds a profile's size.
_MAX_SPLIT_COUNT = 384
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _MAX_SAMPLE_VALUES = 1500, 16_000, 400_000
_TREE_COUNT, _LEAF_COUNT, _MIN_LEAF_SIZE, _SHRINKAGE = 8, 48, 3, 0.6
_MAX_SPLIT_CANDIDATES = 200  # Inputs that a tree compares at each node.
_MAX_TARGET_DIMENSION = 8
_CORRELATION_WEIGHT = 0.1  # In an importance, relative to the trees' gains. It ranks the columns that no tree uses.
_PRIOR_ROW_COUNT, _FOLD_COUNT = 10, 5  # Of target statistics.
_MIN_LOG_SKEWNESS = 0.5


class LogTransform(Schema):
    """The map from a standardized target y to (log(y - origin) - mean) / std."""

    origin: float
    mean: float
    std: float
    maximum: float  #: Of the transformed training targets. Outputs are clipped to it, or exp would magnify outliers.


class TableProfile(Schema):
    """What a tabular encoding knows of its table. Each list but `splits` has one entry per column."""

    widths: list[int]  #: The number of preprocessed inputs.
    importances: list[float]  #: They sum to 1.
    knots: list[list[float]]  #: Distinct quantiles of a numeric column's first input; empty if it has no bins.
    #: The shrunken mean target of each level of a one-hot column; empty for other columns.
    level_statistics: list[list[float]]
    splits: list[tuple[int, float]]  #: The input index and threshold of boosted trees' splits, by descending gain.
    log_transform: LogTransform | None = None  #: Set for a single regression target with a long right tail.

    @classmethod
    def fit(cls, task: SupervisedTask) -> Self:
        """Return the profile of the training split of `task`."""
        train, rng = task.splits["train"], create_rng(0, "profile")
        sample_size = int(np.clip(_MAX_SAMPLE_VALUES // train.x.shape[1], _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
        rows = np.sort(rng.permutation(len(train))[:sample_size])
        x, targets = train.x[rows], task.create_target_vectors(train.y[rows])
        if targets.shape[1] > _MAX_TARGET_DIMENSION:  # A tree's time is proportional to the dimension.
            targets = targets @ rng.normal(size=(targets.shape[1], _MAX_TARGET_DIMENSION))
        targets = targets - targets.mean(axis=0)
        gains = _compute_split_gains(x, targets)
        offsets = np.cumsum([0, *task.column_widths[:-1]])
        input_gains = np.zeros(x.shape[1])
        for (input_index, _), gain in gains.items():
            input_gains[input_index] += gain
        correlations = (((x - x.mean(axis=0)).T @ targets) ** 2).sum(axis=1) / x.var(axis=0).clip(1e-12)
        scores = _normalize_sum(input_gains) + _CORRELATION_WEIGHT * _normalize_sum(correlations)
        importances = _normalize_sum(np.add.reduceat(scores, offsets))
        ranking = np.argsort(-importances, kind="stable").tolist()
        binned = [column for column in ranking if column not in task.categorical_columns][:_MAX_BINNED_COLUMN_COUNT]
        statistics = compute_level_statistics(task)
        return cls(
            widths=list(task.column_widths),
            importances=[float(f"{importance:.3g}") for importance in importances],
            knots=[_compute_knots(x[:, offset]) if column in binned else [] for column, offset in enumerate(offsets)],
            level_statistics=[
                _shorten_floats(statistics[column][0]) if column in statistics else [] for column in range(len(offsets))
            ],
            splits=sorted(gains, key=lambda split: -gains[split])[:_MAX_SPLIT_COUNT],
            log_transform=_fit_log_transform(task),
        )

    def remove_values(self) -> Self:
        """Return a profile of the same structure without the data's values, for a model that stores those it needs."""
        return self.model_copy(
            update={
                "knots": [[0.0] * len(knots) for knots in self.knots],
                "level_statistics": [[0.0] * len(statistics) for statistics in self.level_statistics],
                "splits": [(input_index, 0.0) for input_index, _ in self.splits],
            }
        )

    @cached_property
    def input_offsets(self) -> np.ndarray:
        """The index of each column's first input."""
        return np.cumsum([0, *self.widths[:-1]])

    @cached_property
    def split_columns(self) -> np.ndarray:
        """The column of each split."""
        return np.searchsorted(self.input_offsets, [input_index for input_index, _ in self.splits], side="right") - 1


def compute_level_statistics(task: SupervisedTask) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return, for each one-hot column, its levels' mean targets and a correction for each training row.

    Adding the correction to a row's statistic gives the one from the other folds, which the row's own target cannot
    leak into. Several classes or targets are projected on the direction in which the levels differ most.
    """
    train, offsets = task.splits["train"], np.cumsum([0, *task.column_widths])
    groups = np.arange(len(train)) if task.training_groups is None else task.training_groups
    folds = create_rng(0, "statistics").integers(_FOLD_COUNT, size=groups.max() + 1)[groups]
    results = {}
    for column in sorted(column for column in task.categorical_columns if task.column_widths[column] > 2):
        one_hot, level_count = train.x[:, offsets[column] : offsets[column + 1]], task.column_widths[column]
        levels = np.where(one_hot.any(axis=1), one_hot.argmax(axis=1), level_count)  # The last is for other values.
        values = _project_targets(task, levels, level_count + 1)
        sums, counts = (
            np.bincount(folds * (level_count + 1) + levels, weights, _FOLD_COUNT * (level_count + 1)).reshape(
                _FOLD_COUNT, -1
            )
            for weights in (values, None)
        )
        sums[:, -1] = 0
        means = sums.sum(axis=0) / (counts.sum(axis=0) + _PRIOR_ROW_COUNT)
        fold_means = (sums.sum(axis=0) - sums) / (counts.sum(axis=0) - counts + _PRIOR_ROW_COUNT)
        scale = max(means[levels].std(), 0.1)
        results[column] = means[:-1] / scale, ((fold_means[folds, levels] - means[levels]) / scale).astype(np.float32)
    return results


def _project_targets(task: SupervisedTask, levels: np.ndarray, level_count: int) -> np.ndarray:
    """Return one standardized number per training row: its target along the levels' first principal direction."""
    y, counts = task.splits["train"].y, np.bincount(levels, minlength=level_count)
    if task.class_count:
        cells = levels * task.class_count + y
        sums = np.bincount(cells, minlength=level_count * task.class_count).reshape(level_count, -1)
    else:
        y = y.reshape(len(y), -1)
        sums = np.column_stack([np.bincount(levels, target, level_count) for target in y.T])
    deviations = (sums - np.outer(counts, sums.sum(axis=0) / len(y))) / np.sqrt(counts + _PRIOR_ROW_COUNT)[:, None]
    direction = np.linalg.svd(deviations, full_matrices=False)[2][0]
    # The sign of a singular vector depends on the machine, and workers must agree with the driver.
    direction *= np.sign(direction @ np.sqrt(np.arange(1, len(direction) + 1)))
    values = direction[y] if task.class_count else y @ direction
    return (values - values.mean()) / (values.std() or 1)


def _compute_split_gains(x: np.ndarray, targets: np.ndarray) -> dict[tuple[int, float], float]:
    """Return the total reduction of the squared error by each (input index, threshold) in a few boosted trees."""
    from sklearn.tree import DecisionTreeRegressor  # Imports SciPy, which takes a second.

    gains: dict[tuple[int, float], float] = {}
    residuals = targets
    for seed in range(_TREE_COUNT):
        # The first tree compares all inputs, so that a target that is a few thresholds is recovered exactly.
        candidate_count = min(-(-x.shape[1] // 2), _MAX_SPLIT_CANDIDATES) if seed else None
        regressor = DecisionTreeRegressor(
            max_leaf_nodes=_LEAF_COUNT, min_samples_leaf=_MIN_LEAF_SIZE, max_features=candidate_count, random_state=seed
        ).fit(x, residuals)
        residuals = residuals - _SHRINKAGE * regressor.predict(x).reshape(residuals.shape)
        tree = regressor.tree_
        errors = tree.weighted_n_node_samples * tree.impurity
        for node in np.flatnonzero(tree.feature >= 0):
            split = int(tree.feature[node]), _shorten_floats([tree.threshold[node]])[0]
            gain = errors[node] - errors[tree.children_left[node]] - errors[tree.children_right[node]]
            gains[split] = gains.get(split, 0) + max(float(gain), 0)
    return gains


def _compute_knots(values: np.ndarray) -> list[float]:
    knots = np.unique(np.quantile(values, np.linspace(0, 1, MAX_BIN_COUNT + 1), method="inverted_cdf"))
    return _shorten_floats(knots) if len(knots) > 2 else []


def _fit_log_transform(task: SupervisedTask) -> LogTransform | None:
    y = task.splits["train"].y.astype(float)
    if task.class_count or y.ndim > 1 or np.mean(y**3) < _MIN_LOG_SKEWNESS:
        return None
    # The origin is the raw target's zero if that is a little below all values.
    origin = float(np.clip(-task.target_mean / task.target_std, y.min() - 1, y.min() - 0.05))
    logarithms = np.log(y - origin)
    mean, std = logarithms.mean(), logarithms.std()
    return LogTransform(origin=origin, mean=mean, std=std, maximum=(logarithms.max() - mean) / std)


def _normalize_sum(values: np.ndarray) -> np.ndarray:
    return values / values.sum() if values.sum() > 0 else np.full(len(values), 1 / len(values))


def _shorten_floats(values: np.ndarray | list[float]) -> list[float]:
    """Return the shortest decimals that convert to the same float32 values."""
    return [float(str(value)) for value in np.asarray(values, np.float32)]
