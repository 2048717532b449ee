"""The fully connected layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from neuroevo.core.records import Genome
from neuroevo.encodings.genes import GeneSet, PositiveIntRangeGene
from neuroevo.encodings.layers.base import Layer, LayerContext, LayerSpec, Shape, compute_flat_size, downsample_sides

if TYPE_CHECKING:
    from torch import nn

#: The registry name of `DenseLayer`, which is the output layer of every chain.
DENSE_KIND = "dense"


class DenseGenes(GeneSet):
    """The genes of a dense layer: its number of units."""

    width: PositiveIntRangeGene


class DenseLayer(Layer):
    """A linear map with a bias. Feature maps are first averaged down to `grid` cells a side, then flattened."""

    genes_type: ClassVar[type[GeneSet]] = DenseGenes
    is_flat = True
    supports_packing = True

    def infer_spec(self, genes: Genome, input_shape: Shape, context: LayerContext) -> LayerSpec:
        width = genes["width"]
        window = downsample_sides(input_shape, context.grid) if context.grid and len(input_shape) == 3 else (1, 1)
        weight_count = compute_flat_size(input_shape, window) * width
        return LayerSpec(
            self.kind, input_shape, (width,), weight_count, context, bias_count=width, pooling_window=window
        )

    def format_labels(self, spec: LayerSpec) -> list[str]:
        labels = ["mean " + "x".join(map(str, spec.pooling_window))] if spec.pooling_window != (1, 1) else []
        return [*labels, str(spec.output_shape[0])]

    def build_modules(self, spec: LayerSpec) -> dict[str, nn.Module]:
        from torch import nn

        modules: dict[str, nn.Module] = {}
        if spec.pooling_window != (1, 1):
            modules["pool"] = nn.AvgPool2d(spec.pooling_window, ceil_mode=True)
        if len(spec.input_shape) > 1:
            modules["flatten"] = nn.Flatten()
        if spec.context.dropout:
            modules["dropout"] = nn.Dropout(spec.context.dropout)
        modules["linear"] = nn.Linear(spec.flat_input_size, spec.output_shape[0])
        return modules

    def can_inherit(self, tensor_name: str, spec: LayerSpec, parent_spec: LayerSpec) -> bool:
        # A flattened input is channel-major, so the matrix columns correspond only if the channels have equal sizes.
        return not tensor_name.startswith("linear") or _get_channel_size(spec) == _get_channel_size(parent_spec)


def _get_channel_size(spec: LayerSpec) -> int:
    return spec.flat_input_size // spec.input_shape[0]
