"""A function and an objective for chaos.py that hang, crash or return NaN for a fixed subset of candidates."""

import math
import os
import time

import neuroevo as ne

SPACE = {"x": ne.Int(0, 999), "y": ne.Float(-1, 1)}
START = [{"x": x, "y": 0.0} for x in range(3)]


def inject_fault(fault_code):
    """Hang if `fault_code` is 0, exit the process if it is 1, return NaN if it is 2, and otherwise return 0."""
    while fault_code == 0:
        time.sleep(0.1)
    if fault_code == 1:
        os._exit(1)
    return math.nan if fault_code == 2 else 0


def evaluate_genes(genes):
    """Return a quadratic loss, with a fault for each candidate in START."""
    time.sleep(0.05)
    return inject_fault(genes["x"]) + (genes["x"] / 1000 - 0.6) ** 2 + genes["y"] ** 2


@ne.register("objective", "unreliable_error")
def compute_faulty_error(predictions, targets, module):
    """Return the error rate, with a fault for 3 in 53 parameter counts."""
    parameter_count = sum(weights.numel() for weights in module.parameters())
    return inject_fault(parameter_count % 53) + (predictions.argmax(1) != targets).mean()
