"""The `Layer` interface that each kind of layer implements, and the `LayerSpec` that describes one layer instance."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.records import Genome
from neuroevo.core.registry import resolve_entry
from neuroevo.encodings.genes import GeneSet

if TYPE_CHECKING:
    from torch import nn

#: The shape of one example, without the batch axis: (features,) or (channels, height, width).
Shape = tuple[int, ...]


class LayerContext(NamedTuple):
    """The network-wide settings that apply to one layer. The defaults leave the layer's input unchanged."""

    grid: int = 0  #: The maximum side to which a dense layer averages feature maps; 0 for no averaging.
    activation: str | None = None  #: Applied to the input, after `norm`.
    norm: str = "none"  #: Applied to the input: "none", "batch" or "layer".
    dropout: float = 0.0


class LayerSpec(NamedTuple):
    """One layer of a network, with its shapes and exact costs for a given input shape."""

    kind: str
    input_shape: Shape
    output_shape: Shape
    weight_count: int = 0  #: Multiplicative weights only: biases and normalization parameters are excluded.
    context: LayerContext = LayerContext()
    kernel: int = 1
    stride: int = 1
    bias_count: int = 0
    pooling_window: tuple[int, int] = (1, 1)  #: Feature maps are averaged over this window before they are flattened.
    #: Set by a layer whose modules or label depend on genes other than `width`, `kernel` and `stride`.
    genes: Genome = {}  # noqa: RUF012

    @property
    def layer(self) -> Layer:
        """The implementation of `kind`."""
        return get_layer(self.kind)

    @property
    def param_count(self) -> int:
        """The number of trainable parameters, including those of the input normalization."""
        return self.weight_count + self.bias_count + (0 if self.context.norm == "none" else 2 * self.input_shape[0])

    @property
    def flop_count(self) -> int:
        """The FLOPs of a forward pass on one example: a multiply and an add per weight and output position."""
        return 2 * self.weight_count * math.prod(self.output_shape[1:])

    @property
    def flat_input_size(self) -> int:
        """The length of the input after it is averaged over `pooling_window` and flattened."""
        return compute_flat_size(self.input_shape, self.pooling_window)

    @property
    def is_packable(self) -> bool:
        """Whether the batched MLP kernel can train this layer. The kernel has no normalization."""
        return self.context.norm == "none" and get_layer(self.kind).supports_packing


class Layer(ABC):
    """One kind of layer: its genes, shapes and costs, label, torch modules, and rules for repair and inheritance.

    A subclass is stateless, and imports torch only inside `build_modules`, because the driver plans without torch.
    Mutation treats two gene names specially: `width` is rescaled, and `stride` is 1 in a layer inserted after one
    with a width. A mutation that changes a layer's kind keeps the genes, so genes of one name must have one type.
    """

    genes_type: ClassVar[type[GeneSet]] = GeneSet  #: The schema of this kind's entry under [layers].
    is_flat: ClassVar[bool] = False  #: Whether the output is a vector. Such layers follow all those on feature maps.
    has_weights: ClassVar[bool] = True  #: If not, the layer's input is neither normalized nor activated.
    #: Whether the block adds its input to its output. Its last module is then initialized to zero.
    is_residual: ClassVar[bool] = False
    #: Whether all its parameters are in one `nn.Linear` named "linear", as the batched MLP kernel requires.
    supports_packing: ClassVar[bool] = False

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @abstractmethod
    def infer_spec(self, genes: Genome, input_shape: Shape, context: LayerContext) -> LayerSpec:
        """Return the shapes and costs of a layer with `genes` that receives `input_shape`."""

    @abstractmethod
    def format_labels(self, spec: LayerSpec) -> list[str]:
        """Return the layer's items in an architecture description, such as ["conv3 16"]."""

    @abstractmethod
    def build_modules(self, spec: LayerSpec) -> dict[str, nn.Module]:
        """Return the modules that follow the normalization and activation, in order. Names are checkpoint keys."""

    def get_stride(self, genes: Genome) -> int:
        """Return the factor by which the layer divides each side of a feature map."""
        return genes.get("stride", 1)

    def is_redundant(self, max_input_side: int, follows_hidden_layer: bool) -> bool:
        """Return whether repair should remove the layer from a genome.

        `follows_hidden_layer` says whether an earlier layer with the same `is_flat` has a `width` gene. Without one,
        a residual layer has no hidden features to add to.
        """
        return self.is_residual and not follows_hidden_layer

    def can_inherit(self, tensor_name: str, spec: LayerSpec, parent_spec: LayerSpec) -> bool:
        """Return whether a tensor of the block, such as "conv.weight", may be copied from a parent of the same kind."""
        return True


@cache
def get_layer(kind: str) -> Layer:
    """Return the `Layer` registered as `kind`, importing its module on first use."""
    return resolve_entry("layer", kind)(kind)


def get_layer_kinds() -> tuple[str, ...]:
    """Return the registered kinds of layer. Seeded searches depend on their order."""
    return tuple(REGISTRY["layer"])


def to_image_shape(shape: Shape) -> Shape:
    """Return `shape` as (channels, height, width). A table's row becomes a one-channel image of height 1."""
    return (1,) * (3 - len(shape)) + shape


def downsample_sides(shape: Shape, factor: int) -> tuple[int, int]:
    """Return the height and width of feature maps of `shape`, each divided by `factor` and rounded up."""
    return -(-shape[1] // factor), -(-shape[2] // factor)


def compute_flat_size(shape: Shape, pooling_window: tuple[int, int]) -> int:
    """Return the number of values in a tensor of `shape` after its feature maps are averaged over `pooling_window`."""
    if pooling_window == (1, 1):
        return math.prod(shape)
    return shape[0] * -(-shape[1] // pooling_window[0]) * -(-shape[2] // pooling_window[1])
