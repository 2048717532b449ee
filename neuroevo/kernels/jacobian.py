"""The Jacobian J of a module's residuals e with respect to its weights, for methods that linearize the network.

J' is the transpose of J, with shape (weight, residual).
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from neuroevo.kernels.objective import FlatObjective

_JACOBIAN_CHUNK_ELEMENTS = 2**19
_MIN_CHUNK_ROW_COUNT = 256


def compute_normal_equations(objective: FlatObjective, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return J'J and J'e in float64. They accumulate over chunks of rows, so memory is independent of the row count."""
    objective.load_weights(weights)
    size = len(weights)
    curvature, gradient = (weights.new_zeros(shape, dtype=torch.float64) for shape in ((size, size), size))
    max_row_count = max(_MIN_CHUNK_ROW_COUNT, _JACOBIAN_CHUNK_ELEMENTS // size)
    for x, y, _ in objective.iterate_chunks(max_row_count=max_row_count):
        for jacobian_t, residuals in _iterate_jacobians(objective, x, y):
            curvature += jacobian_t @ jacobian_t.T
            gradient += jacobian_t @ residuals
    return curvature, gradient


def compute_jacobian(objective: FlatObjective, weights: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return J' and e for the batch (`x`, `y`). J' is materialized, so the batch must be small."""
    objective.load_weights(weights)
    blocks = ((jacobian_t.clone(), residuals) for jacobian_t, residuals in _iterate_jacobians(objective, x, y))
    jacobian_blocks, residual_blocks = zip(*blocks, strict=True)
    return torch.cat(jacobian_blocks, dim=1), torch.cat(residual_blocks)


@torch.no_grad()
def compute_squared_error(objective: FlatObjective, weights: Tensor) -> float:
    """Return the sum of squared residuals over all examples."""
    objective.load_weights(weights)
    chunks = (objective.compute_residuals(objective.module(x), y) for x, y, _ in objective.iterate_chunks())
    return sum(float(residuals.square().sum(dtype=torch.float64)) for residuals in chunks)


def _iterate_jacobians(objective: FlatObjective, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the masked J' and e of each output unit. The next iteration may overwrite J'."""
    iterate = _iterate_dense_jacobians if _has_only_dense_layers(objective) else _iterate_vmap_jacobians
    for jacobian_t, residuals in iterate(objective, x, y):
        yield jacobian_t if objective.mask is None else jacobian_t * objective.mask[:, None], residuals


def _has_only_dense_layers(objective: FlatObjective) -> bool:
    """Return whether every weight belongs to a dense layer that is applied once, to a 2-D (example, unit) input."""
    is_2d = objective.examples.get_batch(slice(1))[0].ndim == 2
    stack = objective.layout.stack
    return (is_2d or stack.flattens_input) if stack else is_2d and getattr(objective.module, "dense_only", False)


def _iterate_dense_jacobians(objective: FlatObjective, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield J' and e for each output. A layer's block of a row of J is the outer product of its delta and input."""
    recorded: list[tuple[Tensor, Tensor]] = []

    def record_layer(_: nn.Module, inputs: tuple[Tensor, ...], pre_activations: Tensor) -> Tensor:
        recorded.append((inputs[0].detach().T.contiguous(), pre_activations))
        return pre_activations.clone()  # The activation function may operate in place.

    layers = [layer for layer in objective.module.modules() if type(layer) is nn.Linear]
    hooks = [layer.register_forward_hook(record_layer) for layer in layers]
    try:
        with torch.enable_grad():
            residual_columns = objective.compute_residuals(objective.module(x), y).unbind(1)
    finally:
        for hook in hooks:
            hook.remove()
    jacobian_t = x.new_empty(len(objective.weights), len(x))
    blocks = jacobian_t.split([parameter.numel() for parameter in objective.parameters])
    layer_outputs = [pre_activations for _, pre_activations in recorded]
    for residuals in residual_columns:
        deltas = torch.autograd.grad(residuals, layer_outputs, torch.ones_like(residuals), retain_graph=True)
        for (inputs, _), delta, matrix, bias in zip(recorded, deltas, blocks[::2], blocks[1::2], strict=True):
            torch.mul(bias.copy_(delta.T)[:, None], inputs, out=matrix.view(len(bias), *inputs.shape))
        yield jacobian_t, residuals.detach()


def _iterate_vmap_jacobians(objective: FlatObjective, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield J' and e for each output of any module, from per-example gradients."""
    trainable = {name: value.detach() for name, value in objective.module.named_parameters() if value.requires_grad}

    def compute_prediction(parameters: dict[str, Tensor], example: Tensor, output_one_hot: Tensor) -> Tensor:
        outputs = torch.func.functional_call(objective.module, parameters, example[None]).reshape(-1)
        predictions = {"cross-entropy": outputs.softmax(0), "bce": outputs.sigmoid()}.get(str(objective.loss), outputs)
        return predictions @ output_one_hot

    with torch.no_grad():
        all_residuals = objective.compute_residuals(objective.module(x), y)
    compute_gradients = torch.func.vmap(torch.func.grad(compute_prediction), in_dims=(None, 0, None))
    for one_hot, residuals in zip(torch.eye(all_residuals.shape[1]).to(all_residuals), all_residuals.T, strict=True):
        gradients = compute_gradients(trainable, x, one_hot)
        yield torch.cat([gradient.reshape(len(x), -1) for gradient in gradients.values()], dim=1).T, residuals
