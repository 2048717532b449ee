"""Print the CUDA_VISIBLE_DEVICES with which workers import `__main__`, before and after a restart, then the driver's.

test_worker_health.py runs this as a script.
"""

import json
import os
import sys

DEVICES_AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]

if __name__ == "__main__":
    from neuroevo.engine.executor import WorkerRequirements
    from neuroevo.engine.local_cluster import open_local_cluster

    with open_local_cluster(2, ["3", "5"], WorkerRequirements("cpu", "json", 60)) as start_executor:
        client = start_executor()._client

        def get_devices():
            return sorted(client.run(lambda: sys.modules["__main__"].DEVICES_AT_IMPORT).values())

        initial_devices = get_devices()
        client.restart_workers(list(client.nthreads()))
        print(json.dumps([initial_devices, get_devices(), os.environ["CUDA_VISIBLE_DEVICES"]]))
