"""Random search optimization (Tripathi & Singh 2020).

From the last layer to the first, each weight w in turn becomes the best of w - d, w and w + d, for a random step d.
"""

import time
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.kernels.state_dict import StateKey
from neuroevo.methods.rso.layer_cache import CachedLayer, find_weighted_indices, flatten_sequential
from neuroevo.trainers.local.base import LocalOptimizer, LocalOptimizerConfig


class RsoConfig(LocalOptimizerConfig):
    """The settings of `Rso`."""

    batch_size: int = Field(default=5000, ge=1)
    sigma: float = Field(default=1, gt=0)  #: The standard deviation of a step, relative to that of its layer's weights.

    @property
    def batch_row_count(self) -> int:
        return self.batch_size


class Rso(LocalOptimizer[RsoConfig]):
    """RSO with one unit's weights per step. A layer's units share a batch, so unaffected activations are cached."""

    config_type = RsoConfig
    default_steps = 500

    layer_index: Annotated[int, StateKey("layer")]  #: Counted from the output.
    unit_index: Annotated[int, StateKey("unit")]
    batch_indices: Annotated[Tensor, StateKey("rows")]
    step_std: Annotated[float, StateKey("deviation")]

    def _initialize_state(self) -> None:
        module = self._objective.module
        is_fully_trainable = all(parameter.requires_grad for parameter in module.parameters())
        self._layers = flatten_sequential(module) if is_fully_trainable else None
        #: For each parameter, the indices of its elements in `weights`.
        self._flat_indices = self._objective.layout.split_parameters(
            torch.arange(len(self.weights), device=self.weights.device)
        )
        self._parameter_names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        self._matrix_ids = [index for index, indices in enumerate(self._flat_indices) if indices.ndim > 1][::-1]
        if not self._matrix_ids:
            raise InputError("rso changes the weights of dense and convolutional layers, and the module has none.")
        self._cached_layer: CachedLayer | None = None
        self.layer_index = self.unit_index = 0
        self.batch_indices, self.step_std = self.weights.new_empty(0, dtype=torch.long), 0.0

    @torch.no_grad()
    def _update_weights(self) -> None:
        objective, names, matrix_id = self._objective, self._parameter_names, self._matrix_ids[self.layer_index]
        matrix_indices = self._flat_indices[matrix_id]
        if self.unit_index == 0:
            rows = self.random_source.rng.permutation(objective.examples.row_count)[: self.config.batch_size]
            self.batch_indices, self._cached_layer = torch.as_tensor(rows, device=matrix_indices.device), None
            self.step_std = self.config.sigma * (float(self.weights[matrix_indices].std(correction=0)) or 0.1)
        indices = matrix_indices[self.unit_index].flatten()
        if names[matrix_id + 1 : matrix_id + 2] == [names[matrix_id].removesuffix("weight") + "bias"]:
            indices = torch.cat([indices, self._flat_indices[matrix_id + 1][self.unit_index : self.unit_index + 1]])
        steps = self.random_source.draw_normal(1, len(indices))[0] * self.step_std
        steps *= 1 if objective.mask is None else objective.mask[indices]
        objective.load_weights(self.weights)
        if self._layers is None:
            signs = self._choose_signs_by_full_passes(indices, steps)
        else:
            signs = self._choose_signs_with_cache(self._layers, steps)
        self.weights = self.weights.index_add(0, indices, steps * steps.new_tensor(signs))
        self.unit_index = (self.unit_index + 1) % len(matrix_indices)
        self.layer_index = (self.layer_index + (self.unit_index == 0)) % len(self._matrix_ids)

    def _choose_signs_with_cache(self, layers: list[torch.nn.Module], steps: Tensor) -> list[int]:
        """Return -1, 0 or 1 for each step, recomputing only what depends on the current unit."""
        if self._cached_layer is None:
            layer_index = find_weighted_indices(layers)[-1 - self.layer_index]
            x, y = self._objective.examples.get_batch(self.batch_indices)
            self._cached_layer = CachedLayer(layers, layer_index, x, y, self._objective.loss)
        signs, outputs, min_loss = [0] * len(steps), None, 0.0
        layer: CachedLayer = self._cached_layer
        step_pairs = torch.stack([steps, -steps], 1)[:, :, None]
        for index, (inputs, step_pair) in enumerate(zip(layer.select_unit(self.unit_index), step_pairs, strict=False)):
            if outputs is not None and time.monotonic() >= self._deadline:
                break
            if outputs is None:
                outputs, min_loss = layer.pre_activations, float(layer.compute_losses(layer.pre_activations))
            losses = layer.compute_losses(candidates := torch.addcmul(outputs, inputs, step_pair)).tolist()
            best = int(losses[1] < losses[0])
            if losses[best] < min_loss - 1e-6 * abs(min_loss):  # A smaller decrease is a rounding error.
                outputs, min_loss, signs[index] = candidates[:, :, best : best + 1], losses[best], 1 - 2 * best
        assert outputs is not None
        layer.commit_unit(outputs)
        return signs

    def _choose_signs_by_full_passes(self, indices: Tensor, steps: Tensor) -> list[int]:
        """Return -1, 0 or 1 for each step, for a module that is not a plain sequence of layers."""
        objective, rows, weights, signs = self._objective, self.batch_indices, self.weights, list[int]()
        min_loss = objective.compute_loss(weights, rows)
        for index, step in zip(indices[:, None], steps[:, None], strict=True):
            if time.monotonic() >= self._deadline:
                return signs + [0] * (len(steps) - len(signs))
            candidates = {0: weights} | {sign: weights.index_add(0, index, sign * step) for sign in (1, -1)}
            losses = {sign: objective.compute_loss(candidates[sign], rows) if sign else min_loss for sign in candidates}
            signs.append(sign := min(losses, key=losses.__getitem__))
            weights, min_loss = candidates[sign], losses[sign]
        return signs
