"""Memory limits, data transfer, retirement, device errors and GPU pinning, on loopback clusters without torch."""

import json
import math
import os
import runpy
import socket
import ssl
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import dask
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster, get_worker
from support import LOOPBACK_CLUSTER_OPTIONS, wait_until

import neuroevo as ne
from neuroevo.core.errors import DeviceError
from neuroevo.engine import dask_executor, worker, worker_health
from neuroevo.engine.executor import WorkerLostError, WorkerRequirements
from neuroevo.engine.jobs import ExecutorPool
from neuroevo.engine.local_cluster import KEEP_NANNIES_CONFIG, open_local_cluster
from neuroevo.engine.security import load_security, make_certificates
from neuroevo.engine.serialization import CHUNK_BYTES, serialize_target

MEMORY_LIMIT = 250 * 2**20


@contextmanager
def create_executor(client, worker_timeout=600, remaining_seconds=math.inf):
    requirements = WorkerRequirements("cpu", "json", worker_timeout, lambda: remaining_seconds)
    with dask_executor.DaskExecutor(client, requirements, is_remote=False) as executor:
        yield executor


def start_evaluators(executor, evaluator):
    executor.start_evaluators(lambda: evaluator)


def run_task(executor, *arguments):
    """Call the worker's evaluator, which is a function here, and return the completed future."""
    future = executor.submit(methodcaller("__call__", *arguments), key="test", timeout=60)
    wait_until(lambda: executor.wait_for_any([future], 0.05))
    return future


