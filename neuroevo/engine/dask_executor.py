"""The `Executor` for any Dask cluster, whatever its scheduler's configuration.

Each worker has a coroutine on the client's event loop, which validates it, sends it the evaluator factory (the target),
and submits one task at a time. Tasks are pinned to their worker, so the scheduler never retries one, and a worker's
death is attributed to that task alone.
"""

import asyncio
import pickle
import queue
import time
import uuid
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self, cast

from dask.utils import format_bytes
from distributed import Client, KilledWorker

from neuroevo.core import signals
from neuroevo.core.errors import ClusterError, InputError
from neuroevo.engine import worker
from neuroevo.engine.executor import (
    EvaluatorFactory,
    LazyEvaluator,
    Task,
    TrialTimeoutError,
    WorkerLostError,
    WorkerRequirements,
)
from neuroevo.engine.serialization import CHUNK_BYTES, serialize_call, serialize_target
from neuroevo.engine.worker_health import WorkerHealth

_POLL_SECONDS, _SCHEDULER_TIMEOUT_SECONDS = 0.25, 60
# Added to a task's timeout. The watchdog has ended the worker by then, so no reply means that the host is unreachable.
_GRACE_SECONDS = 10
_STRAGGLER_SECONDS = 3  # How long `start_evaluators` waits for workers that are busy with other clients' tasks.
_MAX_BYTES_IN_FLIGHT = 2**25  # The data passes through the scheduler's memory.
_MIN_LOAD_STEP_TIMEOUT_SECONDS = 60  # Importing torch can take longer than a short worker timeout.
_MAX_RETIREMENTS = 10  # Per task. Without a limit, one that is longer than the workers' lifetime would never end.
_WORKERS_PER_QUEUED_TASK = 5
_CONNECTION_LOST_MESSAGE = "The connection to the scheduler is lost. Once it is up, the same command resumes the run."


@dataclass
class _Submission:
    """A task that is queued or running, and the future that receives its result."""

    task: Task[object]
    key: str
    timeout: float | None
    future: Future[object] = field(default_factory=Future)
    retirement_count: int = 0  #: The number of workers that retired while they ran it.


@dataclass(frozen=True)
class _Completion:
    """The end of a submission, passed from the client's event loop to the driver's thread."""

    submission: _Submission
    value: object = None
    error: TrialTimeoutError | WorkerLostError | None = None


