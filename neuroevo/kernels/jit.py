"""The numba options shared by all CPU kernels.

numba invalidates a cached kernel only when the kernel's own file changes, so its callees must be in that file.
"""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable[..., object]) -> Any:
    """Return a numba dispatcher for `function` that releases the GIL, and caches its machine code on disk."""
    # Without numba's runtime (NRT) a kernel cannot allocate arrays, but views need no atomic reference counting.
    options: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy"}
    options["fastmath"] = {"contract", "reassoc", "nsz"}  # Excludes the flags that would stop NaN from propagating.
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(**options)(function)
