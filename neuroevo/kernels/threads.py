"""A thread pool for independent work items, which replaces torch's intra-op threads.

Torch's threads busy-wait after each operation. Running alongside this pool, they would halve its throughput.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

#: The thread count, including the calling thread, and the pool that holds the other threads.
_ACTIVE_POOL: ContextVar[tuple[int, ThreadPoolExecutor | None]] = ContextVar("active_pool", default=(1, None))


@contextmanager
def use_thread_pool() -> Iterator[None]:
    """Limit torch to one thread inside the context, and give its previous thread count to `run_in_parallel`."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with ThreadPoolExecutor(max(1, thread_count - 1), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        token = _ACTIVE_POOL.set((thread_count, pool))
        try:
            yield
        finally:
            _ACTIVE_POOL.reset(token)
            torch.set_num_threads(thread_count)


def get_thread_count() -> int:
    """Return the number of threads that `run_in_parallel` may use, which is 1 outside `use_thread_pool`."""
    return _ACTIVE_POOL.get()[0]


def run_in_parallel[T](items: Sequence[T], function: Callable[[T], object]) -> None:
    """Call `function` on each item, using the calling thread and the active pool.

    `function` must not draw random numbers, and runs in parallel only while it releases the GIL.
    """
    thread_count, pool = _ACTIVE_POOL.get()
    remaining_items = iter(items)

    def consume_items(is_inference_mode: bool) -> None:
        with torch.inference_mode(is_inference_mode), torch.no_grad():
            for item in remaining_items:
                function(item)

    extra_threads = range(min(thread_count, len(items)) - 1)
    futures = [pool.submit(consume_items, torch.is_inference_mode_enabled()) for _ in extra_threads] if pool else []
    for item in remaining_items:
        function(item)
    for future in futures:
        future.result()
