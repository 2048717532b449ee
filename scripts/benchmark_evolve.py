#!/usr/bin/env python3
"""Time a generation of `ne.evolve` on several networks, against a reference loop that only evaluates the population.

Usage: benchmark_evolve.py [cpu|cuda]
       benchmark_evolve.py memory METHOD     peak memory for 128 individuals of a million weights
"""

import itertools
import resource
import sys
import time
from functools import partial

import torch
from timing import measure_seconds
from torch import nn
from torch.nn import functional

import neuroevo as ne

LOSS_FUNCTIONS = {"mse": functional.mse_loss, "mae": functional.l1_loss, "cross-entropy": functional.cross_entropy}


def make_mlp(activation, *widths):
    """Return an MLP with a linear output layer. `widths` includes the input and the output."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


CNN = nn.Sequential(
    nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
)
# name: module, input shape, loss, population size, generation count
CASES = {
    "9-7-3 sigmoid, 100 rows": (make_mlp(nn.Sigmoid, 9, 7, 3), (100, 9), "cross-entropy", 40, 400),
    "13-21-21-21-2 tanh, 5,000 rows": (make_mlp(nn.Tanh, 13, 21, 21, 21, 2), (5000, 13), "mae", 90, 20),
    "16-50-26 SiLU, 50,000 rows": (make_mlp(nn.SiLU, 16, 50, 26), (50_000, 16), "cross-entropy", 32, 8),
    "20-40-1 GELU, 2,000 rows": (make_mlp(nn.GELU, 20, 40, 1), (2000, 20), "mse", 64, 30),
    "300-300-300-5 ReLU, 1,000 rows": (make_mlp(nn.ReLU, 300, 300, 300, 5), (1000, 300), "mse", 64, 8),
    "CNN of 7,018 weights, 256 images": (CNN, (256, 1, 28, 28), "cross-entropy", 32, 12),
}
METHOD_SETTINGS = {
    **{method: {"method": method} for method in ("pso", "openai-es", "low-rank-es")},
    "pso, bfloat16": {"method": "pso", "precision": "bfloat16"},
}


@torch.no_grad()
def run_reference_loop(module, x, y, loss, population_size, generation_count):
    """Evaluate a random population sequentially, once for each generation."""
    weight_count = sum(parameter.numel() for parameter in module.parameters())
    population = torch.randn(population_size, weight_count, device=x.device) / 10
    for _ in range(generation_count):
        for individual in population:
            nn.utils.vector_to_parameters(individual, module.parameters())
            LOSS_FUNCTIONS[loss](module(x), y).item()


def measure_generation_milliseconds(run_generations, generation_count):
    """Return the slope between a short run and a long one, which excludes start-up."""

    def measure_best_seconds(count):
        return min(measure_seconds(partial(run_generations, count)) for _ in range(2))

    run_generations(2)
    return 1000 * (measure_best_seconds(generation_count + 2) - measure_best_seconds(2)) / generation_count


def measure_case(device, module, input_shape, loss, population_size, generation_count):
    """Return the milliseconds per generation of the reference loop, then of each entry of METHOD_SETTINGS."""
    x, module = torch.randn(input_shape, device=device), module.to(device)
    y = torch.randn_like(module(x[:1])).expand(len(x), -1).contiguous()
    y = torch.randint(y.shape[1], (len(x),), device=device) if loss == "cross-entropy" else y

    def run_evolution(settings, count):
        options = settings | {"population": population_size, "device": device, "quiet": True}
        ne.evolve(module, data=(x, y), loss=loss, generations=count, **options)

    workloads = [partial(run_reference_loop, module, x, y, loss, population_size)]
    workloads += [partial(run_evolution, settings) for settings in METHOD_SETTINGS.values()]
    return [measure_generation_milliseconds(workload, generation_count) for workload in workloads]


def benchmark_memory(method):
    """Print the process's peak memory after three generations of `method`."""
    module, x, start_time = make_mlp(nn.ReLU, 1000, 990, 9), torch.randn(256, 1000), time.perf_counter()
    ne.evolve(module, data=(x, x[:, :9]), method=method, population=128, generations=3, device="cpu", quiet=True)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{method}: {peak_bytes / 1e9:.2f} GB at the peak, {time.perf_counter() - start_time:.0f} s")


def benchmark_generations(device="cpu"):
    """Print the time of a generation for each case and method."""
    print(f"{'ms a generation':<34}{'plain loop':>12}" + "".join(f"{name:>16}" for name in METHOD_SETTINGS))
    for name, case in CASES.items():
        reference_time, *method_times = measure_case(device, *case)
        print(f"{name:<34}{reference_time:>12.3g}" + "".join(f"{value:>16.3g}" for value in method_times), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["memory"]:
        benchmark_memory(sys.argv[2])
    else:
        benchmark_generations(*sys.argv[1:2])
