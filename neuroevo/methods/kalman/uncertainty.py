"""The variance of a network's predictions under a Kalman filter's posterior over its weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from neuroevo.kernels.layout import ParameterLayout

_FINITE_DIFFERENCE_STEP = 0.01  #: A small step gives the variance to first order, as the filters assume.


def compute_predictive_variances(module: nn.Module, state: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """Return each output's variance including the noise, on the CPU, from the `state` that `KalmanTrainer` stored."""
    return compute_output_variances(module, state["offsets"], inputs).cpu() + state["noise"]


@torch.no_grad()
def compute_output_variances(module: nn.Module, weight_offsets: Tensor, inputs: Tensor) -> Tensor:
    """Return each output's variance due to the weights. Each row of `weight_offsets` is a sample minus their mean."""
    parameters = {name: weights for name, weights in module.named_parameters() if weights.requires_grad}
    layout, outputs = ParameterLayout(tuple(tuple(weights.shape) for weights in parameters.values())), module(inputs)
    sum_of_squares = torch.zeros_like(outputs)
    for offset in weight_offsets.to(outputs):
        perturbed = {
            name: weights + _FINITE_DIFFERENCE_STEP * direction
            for (name, weights), direction in zip(parameters.items(), layout.split_parameters(offset), strict=True)
        }
        perturbed_outputs = torch.func.functional_call(module, perturbed, inputs)
        sum_of_squares += ((perturbed_outputs - outputs) / _FINITE_DIFFERENCE_STEP) ** 2
    return sum_of_squares / len(weight_offsets)
