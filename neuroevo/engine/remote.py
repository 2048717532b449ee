"""Executors on an external Dask cluster, which keeps running after the run ends."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import dask
from distributed import Client, Security
from distributed.utils import silence_logging_cmgr

from neuroevo.core.errors import ClusterError, InputError
from neuroevo.engine.dask_executor import DaskExecutor
from neuroevo.engine.executor import WorkerRequirements

_CONNECT_TIMEOUT_SECONDS, _CLOSE_TIMEOUT_SECONDS = 20, 3
#: Disables Dask's warning about large tasks, since tasks contain weights.
LARGE_TASK_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1TB"}


@contextmanager
def open_client_executor(client: object, requirements: WorkerRequirements) -> Iterator[Callable[[], DaskExecutor]]:
    """Yield a function that returns an executor on the caller's `client`, which stays open."""
    if not isinstance(client, Client) or client.asynchronous:
        raise InputError(f"client= takes a distributed.Client that is not asynchronous, not {client!r}.")
    with dask.config.set(LARGE_TASK_CONFIG), DaskExecutor(client, requirements, is_remote=True) as executor:
        yield lambda: executor


@contextmanager
def open_scheduler_executor(
    address: str, security: Security | None, requirements: WorkerRequirements
) -> Iterator[Callable[[], DaskExecutor]]:
    """Yield a function that connects and returns an executor. It is deferred so that input errors are raised first."""
    with ExitStack() as stack:
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))

        def connect_executor() -> DaskExecutor:
            try:
                client = Client(address, security=security, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            except Exception as error:
                raise make_connection_error(address, error) from error
            stack.callback(_close_client, client)
            return stack.enter_context(open_client_executor(client, requirements))()

        yield connect_executor


def make_connection_error(address: str, error: BaseException, remedy: str = "") -> ClusterError:
    """Return the error for a failed connection to `address`, with the root cause of `error` and any `remedy`."""
    while error.__cause__:
        error = error.__cause__
    advice = f"Check that it is running, and that both sides have the same certificates or none. {remedy}".strip()
    return ClusterError(f"Cannot reach a scheduler at {address}: {str(error) or 'no response'}. {advice}")


def _close_client(client: Client) -> None:
    with suppress(OSError):
        client.close(timeout=_CLOSE_TIMEOUT_SECONDS)
