"""Metrics that compare generated samples with held-out data, independently of the run's discriminator."""

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.generative.summary import MAX_DUPLICATE_FRACTION

MAX_SAMPLE_COUNT = 2500  #: The number of generated samples, and the maximum number of held-out rows, to compare.
_NEIGHBOR_COUNT, _FILTER_COUNT, _GRID_SIZE, _COMPONENT_COUNT = 5, 32, 4, 64
_COPY_QUANTILE = 0.05
_DISTANCE_TOLERANCE = 1e-5  # Relative to the norm of a row. It covers float32 rounding in the features.
_MAX_DISTANCE_COUNT, _MIN_QUERY_COUNT = 2500 * 5000, 250


class ImageFeatures:
    """A fixed feature extractor: random 5x5 filters, ReLU, 4x4 average pooling, and 64 principal components."""

    def __init__(self, images: Tensor) -> None:
        filters = torch.randn(_FILTER_COUNT, images.shape[1], 5, 5, generator=torch.Generator().manual_seed(0))
        self._filters = filters.to(images.device) / filters[0].numel() ** 0.5
        pooled = self._compute_pooled_features(images)
        self._principal_components = torch.linalg.eigh(pooled.T.cov()).eigenvectors[:, -_COMPONENT_COUNT:]

    def __call__(self, images: Tensor) -> Tensor:
        """Return one feature vector for each image."""
        return self._compute_pooled_features(images) @ self._principal_components

    def _compute_pooled_features(self, images: Tensor) -> Tensor:
        feature_maps = (nn.functional.conv2d(chunk, self._filters, padding=2).relu_() for chunk in images.split(64))
        return torch.cat([nn.functional.adaptive_avg_pool2d(chunk, _GRID_SIZE).flatten(1) for chunk in feature_maps])


def compute_sample_metrics(
    fakes: Tensor, real: Tensor, training: Tensor, quantized: Tensor | None = None
) -> dict[str, float]:
    """Return the nearest-neighbor error, precision, recall, Frechet distance and copy metrics of `fakes`.

    If `real` is smaller than `fakes`, it is compared with several batches of its own size, and the results are
    averaged. `quantized` holds `fakes` after the rounding of decoding, which can turn a near-duplicate into a
    duplicate.
    """
    real_count, real = len(real), real.double()
    fake_batches = fakes[: len(fakes) // real_count * real_count].double().view(-1, real_count, real.shape[1])
    cross_distances, real_distances, fake_distances = (
        torch.cdist(fake_batches, real[None]),
        _compute_neighbor_distances(real[None]),
        _compute_neighbor_distances(fake_batches),
    )
    same_set_sum = _compute_same_set_fraction(fake_distances, cross_distances) + _compute_same_set_fraction(
        real_distances, cross_distances.mT
    )
    scores = {
        "error": (same_set_sum - 1).clamp(min=0),
        "precision": (cross_distances <= real_distances[:, None, :, -1]).any(2).double().mean(),
        "recall": (cross_distances <= fake_distances[:, :, -1:]).any(1).double().mean(),
        "frechet": compute_frechet_distance(fakes.double(), real),
    }
    copy_scores = _measure_copying((fakes if quantized is None else quantized).double(), real, training.double())
    return {name: float(score) for name, score in scores.items()} | copy_scores


def _measure_copying(fakes: Tensor, real: Tensor, training: Tensor) -> dict[str, float]:
    """`copied` is 0.05 for samples that are as near to `training` as `real` is, and 1 for copies of it.

    Distances tie if rows are discrete or repeated, so that more than 5% of `real` may be within the threshold. The
    fraction of `fakes` within it is rescaled to compensate.
    """
    query_count = max(_MIN_QUERY_COUNT, _MAX_DISTANCE_COUNT // len(training))
    fake_distances, real_distances = (
        _compute_nearest_distances(rows[:query_count], training) for rows in (fakes, real)
    )
    tolerance = _DISTANCE_TOLERANCE * training.norm(dim=1).mean()
    threshold = real_distances.quantile(_COPY_QUANTILE) + tolerance
    copied, baseline = (
        float((distances <= threshold).double().mean()) for distances in (fake_distances, real_distances)
    )
    if baseline <= MAX_DUPLICATE_FRACTION:
        copied = float(np.interp(copied, [0, baseline, 1], [0, _COPY_QUANTILE, 1]))
    return {"copied": copied, "duplicate_fraction": float((real_distances <= tolerance).double().mean())}


def _compute_nearest_distances(queries: Tensor, rows: Tensor) -> Tensor:
    chunks = rows.split(max(1, _MAX_DISTANCE_COUNT // len(queries)))
    return torch.stack([torch.cdist(queries, chunk).amin(1) for chunk in chunks]).amin(0)


def compute_frechet_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared Frechet distance between Gaussians fitted to the two sets of rows."""
    first_covariance, second_covariance = (torch.atleast_2d(points.T.cov()) for points in (first, second))
    roots = torch.linalg.eigvals(first_covariance @ second_covariance).real.clamp(min=0).sqrt()
    return (
        (first.mean(0) - second.mean(0)).square().sum()
        + first_covariance.trace()
        + second_covariance.trace()
        - 2 * roots.sum()
    ).clamp(min=0)


def _compute_neighbor_distances(batches: Tensor) -> Tensor:
    """Return each point's distances to its nearest neighbors in its batch, excluding itself."""
    return torch.cdist(batches, batches).topk(_NEIGHBOR_COUNT + 1, largest=False).values[:, :, 1:]


def _compute_same_set_fraction(same_set_distances: Tensor, cross_distances: Tensor) -> Tensor:
    """Return the fraction of the points' nearest neighbors that are from their own set. Ties count half."""
    other_set_distances = cross_distances.topk(_NEIGHBOR_COUNT, largest=False).values.flip(2)
    return ((other_set_distances - same_set_distances).round(decimals=6).sign().mean() + 1) / 2
