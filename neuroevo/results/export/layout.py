"""The file names and the format version of an export."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from neuroevo.core.errors import InputError

if TYPE_CHECKING:
    from neuroevo.results.predictor import ModelMetadata

FORMAT_VERSION = 1
METADATA_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
FILE_NAMES = (WEIGHTS_FILE, "preprocessing.json", "model.py", "README.md", METADATA_FILE)


def is_export(path: Path) -> bool:
    """Return whether `path` ends in .onnx or is a directory with a model.json."""
    return path.suffix.lower() == ".onnx" or (path / METADATA_FILE).is_file()


def list_export_files(path: Path) -> list[Path]:
    """Return the files that make up the export at `path`."""
    return [path / name for name in FILE_NAMES] if path.is_dir() else [path]


def parse_metadata(text: str | bytes) -> ModelMetadata:
    """Parse an export's JSON metadata. Raise InputError if its format is newer than FORMAT_VERSION."""
    if (metadata := json.loads(text))["format"] > FORMAT_VERSION:
        raise InputError(f"The export has format {metadata['format']}, from a newer neuroevo. Upgrade.")
    return metadata
