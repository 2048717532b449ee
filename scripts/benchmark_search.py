#!/usr/bin/env python3
"""The search measurements in docs/benchmarks.md, with one worker per core.

Usage: benchmark_search.py gap CANDIDATES SPLITS TABLE[:TARGET]...  validation and test error, with and without folds
       benchmark_search.py levers SECONDS SEEDS DATA[:TARGET]...    an ablation of each search feature
       benchmark_search.py published SECONDS DATA [PIPELINE...]     the pipelines of published searches
       benchmark_search.py proposing                                the time of one proposal, by trial count
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import neuroevo as ne
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.task import SupervisedTask

PARAMETER_LIMITS = (100, 300, 1_000, 3_000, 10_000, 30_000, 100_000, 10**9)
HISTORY_SIZES = (30, 300, 10_000)
PUBLISHED_PIPELINES = "evocnn ippso nsga-net graph-cnn surrogate-gbdt pso-pso hpo-ga hpo-pso hpo-de hpo-es map-elites"
#: Each returns the search's settings, given the default number of initial steps.
ABLATIONS = {
    "everything": lambda initial_steps: {},
    "no surrogate": lambda initial_steps: {"strategy": "nsga2"},
    "no inheritance": lambda initial_steps: {"inherit": False},
    # With ASHA's promotions, a candidate trains for about three times `initial_steps` on average.
    "no early stopping": lambda initial_steps: {"stop_early": False, "effort": 3 * initial_steps},
    "no packing": lambda initial_steps: {"pack": False},
}


def parse_source(source):
    """Convert "PATH[:TARGET]" to the `data` and `target` arguments of `ne.search`."""
    path, _, target = source.partition(":")
    return {"data": path, "target": target or None}


def run_search(source, seconds, **settings) -> ne.Run:
    """Run a search with one worker per core."""
    return ne.search(**parse_source(source), time=seconds, workers=None, quiet=True, **settings)


def load_task(source) -> SupervisedTask:
    """Return the task with the same splits and preprocessing as a search of `source`."""
    arguments = parse_source(source)
    return prepare_data(arguments["data"], None, DataConfig(target=arguments["target"])).task


def benchmark_generalization_gap(candidate_count, split_count, *sources):
    """Print the best model's mean errors over several splits, with and without cross-validation."""
    print("| Table | Folds | Validation | Cross-validated | Test | Runs that cross-validated |")
    for source in sources:
        for fold_count in (0, 5):
            rows = []
            for split_seed in range(int(split_count)):
                options = {"evaluations": candidate_count, "effort": 60, "folds": fold_count, "split_seed": split_seed}
                run = ne.search(**parse_source(source), encoding="mlp", quiet=True, **options)
                best = run.front().sort_values("val_error").iloc[0]
                rows.append([best["val_error"], best.get("cv_error", np.nan), best["test_error"]])
            means = " | ".join(f"{mean:.4g}" for mean in np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan))
            print(f"| {Path(source).stem} | {fold_count} | {means} | {np.isfinite(rows)[:, 1].sum()} |", flush=True)


def get_front_errors(run: ne.Run):
    """Return, by parameter limit, the test error of the model with the lowest validation error within that limit."""
    fronts = {limit: run.front(f"params<={limit}").sort_values("val_error") for limit in PARAMETER_LIMITS}
    return {limit: front["test_error"].iloc[0] for limit, front in fronts.items() if len(front)}


def compute_error_ratio(errors, reference_errors):
    """Return the geometric mean of the ratios of two results of `get_front_errors`, over their common limits."""
    return statistics.geometric_mean(
        errors[limit] / reference_errors[limit] for limit in errors.keys() & reference_errors
    )


def benchmark_ablations(seconds, seed_count, *sources):
    """Print each ablation's error ratio to the default search: the geometric mean, then the ratio for each seed."""
    for source in sources:
        initial_steps, errors = 120 if len(load_task(source).input_shape) == 3 else 300, defaultdict(list)
        for seed in range(int(seed_count)):
            for name, get_settings in ABLATIONS.items():
                run = run_search(source, seconds, seed=seed, **get_settings(initial_steps))
                errors[name].append(get_front_errors(run))
        for name, errors_by_seed in errors.items():
            ratios = [compute_error_ratio(*pair) for pair in zip(errors_by_seed, errors["everything"], strict=True)]
            print(f"{Path(source).stem:<14}{name:<20}{statistics.geometric_mean(ratios):.3f}", np.round(ratios, 3))


def benchmark_published_pipelines(seconds, data, *names):
    """Print the result of each named pipeline, or of all PUBLISHED_PIPELINES."""
    print("| Pipeline | Candidates | Test error | Params | Seconds |")
    for name in names or PUBLISHED_PIPELINES.split():
        run = ne.run(name, data, time=seconds, workers=None, quiet=True)
        best, elapsed = run.pick(), run.status()["seconds"]
        print(f"| `{name}` | {run.evaluations} | {best.test_error:.2%} | {best.params:,} | {elapsed:.0f} |", flush=True)


def benchmark_proposals():
    """Print the median time of 20 proposals after each trial count in HISTORY_SIZES."""
    space = {f"x{index}": ne.Float(-1, 1) for index in range(8)}

    def evaluate_sphere(genes):
        return sum(value**2 for value in genes.values())

    ne.minimize(evaluate_sphere, space, evaluations=12, quiet=True)  # A warm-up, which excludes the imports.
    for trial_count in HISTORY_SIZES:
        points = np.random.default_rng(0).uniform(-1, 1, (trial_count, 8))
        options = {"start": [dict(zip(space, point, strict=True)) for point in points], "evaluations": trial_count + 20}
        with tempfile.TemporaryDirectory() as run_directory:
            start_time = time.monotonic()
            trials = ne.minimize(evaluate_sphere, space, out=run_directory, quiet=True, **options).trials()
        proposal_ms, seconds = 1000 * np.median(np.diff(trials["ended_at"][-20:])), time.monotonic() - start_time
        print(f"after {trial_count:>6,} trials: {proposal_ms:.0f} ms for each; {seconds:.0f} s in all")


COMMANDS = {
    "gap": benchmark_generalization_gap,
    "levers": benchmark_ablations,
    "published": benchmark_published_pipelines,
    "proposing": benchmark_proposals,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    COMMANDS[sys.argv[1]](*sys.argv[2:])
