"""Export of a model as an ONNX file or as a directory for PyTorch. docs/export.md specifies both formats."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from neuroevo.core.atomic import STAGING_PREFIX, stage_directory
from neuroevo.core.errors import InputError
from neuroevo.results.export.layout import FILE_NAMES, METADATA_FILE
from neuroevo.results.files import check_output_path, stage_output_file

if TYPE_CHECKING:
    from torch import nn

    from neuroevo.results.predictor import Predictor

# A path with one of these suffixes asks for a file format, so writing a directory there would be a wrong result.
_UNSUPPORTED_SUFFIXES = re.compile(
    r"\.(pt[2hel]?|ts|jit|torch|torchscript|ckpt|safetensors|bin|weights|params|model|pkl|pickle|joblib|dill|skops|sav"
    r"|tf|tfl|tflite|tfjs|lite|litert|pb|pbtxt|savedmodel|keras|h5|hdf5?|mlmodelc?|mlpackage|coreml|ort|onnxtxt|ggml"
    r"|gguf|engine|trt|plan|uff|xml|blob|nnef|ncnn|param|mnn|rknn|dlc|hef|kmodel|espdl|caffemodel|prototxt|pdmodel"
    r"|pdparams|mlir|vmfb|msgpack|pmml|pfa|mar|mat|np[yz]|json|ya?ml|txt|csv|html|py|js|[ch]|cc|[ch]pp|so|dll|wasm"
    r"|zip|tar|t?gz|bz2|xz|zst|7z)",
    re.IGNORECASE,
)


def check_export_path(path: Path, force: bool, input_paths: Sequence[Path]) -> None:
    """Raise InputError unless an export may be written at `path`."""
    if _UNSUPPORTED_SUFFIXES.fullmatch(path.suffix):
        raise InputError(
            f"The format {path.suffix} is not supported. Use a name that ends in .onnx, or a directory for PyTorch."
        )
    if path.suffix.lower() == ".onnx":
        check_output_path(path, force, input_paths)
        return
    is_empty = path.is_dir() and all(entry.name.startswith(STAGING_PREFIX) for entry in path.iterdir())
    if os.path.lexists(path) and not is_empty and not _contains_export(path):
        raise InputError(
            f"{path} is neither an empty directory nor an export. "
            "Pass --to a new or empty directory, or a name that ends in .onnx."
        )
    for name in FILE_NAMES:
        check_output_path(path / name, force, input_paths)


def _contains_export(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return {"format", "genomes", "preprocessing"} <= set(json.loads((path / METADATA_FILE).read_bytes()))
    return False


def write_export(model: Predictor, module: nn.Module, path: Path, force: bool, input_paths: Sequence[Path]) -> Path:
    """Write `model` atomically in the format that `path` implies, and return `path`.

    `module` is the network that `model` runs, in float32 on the CPU and in evaluation mode.
    """
    check_export_path(path, force, input_paths)
    for submodule in module.modules():
        if export_error := getattr(submodule, "export_error", None):
            raise InputError(export_error)
    if path.suffix.lower() == ".onnx":
        from neuroevo.results.export.onnx import write_onnx

        with stage_output_file(path, force, input_paths) as staged_path:
            write_onnx(model, module, staged_path)
    else:
        from neuroevo.results.export.pytorch import write_pytorch_directory

        with stage_directory(path, FILE_NAMES) as staged_directory:
            write_pytorch_directory(model, module, staged_directory)
            check_export_path(path, force, ())  # Another process may have written there during tracing.
    return path
