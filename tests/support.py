"""Shared test helpers: small data sets, a small search, and the command line in a subprocess."""

import json
import subprocess
import sys
import time

import numpy as np
import pandas as pd

import neuroevo as ne

CLI_COMMAND = [sys.executable, "-m", "neuroevo"]
SCRIPT_INJECTION = "<script>alert(1)</script>"
LOOPBACK_CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}
SMALL_MLP = """
depth = { min = 1, max = 3 }
[layers]
dense = { width = { min = 2, max = 16 } }
skip = {}
[genes]
activation = ["relu", "tanh"]
rate = [0.01, 0.03]
dropout = [0.0, 0.1]
batch = [32]
"""


def make_orders_table(row_count=240, seed=0):
    """Return a table of numbers, text, dates, missing values, an id and a constant. The labels are 3, 7 and 20."""
    rng = np.random.default_rng(seed)
    sizes, colors = rng.normal(size=row_count).round(3), rng.choice(["red", "green", "blue"], row_count)
    table = pd.DataFrame(
        {
            "order_id": rng.permutation(row_count) + 5000,
            "size": sizes,
            "weight": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(50, 5, row_count).round(2)),
            "colour": colors,
            "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, row_count), "D")).strftime(
                "%Y-%m-%d"
            ),
            "shop": "main",
        }
    )
    return table.assign(grade=np.where(colors == "red", 20, np.where(sizes + rng.normal(0, 0.3, row_count) > 0, 7, 3)))


def make_injection_table():
    """Return a table whose names and labels are HTML, formula or Python injections, or clash with output columns."""
    table = make_orders_table().assign(
        prediction=lambda rows: np.exp(3 * rows["size"]), member=lambda rows: rows["weight"] > 50
    )
    labels = table.pop("grade").map({3: SCRIPT_INJECTION, 7: "=1+1", 20: '"""); raise SystemExit #'})
    return table.rename(columns={"size": f"</script>{SCRIPT_INJECTION}", "colour": "=1+1"}).assign(
        **{SCRIPT_INJECTION: labels}
    )


def make_bar_images(count=90, side=10, seed=0):
    """Return noisy images and their labels: 0 has a horizontal bar, 1 a vertical bar, and 2 none."""
    rng = np.random.default_rng(seed)
    images, labels = rng.integers(0, 60, (count, side, side), dtype=np.uint8), np.arange(count) % 3
    for image, label, bar_index in zip(images, labels, rng.integers(0, side, count), strict=True):
        if label < 2:
            (image.T if label else image)[bar_index] = 255
    return images, labels


def run_small_search(data, **options):
    """Return a run of `ne.search` with a minimal default budget."""
    return ne.search(data, **{"evaluations": 12, "effort": 4, "population": 4, "quiet": True} | options)


def get_reproducible_results(run):
    """Return what a fixed seed determines: the trials without their timings, and the front."""
    return run.trials().drop(columns=["seconds", "ended_at"]).to_json(double_precision=15), run.get_front_rows()


def run_cli(*arguments, status=0, cwd=None):
    """Run the command in a subprocess, assert its exit `status` and no traceback, and return the process."""
    process = subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=180, cwd=cwd)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def read_events(run_directory, kind):
    """Return the journal's events of one `kind`, ignoring an incomplete last line."""
    path = run_directory / "journal.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def wait_until(condition, timeout=90):
    """Poll until `condition()` is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.02)
