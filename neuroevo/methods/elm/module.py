"""The torch module of an extreme learning machine."""

from torch import Tensor, nn

from neuroevo.core.records import Genome
from neuroevo.kernels.layout import ACTIVATIONS


class ElmModule(nn.Module):
    """A random hidden layer and a linear readout.

    The hidden weights are uniform, and scaled so that a pre-activation has a standard deviation of `gain`.
    """

    def __init__(self, input_count: int, output_count: int, genome: Genome) -> None:
        super().__init__()
        self.activation, self.gain = genome["activation"], genome["gain"]
        self.hidden = nn.Linear(input_count, genome["units"], bias=self.activation != "similarity")
        for parameter in self.hidden.parameters():
            bound = self.gain * ((3 / input_count) ** 0.5 if parameter.ndim > 1 else 1)
            nn.init.uniform_(parameter, -bound, bound)
        self.readout = nn.Linear(genome["units"], output_count, bias=False)

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return the hidden activations. With "similarity", a unit's weights are the center of its Gaussian."""
        inputs = inputs.flatten(1)
        pre_activations = self.hidden(inputs)
        if self.activation != "similarity":
            return ACTIVATIONS[self.activation](pre_activations)
        squared_distances = (
            inputs.square().sum(1, keepdim=True) - 2 * pre_activations + self.hidden.weight.square().sum(1)
        )
        return (squared_distances * (-(self.gain**2) / (2 * inputs.shape[1]))).exp()

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the readout of the hidden activations."""
        return self.readout(self.compute_features(inputs))
