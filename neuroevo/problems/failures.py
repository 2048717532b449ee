"""The rule that separates a candidate's failure, which is recorded, from a defect in neuroevo, which ends the run."""

import sys
import traceback
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np
import torch
from torch import nn

from neuroevo.core.errors import InputError
from neuroevo.kernels import hardware

_INTERNAL_PACKAGES = {"neuroevo", *sys.stdlib_module_names}
_LIBRARY_PACKAGES = {"llvmlite", "numba", "numpy", "pydantic", "safetensors", "scipy", "sklearn", "torch", "triton"}
_DIVERGENCE_ERRORS = (FloatingPointError, np.linalg.LinAlgError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
_HOST_ALLOCATOR = "DefaultCPUAllocator"  # Named by the RuntimeError that torch raises when host memory runs out.


def call_user_score(score: Callable[[nn.Module], SupportsFloat], module: nn.Module) -> float:
    """Return `score(module)` as a float. Any exception in here, including a non-numeric result, is the user's."""
    return float(score(module))


def is_candidate_failure(error: Exception) -> bool:
    """Return whether a caught `error` fails only its trial.

    That is so in five cases: memory ran out; a matrix factorization diverged; a trainer rejected the network with
    InputError; the traceback passes through a user's function, module, trainer or objective; or torch's own Python
    code raised it, as for a layer that cannot take its input.
    """
    if isinstance(error, (MemoryError, InputError, *_DIVERGENCE_ERRORS)) or hardware.is_out_of_memory(error):
        return True
    if isinstance(error, RuntimeError) and _HOST_ALLOCATOR in str(error):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code is call_user_score.__code__ for frame in frames):
        return True
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    return packages[-1] == "torch" or not set(packages) <= _INTERNAL_PACKAGES | _LIBRARY_PACKAGES
