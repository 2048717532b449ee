"""A node of a DAG network: its operation, label, output shape and cost."""

import math
from dataclasses import dataclass
from typing import Literal

from neuroevo.encodings.layers.base import LayerContext, LayerSpec, Shape, get_layer

_SHORT_NAMES = {"separable": "sep", "max": "maxpool", "mean": "meanpool"}


@dataclass(frozen=True)
class Node:
    """Sums the outputs of its sources and applies `operation`. Batch norm and ReLU follow an operation with weights.

    "max" and "mean" pool over a window, "average" is global average pooling, and "sum" is the identity.
    """

    operation: Literal["conv", "separable", "max", "mean", "average", "dense", "sum"]
    width: int = 0  #: The number of output channels or units. 0 keeps the input's channel count.
    kernel: int = 1
    stride: int = 1
    sources: tuple[int, ...] = ()  #: 0 is the network's input, and 1 the first node. Empty means the previous node.
    normal_init: tuple[float, float] | None = (
        None  #: The mean and std of the initial weights. None means Xavier uniform.
    )
    name: str = ""  #: Weight inheritance matches nodes by this name, or by index if it is empty.

    def format_label(self) -> str:
        """Return the node's label in architecture descriptions, such as "conv3/2 64"."""
        if self.operation in ("dense", "average", "sum"):
            return str(self.width or self.operation)
        stride = f"/{self.stride}" if self.stride > 1 else ""
        width = f" {self.width}" if self.width else ""
        return f"{_SHORT_NAMES.get(self.operation, self.operation)}{self.kernel}{stride}{width}"

    def infer_spec(self, input_shape: Shape) -> LayerSpec:
        """Return the node's shapes and costs. Windows are padded, so every input shape is valid."""
        if self.operation == "dense":
            return get_layer("dense").infer_spec({"width": self.width}, (math.prod(input_shape),), LayerContext())
        width = self.width or input_shape[0]
        if self.operation in ("conv", "separable"):
            genes = {"width": width, "kernel": self.kernel, "stride": self.stride}
            return get_layer(self.operation).infer_spec(genes, input_shape, LayerContext())
        sides = (1, 1) if self.operation == "average" else tuple(-(-side // self.stride) for side in input_shape[1:])
        return LayerSpec("pool", input_shape, (width, *sides), kernel=self.kernel, stride=self.stride)
