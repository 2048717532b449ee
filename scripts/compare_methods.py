#!/usr/bin/env python3
"""Compare evolution, gradient descent and both in sequence, at equal wall time on one thread. Print medians over seeds.

Usage: compare_methods.py DIRECTORY [SEEDS]

DIRECTORY contains, at any depth, airfoil.dat, power_plant.csv, pima.csv and mnist_5k.npz.
"""

import multiprocessing
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import neuroevo as ne

SECONDS_PER_RUN = 3
TABLE_NETWORK = {"kind": "network", "layers": [7, 6], "activation": "tanh", "rate": 0.032, "weight_decay": 0.003}
IMAGE_NETWORK = {"kind": "network", "layers": [32], "rate": 0.008, "weight_decay": 0.1}


def make_stage(kind, method, **settings):
    """Return the config of a pipeline stage."""
    return {"kind": kind, "method": method, **settings}


REGRESSION_STAGES = {
    "pso": [make_stage("evolve", "pso")],
    "cma-es": [make_stage("evolve", "cma-es")],
    "adam": [make_stage("train", "adam", rate=0.01)],
    "levenberg-marquardt": [make_stage("train", "levenberg-marquardt")],
    "auto": [make_stage("train", "auto")],
    "pso, then levenberg-marquardt": [
        make_stage("evolve", "pso", share=0.3),
        make_stage("train", "levenberg-marquardt"),
    ],
}
IMAGE_STAGES = {
    "pso": [make_stage("evolve", "pso")],
    "openai-es": [make_stage("evolve", "openai-es", batch_size=256)],
    "adam": [make_stage("train", "adam")],
    "auto": [make_stage("train", "auto")],
    "openai-es, then adam": [make_stage("evolve", "openai-es", batch_size=256, share=0.3), make_stage("train", "adam")],
}
STAGES_BY_FILE = {"airfoil.dat": REGRESSION_STAGES, "power_plant.csv": REGRESSION_STAGES, "mnist_5k.npz": IMAGE_STAGES}
METHODS_BY_FILE = {**STAGES_BY_FILE, "pima.csv": ("pso", "cma-es", "adam", "adam, then cma-es")}


def run_pipeline(path, name, seed, seconds):
    """Return the validation error and the test error of the stages that STAGES_BY_FILE lists under `name`."""
    stages = [IMAGE_NETWORK if path.suffix == ".npz" else TABLE_NETWORK, *STAGES_BY_FILE[path.name][name]]
    model = ne.run({"stage": stages}, path, time=seconds, seed=seed, quiet=True).pick()
    return model.val_error, model.test_error


def minimize_diagnosis_cost(path, name, seed, seconds):
    """Return the training cost and the test cost, where a false negative costs as much as five false positives.

    The cost is not differentiable, so Adam minimizes the cross-entropy instead.
    """
    table = torch.tensor(np.random.default_rng(0).permutation(np.loadtxt(path, delimiter=",")), dtype=torch.float32)
    x, y, train_rows, test_rows = table[:, :-1], table[:, -1], slice(538), slice(538, None)
    x = (x - x[train_rows].mean(0)) / x[train_rows].std(0)

    def compute_cost(module, rows=train_rows):
        is_positive = module(x[rows])[:, 0] > 0
        return (is_positive * (1 - y[rows]) + 5 * ~is_positive * y[rows]).mean().item()

    torch.manual_seed(seed)
    module, methods = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)), name.split(", then ")
    for method in methods:
        options = {"time": seconds / len(methods), "seed": seed, "quiet": True}
        if method == "adam":  # One generation of hill climbing only evaluates the initial weights.
            options |= {"method": "rmhc", "generations": 1, "then": "adam"}
            options |= {"data": (x[train_rows], y[train_rows]), "loss": "bce"}
        else:
            options |= {"score": compute_cost, "method": method}
        module = ne.evolve(module, **options).pick().module
    return compute_cost(module), compute_cost(module, test_rows)


def benchmark_method(path, name, seed_count):
    """Print one method's median loss on the rows that selected the model, and the quartiles of its test loss."""
    torch.set_num_threads(1)
    run_method = run_pipeline if path.name in STAGES_BY_FILE else minimize_diagnosis_cost
    run_method(path, name, 0, 0.5)  # A warm-up, which excludes imports and compilation.
    losses = [run_method(path, name, seed, SECONDS_PER_RUN) for seed in range(seed_count)]
    selection_losses, test_losses = np.array(losses).T
    lower, median, upper = np.percentile(test_losses, [25, 50, 75])
    quartiles = f"{median:.4g} ({lower:.4g} to {upper:.4g})"
    print(f"{path.stem:<12}{name:<31}{np.median(selection_losses):<12.4g}{quartiles}", flush=True)


def main():
    """Run all methods on all files, with one process per core."""
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    data_directory, seed_count = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 10
    jobs = [
        (next(data_directory.rglob(file_name)), name, seed_count)
        for file_name, names in METHODS_BY_FILE.items()
        for name in names
    ]
    print(f"{'data':<12}{'method':<31}{'chosen on':<12}held out (quartiles)", flush=True)
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(benchmark_method, jobs, chunksize=1)


if __name__ == "__main__":
    main()
