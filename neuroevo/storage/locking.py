"""The advisory lock that a driver holds on its journal. It needs fcntl, which Windows lacks; readers work without."""

from typing import BinaryIO

from neuroevo.core.errors import InputError

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]


def require_posix() -> None:
    """Raise InputError on Windows: drivers and workers need file locks, interval timers and signal masks."""
    if fcntl is None:
        raise InputError("Training needs Linux or macOS; on Windows, use WSL. Existing runs and exports can be used.")


def try_lock(file: BinaryIO, exclusive: bool) -> bool:
    """Return whether the lock was acquired. It is released when `file` is closed."""
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(file: BinaryIO) -> bool:
    """Return whether another handle holds the exclusive lock. If none does, `file` keeps a shared lock."""
    return fcntl is not None and not try_lock(file, exclusive=False)
