"""The 2-D convolution layers: full and depthwise separable."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from neuroevo.core.records import Genome
from neuroevo.encodings.genes import CategoricalGene, GeneSet, PositiveIntRangeGene, define_default_choice
from neuroevo.encodings.layers.base import Layer, LayerContext, LayerSpec, Shape, downsample_sides

if TYPE_CHECKING:
    from torch import nn

KernelSize = Literal[1, 3, 5, 7, 9, 11]


class ConvGenes(GeneSet):
    """The genes of a convolution: its number of output channels, kernel size and stride."""

    width: PositiveIntRangeGene
    kernel: CategoricalGene[KernelSize] = define_default_choice(3)
    stride: CategoricalGene[Literal[1, 2, 3, 4]] = define_default_choice(1)


class ConvLayer(Layer):
    """A convolution that is padded so that only its stride shrinks the feature maps.

    It has no bias, because batch normalization follows it.
    """

    genes_type: ClassVar[type[GeneSet]] = ConvGenes
    label_prefix: ClassVar[str] = "conv"

    def infer_spec(self, genes: Genome, input_shape: Shape, context: LayerContext) -> LayerSpec:
        width, kernel, stride = genes["width"], genes["kernel"], genes["stride"]
        output_shape = (width, *downsample_sides(input_shape, stride))
        weight_count = self._count_weights(input_shape[0], width, kernel)
        return LayerSpec(self.kind, input_shape, output_shape, weight_count, context, kernel, stride)

    def format_labels(self, spec: LayerSpec) -> list[str]:
        stride_suffix = f"/{spec.stride}" if spec.stride > 1 else ""
        return [f"{self.label_prefix}{spec.kernel}{stride_suffix} {spec.output_shape[0]}"]

    def build_modules(self, spec: LayerSpec) -> dict[str, nn.Module]:
        return {"conv": _build_padded_conv(spec, spec.output_shape[0])}

    def _count_weights(self, in_channels: int, out_channels: int, kernel: int) -> int:
        return in_channels * kernel**2 * out_channels


class SeparableConvLayer(ConvLayer):
    """A depthwise convolution followed by a 1x1 convolution."""

    label_prefix = "sep"

    def build_modules(self, spec: LayerSpec) -> dict[str, nn.Module]:
        from torch import nn

        in_channels = spec.input_shape[0]
        return {
            "depthwise": _build_padded_conv(spec, in_channels, groups=in_channels),
            "conv": nn.Conv2d(in_channels, spec.output_shape[0], 1, bias=False),
        }

    def _count_weights(self, in_channels: int, out_channels: int, kernel: int) -> int:
        return in_channels * (kernel**2 + out_channels)


def _build_padded_conv(spec: LayerSpec, out_channels: int, groups: int = 1) -> nn.Conv2d:
    from torch import nn

    padding = spec.kernel // 2
    return nn.Conv2d(spec.input_shape[0], out_channels, spec.kernel, spec.stride, padding, groups=groups, bias=False)
