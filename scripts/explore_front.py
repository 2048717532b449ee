#!/usr/bin/env python3
"""Select a model from a run's Pareto front, and check whether the search has converged.

Usage: explore_front.py RUN FILE.html
"""

import sys

import neuroevo as ne


def explore_front(run_directory, plot_path):
    """Summarize and plot the front. Return the smallest model whose validation error is within 10% of the best."""
    run = ne.load(run_directory)
    best, smallest = run.pick(), run.pick("smallest", within="10%")
    print(f"The best:          {best}")
    print(f"The knee:          {run.pick('knee')}")
    print(f"Within 10% of it:  {smallest}")

    # The test split selects no model. It only shows whether the smaller model's extra error exceeds sampling noise.
    if best.test_interval:
        low, high = best.test_interval
        relation = "within" if smallest.test_error <= high else "beyond"
        interval = f"{low:.3g} to {high:.3g}"
        print(f"Its test error, {smallest.test_error:.3g}, is {relation} the best's interval of {interval}.")

    history = run.hypervolume()
    converged = history[history["hypervolume"] >= 0.99 * history["hypervolume"].iloc[-1]].iloc[0]
    print(f"The front had 99% of its hypervolume after {converged['seconds']:.0f} of {run.status()['seconds']:.0f} s.")
    run.plot().write_html(plot_path)
    return smallest


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    explore_front(*sys.argv[1:])
