"""The built-in loss functions, by name.

Each takes outputs of shape (..., example, unit) and keeps the leading axes, so one call can score a whole population.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from neuroevo.core.errors import InputError

#: A key of `LOSSES`, or a function that maps one network's outputs and the targets to a scalar.
Loss = str | Callable[[Tensor, Tensor], Tensor]


def _compute_cross_entropy(outputs: Tensor, y: Tensor) -> Tensor:
    target_logits = outputs.gather(-1, y.expand(*outputs.shape[:-1], 1))
    return (outputs.logsumexp(-1, keepdim=True) - target_logits).mean((-2, -1))


def _compute_error_rate(outputs: Tensor, y: Tensor) -> Tensor:
    max_logits, predictions = outputs.max(-1, keepdim=True)
    # The second term makes the result NaN if any output is NaN.
    return (predictions != y).to(outputs.dtype).mean((-2, -1)) + 0 * max_logits.sum((-2, -1))


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": lambda outputs, y: (outputs - y).square().mean((-2, -1)),
    "mae": lambda outputs, y: (outputs - y).abs().mean((-2, -1)),
    "bce": lambda outputs, y: (functional.softplus(outputs) - y * outputs).mean((-2, -1)),
    "cross-entropy": _compute_cross_entropy,
    "error": _compute_error_rate,
}
CLASSIFICATION_LOSSES = ("cross-entropy", "error")  #: The losses whose targets are class indices.


def flatten_examples(values: Tensor) -> Tensor:
    """Reshape to one row per example, so that outputs of shape (n, 1) never broadcast against targets of shape (n,)."""
    return values.reshape(len(values), -1)


def compute_loss(loss: Loss, outputs: Tensor, y: Tensor) -> Tensor:
    """Return one network's loss as a scalar tensor. Raise ValueError if a user's function returns several values."""
    if isinstance(loss, str):
        return LOSSES[loss](flatten_examples(outputs), flatten_examples(y))
    result = loss(outputs, y)
    value = torch.as_tensor(result, dtype=None if isinstance(result, Tensor) else torch.float64, device=y.device)
    if value.numel() != 1:
        raise InputError(f"The loss must return one number for all rows, not a tensor of shape {tuple(value.shape)}.")
    return value.reshape(())
