"""The `Executor` interface, which runs tasks on evaluators, and its in-process implementation."""

import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

from neuroevo.core.evaluation import Evaluator

type Task[T] = Callable[[Evaluator], T]
type EvaluatorFactory = Callable[[], Evaluator]


class TrialTimeoutError(BaseException):
    """A task exceeded its timeout. It is not an Exception, so that the interrupted code cannot catch it by accident."""


class WorkerLostError(Exception):
    """The worker died while it ran a task."""

    def __init__(self, reason: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason  #: Why it died, if that is known.


@dataclass(frozen=True)
class Deadline:
    """A `time.monotonic` value that is pickled as the remaining seconds, because hosts' clocks differ."""

    monotonic_time: float

    @classmethod
    def from_now(cls, seconds: float) -> "Deadline":
        """Return the deadline that is `seconds` in the future."""
        return cls(time.monotonic() + seconds)

    def __reduce__(self) -> tuple[Callable[[float], "Deadline"], tuple[float]]:
        return Deadline.from_now, (self.monotonic_time - time.monotonic(),)


@dataclass(frozen=True)
class WorkerRequirements:
    """What a run requires of its workers."""

    device: str  #: With "cuda", a worker that has no usable GPU is rejected.
    preload: str  #: A module to import before the first task.
    worker_timeout: float  #: Seconds without any worker before the run fails.
    get_remaining_seconds: Callable[[], float] = lambda: math.inf  #: Returns the rest of the time budget.


class LazyEvaluator:
    """Creates its evaluator during the first task, so that the task's timeout and error handling cover that too."""

    def __init__(self, create_evaluator: EvaluatorFactory) -> None:
        self._create_evaluator = create_evaluator

    @cached_property
    def evaluator(self) -> Evaluator:
        """This process's evaluator."""
        return self._create_evaluator()


class Executor(Protocol):
    """Runs tasks, in process or on Dask workers. Each worker has one evaluator, and runs one task at a time.

    A failed future holds TrialTimeoutError or WorkerLostError. Any other exception of a task ends the run:
    `wait_for_any` raises it.
    """

    @property
    def worker_count(self) -> int:
        """The number of usable workers."""

    @property
    def free_slot_count(self) -> int:
        """The number of further tasks that `submit` accepts now."""

    def start_evaluators(self, create_evaluator: EvaluatorFactory) -> None:
        """Send `create_evaluator` to every worker, present and future. Call this once, before `submit`."""

    def submit[T](self, task: Task[T], *, key: str, timeout: float | None) -> Future[T]:
        """Schedule `task`. `key` labels it in Dask's logs, and `timeout` is in seconds from its start."""

    def wait_for_any[T](self, futures: Collection[Future[T]], timeout: float) -> list[Future[T]]:
        """Return those of `futures` that are done, waiting about `timeout` seconds for one.

        Futures complete only during this call.
        """


class InProcessExecutor:
    """Runs each task on the calling thread, inside `wait_for_any`."""

    worker_count = 1

    def __init__(self) -> None:
        self._pending: tuple[Task[object], float | None, Future[object]] | None = None

    @property
    def free_slot_count(self) -> int:
        return int(self._pending is None)

    def start_evaluators(self, create_evaluator: EvaluatorFactory) -> None:
        self._lazy_evaluator = LazyEvaluator(create_evaluator)

    def submit[T](self, task: Task[T], *, key: str, timeout: float | None) -> Future[T]:
        self._pending = task, timeout, (future := Future[object]())
        return cast("Future[T]", future)

    def wait_for_any[T](self, futures: Collection[Future[T]], timeout: float) -> list[Future[T]]:
        if self._pending:
            (task, task_timeout, future), self._pending = self._pending, None
            try:
                with _raise_after_timeout(task_timeout):
                    value = task(self._lazy_evaluator.evaluator)
            except TrialTimeoutError:
                future.set_exception(TrialTimeoutError())  # The caught one's traceback keeps the task's tensors alive.
            else:
                future.set_result(value)
        return [future for future in futures if future.done()]


@contextmanager
def _raise_after_timeout(seconds: float | None) -> Iterator[None]:
    """Raise TrialTimeoutError by SIGALRM. It is disabled outside the main thread, and if the caller has set a timer."""
    if (
        not seconds
        or threading.current_thread() is not threading.main_thread()
        or signal.getitimer(signal.ITIMER_REAL)[0]
    ):
        yield
        return

    def raise_timeout(*_: object) -> None:
        raise TrialTimeoutError

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
