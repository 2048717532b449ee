"""A loopback-only Dask cluster that starts in the background and stops when its context manager exits.

Other users of the host can reach loopback ports, and Dask executes any task it receives, so the cluster uses TLS with a
temporary key.
"""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Status
from distributed.system import MEMORY_LIMIT
from distributed.utils import silence_logging_cmgr

from neuroevo.core.errors import ClusterError
from neuroevo.engine import tls_error_queue
from neuroevo.engine.dask_executor import DaskExecutor
from neuroevo.engine.executor import WorkerRequirements
from neuroevo.engine.remote import LARGE_TASK_CONFIG
from neuroevo.engine.security import load_security, make_certificates

#: The Dask configuration of every scheduler and worker that neuroevo starts.
CLUSTER_CONFIG = LARGE_TASK_CONFIG | {
    # JobRunner counts worker deaths and retries jobs.
    "distributed.scheduler.allowed-failures": 0,
    # Dask cannot spill an evaluator's memory, so a paused worker would stay paused.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.target": False,
    "distributed.worker.daemon": False,  # A daemon cannot start a data loader's processes.
    "distributed.deploy.lost-worker-timeout": "120s",
    # Each of these wakes a thread that takes the GIL from training, many times a second.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "1s",
    "distributed.worker.memory.monitor-interval": "500ms",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
#: SpecCluster closes a nanny permanently if its worker is absent this long after any exit, even in a later restart.
KEEP_NANNIES_CONFIG = {"distributed.deploy.lost-worker-timeout": "1000d"}
_NO_DASHBOARD = {
    "dashboard_address": "127.0.0.1:0",
    "dashboard": False,
}  # The HTTP server starts regardless.
_SPAWN_POLL_SECONDS = 0.005
_spawn_lock = threading.Lock()


class GpuPinnedNanny(Nanny):
    """A nanny whose worker process has its CUDA_VISIBLE_DEVICES from the start.

    Dask applies `env` after the process has imported `__main__`, which may have initialized CUDA with every GPU.
    A spawned process inherits `os.environ`, which all nannies share, so they spawn one at a time.
    """

    async def instantiate(self) -> Status:
        if not (device := self.env.get("CUDA_VISIBLE_DEVICES")):
            return await super().instantiate()
        while not _spawn_lock.acquire(blocking=False):
            await asyncio.sleep(_SPAWN_POLL_SECONDS)
        driver_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        startup = asyncio.create_task(super().instantiate())
        try:
            os.environ["CUDA_VISIBLE_DEVICES"] = device
            while not (self.pid or startup.done()):
                await asyncio.sleep(_SPAWN_POLL_SECONDS)
        except asyncio.CancelledError:
            startup.cancel()
            raise
        finally:
            if driver_devices is None:
                os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            else:
                os.environ["CUDA_VISIBLE_DEVICES"] = driver_devices
            _spawn_lock.release()
        return await startup


def create_worker_options(index: int, worker_count: int, gpus: Sequence[str], preload: str) -> dict[str, Any]:
    """Return the Nanny arguments of worker `index`: an equal fraction of host memory, and a GPU by round robin."""
    return _NO_DASHBOARD | {
        "nthreads": 1,
        "memory_limit": MEMORY_LIMIT // worker_count,
        "env": {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)] if gpus else ""},
        "preload": [tls_error_queue.__name__, preload],
        "silence_logs": logging.CRITICAL,
    }


def create_cluster_spec(
    worker_count: int, gpus: Sequence[str], preload: str, security: Security | None
) -> dict[str, Any]:
    """Return the SpecCluster arguments for a scheduler and `worker_count` workers, all with TLS on loopback."""
    tls_options = {"host": "127.0.0.1", "protocol": "tls", "security": security}
    options = [tls_options | create_worker_options(index, worker_count, gpus, preload) for index in range(worker_count)]
    return {
        "security": security,
        "scheduler": {"cls": Scheduler, "options": tls_options | _NO_DASHBOARD | {"port": 0}},
        "workers": {
            f"worker-{index}": {"cls": GpuPinnedNanny, "options": worker_options}
            for index, worker_options in enumerate(options)
        },
    }


@contextmanager
def open_local_cluster(
    worker_count: int, gpus: Sequence[str], requirements: WorkerRequirements
) -> Iterator[Callable[[], DaskExecutor]]:
    """Start a cluster in a background thread, and yield a function that waits for it and returns its executor."""
    with ExitStack() as stack:
        stack.enter_context(_preserve_environment())
        stack.enter_context(dask.config.set(CLUSTER_CONFIG | KEEP_NANNIES_CONFIG))
        # The cluster's own `silence_logs` ends before its connections to the killed workers have noticed.
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))

        def start_cluster() -> DaskExecutor:
            # SIGINT reaches the process group, but only the driver must handle it. Workers inherit this thread's
            # signal mask, provided that multiprocessing's tracker, which resets it, is running already.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            tls_directory = Path(stack.enter_context(TemporaryDirectory(prefix="neuroevo-")))
            make_certificates(tls_directory)
            try:
                cluster = SpecCluster(
                    **create_cluster_spec(worker_count, gpus, requirements.preload, load_security(tls_directory))
                )
            except Exception as error:
                raise ClusterError(
                    f"The workers did not start ({error}). A script that sets workers= needs the guard "
                    "`if __name__ == '__main__':`. With workers=0, trials run in the calling process."
                ) from error
            stack.callback(_stop_cluster, cluster)
            client = stack.enter_context(Client(cluster, set_as_default=False))
            return stack.enter_context(DaskExecutor(client, requirements, is_remote=False))

        with ThreadPoolExecutor(1) as thread_pool:
            yield thread_pool.submit(start_cluster).result


def kill_workers(nannies: Iterable[Nanny]) -> None:
    """Send SIGKILL to the nannies' workers. They have no state to save, and a graceful stop waits for running tasks."""
    for nanny in nannies:
        if nanny.process is not None and (pid := nanny.pid):
            nanny.close_gracefully()  # Prevents the nanny from restarting the worker.
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _stop_cluster(cluster: SpecCluster) -> None:
    async def kill_on_event_loop() -> None:
        kill_workers(cluster.workers.values())

    cluster.sync(kill_on_event_loop)
    cluster.close()


@contextmanager
def _preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit. Nannies write their workers' variables to it, such as OMP_NUM_THREADS=1."""
    saved_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved_environment.keys():
            del os.environ[name]
        os.environ.update(saved_environment)
