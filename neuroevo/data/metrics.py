"""Validation metrics; lower is better.

`predictions` are class probabilities, or values in the target's original units. A class that is absent from the
training rows is -1 in `targets`, and is never predicted. Each function ignores the module that custom metrics receive
as their third argument.
"""

import numpy as np

CLASSIFICATION_METRICS, REGRESSION_METRICS = ("balanced_error", "log_loss", "auc_error"), ("mae",)
#: In multi-target regression, these are computed on standardized values.
SCALE_DEPENDENT_METRICS = ("error", "error_spread", "mae")
_MIN_PROBABILITY = 1e-15
_BATCH_SIZE = 100


def error(predictions: np.ndarray, targets: np.ndarray, *_: object) -> float:
    """Return the misclassification rate, or the RMSE of a regression."""
    if predictions.ndim > targets.ndim:
        return float(np.mean(predictions.argmax(axis=1) != targets))
    return float(np.sqrt(np.mean((predictions - targets) ** 2)))


def error_spread(predictions: np.ndarray, targets: np.ndarray, *_: object) -> float:
    """Return the standard deviation of the error over batches, which interleave since rows may be sorted by class."""
    batch_count = min(len(targets), max(2, len(targets) // _BATCH_SIZE))
    return float(
        np.std([error(predictions[start::batch_count], targets[start::batch_count]) for start in range(batch_count)])
    )


def mae(predictions: np.ndarray, targets: np.ndarray, *_: object) -> float:
    """Return the mean absolute error."""
    return float(np.mean(np.abs(predictions - targets)))


def balanced_error(predictions: np.ndarray, targets: np.ndarray, *_: object) -> float:
    """Return the mean of the per-class misclassification rates."""
    class_indices = np.unique(targets, return_inverse=True)[1]
    return float(
        np.mean(np.bincount(class_indices, predictions.argmax(axis=1) != targets) / np.bincount(class_indices))
    )


def log_loss(predictions: np.ndarray, targets: np.ndarray, *_: object) -> float:
    """Return the mean negative log probability of the target class."""
    target_probabilities = predictions[np.arange(len(targets)), targets] * (targets >= 0)
    return float(-np.mean(np.log(np.maximum(target_probabilities, _MIN_PROBABILITY))))


def auc_error(predictions: np.ndarray, targets: np.ndarray, *_: object) -> float:
    """Return 1 - AUC, by the Mann-Whitney statistic: one-vs-rest, averaged over the classes in `targets`."""
    areas = []
    for label in np.unique(targets[targets >= 0]):
        positives, negatives = predictions[targets == label, label], np.sort(predictions[targets != label, label])
        if len(negatives):
            areas.append(
                (negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")).mean()
                / 2
                / len(negatives)
            )
    return 1 - float(np.mean(areas or 0.5))
