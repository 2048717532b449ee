"""Measures time and peak memory for the benchmarks, and prints the tables of benchmark_all.py.

A measurement is a function that takes a row count and returns (seconds, megabytes).
"""

import math
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from functools import partial

ROW_COUNTS = (2_000, 20_000)
EXTRA_STEP_COUNT = 12  #: The difference between the long and the short run of a marginal measurement.


def measure_seconds(workload):
    """Return the wall time of one call of `workload`."""
    start_time = time.perf_counter()
    workload()
    return time.perf_counter() - start_time


def run_in_fork(function):
    """Call `function` in a forked process. Return its result and the megabytes it added, or NaNs if it fails."""
    receiver, sender = multiprocessing.Pipe()

    def send_result():
        initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        sender.send((function(), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) / 1024))

    (process := multiprocessing.get_context("fork").Process(target=send_result)).start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return math.nan, math.nan
    finally:
        process.join()


def measure_subprocess(*arguments, **environment):
    """Run Python with `arguments`. Return the seconds, and the peak megabytes of its largest process."""
    start_time = time.perf_counter()
    # A child inherits its parent's peak memory, so a minimal interpreter launches it.
    launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True); "
    launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-Sc", launcher, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, check=True, env=os.environ | environment)
    return time.perf_counter() - start_time, int(process.stdout) / 1024


def make_measurement(make_workload):
    """Return a measurement of the function `make_workload(row_count)`. It is called twice, first as a warm-up."""

    def measure_workload(row_count):
        workload = make_workload(row_count)
        return min(measure_seconds(workload), measure_seconds(workload))

    return lambda row_count: run_in_fork(partial(measure_workload, row_count))


def make_marginal_measurement(make_workload, count_units):
    """Return a measurement of one additional unit of work: the slope between a short run and a long one.

    `make_workload(row_count)` returns a function from a step count to a run, and `count_units(run)` the run's work.
    """

    def measure_slope(row_count):
        workload = make_workload(row_count)

        def measure_run(step_count):
            start_time, run = time.perf_counter(), workload(step_count)
            return time.perf_counter() - start_time, count_units(run)

        short_seconds, short_unit_count = min(measure_run(2), measure_run(2))
        long_seconds, long_unit_count = measure_run(2 + EXTRA_STEP_COUNT)
        return max(long_seconds - short_seconds, 1e-6) / max(long_unit_count - short_unit_count, 1)

    return lambda row_count: run_in_fork(partial(measure_slope, row_count))


def print_heading(title):
    """Print a table's title and column names."""
    columns = f"{'ms':>10}{'baseline':>10}{'faster':>8}{'MB':>7}"
    print(f"\n{title:<30}" + " |".join([columns] * len(ROW_COUNTS)), flush=True)


def print_row(name, measurement, baseline=None, baseline_label=""):
    """Run the measurements `measurement` and `baseline` for each of ROW_COUNTS, and print one table row."""
    cells = []
    for row_count in ROW_COUNTS:
        seconds, megabytes = measurement(row_count)
        baseline_seconds = baseline(row_count)[0] if baseline else math.nan
        speedup = baseline_seconds / seconds
        cells.append(f"{1000 * seconds:10.2f}{1000 * baseline_seconds:10.2f}{speedup:7.2f}x{megabytes:7.0f}")
    print(f"{name:<30}{' |'.join(cells)}  {baseline_label}".replace("nanx", "    ").replace("nan", "   "), flush=True)
