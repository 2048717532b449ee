#!/usr/bin/env python3
"""Check that two checkouts give the same results, for a change that should alter none.

Runs every registry entry and shipped pipeline in both, with a fixed seed and one thread, and requires equal trials,
bit-equal weights and equal predictions. Each run is also interrupted halfway under OLD and resumed under NEW.

Usage: compare_revisions.py OLD NEW WORK_DIRECTORY [PATTERN]

OLD and NEW are checkouts, for example from `git worktree add`. PATTERN is a regular expression that selects cases.
OLD's runs are kept in WORK_DIRECTORY and reused by later calls.
"""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tomllib
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

TIMING_KEYS = {"clock", "seconds", "scoring_seconds", "checksum", "checksums", "weights_checksum", "traceback"}
IMAGE_ENCODINGS = {"evocnn", "ippso", "nsga-net", "graph", "hpo", "cnn"}
SMALL_SETTINGS_BY_ENCODING = {
    "elm": {"genes": {"units": {"min": 4, "max": 24}, "activation": ["tanh", "similarity"], "C": [1.0]}},
    "lsm": {"genes": {"neurons": [40]}},
    "federated": {"trainer": {"method": "federated-sparse", "rounds": 2, "clients": 4, "iid": False}},
    "snn": {"stage.1.population": 8, "stage.1.keep": 2, "count": 1},
    "neat": {"stage.1.population": 12, "stage.1.add_node": 0.6, "count": 1},
    "hidden-sizes": {"effort": 3, "population": 4},
}


class SimulatedCrash(BaseException):
    """Ends a run without its cleanup."""


def create_data_sets():
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)).round(3), columns=list("abc"))
    table["color"] = rng.choice(["red", "green", "blue"], len(table))
    labels = np.arange(60) % 3
    images = rng.integers(0, 80, (60, 8, 8), dtype=np.uint8)
    images[np.arange(60), 2 * labels] = 255
    classification = table.assign(label=np.where(table["a"] * table["b"] > 0, "yes", "no"))
    return classification, table.assign(value=np.sin(table["a"]) + table["b"]), (images, labels)


def compute_rosenbrock(genes):
    return (1 - genes["x"]) ** 2 + 100 * (genes["y"] / 4 - genes["x"] ** 2) ** 2


def create_pipeline_case(entry, table, images):
    """Return a function that runs a shipped pipeline with small budgets."""
    import neuroevo as ne

    stages = tomllib.loads(Path(entry["file"]).read_text())["stage"]
    first_stage, encoding = stages[0], stages[0].get("encoding")
    settings = dict(SMALL_SETTINGS_BY_ENCODING.get(encoding, {}))
    for index, stage in enumerate(stages):
        if stage["kind"] in ("evolve", "train"):
            settings[f"stage.{index}.{'generations' if stage['kind'] == 'evolve' else 'steps'}"] = 4
    if first_stage["kind"] == "gan":
        settings |= {"effort": 3, "critic_width": 8}
    elif first_stage["kind"] == "search" and encoding in (None, *IMAGE_ENCODINGS):
        settings |= {"stage.0.population": 4, "stage.0.effort": 3, "stage.0.limit": "flops<=1m"}
    if entry["name"] in ("elm-swarm", "pnn-evolved"):
        settings["trainer"] = {"method": entry["name"], "generations": 2, "population": 4}
    evaluation_count = 9 if first_stage["kind"] in ("search", "gan") else 5000
    data = images if encoding in IMAGE_ENCODINGS else table
    return partial(ne.run, entry["name"], data, evaluations=evaluation_count, parallel=2, set=settings)


def create_cases(entries):
    """Return, by name, functions that take `out` and `quiet` and start or resume a run."""
    import torch

    import neuroevo as ne

    table, regression_table, images = create_data_sets()
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    tensors = torch.randn(40, 3), torch.randn(40, 1)
    search = partial(ne.search, evaluations=30, effort=3, population=4, parallel=2, limit="flops<=20k")
    space = {"x": ne.Float(-2, 2), "y": ne.Int(-8, 8), "unused": ["p", "q"]}
    cases = {
        "search-images": partial(search, images, evaluations=9, limit="flops<=200k"),
        "search-regression": partial(search, regression_table),
        "search-sequential-trainers": partial(search, table, evaluations=6, trainer="pso,adam"),
        "gan-images": partial(ne.gan, images[0], evaluations=4, effort=2, critic_width=8),
        "minimize": partial(ne.minimize, compute_rosenbrock, space, evaluations=30, parallel=2),
    }
    for entry in entries:
        kind, name = entry["kind"], entry["name"]
        if kind == "pipeline":
            case = create_pipeline_case(entry, table, images)
        elif kind == "strategy" and name != "nsga2-bayes":  # The nsga-net pipeline runs that one.
            case = partial(search, table, strategy=name)
        elif kind == "objective":
            case = partial(search, regression_table if name == "mae" else table, objectives=f"{name},params")
        elif kind == "optimizer" and name != "neat":
            case = partial(ne.evolve, module, data=tensors, loss="mse", method=name, population=8, generations=6)
        elif kind == "trainer" and not re.search("elm|pnn|readout|federated", name):  # Pipelines run those.
            stages = [{"kind": "network", "layers": [4], "count": 2}, {"kind": "train", "method": name, "steps": 5}]
            case = partial(ne.run, {"stage": stages}, regression_table, evaluations=5000)
        else:
            continue
        cases[f"{kind}-{name}"] = case
    return cases, (table, regression_table, images[0])


