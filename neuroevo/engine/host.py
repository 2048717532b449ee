"""The workers of `neuroevo worker`, which connect to an external scheduler and reconnect after a lost connection."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import dask
from distributed import Nanny, Security
from distributed.comm.addressing import get_address_host
from distributed.utils import get_ip, get_ip_interface, silence_logging_cmgr

from neuroevo.core.signals import Interrupted
from neuroevo.engine import worker
from neuroevo.engine.local_cluster import CLUSTER_CONFIG, GpuPinnedNanny, create_worker_options, kill_workers
from neuroevo.engine.remote import make_connection_error

type SchedulerResolver = Callable[[], tuple[str, Security | None]]


def run_host_workers(
    resolve_scheduler: SchedulerResolver,
    worker_count: int,
    gpus: Sequence[str],
    scheduler_timeout: float,
    interface: str | None,
) -> None:
    """Run `worker_count` workers until SIGINT or SIGTERM, then raise Interrupted.

    `resolve_scheduler` is called for each connection, because a restarted scheduler may change its scheduler file.
    Raise ClusterError if the scheduler is unreachable for `scheduler_timeout` seconds.
    """
    nannies: dict[int, Nanny] = {}

    async def supervise_worker(index: int) -> None:
        options = create_worker_options(index, worker_count, gpus, worker.__name__)
        while True:
            address, security = resolve_scheduler()
            # Without an explicit host, a worker listens on every interface, even for a scheduler on loopback.
            host = get_ip_interface(interface) if interface else get_ip(get_address_host(address))
            nannies[index] = nanny = GpuPinnedNanny(
                address, host=host, security=security, death_timeout=scheduler_timeout, **options
            )
            try:
                await nanny
            except Exception as error:
                remedy = f"Workers wait for up to {scheduler_timeout:.0f} s (--scheduler-timeout)."
                raise make_connection_error(address, error, remedy) from error
            device_name = f"GPU {options['env']['CUDA_VISIBLE_DEVICES']}" if gpus else "the CPU"
            print(f"Worker {index}, on {device_name}, has joined {address}.", file=sys.stderr, flush=True)
            await nanny.finished()

    async def supervise_workers() -> None:
        supervisors = asyncio.gather(*map(supervise_worker, range(worker_count)))
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, supervisors.cancel)
        try:
            with suppress(asyncio.CancelledError):
                await supervisors
        finally:
            kill_workers(nannies.values())

    with dask.config.set(CLUSTER_CONFIG), silence_logging_cmgr(logging.CRITICAL):
        asyncio.run(supervise_workers())
    raise Interrupted
