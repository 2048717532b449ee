"""The torch module of a time-to-first-spike network. It is simulated on the CPU, and has no gradients."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.kernels.numpy_conversion import to_float32_array
from neuroevo.methods.snn.kernels import simulate_layer

_MAX_INPUT, _DELAY_SCALE = 3.0, 4.0
_MAX_SPIKE_TIME, _TIME_PER_OUTPUT_UNIT = 30.0, 2.0


class SnnModule(nn.Module):
    """Layers of neurons that fire at most once, with a weight and a delay per synapse (Jin et al. 2007).

    A larger input fires earlier, and the bias fires at time 0. An output is larger the earlier its neuron fires.
    """

    export_error = "Spiking networks cannot be exported. `neuroevo predict` and ne.load use them from their run."

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        shapes = [(output_count, input_count + 1) for input_count, output_count in itertools.pairwise(widths)]
        self.weights = nn.ParameterList((2 + 2 * torch.randn(shape)) / shape[1] for shape in shapes)
        self.delays = nn.ParameterList(torch.rand(row_count * column_count) / 2 for row_count, column_count in shapes)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return a score for each output neuron, which decreases with its spike time."""
        times = _MAX_INPUT - to_float32_array(inputs.flatten(1)).clip(-_MAX_INPUT, _MAX_INPUT)
        for weights, delay_parameters in zip(self.weights, self.delays, strict=True):
            times = np.column_stack([times, np.zeros(len(times), np.float32)])
            delays = _DELAY_SCALE * np.abs(to_float32_array(delay_parameters)).reshape(weights.shape)
            times, peaks = simulate_layer(times, to_float32_array(weights), delays)
        # A silent neuron counts as later the lower its peak is, so that the loss has no plateau there.
        times = np.minimum(times, _MAX_SPIKE_TIME + 1 - peaks)
        return torch.from_numpy((_MAX_SPIKE_TIME / 3 - times) / _TIME_PER_OUTPUT_UNIT).to(inputs)