def read_events(run_directory):
    return [json.loads(line) for line in (run_directory / "journal.jsonl").read_text().splitlines()]


def summarize_run(run, inputs):
    """Return all that must be equal: jobs, results, weights and each front model's outputs."""
    from safetensors.numpy import load_file

    import neuroevo as ne

    events = read_events(run.path)
    summary = {
        "jobs": [job for event in events if event["event"] == "asked" for job in event["jobs"]],
        "results": {event["job"]: event["results"] for event in events if event["event"] == "done"},
        "test_scores": events[-1]["test_scores"],
        "front": run.front().to_dict("list"),
        "weights": {
            path.name: {name: array.tobytes() for name, array in load_file(path).items()}
            for path in run.path.glob("weights/*.safetensors")
        },
    }
    with suppress(ne.InputError):  # A run of `ne.evolve` or `ne.minimize` has no predictor.
        model = run.pick()
        if hasattr(model, "sample"):
            summary["samples"] = repr(model.sample(8, seed=0))
        for x in inputs if hasattr(model, "predict") else ():
            summary["predictions"] = None
            with suppress(ne.InputError):
                summary["predictions"] = model.predict(x).tolist()
                break
    return summary


def run_until_crash(case, run_directory, event_count):
    def sync_or_crash(_):
        if (run_directory / "journal.jsonl").exists() and len(read_events(run_directory)) >= event_count:
            raise SimulatedCrash

    with mock.patch("os.fsync", sync_or_crash), suppress(SimulatedCrash):
        case(out=run_directory, quiet=True)


def find_differences(expected, actual, path=""):
    """Yield the path of each value that differs. Timings, and keys that only `actual` has, are ignored."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() - TIMING_KEYS:
            yield from find_differences(expected[key], actual.get(key, "<missing>"), f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}/{index}")
    elif repr(expected) != repr(actual):
        yield f"{path}: {expected!r:.60} became {actual!r:.60}"


def run_cases(side, work_directory, pattern):
    """Run the cases with the neuroevo that is on the path. Return the number that failed or differ."""
    warnings.simplefilter("ignore")
    entries = json.loads(subprocess.check_output([sys.executable, "-P", "-m", "neuroevo", "list", "--json"]))
    cases, inputs = create_cases(entries)
    names, failure_count = [name for name in cases if re.search(pattern, name)], 0
    for name in names:
        case, directory = cases[name], work_directory / name
        summary_path = directory / "summary.pickle"
        if side == "old" and summary_path.exists():
            continue
        for stale_run in ("old", "interrupted") if side == "old" else ("new", "resumed"):
            shutil.rmtree(directory / stale_run, ignore_errors=True)
        try:
            summary, differences = summarize_run(case(out=directory / side, quiet=True), inputs), []
            if side == "old":
                run_until_crash(case, directory / "interrupted", max(2, len(read_events(directory / side)) // 2))
                summary_path.write_bytes(pickle.dumps(summary))
                continue
            expected = pickle.loads(summary_path.read_bytes())
            resumed_run = case(out=shutil.copytree(directory / "interrupted", directory / "resumed"), quiet=True)
            differences += find_differences(expected, summary, "new")
            differences += find_differences(expected, summarize_run(resumed_run, inputs), "resumed")
        except Exception as error:
            differences = [f"{side} raised {error!r}"]
        if differences:
            failure_count += 1
            print(f"{name}: {'; '.join(differences[:3])}", flush=True)
    print(f"{side}: {len(names) - failure_count} of {len(names)} cases passed", flush=True)
    return failure_count


def main():
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    old_checkout, new_checkout, work_directory, pattern = [*sys.argv[1:], ""][:4]
    if side := os.environ.get("COMPARED_SIDE"):
        sys.exit(run_cases(side, Path(work_directory), pattern) > 0)
    exit_statuses = []
    for side, checkout in (("old", old_checkout), ("new", new_checkout)):
        variables = {"COMPARED_SIDE": side, "PYTHONPATH": os.path.abspath(checkout), "OMP_NUM_THREADS": "1"}
        exit_statuses.append(subprocess.call([sys.executable, *sys.argv], env=os.environ | variables))
    sys.exit(any(exit_statuses))


if __name__ == "__main__":
    main()
