#!/usr/bin/env python3
"""The measurements of clusters and long runs in docs/benchmarks.md.

Usage: benchmark_cluster.py scaling WORKERS SECONDS   worker utilization, with evaluations that sleep for 2 s on average
       benchmark_cluster.py driver PARALLEL TRIALS    the driver's time per trial, with PARALLEL trials pending
       benchmark_cluster.py long TRIALS               `status`, `front` and resuming, on a journal of TRIALS networks
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import dask
import numpy as np
from distributed import Client, LocalCluster

import neuroevo as ne
from neuroevo.engine.local_cluster import CLUSTER_CONFIG

SPACE = {f"x{index}": ne.Float(-1, 1) for index in range(8)}


def evaluate_sphere(genes):
    """Return the sum of the squared genes."""
    return sum(value**2 for value in genes.values())


def evaluate_slow_sphere(genes):
    """Return the sphere function after a log-normal sleep: 5% are under 0.6 s, and 5% over 4.5 s."""
    time.sleep(np.random.default_rng(abs(hash(tuple(genes.values())))).lognormal(np.log(2) - 0.18, 0.6))
    return evaluate_sphere(genes)


@contextmanager
def start_cluster(worker_count):
    """Yield a cluster with the configuration of `neuroevo worker`. With Dask's defaults, idle workers use more CPU."""
    options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}, "silence_logs": 50}
    with (
        dask.config.set(CLUSTER_CONFIG),
        LocalCluster(n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", **options) as cluster,
    ):
        yield cluster


def measure_scaling(worker_count, seconds):
    """Print the worker utilization under a time budget and under an evaluation budget."""
    with start_cluster(worker_count) as cluster, Client(cluster) as client:
        for budget in ({"time": seconds}, {"evaluations": worker_count * seconds // 6}):
            status = ne.minimize(evaluate_slow_sphere, SPACE, client=client, quiet=True, **budget).status()
            utilization = status["busy_seconds"] / status["seconds"] / worker_count
            print(
                f"{budget}: {status['trials']} trials in {status['seconds']:.0f} s, workers busy {utilization:.1%}",
                flush=True,
            )


def measure_driver_overhead(parallel, trial_count):
    """Print the wall and CPU time per trial. The scheduler runs in this process, so its time is included."""
    with start_cluster(2) as cluster, Client(cluster) as client:
        wall_time, cpu_time = time.monotonic(), time.process_time()
        ne.minimize(evaluate_sphere, SPACE, client=client, evaluations=trial_count, parallel=parallel, quiet=True)
        wall_time, cpu_time = (
            1000 * elapsed / trial_count for elapsed in (time.monotonic() - wall_time, time.process_time() - cpu_time)
        )
        print(f"{parallel} pending: {wall_time:.1f} ms per trial, {cpu_time:.1f} ms of it driver and scheduler CPU")


def extend_journal(path, trial_count):
    """Append random networks with synthetic results. One trial per job gives the longest journal for `trial_count`."""
    from neuroevo.core.budget import Budget, Clock
    from neuroevo.core.objectives import ObjectiveSet
    from neuroevo.core.pareto_archive import ParetoArchive
    from neuroevo.encodings import make_encoding
    from neuroevo.storage.run_directory import RunWriter

    with RunWriter(path, Clock()) as directory:
        manifest, state, rng = directory.read_manifest(), directory.state, np.random.default_rng(0)
        space, archive = (
            make_encoding(manifest["encoding"], (13,), 3),
            ParetoArchive(ObjectiveSet(("error", "params"))),
        )
        job, template = state.jobs[0], state.completed_trials[0]
        archive.add_trials(state.completed_trials)
        directory.append_event("launched", budget=Budget(evaluations=trial_count))
        for trial_id in range(len(state.trials), trial_count):
            genome = space.sample(rng)
            genome_fields = {"genome": genome, "architecture": space.describe(genome), "cost": space.cost(genome)}
            trial = replace(template.trial, id=trial_id, candidate_id=trial_id, **genome_fields)
            result = replace(
                template.result, trial_id=trial_id, metrics={**template.result.metrics, "error": rng.uniform(0.5, 1)}
            )
            directory.append_event("asked", False, jobs=[replace(job, trials=(trial,))])
            directory.append_event("done", False, job=trial_id, results=[result])
            directory.append_event("told", False, job=trial_id)
            archive.add_trials(state.completed_trials[-1:])
            directory.retain_checkpoints({completed.id for completed in archive.retained} | directory._checkpoint_ids)


def measure_command(*arguments, stop_condition=None):
    """Print the duration and peak memory of a neuroevo command, which is killed once `stop_condition()` is true."""
    start_time = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "neuroevo", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while stop_condition and not stop_condition():
        time.sleep(0.05)
    if stop_condition:
        process.kill()
    usage = os.wait4(process.pid, 0)[2]
    print(
        f"{arguments[0]}: {time.monotonic() - start_time:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB peak memory",
        flush=True,
    )


def measure_long_run(trial_count):
    """Measure `status`, `front` and resuming on a journal of `trial_count` trials."""
    with tempfile.TemporaryDirectory() as directory:
        search_arguments = ["search", "example:wine", "--workers=1", "--out", directory]
        search_arguments += ["--set=inherit=false", "--set=folds=0"]
        measure_command(*search_arguments, "--evaluations=24")
        # In another process: a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, "extend", directory, str(trial_count)], check=True)
        measure_command("status", directory)
        measure_command("front", directory)
        journal = Path(directory, "journal.jsonl")
        journal_size = journal.stat().st_size
        print(f"Resuming a journal of {journal_size / 1e6:.0f} MB, until the first new job:")
        measure_command(
            *search_arguments,
            f"--evaluations={2 * trial_count}",
            stop_condition=lambda: journal.stat().st_size > journal_size + 500,
        )


if __name__ == "__main__":
    commands = {
        "scaling": measure_scaling,
        "driver": measure_driver_overhead,
        "long": measure_long_run,
        "extend": extend_journal,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*(int(argument) if argument.isdecimal() else Path(argument) for argument in sys.argv[2:]))
