"""Handling of SIGINT and SIGTERM as a stop request that cannot be lost.

An exception from a signal handler can be raised anywhere, and a library's bare `except:` or a finalizer may swallow it.
The request is therefore also stored in a flag, and the run loop raises it again.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

stop_requested, _polling = threading.Event(), threading.Event()


class Interrupted(KeyboardInterrupt):
    """A stop request. It is a subclass because Python kills itself at exit if a KeyboardInterrupt left an `exec`."""


def install_handlers() -> None:
    """Install the signal handlers. Only the command line does; the API leaves a script's handlers unchanged."""

    def request_stop(*_: object) -> None:
        should_raise = stop_requested.is_set() or not _polling.is_set()
        stop_requested.set()
        if should_raise:
            raise Interrupted

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, request_stop)
    sys.unraisablehook = lambda unraisable: None if stop_requested.is_set() else sys.__unraisablehook__(unraisable)


def raise_if_interrupted() -> None:
    """Raise Interrupted if a stop was requested."""
    if stop_requested.is_set():
        raise Interrupted


@contextmanager
def defer_first_signal() -> Iterator[None]:
    """Make the first signal only set the flag, so that it cannot raise inside Dask's code.

    The block must call `raise_if_interrupted` frequently.
    """
    _polling.set()
    try:
        yield
    finally:
        _polling.clear()
