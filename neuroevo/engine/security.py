"""TLS certificates and scheduler addresses. Any client of a scheduler can run code on all its workers."""

import ipaddress
import json
import os
import socket
from contextlib import suppress
from pathlib import Path

from distributed import Security
from distributed.comm.addressing import parse_address, parse_host_port

from neuroevo.core.atomic import stage_directory
from neuroevo.core.errors import InputError, wrap_read_errors

_CERTIFICATE_FILE, _KEY_FILE = "certificate.pem", "key.pem"
_DASK_PORT = 8786


def make_certificates(directory: Path) -> None:
    """Write a self-signed certificate and its key to `directory`. It is both the CA and every process's identity."""
    if any(os.path.lexists(directory / name) for name in (_CERTIFICATE_FILE, _KEY_FILE)):
        raise InputError(f"{directory} already has certificates, which may be in use. Specify a new directory.")
    with stage_directory(directory, (_KEY_FILE, _CERTIFICATE_FILE), mode=0o700) as staged_directory:
        security = Security.temporary()
        for name, text in ((_KEY_FILE, security.tls_client_key), (_CERTIFICATE_FILE, security.tls_client_cert)):
            (staged_directory / name).touch(mode=0o600)
            (staged_directory / name).write_text(text)


def load_security(directory: str | Path) -> Security:
    """Return a Security that requires TLS with the certificate in `directory`. Raise InputError if it is unusable."""
    certificate, key = (str(Path(directory, name).expanduser().absolute()) for name in (_CERTIFICATE_FILE, _KEY_FILE))
    if not (Path(certificate).is_file() and Path(key).is_file()):
        raise InputError(
            f"{directory} lacks {_CERTIFICATE_FILE} or {_KEY_FILE}. `neuroevo certificates DIR` creates them."
        )
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{part}": path for role in roles for part, path in (("cert", certificate), ("key", key))}
    security = Security(require_encryption=True, tls_ca_file=certificate, **files)
    with wrap_read_errors(f"the certificates in {directory}"):
        security.get_connection_args("client")
    return security


def resolve_address(scheduler: str, tls: str | Path | None, insecure: bool) -> tuple[str, Security | None]:
    """Return the full address and the TLS configuration for `scheduler`, an address or a scheduler file.

    No connection is made. Raise InputError if a non-loopback address has neither `tls` nor `insecure`.
    """
    if tls and insecure:
        raise InputError("Pass --tls or --insecure, not both.")
    if "://" not in scheduler and (scheduler.endswith(".json") or "/" in scheduler or Path(scheduler).is_file()):
        with wrap_read_errors(f"the scheduler file {scheduler}"):
            scheduler = json.loads(Path(scheduler).expanduser().read_bytes())["address"]
    address = scheduler if "://" in scheduler else f"{'tls' if tls else 'tcp'}://{scheduler}"
    with wrap_read_errors(f"the scheduler's address {scheduler!r}"):
        protocol, host_port = parse_address(address)
        host, port = parse_host_port(host_port, _DASK_PORT)
    if protocol not in ("tcp", "tls"):
        raise InputError(f"A scheduler's address must begin with tcp:// or tls://, not {protocol}://.")
    if protocol == "tls" and not tls:
        raise InputError(f"{address} needs --tls DIR, with the cluster's certificates.")
    if protocol == "tcp" and tls:
        raise InputError(f"--tls was given, but {address} is not a tls:// address.")
    if not (tls or insecure or _is_loopback(host)):
        raise InputError(
            f"{address} is on another host, and anyone who can reach it can run code there. "
            "Pass --tls DIR (see `neuroevo certificates`), or on a network that you trust, --insecure."
        )
    return f"{protocol}://{f'[{host}]' if ':' in host else host}:{port}", load_security(tls) if tls else None


def _is_loopback(host: str) -> bool:
    with suppress(OSError, UnicodeError):
        return all(
            ipaddress.ip_address(address_info[4][0]).is_loopback for address_info in socket.getaddrinfo(host, None)
        )
    return False
