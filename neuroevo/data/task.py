"""The encoded supervised learning task that workers receive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from neuroevo.core.seeds import create_rng
from neuroevo.data.metrics import SCALE_DEPENDENT_METRICS, log_loss

#: The number of table rows, and of images, from which a model's sensitivity to its inputs is estimated.
DIAGNOSTIC_SAMPLE_SIZES = (256, 32)
_REPEATED_FRACTION_RANGE = (0.02, 0.6)


@dataclass(frozen=True)
class ChannelNormalization:
    """The per-channel transform (x - mean) / deviation that is applied to each batch. Empty tuples disable it."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


@dataclass(frozen=True)
class Split:
    """The encoded inputs and targets of one split."""

    x: np.ndarray
    y: np.ndarray  #: Class indices, or standardized values with one column for each of several targets.

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class SupervisedTask:
    """The encoded splits of a classification or regression, and the metadata needed to score predictions."""

    splits: dict[str, Split]  #: "train", "val" and, unless there is none, "test".
    class_count: int  #: The number of classes; 0 for regression.
    target_std: float | np.ndarray = 1.0  #: The standard deviation of each regression target.
    normalization: ChannelNormalization = ChannelNormalization()
    target_mean: float | np.ndarray = 0.0  #: The mean of each regression target.
    column_widths: tuple[int, ...] = ()  #: The number of network inputs for each table column.
    categorical_columns: frozenset[int] = frozenset()  #: The indices of the table's text columns.
    training_groups: np.ndarray | None = None  #: IDs from 0 of the training rows, if some must share a fold.
    is_time_ordered: bool = False  #: Whether held-out rows are later than training rows.
    has_entity_groups: bool = False  #: Whether rows are split by a column, so that new rows are of new groups.
    test_groups: np.ndarray | None = None  #: IDs from 0 of the test rows whose errors are correlated.
    #: For multi-target regression. If set, errors are in standard deviations, and each target has its own RMSE.
    target_names: tuple[str, ...] = ()

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input example."""
        return self.splits["train"].x.shape[1:]

    @property
    def output_count(self) -> int:
        """The number of network outputs: one for each class or regression target."""
        return self.class_count or self.splits["train"].y[0].size

    @property
    def row_count(self) -> int:
        """The number of training rows."""
        return len(self.splits["train"])

    @property
    def population_batch_size(self) -> int:
        """The default batch size for scoring a population.

        Small data is scored in full, so that losses are comparable across generations.
        """
        return self.row_count if self.splits["train"].x.size <= 2**17 else min(self.row_count, 1024)

    @property
    def loss_names(self) -> tuple[str, ...]:
        """The names of the training losses that apply to this task, with the default first."""
        return ("cross-entropy", "error") if self.class_count else ("mse", "mae")

    @property
    def majority_fraction(self) -> float:
        """The fraction of a classification's training rows that have the most frequent class."""
        return float(np.bincount(self.splits["train"].y).max() / self.row_count)

    def compute_scores(
        self, metrics: Mapping[str, Callable[..., float]], outputs: np.ndarray, split: str, module: object = None
    ) -> dict[str, float]:
        """Apply `metrics` to a network's `outputs` for `split`, and add the RMSE of each of `target_names`."""
        original = self.decode_outputs(outputs), self.get_targets(split)
        standardized = (outputs.astype(float), self.splits[split].y) if self.target_names else original
        scores = {
            name: float(metric(*(standardized if name in SCALE_DEPENDENT_METRICS else original), module))
            for name, metric in metrics.items()
        }
        if self.target_names:
            errors = np.sqrt(np.mean((original[0] - original[1]) ** 2, axis=0))
            scores |= {f"rmse_{name}": float(error) for name, error in zip(self.target_names, errors, strict=True)}
        return scores

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return class probabilities, or values in the target's original units."""
        if self.class_count:
            return compute_softmax(outputs)
        return (outputs[:, 0] if self.output_count == 1 else outputs).astype(float) * self.target_std + self.target_mean

    def convert_to_vectors(self, outputs: np.ndarray) -> np.ndarray:
        """Return a network's outputs as what an ensemble averages: class probabilities, or standardized values."""
        return (compute_softmax(outputs) if self.class_count else outputs).astype(np.float32)

    def create_target_vectors(self, y: np.ndarray) -> np.ndarray:
        """Return encoded targets as the vectors that a perfect network would give."""
        return (y[:, None] == np.arange(self.class_count) if self.class_count else y.reshape(len(y), -1)).astype("f")

    def decode_vectors(self, vectors: np.ndarray, y: np.ndarray, metric_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions and the targets in the form that a metric takes."""
        if self.class_count or (self.target_names and metric_name in SCALE_DEPENDENT_METRICS):
            return vectors, y
        return self.decode_outputs(vectors), y * self.target_std + self.target_mean

    def create_smooth_loss(self, metric_name: str, y: np.ndarray) -> Callable[[np.ndarray], float]:
        """Return a function of predicted vectors that estimates a model's rank by `metric_name` with little noise.

        It is the mean squared error, which for classes is the Brier score, unless the metric is smooth itself.
        """
        targets = self.create_target_vectors(y)
        if metric_name == "mae":
            return lambda vectors: float(np.abs(vectors - targets).mean())
        if metric_name == "log_loss":
            return lambda vectors: log_loss(vectors.astype(float), y)
        weights = 1 / np.bincount(y + 1)[y + 1] if metric_name == "balanced_error" else np.ones(len(y))
        weights = np.repeat(weights / weights.sum(), targets.shape[1]).astype(np.float32)
        return lambda vectors: float(np.einsum("i,i", np.square(vectors - targets).ravel(), weights))

    def get_targets(self, split: str) -> np.ndarray:
        """Return the targets of `split`: class indices, or values in the target's original units."""
        y = self.splits[split].y
        return y if self.class_count else y * self.target_std + self.target_mean

    def find_repeated_rows(self) -> np.ndarray:
        """Return the training rows of a table that have an exact copy, if new rows are likely to be copies too.

        That is not so if rows are split by group or by time, or if equal inputs often have different targets.
        """
        if self.training_groups is None or self.has_entity_groups or self.is_time_ordered:
            return np.arange(0)
        groups, targets = self.training_groups, self.splits["train"].y.reshape(self.row_count, -1)
        indices, other_row = np.flatnonzero(np.bincount(groups)[groups] > 1), np.zeros(groups.max() + 1, int)
        other_row[groups] = np.arange(self.row_count)
        is_consistent = (targets[indices] == targets[other_row[groups[indices]]]).all(axis=1)
        min_count, max_count = (fraction * self.row_count for fraction in _REPEATED_FRACTION_RANGE)
        return indices[: len(indices) * (min_count < len(indices) < max_count and is_consistent.mean() > 0.97)]

    def can_cross_validate(self, fold_count: int) -> bool:
        """Return whether each of `fold_count` folds can have two independent rows or groups.

        Time-ordered rows cannot be cross-validated, because a fold would be predicted from later rows.
        """
        return (
            not self.is_time_ordered
            and (self.row_count if self.training_groups is None else self.training_groups.max() + 1) >= 2 * fold_count
        )

    def create_fold(self, index: int, fold_count: int) -> tuple["SupervisedTask", np.ndarray]:
        """Return a task whose test split is stratified fold `index` of the training rows, and those rows' indices."""
        x, y = self.splits["train"].x, self.splits["train"].y
        groups = np.arange(len(y)) if self.training_groups is None else self.training_groups
        mean_targets = np.bincount(groups, y.reshape(len(y), -1)[:, 0]) / np.bincount(groups)
        ranks = np.lexsort((create_rng(0, "folds").random(len(mean_targets)), mean_targets)).argsort()
        is_held_out = ranks[groups] % fold_count == index
        splits = {
            "train": Split(x[~is_held_out], y[~is_held_out]),
            "val": self.splits["val"],
            "test": Split(x[is_held_out], y[is_held_out]),
        }
        fold_groups = None if self.training_groups is None else groups[~is_held_out]
        return replace(self, splits=splits, training_groups=fold_groups), np.flatnonzero(is_held_out)


def compute_softmax(outputs: np.ndarray) -> np.ndarray:
    """Return the softmax of each row of `outputs`, in float64."""
    exponentials = np.exp(outputs.astype(float) - outputs.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)
