"""Loading of an exported model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from neuroevo.core.errors import InputError, wrap_read_errors
from neuroevo.results.export.layout import METADATA_FILE, WEIGHTS_FILE, list_export_files, parse_metadata
from neuroevo.storage.integrity import verify_weights

if TYPE_CHECKING:
    from neuroevo.results.predictor import Predictor


def read_export(path: Path) -> Predictor:
    """Load an exported directory or ONNX file, without executing any code from it. An ONNX file needs no torch."""
    if path.is_dir():
        return _read_directory(path)
    from neuroevo.results.export.onnx_runtime import OnnxModel

    return OnnxModel(path)


def _read_directory(path: Path) -> Predictor:
    import safetensors.torch

    from neuroevo.results.model import Model

    with wrap_read_errors(path):
        metadata = parse_metadata((path / METADATA_FILE).read_bytes())
        weights_content = (path / WEIGHTS_FILE).read_bytes()
        try:
            verify_weights(weights_content, metadata.pop("weights_checksum", None))
        except ValueError as error:
            raise InputError(
                f"The weights file {path / WEIGHTS_FILE} is corrupt ({error}). Export the model again with --force. "
                f"If you changed the weights on purpose, remove weights_checksum from {METADATA_FILE}."
            ) from error
        model = Model(metadata, safetensors.torch.load(weights_content))
    model.input_paths = list_export_files(path.absolute())
    return model
