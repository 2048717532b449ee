"""A shifted sphere function in float64, and helpers that run a registered optimizer on it."""

import math

import safetensors.torch
import torch

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import resolve_entry
from neuroevo.kernels.layout import DenseStack, ParameterLayout
from neuroevo.kernels.state_dict import flatten_state, unflatten_state
from neuroevo.optimizers.base import Optimizer

OPTIMUM = torch.tensor([0.7, -0.4, 0.9, 0.3, -0.8, 0.5, -0.6, 0.2, 0.8, -0.3], dtype=torch.float64)
ORIGIN = torch.zeros_like(OPTIMUM)


def compute_sphere(points):
    return (points - OPTIMUM[: points.shape[1]]).square().sum(1)


def create_optimizer(name, initial_point=ORIGIN, seed=0, layout=None, **settings) -> Optimizer:
    optimizer_type = resolve_entry("optimizer", name)
    if name == "dead-neuron-removal":
        layout = ParameterLayout(((3, 1), (3,), (1, 3), (1,)), DenseStack((1, 3, 1), ("relu", "identity")))
    config = optimizer_type.config_type.parse({**REGISTRY["optimizer"][name].preset, **settings})
    optimizer = optimizer_type(config, initial_point, seed, layout)
    optimizer.compute_gradients = lambda points: 2 * (points - OPTIMUM)
    return optimizer


def iterate_asks(optimizer, ask_count, compute_losses=compute_sphere):
    """Yield each population and its losses, after `tell`."""
    for _ in range(ask_count):
        population = optimizer.ask()[:].clone()
        optimizer.tell(losses := compute_losses(population))
        yield population, losses


def run_asks(optimizer, ask_count=25, compute_losses=compute_sphere):
    """Return all evaluated points, in order."""
    return torch.cat([population for population, _ in iterate_asks(optimizer, ask_count, compute_losses)])


def find_best_loss(optimizer, max_evaluations, compute_losses=compute_sphere):
    best_loss, evaluation_count = math.inf, 0
    while evaluation_count < max_evaluations:
        optimizer.progress = evaluation_count / max_evaluations
        [(_, losses)] = iterate_asks(optimizer, 1, compute_losses)
        best_loss, evaluation_count = min(best_loss, losses.min().item()), evaluation_count + len(losses)
    return best_loss


def round_trip_state(state):
    """Return a state dict as it is read back from a checkpoint file."""
    serialized = safetensors.torch.save({name: tensor.clone() for name, tensor in flatten_state(state).items()})
    return unflatten_state(safetensors.torch.load(serialized), torch.device("cpu"))
