#!/usr/bin/env python3
"""A genetic algorithm against back-propagation on a 2-5-1 network, after Wang & Zhao. docs/methods.md gives the set-up.

Usage: reproduce_ga_against_bp.py PLOT.png

The script calls the optimizer directly instead of `ne.evolve`, since it records the loss at every iteration.
"""

import multiprocessing
import sys

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from neuroevo.core.builtins import REGISTRY
from neuroevo.kernels.objective import Examples, FlatObjective
from neuroevo.kernels.scoring.scorers import create_scorer
from neuroevo.optimizers.genetic import GeneticAlgorithm, GeneticAlgorithmConfig

RUN_COUNT, SAMPLE_COUNT, GENERATION_COUNT, EPOCH_COUNT = 20, 30, 1500, 20_000
ERROR_THRESHOLDS = (0.0060, 0.0016)


def create_problem(seed):
    """Return a new network, the inputs and the targets. The last two have the training set at 0, the test set at 1."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    x = torch.rand(2, SAMPLE_COUNT, 2)
    return nn.Sequential(nn.Linear(2, 5), nn.Sigmoid(), nn.Linear(5, 1)), x, x.square().mean(2, keepdim=True)


def compute_relative_error(module, x, y):
    """Return the squared error divided by the squared norm of the targets."""
    return ((module(x) - y).square().sum() / y.square().sum()).item()


def run_genetic_algorithm(seed):
    """Return the best relative error and the cumulative passes over the data by generation, and the test error."""
    module, (train_x, test_x), (train_y, test_y) = create_problem(seed)
    examples = Examples(SAMPLE_COUNT, lambda indices: (train_x[indices], train_y[indices]))
    objective = FlatObjective(module, examples, "mse")
    config = GeneticAlgorithmConfig.parse({**REGISTRY["optimizer"]["ga-reverse"].preset, "spread": 5, "radius": 5})
    optimizer = GeneticAlgorithm(config, 0 * objective.weights, seed)
    scorer = create_scorer(objective, None, torch.float32)
    errors, pass_counts, pass_count = [], [], 0
    while optimizer.generation < GENERATION_COUNT:
        optimizer.tell(losses := scorer(optimizer.ask()))
        pass_count += len(losses)
        if optimizer.phase == 0:
            errors.append((optimizer.archive_losses.min() / train_y.square().mean()).item())
            pass_counts.append(pass_count)
    objective.load_weights(optimizer.archive[optimizer.archive_losses.argmin()])
    return errors, pass_counts, compute_relative_error(module, test_x, test_y)


def run_back_propagation(seed):
    """Return the relative error and the cumulative passes over the data by epoch, and the test error."""
    module, (train_x, test_x), (train_y, test_y) = create_problem(seed)
    optimizer, errors = torch.optim.SGD(module.parameters(), 0.1), []
    for _ in range(EPOCH_COUNT):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(module(train_x), train_y)).backward()
        optimizer.step()
        errors.append((loss / train_y.square().mean()).item())
    return errors, range(1, EPOCH_COUNT + 1), compute_relative_error(module, test_x, test_y)


def print_threshold_costs(errors, pass_counts):
    """Print how many runs reached each of ERROR_THRESHOLDS, and their median cost. The arguments have a row per run."""
    for threshold in ERROR_THRESHOLDS:
        has_reached, first_indices = (errors <= threshold).any(1), (errors <= threshold).argmax(1)
        iterations, passes = (
            np.median(costs[has_reached]) if has_reached.any() else np.nan
            for costs in (first_indices + 1, pass_counts[range(RUN_COUNT), first_indices])
        )
        print(f"  to {threshold}: {has_reached.sum()} runs, median {iterations:.0f} iterations, {passes:.0f} passes")


def main():
    """Run both methods, print their errors and plot their learning curves."""
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for name, run_method in (("GA", run_genetic_algorithm), ("BP", run_back_propagation)):
        with multiprocessing.get_context("spawn").Pool() as pool:
            errors, pass_counts, test_errors = map(np.array, zip(*pool.map(run_method, range(RUN_COUNT)), strict=True))
        print(f"{name}: median training error {np.median(errors[:, -1]):.2g}, test error {np.median(test_errors):.2g}")
        print_threshold_costs(errors, pass_counts)
        for panel, x_values in zip(panels, (np.arange(errors.shape[1]) + 1, np.median(pass_counts, 0)), strict=True):
            panel.loglog(x_values, np.median(errors, 0), label=name)
            panel.fill_between(x_values, *np.percentile(errors, [25, 75], axis=0), alpha=0.2)
    panels[0].set(xlabel="iterations", ylabel="relative training MSE (median, quartiles)")
    panels[1].set(xlabel="passes over the data")
    panels[1].legend()
    figure.savefig(sys.argv[1], dpi=80)


if __name__ == "__main__":
    main()
