#!/usr/bin/env python3
"""List the validation rows that a run's best model misclassifies, which may be mislabelled.

Usage: explore_mistakes.py RUN FILE.csv
"""

import sys

import pandas as pd

import neuroevo as ne


def find_misclassified_rows(run_directory, table_path):
    """Return the misclassified validation rows by descending confidence, and print the first ten."""
    run = ne.load(run_directory)
    best, rows = run.pick(), pd.read_csv(table_path).iloc[run.rows("val")]
    targets, models = rows[best.preprocessing.target.name], [run.pick(model_id) for model_id in run.front()["id"]]
    rows = rows.assign(
        guess=best.predict(rows),
        confidence=best.probabilities(rows).max(axis=1),
        models_wrong=sum(model.predict(rows) != targets for model in models),
    )
    misclassified = rows[rows["guess"] != targets].sort_values("confidence", ascending=False)
    print(f"The best model misses {len(misclassified)} of {len(rows)} validation rows.", end=" ")
    print(f"The front has {len(models)} models.")
    print(misclassified.head(10).to_string())
    return misclassified


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    find_misclassified_rows(*sys.argv[1:])
