"""Record runs on files that version 0.1.0 parsed differently. Run it in this directory, with commit c87c771."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import neuroevo as ne

OPTIONS = {"task": "classify", "effort": 20, "limit": "params<100", "folds": 0, "workers": 0, "quiet": True}
ARFF_HEADER = "@relation fruit\n@attribute width real\n@attribute mass real\n@attribute kind {a,b}\n@data\n"

values = np.random.default_rng(0).normal(size=(60, 2)).round(2)
table, class_indices = pd.DataFrame(values, columns=["width", "mass"]), np.digitize(values[:, 0], [-0.4, 0.4])
expected = {}
for name, labels in {"na.csv": "AS EU NA", "decimals.csv": "1.1 1.10 2.3", "nominal.arff": "a b a"}.items():
    header = ARFF_HEADER if name.endswith(".arff") else "width,mass,kind\n"
    rows = table.assign(kind=np.array(labels.split())[class_indices])
    Path(name).write_text(header + rows.to_csv(index=False, header=False))
    model = ne.search(name, out=Path(name).stem, evaluations=1, **OPTIONS).pick()
    manifest_path = Path(Path(name).stem, "run.json")
    manifest_path.write_text(manifest_path.read_text().replace(f"{Path.cwd()}/", ""))
    expected[name] = {"labels": model.labels, "probabilities": model.probabilities(name)[:4].tolist()}
Path("expected.json").write_text(json.dumps({"options": OPTIONS, "runs": expected}, indent=1) + "\n")
