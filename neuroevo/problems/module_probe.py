"""Forward passes on a few rows, which determine whether a user's module can be evaluated in chunks of rows."""

from typing import Any

import torch
from torch import Tensor, nn

from neuroevo.kernels.objective import RowDependence
from neuroevo.problems.module_evaluator import FixedModuleEncoding

_PROBE_ROW_COUNT, _SPLIT_INDEX = 8, 5
_TOLERANCE = 2e-3  # Relative to the largest output. It covers TF32 rounding, which varies with the batch size.


def probe_module(encoding: FixedModuleEncoding, x: Tensor, device: torch.device) -> tuple[Any, int, RowDependence]:
    """Return the module's outputs for the first rows of `x`, the number of those rows, and its row dependence."""

    def build_module() -> nn.Module:
        return encoding.move_to_device(encoding.build_module({}), device).eval()

    def run_module(module: nn.Module, rows: Tensor) -> Any:  # A user's module may return any type.
        return module(rows.to(device, copy=True))

    rows = x[:_PROBE_ROW_COUNT]
    try:
        outputs = run_module(build_module(), rows)
    except Exception:  # A module such as a graph convolution rejects a subset of the rows, with any exception type.
        return run_module(build_module(), x), len(x), "all-required"
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point() or len(rows) <= _SPLIT_INDEX:
        return outputs, len(rows), "independent"
    if not _is_close(outputs, run_module(build_module(), rows)):  # The outputs of a stochastic module never match.
        return outputs, len(rows), "independent"
    module = build_module()
    try:
        chunked_outputs = torch.cat([run_module(module, chunk) for chunk in rows.split(_SPLIT_INDEX)])
    except Exception:  # For example, the hidden state has the batch size of the first chunk.
        return outputs, len(rows), "dependent"
    return outputs, len(rows), "independent" if _is_close(outputs, chunked_outputs) else "dependent"


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    return expected.shape == actual.shape and bool((expected - actual).abs().max() <= _TOLERANCE * expected.abs().max())
