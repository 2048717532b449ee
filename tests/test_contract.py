"""The invariants of docs/design.md, checked over the components in the registry."""

import json
import os
import pickle
import random
import shutil

import numpy as np
import psutil
import pytest
import torch
from distributed import Client
from registry_names import GRADIENT_TRAINER_NAMES
from support import get_reproducible_results, make_bar_images, make_orders_table, read_events, run_small_search

import neuroevo as ne
from neuroevo.core.builtins import REGISTRY
from neuroevo.engine.executor import WorkerRequirements
from neuroevo.engine.local_cluster import open_local_cluster
from neuroevo.storage.run_directory import RunWriter

TABLE = make_orders_table()
COMPONENT_SETTINGS = [
    *({"strategy": name} for name in REGISTRY["strategy"] if name != "nsga2-bayes"),
    *({"trainer": name} for name in GRADIENT_TRAINER_NAMES),
    {"trainer": "pso,adam"},
    {"encoding": "cnn"},
    {"encoding": "nsga-net", "strategy": "nsga2-bayes"},
    {"encoding": "ippso", "strategy": "pso"},
]


def mark_if_slow(settings):
    is_slow = {"guided-trees", "pso,adam", "nsga-net", "ippso"} & set(settings.values())
    return pytest.param(settings, marks=[pytest.mark.slow] if is_slow else [])


@pytest.fixture(
    scope="module",
    params=list(map(mark_if_slow, COMPONENT_SETTINGS)),
    ids=lambda settings: next(iter(settings.values())),
)
def run_search(request, small_mlp):
    """A function that runs a search long enough to have offspring, promotions and a final stage."""
    options = {"encoding": small_mlp, "evaluations": 60, "parallel": 2, "effort": 2} | request.param
    if "encoding" in request.param:
        options |= {"evaluations": 9, "limit": "flops<=200k"}
    if request.param == {"trainer": "pso,adam"}:  # Its candidates are proposed one at a time.
        options["evaluations"] = 12
    data = make_bar_images() if "encoding" in request.param else TABLE
    return lambda **overrides: run_small_search(data, **options | overrides)


@pytest.fixture(scope="module")
def reference_run(run_search):
    """An uninterrupted in-process run, which must leave the global random states and the thread count unchanged."""

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    torch.set_num_threads(2)
    expected_states = get_rng_states()
    (run := run_search()).pick()
    actual_states, thread_count = get_rng_states(), torch.get_num_threads()
    torch.set_num_threads(1)
    assert (actual_states, thread_count) == (expected_states, 2)
    return run


class SimulatedKill(BaseException):
    """Simulates SIGKILL. No `except Exception` in the driver catches it."""


def kill_after_events(monkeypatch, count):
    """Let the driver append `count` journal events, and raise in place of each later one."""
    append_event, remaining_writes = RunWriter.append_event, iter(range(count))

    def append_or_raise(self, *arguments, **fields):
        if next(remaining_writes, None) is None:
            raise SimulatedKill
        append_event(self, *arguments, **fields)

    monkeypatch.setattr(RunWriter, "append_event", append_or_raise)


def test_a_seed_gives_the_same_run_on_any_number_of_workers(run_search, reference_run, client):
    in_process = reference_run
    assert set(in_process.trials()["purpose"]) - {"finishing", "cross-validation"} == {"new", "promoted"}
    assert in_process.trials()["purpose"].nunique() == 3
    assert (
        get_reproducible_results(in_process)
        == get_reproducible_results(run_search(client=client))
        != get_reproducible_results(run_search(seed=1))
    )


