"""Runs on external Dask clusters, snapshots and dry runs. The tests start every scheduler, on loopback."""

import json
import os
import re
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from distributed import Client, LocalCluster, get_worker
from support import (
    CLI_COMMAND,
    LOOPBACK_CLUSTER_OPTIONS,
    get_reproducible_results,
    make_orders_table,
    read_events,
    run_cli,
    run_small_search,
    wait_until,
)

import neuroevo as ne
from neuroevo.engine import worker
from neuroevo.engine.devices import count_gpus
from neuroevo.engine.security import load_security, make_certificates, resolve_address
from neuroevo.storage import run_directory

SPACE = {"x": ne.Float(0, 1)}


def run_minimize(function=lambda genes: genes["x"], **options):
    return ne.minimize(function, SPACE, **{"evaluations": 6, "strategy": "random", "quiet": True} | options)


@pytest.mark.slow
def test_default_cluster_matches_in_process_run_and_unloads_data(client):
    options = {"evaluations": 30, "parallel": 3}
    assert get_reproducible_results(
        run_small_search(make_orders_table(), client=client, **options)
    ) == get_reproducible_results(run_small_search(make_orders_table(), **options))
    assert not any(client.run(lambda: list(sys.modules["neuroevo.engine.worker"]._targets)).values())


def test_user_module_is_sent_to_workers_and_edits_take_effect(client, tmp_path):
    stage = {"kind": "minimize", "function": "user_module:f", "space": SPACE, "strategy": "random"}
    for value in (1, 22):
        (tmp_path / "user_module.py").write_text(f"def helper(): return {value}\ndef f(genes): return helper()")
        sys.modules.pop("user_module", None)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            assert ne.run({"stage": [stage]}, client=client, evaluations=2, quiet=True).pick().score == value


def test_version_mismatch_excludes_a_worker_and_raises_if_all_mismatch(client, monkeypatch):
    def set_numpy_version(version):
        from neuroevo.engine import worker

        worker.get_versions()["numpy"] = version

    mismatched_address, actual_version = next(iter(client.nthreads())), worker.get_versions()["numpy"]
    client.run(set_numpy_version, "1.0", workers=[mismatched_address])
    try:
        with pytest.warns(UserWarning, match=f"{mismatched_address} is excluded. It has numpy 1.0"):
            run = run_minimize(lambda _: os.getpid(), client=client)
        assert client.run(os.getpid)[mismatched_address] not in set(run.trials()["error"])
        client.run(set_numpy_version, "1.0")
        with pytest.raises(ne.InputError, match=r"has numpy 1\.0, and the driver has"):
            run_minimize(client=client)
    finally:
        client.run(set_numpy_version, actual_version)


def test_device_cuda_rejects_workers_without_a_gpu(client):
    if any(client.run(count_gpus).values()):
        pytest.skip("this machine has a GPU")
    with pytest.raises(ne.InputError, match="has no CUDA device"):
        run_small_search(make_orders_table(), client=client, device="cuda")


def test_killed_driver_frees_its_worker_without_a_restart(client, tmp_path):
    script = f"""
import time, pathlib, neuroevo as ne
def loop_forever(genes):
    pathlib.Path({str(tmp_path / "started")!r}).touch()
    while True: time.sleep(0.01)
space = {{"x": ne.Float(0, 1)}}
ne.minimize(loop_forever, space, scheduler={client.scheduler.address!r}, out={str(tmp_path / "run")!r})
"""
    initial_pids = client.run(os.getpid)
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        wait_until((tmp_path / "started").exists)
        driver.kill()
    wait_until(lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()), 20)
    assert client.run(os.getpid) == initial_pids


@pytest.mark.slow
def test_worker_that_joins_during_the_run_gets_trials(tmp_path):
    def wait_for_both_workers(_):
        (tmp_path / str(name := get_worker().name)).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.02)
        return float(name)

    def add_worker_after_first_trial_starts():
        wait_until((tmp_path / "0").exists)
        cluster.scale(2)

    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **LOOPBACK_CLUSTER_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        threading.Thread(target=add_worker_after_first_trial_starts, daemon=True).start()
        run = run_minimize(wait_for_both_workers, client=client, time=600, trial_timeout=60)
    assert set(run.trials()["error"]) == {0, 1}


def test_cluster_without_workers_raises_after_worker_timeout():
    with (
        LocalCluster(n_workers=0, **LOOPBACK_CLUSTER_OPTIONS) as cluster,
        pytest.raises(ne.ClusterError, match=r"no worker for 1 s.* worker_timeout"),
    ):
        run_minimize(scheduler=cluster.scheduler_address, worker_timeout=1)


