"""The loss as a function of one unit's pre-activations, recomputing only what depends on that unit.

Candidate pre-activations have the shape (height, width, candidate, example), so that every operation is vectorized
over the examples.
"""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from neuroevo.kernels.losses import LOSSES, Loss, compute_loss, flatten_examples

_WEIGHTED_TYPES = (nn.Linear, nn.Conv2d)
_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d)
_IDENTITY_TYPES = (nn.Flatten, nn.Dropout, nn.Identity)  #: In eval mode, these change no value.
_CHANNELWISE_TYPES = (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.LeakyReLU, nn.MaxPool2d, nn.AvgPool2d)
_CHUNK_ROW_COUNT = 256

type _WeightedLayer = nn.Linear | nn.Conv2d


def flatten_sequential(module: nn.Module) -> list[nn.Module] | None:
    """Return a module's layers in order, or None unless it is a sequence in which only weighted layers mix channels."""
    if type(module) is nn.Sequential:
        children = [flatten_sequential(child) for child in module]
        return None if None in children else [layer for layers in children for layer in layers or ()]
    if type(module) is nn.Conv2d:
        options = (module.groups, module.dilation, module.padding_mode, type(module.padding))
        return [module] if options == (1, (1, 1), "zeros", tuple) else None
    is_supported = type(module) in (*_WEIGHTED_TYPES, *_NORM_TYPES, *_IDENTITY_TYPES, *_CHANNELWISE_TYPES)
    return [module] if is_supported and not getattr(module, "inplace", False) else None


def find_weighted_indices(layers: Sequence[nn.Module]) -> list[int]:
    """Return the indices of the dense and convolutional layers."""
    return [index for index, layer in enumerate(layers) if isinstance(layer, _WEIGHTED_TYPES)]


