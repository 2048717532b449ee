"""Device selection, device error detection, latency measurement, and the process-wide settings for training."""

import ctypes
import functools
import platform
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuroevo.kernels.gpu_probe import find_gpu_fault

_ALLOCATION_FAILURE = re.compile("CUDA error: out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED")
_MEBIBYTE = 2**20
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD; the last at its largest legal value.
_MALLOC_OPTIONS = {-1: 512 * _MEBIBYTE, -2: 64 * _MEBIBYTE, -3: 32 * _MEBIBYTE}
_MIN_LATENCY_PASS_COUNT, _MAX_LATENCY_PASS_COUNT = 5, 100
_LATENCY_BUDGET_SECONDS = 0.03


def select_device(name: str) -> torch.device:
    """Return the device `name`. `auto` is CUDA only if a test kernel runs, since a worker may list an unusable GPU."""
    if name != "auto":
        return torch.device(name)
    if not torch.cuda.device_count():
        return torch.device("cpu")
    if fault := find_gpu_fault():
        warnings.warn(f"Using the CPU, because the GPU is unusable: {fault}", stacklevel=1)
    return torch.device("cpu" if fault else "cuda")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed device allocation.

    CUDA, cuBLAS and cuDNN allocate outside torch's allocator, and their failures are not `torch.OutOfMemoryError`.
    """
    is_allocation_failure = isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILURE.search(str(error)))
    return isinstance(error, torch.OutOfMemoryError) or is_allocation_failure


def is_device_fault(error: Exception) -> bool:
    """Return whether the CUDA context is corrupt, so that every later kernel of this process would fail too."""
    if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
        return True
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # cuBLAS and cuDNN report a sticky fault as a plain RuntimeError.
    except RuntimeError:
        return True
    return False


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@functools.cache
def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activation memory to the OS, which causes page faults in the next step."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def apply_training_settings(device: torch.device, thread_count: int | None) -> Iterator[None]:
    """Set the current device, thread count, gradient mode and denormal flushing for training.

    The caller's thread count and RNG states are restored on exit.
    """
    _keep_freed_memory()
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_thread_count)
    torch.set_flush_denormal(True)  # The weights of dead units decay to denormal numbers, which are slow on CPUs.
    try:
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.enable_grad(),
        ):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_thread_count)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use full float32 precision. By default cuDNN rounds inputs to 10 mantissa bits, so GPU and CPU results differ."""
    cudnn: Any = torch.backends.cudnn
    backends = [cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


@torch.no_grad()
def measure_latency(module: torch.nn.Module, batch: torch.Tensor) -> float:
    """Return the minimum time of several forward passes, in milliseconds. Other load on the machine only adds time."""
    module.eval()
    seconds: list[float] = []
    while len(seconds) < _MIN_LATENCY_PASS_COUNT or (
        len(seconds) < _MAX_LATENCY_PASS_COUNT and sum(seconds) < _LATENCY_BUDGET_SECONDS
    ):
        start_time = time.perf_counter()
        module(batch)
        if batch.is_cuda:
            torch.cuda.synchronize(batch.device)
        seconds.append(time.perf_counter() - start_time)
    return 1000 * min(seconds)


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the CPU generator and that of `device`. Unlike `torch.manual_seed`, it leaves other devices unchanged."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
