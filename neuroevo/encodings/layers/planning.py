"""Shape and cost inference for the layers of a chain genome, without torch.

Layers use pre-activation: each normalizes and activates its input, then applies its weights. A residual layer with
zero weights is therefore the identity under any activation, and pooling shrinks the feature maps before their
normalization, which is expensive.
"""

import math
from collections.abc import Sequence

from neuroevo.core.records import Genome
from neuroevo.encodings.layers.base import LayerContext, LayerSpec, Shape, get_layer, to_image_shape
from neuroevo.encodings.layers.dense import DENSE_KIND


def plan_layers(genome: Genome, input_shape: Shape, output_count: int) -> list[LayerSpec]:
    """Return a spec for each hidden layer of `genome`, followed by one for the dense output layer."""
    layers: list[Genome] = [*genome["layers"], {"kind": DENSE_KIND, "width": output_count}]
    shape = (math.prod(input_shape),) if get_layer(layers[0]["kind"]).is_flat else to_image_shape(input_shape)
    grid, activation, dropout = genome["grid"], genome["activation"], genome["dropout"]
    identity_context = LayerContext(grid)
    vector_context = LayerContext(grid, activation, genome["norm"], dropout)
    image_context = LayerContext(grid, activation, "batch", dropout) if len(shape) == 3 else vector_context
    specs, follows_weights = [], False
    for genes in layers:
        layer = get_layer(genes["kind"])
        # The network's input is neither normalized nor activated, so neither is that of the first layer with weights.
        if follows_weights and layer.has_weights:
            context = image_context if len(shape) == 3 else vector_context
        else:
            context, follows_weights = identity_context, follows_weights or layer.has_weights
        spec = layer.infer_spec(genes, shape, context)
        specs.append(spec)
        shape = spec.output_shape
    return specs


def find_redundant_layer(layers: Sequence[Genome], max_input_side: int) -> int | None:
    """Return the index of the first layer for which `Layer.is_redundant` holds, or None.

    `max_input_side` is the longer side of the network's input, viewed as an image.
    """
    side, has_hidden_layer = max_input_side, [False, False]  # Indexed by `is_flat`.
    for index, genes in enumerate(layers):
        layer = get_layer(genes["kind"])
        if layer.is_redundant(side, has_hidden_layer[layer.is_flat]):
            return index
        if "width" in genes:
            has_hidden_layer[layer.is_flat] = True
        if not layer.is_flat:
            side = -(-side // layer.get_stride(genes))
    return None
