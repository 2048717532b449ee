#!/usr/bin/env python3
"""Ablate CNN training techniques and architectures on a GPU, at sizes and step counts that CPU cores can afford.

`run` trains the runs of each study, and meanwhile times their steps on CPU cores. `report` regresses the logarithms of
the validation error and of the CPU step time on the factor levels. No test row is used.
"""

import argparse
import fnmatch
import json
import multiprocessing
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from image_ablation.studies import STUDIES, TEACHER, create_genome
from image_ablation.training import ImageData, Recipe, RecipeModel

from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.task import SupervisedTask
from neuroevo.kernels.cuda_graphs import STREAM_COUNT, EagerRunner, GraphRunner
from neuroevo.kernels.hardware import apply_training_settings

type Run = dict[str, Any]  # The keys "study", "seed" and "levels".

BLOCK_STEP_COUNT, TIMED_STEP_COUNT, TEACHER_EPOCH_COUNT = 8, 6, 8
MAX_SHUFFLED_STEP_COUNT = 4000  # Longer runs start first, or the GPU would be underused while they finish.


def create_model(run: Run, data: ImageData) -> RecipeModel:
    """Return the untrained model of `run`."""
    study = STUDIES[run["study"]]
    genome, options = create_genome(study.data_name, {**study.settings, **run["levels"]})
    torch.default_generator.manual_seed(run["seed"])
    return RecipeModel(genome, Recipe(**options), data)


def create_runner(device: torch.device, stream_index: int) -> EagerRunner:
    """Return a runner that captures CUDA graphs if `device` is a GPU."""
    return GraphRunner(device, stream_index) if device.type == "cuda" else EagerRunner()


