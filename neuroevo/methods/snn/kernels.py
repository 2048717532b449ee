"""The compiled CPU simulation of a layer of spike-response neurons."""

import numpy as np

from neuroevo.kernels.jit import compile_kernel

TAU, TIME_STEP, STEP_COUNT = 7.0, 0.5, 32


def simulate_layer(input_times: np.ndarray, weights: np.ndarray, delays: np.ndarray) -> np.ndarray:
    """Return an array (2, example, neuron): the first spike times, and the peak potentials until then.

    A neuron spikes when its potential reaches 1. The time is infinite if it never does.
    """
    outputs = np.empty((2, len(input_times), len(weights)), np.float32)
    _compute_first_spikes(input_times, weights, delays, np.empty((2, STEP_COUNT)), outputs)
    return outputs


@compile_kernel
def _compute_first_spikes(
    input_times: np.ndarray, weights: np.ndarray, delays: np.ndarray, scratch: np.ndarray, outputs: np.ndarray
) -> None:
    """Write the result of `simulate_layer` to `outputs`.

    A spike adds w (s / TAU) exp(1 - s / TAU) to the potential at time s after its arrival. That term and its envelope
    w exp(1 - s / TAU) both advance by one multiplication per step; `scratch` holds each step's increments of the two.
    Steps count from the first arrival, so shifting all inputs in time shifts the spike by exactly as much.
    """
    decay = np.exp(-TIME_STEP / TAU)
    for row in range(len(input_times)):
        for neuron in range(len(weights)):
            first_arrival = np.inf
            for source in range(input_times.shape[1]):
                if weights[neuron, source] != 0:
                    first_arrival = min(first_arrival, input_times[row, source] + delays[neuron, source])
            for step in range(STEP_COUNT):
                scratch[0, step] = scratch[1, step] = 0
            for source in range(input_times.shape[1]):
                arrival = input_times[row, source] + delays[neuron, source] - first_arrival
                if weights[neuron, source] != 0 and arrival <= (STEP_COUNT - 1) * TIME_STEP:
                    step = int(np.ceil(arrival / TIME_STEP))
                    age = (step * TIME_STEP - arrival) / TAU
                    envelope = weights[neuron, source] * np.e * (1 - age * (1 - age * (0.5 - age / 6)))
                    scratch[0, step] += envelope
                    scratch[1, step] += envelope * age
            envelope = potential = peak = 0.0
            outputs[0, row, neuron] = np.inf
            for step in range(STEP_COUNT):
                previous, potential = potential, decay * (potential + envelope * TIME_STEP / TAU) + scratch[1, step]
                envelope, peak = decay * envelope + scratch[0, step], max(peak, potential)
                if potential >= 1:
                    crossing_step = step - (potential - 1) / (potential - previous)
                    outputs[0, row, neuron] = first_arrival + TIME_STEP * crossing_step
                    break
            outputs[1, row, neuron] = peak
