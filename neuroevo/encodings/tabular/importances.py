"""The compact form in which a tabular trial reports its column importances."""

import numpy as np

_MAX_DIGIT = 9


def encode_importances(importances: np.ndarray) -> str:
    """Return one digit per column: 9 for the most important, and one less for each halving."""
    ratios = importances / max(importances.max(), 1e-30)
    return "".join(map(str, (_MAX_DIGIT + np.log2(ratios.clip(2.0**-_MAX_DIGIT))).round().astype(int)))


def decode_importances(digits: str) -> np.ndarray:
    """Return the relative importances that `encode_importances` stored."""
    return 2.0 ** (np.frombuffer(digits.encode(), np.int8) - ord("0") - _MAX_DIGIT)
