#!/usr/bin/env python3
"""Search over TLS with the scheduler, the driver and two workers in separate network namespaces. Needs root.

Usage: multi_host.py DATA [OPTION...]
"""

import shutil
import sys
from pathlib import Path

from hosts import WORKER_HOSTS, Hosts

if len(sys.argv) < 2:
    sys.exit(__doc__)
with Hosts(is_isolated=True) as hosts:
    data_path = Path(shutil.copy(sys.argv[1], hosts.driver_directory))
    assert all(hosts.start_process(host, "test", "-e", data_path).wait() for host in WORKER_HOSTS), (
        "A worker can read the data file."
    )
    # This client does not verify the scheduler's certificate, so only the scheduler can reject the connection.
    anonymous_client_script = f"""
import ssl, distributed
class Anonymous(distributed.Security):
    def get_connection_args(self, role):
        return {{"ssl_context": ssl._create_unverified_context()}}
distributed.Client({hosts.address!r}, security=Anonymous(), timeout=3)
"""
    assert hosts.start_process(WORKER_HOSTS[0], sys.executable, "-c", anonymous_client_script).wait(), (
        "The scheduler accepted a client without a certificate."
    )
    print("A client without a certificate was rejected:", hosts.read_log(WORKER_HOSTS[0]).splitlines()[-1])
    exit_code = hosts.start_driver("search", data_path, *sys.argv[2:]).wait()
    print(hosts.read_log("driver"), end="")
    sys.exit(exit_code)
