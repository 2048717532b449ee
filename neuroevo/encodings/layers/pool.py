"""The 2x2 pooling layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from neuroevo.core.records import Genome
from neuroevo.encodings.genes import CategoricalGene, GeneSet, define_default_choice
from neuroevo.encodings.layers.base import Layer, LayerContext, LayerSpec, Shape, downsample_sides

if TYPE_CHECKING:
    from torch import nn

_STRIDE = 2


class PoolGenes(GeneSet):
    """The genes of a pooling layer: whether it takes the maximum or the mean."""

    mode: CategoricalGene[Literal["max", "mean"]] = define_default_choice("max")


class PoolLayer(Layer):
    """Max or mean pooling that halves each side of the feature maps, rounding up."""

    genes_type = PoolGenes
    has_weights = False

    def infer_spec(self, genes: Genome, input_shape: Shape, context: LayerContext) -> LayerSpec:
        output_shape = (input_shape[0], *downsample_sides(input_shape, _STRIDE))
        return LayerSpec(self.kind, input_shape, output_shape, 0, context, stride=_STRIDE, genes=genes)

    def format_labels(self, spec: LayerSpec) -> list[str]:
        return [f"{spec.genes['mode']}pool"]

    def build_modules(self, spec: LayerSpec) -> dict[str, nn.Module]:
        from torch import nn

        window = (min(_STRIDE, spec.input_shape[1]), min(_STRIDE, spec.input_shape[2]))
        pool_type = nn.MaxPool2d if spec.genes["mode"] == "max" else nn.AvgPool2d
        return {"pool": pool_type(window, ceil_mode=True)}

    def get_stride(self, genes: Genome) -> int:
        return _STRIDE

    def is_redundant(self, max_input_side: int, follows_hidden_layer: bool) -> bool:
        return max_input_side == 1
