"""A test cluster: a default Dask scheduler, two `neuroevo worker` hosts and a driver, as separate commands over TLS.

With `is_isolated` (Linux, as root), each has its own network namespace, on a bridge with no external route, and only
the driver can read the driver's directory. Otherwise all are on loopback.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

NEUROEVO_COMMAND, DASK_COMMAND = [sys.executable, "-m", "neuroevo"], [sys.executable, "-m", "dask"]
WORKER_HOSTS = ("worker-a", "worker-b")


def run_ip(*arguments):
    """Run iproute2's `ip`, and raise if it fails."""
    subprocess.run(["ip", *arguments], check=True)


def find_free_port():
    """Return a TCP port that is unused on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Hosts(ExitStack):
    """A context manager that starts the scheduler and the workers, and on exit kills every process that it started."""

    def __init__(self, is_isolated):
        super().__init__()
        self.is_isolated = is_isolated
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.driver_directory, self.tls_directory = self.root / "driver", self.root / "tls"
        self.driver_directory.mkdir()
        self.host, self.port = "10.77.0.1" if is_isolated else "127.0.0.1", find_free_port()
        self.address = f"tls://{self.host}:{self.port}"

    def __enter__(self):
        try:
            subprocess.run(
                [*NEUROEVO_COMMAND, "certificates", self.tls_directory], check=True, stderr=subprocess.DEVNULL
            )
            if self.is_isolated:
                self._create_network()
            self.start_scheduler()
            tls_options = ["--tls", self.tls_directory]
            worker_command = [*NEUROEVO_COMMAND, "worker", self.address, *tls_options, "--workers=1", "--device=cpu"]
            self.workers = [self.start_process(host, *worker_command) for host in WORKER_HOSTS]
            while not all("joined" in self.read_log(host) for host in WORKER_HOSTS):
                assert all(process.poll() is None for process in self.workers), self.read_log(WORKER_HOSTS[0])
                time.sleep(0.1)
        except BaseException:
            self.close()
            raise
        return self

    def start_scheduler(self):
        """Start the scheduler, always at the same address."""
        certificate, key = self.tls_directory / "certificate.pem", self.tls_directory / "key.pem"
        tls_options = ["--protocol", "tls", "--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]
        address_options = ["--host", self.host, "--port", self.port]
        address_options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.scheduler = self.start_process("scheduler", *DASK_COMMAND, "scheduler", *address_options, *tls_options)

    def start_driver(self, *arguments):
        """Start a neuroevo command that uses the cluster, and return its process."""
        return self.start_process(
            "driver", *NEUROEVO_COMMAND, *arguments, "--scheduler", self.address, "--tls", self.tls_directory
        )

    def start_process(self, host, *command):
        """Start `command` on `host`, with its output appended to that host's log, and return its process."""
        if self.is_isolated:
            hide_directory = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.driver_directory]
            mount_prefix = [] if host == "driver" else hide_directory
            command = ["ip", "netns", "exec", self._get_namespace(host), *mount_prefix, *command]
        with (self.root / f"{host}.log").open("ab") as log:
            working_directory = self.driver_directory if host == "driver" else self.root
            arguments = list(map(str, command))
            process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=working_directory, start_new_session=True)
        self.callback(_kill_process_group, process)
        return process

    def read_log(self, host):
        """Return the output of all commands on `host` so far."""
        return (self.root / f"{host}.log").read_text()

    def set_link_state(self, host, state):
        """Set the network link of `host` to "up" or "down"."""
        run_ip("-n", self._get_namespace("scheduler"), "link", "set", host, state)

    def _get_namespace(self, host):
        return f"neuroevo-{os.getpid()}-{host}"

    def _create_network(self):
        bridge_namespace = self._get_namespace("scheduler")
        for host_number, host in enumerate(("scheduler", "driver", *WORKER_HOSTS), start=1):
            run_ip("netns", "add", namespace := self._get_namespace(host))
            self.callback(run_ip, "netns", "delete", namespace)
            if host == "scheduler":
                run_ip("-n", bridge_namespace, "link", "add", "eth0", "type", "bridge")
            else:
                veth_options = ["type", "veth", "peer", "name", "eth0", "netns", namespace]
                run_ip("-n", bridge_namespace, "link", "add", host, *veth_options)
                run_ip("-n", bridge_namespace, "link", "set", host, "master", "eth0", "up")
            run_ip("-n", namespace, "address", "add", f"10.77.0.{host_number}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                run_ip("-n", namespace, "link", "set", link, "up")


def _kill_process_group(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
