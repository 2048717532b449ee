"""The torch module of a DAG encoding."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from neuroevo.encodings.dag_node import Node
from neuroevo.encodings.layers.base import LayerSpec


class DagModule(nn.Module):
    """Evaluates `nodes` in order, then a linear output layer. `specs` has one entry per node and one for that layer."""

    def __init__(self, nodes: Sequence[Node], specs: Sequence[LayerSpec]) -> None:
        super().__init__()
        self.sources = [node.sources or (index,) for index, node in enumerate(nodes)]
        self.nodes = nn.ModuleDict(
            {
                f"{node.name or index}_{node.operation}": _build_block(node, spec)
                for index, (node, spec) in enumerate(zip(nodes, specs, strict=False))
            }
        )
        self.output = nn.Sequential(nn.Flatten(), nn.Linear(specs[-1].flat_input_size, specs[-1].output_shape[0]))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs for a batch of images. A tabular row is treated as a one-channel image of height 1."""
        values = [inputs if inputs.ndim == 4 else inputs[:, None, None]]
        for block, sources in zip(self.nodes.values(), self.sources, strict=True):
            values.append(block(reduce(torch.add, (values[source] for source in sources))))
        return self.output(values[-1])


def _build_block(node: Node, spec: LayerSpec) -> nn.Module:
    channels, width, kernel, stride = spec.input_shape[0], spec.output_shape[0], node.kernel, node.stride
    padding, end_padding = (kernel - 1) // 2, kernel // 2
    # Torch pads symmetrically, so an even kernel needs one more row and column.
    extra_pad: list[nn.Module] = [nn.ZeroPad2d((0, 1, 0, 1))] if end_padding > padding else []
    match node.operation:
        case "sum":
            return nn.Identity()
        case "average":
            return nn.AdaptiveAvgPool2d(1)
        case "max" | "mean":
            needs_extra_pad = any((side - 1) % stride < end_padding - padding for side in spec.input_shape[1:])
            if node.operation == "max":
                return nn.Sequential(*extra_pad * needs_extra_pad, nn.MaxPool2d(kernel, stride, padding))
            # CUDA's gradient of a padded AvgPool2d is wrong for channels-last input (pytorch/pytorch#188344).
            end = end_padding if needs_extra_pad else padding
            return nn.Sequential(nn.ZeroPad2d((padding, end, padding, end)), nn.AvgPool2d(kernel, stride))
        case "dense":
            layers = [nn.Flatten(), nn.Linear(spec.flat_input_size, width), nn.BatchNorm1d(width)]
        case "conv":
            convolution = nn.Conv2d(channels, width, kernel, stride, padding, bias=False)
            layers = [*extra_pad, convolution, nn.BatchNorm2d(width)]
        case "separable":
            depthwise = nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels, bias=False)
            layers = [*extra_pad, depthwise, nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)]
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            if node.normal_init:
                nn.init.normal_(layer.weight, *node.normal_init)
            else:
                nn.init.xavier_uniform_(layer.weight)
    return nn.Sequential(*layers, nn.ReLU())
