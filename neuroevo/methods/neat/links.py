"""The representation of an acyclic network as a sorted array of link keys.

Node ids increase along every link: the inputs, the bias, the hidden nodes with unused ids between them, and from
FIRST_OUTPUT_ID the outputs. A link's key has its target's id in the high bits and its source's in the low bits, so
sorted keys are in topological order.
"""

from typing import NamedTuple

import numpy as np

FIRST_OUTPUT_ID, TARGET_BIT_SHIFT = 2**30, 31
SIGMOID_SLOPE = 4.9
SIGMOID, SINE, GAUSSIAN, ABS, LINEAR = ACTIVATIONS = range(5)


class NodeIndices(NamedTuple):
    """Each link's source and target as consecutive node indices, and each hidden node's activation code."""

    sources: np.ndarray
    targets: np.ndarray
    activations: np.ndarray


def unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the links' source ids and target ids."""
    return keys & (2**TARGET_BIT_SHIFT - 1), keys >> TARGET_BIT_SHIFT


def create_minimal_keys(input_count: int, output_count: int) -> np.ndarray:
    """Return the keys of the links from every input and the bias to every output."""
    return (
        (FIRST_OUTPUT_ID + np.arange(output_count)[:, None]) << TARGET_BIT_SHIFT | np.arange(input_count + 1)
    ).ravel()


def find_hidden_nodes(keys: np.ndarray, input_count: int) -> np.ndarray:
    """Return the sorted ids of the hidden nodes that have a link."""
    node_ids = np.concatenate(unpack_keys(keys))
    return np.unique(node_ids[(node_ids > input_count) & (node_ids < FIRST_OUTPUT_ID)])


def compute_node_indices(keys: np.ndarray, input_count: int, has_mixed_activations: bool) -> NodeIndices:
    """Number the nodes consecutively. With mixed activations, a node's id determines its activation permanently."""
    hidden_ids, node_ids = find_hidden_nodes(keys, input_count), np.stack(unpack_keys(keys))
    non_input_indices = input_count + 1 + hidden_ids.searchsorted(node_ids) + (node_ids - FIRST_OUTPUT_ID).clip(0)
    indices = np.where(node_ids <= input_count, node_ids, non_input_indices)
    return NodeIndices(indices[0], indices[1], hidden_ids % len(ACTIVATIONS) * has_mixed_activations)
