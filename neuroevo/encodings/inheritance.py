"""Weight inheritance from a parent network to its child (after Net2Net; Chen, Goodfellow & Shlens 2016)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from neuroevo.core.records import Genome
from neuroevo.encodings.layers.base import LayerSpec


def align_layers(child_layers: Sequence[Genome], parent_layers: Sequence[Genome]) -> dict[int, int]:
    """Return a map from the index of a child's layer to the index of the parent's layer that it inherits from.

    The common prefix and suffix are matched first, and the layers between them by index. The output layers, which
    follow the last hidden layers, are always matched.
    """
    min_length = min(len(child_layers), len(parent_layers))
    prefix_length = next((i for i in range(min_length) if child_layers[i] != parent_layers[i]), min_length)
    remaining = min_length - prefix_length
    suffix_length = next((i for i in range(remaining) if child_layers[-1 - i] != parent_layers[-1 - i]), remaining)
    parent_indices = {i: i for i in range(min_length - suffix_length)}
    return parent_indices | {len(child_layers) - i: len(parent_layers) - i for i in range(suffix_length + 1)}


@torch.no_grad()
def copy_chain_weights(
    child: nn.Module,
    specs: Sequence[LayerSpec],
    parent_specs: Sequence[LayerSpec],
    parent_indices: Mapping[int, int],
    parent_weights: Mapping[str, Tensor],
) -> None:
    """Copy `parent_weights` into the chain `child`, for each pair of aligned layers of the same kind."""
    for key, tensor in child.state_dict().items():
        index, tensor_name = key.split(".", 1)
        parent_index = parent_indices.get(int(index))
        if parent_index is None or (parent_tensor := parent_weights.get(f"{parent_index}.{tensor_name}")) is None:
            continue
        spec, parent_spec = specs[int(index)], parent_specs[parent_index]
        if spec.kind == parent_spec.kind and spec.layer.can_inherit(tensor_name, spec, parent_spec):
            _copy_overlap(tensor, parent_tensor)


@torch.no_grad()
def copy_weights_by_name(child: nn.Module, parent_weights: Mapping[str, Tensor]) -> None:
    """Copy into `child` each tensor of `parent_weights` that has the same key and number of dimensions."""
    for key, tensor in child.state_dict().items():
        if key in parent_weights and parent_weights[key].ndim == tensor.ndim:
            _copy_overlap(tensor, parent_weights[key])


def _copy_overlap(target: Tensor, source: Tensor) -> None:
    """Copy the region that both tensors have, with kernel axes aligned at their centers.

    New output units keep their initial weights. Inherited units get zero weights for new inputs and for the border of
    an enlarged kernel, so their outputs do not change.
    """
    target_slices, source_slices = [], []
    for axis, (target_size, source_size) in enumerate(zip(target.shape, source.shape, strict=True)):
        size = min(target_size, source_size)
        target_start, source_start = ((target_size - size) // 2, (source_size - size) // 2) if axis >= 2 else (0, 0)
        target_slices.append(slice(target_start, target_start + size))
        source_slices.append(slice(source_start, source_start + size))
    target[tuple(target_slices[:1])] = 0
    target[tuple(target_slices)] = source[tuple(source_slices)].to(target.device)
