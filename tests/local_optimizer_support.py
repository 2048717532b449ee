"""A small regression problem in float64, and helpers that run a registered local optimizer on it."""

import copy

import torch
from torch import nn

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import resolve_entry
from neuroevo.kernels.objective import Examples, FlatObjective
from neuroevo.trainers.local.base import LocalOptimizer

torch.manual_seed(0)
X = torch.randn(60, 4, dtype=torch.float64)
Y = (X[:, :1] * X[:, 1:2]).sin() + X[:, 2:3] + 0.1 * torch.randn(60, 1)
DESIGN_MATRIX = torch.cat([X, torch.ones(60, 1)], 1)
LINEAR, MLP = nn.Linear(4, 1), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


def create_objective(module, x=X, y=Y, loss="mse"):
    return FlatObjective(copy.deepcopy(module).double(), Examples(len(x), lambda rows: (x[rows], y[rows])), loss)


def create_local_optimizer(name, module=MLP, objective=None, **settings) -> LocalOptimizer:
    optimizer_type = resolve_entry("trainer", name)
    config = optimizer_type.config_type.parse({**REGISTRY["trainer"][name].preset, **settings})
    return optimizer_type(config, objective or create_objective(module), 0)


def run_steps(optimizer, step_count):
    """Return the trajectory: the weights before the first step and after each."""
    trajectory = [optimizer.weights.clone()]
    for _ in range(step_count):
        optimizer.step()
        trajectory.append(optimizer.weights.clone())
    return torch.stack(trajectory)