def test_repeatedly_killed_run_equals_an_uninterrupted_one(run_search, reference_run, tmp_path, monkeypatch):
    for launch_index in range(200):
        with monkeypatch.context() as patch:
            kill_after_events(patch, 5 + launch_index % 3)
            try:
                run = run_search(out=tmp_path / str(launch_index))
                break
            except SimulatedKill:
                with (tmp_path / str(launch_index) / "journal.jsonl").open("a") as journal:
                    journal.write('{"event":"done","clo')
                assert ne.load(tmp_path / str(launch_index)).status()["state"] == "interrupted"
                shutil.move(tmp_path / str(launch_index), tmp_path / str(launch_index + 1))
    assert launch_index > 2
    assert get_reproducible_results(run) == get_reproducible_results(reference_run)
    jobs = [event["job"] for event in read_events(run.path, "done")]
    assert len(jobs) == len(set(jobs))


def test_reported_errors_are_those_of_the_saved_weights(reference_run):
    run = reference_run
    x, y = (
        (TABLE, TABLE["grade"].to_numpy())
        if run.settings["stage"][0]["encoding"].endswith("toml")
        else make_bar_images()
    )
    for row in run.get_front_rows():
        is_misclassified = run.pick(row["id"]).predict(x) != y
        assert (is_misclassified[run.rows("val")].mean(), is_misclassified[run.rows("test")].mean()) == (
            row["val_error"],
            row["test_error"],
        )


def test_no_trial_is_repeated_and_constraints_apply_before_training(run_search, reference_run):
    max_params = int(reference_run.trials()["params"].head(4).median())
    trials = run_search(limit=f"params<={max_params}").trials()
    assert trials["params"].max() <= max_params
    assert not trials.assign(genome=trials["genome"].map(str)).duplicated(["genome", "purpose", "start", "steps"]).any()
    assert trials.query("purpose == 'new'")["genome"].map(str).is_unique


def test_test_split_does_not_affect_trials_or_front():
    test_table = make_orders_table(60, seed=1)
    first, second = (run_small_search(TABLE, test=test) for test in (test_table, test_table.assign(size=9, grade=3)))
    assert get_reproducible_results(first)[0] == get_reproducible_results(second)[0]
    assert first.front()["id"].equals(second.front()["id"])
    assert not first.front()["test_error"].equals(second.front()["test_error"])


def test_opening_a_run_needs_no_pickle_and_no_encoding_file(tmp_path, small_mlp, monkeypatch):
    encoding = shutil.copy(small_mlp, tmp_path / "custom.toml")
    run_small_search(TABLE, encoding=encoding, out=tmp_path / "run")
    os.remove(encoding)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert len(ne.load(tmp_path / "run").pick().predict(TABLE)) == len(TABLE)
    assert {path.suffix for path in (tmp_path / "run").rglob("*.*")} == {
        ".json",
        ".jsonl",
        ".backup",
        ".log",
        ".npz",
        ".safetensors",
    }
    assert json.loads((tmp_path / "run" / "run.json").read_text())["format"] == 2


def test_local_cluster_uses_tls_on_loopback_and_cleans_up():
    environment, existing_children = dict(os.environ), psutil.Process().children()
    with open_local_cluster(1, [], WorkerRequirements("cpu", "json", 60)) as get_executor:
        get_executor()
        workers = [
            child
            for child in psutil.Process().children()
            if child not in existing_children and "spawn_main" in " ".join(child.cmdline())
        ]
        sockets = [socket for process in (psutil.Process(), *workers) for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        addresses = [get_executor()._client.scheduler.address, *get_executor()._client.nthreads()]
        assert all(address.startswith("tls://") for address in addresses)
        with pytest.raises(OSError):
            Client(addresses[0].replace("tls", "tcp"), timeout=0.3, set_as_default=False)
    assert len(workers) == 1
    assert not workers[0].is_running()
    assert dict(os.environ) == environment


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("data", [TABLE, make_bar_images()], ids=["table", "images"])
def test_search_trains_on_cuda(data, workers):
    run = run_small_search(data, device="cuda", workers=workers, effort=30)
    assert set(run.trials()["device"]) == {"cuda"}
    assert run.status()["failed"] == 0
    assert run.pick().test_error < 0.3
