"""The problem of `ne.evolve`: a user's module with their data or score, validated before any job runs."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import SupportsFloat, cast

import torch
from torch import Tensor, nn

from neuroevo.core.errors import InputError, make_unknown_name_error, wrap_read_errors
from neuroevo.core.evaluation import Evaluator
from neuroevo.core.hashing import compute_digest, compute_fingerprint
from neuroevo.core.interfaces import Encoding
from neuroevo.core.registry_entry import TrainingStage
from neuroevo.kernels.layout import get_trainable_parameters
from neuroevo.kernels.losses import CLASSIFICATION_LOSSES, LOSSES, Loss, compute_loss, flatten_examples
from neuroevo.kernels.module_state import disable_cudnn_if_recurrent, is_dense_tensor, is_recurrent
from neuroevo.problems.base import ExecutionDefaults, Manifest, Problem, WorkerContext
from neuroevo.problems.module_evaluator import FixedModuleEncoding, ModuleEvaluator, ModuleTask, Score, move_loss
from neuroevo.problems.module_probe import probe_module
from neuroevo.trainers.factory import make_trainer
from neuroevo.trainers.interfaces import Trainer

_BINARY_LOSSES = ("bce", nn.functional.binary_cross_entropy_with_logits, nn.functional.binary_cross_entropy)
_LOSS_MODULES: dict[type, Loss] = {nn.MSELoss: "mse", nn.L1Loss: "mae"}
_CPU = torch.device("cpu")


class ModuleProblem(Problem):
    """The weights of one user's module. It has one lineage, so the workers score parts of each population."""

    kind = "module"
    defaults = ExecutionDefaults("all", runs_on_driver=True)
    has_user_pipeline = False
    digest_mismatch_message = (
        "`out` holds a run from other data or starting weights. If the module's are random, call "
        "torch.manual_seed before making it; or resume with ne.load(out, module).pick(0).module as the start."
    )

    def __init__(self, task: ModuleTask, encoding: FixedModuleEncoding, manifest: Manifest) -> None:
        self._task, self._encoding, self._manifest = task, encoding, manifest
        self.calls_per_fine_tuner = int(task.score is not None)  # Each fine-tuner ends by calling the score once.

    @property
    def space(self) -> Encoding:
        return cast(Encoding, self._encoding)  # No stage of `ne.evolve` samples or varies genomes.

    def build_manifest(self) -> Manifest:
        return self._manifest

    def get_identity(self, manifest: Manifest, settings: Mapping[str, object]) -> dict[str, object]:
        return {**settings, **{f"the {name}": manifest[name] for name in ("module", "loss", "score")}}

    def create_evaluator(self, context: WorkerContext) -> Evaluator:
        return ModuleEvaluator(self._task, self._encoding, context)

    def create_trainer(self, name: str, settings: Mapping[str, object], stage_kind: TrainingStage) -> Trainer:
        return make_trainer(name, settings, self.space, self._task, stage_kind)


def create_module_problem(
    module: nn.Module, data: object, loss: Loss | None, score: Score | None, device: str, tuner_count: int
) -> tuple[ModuleProblem, str]:
    """Validate the arguments of `ne.evolve`. Return the problem, and the `device` setting to run it with."""
    if not isinstance(module, nn.Module) or not (parameters := get_trainable_parameters(module)):
        raise InputError("The first argument must be a torch module with at least one parameter that requires grad.")
    if any(map(nn.parameter.is_lazy, parameters)):
        raise InputError("The module has lazy parameters. Call it once on some rows first.")
    if len({parameter.dtype for parameter in parameters}) > 1 or parameters[0].dtype.itemsize < 4:
        raise InputError("The module's parameters must all be float32, or all float64. Call module.float().")
    for name, parameter in module.named_parameters():
        if not is_dense_tensor(parameter):
            raise InputError(f"The parameter {name!r} is sparse. Make it dense, or register it as a buffer.")
    if data is None and score is None:
        raise InputError("Give data=(x, y), or score=a function of the module, or both.")
    with _wrap_user_errors("copy the module"):
        encoding = FixedModuleEncoding(module)
    if device == "auto" and (score is not None or parameters[0].is_cuda):
        device = str(parameters[0].device)  # The tensors that the user's functions refer to are on this device.
    task = ModuleTask(None, loss or "mse", score, tuner_count=tuner_count)
    if data is not None:
        x, y = _convert_to_tensors(data, parameters[0].dtype)
        loss = loss or ("mse" if y.is_floating_point() else "cross-entropy")
        loss = _LOSS_MODULES.get(type(loss), loss) if getattr(loss, "reduction", "") == "mean" else loss
        _validate_binary_targets(y, loss)
        task, device = _select_device(encoding, replace(task, data=(x, y), loss=loss), device)
    hashed_tensors = [
        *(value for value in module.state_dict().values() if isinstance(value, Tensor)),
        *(task.data or ()),
    ]
    manifest = {
        "digest": compute_digest(hashed_tensors),
        "module": repr(module),
        "loss": compute_fingerprint(loss),
        "score": compute_fingerprint(score),
    }
    return ModuleProblem(task, encoding, manifest), device


