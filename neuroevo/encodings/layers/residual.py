"""The residual layers, which add a convolution or a linear map to their input and so keep its size."""

import math

from neuroevo.core.records import Genome
from neuroevo.encodings.genes import CategoricalGene, GeneSet, define_default_choice
from neuroevo.encodings.layers.base import LayerContext, LayerSpec, Shape
from neuroevo.encodings.layers.conv import ConvLayer, KernelSize
from neuroevo.encodings.layers.dense import DenseLayer


class ResidualConvGenes(GeneSet):
    """The genes of a residual convolution: its kernel size."""

    kernel: CategoricalGene[KernelSize] = define_default_choice(3)


class ResidualConvLayer(ConvLayer):
    """A convolution of stride 1 with a skip connection."""

    genes_type = ResidualConvGenes
    is_residual = True
    label_prefix = "res"

    def infer_spec(self, genes: Genome, input_shape: Shape, context: LayerContext) -> LayerSpec:
        channel_count, kernel = input_shape[0], genes["kernel"]
        weight_count = self._count_weights(channel_count, channel_count, kernel)
        return LayerSpec(self.kind, input_shape, input_shape, weight_count, context, kernel)


class ResidualDenseLayer(DenseLayer):
    """A square linear map with a skip connection. Feature maps are flattened without averaging."""

    genes_type = GeneSet
    is_residual = True

    def infer_spec(self, genes: Genome, input_shape: Shape, context: LayerContext) -> LayerSpec:
        width = math.prod(input_shape)
        return LayerSpec(self.kind, input_shape, (width,), width * width, context, bias_count=width)

    def format_labels(self, spec: LayerSpec) -> list[str]:
        return ["skip"]