@pytest.mark.slow
def test_each_visible_gpu_gets_a_worker_pinned_to_it(tmp_path):
    script = "import neuroevo.engine.devices as d, neuroevo.cli.main as m; d.count_gpus = lambda: 2; m.main()"
    make_certificates(tls := tmp_path / "tls")
    with LocalCluster(n_workers=0, security=load_security(tls), **LOOPBACK_CLUSTER_OPTIONS) as cluster:
        (tmp_path / "scheduler.json").write_text(json.dumps({"address": cluster.scheduler_address}))
        command = [sys.executable, "-c", script, "worker", tmp_path / "scheduler.json", "--tls", tls]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "3,5"}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as host, Client(cluster) as client:
            try:
                client.wait_for_workers(2, timeout=60)
                assert sorted(client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).values()) == ["3", "5"]
                processes = [parent := psutil.Process(host.pid), *parent.children()]
                assert {connection.laddr.ip for process in processes for connection in process.net_connections()} == {
                    "127.0.0.1"
                }
            finally:
                host.terminate()
            assert b"Traceback" not in host.communicate(timeout=20)[1]
        make_certificates(tmp_path / "other")
        with pytest.raises(ne.ClusterError, match="same certificates"):
            run_minimize(scheduler=cluster.scheduler_address, tls=tmp_path / "other")
    assert (tls / "key.pem").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("address", "tls", "expected_message"),
    [
        ("192.0.2.1:8786", None, "anyone who can reach it"),
        ("tcp://0.0.0.0:8786", None, "anyone who can reach it"),
        ("tls://127.0.0.1:1", None, "needs --tls"),
        ("tcp://127.0.0.1:1", "certificates", "not a tls://"),
        ("127.0.0.1:1", "missing", "neuroevo certificates"),
        ("127.0.0.1:port", None, "scheduler's address"),
        ("missing.json", None, "scheduler file"),
    ],
)
def test_unsafe_or_malformed_address_is_rejected_without_connecting(address, tls, expected_message):
    with pytest.raises(ne.InputError, match=expected_message):
        resolve_address(address, tls, insecure=False)


def test_tls_is_optional_on_loopback_or_with_insecure():
    assert resolve_address("127.0.0.1", None, False) == ("tcp://127.0.0.1:8786", None)
    assert resolve_address("192.0.2.1:1", None, True) == ("tcp://192.0.2.1:1", None)


@pytest.mark.slow
def test_run_with_injected_faults_matches_uninterrupted_run():
    script = Path(__file__).parent.parent / "scripts" / "chaos.py"
    process = subprocess.run([sys.executable, script, "small"], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


def test_full_disk_leaves_a_resumable_run(tmp_path):
    (tmp_path / "objective.py").write_text("def f(genes): return genes['x']")
    stage = '[[stage]]\nkind = "minimize"\nfunction = "objective:f"\nstrategy = "random"\n'
    stage += "space.x = { min = 0.0, max = 1.0 }"
    (tmp_path / "pipeline.toml").write_text(stage)
    arguments = ["run", "pipeline.toml", "--evaluations=50", "--workers=0", "--out"]

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    failed_process = subprocess.run(
        [*CLI_COMMAND, *arguments, "run"], cwd=tmp_path, preexec_fn=limit_file_size, capture_output=True
    )
    assert failed_process.returncode == 1
    assert re.search(b"Error: Cannot write to run: .* the same command resumes", failed_process.stderr.splitlines()[-1])
    assert 0 < len(read_events(tmp_path / "run", "done")) < 50
    assert run_cli(*arguments, "run", cwd=tmp_path).stdout == run_cli(*arguments, "uninterrupted", cwd=tmp_path).stdout


@pytest.mark.parametrize("evaluations", [40, 41, 45])
def test_snapshot_gives_the_same_status_and_front_as_the_journal(tmp_path, monkeypatch, evaluations):
    monkeypatch.setattr(run_directory, "_LINES_BETWEEN_SNAPSHOTS", 17)
    space = {"x": ne.Float(0, 1), "y": ne.Float(0, 1)}
    options = {
        "cost": lambda genes: {"size": genes["y"]},
        "strategy": "nsga2",
        "population": 4,
        "parallel": 3,
        "quiet": True,
    }
    ne.minimize(lambda genes: genes["x"] / (genes["y"] > 0.3), space, evaluations=evaluations, out=tmp_path, **options)
    from_snapshot = ne.load(tmp_path)
    (tmp_path / "recap.json").unlink()
    from_journal = ne.load(tmp_path)
    assert (from_snapshot.status(), from_snapshot.get_front_rows()) == (
        from_journal.status(),
        from_journal.get_front_rows(),
    )
    assert len(from_snapshot._directory.state.completed_trials) < len(from_journal._directory.state.completed_trials)
    assert len(from_snapshot.trials()) == evaluations


def test_dry_run_estimates_candidate_count_and_writes_no_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("neuroevo.pipeline.dry_run._MIN_SECONDS", 1)
    run_minimize(lambda _: time.sleep(0.1) or 0, evaluations=None, time="1h", dry_run=True, out=tmp_path / "run")
    estimate = re.search(r"about ([\d,]+) candidates", capsys.readouterr().out)[1]
    assert 3600 < int(estimate.replace(",", "")) <= 36_000
    assert not list(tmp_path.iterdir())


def test_dry_run_rejects_an_incompatible_resume(tmp_path):
    run_minimize(out=tmp_path)
    with pytest.raises(ne.InputError, match="seed was 0"):
        run_minimize(out=tmp_path, seed=1, dry_run=True)
