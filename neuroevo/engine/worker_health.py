"""Why Dask workers cannot run tasks: memory limits, pauses, retirement and device errors."""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes
from distributed import Client

from neuroevo.engine.worker import DEVICE_ERROR_ACTION

_MEMORY_KILL_TOPIC = "worker-restart-memory"  # A nanny logs this event when it terminates its worker.
_EVENT_DELAY_SECONDS = 0.25  # The nanny's event can reach the scheduler after the worker's disconnection.
_QUERY_TIMEOUT_SECONDS = 2
_MAX_EXITS_PER_WORKER = 3
_MIN_PAUSE_SECONDS = 5  # A shorter pause does not end a run whose time budget is spent.


@dataclass(frozen=True)
class WorkerExit:
    """The cause of a worker's exit: a planned retirement, or a failure whose `reason` may be unknown."""

    is_retirement: bool = False
    reason: str | None = None


class WorkerHealth:
    """The state of a cluster's workers. Coroutines run on the client's event loop; other methods on any thread."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._scheduler: Any = client.scheduler  # Dask's RPC proxy, whose methods are dynamic.
        self._memory_limits: dict[str, int] = {}
        self._paused_idle: set[str] = set()
        self._paused_since: float | None = None
        self._last_kill_timestamp: float | None = None
        self._peak_worker_count = 1
        self._memory_kill_count = self._kill_count_when_ready = self._load_exit_count = 0
        self._has_result = False
        self.addresses: set[str] = set()
        #: Paused workers that execute nothing. A task that is pinned to one does not start until it resumes.
        self.stalled: set[str] = set()

    async def refresh_state(self) -> None:
        """Query the scheduler for the current workers, their pauses and their memory kills."""
        addresses, running = map(set, await asyncio.gather(self._scheduler.ncores(), self._scheduler.ncores_running()))
        if addresses - self.addresses:
            workers = (await self._scheduler.identity())["workers"]
            self._memory_limits |= {address: worker["memory_limit"] for address, worker in workers.items()}
        self._peak_worker_count = max(self._peak_worker_count, len(addresses))
        self.addresses = addresses
        # Two consecutive observations, so that a task that has just finished can deliver its result.
        paused_idle = await self._find_paused_idle(addresses - running)
        self.stalled, self._paused_idle = paused_idle & self._paused_idle, paused_idle
        self._paused_since = (self._paused_since or time.monotonic()) if self.stalled else None
        await self._count_memory_kills()

    def record_result(self) -> None:
        """Record that a task has returned a result."""
        self._has_result = True

    def record_load_exit(self) -> None:
        """Record that a worker exited before it had loaded the target."""
        self._load_exit_count += 1

    def record_ready_worker(self) -> None:
        """Record that a worker is ready, which resets the counts of consecutive exits."""
        self._load_exit_count, self._kill_count_when_ready = 0, self._memory_kill_count

    @property
    def has_failed_load(self) -> bool:
        """Whether a worker has exited while loading since one was last ready."""
        return self._load_exit_count > 0

    def is_out_of_memory(self, remaining_seconds: float) -> bool:
        """Return whether a run without a ready worker should fail before its `worker_timeout`."""
        max_exits = _MAX_EXITS_PER_WORKER * self._peak_worker_count
        if max(self._load_exit_count, self._memory_kill_count - self._kill_count_when_ready) >= max_exits:
            return True
        # Oversized candidates also cause kills, so these end a run only if its time is spent without a result.
        is_kill_loop = not self._has_result and self._memory_kill_count >= max_exits
        is_paused = time.monotonic() - (self._paused_since or math.inf) > _MIN_PAUSE_SECONDS
        return remaining_seconds <= 0 and (is_paused or is_kill_loop)

    def describe_memory_problem(self) -> str | None:
        """Return a message about paused or killed workers, or None if there is no sign of a memory shortage."""
        if self.stalled:
            problem = f"Dask has paused {len(self.stalled)} worker(s) for high memory use"
        elif self._memory_kill_count > (self._kill_count_when_ready if self._has_result else 0):
            problem = f"Dask has killed workers {self._memory_kill_count} time(s) for exceeding their memory limit"
        elif self._load_exit_count:
            problem = f"Workers exited {self._load_exit_count} time(s) while loading the data, probably out of memory"
        else:
            return None
        limits = list(filter(None, dict(self._memory_limits).values()))
        return problem + (f" (memory_limit is {format_bytes(min(limits))})." if limits else ".")

    async def diagnose_exit(self, address: str) -> WorkerExit:
        """Return why the worker that was last registered at `address` exited, from the scheduler's event log."""
        await asyncio.sleep(_EVENT_DELAY_SECONDS)
        worker_exit, joined_at = WorkerExit(), 0.0
        with suppress(Exception):  # The exit must be reported even if the scheduler does not answer.
            async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                for timestamp, event in await self._scheduler.events(topic=address):
                    match event:
                        case {"action": "add-worker"}:
                            worker_exit, joined_at = WorkerExit(), timestamp
                        case {"action": "remove-worker", "expected": True}:
                            worker_exit = WorkerExit(is_retirement=True)
                        case {"action": action, "message": message} if action == DEVICE_ERROR_ACTION:
                            worker_exit = WorkerExit(reason=message)
                kills = await self._scheduler.events(topic=_MEMORY_KILL_TOPIC)
                if any(event["worker"] == address and timestamp >= joined_at for timestamp, event in kills):
                    limit = format_bytes(self._memory_limits.get(address, 0))
                    worker_exit = WorkerExit(reason=f"The worker exceeded its memory limit of {limit}.")
        return worker_exit

    async def _find_paused_idle(self, addresses: Collection[str]) -> set[str]:
        with suppress(TimeoutError):
            if addresses:
                async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                    replies = await self._client.run(  # A lambda is pickled by value, so any worker can run it.
                        lambda dask_worker: dask_worker.status.name == "paused" and not dask_worker.state.executing,
                        workers=list(addresses),
                        on_error="ignore",
                    )
                return {address for address, is_paused_idle in replies.items() if is_paused_idle}
        return self._paused_idle.intersection(addresses)

    async def _count_memory_kills(self) -> None:
        """Count the new memory kills, including those of workers that had not registered with the scheduler."""
        timestamps = [timestamp for timestamp, _ in await self._scheduler.events(topic=_MEMORY_KILL_TOPIC)]
        if (last_timestamp := self._last_kill_timestamp) is not None:  # Kills before the first call precede this run.
            self._memory_kill_count += sum(timestamp > last_timestamp for timestamp in timestamps)
        self._last_kill_timestamp = max(timestamps, default=0.0)