class CachedLayer:
    """One weighted layer's inputs on one batch, and the outputs of the next weighted layer (its own, if it is last).

    For each unit, call `select_unit`, then `compute_losses` any number of times, then `commit_unit`.
    """

    def __init__(self, layers: Sequence[nn.Module], layer_index: int, x: Tensor, y: Tensor, loss: Loss) -> None:
        self._layer, self._targets, self._loss = cast(_WeightedLayer, layers[layer_index]), y, loss
        next_index = next((index for index in find_weighted_indices(layers) if index > layer_index), layer_index)
        self._next_layer = cast(_WeightedLayer, layers[next_index]) if next_index > layer_index else None
        self._channelwise_layers = layers[layer_index + 1 : next_index]
        self._tail = nn.Sequential(*layers[next_index + 1 :])
        head, middle = nn.Sequential(*layers[:layer_index]), nn.Sequential(*layers[layer_index : next_index + 1])
        chunks = [(inputs := head(chunk), middle(inputs)) for chunk in x.split(_CHUNK_ROW_COUNT)]
        self._inputs, self._outputs = map(torch.cat, zip(*chunks, strict=True))
        # _transposed_inputs has the shape (channel, height, width, example).
        if isinstance(self._layer, nn.Conv2d):
            pad_y, pad_x = map(int, self._layer.padding)
            padded = nn.functional.pad(self._inputs, (pad_x, pad_x, pad_y, pad_y))
            self._transposed_inputs = padded.permute(1, 2, 3, 0).contiguous()
        else:
            self._transposed_inputs = self._inputs.T.contiguous()[:, None, None]

    def select_unit(self, unit: int) -> Iterator[Tensor]:
        """Set `pre_activations` to those of `unit`, and yield the input that each of its weights multiplies.

        The last is that of the bias, if there is one.
        """
        layer, self._unit = self._layer, unit
        weight, bias = layer.weight[unit : unit + 1], None if layer.bias is None else layer.bias[unit : unit + 1]
        if isinstance(layer, nn.Conv2d):
            values = nn.functional.conv2d(self._inputs, weight, bias, layer.stride, layer.padding).permute(2, 3, 1, 0)
        else:
            values = nn.functional.linear(self._inputs, weight, bias).T[None, None]
        self.pre_activations = values = values.contiguous()
        self._other_outputs = self._exclude_unit(values)
        (height, width), (stride_y, stride_x) = values.shape[:2], getattr(layer, "stride", (1, 1))
        if isinstance(layer, nn.Linear):
            yield from self._transposed_inputs[:, :, :, None]
        else:
            for channel, row, column in torch.ones_like(weight[0]).nonzero().tolist():
                yield self._transposed_inputs[channel, row::stride_y, column::stride_x][:height, :width, None]
        if bias is not None:
            yield torch.ones_like(values)

    def compute_losses(self, candidates: Tensor) -> Tensor:
        """Return the network's loss for each candidate value of the selected unit's pre-activations."""
        candidate_count = candidates.shape[2]
        if self._other_outputs.ndim == 1:  # The cross-entropy as a function of one class's logit.
            margins = (candidates[0, 0] - self._other_outputs).mul_(self._margin_signs)
            return nn.functional.softplus(margins).mean(1) + self._constant_loss
        contributions = self._compute_contribution(candidates).unflatten(0, (candidate_count, -1))
        outputs = self._tail((contributions + self._other_outputs).flatten(0, 1)).unflatten(0, (candidate_count, -1))
        if isinstance(self._loss, str):
            return LOSSES[self._loss](outputs.flatten(2), flatten_examples(self._targets))
        return torch.stack([compute_loss(self._loss, output, self._targets) for output in outputs])

    def commit_unit(self, pre_activations: Tensor) -> None:
        """Update the cached outputs with the selected unit's new pre-activations."""
        self._outputs = (
            self._outputs
            + self._compute_contribution(pre_activations)
            - self._compute_contribution(self.pre_activations)
        )

    def _exclude_unit(self, pre_activations: Tensor) -> Tensor:
        """Return the cached outputs without the unit's contribution; for class logits, the others' logsumexp."""
        is_output_layer = self._next_layer is None and not len(self._tail) and self._outputs.ndim == 2
        if not (is_output_layer and self._loss == "cross-entropy"):
            return self._outputs - self._compute_contribution(pre_activations)
        y, unit = self._targets.view(-1), self._unit
        other_logits = self._outputs.index_fill(1, y.new_tensor([unit]), -torch.inf).logsumexp(1)
        self._margin_signs = torch.where(y == unit, -1.0, 1.0).to(pre_activations)
        self._constant_loss = ((other_logits - self._outputs.gather(1, y[:, None])[:, 0]) * (y != unit)).mean()
        return other_logits

    def _compute_contribution(self, candidates: Tensor) -> Tensor:
        """Return the unit's additive term in the cached outputs, with one row per candidate and example."""
        values, unit, next_layer = candidates.flatten(2).permute(2, 0, 1)[None], self._unit, self._next_layer
        if next_layer is None:
            contribution = values.new_zeros(values.shape[1], *self._outputs.shape[1:])
            contribution[:, unit] = values[0].view_as(contribution[:, unit]) if contribution.ndim == 2 else values[0]
            return contribution
        for layer in self._channelwise_layers:
            if isinstance(layer, _NORM_TYPES):
                values = _normalize_channel(layer, values, unit)
            elif not isinstance(layer, _IDENTITY_TYPES):
                values = layer(values)
        if isinstance(next_layer, nn.Conv2d):
            weight = next_layer.weight[:, unit : unit + 1]
            return nn.functional.conv2d(values[0, :, None], weight, None, next_layer.stride, next_layer.padding)
        area = values[0, 0].numel()
        return (next_layer.weight[:, unit * area : (unit + 1) * area] @ values[0].flatten(1).T).T


def _normalize_channel(norm: nn.BatchNorm1d | nn.BatchNorm2d, values: Tensor, channel: int) -> Tensor:
    mean, variance = cast(Tensor, norm.running_mean)[channel], cast(Tensor, norm.running_var)[channel]
    scale = (variance + norm.eps).rsqrt() * (norm.weight[channel] if norm.affine else 1)
    return torch.addcmul((norm.bias[channel] if norm.affine else 0) - mean * scale, values, scale)
