"""NEAT's compiled CPU kernels: the forward pass of a list of links, and the comparison of two genomes."""

import numpy as np

from neuroevo.kernels.jit import compile_kernel
from neuroevo.methods.neat.links import ABS, GAUSSIAN, SIGMOID, SIGMOID_SLOPE, SINE

_ONE, _SIGMOID_SLOPE = np.float32(1), np.float32(SIGMOID_SLOPE)


@compile_kernel
def propagate_values(
    sources: np.ndarray,
    targets: np.ndarray,
    activations: np.ndarray,
    weights: np.ndarray,
    first_hidden_index: int,
    values: np.ndarray,
) -> None:
    """Run the forward pass in place on `values`, which has the shape (node, example).

    On entry, the rows before `first_hidden_index` hold the inputs and the bias, and the others are zero.
    """
    next_node = first_hidden_index  # The first hidden node whose activation has not been applied.
    for link in range(len(weights)):
        while next_node < min(targets[link], first_hidden_index + len(activations)):
            _apply_activation(values[next_node], activations[next_node - first_hidden_index])
            next_node += 1
        source, target, weight = values[sources[link]], values[targets[link]], weights[link]
        for example in range(len(target)):
            target[example] += weight * source[example]


@compile_kernel
def _apply_activation(values: np.ndarray, activation: int) -> None:
    if activation == SIGMOID:
        for example in range(len(values)):
            values[example] = _ONE / (_ONE + _compute_negative_exp(_SIGMOID_SLOPE * values[example]))
    elif activation == SINE:
        for example in range(len(values)):
            values[example] = np.sin(values[example])
    elif activation == GAUSSIAN:
        for example in range(len(values)):
            values[example] = _compute_negative_exp(values[example] * values[example])
    elif activation == ABS:
        for example in range(len(values)):
            values[example] = abs(values[example])


@compile_kernel
def _compute_negative_exp(value: np.float32) -> np.float32:
    """Return exp(-value) to five digits. Unlike `np.exp`, this polynomial is vectorized by the compiler."""
    x = -min(max(value, np.float32(-16)), np.float32(16)) / np.float32(32)
    y = np.float32(1 / 120) + x * (np.float32(1 / 720) + x * np.float32(1 / 5040))
    y = _ONE + x * (_ONE + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * (np.float32(1 / 24) + x * y))))
    for _ in range(5):
        y *= y
    return y


@compile_kernel
def compare_links(
    first_keys: np.ndarray, first_weights: np.ndarray, second_keys: np.ndarray, second_weights: np.ndarray
) -> tuple[int, float]:
    """Return the number of links that only one genome has, and the mean absolute weight difference of the others."""
    first_index = second_index = matching_count = 0
    total_difference = 0.0
    while first_index < len(first_keys) and second_index < len(second_keys):
        first_key, second_key = first_keys[first_index], second_keys[second_index]
        if first_key == second_key:
            matching_count += 1
            total_difference += abs(first_weights[first_index] - second_weights[second_index])
        first_index += first_key <= second_key
        second_index += second_key <= first_key
    return len(first_keys) + len(second_keys) - 2 * matching_count, total_difference / max(matching_count, 1)
