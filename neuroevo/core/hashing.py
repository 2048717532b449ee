"""Hashes of a user's code and tensors, with which a resumed run detects a change."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

_MAX_DEPTH = 6


def compute_digest(arrays: Iterable[Any]) -> str:
    """Return the SHA-256 of the contents of NumPy arrays or torch tensors."""
    hasher = hashlib.sha256()
    for array in arrays:
        for component in [array] if isinstance(array, np.ndarray) else _get_byte_arrays(array):
            hasher.update(np.ascontiguousarray(component).data)
    return hasher.hexdigest()


def _get_byte_arrays(tensor: Any) -> list[np.ndarray]:
    torch = sys.modules["torch"]
    components = [tensor := tensor.detach().cpu()]
    if tensor.layout != torch.strided:
        coalesced = tensor.to_sparse_coo().coalesce()
        components = [coalesced.indices(), coalesced.values()]
    return [component.contiguous().reshape(-1).view(torch.uint8).numpy() for component in components]


def compute_fingerprint(function: object, bound: bool = True) -> str | None:
    """Return a function's name and a hash of its code. With `bound`, the hash covers its closure and attributes."""
    if function is None or isinstance(function, str):
        return function
    name = getattr(function, "__qualname__", type(function).__name__)
    values = _collect_hashable_values(function, _MAX_DEPTH, bound)
    return f"{name} {hashlib.sha256(repr(values).encode()).hexdigest()[:8]}"


def _collect_hashable_values(value: Any, depth: int, bound: bool) -> object:
    """Return the nested values that identify `value`. Lists and dicts are omitted: they are often mutable logs."""
    if isinstance(value, str | bytes | int | float):
        return value
    is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
    if is_tensor or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return compute_digest([value])
    components: Iterable[object] = ()
    if isinstance(value, tuple):
        components = value
    elif isinstance(value, partial):
        components = value.func, *value.args, *value.keywords.values()
    elif inspect.iscode(value):
        components = value.co_code, *value.co_names, *value.co_consts
    elif inspect.ismethod(value):
        components = value.__func__, value.__self__
    elif inspect.isfunction(value):
        components = (
            value.__code__,
            value.__defaults__,
            *(inspect.getclosurevars(value).nonlocals.values() if bound else ()),
        )
    elif callable(value) and not isinstance(value, type):
        components = type(value).__name__, *(getattr(value, "__dict__", {}).values() if bound else ())
    return [_collect_hashable_values(component, depth - 1, bound) for component in components] if depth else None
