#!/usr/bin/env python3
"""Run a search uninterrupted, then again with injected faults, and check that the results are identical.

Usage: chaos.py          500 networks; kills 20 workers, 5 drivers, the scheduler and a network link. Needs root.
       chaos.py small    48 calls of a function, on loopback; kills 3 workers, the driver and the scheduler.
"""

import os
import random
import shutil
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from hosts import WORKER_HOSTS, Hosts

import neuroevo as ne

os.environ["DASK_DISTRIBUTED__SCHEDULER__PRELOAD"] = '["neuroevo.engine.tls_error_queue"]'  # As docs/clusters.md says.
IS_SMALL = sys.argv[1:] == ["small"]
if IS_SMALL:
    TRIAL_COUNT, FAULTS = 48, ["worker"] * 3 + ["driver", "scheduler"]
    STAGE = 'kind = "minimize"\n' + "".join(
        f'{key} = "misbehaving:{name}"\n'
        for key, name in {"function": "evaluate_genes", "space": "SPACE", "start": "START"}.items()
    )
    OPTIONS = ["--trial-timeout", "2s"]
else:
    TRIAL_COUNT, FAULTS = 500, ["worker"] * 20 + ["driver"] * 5 + ["scheduler", "link"]
    STAGE = 'kind = "search"\nobjectives = ["unreliable_error", "params"]\neffort = 20\npack = false\nfolds = 0\n'
    OPTIONS = ["--trial-timeout", "10s", "--data", "example:digits", "--plugin", "misbehaving"]


def start_driver(hosts, output_directory):
    """Start or resume the run in `output_directory`, and return the driver's process."""
    return hosts.start_driver(
        "run", "chaos.toml", "--evaluations", TRIAL_COUNT, "--parallel", 4, "--out", output_directory, *OPTIONS
    )


def count_evaluations(run_directory):
    """Return the run's evaluation count, or 0 if it has not been created yet."""
    with suppress(ne.InputError):
        return ne.load(run_directory).evaluations
    return 0


def kill_random_worker(hosts, rng):
    """Kill the worker process of a random host, waiting for one if it is restarting."""
    while True:
        children = psutil.Process(rng.choice(hosts.workers).pid).children()
        with suppress(psutil.Error, StopIteration):
            return next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        time.sleep(0.1)


def inject_faults(hosts):
    """Start a run, inject FAULTS at even intervals of its progress, and return the last driver's process."""
    rng, driver = random.Random(0), start_driver(hosts, "chaos")
    for fault_number, fault in enumerate(rng.sample(FAULTS, len(FAULTS)), start=1):
        threshold = 0.9 * TRIAL_COUNT * fault_number / (len(FAULTS) + 1)
        while count_evaluations(hosts.driver_directory / "chaos") < threshold:
            assert driver.poll() is None, hosts.read_log("driver")
            time.sleep(0.05 if IS_SMALL else 0.3)
        assert driver.poll() is None, "The run ended before all faults were injected."
        if fault == "worker":
            kill_random_worker(hosts, rng)
        elif fault == "link":
            hosts.set_link_state(WORKER_HOSTS[0], "down")
            (restore_timer := threading.Timer(30, hosts.set_link_state, (WORKER_HOSTS[0], "up"))).start()
            hosts.callback(restore_timer.join)
        else:
            (driver if fault == "driver" else hosts.scheduler).kill()
            driver.wait(60)
            if fault == "scheduler":
                assert "connection to the scheduler is lost" in hosts.read_log("driver")
                hosts.start_scheduler()
            driver = start_driver(hosts, "chaos")
    return driver


def get_reproducible_results(run_directory):
    """Return the run's trials, without timings, and its front."""
    run = ne.load(run_directory)
    return run.trials().drop(columns=["seconds", "ended_at"]).to_json(double_precision=15), run.get_front_rows()


with Hosts(is_isolated=not IS_SMALL) as hosts:
    shutil.copy(Path(__file__).with_name("misbehaving.py"), hosts.driver_directory)
    (hosts.driver_directory / "chaos.toml").write_text(f"[[stage]]\n{STAGE}")
    assert start_driver(hosts, "uninterrupted").wait() == 0, hosts.read_log("driver")
    assert inject_faults(hosts).wait() == 0, hosts.read_log("driver")
    assert "Traceback" not in hosts.read_log("driver"), hosts.read_log("driver")
    trials = ne.load(hosts.driver_directory / "chaos").trials()
    print(
        f"{len(trials)} trials; faults: {dict(Counter(FAULTS))}; failures: {dict(Counter(trials['failure'].dropna()))}"
    )
    assert trials["failure"].nunique() == 3, "Expected three kinds of failure: timeout, crash and NaN."
    actual, expected = (get_reproducible_results(hosts.driver_directory / name) for name in ("chaos", "uninterrupted"))
    assert actual == expected, "The results differ from the uninterrupted run's."
    print("The trials and the front equal those of the uninterrupted run.")
