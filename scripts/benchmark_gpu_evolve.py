#!/usr/bin/env python3
"""Time a generation of weight evolution on a GPU: MLPs against evosax, and a CNN against a loop over individuals.

Usage: benchmark_gpu_evolve.py [PEERS]     PEERS is the baseline script weight_peers.py, which needs evosax
"""

import os
import runpy
import sys
from functools import partial

import torch
from benchmark_evolve import CNN, make_mlp, run_reference_loop
from timing import measure_seconds
from torch import nn

import neuroevo as ne

# name: layer widths, row count, population size, generation count
PROBLEMS = {
    "tiny": ((5, 16, 1), 1503, 26, 8000),
    "narrow": ((4, 32, 32, 1), 9568, 128, 1200),
    "wide": ((784, 64, 10), 512, 128, 1600),
}
METHODS = {"pso": "evosax-pso", "openai-es": "evosax-es"}
SHORT_GENERATION_COUNT = 128  # Enough for every graph to be captured.


def measure_milliseconds(run_generations, short_count, long_count):
    """Return the slope between the fastest of three short runs and of three long ones."""

    def run_and_wait(count):
        run_generations(count)
        torch.cuda.synchronize()

    short_seconds, long_seconds = (
        min(measure_seconds(partial(run_and_wait, count)) for _ in range(3)) for count in (short_count, long_count)
    )
    return 1000 * (long_seconds - short_seconds) / (long_count - short_count)


def evolve_module(module, data, loss, method, population_size, generation_count):
    """Run `ne.evolve` on the GPU. TF32 is allowed, since it is the default of evosax's matrix products."""
    settings = {"method": method, "population": population_size, "generations": generation_count}
    ne.evolve(module, data=data, loss=loss, seed=0, device="cuda", precision="tf32", quiet=True, **settings)


def main(peers_path=None):
    """Print the milliseconds per generation of each problem and method."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    peers = runpy.run_path(peers_path)["CONTENDERS"] if peers_path else {}
    torch.manual_seed(0)
    for name, (widths, row_count, population_size, generation_count) in PROBLEMS.items():
        module = make_mlp(nn.ReLU, *widths).cuda()
        x, y = torch.randn(row_count, widths[0], device="cuda"), torch.randn(row_count, widths[-1], device="cuda")
        counts = (SHORT_GENERATION_COUNT, SHORT_GENERATION_COUNT + generation_count)
        for method, peer in METHODS.items():
            milliseconds = measure_milliseconds(
                partial(evolve_module, module, (x, y), "mse", method, population_size), *counts
            )
            line = f"{name}, {method}: {milliseconds:.4f} ms"
            if peers:
                peer_milliseconds = measure_milliseconds(peers[peer](module, x, y, population_size), *counts)
                line += f"; evosax {peer_milliseconds:.4f} ms; {peer_milliseconds / milliseconds:.1f}x"
            print(line, flush=True)
    module, x, y = CNN.cuda(), torch.randn(256, 1, 28, 28, device="cuda"), torch.randint(10, (256,), device="cuda")
    milliseconds = measure_milliseconds(partial(evolve_module, module, (x, y), "cross-entropy", "pso", 32), 10, 110)
    loop_milliseconds = measure_milliseconds(partial(run_reference_loop, module, x, y, "cross-entropy", 32), 2, 12)
    print(f"CNN, pso: {milliseconds:.3f} ms; loop {loop_milliseconds:.3f} ms; {loop_milliseconds / milliseconds:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
