"""A model's error interval, confusion matrix or residuals, and input attributions. No output contains a data row."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.data.task import DIAGNOSTIC_SAMPLE_SIZES, SupervisedTask
from neuroevo.encodings.tabular.modules import InputLayer
from neuroevo.kernels.device_data import DeviceData

_MAX_CONFUSION_CELLS = 400
_RESIDUAL_BIN_COUNT = 30
_MAX_SALIENCY_SIDE = 16  # The maximum height and width of the pooled saliency map.
_MAX_ATTRIBUTED_COLUMNS = 30
_Z_95 = 1.96  # The 97.5% quantile of the standard normal distribution.


def compute_error_interval(
    predictions: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
) -> dict[str, float]:
    """Return the 95% confidence interval of the error, as `error_low` and `error_high`.

    It is the Wilson interval of a misclassification rate, or for an RMSE, the normal interval of the log of the MSE.
    `groups` has each row's group ID, from 0; rows of a group may be correlated. The variance is then that of a cluster
    bootstrap. If all rows are in one group, the result is empty.
    """
    if is_classification := predictions.ndim > targets.ndim:
        losses = (predictions.argmax(axis=1) != targets).astype(float)
    else:
        losses = ((predictions - targets) ** 2).reshape(len(targets), -1).mean(axis=1)
    if groups is not None and not groups.any():
        return {}
    effective_row_count, critical_value = (
        (len(targets), _Z_95) if groups is None else _adjust_for_groups(losses, groups)
    )
    mean = losses.mean()
    if is_classification:
        margin = critical_value * math.sqrt(effective_row_count * mean * (1 - mean) + critical_value**2 / 4)
        low, high = (
            (effective_row_count * mean + critical_value**2 / 2 + sign * margin)
            / (effective_row_count + critical_value**2)
            for sign in (-1, 1)
        )
    else:
        margin = critical_value * losses.std() / math.sqrt(max(effective_row_count - 1, 1)) / (mean or 1)
        low, high = (math.sqrt(mean * math.exp(sign * margin)) for sign in (-1, 1))
    return {"error_low": max(float(low), 0), "error_high": float(high)}


def _adjust_for_groups(losses: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return the effective number of independent rows, and Student's 97.5% quantile for the number of groups.

    The variance of a bootstrap over groups has a closed form, so no samples are drawn.
    """
    from scipy.special import stdtrit

    sizes, deviations = np.bincount(groups), np.bincount(groups, losses - losses.mean())
    if not np.ptp(losses):  # Equal losses give no estimate of the correlation within groups, so assume it is 1.
        design_effect = (sizes**2).sum() / len(losses)
    else:
        design_effect = (deviations**2).sum() / (len(losses) * losses.var()) * len(sizes) / (len(sizes) - 1)
    return len(losses) / max(design_effect, 1), float(stdtrit(len(sizes) - 1, 0.975))


def compute_diagnostics(
    module: nn.Module, inputs: DeviceData, predictions: np.ndarray, task: SupervisedTask, split: str
) -> dict[str, object]:
    """Return the JSON that a report shows for a model: its confusion matrix or residuals, and its attributions."""
    targets = task.get_targets(split)
    errors = (
        _compute_confusion(predictions.argmax(axis=1), targets)
        if task.class_count
        else _compute_residual_histograms(predictions, targets)
    )
    return {"split": split, **errors, **_compute_attributions(module, inputs, task)}


def _compute_confusion(predicted_classes: np.ndarray, targets: np.ndarray) -> dict[str, object]:
    """Return (actual, predicted, count) cells: misclassifications first, each in order of descending count."""
    class_count = predicted_classes.max() + 1
    cells, counts = np.unique(targets * class_count + predicted_classes, return_counts=True)
    pairs = np.column_stack(np.divmod(cells, class_count))
    retained_indices = np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))[:_MAX_CONFUSION_CELLS]
    return {"confusion": np.column_stack([pairs, counts])[retained_indices].tolist()}