def set_paused(client, is_paused, **options):
    def set_pause_fraction(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if is_paused else 0.8

    client.run(set_pause_fraction, **options)
    wait_until(
        lambda: (
            set(client.run(lambda dask_worker: dask_worker.status.name == "paused", **options).values()) == {is_paused}
        )
    )


@pytest.fixture
def pausable_client(client):
    yield client
    set_paused(client, False)


@pytest.fixture(scope="module")
def shared_small_cluster_client():
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": MEMORY_LIMIT, "lifetime_restart": True}
    with (
        dask.config.set(KEEP_NANNIES_CONFIG | {"distributed.worker.memory.pause": False}),
        LocalCluster(**options, **LOOPBACK_CLUSTER_OPTIONS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def small_cluster_client(shared_small_cluster_client):
    shared_small_cluster_client.submit(os.getpid, pure=False).result(90)  # Waits for the previous test's restart.
    return shared_small_cluster_client


@pytest.mark.parametrize(
    ("limits", "max_exits"),
    [({"worker_timeout": 600}, 2), ({"worker_timeout": 0.1}, math.inf)],
    ids=["count", "timeout"],
)
def test_data_above_memory_limit_ends_run(small_cluster_client, monkeypatch, limits, max_exits):
    class OversizedTarget:
        def __reduce__(self):
            return (lambda: (b"x" * MEMORY_LIMIT, time.sleep(60))), ()

    monkeypatch.setattr(worker_health, "_MAX_EXITS_PER_WORKER", max_exits)
    with (
        create_executor(small_cluster_client, **limits) as executor,
        pytest.warns(UserWarning, match="memory"),
        pytest.raises(ne.ClusterError, match=r"memory.* \(memory_limit is 250.00 MiB\)"),
    ):
        start_evaluators(executor, OversizedTarget())


@pytest.mark.slow
def test_memory_limit_below_startup_size_ends_run(monkeypatch):
    """The nanny kills each restarted worker before it registers with the scheduler."""
    monkeypatch.setattr("neuroevo.engine.local_cluster.MEMORY_LIMIT", 2**20)
    with (
        open_local_cluster(1, [], WorkerRequirements("cpu", "json", 600)) as start_executor,
        pytest.warns(UserWarning),
        pytest.raises(ne.ClusterError, match="memory limit"),
    ):
        start_evaluators(executor := start_executor(), time.sleep)
        run_task(executor, 30)
        run_task(executor, 30)


@pytest.mark.slow
def test_memory_kills_name_the_limit_and_end_run_after_time_budget(small_cluster_client, monkeypatch):
    monkeypatch.setattr(worker_health, "_MAX_EXITS_PER_WORKER", 2)
    with create_executor(small_cluster_client, remaining_seconds=0) as executor, pytest.warns(match="memory"):
        start_evaluators(executor, lambda: (b"x" * MEMORY_LIMIT, time.sleep(60)))
        assert run_task(executor).exception().reason == "The worker exceeded its memory limit of 250.00 MiB."
        with pytest.raises(ne.ClusterError, match="killed workers 2 time"):
            run_task(executor)
            run_task(executor)


def test_device_error_text_reaches_driver_and_worker_is_replaced(small_cluster_client):
    def get_pid(is_device_broken):
        if is_device_broken:
            raise DeviceError("no kernel image is available")
        return os.getpid()

    with create_executor(small_cluster_client) as executor, pytest.warns(match="no kernel image is available"):
        start_evaluators(executor, get_pid)
        first_pid = run_task(executor, False).result()
        error = run_task(executor, True).exception()
        assert (type(error), error.reason) == (WorkerLostError, "no kernel image is available")
        assert run_task(executor, False).result() not in (first_pid, None)


def test_retirement_reruns_task_and_is_not_a_death(small_cluster_client, tmp_path):
    def retire_on_first_attempt(marker_path):
        if not marker_path.exists():
            marker_path.touch()
            dask_worker = get_worker()
            dask_worker.loop.add_callback(dask_worker.close_gracefully)  # What --lifetime calls.
            while dask_worker.status.name not in ("closing", "closed"):
                time.sleep(0.01)
            return "first attempt"
        return "second attempt"

    with create_executor(small_cluster_client) as executor:
        start_evaluators(executor, retire_on_first_attempt)
        future = run_task(executor, tmp_path / "marker")
    assert future.result() == "second attempt"


@pytest.mark.parametrize("limits", [{"worker_timeout": 1}, {"remaining_seconds": 0}], ids=["timeout", "time budget"])
def test_paused_cluster_ends_run(pausable_client, monkeypatch, limits):
    monkeypatch.setattr(worker_health, "_MIN_PAUSE_SECONDS", 0.1)
    set_paused(pausable_client, True)
    with (
        create_executor(pausable_client, **limits) as executor,
        pytest.warns(UserWarning, match="paused"),
        pytest.raises(ne.ClusterError, match=r"paused \d worker.* memory"),
    ):
        start_evaluators(executor, abs)


def test_tasks_skip_a_paused_worker_until_it_resumes(pausable_client, caplog):
    paused_address, running_address = pausable_client.nthreads()
    with create_executor(pausable_client) as executor, pytest.warns(UserWarning, match="paused 1 worker"):
        start_evaluators(executor, lambda: get_worker().address)
        wait_until(lambda: executor.free_slot_count == 2)
        set_paused(pausable_client, True, workers=[paused_address])
        assert ExecutorPool(executor, 600).map_tasks([methodcaller("__call__")] * 4) == [running_address] * 4
        wait_until(lambda: executor.wait_for_any([], 0.05) or executor.free_slot_count == 1)
        executor.wait_for_any([], 0)
        set_paused(pausable_client, False)
        wait_until(lambda: run_task(executor).result() == paused_address)
    assert "FutureCancelledError" not in caplog.text


def test_load_without_progress_times_out(client, monkeypatch, tmp_path):
    def wait_for_release():
        while not (tmp_path / "release").exists():
            time.sleep(0.02)

    class BlockingTarget:
        def __reduce__(self):
            return wait_for_release, ()

    monkeypatch.setattr(dask_executor, "_MIN_LOAD_STEP_TIMEOUT_SECONDS", 0)
    try:
        with create_executor(client, worker_timeout=1) as executor, pytest.raises(ne.ClusterError, match="no progress"):
            start_evaluators(executor, BlockingTarget())
    finally:
        (tmp_path / "release").touch()
        wait_until(lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()))
        client.run(lambda: sys.modules["neuroevo.engine.worker"]._targets.clear())


def test_transfer_holds_one_copy_on_worker_and_none_on_driver():
    data = np.random.default_rng(0).random(2**24)
    with open_local_cluster(1, [], WorkerRequirements("cpu", worker.__name__, 60)) as start_executor:
        executor = start_executor()
        executor._client.run(lambda: tracemalloc.start())
        tracemalloc.start()
        try:
            start_evaluators(executor, data)
            driver_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        [worker_peak] = executor._client.run(lambda: tracemalloc.get_traced_memory()[1]).values()
        assert ExecutorPool(executor, 60).map_tasks([methodcaller("sum")]) == [data.sum()]
    assert driver_peak < 0.5 * data.nbytes
    assert data.nbytes < worker_peak < 1.5 * data.nbytes


def send_chunks(serialized, chunks):
    for buffer_index, offset, chunk in chunks:
        worker.receive_chunk(serialized.digest, buffer_index, offset, bytes(chunk))


@pytest.fixture
def worker_targets(monkeypatch):
    monkeypatch.setattr(worker, "_transfers", {})
    monkeypatch.setattr(worker, "_targets", {})
    return worker._targets


def test_transfer_preserves_values_layout_and_autograd_flags(worker_targets):
    matrix = torch.rand(1100, 1000)
    images = matrix.reshape(10, 11, 100, 100).contiguous(memory_format=torch.channels_last)
    tensors = [matrix, matrix.T, matrix[::2], images, matrix.bfloat16(), matrix > 0.5, matrix.clone().requires_grad_()]
    tensors += [torch.nn.Parameter(matrix.clone()), matrix[:2], matrix[:0]]
    arrays = [matrix.numpy(), matrix.numpy().T, matrix.numpy()[:, ::2], np.array(["a", None])]
    serialized = serialize_target((tensors, arrays), with_code=False)
    send_chunks(serialized, serialized.iterate_chunks())
    worker.load_target(serialized.digest, serialized.buffer_sizes, "json")
    actual_tensors, actual_arrays = worker_targets[serialized.digest]
    for actual, expected in zip(actual_tensors, tensors, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
        assert (type(actual), actual.requires_grad) == (type(expected), expected.requires_grad)
    for actual, expected in zip(actual_arrays, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable


def test_large_tensor_is_serialized_without_a_copy():
    tensor = torch.zeros(2**20)
    _, buffer = serialize_target(tensor, with_code=False).buffers
    assert np.shares_memory(np.asarray(buffer), tensor.numpy())


def test_incomplete_transfer_is_rejected_and_duplicate_chunks_are_ignored(worker_targets):
    data = np.arange(3 * CHUNK_BYTES // 8)
    serialized = serialize_target(data, with_code=False)
    chunks = list(serialized.iterate_chunks())
    send_chunks(serialized, chunks[:2] + chunks[3:])
    with pytest.raises(worker.NotLoadedError):
        worker.load_target(serialized.digest, serialized.buffer_sizes, "json")
    send_chunks(serialized, chunks[:3] + chunks)
    worker.load_target(serialized.digest, serialized.buffer_sizes, "json")
    np.testing.assert_array_equal(worker_targets[serialized.digest], data)


def test_broken_tls_connection_does_not_affect_another(tmp_path):
    make_certificates(tmp_path / "tls")
    security = load_security(tmp_path / "tls")

    @contextmanager
    def create_connection():
        server_context = security.get_listen_args("scheduler")["ssl_context"]
        server_socket, client_socket = socket.socketpair()
        with ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(server_context.wrap_socket, server_socket, server_side=True)
            client_context = security.get_connection_args("client")["ssl_context"]
            with client_context.wrap_socket(client_socket) as client, accepted.result() as server:
                yield server, client

    with create_connection() as (broken, broken_peer), create_connection() as (healthy, _):
        broken_peer.close()
        with pytest.raises(OSError):
            broken.send(b"x")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


def test_workers_are_pinned_before_they_import_the_main_script():
    script = Path(__file__).with_name("print_worker_devices.py")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "3,5"}
    output = subprocess.check_output([sys.executable, script], env=environment, timeout=120)
    assert json.loads(output) == [["3", "5"], ["3", "5"], "3,5"]


def test_slurm_script_sets_lost_worker_timeout_in_the_cluster_process(monkeypatch, tmp_path):
    config_key, timeouts, cluster = "distributed.deploy.lost-worker-timeout", [], MagicMock()
    cluster.adapt.side_effect = lambda **_: timeouts.append(dask.config.get(config_key))
    cluster.wait_for_workers.side_effect = SystemExit  # The driver is not started.
    cluster.__exit__.return_value = False
    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=lambda **_: cluster))
    monkeypatch.setattr("sys.argv", ["slurm.py", "--logs", str(tmp_path), "--", "search"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit):
        runpy.run_path(Path(__file__).parent.parent / "scripts" / "slurm.py")
    assert timeouts == ["120s"]
