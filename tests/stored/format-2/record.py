"""Recorded this directory with run format 2. It patches the internals of the version that introduced that format.

Run it in an empty directory next to format-1, whose table it reads.
"""

import json
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch

import neuroevo as ne

SOURCE = "../format-1/rows.csv"
FRONT_KEYS = ("id", "params", "flops", "val_error", "test_error", "feasible", "architecture")

torch.set_num_threads(1)
# The source stays a relative path, so that run.json has no machine path.
with patch("neuroevo.problems.supervised.get_source_location", lambda source: source):
    run = ne.search(SOURCE, out="search", evaluations=4, effort=20, limit="params<200", folds=0, quiet=True)
Path("search", "neuroevo.log").unlink()  # No version reads it.
expected = {
    "front": [{key: row[key] for key in FRONT_KEYS} for row in run.get_front_rows()],
    "trials": len(run.trials()),
    "answers": run.pick().predict_outputs(pd.read_csv(SOURCE).head(5)).tolist(),
}
Path("expected.json").write_text(json.dumps({"search": expected}) + "\n")
