"""RSO with cached activations against RSO with full forward passes."""

import pytest
import torch
from local_optimizer_support import create_local_optimizer, create_objective, run_steps
from torch import nn


@pytest.mark.parametrize("loss", ["cross-entropy", "mse"])
def test_cached_steps_match_full_passes_and_never_raise_loss(loss):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(2)
    norm.running_mean.normal_(), norm.weight.data.normal_()
    layers = [
        nn.Conv2d(2, 2, 3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        norm,
        nn.Tanh(),
        nn.Conv2d(2, 2, 2, bias=False),
    ]
    module = nn.Sequential(nn.Sequential(*layers), nn.Flatten(), nn.Linear(4, 3), nn.SiLU(), nn.Linear(3, 3))
    x = torch.randn(30, 2, 9, 7, dtype=torch.float64)
    y = torch.arange(30) % 3 if loss == "cross-entropy" else x[:, 0, 0, :3]
    cached, reference = (
        create_local_optimizer("rso", objective=create_objective(module, x, y, loss)) for _ in range(2)
    )
    reference._layers = None
    assert cached._layers is not None
    torch.testing.assert_close(points := run_steps(cached, 10), run_steps(reference, 10))
    losses = [create_objective(module, x, y, loss).compute_loss(point) for point in points]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0]
