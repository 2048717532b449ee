#!/usr/bin/env python3
"""Run a neuroevo command on workers that are Slurm jobs, over TLS. It needs `pip install '.[slurm]'`.

Example: slurm.py --jobs 8 --gpu --partition gpu --walltime 4h -- search photos/ --time 10h --out runs/photos
"""

import argparse
import logging
import math
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import dask
from dask.utils import parse_timedelta

from neuroevo.engine.local_cluster import CLUSTER_CONFIG
from neuroevo.engine.security import load_security, make_certificates

try:
    from dask_jobqueue import SLURMCluster
except ImportError:
    sys.exit("This needs dask-jobqueue. In neuroevo's source directory, run: pip install '.[slurm]'")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--jobs", type=int, default=4, help="worker jobs to keep in the queue")
parser.add_argument("--cores", type=int, default=1, help="cores per job; without --gpu, each core is a worker")
parser.add_argument("--gpu", action="store_true", help="each job is one worker with one GPU")
parser.add_argument("--memory", default="8GB", help="memory per job")
parser.add_argument("--walltime", type=parse_timedelta, default="4h", help="per job; ended jobs are replaced")
parser.add_argument("--partition")
parser.add_argument("--account")
parser.add_argument("--interface", help="the network between the nodes, such as ib0")
parser.add_argument("--logs", default="slurm-logs", help="a directory for the jobs' output, shared with the nodes")
parser.add_argument("command", nargs="+", help="after --, the arguments of `neuroevo`")
options = parser.parse_args()

worker_count = options.jobs * (1 if options.gpu else options.cores)
# A retiring worker's trial is requeued immediately. Retirements are staggered, and all precede the walltime.
lifetime_options = [
    "--lifetime",
    f"{0.85 * options.walltime:.0f}s",
    "--lifetime-stagger",
    f"{0.05 * options.walltime:.0f}s",
]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
Path(options.logs).mkdir(exist_ok=True)

# The scheduler's settings and lost-worker-timeout are read in this process; the jobs export the workers' settings.
with (
    dask.config.set(CLUSTER_CONFIG),
    tempfile.TemporaryDirectory(prefix="tls-", dir=Path(options.logs).absolute()) as tls_directory,
):
    make_certificates(Path(tls_directory))
    cluster = SLURMCluster(
        job_name="neuroevo-worker",
        queue=options.partition,
        account=options.account,
        cores=worker_count // options.jobs,
        processes=worker_count // options.jobs,
        job_cpu=options.cores,
        memory=options.memory,
        walltime=str(math.ceil(options.walltime / 60)),
        job_extra_directives=["--gres=gpu:1"] * options.gpu,
        job_script_prologue=[
            f"export DASK_{key.upper().replace('.', '__').replace('-', '_')}={value}"
            for key, value in CLUSTER_CONFIG.items()
        ],
        worker_extra_args=[*lifetime_options, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        log_directory=options.logs,
        interface=options.interface,
        security=load_security(tls_directory),
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
    with cluster:
        cluster.adapt(minimum_jobs=options.jobs, maximum_jobs=options.jobs)
        print("Waiting for the first job, so that time in the queue is not taken from the budget.", file=sys.stderr)
        cluster.wait_for_workers(1)
        # With --evaluations, --parallel is fixed at the first launch, when few workers have connected.
        has_parallel = any(argument.startswith("--parallel") for argument in options.command)
        parallel_options = [] if has_parallel else [f"--parallel={2 * worker_count}"]
        cluster_options = ["--scheduler", cluster.scheduler_address, "--tls", tls_directory]
        cluster_options += ["--set", "worker_timeout=7d"]
        driver = subprocess.Popen(
            [sys.executable, "-m", "neuroevo", *options.command, *cluster_options, *parallel_options]
        )
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: driver.terminate())
        exit_code = driver.wait()
sys.exit(exit_code)
