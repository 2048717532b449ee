"""Runners that call the functions of a training step: eagerly, or as CUDA graphs on a stream of their own.

A small network's step is limited by kernel launches. A graph replays all of them in one call, and several streams let
the kernels of different networks overlap.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

STREAM_COUNT = 16
_QUEUED_BLOCK_COUNT = 2


class EagerRunner:
    """Calls each function directly, on the current stream."""

    #: Steps that are slow because they warm up or capture, and so do not predict the speed of later ones.
    warmup_step_count = 0

    def run_function(self, function: Callable[..., object], *arguments: Tensor | float) -> None:
        """Call `function` with `arguments`, and discard its return value."""
        function(*arguments)

    def select_stream(self) -> AbstractContextManager[object]:
        """Return a context manager that makes the runner's CUDA stream current. It is a no-op for an eager runner."""
        return nullcontext()

    def end_block(self) -> None:
        """Mark the end of a block of steps."""

    def is_ready(self) -> bool:
        """Return whether another block may be queued."""
        return True

    def close(self) -> None:
        """Wait until all queued work is complete."""


class GraphRunner(EagerRunner):
    """Runs a function eagerly on its first call, captures it on the second, and replays it from then on.

    A function is identified by its name. It must write its results to existing tensors, use no host value other than
    its arguments, and accept a 0-d tensor for a float argument.
    """

    warmup_step_count = 4

    def __init__(self, device: torch.device, stream_index: int, generator: torch.Generator | None = None) -> None:
        """`generator` is one that the functions draw from, other than torch's default."""
        self._device, self._generator = device, generator
        self._stream, self._pool_owner = _create_stream(device, stream_index % STREAM_COUNT)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._arguments: dict[str, list[Tensor]] = {}
        self._graphs: dict[str, torch.cuda.CUDAGraph] = {}
        self._block_events: deque[torch.cuda.Event] = deque(maxlen=_QUEUED_BLOCK_COUNT)

    def run_function(self, function: Callable[..., object], *arguments: Tensor | float) -> None:
        name = function.__name__
        if (buffers := self._arguments.get(name)) is None:
            self._arguments[name] = [torch.as_tensor(value, device=self._device).clone() for value in arguments]
            function(*self._arguments[name])
            return
        for buffer, value in zip(buffers, arguments, strict=True):
            buffer.copy_(value) if isinstance(value, Tensor) else buffer.fill_(value)
        if name not in self._graphs:
            with _capture_graph(self._pool_owner, self._generator) as graph:
                function(*buffers)
            self._graphs[name] = graph
        self._graphs[name].replay()

    def select_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def end_block(self) -> None:
        self._block_events.append(self._stream.record_event())

    def is_ready(self) -> bool:
        return len(self._block_events) < _QUEUED_BLOCK_COUNT or self._block_events[0].query()

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()


def release_graph_memory() -> None:
    """Free the memory pools that are kept for later captures."""
    _create_stream.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


@cache
def _create_stream(device: torch.device, index: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """Return a stream, and a graph whose only purpose is to keep a memory pool alive for that stream's captures."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), _capture_graph(None, None) as pool_owner:
        torch.zeros(1, device=device)
    return stream, pool_owner


@contextmanager
def _capture_graph(
    pool_owner: torch.cuda.CUDAGraph | None, generator: torch.Generator | None
) -> Iterator[torch.cuda.CUDAGraph]:
    """Unlike `torch.cuda.graph`, this neither synchronizes the device nor empties the allocator's cache."""
    graph, gc_was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
    if generator is not None:
        graph.register_generator_state(generator)
    graph.capture_begin(pool=pool_owner.pool() if pool_owner else None, capture_error_mode="thread_local")
    gc.disable()  # Destroying another graph would invalidate the capture.
    try:
        yield graph
    finally:
        if gc_was_enabled:
            gc.enable()
        graph.capture_end()
