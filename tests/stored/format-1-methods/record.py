"""Recorded this directory with neuroevo 0.1.0 (commit c87c771). It patches that version's internals.

Run it in an empty directory, with that version on PYTHONPATH.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import neuroevo as ne
from neuroevo.core.parts import PARTS
from neuroevo.engine import folder
from neuroevo.pipeline import subject
from neuroevo.trainers.meter import Meter

PAUSE_STEP, STEP_COUNT = 6, 16
EXPECTED = {"paused": {}, "finished": {}}
DAG_ENCODINGS = {
    "graph": 'family = "graph"\nwidths = [2, 3]\noperations = ["conv3", "conv1", "sep3", "maxpool3", "identity"]\n',
    "phases": 'family = "phases"\nwidths = [2, 3]\nnodes = 3\n',
    "units": 'family = "units"\nmost = { conv = 2, pool = 2, dense = 1 }\n'
    + "".join(f"{gene} = {{ min = 3, max = 4 }}\n" for gene in ("kernel", "maps", "pool", "units")),
}
torch.set_num_threads(1)
subject._location = lambda source: source  # A relative path, so that run.json has no machine path.


class Killed(BaseException):
    pass


def write_inputs():
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    x = torch.randn(40, 2, dtype=torch.float64)
    save_file({"x": x, "y": x[:, 0] - x[:, 1].tanh() + x.prod(1) / 2}, "examples.safetensors")
    save_file(create_module().state_dict(), "module.safetensors")
    table = pd.DataFrame(rng.normal(size=(60, 2)).round(2), columns=["a", "b"])
    table.assign(y=(table["a"] - np.tanh(table["b"])).round(3)).to_csv("regression.csv", index=False)
    table.assign(y=np.where(table["a"] > table["b"], "high", "low")).to_csv("classification.csv", index=False)
    dates = pd.date_range("2024-01-01", periods=60).strftime("%Y-%m-%d")
    dated = table.assign(date=dates, y=rng.normal(size=60).cumsum().round(2))
    pd.concat([dated, dated[::2]]).sort_values("date").to_csv("duplicates.csv", index=False)
    for index in range(16):
        pixels = rng.integers(0, 90, (8, 8), dtype=np.uint8)
        (pixels.T if index % 2 else pixels)[index // 2] = 250
        (directory := Path("images", ("horizontal", "vertical")[index % 2])).mkdir(parents=True, exist_ok=True)
        if index < 4:  # Decoded at a reduced size.
            Image.fromarray(pixels).resize((40, 40), Image.Resampling.NEAREST).save(directory / f"{index}.jpg")
        elif index < 8:  # Reduced to the high byte.
            Image.fromarray(pixels.astype(np.uint16) * (16 if index < 6 else 257)).save(directory / f"{index}.png")
        elif index < 10:  # Composited on white.
            Image.fromarray(np.dstack([np.full_like(pixels, 255), pixels])).save(directory / f"{index}.png")
        else:
            Image.fromarray(pixels).save(directory / f"{index}.png")


def create_module():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)).double()


def load_module():
    (module := create_module()).load_state_dict(load_file("module.safetensors"))
    return module


def launch(case, out):
    if "pipeline" in case:
        return ne.run(case["pipeline"], case["data"], **case["options"], out=out, quiet=True)
    examples = load_file("examples.safetensors")
    return ne.evolve(load_module(), data=(examples["x"], examples["y"]), **case["options"], out=out, quiet=True)


def summarize(case, path):
    run = ne.load(path, None if "pipeline" in case else load_module())
    model, summary = run.pick(), {"evaluations": run.evaluations, "val_errors": run.front()["val_error"].tolist()}
    if "pipeline" not in case:
        return summary | {"outputs": model.module(load_file("examples.safetensors")["x"][:4])[:, 0].tolist()}
    rows = case["data"] if case["data"] == "images" else pd.read_csv(case["data"]).head(4)
    summary["outputs"] = (model.probabilities(rows)[:, 0] if model.labels else model.predict(rows)).tolist()
    if case["data"] == "images":  # Every stored model, since the best may lack an operation.
        models = [run.pick(int(file.stem)) for file in sorted(Path(path, "weights").iterdir())]
        summary["outputs_by_id"] = {model.id: model.probabilities(rows)[:, 0].tolist() for model in models}
    with suppress(ne.InputError):
        summary["deviations"] = model.deviations(rows).tolist()
    return summary


def record_paused(name, case, kill_after_jobs=None):
    """Kill the driver after the first paused result, or after `kill_after_jobs` jobs."""
    append = folder.Writer.append
    progress = {"is_paused": False, "job_count": 0}

    def append_then_kill(self, event, *arguments, **fields):
        append(self, event, *arguments, **fields)
        progress["is_paused"] |= any(result.paused for result in fields.get("results", ()))
        progress["job_count"] += event == "told"
        if event == "told" and (progress["job_count"] == kill_after_jobs or progress["is_paused"]):
            raise Killed

    with patch.object(Meter, "may_pause", lambda _: False):
        uninterrupted = launch(case, None)
    with (
        patch.object(Meter, "may_pause", lambda meter: meter.steps_so_far == PAUSE_STEP),
        patch.object(folder.Writer, "append", append_then_kill),
        suppress(Killed),
    ):
        launch(case, f"paused/{name}")
        raise AssertionError(f"{name} did not pause")
    stored, resumed = summarize(case, f"paused/{name}"), summarize(case, uninterrupted.path)
    if np.allclose(stored["outputs"], resumed["outputs"], rtol=1e-3):  # The result would not depend on the state.
        shutil.rmtree(f"paused/{name}")
        options = case["options"] | {"seed": case["options"].get("seed", 0) + 1}
        assert options["seed"] < 20, name
        return record_paused(name, case | {"options": options}, kill_after_jobs)
    EXPECTED["paused"][name] = case | {"stored": stored, "resumed": resumed}


def record_finished(name, case):
    EXPECTED["finished"][name] = case | {"stored": summarize(case, launch(case, f"finished/{name}").path)}


def create_search_case(data, stage=None, **options):
    pipeline = {"stage": [{"kind": "search", "population": 4, "effort": 8, "folds": 0, **(stage or {})}]}
    return {"pipeline": pipeline, "data": data, "options": {"evaluations": 2, "parallel": 1} | options}


write_inputs()
# One registry name for each optimizer class, and each preset that stores additional state.
OPTIMIZERS = {entry.target: name for name, entry in reversed(PARTS["optimizer"].items())}.values()
PRESETS = "binary-coding deep-ga ga-reverse pso-binary pso-velocity-boost sep-cma-es low-rank-es simulated-annealing"
for method in [*OPTIMIZERS, *PRESETS.split()]:
    record_paused(method, {"options": {"method": method, "population": 8, "generations": STEP_COUNT}})
for method in PARTS["trainer"]:
    then = {"method": method, "steps": STEP_COUNT} | ({"batch_size": 16} if method in ("sgd", "sag") else {})
    then |= {"members": 12} if method in ("enkf", "eki") else {}
    record_paused(method, {"options": {"method": "random-search", "population": 4, "generations": 1, "then": then}})
stages = [{"kind": "network", "layers": [3], "count": 1}, {"kind": "train", "method": "ekf", "steps": STEP_COUNT}]
kalman = {"pipeline": {"stage": stages}, "data": "regression.csv", "options": {}}
record_paused("kalman-table", kalman)
small = {"strategy": "random", "trainer": "adamw"}
record_paused("duplicates", create_search_case("duplicates.csv", small, evaluations=3, limit="params<100"), 1)
record_paused("cnn", create_search_case("images", small, limit="params<800"), 1)

record_finished("evolve", {"options": {"generations": 8, "then": {"method": "l-bfgs", "steps": 4}}})
record_finished("kalman", kalman)
record_finished("duplicates", create_search_case("duplicates.csv", limit="params<100"))
record_finished("cnn", create_search_case("images", limit="params<800"))
for family, text in DAG_ENCODINGS.items():
    Path(f"{family}.toml").write_text(text)
    stage = small | {"encoding": f"{family}.toml"}
    record_finished(f"dag-{family}", create_search_case("images", stage, evaluations=4 if family == "units" else 1))
trainer = {"method": "federated-sparse", "clients": 2, "rounds": 2, "local_epochs": 1}
stage = {"encoding": "federated", "strategy": "nsga2", "objectives": ["error", "uploaded"], "trainer": trainer}
record_finished("federated", create_search_case("classification.csv", stage, limit="params<300"))
with patch.object(folder, "_LINES_BETWEEN_RECAPS", 10):
    record_finished("recap", create_search_case("regression.csv", evaluations=6, limit="params<100"))
Path("expected.json").write_text(json.dumps(EXPECTED, indent=1) + "\n")
