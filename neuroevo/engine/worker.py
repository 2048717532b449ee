"""The functions that run on a Dask worker. They require no setup, so any worker that has neuroevo can run them."""

import ctypes
import faulthandler
import os
import pickle
import platform
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from distributed import get_worker
from distributed.utils import sync

from neuroevo.core.errors import DeviceError
from neuroevo.engine import tls_error_queue  # noqa: F401  # Takes effect on import, in drivers and workers.
from neuroevo.engine.devices import count_gpus
from neuroevo.engine.executor import LazyEvaluator, Task
from neuroevo.kernels.gpu_probe import find_gpu_fault

UNLIMITED_SECONDS = 1e9  #: The timeout of a task that has none.
DEVICE_ERROR_ACTION = "neuroevo-device-error"
_LOG_EVENT_TIMEOUT_SECONDS = 5
_PACKAGES = ("neuroevo-engine", "dask", "distributed", "numpy", "torch")
_MAX_TARGETS = 4  # Several drivers may share a worker, and a killed driver cannot unload its target.
_targets: dict[str, LazyEvaluator] = {}
_transfers: dict[str, defaultdict[int, bytearray]] = {}  # The buffers received so far, by digest and buffer index.
# The watchdog and torch's generators are per process, so a multithreaded worker must run one task at a time.
_task_lock = threading.Lock()


class NotLoadedError(Exception):
    """The worker lacks the target, or part of its transfer. The driver must send it again."""


class TaskCancelled(BaseException):
    """The driver has cancelled the task. It is not an Exception, so that the task cannot catch it by accident."""


@dataclass(frozen=True)
class WorkerInfo:
    """The properties of a worker that the driver validates before using it."""

    versions: dict[str, str]
    has_gpu: bool
    thread_count: int
    digests: tuple[str, ...]  #: Of the targets that it has loaded.


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and the packages that must match between driver and worker.

    Local version labels are removed, so a CPU build of torch on the driver matches a CUDA build on a worker.
    """
    python_version = ".".join(platform.python_version_tuple()[:2])
    return {"Python": python_version} | {name: version(name).partition("+")[0] for name in _PACKAGES}


def get_worker_info(requires_gpu: bool) -> WorkerInfo:
    """Return this worker's WorkerInfo. The GPU is tested only if `requires_gpu`."""
    has_gpu = requires_gpu and count_gpus() > 0 and not find_gpu_fault()
    return WorkerInfo(get_versions(), has_gpu, get_worker().state.nthreads, tuple(_targets))


def receive_chunk(digest: str, buffer_index: int, offset: int, chunk: bytes) -> None:
    """Append `chunk` if it is the next one. Drivers that send the same digest concurrently share the buffers."""
    buffer = _transfers.setdefault(digest, defaultdict(bytearray))[buffer_index]
    if offset == len(buffer):
        buffer += chunk
    for oldest_digest in list(_transfers)[:-_MAX_TARGETS]:
        _transfers.pop(oldest_digest, None)


def load_target(digest: str, buffer_sizes: list[int], preload: str) -> None:
    """Unpickle the received buffers. Large arrays use them as their memory, without a copy."""
    import_module(preload)  # Otherwise the import would count toward the first trial's time.
    received = _transfers.pop(digest, None) or defaultdict(bytearray)
    if digest in _targets:
        return
    buffers = [received[index] for index in range(len(buffer_sizes))]
    if list(map(len, buffers)) != buffer_sizes:
        raise NotLoadedError  # Another driver has evicted the transfer.
    _targets[digest] = pickle.loads(buffers[0], buffers=buffers[1:])
    for oldest_digest in list(_targets)[:-_MAX_TARGETS]:
        unload_target(oldest_digest)


def unload_target(digest: str) -> None:
    """Free the target and any incomplete transfer of `digest`."""
    _targets.pop(digest, None)
    _transfers.pop(digest, None)


def run_task[T](digest: str, task: Task[T], timeout: float | None) -> T | None:
    """Call `task` with the evaluator that was loaded as `digest`. Return None if the driver has cancelled it."""
    if (target := _targets.get(digest)) is None:
        raise NotLoadedError
    with _task_lock, _exit_after_timeout(timeout), suppress(TaskCancelled), _raise_on_cancellation():
        try:
            return task(target.evaluator)
        except DeviceError as error:
            _report_and_exit(error)  # The CUDA context is unusable; only a new process can recover.
    return None


def _report_and_exit(error: DeviceError) -> NoReturn:
    """Put the message in the scheduler's event log, where the driver reads it after the process has exited."""
    try:
        worker, event = get_worker(), {"action": DEVICE_ERROR_ACTION, "message": str(error)}
        log_event = worker.scheduler.log_event  # `Worker.log_event` is batched, and would be lost in the exit.
        sync(worker.loop, log_event, topic=worker.address, msg=event, callback_timeout=_LOG_EVENT_TIMEOUT_SECONDS)
    finally:
        os._exit(1)


@contextmanager
def _exit_after_timeout(seconds: float | None) -> Iterator[None]:
    """End the process after `seconds`, since Dask cannot stop a task. The watchdog is a C thread that needs no GIL."""
    with open(os.devnull, "w") as null_file:
        faulthandler.dump_traceback_later(seconds or UNLIMITED_SECONDS, exit=True, file=null_file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


@contextmanager
def _raise_on_cancellation() -> Iterator[None]:
    """Raise TaskCancelled in this thread if Dask cancels its task, so that a dead driver's trials free the worker."""
    worker = get_worker()
    task, thread_id = worker.state.tasks[worker.get_current_task()], ctypes.c_ulong(threading.get_ident())
    has_ended, lock, set_async_exception = (
        threading.Event(),
        threading.Lock(),
        ctypes.pythonapi.PyThreadState_SetAsyncExc,
    )

    def poll_cancellation() -> None:
        while not has_ended.wait(1) and task.state != "cancelled":
            pass
        with lock:
            if not has_ended.is_set():
                set_async_exception(thread_id, ctypes.py_object(TaskCancelled))

    threading.Thread(target=poll_cancellation, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            has_ended.set()
            set_async_exception(thread_id, None)  # Clears a pending TaskCancelled.