class DaskExecutor:
    """An `Executor` on the workers of a Dask client."""

    def __init__(self, client: Client, requirements: WorkerRequirements, is_remote: bool) -> None:
        self._client, self._requirements, self._is_remote = client, requirements, is_remote
        self._loop = client.loop.asyncio_loop  # type: ignore[union-attr]
        self._submissions: asyncio.Queue[_Submission] = asyncio.Queue()
        self._events: queue.SimpleQueue[_Completion | Exception] = queue.SimpleQueue()
        self._worker_tasks: dict[str, asyncio.Task[None]] = {}  #: The `_serve_worker` task of each address.
        self._admitted_addresses: set[str] = set()  #: Workers that have passed the version and GPU checks.
        self._ready_addresses: set[str] = set()  #: Admitted workers that have loaded the target.
        self._rejection_reasons: dict[str, str] = {}  #: By address.
        self._warning_keys: set[str] = set()
        self._health, self._is_monitoring = WorkerHealth(client), True
        self._loaded_addresses: set[str] = set()  #: Workers that have been ready at least once.
        self._load_progress_times: dict[str, float] = {}  #: When each loading worker last made progress.
        self._exit_reports: set[asyncio.Task[None]] = set()
        self._pending_count, self._digest, self._last_available_time = 0, "", time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._digest:
            addresses, message = list(self._health.addresses), serialize_call(worker.unload_target, self._digest)
            self._monitor_future.cancel()
            with suppress(Exception):  # If the cluster has shut down, its copy of the data is freed.
                if self._is_remote and addresses:
                    self._client.run(pickle.loads, message, workers=addresses, on_error="ignore", callback_timeout=2)

    @property
    def worker_count(self) -> int:
        return len(self._admitted_addresses)

    def start_evaluators(self, create_evaluator: EvaluatorFactory) -> None:
        """Send `create_evaluator` to the workers. Return once one is ready and the connected ones are validated."""
        self._target = serialize_target(LazyEvaluator(create_evaluator), self._is_remote)
        self._digest = self._target.digest
        chunk_bytes = min(CHUNK_BYTES, max(self._target.buffer_sizes))
        self._transfer_semaphore = asyncio.Semaphore(_MAX_BYTES_IN_FLIGHT // chunk_bytes)
        self._monitor_future = asyncio.run_coroutine_threadsafe(self._monitor_workers(), self._loop)
        start_time = self._last_available_time = time.monotonic()
        while not self._ready_addresses or (
            len(self._worker_tasks) > self.worker_count + len(self._rejection_reasons)
            and time.monotonic() - start_time < _STRAGGLER_SECONDS
        ):
            signals.raise_if_interrupted()
            rejections = list(self._rejection_reasons.items())
            if rejections and len(rejections) == len(self._worker_tasks) and not self._health.stalled:
                raise InputError("No worker meets the requirements of this run. {} {}".format(*rejections[0]))
            if not self._health.addresses and time.monotonic() - start_time > _STRAGGLER_SECONDS:
                timeout = self._requirements.worker_timeout
                self._warn_once(f"The cluster has no worker yet. Waiting up to {timeout:.0f} s (worker_timeout).")
            self._process_events(0.005)

    @property
    def free_slot_count(self) -> int:
        """The number of further tasks to accept. A few are queued, so workers stay busy while the driver proposes."""
        return len(self._ready_addresses) + len(self._ready_addresses) // _WORKERS_PER_QUEUED_TASK - self._pending_count

    def submit[T](self, task: Task[T], *, key: str, timeout: float | None) -> Future[T]:
        self._pending_count += 1
        self._loop.call_soon_threadsafe(self._submissions.put_nowait, submission := _Submission(task, key, timeout))
        return cast("Future[T]", submission.future)

    def wait_for_any[T](self, futures: Collection[Future[T]], timeout: float) -> list[Future[T]]:
        for address, reason in list(self._rejection_reasons.items()):
            self._warn_once(f"The worker {address} is excluded. It {reason}", reason)
        self._process_events(timeout)
        return [future for future in futures if future.done()]

    def _process_events(self, timeout: float) -> None:
        """Handle the event loop's events, waiting up to `timeout` seconds for the first completion."""
        with suppress(queue.Empty):
            while True:
                event = self._events.get(timeout=timeout)
                if isinstance(event, Warning):
                    self._warn_once(str(event))
                elif isinstance(event, Exception):
                    raise event
                else:
                    self._pending_count, timeout = self._pending_count - 1, 0
                    if event.error:
                        event.submission.future.set_exception(event.error)
                    else:
                        event.submission.future.set_result(event.value)
        self._check_availability()

    def _check_availability(self) -> None:
        """Raise ClusterError if no worker has been usable for `worker_timeout`, or if all lack memory."""
        now, timeout, health = time.monotonic(), self._requirements.worker_timeout, self._health
        problem = health.describe_memory_problem()
        if problem:
            self._warn_once(problem, "memory")
        if self._ready_addresses:
            health.record_ready_worker()
            self._last_available_time = now
            return
        load_timeout = max(timeout, _MIN_LOAD_STEP_TIMEOUT_SECONDS)
        progress_times = list(self._load_progress_times.values())
        self._last_available_time = max([self._last_available_time, *progress_times])
        if any(now - progress_time < load_timeout for progress_time in progress_times):
            return
        has_timed_out = now - self._last_available_time > timeout
        if progress_times and not problem:
            problem = f"Loading has made no progress for {load_timeout:.0f} s: workers are busy, or short of memory."
        if problem and (has_timed_out or health.is_out_of_memory(self._requirements.get_remaining_seconds())):
            raise ClusterError(
                f"{problem} Each worker holds {format_bytes(sum(self._target.buffer_sizes))} of data besides its "
                "libraries and networks. Use fewer workers per host, more memory or less data; the run is resumable."
            )
        if has_timed_out:
            raise ClusterError(
                f"The cluster has had no worker for {timeout:.0f} s. The same command resumes the run; "
                "set worker_timeout to wait longer."
            )

    def _warn_once(self, message: str, key: str | None = None) -> None:
        """Issue a warning once per `key`, which defaults to `message`."""
        if (key or message) not in self._warning_keys:
            self._warning_keys.add(key or message)
            warnings.warn(message, stacklevel=1)

    async def _monitor_workers(self) -> None:
        """Poll the scheduler, and keep one `_serve_worker` task for each worker that is not stalled."""
        try:
            while True:
                async with asyncio.timeout(_SCHEDULER_TIMEOUT_SECONDS):
                    if self._client.status != "running":
                        raise ConnectionError
                    await self._health.refresh_state()
                active_addresses = self._health.addresses - self._health.stalled
                for address in self._worker_tasks.keys() - active_addresses:
                    has_exited = address not in self._health.addresses
                    was_rejected = bool(self._rejection_reasons.pop(address, None))
                    if has_exited and not was_rejected and address not in self._loaded_addresses:
                        self._health.record_load_exit()
                    self._worker_tasks.pop(address).cancel()
                for address in sorted(active_addresses - self._worker_tasks.keys()):
                    self._worker_tasks[address] = asyncio.create_task(self._serve_worker(address))
                await asyncio.sleep(_POLL_SECONDS)
        except Exception:
            self._events.put(ClusterError(_CONNECTION_LOST_MESSAGE))
        finally:
            self._is_monitoring = False
            for task in (*self._worker_tasks.values(), *self._exit_reports):
                task.cancel()

    async def _serve_worker(self, address: str) -> None:
        """Prepare one worker and run submissions on it, until it is rejected or exits."""
        try:
            while not (reason := await self._prepare_worker(address)):
                self._ready_addresses.add(address)
                self._loaded_addresses.add(address)
                self._load_progress_times.pop(address, None)
                while await self._run_submission(address, await self._submissions.get()):
                    pass
            self._rejection_reasons[address] = reason
        except KilledWorker:
            pass
        except Exception as error:
            is_disconnected = isinstance(error, CancelledError) or self._client.status != "running"
            self._events.put(ClusterError(_CONNECTION_LOST_MESSAGE) if is_disconnected else error)
        finally:
            self._load_progress_times.pop(address, None)
            self._ready_addresses.discard(address)
            self._admitted_addresses.discard(address)

    async def _prepare_worker(self, address: str) -> str | None:
        """Validate the worker and send it the target. Return the reason for rejecting it, or None if it is ready."""
        if not self._health.has_failed_load:  # Otherwise each restart would reset `worker_timeout`.
            self._load_progress_times[address] = time.monotonic()
        requires_gpu = self._requirements.device == "cuda"
        try:
            worker_info = await self._call_on_worker(address, worker.get_worker_info, requires_gpu)
            for name, driver_version in worker.get_versions().items():
                if (worker_version := worker_info.versions.get(name)) != driver_version:
                    return f"has {name} {worker_version}, and the driver has {driver_version}."
            if requires_gpu and not worker_info.has_gpu:
                return "has no CUDA device that torch can use, and --device cuda was given."
            if worker_info.thread_count > 1:
                self._events.put(Warning("A worker runs one trial at a time. Start one per core, with --nthreads 1."))
            self._admitted_addresses.add(address)
            is_loaded = self._digest in worker_info.digests
            while not is_loaded:
                is_loaded = await self._send_target(address)
        except (KilledWorker, CancelledError):
            raise
        except Exception as error:
            if self._client.status != "running":
                raise
            return f"cannot load the run's code: {type(error).__name__}: {error}."
        return None

    async def _send_target(self, address: str) -> bool:
        """Transfer the target, and return whether the worker has loaded it. If not, the caller must retry."""
        try:
            for buffer_index, offset, chunk in self._target.iterate_chunks():
                async with self._transfer_semaphore:
                    message = serialize_call(worker.receive_chunk, self._digest, buffer_index, offset, bytes(chunk))
                    # Unlike a task, `run` does not queue behind other clients' tasks.
                    await self._client.run(pickle.loads, message, workers=[address])
                if address in self._load_progress_times:
                    self._load_progress_times[address] = time.monotonic()
        except OSError:  # If the worker has exited, `_monitor_workers` cancels this coroutine.
            await asyncio.sleep(2 * _POLL_SECONDS)
            return False
        try:
            await self._call_on_worker(
                address, worker.load_target, self._digest, self._target.buffer_sizes, self._requirements.preload
            )
        except worker.NotLoadedError:
            return False
        return True

    async def _run_submission(self, address: str, submission: _Submission) -> bool:
        """Run `submission` on the worker, report or requeue it, and return whether the worker is still ready."""
        start_time, timeout = time.monotonic(), submission.timeout or worker.UNLIMITED_SECONDS
        try:
            async with asyncio.timeout(timeout + _GRACE_SECONDS):
                arguments = self._digest, submission.task, submission.timeout
                value = await self._call_on_worker(address, worker.run_task, *arguments, key=submission.key)
                self._health.record_result()
                self._events.put(_Completion(submission, value))
                return True
        except worker.NotLoadedError:
            self._ready_addresses.discard(address)
            self._submissions.put_nowait(submission)
        except (KilledWorker, TimeoutError, asyncio.CancelledError) as error:
            self._ready_addresses.discard(address)
            self._admitted_addresses.discard(address)
            if address in self._health.stalled:  # The task has not started.
                self._submissions.put_nowait(submission)
            elif timeout <= time.monotonic() - start_time < timeout + _GRACE_SECONDS:
                self._events.put(_Completion(submission, error=TrialTimeoutError()))
            elif self._is_monitoring:  # In a separate task, because this one is cancelled when the worker is gone.
                self._exit_reports.add(report := asyncio.create_task(self._report_exit(address, submission)))
                report.add_done_callback(self._exit_reports.discard)
            if isinstance(error, asyncio.CancelledError):
                raise
        return False

    async def _report_exit(self, address: str, submission: _Submission) -> None:
        """Report the submission's worker as dead, or requeue the submission if the worker has only retired."""
        worker_exit = await self._health.diagnose_exit(address)
        reason = worker_exit.reason
        if worker_exit.is_retirement:
            submission.retirement_count += 1
            if submission.retirement_count < _MAX_RETIREMENTS:
                self._submissions.put_nowait(submission)
                return
            reason = f"Workers retired {_MAX_RETIREMENTS} times during the trial. Increase their --lifetime."
        if reason:
            self._events.put(Warning(f"A worker has exited, and its trial is retried or failed. {reason}"))
        self._events.put(_Completion(submission, error=WorkerLostError(reason)))

    async def _call_on_worker[T](
        self, address: str, function: Callable[..., T], *arguments: object, key: str = ""
    ) -> T:
        """Run `function` as a Dask task that is pinned to `address`, and return its value."""
        key = f"neuroevo_{key or function.__name__}-{uuid.uuid4().hex}"
        future = self._client.submit(pickle.loads, serialize_call(function, *arguments), key=key, workers=[address])
        # Cancelling this await would leave a Dask task whose error is logged. After `release`, that task ends itself.
        result_future: asyncio.Future[T] = asyncio.ensure_future(future)
        result_future.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([result_future])  # From Python 3.14, `asyncio.shield` would log that error too.
            return result_future.result()
        finally:
            future.release()
