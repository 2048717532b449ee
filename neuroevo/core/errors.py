"""The errors that the command line reports without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """The data or a setting cannot be used. The message names the cause."""


class NoCandidateError(RuntimeError):
    """No candidate was trained: all failed, or the time budget ran out first."""


class ClusterError(RuntimeError):
    """The workers failed to start, or were all lost."""


class DeviceError(ClusterError):
    """A GPU error that persists until its process is restarted."""


def make_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    names = list(dict.fromkeys(valid_names))
    names_by_casefold = {known.casefold(): known for known in names}
    nearest = get_close_matches(str(name).casefold(), names_by_casefold, n=1, cutoff=0.5)
    hint = f"Did you mean {names_by_casefold[nearest[0]]!r}? " if nearest else ""
    return InputError(f"Unknown {category} {name!r}. {hint}Choose from: {format_names(names)}.")


def format_names(names: Iterable[object], max_count: int = 20) -> str:
    """Return up to `max_count` quoted names for a message. Quoting escapes their control characters."""
    quoted = [repr(name) for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert any exception into an InputError that names `source`; each file library raises its own types."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error).strip()
        raise InputError(f"Cannot read {source}: {cause}") from error
