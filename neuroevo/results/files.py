"""The rule for output files: replacing one needs `force`, and inputs and the files of a run are never replaced."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from neuroevo.core.atomic import resolve_path, stage_file
from neuroevo.core.errors import InputError
from neuroevo.storage.run_directory import RUN_ENTRY_NAMES, is_run_entry

# No reader of a data directory opens these, so they are not inputs when they are stored beside the data.
_OUTPUT_ONLY_SUFFIXES = (".csv", ".htm", ".html", ".onnx")


def list_run_inputs(run_directory: Path, manifest: Mapping[str, Any]) -> list[Path]:
    """Return the run's own files, and the training and test data that its manifest names."""
    sources = [*manifest.get("sources", ()), manifest["settings"]["data"].get("source")]
    return [*(run_directory / name for name in RUN_ENTRY_NAMES), *(Path(source) for source in sources if source)]


def check_output_path(path: Path, force: bool, input_paths: Sequence[Path] = ()) -> None:
    """Raise InputError unless a file may be written at `path`. A pipe or a device needs no `force`."""
    path = path.expanduser()
    # The first form is the link itself, for a run whose file is a symbolic link; the second is its target.
    if is_run_entry(resolve_path(path.parent) / path.name) or is_run_entry(resolve_path(path)):
        raise InputError(f"{path} is part of a run and is never overwritten, even with --force. Choose another path.")
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory.")
    if path.is_file() and (input_path := _find_same_file(path, input_paths)):
        raise InputError(
            f"{path} is the input {input_path}, which would be lost. It is never overwritten, even with --force. "
            "Choose another path."
        )
    if not force and os.path.lexists(path) and (path.is_file() or not path.exists()):
        raise InputError(f"{path} already exists. Pass --force (force=True in Python) to replace it.")


@contextmanager
def stage_output_file(path: Path, force: bool = False, input_paths: Sequence[Path] = ()) -> Iterator[Path]:
    """Check `path`, and yield a temporary path that replaces it atomically if the block succeeds."""
    check_output_path(path, force, input_paths)
    with stage_file(path.expanduser()) as staged_path:
        yield staged_path
        if not force:  # Another process may have created the file while the block ran.
            check_output_path(path, force)


def _find_same_file(path: Path, input_paths: Sequence[Path]) -> Path | None:
    """Compare by device and inode, which also matches symbolic and hard links."""
    status = path.stat()
    for input_path in input_paths:
        for candidate in _iterate_input_files(os.path.expanduser(input_path)):
            with suppress(OSError):  # An input may have been moved, or be a name such as example:iris.
                if os.path.samestat(status, os.stat(candidate)):
                    return Path(candidate)
    return None


def _iterate_input_files(input_path: str) -> Iterator[str]:
    yield input_path
    visited_directories = set()
    for directory, subdirectories, file_names in os.walk(input_path, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        yield from (
            os.path.join(directory, name) for name in file_names if not name.lower().endswith(_OUTPUT_ONLY_SUFFIXES)
        )
