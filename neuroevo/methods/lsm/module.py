"""The torch module of a liquid state machine. It is simulated on the CPU, and its liquids have no gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.records import Genome
from neuroevo.kernels.numpy_conversion import to_float32_array
from neuroevo.methods.lsm.kernels import count_spikes
from neuroevo.methods.lsm.projection import Projection

_FEEDFORWARD_GAIN, _RECURRENT_GAIN = 2.0, 0.8
_SATURATING_INPUT = 3.0  #: An input of this many standard deviations fires at every step.


class LsmModule(nn.Module):
    """Rate-coded inputs, fixed random spiking reservoirs (liquids), and a linear readout of their firing rates.

    The links are in compressed sparse row form: `starts` has each source's offset into `targets` and `weights`.
    """

    export_error = "Liquid state machines cannot be exported. `neuroevo predict` and ne.load use them from their run."
    targets: Tensor
    starts: Tensor

    def __init__(
        self, projections: Sequence[Projection], channel_count: int, genome: Genome, output_count: int
    ) -> None:
        super().__init__()
        self.channels, self.neurons, self.steps = channel_count, genome["neurons"], genome["steps"]
        sources, targets, weights = map(torch.cat, zip(*map(_sample_links, projections), strict=True))
        sources, order = sources.sort(stable=True)
        self.register_buffer("starts", torch.searchsorted(sources, torch.arange(channel_count + self.neurons + 1)))
        self.register_buffer("targets", targets[order].int())
        self.weights = nn.Parameter(weights[order, None], requires_grad=False)
        self.readout = nn.Linear(self.neurons + 1, output_count, bias=False)

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return each neuron's spikes per step, and a last column of ones for the bias."""
        scaled = inputs.flatten(1) / _SATURATING_INPUT
        channel_inputs = scaled if scaled.shape[1] == self.channels else torch.cat([scaled, -scaled], 1)
        rates, unit_count = to_float32_array(channel_inputs.clamp(0, 1)), self.channels + self.neurons
        offsets, targets = self.starts.cpu().numpy(), self.targets.cpu().numpy()
        # The kernel does not check bounds, and these indices may come from an untrusted weights file.
        if not (
            0 <= offsets.min() <= offsets.max() <= len(targets) and 0 <= targets.min() <= targets.max() < unit_count
        ):
            raise ValueError("The liquid state machine's `starts` or `targets` has an index out of range.")
        scratch, weights = np.empty((2, unit_count), np.float32), to_float32_array(self.weights[:, 0])
        spike_counts = np.zeros((len(rates), self.neurons + 1), np.float32)
        count_spikes(rates, offsets.view("u8"), targets.view("u4"), weights, self.steps, scratch, spike_counts)
        spike_counts[:, -1] = self.steps
        return torch.from_numpy(spike_counts / self.steps).to(inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the readout of the firing rates."""
        return self.readout(self.compute_features(inputs))


def _sample_links(projection: Projection) -> tuple[Tensor, Tensor, Tensor]:
    """Return the source, target and weight of each of a projection's random links."""
    sources, targets, out_degree, excitatory_fraction = projection
    link_targets = torch.rand(len(sources), len(targets)).topk(out_degree).indices.sort().values + targets.start
    fan_in = max(1, len(sources) * out_degree / len(targets))
    if excitatory_fraction is None:
        weights = torch.randn(link_targets.shape) * _FEEDFORWARD_GAIN / fan_in**0.5
    else:  # A neuron is either excitatory or inhibitory, and inhibition is scaled to balance excitation.
        inhibitory_scale = -excitatory_fraction / max(1 - excitatory_fraction, 0.05)
        scales = torch.where(torch.rand(len(sources), 1) < excitatory_fraction, 1, inhibitory_scale)
        weights = torch.rand(link_targets.shape) * scales * _RECURRENT_GAIN / fan_in**0.5
    link_sources = torch.arange(sources.start, sources.stop).repeat_interleave(out_degree)
    return link_sources, link_targets.flatten(), weights.flatten()
