"""Parsing and validation of settings, constraints and devices."""

from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_orders_table, run_small_search

import neuroevo as ne
from neuroevo import InputError
from neuroevo.core.constraints import parse_constraints
from neuroevo.core.objectives import list_quantity_names
from neuroevo.engine import devices
from neuroevo.engine.local_cluster import create_cluster_spec
from neuroevo.pipeline.config import build_configs, parse_assignment
from neuroevo.pipeline.progress import estimate_remaining_seconds
from neuroevo.storage.run_state import RunState


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1.5m", 90), ("1H 30min", 5400), ("45", 45), (7, 7)])
def test_duration_is_parsed_to_seconds(text, seconds):
    assert build_configs("search", {"time": text})[1].budget.seconds == seconds


def test_default_budget_is_five_minutes():
    assert build_configs("search", {})[1].budget.seconds == 300
    assert build_configs("search", {"evaluations": 5})[1].budget.seconds is None


def test_set_takes_paths_short_names_and_toml_values():
    texts = ["stage.0.population=8", "inherit=false", "data.target=my column", "objectives=error,flops"]
    config = build_configs("search", dict(map(parse_assignment, texts)))[0]
    stage = config.stage[0]
    assert (stage.population, stage.inherit, stage.objectives) == (8, False, ["error", "flops"])
    assert config.data.target == "my column"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"populaton": 8}, "Did you mean 'population'"),
        ({"set": {"stage.0.efort": 8}}, "Did you mean 'stage.0.effort'"),
        ({"strategy": "guidde"}, "Did you mean 'guided'"),
        ({"encoding": "mpl"}, "Did you mean 'mlp'"),
        ({"encoding": "absent.toml"}, "Cannot read absent.toml"),
        ({"trainer": "sope"}, "Did you mean 'soap'"),
        ({"objectives": "error,param"}, "Did you mean 'params'"),
        ({"objectives": "params"}, "must include 'error'"),
        ({"strategy": "ga", "objectives": "error,params"}, "error alone"),
        ({"limit": "parms<=5"}, "Did you mean 'params'"),
        ({"limit": "params<=5,000"}, "Cannot read the condition"),
        ({"limit": "test_error<=0.1"}, "Unknown quantity"),
        ({"time": "soon"}, "Cannot read the duration"),
        ({"time": -1}, "time: .* greater than 0"),
        ({"population": "many"}, "stage.0.population"),
        ({"patience": "2h"}, "'patience' was renamed to 'worker_timeout'"),
        ({"trainer": {"method": "pso", "weight_decay": 0.1}}, "'weight_decay' was renamed to 'l2_penalty'"),
    ],
)
def test_invalid_setting_is_named_and_creates_no_directory(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_small_search(make_orders_table(), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_evolve_stage_rejects_the_old_name_of_l2_penalty():
    with pytest.raises(InputError, match="'weight_decay' was renamed to 'l2_penalty'"):
        ne.run("evolve", make_orders_table(), set={"stage.1.weight_decay": 0.1}, evaluations=1, quiet=True)


def test_worker_rejects_the_old_name_of_scheduler_timeout(command, tmp_path):
    output = command("worker", tmp_path / "absent.json", "--patience", "1s", status=2)
    assert "renamed to --scheduler-timeout" in output.err


def test_constraints_are_parsed_and_normalized():
    parsed = parse_constraints(["params <= 5k and val_error<.1", "FLOPS>1e3,params>2"], list_quantity_names())
    assert list(map(str, parsed)) == ["params<=5000", "error<0.1", "flops>1000", "params>2"]


@given(st.from_regex(r"(params|error|x)? ?[<>=]{0,2} ?[-\d._ekm,]{0,6}", fullmatch=True) | st.text())
def test_constraint_is_rejected_or_round_trips(text):
    with suppress(InputError):
        parsed = parse_constraints(text, list_quantity_names())
        reparsed = parse_constraints(map(str, parsed), list_quantity_names())
        assert list(map(str, reparsed)) == list(map(str, parsed))


def test_remaining_time_is_extrapolated_from_evaluation_rate():
    state = RunState()
    state.apply_event({"event": "launched", "clock": 0, "budget": {"evaluations": 100}})
    state.completed_count = 25
    assert estimate_remaining_seconds(state, 50) == 150


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_cuda_without_a_device_is_an_error():
    with pytest.raises(InputError, match="no CUDA device"):
        run_small_search(make_orders_table(), device="cuda")


def test_each_visible_gpu_gets_its_own_worker(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    workers = create_cluster_spec(2, devices.get_visible_gpus("auto"), "json", None)["workers"].values()
    assert [worker["options"]["env"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["3", "5"]
