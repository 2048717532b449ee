"""Random generators derived from the run's seed, a purpose and an index, so that none depends on earlier draws."""

import zlib

import numpy as np


def create_rng(seed: int, purpose: str, index: int = 0) -> np.random.Generator:
    """Return the generator for `purpose` and `index`. `purpose` is hashed, so editing it changes seeded results."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def draw_seed(rng: np.random.Generator) -> int:
    """Return a seed for another library's generator."""
    return int(rng.integers(2**63))
