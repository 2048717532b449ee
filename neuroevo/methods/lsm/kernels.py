"""The compiled, event-driven CPU simulation of leaky integrate-and-fire neurons."""

import numpy as np

from neuroevo.kernels.jit import compile_kernel

POTENTIAL_DECAY = np.float32(0.85)


@compile_kernel
def count_spikes(
    rates: np.ndarray,
    link_offsets: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    step_count: int,
    scratch: np.ndarray,
    spike_counts: np.ndarray,
) -> None:
    """Simulate `step_count` steps for each row of `rates`, and add each neuron's spikes to `spike_counts`.

    Units are the inputs followed by the neurons. Unit i has the outgoing links link_offsets[i]:link_offsets[i + 1].
    An input's potential grows by its rate at each step and does not decay, so it fires at regular intervals.
    """
    input_count, potentials, currents = rates.shape[1], scratch[0], scratch[1]
    for row in range(len(rates)):
        for unit in range(len(potentials)):
            potentials[unit], currents[unit] = 0.5 * (unit < input_count), 0
        for _ in range(step_count):
            for unit in range(input_count):
                potentials[unit] += rates[row, unit]
            for unit in range(input_count, len(potentials)):
                potential = POTENTIAL_DECAY * potentials[unit] + currents[unit]
                potentials[unit] = min(max(potential, np.float32(-1)), np.float32(2))
                currents[unit] = 0
            for unit in range(len(potentials)):
                if potentials[unit] >= 1:
                    potentials[unit] -= 1
                    if unit >= input_count:
                        spike_counts[row, unit - input_count] += 1
                    for link in range(link_offsets[unit], link_offsets[unit + 1]):
                        currents[targets[link]] += weights[link]
