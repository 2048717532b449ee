"""The padded layer widths of a `BatchedMlp`. Job planning uses this module, so it must not import torch."""

from collections.abc import Sequence


def get_padded_widths(hidden_widths: Sequence[Sequence[int]]) -> list[int]:
    """Return the maximum width at each depth, given each network's hidden widths. A shallow one repeats its last."""
    depth = max(map(len, hidden_widths))
    return [max(widths[min(layer, len(widths) - 1)] for widths in hidden_widths) for layer in range(depth)]