def _compute_residual_histograms(predictions: np.ndarray, targets: np.ndarray) -> dict[str, object]:
    """Return one histogram per target column. Its bins span the interval from -`reach` to `reach`."""
    residuals = (predictions - targets).reshape(len(targets), -1).T
    histograms = (
        np.histogram(column, _RESIDUAL_BIN_COUNT, (-(bound := np.abs(column).max() or 1), bound))
        for column in residuals
    )
    return {"residuals": [{"counts": counts.tolist(), "reach": float(edges[-1])} for counts, edges in histograms]}


def _compute_attributions(module: nn.Module, inputs: DeviceData, task: SupervisedTask) -> dict[str, object]:
    """Return the first-order change in the outputs when a column or an image patch takes another row's values.

    For images, `saliency` is a map in percent of its maximum. Otherwise, `dependence` has pairs of a column index and
    its fraction of the total attribution, in descending order. The result is empty if the outputs have no gradient.
    """
    indices = np.random.default_rng(0).permutation(len(inputs))[: DIAGNOSTIC_SAMPLE_SIZES[inputs.is_images]]
    x = inputs.get_batch(torch.as_tensor(indices, device=inputs.raw_values.device))
    if inputs.is_images:
        if not (attributions := _compute_value_attributions(module, x, task, [])):
            return {}
        sides = [min(side, _MAX_SALIENCY_SIDE) for side in x.shape[2:]]
        pixel_attributions = attributions[0].sum(1).abs().mean(0, keepdim=True)
        saliency = nn.functional.adaptive_avg_pool2d(pixel_attributions, (sides[0], sides[1]))[0]
        return {"saliency": (100 * saliency / saliency.max().clamp(min=1e-30)).round().int().tolist()}
    if (by_column := compute_column_attributions(module, x, task)) is None:
        return {}
    fractions = by_column / (by_column.sum() or 1)
    top_indices = np.argsort(-fractions)[:_MAX_ATTRIBUTED_COLUMNS]
    return {"dependence": [[int(index), round(float(fractions[index]), 4)] for index in top_indices]}


def compute_column_attributions(module: nn.Module, x: Tensor, task: SupervisedTask) -> np.ndarray | None:
    """Return each column's mean absolute attribution over the rows `x`, or None if the outputs have no gradient.

    The features of an input layer are attributed in place of its inputs, because a threshold has no gradient.
    """
    input_layers = [layer for layer in module.modules() if isinstance(layer, InputLayer)]
    if not (attributions := _compute_value_attributions(module, x, task, input_layers)):
        return None
    columns = [key.column for layer in input_layers for key in layer.keys]
    columns = columns or np.arange(len(task.column_widths)).repeat(task.column_widths).tolist()
    by_column = torch.zeros(len(task.column_widths), len(x), dtype=torch.float64)
    return (
        by_column.index_add_(0, torch.tensor(columns), torch.cat(attributions, 1).T.cpu().double())
        .abs()
        .mean(1)
        .numpy()
    )


@torch.enable_grad()
def _compute_value_attributions(
    module: nn.Module, x: Tensor, task: SupervisedTask, layers: Sequence[nn.Module]
) -> list[Tensor]:
    """Return gradient times difference from the previous row, for the outputs of `layers`, or else for `x`."""
    values = [] if layers else [x := x.detach().requires_grad_()]

    def record_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
        values.append(output.detach().requires_grad_())
        return values[-1]

    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    with ExitStack() as stack, torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext():
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record_output))
        outputs = module.eval().requires_grad_(False)(x)
    attributed_outputs = outputs.amax(1) - outputs.mean(1) if task.class_count else outputs
    if not attributed_outputs.requires_grad:
        return []
    pairs = zip(values, torch.autograd.grad(attributed_outputs.sum(), values, materialize_grads=True), strict=True)
    return [(gradient * (value - value.roll(1, 0))).detach().nan_to_num(0, 0, 0) for value, gradient in pairs]
