#!/usr/bin/env python3
"""Run `neuroevo search` once, and print its wall time, its candidates and its best model's test error.

The test error is also recomputed by `predict` on the CPU, which must agree to within one row.

Usage: benchmark_gpu_search.py DATA OUTPUT_DIRECTORY DEVICE SECONDS [OPTION...]

DATA is a directory of IDX files, or a CSV file whose last column is the class. The options go to `neuroevo search`.
"""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_seconds

import neuroevo as ne


def read_test_rows(data_path, run):
    """Return the inputs and the labels of the run's test rows."""
    if data_path.is_file():
        rows = pd.read_csv(data_path).iloc[run.rows("test")]
        return rows.iloc[:, :-1], rows.iloc[:, -1].to_numpy()
    images, labels = (
        np.frombuffer(gzip.decompress((data_path / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header_size)
        for name, header_size in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


def main(data, output_directory, device, seconds, *options):
    """Search and print one line. Exit with status 1 if the CPU's predictions disagree with the reported error."""
    settings = ["--device", device, "--time", seconds, "--out", output_directory, *options]
    command = ["neuroevo", "search", data, *settings]
    wall_seconds = measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    run = ne.load(output_directory)
    best, (x, y) = run.pick("best"), read_test_rows(Path(data), run)
    error_count = np.count_nonzero(best.predict(x).astype(str) != y.astype(str))
    difference = round(abs(error_count - best.test_error * len(y)))
    print(
        f"{Path(data).stem} on {device} for {seconds} s: {wall_seconds:.1f} s wall time, {run.evaluations} candidates, "
        f"test error {best.test_error:.2%} at {best.params:,} parameters; the CPU differs on {difference} rows"
    )
    return int(difference > 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 4 else __doc__)
