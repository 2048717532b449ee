"""The two standard Gaussian mixture benchmarks for GANs, as in Wang et al. 2019."""

import itertools
from dataclasses import dataclass

import numpy as np

_DEFAULT_POINT_COUNT, _MIN_MODE_FRACTION = 20_000, 0.2


@dataclass(frozen=True)
class Mixture:
    """An equally weighted mixture of isotropic Gaussians."""

    centers: np.ndarray
    std: float

    def sample_points(self, count: int = _DEFAULT_POINT_COUNT) -> np.ndarray:
        """Return `count` samples, drawn with a fixed seed."""
        rng = np.random.default_rng(0)
        return rng.normal(rng.choice(self.centers, count), self.std)

    def compute_coverage(self, points: np.ndarray) -> dict[str, float]:
        """Return the number of covered modes, and the fraction of `points` that are of high quality.

        A point is of high quality within three standard deviations of a center. A mode is covered if its high-quality
        points number at least 20% of `len(points)` divided by the mode count.
        """
        distances = np.linalg.norm(points[:, None] - self.centers, axis=2)
        is_high_quality = distances.min(axis=1) <= 3 * self.std
        counts = np.bincount(distances.argmin(axis=1)[is_high_quality], minlength=len(self.centers))
        return {
            "modes": int((counts >= _MIN_MODE_FRACTION * len(points) / len(counts)).sum()),
            "high_quality": float(is_high_quality.mean()),
        }


_ANGLES = np.arange(8) * np.pi / 4
MIXTURES = {
    "ring8": Mixture(2 * np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 1.414, 0.02 / 1.414),
    "grid25": Mixture(np.array(list(itertools.product(range(-4, 5, 2), repeat=2))) / 2.828, 0.05 / 2.828),
}