def _select_device(encoding: FixedModuleEncoding, task: ModuleTask, device: str) -> tuple[ModuleTask, str]:
    """Return the validated task and the device setting. "auto" becomes "cpu" if the user's code fails on the GPU."""
    if device == "cpu" or not torch.cuda.is_available():
        return _validate_task(encoding, task, _CPU), device
    if device != "auto":
        return _validate_task(encoding, task, torch.device(device)), device
    try:
        return _validate_task(encoding, task, torch.device("cuda"), evaluate_loss=True), device
    except InputError:  # For example, the loss function refers to a tensor on the CPU.
        return _validate_task(encoding, task, _CPU), "cpu"


@torch.no_grad()
def _validate_task(
    encoding: FixedModuleEncoding, task: ModuleTask, device: torch.device, evaluate_loss: bool = False
) -> ModuleTask:
    """Run the module on `device`, and return the task with targets that match its outputs."""
    assert task.data
    (x, y), output_count = task.data, 1
    with torch.random.fork_rng([device] if device.type == "cuda" else []), disable_cudnn_if_recurrent(encoding.module):
        with _wrap_user_errors(f"run the module on x, which is {x.dtype}, on {device}"):
            outputs, row_count, row_dependence = probe_module(encoding, x, device)
            loss = move_loss(task.loss, device)
        if not isinstance(loss, str):
            y = y[:, None] if _is_loss_broadcasting(loss, outputs, y[:row_count].to(device)) else y
            if evaluate_loss:
                with _wrap_user_errors(f"evaluate the loss on {device}"):
                    compute_loss(loss, outputs, y[:row_count].to(device, copy=True))
        elif isinstance(outputs, Tensor):
            output_count = flatten_examples(outputs).shape[1]
            y = _convert_targets(y, loss, output_count, outputs.dtype)
        else:
            raise InputError(f"The module returns a {type(outputs).__name__}. Give loss=a function that takes one.")
    has_row_gradients = row_dependence == "independent" and not is_recurrent(encoding.module)
    return replace(
        task, data=(x, y), output_count=output_count, row_dependence=row_dependence, has_row_gradients=has_row_gradients
    )


def _validate_binary_targets(y: Tensor, loss: Loss) -> None:
    is_binary = isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss) or loss in _BINARY_LOSSES
    if is_binary and (y.min() < 0 or y.max() > 1):
        raise InputError(
            f"Binary cross-entropy (bce) needs targets from 0 to 1, but y ranges from {y.min():g} to {y.max():g}. "
            "Convert the two labels to 0 and 1."
        )


@contextmanager
def _wrap_user_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"Cannot {action}: {error}") from error


def _is_loss_broadcasting(loss: Callable[..., SupportsFloat], outputs: object, y: Tensor) -> bool:
    """Return whether `loss` broadcasts outputs of shape (n, 1) against targets of shape (n,) to all n x n pairs."""
    if not isinstance(outputs, Tensor) or y.ndim != 1 or outputs.shape != (len(y), 1):
        return False
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        original_loss, column_loss = (float(loss(outputs.clone(), targets.clone())) for targets in (y, y[:, None]))
        return original_loss != column_loss and math.isclose(
            column_loss, float(loss(outputs[:, 0], y.clone())), rel_tol=1e-5
        )
    return False


def _convert_to_tensors(data: object, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError("data must be a pair, (x, y).")
    with wrap_read_errors("the data as tensors"):
        arrays = [array.to_numpy(copy=True) if hasattr(array, "to_numpy") else array for array in data]
        tensors = [torch.as_tensor(array).detach().cpu() for array in arrays]
    x, y = (array.to(dtype) if array.is_floating_point() else array for array in tensors)
    if not x.ndim or not y.ndim or len(x) != len(y) or not len(x):
        raise InputError(
            f"x and y need the same number of rows; their shapes are {tuple(x.shape)} and {tuple(y.shape)}."
        )
    if not (x.isfinite().all() and y.isfinite().all()):
        raise InputError("The data holds NaN or infinity. ne.evolve uses it as given, so fill or drop those rows.")
    return x, y


def _convert_targets(y: Tensor, loss: str, output_count: int, dtype: torch.dtype) -> Tensor:
    """Return `y` in the dtype that the named `loss` takes; raise InputError if it does not match the outputs."""
    if loss not in LOSSES:
        raise make_unknown_name_error("loss", loss, LOSSES)
    width = flatten_examples(y).shape[1]
    if loss not in CLASSIFICATION_LOSSES:
        if width != output_count:
            raise InputError(f"The module gives {output_count} values for each row, but y has {width}.")
        return y.to(dtype)
    if width != 1 or output_count < 2 or y.min() < 0 or y.max() >= output_count or (y != y.long()).any():
        raise InputError(
            f"{loss} needs one class number for each row, below the module's {output_count} outputs. "
            "For other targets, give loss='mse', 'bce' or a function."
        )
    return y.long()
