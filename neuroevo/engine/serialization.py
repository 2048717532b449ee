"""Serialization of objects and function calls for workers that have neuroevo but none of the user's files."""

import hashlib
import io
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from neuroevo.core.errors import InputError

CHUNK_BYTES = 2**22  # Dask copies each message several times, so this bounds a transfer's memory overhead.
_MIN_OUT_OF_BAND_BYTES = 2**20


@dataclass(frozen=True)
class SerializedTarget:
    """A pickled object, the target, that is sent to each worker in chunks."""

    #: A pickle stream, then its out-of-band buffers. These are views of the object's large arrays, not copies.
    buffers: list[memoryview]

    @property
    def buffer_sizes(self) -> list[int]:
        """The size of each buffer, in bytes."""
        return [buffer.nbytes for buffer in self.buffers]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the buffers, which identifies the target on a worker."""
        checksum = hashlib.sha256()
        for buffer in self.buffers:
            checksum.update(buffer)
        return checksum.hexdigest()

    def iterate_chunks(self) -> Iterator[tuple[int, int, memoryview]]:
        """Yield (buffer index, byte offset, chunk)."""
        for index, buffer in enumerate(self.buffers):
            for offset in range(0, buffer.nbytes, CHUNK_BYTES):
                yield index, offset, buffer[offset : offset + CHUNK_BYTES]


class _TensorPickler(cloudpickle.Pickler):
    """Pickles large CPU tensors as NumPy arrays, because torch's own reduction is in-band and copies them twice."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.is_cpu and not vars(value):
            with suppress(BufferError, RuntimeError, TypeError):  # No NumPy equivalent: sparse, bfloat16, autograd.
                if value.nbytes >= _MIN_OUT_OF_BAND_BYTES and not value.is_neg():
                    # `value.numpy()` would make the caller's storage non-resizable.
                    array = torch.from_dlpack(value).numpy()
                    if array.flags.forc:  # NumPy does not preserve other strides.
                        return torch.from_numpy, (array,)
        return super().reducer_override(value)


def serialize_target(target: object, with_code: bool) -> SerializedTarget:
    """Pickle `target` without copying its large arrays. Raise InputError if it cannot be pickled.

    `with_code` pickles the user's modules by value, because a remote worker lacks them or has an outdated copy.
    """
    stream, buffers = io.BytesIO(), list[memoryview]()

    def collect_buffer(buffer: pickle.PickleBuffer) -> bool:
        """Return whether the buffer stays in the pickle stream."""
        is_small = buffer.raw().nbytes < _MIN_OUT_OF_BAND_BYTES
        if not is_small:
            buffers.append(buffer.raw())
        return is_small

    with ExitStack() as stack:
        for module in _find_user_modules() if with_code else ():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _TensorPickler(stream, pickle.HIGHEST_PROTOCOL, collect_buffer).dump(target)
        except Exception as error:
            raise InputError(
                f"Your code cannot be sent to workers: {error}. Create that object inside the function that uses it."
            ) from error
    return SerializedTarget([memoryview(stream.getvalue()), *buffers])


def _find_user_modules() -> Iterator[ModuleType]:
    """Yield the imported top-level modules, except neuroevo, installed packages and the standard library."""
    stdlib_path, excluded_names = (
        Path(sysconfig.get_path("stdlib")),
        {"neuroevo", *cloudpickle.list_registry_pickle_by_value()},
    )
    for name, module in list(sys.modules.items()):
        if "." not in name and name not in excluded_names and getattr(module, "__name__", None) == name:
            path = Path(vars(module).get("__file__") or "")
            is_installed = {"site-packages", "dist-packages"}.intersection(path.parts) or path.is_relative_to(
                stdlib_path
            )
            if path.suffix == ".py" and not is_installed:
                yield module


@dataclass(frozen=True)
class _DeferredCall:
    """An object that unpickles as `function(*arguments)`."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


def serialize_call(function: Callable[..., object], *arguments: object) -> bytes:
    """Return bytes that call `function` when unpickled. A scheduler deserializes each task, but may lack neuroevo."""
    return pickle.dumps(_DeferredCall(function, arguments), pickle.HIGHEST_PROTOCOL)