def train_teacher(data_name: str, data: ImageData, step_scale: float) -> None:
    """Train the teacher, and store its logits for the unaugmented training images in `data`."""
    genome, options = create_genome(data_name, TEACHER)
    model, runner = RecipeModel(genome, Recipe(**options), data), create_runner(data.device, 0)
    step_count = max(1000, TEACHER_EPOCH_COUNT * data.task.row_count // model.batch_size)
    with runner.select_stream():
        list(model.iterate_steps(max(1, round(step_scale * step_count)), runner))
        data.teacher_logits.copy_(model.compute_logits("train"))
        print(f"{data_name} teacher: {compute_validation_scores(model)}", flush=True)
    runner.close()


def compute_validation_scores(model: RecipeModel) -> dict[str, float]:
    """Return the validation error and the number of parameters."""
    error = (model.compute_logits("val").argmax(1) != model.data.labels["val"]).float().mean().item()
    return {"error": error, "params": sum(parameter.numel() for parameter in model.module.parameters())}


def append_result(path: Path, result: Run) -> None:
    """Append one line to a file that several processes share."""
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def train_runs(runs: list[Run], tasks: dict[str, SupervisedTask], arguments: argparse.Namespace) -> None:
    """Train `runs` on concurrent streams, until all are complete or `arguments.deadline` has passed."""
    torch.set_num_threads(1)
    device, pending_runs = torch.device(arguments.device), iter(runs)
    data_by_name = {name: ImageData(task, device) for name, task in tasks.items()}
    for name in {STUDIES[run["study"]].data_name for run in runs if run["levels"].get("temperature")}:
        train_teacher(name, data_by_name[name], arguments.step_scale)

    def iterate_blocks(stream_index: int) -> Iterator[bool]:
        for run in pending_runs:
            study = STUDIES[run["study"]]
            model, runner = create_model(run, data_by_name[study.data_name]), create_runner(device, stream_index)
            step_count = max(1, round(arguments.step_scale * study.step_count * 128 / model.batch_size))
            steps, is_training = model.iterate_steps(step_count, runner), True
            while is_training:
                if runner.is_ready():
                    with runner.select_stream():
                        is_training = all(next(steps, 0) for _ in range(BLOCK_STEP_COUNT))
                        runner.end_block()
                yield True
            runner.close()
            append_result(arguments.results, run | compute_validation_scores(model) | {"steps": step_count})

    loops = list(map(iterate_blocks, range(STREAM_COUNT)))
    while loops and time.time() < arguments.deadline:
        loops = [blocks for blocks in loops if next(blocks, False)]


def time_cpu_steps(runs: list[Run], tasks: dict[str, SupervisedTask], arguments: argparse.Namespace) -> None:
    """Record each run's milliseconds per 128 images on one core in float32, without SOAP's periodic refresh."""
    device = torch.device("cpu")
    load_data = cache(lambda name: ImageData(tasks[name], device))
    with apply_training_settings(device, 1):
        for run in runs:
            if time.time() > arguments.deadline:
                return
            model = create_model(run, load_data(STUDIES[run["study"]].data_name))
            times = [time.thread_time() for _ in model.iterate_steps(2 * TIMED_STEP_COUNT + 2, EagerRunner())]
            early_seconds, late_seconds = np.diff(times)[:4].min(), np.diff(times)[-TIMED_STEP_COUNT:].min()
            seconds = (
                0.4 * early_seconds + 0.6 * late_seconds if model.recipe.resolution == "progressive" else late_seconds
            )
            append_result(arguments.results, run | {"step_ms": 128e3 * seconds / model.batch_size})


def run_studies(arguments: argparse.Namespace) -> None:
    """Divide the selected studies' runs among processes, in a random order, so that a timeout biases no study."""
    arguments.deadline = time.time() + arguments.seconds
    names = [name for name in STUDIES if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.studies)]
    runs = [
        {"study": name, "seed": seed, "levels": levels}
        for name in names
        for seed, levels in enumerate(STUDIES[name].draw_levels()[: arguments.max_runs])
    ]
    runs = [runs[index] for index in np.random.default_rng(0).permutation(len(runs))]
    runs.sort(key=lambda run: STUDIES[run["study"]].step_count <= MAX_SHUFFLED_STEP_COUNT)
    data_names = {STUDIES[name].data_name for name in names}
    tasks = {name: prepare_data(getattr(arguments, name), "none", DataConfig()).task for name in data_names}
    processes = [
        multiprocessing.get_context("fork").Process(target=target, args=(runs[index::count], tasks, arguments))
        for target, count in ((train_runs, arguments.processes), (time_cpu_steps, arguments.timing_processes))
        for index in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("A process failed, so the results are incomplete.")


def estimate_effects(results: pd.DataFrame, study_name: str, column: str) -> pd.Series:
    """Return each level's least-squares effect on `column` in percent, with its standard error."""
    results = results.dropna(subset=column)
    indicators = {
        f"{name}={level}": [levels[name] == level for levels in results["levels"]]
        for name, choices in STUDIES[study_name].factors.items()
        for level in choices[1:]
    }
    design = np.column_stack([np.ones(len(results)), *indicators.values()])
    log_values, inverse = np.log(results[column].to_numpy(float)), np.linalg.pinv(design)
    effects = inverse @ log_values
    variance = np.square(log_values - design @ effects).sum() / max(len(design) - len(effects), 1)
    errors = np.sqrt(variance * np.square(inverse).sum(1))
    cells = [f"{100 * np.expm1(effect):+.1f} ±{100 * error:.1f}" for effect, error in zip(effects, errors, strict=True)]
    return pd.Series([f"{np.exp(effects[0]):.4g}", *cells[1:]], ["reference", *indicators])


def print_report(arguments: argparse.Namespace) -> None:
    """Print each study's effects and best runs, and how well short runs rank architectures."""
    results = pd.read_json(arguments.results, lines=True).groupby(["study", "seed"]).first()
    columns = [column for column in ("error", "step_ms") if column in results]
    for name, runs in results.groupby("study"):
        print(f"\n{name}: {runs['error'].count()} runs; effects in percent")
        print(pd.DataFrame({column: estimate_effects(runs, name, column) for column in columns}).to_string())
        for _, run in runs.nsmallest(arguments.best_count, "error").iterrows():
            print(f"  {run['error']:.4f} {run['params']:.0f} {run.get('step_ms', np.nan):.1f} ms {run['levels']}")
    errors = results["error"].unstack("study")
    if len(names := errors.columns.intersection(["architectures-large", "fidelity-full", "fidelity-half"])) > 1:
        print("\nSpearman correlations of the errors:\n", errors[names].corr("spearman").round(2))


def main() -> None:
    """Parse the command line and run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["run", "report"])
    parser.add_argument("results", type=Path, help="a JSON Lines file, to which `run` appends")
    parser.add_argument("--studies", nargs="+", default=["*"], help=f"glob patterns over {', '.join(STUDIES)}")
    parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--cifar", default="cifar10_subset.zip")
    parser.add_argument("--mnist", default="mnist_5k.npz")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=600, help="the timeout of `run`")
    parser.add_argument("--processes", type=int, default=4, help="they overlap cuDNN's planning with training")
    parser.add_argument("--timing-processes", type=int, default=6)
    parser.add_argument("--step-scale", type=float, default=1, help="multiplies every step count")
    parser.add_argument("--max-runs", type=int, help="of each study")
    parser.add_argument("--best-count", type=int, default=3, help="the number of runs that `report` lists per study")
    arguments = parser.parse_args()
    (run_studies if arguments.command == "run" else print_report)(arguments)


if __name__ == "__main__":
    main()
