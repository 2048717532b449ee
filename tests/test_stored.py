"""Runs and exports of every format can be loaded. Never rewrite tests/stored: add a directory for a new format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from torch import nn

import neuroevo as ne
from neuroevo.storage.run_directory import RunWriter
from neuroevo.trainers.budget import BudgetTracker

FORMAT_1_DIRECTORY = Path(__file__).parent / "stored" / "format-1"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")  # Recorded on the table of format-1.
EXPECTED = {
    directory / name: expected
    for directory in (FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY, FORMAT_2_DIRECTORY.with_name("format-2-tabular"))
    for name, expected in json.loads((directory / "expected.json").read_text()).items()
}
METHODS_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-1-methods")  # Its record.py describes the runs.
CASES = json.loads((METHODS_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("path", EXPECTED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_run_or_export_gives_recorded_outputs(path):
    expected, rows = EXPECTED[path], pd.read_csv(FORMAT_1_DIRECTORY / "rows.csv").head(5)
    if path.name.startswith("export"):
        model = ne.load_export(path)
    else:
        model = (run := ne.load(path)).pick()
        assert [{key: row[key] for key in expected["front"][0]} for row in run.get_front_rows()] == expected["front"]
        assert len(run.trials()) == expected["trials"]
    if "answers" in expected:
        np.testing.assert_allclose(model.predict_outputs(rows), expected["answers"], rtol=1e-3, atol=1e-4)
    elif path.name == "gan":
        assert list(model.sample(3)) == expected["columns"]


@pytest.mark.parametrize("directory", [FORMAT_1_DIRECTORY, FORMAT_2_DIRECTORY], ids=lambda path: path.name)
def test_stored_search_can_be_reported_and_extended(directory, tmp_path):
    run_directory = shutil.copytree(directory / "search", tmp_path / "run")
    assert ne.report(run_directory, data=FORMAT_1_DIRECTORY / "rows.csv").exists()
    options = {"evaluations": 6, "effort": 20, "limit": "params<200", "folds": 0, "quiet": True}
    assert ne.search(FORMAT_1_DIRECTORY / "rows.csv", out=run_directory, **options).evaluations == 6


def load_module():
    module = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)).double()
    module.load_state_dict(load_file(METHODS_DIRECTORY / "module.safetensors"))
    return module


def launch_case(case, run_directory):
    """No case has a user's function: its hash includes bytecode, so it would not resume on another Python version."""
    options = case["options"] | {"out": run_directory, "quiet": True, "device": "cpu"}
    if "pipeline" in case:
        ne.run(case["pipeline"], METHODS_DIRECTORY / case["data"], **options)
    else:
        examples = load_file(METHODS_DIRECTORY / "examples.safetensors")
        ne.evolve(load_module(), data=(examples["x"], examples["y"]), **options)


def read_state_keys(run_directory):
    checkpoints = map(load_file, (run_directory / "weights").iterdir())
    states = [json.loads(tensors["state/json"].numpy().tobytes()) for tensors in checkpoints if "state/json" in tensors]
    return set(pd.json_normalize(states).columns)


def assert_run_matches(path, case, expected, tolerance):
    run = ne.load(path, None if "pipeline" in case else load_module())
    model, actual = run.pick(), {"val_errors": run.front()["val_error"]}
    if "pipeline" in case:
        source = METHODS_DIRECTORY / case["data"]
        rows = source if source.is_dir() else pd.read_csv(source).head(4)
        actual["outputs"] = model.probabilities(rows)[:, 0] if model.labels else model.predict(rows)
        if "deviations" in expected:
            actual["deviations"] = model.deviations(rows)
        for model_id, outputs in expected.get("outputs_by_id", {}).items():
            np.testing.assert_allclose(run.pick(int(model_id)).probabilities(rows)[:, 0], outputs, atol=tolerance)
    else:
        actual["outputs"] = model.module(load_file(METHODS_DIRECTORY / "examples.safetensors")["x"][:4]).detach()[:, 0]
    assert run.evaluations == expected["evaluations"]
    for key, values in actual.items():
        np.testing.assert_allclose(values, expected[key], rtol=tolerance, atol=tolerance, err_msg=key)


@pytest.mark.parametrize(("state", "name"), [(state, name) for state in CASES for name in CASES[state]])
def test_stored_run_opens_with_recorded_predictions(state, name):
    case = CASES[state][name]
    assert_run_matches(METHODS_DIRECTORY / state / name, case, case["stored"], tolerance=1e-4)


@pytest.mark.parametrize("name", CASES["paused"])
def test_paused_run_resumes_to_uninterrupted_result(name, tmp_path):
    case, run_directory = CASES["paused"][name], shutil.copytree(METHODS_DIRECTORY / "paused" / name, tmp_path / "run")
    launch_case(case, run_directory)
    # The evolved module is float64, so rounding that differs between CPUs stays far below its tolerance.
    # The recorded openai-es run also added its weight_decay to the loss, which a resumed run does not.
    tolerance = 1e-3 if "pipeline" in case or name == "openai-es" else 1e-6
    assert_run_matches(run_directory, case, case["resumed"], tolerance)


@pytest.mark.parametrize("name", [name for name, case in CASES["paused"].items() if "pipeline" not in case])
def test_new_checkpoint_has_every_stored_state_key(name, tmp_path, monkeypatch):
    """A key that is recomputed, or that rarely affects the result, can be renamed without failing the resume test."""
    append = RunWriter.append_event

    def append_until_paused(writer, event, *arguments, **fields):
        append(writer, event, *arguments, **fields)
        if any(result.paused for result in fields.get("results", ())):
            raise KeyboardInterrupt

    monkeypatch.setattr(BudgetTracker, "may_pause", lambda tracker: tracker.total_step_count == 6)
    monkeypatch.setattr(RunWriter, "append_event", append_until_paused)
    with pytest.raises(KeyboardInterrupt):
        launch_case(CASES["paused"][name], tmp_path)
    stored_keys = read_state_keys(METHODS_DIRECTORY / "paused" / name)
    assert "method.noise.seed" in stored_keys
    assert stored_keys <= read_state_keys(tmp_path)


def test_snapshot_gives_same_front_as_journal(tmp_path):
    stored_directory = METHODS_DIRECTORY / "finished" / "recap"
    run_directory = shutil.copytree(stored_directory, tmp_path / "run")
    (run_directory / "recap.json").unlink()
    pd.testing.assert_frame_equal(ne.load(stored_directory).front(), ne.load(run_directory).front())
