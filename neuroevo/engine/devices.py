"""Detection and selection of this host's GPUs, without importing torch."""

import ctypes
import os
import subprocess
import sys
from functools import cache

from neuroevo.core.errors import InputError
from neuroevo.kernels import gpu_probe


def get_visible_gpus(device: str) -> list[str]:
    """Return the GPUs to use, as CUDA_VISIBLE_DEVICES names them. An empty list means the CPU."""
    gpu_count = 0 if device == "cpu" else count_gpus()
    if device.startswith("cuda") and not gpu_count:
        raise InputError(f"--device {device} was given, but there is no CUDA device. Use --device cpu or auto.")
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (
        [name.strip() for name in visible_devices.split(",")][:gpu_count]
        if visible_devices
        else [str(index) for index in range(gpu_count)]
    )
    if not (index := device.partition(":")[2]):
        return names
    if int(index) >= gpu_count:
        raise InputError(f"--device {device} was given, but the last CUDA device is cuda:{gpu_count - 1}.")
    return [names[int(index)]]


def count_gpus() -> int:
    """Return the number of visible GPUs. It queries NVIDIA's driver, because importing torch takes seconds."""
    try:
        driver, gpu_count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count)) else gpu_count.value


@cache
def find_gpu_fault_in_subprocess(gpu_name: str) -> str | None:
    """Return why torch cannot use a GPU, or None if it can. This process gets no CUDA context."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu_name}
    probe = subprocess.run([sys.executable, "-P", gpu_probe.__file__], env=environment, capture_output=True, text=True)
    if not probe.returncode:
        return None
    return probe.stderr.strip().rpartition("\n")[2] or f"A test kernel exited with status {probe.returncode}."
