#!/usr/bin/env python3
"""Metaheuristics against SGD, after Kashyap, Nafis & Wazir 2025 (arXiv:2506.15737). docs/methods.md gives the set-up.

Usage: reproduce_metaheuristics.py DIRECTORY PLOT.png

DIRECTORY contains, at any depth, airfoil.dat and power_plant.csv.
"""

import itertools
import multiprocessing
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from torch import nn

import neuroevo as ne

ITERATION_COUNT, ROW_EVALUATION_COUNT, POPULATION_SIZE, SEED_COUNT = 150, 3_750_000, 25, 4
BUDGET_KINDS = ("iterations", "evaluations")
TARGET_FUNCTIONS = {
    "sphere": lambda x: (x**2).sum(1),
    "rastrigin": lambda x: (10 + x**2 - 10 * np.cos(2 * np.pi * x)).sum(1),
    "styblinski-tang": lambda x: (x**4 - 16 * x**2 + 5 * x).sum(1) / 2,
}
DATA_FILES = {"power_plant": ("power_plant.csv", {}), "airfoil": ("airfoil.dat", {"sep": "\t", "header": None})}
GRADIENT_METHODS = ("sgd", "adam", "rmsprop")
METHODS = (*GRADIENT_METHODS, "pso", "pso-sgd", "ga", "ga-no-crossover", "rmhc", "random-search", "mrfo", "mgo")
# data set, swept dimension, sizes
SWEEPS = [
    *((name, "units", (3, 10, 30)) for name in (*TARGET_FUNCTIONS, *DATA_FILES)),
    ("sphere", "layers", (1, 3, 6)),
    ("sphere", "inputs", (2, 5, 20)),
]


def load_data(data_directory, name, input_count):
    """Return the inputs and targets of a function of `input_count` variables, or of a file scaled to [0, 1]."""
    if name in TARGET_FUNCTIONS:
        x = np.random.default_rng(0).random((1000, input_count))
        return x, TARGET_FUNCTIONS[name](x)
    file_name, csv_options = DATA_FILES[name]
    table = pd.read_csv(next(data_directory.rglob(file_name)), **csv_options).to_numpy()
    scaled = (table - table.min(0)) / np.ptp(table, axis=0)
    return scaled[:, :-1], scaled[:, -1]


def make_network(widths):
    """Return a ReLU MLP with zero biases, and normal weights whose standard deviation is 1 / fan-in."""
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=1 / layer.in_features)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])


def measure_final_loss(module, data, method, budget_kind, seed):
    """Return the training MSE that `method` reaches within the budget."""
    budget = ITERATION_COUNT if budget_kind == "iterations" else ROW_EVALUATION_COUNT // len(data[0])
    if method in GRADIENT_METHODS:  # One generation of hill climbing only evaluates the initial weights.
        options = {"method": "rmhc", "generations": 1, "then": {"method": method, "steps": budget, "batch_size": None}}
    else:
        options = {"method": method, "population": 1 if method == "rmhc" else POPULATION_SIZE}
        options["generations" if budget_kind == "iterations" else "evaluations"] = budget
    return ne.evolve(module, data=data, seed=seed, quiet=True, **options).pick().score


def measure_sweep_point(data_directory, name, dimension, size):
    """Return one result row for each seed, method and kind of budget, with `dimension` set to `size`."""
    torch.set_num_threads(1)
    sizes = {"units": 10, "layers": 1, "inputs": 5, dimension: size}
    data, rows = load_data(data_directory, name, sizes["inputs"]), []
    for seed in range(SEED_COUNT):
        torch.manual_seed(seed)
        module = make_network([data[0].shape[1], *[sizes["units"]] * sizes["layers"], 1])
        for method, budget_kind in itertools.product(METHODS, BUDGET_KINDS):
            loss = measure_final_loss(module, data, method, budget_kind, seed)
            rows.append((budget_kind, name, dimension, size, method, loss))
    return rows


def plot_medians(medians, output_path):
    """Save a figure with one panel for each kind of budget and sweep."""
    figure, panels = plt.subplots(2, len(SWEEPS), figsize=(20, 7), layout="constrained")
    for row, budget_kind in zip(panels, BUDGET_KINDS, strict=True):
        row[0].set_ylabel(f"median training MSE, limited by {budget_kind}")
        for panel, (name, dimension, _) in zip(row, SWEEPS, strict=True):
            curves = medians.loc[budget_kind, name, dimension]
            curves.plot(ax=panel, logy=True, marker="o", legend=False, colormap="tab20")
            panel.set(title=name, xlabel=dimension)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(METHODS))
    figure.savefig(output_path, dpi=70)


def main():
    """Run all sweeps, print the median losses and their ratios between methods, and plot them."""
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    jobs = [(Path(sys.argv[1]), name, dimension, size) for name, dimension, sizes in SWEEPS for size in sizes]
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = itertools.chain.from_iterable(pool.starmap(measure_sweep_point, jobs, chunksize=1))
    keys = ["limit", "data", "sweep", "size"]
    medians = pd.DataFrame(rows, columns=[*keys, "method", "mse"]).pivot_table("mse", keys, "method", "median")
    print(medians[list(METHODS)].to_string(float_format="{:.2g}".format))
    for method, baseline in (("pso-sgd", "pso"), ("pso-sgd", "ga"), ("rmhc", "ga"), ("ga", "ga-no-crossover")):
        ratios = (medians[method] / medians[baseline]).groupby("limit")
        print(f"{method} / {baseline}: median {ratios.median().round(2).to_dict()}, share below 1", end=" ")
        print(ratios.agg(lambda ratio: (ratio < 1).mean()).round(2).to_dict())
    plot_medians(medians[list(METHODS)], sys.argv[2])


if __name__ == "__main__":
    main()
