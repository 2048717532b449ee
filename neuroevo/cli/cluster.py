"""The commands that set up a cluster: `worker` and `certificates`."""

import socket
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from neuroevo.cli.options import Device, Insecure, Tls
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.storage.locking import require_posix


def run_workers(
    address: Annotated[str, Argument(help="The scheduler's address, or its scheduler file.")],
    tls: Tls = None,
    insecure: Insecure = False,
    workers: Annotated[int | None, Option(help="Default: one per GPU, else per core.", metavar="N", min=1)] = None,
    device: Device = None,
    interface: Annotated[str | None, Option(help="The network interface, such as ib0.", metavar="NAME")] = None,
    scheduler_timeout: Annotated[
        str, Option(help="Exit after this long without a scheduler.", metavar="DURATION")
    ] = "10m",
    patience: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Start a Dask worker for each GPU of this host, or else for each core, and keep them running."""
    if patience is not None:
        raise InputError("The option --patience was renamed to --scheduler-timeout.")
    require_posix()
    from dask.system import CPU_COUNT

    from neuroevo.engine.devices import get_visible_gpus
    from neuroevo.engine.host import run_host_workers
    from neuroevo.engine.security import resolve_address
    from neuroevo.pipeline.config import LaunchConfig

    launch_config = LaunchConfig.parse(
        {"workers": workers, "device": device or "auto", "worker_timeout": scheduler_timeout}
    )
    if interface and not (tls or insecure):
        raise InputError("With --interface, other hosts can reach the workers. Pass --tls DIR or --insecure.")
    if interface and interface not in (names := [name for _, name in socket.if_nameindex()]):
        raise make_unknown_name_error("interface", interface, names)
    gpus = get_visible_gpus(launch_config.device)
    worker_count = launch_config.workers or len(gpus) or CPU_COUNT
    run_host_workers(
        partial(resolve_address, address, tls, insecure), worker_count, gpus, launch_config.worker_timeout, interface
    )


def create_certificates(directory: Annotated[Path, Argument(help="A new directory, to copy to every host.")]) -> None:
    """Create the TLS certificate and key for --tls. They are valid for one year."""
    from neuroevo.engine.security import make_certificates

    make_certificates(directory.expanduser())
    print(
        f"Anyone who can read {directory} can run code on the cluster. Copy it securely to each host.", file=sys.stderr
    )
