#!/usr/bin/env python3
"""Run `neuroevo search` in a subprocess. Measure its overrun, worker utilization and memory, and the time to read it.

Usage: benchmark_run.py SECONDS DATA [OPTION...]
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

CLI_COMMAND = [sys.executable, "-m", "neuroevo"]


def time_command(*arguments):
    """Run a neuroevo command, and return its wall time and standard output."""
    start_time = time.monotonic()
    output = subprocess.run([*CLI_COMMAND, *arguments], check=True, capture_output=True, text=True).stdout
    return time.monotonic() - start_time, output


def measure_search(arguments):
    """Run a search. Return its wall time, and the peak of the resident bytes summed over all its processes."""
    start_time, peak_bytes = time.monotonic(), 0
    with psutil.Popen([*CLI_COMMAND, "search", *arguments]) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                processes = (driver, *driver.children(recursive=True))
                peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in processes))
                driver.wait(0.5)
    if driver.returncode:
        sys.exit(driver.returncode)
    return time.monotonic() - start_time, peak_bytes


def main():
    """Run the search in a temporary directory, and print the measurements."""
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    time_budget, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as run_directory:
        wall_seconds, peak_bytes = measure_search([*arguments, "--time", time_budget, "--out", run_directory])
        with Path(run_directory, "journal.jsonl").open() as journal:
            worker_count = json.loads(journal.readline())["workers"] or 1
        status = json.loads(time_command("status", run_directory, "--json")[1])
        print(f"wall time     {wall_seconds:.1f} s of {time_budget} ({wall_seconds / float(time_budget) - 1:+.1%})")
        print(f"workers busy  {status['busy_seconds'] / worker_count / wall_seconds:.1%}")
        print(f"peak memory   {peak_bytes / 1e9:.2f} GB")
        print(f"candidates    {status['completed']}")
        print(f"folder        {sum(path.stat().st_size for path in Path(run_directory).rglob('*')) / 1e6:.1f} MB")
        print(f"front         {time_command('front', run_directory)[0]:.2f} s")
        print(f"--help        {time_command('--help')[0]:.2f} s")


if __name__ == "__main__":
    main()
