"""The synthetic data and the network of benchmark_all.py. No setting was tuned on them."""

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_friedman1
from torch import nn


def make_table(row_count):
    """Return a Friedman #1 regression with eight input columns and the target `y`."""
    x, y = make_friedman1(row_count, 8, noise=1, random_state=row_count)
    return pd.DataFrame(x.round(4), columns=list("abcdefgh")).assign(y=y.round(3))


def make_tensors(row_count):
    """Return the inputs and the approximately standardized targets of `make_table`."""
    values = torch.tensor(make_table(row_count).to_numpy("float32"))
    return values[:, :8].contiguous(), (values[:, 8:] - 14) / 5


def make_images(image_count, side_length):
    """Return noisy images of stripes, and the index of each image's angle among four."""
    rng, (row_indices, column_indices) = np.random.default_rng(0), np.mgrid[:side_length, :side_length]
    labels = rng.integers(4, size=image_count)
    offsets = (row_indices * np.sin(angle) + column_indices * np.cos(angle) for angle in labels * np.pi / 4)
    waves = [np.sin(offset * 30 / side_length + rng.uniform(0, 7)) for offset in offsets]
    images = [(128 + 20 * wave + rng.normal(0, 50, wave.shape)).clip(0, 255) for wave in waves]
    return np.array(images, np.uint8), labels


def make_network():
    """Return an 8-14-6-1 MLP, with the same weights at each call."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 14), nn.Tanh(), nn.Linear(14, 6), nn.Tanh(), nn.Linear(6, 1))
