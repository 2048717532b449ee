"""The end-of-run summary of a generator's metrics."""

from collections.abc import Mapping

MAX_DUPLICATE_FRACTION = 0.95  #: Of held-out rows that equal a training row. Above it, they are no baseline.
_MIN_RECALL, _MAX_COPIED_FRACTION = 0.5, 0.2


def summarize_metrics(scores: Mapping[str, float], mode_count: int | None) -> str:
    """Return sentences that interpret the best generator's `scores`. `mode_count` is None if unknown."""
    summary = f"Of the best generator's samples, {scores['precision']:.0%} look real"
    summary += f", and they cover {scores['recall']:.0%} of the held-out data."
    if mode_count:
        summary += f" They cover {scores['modes']:.0f} of {mode_count} modes"
        summary += f", and {scores['high_quality']:.1%} are of high quality."
    if scores["recall"] < _MIN_RECALL or (mode_count and scores["modes"] < mode_count):
        summary += " It has collapsed onto a part of the data, or is still far from it. Give it more time."
    if scores["copied"] > _MAX_COPIED_FRACTION:
        summary += f" It may be copying: {scores['copied']:.0%} lie very near a training row"
        if (duplicate_fraction := scores.get("duplicate_fraction", 0)) > MAX_DUPLICATE_FRACTION:
            summary += f". But {duplicate_fraction:.0%} of held-out rows equal one too, so new rows look like copies."
        else:
            summary += ", as only 5% of held-out rows do."
    return summary
