"""The "neuroevo" logger, and its handlers for the console and for a run's log file. Only the driver logs."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuroevo.storage.run_directory import LOG_FILE

logger = logging.getLogger("neuroevo")
if logger.level == logging.NOTSET:  # The application has not configured it.
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # A root handler would repeat the console's messages, and ignore `quiet`.


class _ConsoleHandler(logging.Handler):
    def __init__(self, print_message: Callable[[str], None]) -> None:
        super().__init__(logging.INFO)
        self._print_message = print_message

    def emit(self, record: logging.LogRecord) -> None:
        self._print_message(record.getMessage())


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record. The journal's next write reports a full disk."""


@contextmanager
def log_to_console(print_message: Callable[[str], None]) -> Iterator[None]:
    """Pass this thread's messages of level INFO and above to `print_message`."""
    with _attach_handler(_ConsoleHandler(print_message)):
        yield


@contextmanager
def log_to_file(directory: Path, earlier_messages: Iterable[str]) -> Iterator[None]:
    """Append `earlier_messages`, this thread's messages, and any exception that ends the block to the run's log."""
    handler = _LogFileHandler(directory / LOG_FILE, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for message in earlier_messages:
        handler.handle(logging.LogRecord(logger.name, logging.INFO, __file__, 0, message, None, None))
    with _attach_handler(handler):
        try:
            yield
        except Exception:
            logger.debug("The run ended with an error.", exc_info=True)  # The caller shows it on the console.
            raise


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    """Runs in other threads share the logger, so their records are filtered out."""
    thread_id = threading.get_ident()
    handler.addFilter(lambda _: threading.get_ident() == thread_id)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
