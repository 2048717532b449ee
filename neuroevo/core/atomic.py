"""Atomic writes: content is written to a staging directory on the destination's file system, then renamed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from neuroevo.core.errors import InputError

STAGING_PREFIX = ".neuroevo-"


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path with `~` and symbolic links resolved. A link loop raises no error."""
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def stage_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. A pipe or a device is written directly."""
    if path.exists() and not path.is_file():
        yield path
        return
    destination = resolve_path(path)
    with _create_staging_directory(destination.parent, path) as staging_directory:
        yield (staged_path := staging_directory / path.name)
        _prepare_rename(staged_path, destination)
        staged_path.replace(destination)


@contextmanager
def stage_directory(path: Path, file_names: Sequence[str], mode: int = 0o777) -> Iterator[Path]:
    """Yield a temporary directory in which to write `file_names`. They are moved to `path` if the block succeeds.

    A new directory appears in one rename. An existing one, which may be a mount point or contain other files, is kept.
    """
    destination = resolve_path(path)
    ancestor = next(directory for directory in (destination, *destination.parents) if directory.exists())
    with _create_staging_directory(ancestor, path) as staging_directory:
        (staged_directory := staging_directory / "new").mkdir(mode)
        yield staged_directory
        for name in file_names:
            _prepare_rename(staged_directory / name, destination / name)
        if not destination.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            staged_directory.replace(destination)
            return
        # All old files leave before the first new one arrives, so a reader never sees a mix of the two versions.
        renames = [(destination / name, staging_directory / name) for name in file_names]
        renames = [(source, target) for source, target in renames if os.path.lexists(source)]
        renames += [(staged_directory / name, destination / name) for name in file_names]
        with ExitStack() as rollback:
            for source, target in renames:
                source.replace(target)
                rollback.callback(target.replace, source)
            rollback.pop_all()


@contextmanager
def _create_staging_directory(parent: Path, output_path: Path) -> Iterator[Path]:
    try:
        staging = TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent)
    except OSError as error:
        raise InputError(f"Cannot write {output_path}: {error.strerror}.") from error
    with staging as name:
        yield Path(name)


def _prepare_rename(staged_path: Path, destination: Path) -> None:
    """Flush the content to disk, and copy the permissions of the file that it will replace."""
    with staged_path.open("rb+") as file:
        os.fsync(file.fileno())
    if destination.is_file():
        shutil.copymode(destination, staged_path)
