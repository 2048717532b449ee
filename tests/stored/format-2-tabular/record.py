"""Recorded this directory: a search with input genes, teachers and ensembles, and an export of its first ensemble.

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
    run = ne.search(SOURCE, out="search", evaluations=24, effort=10, population=4, quiet=True)
Path("search", "neuroevo.log").unlink()  # No version reads it.
rows, trials = pd.read_csv(SOURCE).head(5), run.trials()
ensemble = run.pick(int(trials[trials["purpose"] == "ensemble"]["id"].iloc[0]))
ensemble.export("export")
expected = {
    "search": {
        "front": [{key: row[key] for key in FRONT_KEYS} for row in run.get_front_rows()],
        "trials": len(trials),
        "answers": run.pick().predict_outputs(rows).tolist(),
    },
    "export": {"answers": ensemble.predict_outputs(rows).tolist()},
}
Path("expected.json").write_text(json.dumps(expected) + "\n")
