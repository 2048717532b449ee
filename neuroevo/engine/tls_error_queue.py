"""Importing this module stops one broken TLS connection from closing the other connections of its thread.

CPython leaves a failed system call in OpenSSL's per-thread error queue, and the next read that would block, on any
connection, raises that error: https://github.com/python/cpython/issues/148594. All of a Dask process's connections
share one thread, so one dead worker could disconnect the driver. The module also serves as a Dask `--preload`.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import wraps


def _clear_queue_on_error[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    @wraps(method)
    def call_method(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return method(*arguments, **options)
        except ssl.SSLError:
            raise  # CPython has cleared the queue.
        except OSError:
            with suppress(ssl.SSLError):  # `ssl` does not expose ERR_clear_error, but calls it when this fails.
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("invalid")
            raise

    return call_method


class _QueueClearingSocket(ssl.SSLSocket):
    do_handshake = _clear_queue_on_error(ssl.SSLSocket.do_handshake)
    read = _clear_queue_on_error(ssl.SSLSocket.read)
    send = _clear_queue_on_error(ssl.SSLSocket.send)


ssl.SSLContext.sslsocket_class = _QueueClearingSocket
