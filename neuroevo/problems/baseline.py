"""Compares a supervised run's best model with a constant prediction."""

from collections.abc import Mapping, Sequence

import numpy as np

from neuroevo.core.evaluation import TestScores
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial
from neuroevo.data import metrics
from neuroevo.data.task import SupervisedTask

_MIN_IMPROVEMENT = 0.01  # Relative to the constant's loss.


def check_baseline(
    front: Sequence[CompletedTrial],
    test_scores: Mapping[int, TestScores],
    objectives: ObjectiveSet,
    task: SupervisedTask,
) -> str | None:
    """Return a message if the best model does not beat a constant on the validation rows, or on the test rows."""
    best = min(front, key=lambda completed: completed.loss)
    name = (
        objectives.primary
        if objectives.primary in (*metrics.CLASSIFICATION_METRICS, *metrics.REGRESSION_METRICS)
        else "error"
    )
    for split, scores in (("val", best.values), ("test", test_scores.get(best.id, {}))):
        if name not in scores:
            continue
        baseline = _score_constant(task, name, split)
        upper_bound = scores[f"{name}_high" if f"{name}_high" in scores else name]
        if upper_bound >= (1 - _MIN_IMPROVEMENT) * baseline:
            constant = "the majority class" if task.class_count else f"the {'median' if name == 'mae' else 'mean'}"
            interval = f" (95% interval up to {upper_bound:.4g})" if upper_bound > scores[name] else ""
            advice = " If the rarer classes matter, use --objectives balanced_error,params."
            return (
                f"The best model is {'not clearly' if interval and scores[name] < baseline else 'no'} better than a "
                f"constant: its {split}_{name} is {scores[name]:.4g}{interval}, and always predicting {constant} "
                f"gives {baseline:.4g}.{advice if name == 'error' and _is_imbalanced(task) else ''}"
            )
    return None


def _is_imbalanced(task: SupervisedTask) -> bool:
    return bool(task.class_count) and task.majority_fraction > 2 / 3


def _score_constant(task: SupervisedTask, name: str, split: str) -> float:
    y = task.splits["train"].y
    if task.class_count:
        output = np.log(np.bincount(y, minlength=task.class_count))
    else:
        output = np.median(y, axis=0) if name == "mae" else y.mean(axis=0)
    outputs = np.broadcast_to(output, (len(task.splits[split]), task.output_count))
    return task.compute_scores({name: getattr(metrics, name)}, outputs, split)[name]
