"""The torch modules that NEAT evolves: a plain network, and HyperNEAT's, which generates a substrate's weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.errors import InputError
from neuroevo.encodings.layers.base import to_image_shape
from neuroevo.methods.neat.links import (
    ABS,
    GAUSSIAN,
    LINEAR,
    SIGMOID,
    SIGMOID_SLOPE,
    SINE,
    compute_node_indices,
    create_minimal_keys,
)

type TensorFunction = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[int, TensorFunction] = {
    SIGMOID: lambda values: (SIGMOID_SLOPE * values).sigmoid(),
    SINE: torch.sin,
    GAUSSIAN: lambda values: (-values * values).exp(),
    ABS: torch.abs,
    LINEAR: lambda values: values,
}
_EXPRESSION_THRESHOLD = 0.2  #: A CPPN output of a smaller magnitude gives a substrate weight of zero.
_MAX_SUBSTRATE_WEIGHT = 3.0


class Neat(nn.Module):
    """An acyclic network whose topology `ne.evolve(..., method="neat")` evolves. It starts without hidden nodes.

    Loading a state dict also loads its topology.

    Args:
        inputs: The number of input features.
        outputs: The number of outputs.
        output: The activation of the outputs.
        activations: The activation of the hidden nodes. With "mixed", each has one of five, which makes the network a
            compositional pattern-producing network (CPPN).

    Raises:
        InputError: A count is below 1, or an activation is unknown.
    """

    links: Tensor  #: The sorted link keys; see `links.py`.
    sources: Tensor
    targets: Tensor
    codes: Tensor  #: Each hidden node's activation.

    def __init__(
        self,
        inputs: int,
        outputs: int,
        output: Literal["identity", "sigmoid"] = "identity",
        activations: Literal["sigmoid", "mixed"] = "sigmoid",
    ) -> None:
        super().__init__()
        if min(inputs, outputs) < 1 or output not in ("identity", "sigmoid") or activations not in ("sigmoid", "mixed"):
            raise InputError(
                "Neat requires inputs >= 1, outputs >= 1, output 'identity' or 'sigmoid', and activations 'sigmoid' or "
                f"'mixed'; got {inputs}, {outputs}, {output!r} and {activations!r}."
            )
        self.inputs, self.outputs = inputs, outputs
        self.squashes, self.mixed = output == "sigmoid", activations == "mixed"
        self.weight = nn.Parameter(torch.empty(0))
        keys = create_minimal_keys(inputs, outputs)
        self.set_links(keys, torch.randn(len(keys)) / math.sqrt(inputs + 1))

    def set_links(self, keys: np.ndarray, weights: np.ndarray | Tensor) -> None:
        """Replace the topology and the weights by the links with these sorted `keys`."""
        sources, targets, activations = compute_node_indices(keys, self.inputs, self.mixed)
        first_hidden_index, device = self.inputs + 1, self.weight.device
        self.hidden, self.kinds = len(activations), sorted(set(activations.tolist()))
        depths = [0] * first_hidden_index + [1] * (self.hidden + self.outputs)
        is_from_hidden = sources >= first_hidden_index
        for source, target in zip(sources[is_from_hidden].tolist(), targets[is_from_hidden].tolist(), strict=True):
            depths[target] = max(depths[target], depths[source] + 1)
        self.depth = max(depths) - 1
        self.weight = nn.Parameter(torch.as_tensor(weights).to(self.weight, copy=True).view(-1, 1))
        buffers = {"links": keys, "sources": sources, "targets": targets - first_hidden_index, "codes": activations}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, device=device), persistent=name == "links")

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs for a batch of inputs."""
        return self.forward_with_graph(self.evaluate_graph, inputs)

    def forward_with_graph(self, evaluate_graph: TensorFunction, inputs: Tensor) -> Tensor:
        """Run `forward` with another genome's graph, so that one module serves a whole population."""
        outputs = evaluate_graph(inputs.flatten(1)) if inputs.ndim > 1 else evaluate_graph(inputs[None])[0]
        return _ACTIVATIONS[SIGMOID](outputs) if self.squashes else outputs

    def evaluate_graph(self, inputs: Tensor) -> Tensor:
        """Return the output nodes' pre-activations. Each iteration updates all nodes, and finalizes one more layer."""
        first_hidden_index, hidden_count = self.inputs + 1, self.hidden
        matrix = self.weight.new_zeros(first_hidden_index + hidden_count, hidden_count + self.outputs)
        matrix = matrix.index_put((self.sources, self.targets), self.weight[:, 0])
        pre_activations = input_terms = torch.addmm(matrix[self.inputs], inputs.to(matrix.dtype), matrix[: self.inputs])
        for _ in range(self.depth):
            values = _ACTIVATIONS[self.kinds[0]](pre_activations[:, :hidden_count])
            for code in self.kinds[1:]:
                values = torch.where(self.codes == code, _ACTIVATIONS[code](pre_activations[:, :hidden_count]), values)
            pre_activations = torch.addmm(input_terms, values, matrix[first_hidden_index:])
        return pre_activations[:, hidden_count:]

    def get_costs(self) -> dict[str, float]:
        """Return the parameter and FLOP counts of the current topology."""
        return {"params": len(self.links), "flops": 2 * len(self.links)}

    def describe(self) -> str:
        """Return the node and link counts of the current topology."""
        details = f"{len(self.links)} links, {'mixed' if self.mixed else 'sigmoid'}"
        hidden_label = [f"{self.hidden} hidden"] if self.hidden else []
        return " > ".join([str(self.inputs), *hidden_label, f"{self.outputs} ({details})"])

    def extra_repr(self) -> str:
        """Return the description, for `repr`."""
        return self.describe()

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *arguments: Any) -> None:
        self.set_links(state_dict[f"{prefix}links"].cpu().numpy(), state_dict[f"{prefix}weight"])
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class HyperNeat(Neat):
    """A network of one hidden layer whose weights an evolved CPPN computes from the coordinates of two units.

    The substrate is a grid of inputs, a hidden grid and a ring of outputs, so it takes images of any resolution. The
    CPPN has an output for each input channel, one for the output layer's weights, and one for the biases.

    Args:
        shape: The shape of one input: (channels, height, width), or (features,).
        outputs: The number of outputs.
        side: The side length of the hidden grid.
    """

    def __init__(self, shape: Sequence[int], outputs: int, side: int = 5) -> None:
        self.shape, self.answers, self.side = to_image_shape(tuple(shape)), outputs, side
        super().__init__(4, self.shape[0] + 2, activations="mixed")

    def forward_with_graph(self, evaluate_graph: TensorFunction, inputs: Tensor) -> Tensor:
        """Return the outputs of the substrate that the CPPN `evaluate_graph` generates."""
        images = inputs if inputs.ndim == 4 else inputs[:, None, None]
        hidden_weights, output_weights, biases = self.generate_substrate(evaluate_graph, *images.shape[2:])
        hidden_count = len(output_weights)
        # Dividing by the input count makes the pre-activations independent of the resolution.
        scale = math.prod(self.shape) ** 0.5 / len(hidden_weights) / _MAX_SUBSTRATE_WEIGHT
        pixels = images.flatten(1).to(hidden_weights.dtype)
        hidden = torch.addmm(biases[:hidden_count], pixels, hidden_weights, alpha=scale).tanh()
        return torch.addmm(biases[hidden_count:], hidden, output_weights, alpha=1 / self.side)

    def generate_substrate(self, cppn: TensorFunction, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weight matrices (input, hidden) and (hidden, output), and the biases of both layers."""
        input_points, hidden_points = self._create_grid(height, width), self._create_grid(self.side, self.side)
        angles = torch.arange(self.answers).to(hidden_points) * (math.tau / self.answers)
        output_points = torch.stack([angles.cos(), angles.sin()], 1)
        queries = [
            _concatenate_pairs(input_points, hidden_points),
            _concatenate_pairs(hidden_points, output_points),
            _concatenate_pairs(output_points[:1] * 0, torch.cat([hidden_points, output_points])),  # From the origin.
        ]
        values = cppn(torch.cat(queries)).tanh()
        scale = _MAX_SUBSTRATE_WEIGHT / (1 - _EXPRESSION_THRESHOLD)
        weights = values.sign() * (values.abs() - _EXPRESSION_THRESHOLD).clamp(min=0) * scale
        hidden_weights, output_weights, biases = weights.split([len(query) for query in queries])
        return (
            hidden_weights[:, :-2].T.reshape(-1, len(hidden_points)),
            output_weights[:, -2].reshape(len(hidden_points), -1),
            biases[:, -1],
        )

    def get_costs(self) -> dict[str, float]:
        """Return the CPPN's parameter count, and the FLOP count of generating and applying the substrate."""
        substrate_size = self.side**2 * (math.prod(self.shape) + self.answers)
        return {"params": len(self.links), "flops": 2 * substrate_size * (1 + len(self.links))}

    def describe(self) -> str:
        """Return the substrate's layer sizes and the CPPN's size."""
        layers = f"{'x'.join(map(str, self.shape))} > {self.side}x{self.side} > {self.answers}"
        return f"{layers} (painted by a CPPN of {self.hidden} hidden nodes and {len(self.links)} links)"

    def _create_grid(self, height: int, width: int) -> Tensor:
        """Return the (y, x) coordinates of a grid that spans -1 to 1, in row-major order."""
        y, x = ((2 * torch.arange(n).to(self.weight)[:, None] - n + 1) / max(n - 1, 1) for n in (height, width))
        return _concatenate_pairs(y, x)


def _concatenate_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Return the Cartesian product of the rows of `first` and `second`."""
    expanded = [first[:, None].expand(-1, len(second), -1), second[None].expand(len(first), -1, -1)]
    return torch.cat(expanded, 2).flatten(0, 1)
