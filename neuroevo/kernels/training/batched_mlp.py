"""Gradients of many small MLPs at once, computed by batched matrix products into preallocated buffers.

The step time of a small network is mostly per-operation overhead. Batching amortizes that over the networks, and an
explicit backward pass avoids autograd's. The networks may differ in depth, widths, skip connections and activation:
each is padded with zero weights whose learning rate is zero. A missing layer is a residual layer of such weights.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from neuroevo.kernels.training.batched_inputs import BatchedInputs, InputSpec
from neuroevo.kernels.training.dropout import DropoutMasks
from neuroevo.kernels.training.padding import get_padded_widths
from neuroevo.kernels.training.soap import SoapOptimizer

type _ActivationForward = Callable[[Tensor, Tensor], Tensor]  #: (pre-activation z, out)
type _ActivationBackward = Callable[[Tensor, Tensor, Tensor], Tensor]  #: (gradient, z, activation); modifies gradient.

_ENTRY_RATE_FACTOR = 0.25  # The learning rate of embeddings and quantile maps, relative to the layers'.
_aten = torch.ops.aten
# Every activation maps 0 to 0, so padded units stay zero.
_ACTIVATIONS: dict[str, tuple[_ActivationForward, _ActivationBackward]] = {
    "relu": (
        lambda z, out: torch.clamp_min(z, 0, out=out),
        lambda grad, z, _: _aten.threshold_backward.grad_input(grad, z, 0, grad_input=grad),
    ),
    "tanh": (
        lambda z, out: torch.tanh(z, out=out),
        lambda grad, _, activation: _aten.tanh_backward.grad_input(grad, activation, grad_input=grad),
    ),
    "silu": (
        lambda z, out: _aten.silu.out(z, out=out),
        lambda grad, z, _: _aten.silu_backward.grad_input(grad, z, grad_input=grad),
    ),
    # Exact GELU dispatches to oneDNN, which is slow on small tensors and writes wrong values to a strided `out`.
    "gelu": (
        lambda z, out: _aten.gelu.out(z, approximate="tanh", out=out),
        lambda grad, z, _: _aten.gelu_backward.grad_input(grad, z, approximate="tanh", grad_input=grad),
    ),
}


@dataclass(frozen=True)
class MlpSpec:
    """One network in a `BatchedMlp`: its layers, and its training hyperparameters under their gene names."""

    layers: Sequence[nn.Linear]
    skips: Sequence[bool]  #: Whether each layer has a skip connection. Always false for the first and last layers.
    activation: str
    dropout: float
    smoothing: float  #: Label smoothing.
    rate: float  #: Learning rate.
    weight_decay: float
    inputs: InputSpec | None = None  #: If set, the first layer takes these features in place of the inputs.
    classifies: bool = False  #: Whether floating-point targets are class probabilities.
    max_residual: float = math.inf  #: Larger residuals have a linear loss, as in Huber's.
    transform_targets: Callable[[Tensor], Tensor] | None = None  #: It must be the same for all specs that have one.


class BatchedMlp:
    """A group of MLPs that train together on the same batches, with one `SoapOptimizer`.

    Activations have shape (network, unit, example). An extra last unit is always 1, and its weights are the biases.
    Networks with `inputs` need `sample_rows`, on which their features are centered.
    """

    def __init__(
        self,
        specs: Sequence[MlpSpec],
        batch_size: int,
        max_precondition_dim: int,
        dtype: torch.dtype,
        sample_rows: Tensor | None = None,
    ) -> None:
        self.specs = specs = sorted(specs, key=lambda spec: spec.activation)
        first_layer, last_layer, network_count = specs[0].layers[0], specs[0].layers[-1], len(specs)
        hidden_widths = get_padded_widths([[layer.out_features for layer in spec.layers[:-1]] for spec in specs])
        widths = [max(spec.layers[0].in_features for spec in specs), *hidden_widths, last_layer.out_features]
        shapes = [(network_count, fan_out, fan_in + 1) for fan_in, fan_out in itertools.pairwise(widths)]
        self._input_encoder = None
        if sample_rows is not None and (input_specs := [spec.inputs for spec in specs if spec.inputs]):
            self._input_encoder = BatchedInputs(input_specs, sample_rows, batch_size)
            shapes += [(len(self._input_encoder.entries), 1, 1)] * self._input_encoder.has_trainable_entries
        self.optimizer = SoapOptimizer(shapes, max_precondition_dim, first_layer.weight.device)
        template = first_layer.weight.new_empty(0, dtype=dtype)
        self._inputs = template.new_ones(batch_size, widths[0] + 1)
        self._features = self._inputs[:, :-1]
        self._pre_activations = [template.new_empty(network_count, width, batch_size) for width in widths[1:]]
        # A delta is the gradient of the loss with respect to a layer's pre-activations.
        self._deltas = [torch.empty_like(pre_activations) for pre_activations in self._pre_activations]
        self._blocks = [
            _HiddenBlock(specs, index, self._pre_activations, self._deltas) for index in range(len(hidden_widths))
        ]
        self._label_smoothing = template.new_tensor([spec.smoothing for spec in specs]).view(-1, 1, 1)
        self._max_residuals = template.new_tensor([spec.max_residual for spec in specs]).view(-1, 1, 1)
        self._clips_residuals = any(spec.max_residual < math.inf for spec in specs)
        self._transform_targets = next((spec.transform_targets for spec in specs if spec.transform_targets), None)
        self._is_transformed = template.new_tensor([bool(spec.transform_targets) for spec in specs]).view(-1, 1, 1) > 0
        self._initialize_optimizer()

    def _enumerate_layers(self, spec: MlpSpec) -> list[tuple[int, nn.Linear]]:
        """Return each layer of `spec` with its index in the padded network, where the output layer is always last."""
        return [*enumerate(spec.layers[:-1]), (len(self._blocks), spec.layers[-1])]

    @torch.no_grad()
    def _initialize_optimizer(self) -> None:
        for network_index, spec in enumerate(self.specs):
            for layer_index, layer in self._enumerate_layers(spec):
                for stacks, matrix_value, bias_value in (
                    (self.optimizer.weights, layer.weight, layer.bias),
                    (self.optimizer.learning_rates, spec.rate, spec.rate),
                    (self.optimizer.weight_decays, spec.weight_decay, 0.0),
                ):
                    stacks[layer_index][network_index, : layer.out_features, : layer.in_features] = matrix_value
                    stacks[layer_index][network_index, : layer.out_features, -1] = bias_value
        if encoder := self._input_encoder:
            self.optimizer.weights[0].copy_(encoder.convert_to_training_weights(self.optimizer.weights[0]))
            if encoder.has_trainable_entries:
                encoder.entries = self.optimizer.weights[-1].flatten().copy_(encoder.entries)
                rates = encoder.expand_learning_rates([_ENTRY_RATE_FACTOR * spec.rate for spec in self.specs])
                self.optimizer.learning_rates[-1].flatten().copy_(rates)

    @torch.no_grad()
    def update_modules(self) -> None:
        """Copy the optimizer's current weights to the `nn.Linear` layers of each network."""
        stacks = list(self.optimizer.weights)
        if self._input_encoder:
            stacks[0] = self._input_encoder.convert_to_module_weights(stacks[0])
            self._input_encoder.update_tables()
        for network_index, spec in enumerate(self.specs):
            for layer_index, layer in self._enumerate_layers(spec):
                weights = stacks[layer_index][network_index, : layer.out_features]
                layer.weight.copy_(weights[:, : layer.in_features])
                layer.bias.copy_(weights[:, -1])

    def compute_gradients(self, x: Tensor, y: Tensor, absolute: bool = False) -> None:
        """Write the gradients of each network's loss on the batch to the optimizer's gradient buffers.

        The loss is the mean cross-entropy for classes. For a regression it is half the mean squared error, or the mean
        absolute error if `absolute`.
        """
        weights = [stack.to(self._inputs.dtype) for stack in self.optimizer.weights[: len(self._deltas)]]
        if encoder := self._input_encoder:
            features = encoder.compute_features(x).to(self._inputs.dtype)
            torch.bmm(weights[0], features, out=self._pre_activations[0])
        else:
            self._features.copy_(x.flatten(1))
            torch.mm(weights[0].flatten(0, 1), self._inputs.T, out=self._pre_activations[0].flatten(0, 1))
        for block, stack in zip(self._blocks, weights[1:], strict=True):
            block.forward(stack)
        self._compute_output_deltas(y, absolute)
        gradients = self.optimizer.gradients
        for index in reversed(range(len(self._blocks))):
            self._blocks[index].backward(weights[index + 1], gradients[index + 1])
        if not encoder:
            _multiply_into(torch.mm, self._deltas[0].flatten(0, 1), self._inputs, gradients[0].flatten(0, 1))
            return
        _multiply_into(torch.bmm, self._deltas[0], features.mT, gradients[0])
        if encoder.has_trainable_entries:
            feature_gradients = torch.bmm(weights[0].mT, self._deltas[0]).float()
            gradients[-1].flatten().copy_(encoder.compute_entry_gradients(feature_gradients))

    def _compute_output_deltas(self, y: Tensor, absolute: bool) -> None:
        outputs, delta = self._pre_activations[-1], self._deltas[-1]
        if y.is_floating_point() and not self.specs[0].classifies:
            targets = y if y.ndim == 1 else y.T
            if self._transform_targets:
                targets = self._transform_targets(targets).where(self._is_transformed, targets)
            torch.sub(outputs, targets, out=delta)
            if absolute:
                delta.sign_()
            elif self._clips_residuals:
                delta.clamp_(-self._max_residuals, self._max_residuals)
        else:
            targets = delta.new_zeros(delta.shape[1:])
            targets = targets.copy_(y.T) if y.is_floating_point() else targets.scatter_(0, y[None], 1)
            torch.sub(outputs.softmax(1), targets, out=delta)
            delta.addcmul_(targets.sub_(1 / len(targets)), self._label_smoothing)
        delta.div_(len(y))


class _HiddenBlock:
    """Maps the pre-activations of layer `index` to those of the next: activation, dropout, weights, skip connection."""

    def __init__(
        self, specs: Sequence[MlpSpec], index: int, pre_activations: list[Tensor], deltas: list[Tensor]
    ) -> None:
        inputs, self.outputs = pre_activations[index : index + 2]
        self.input_delta, self.output_delta = deltas[index : index + 2]
        network_count, width, batch_size = inputs.shape
        activations_with_ones = inputs.new_ones(network_count, width + 1, batch_size)
        self.activations = activations_with_ones[:, :-1]

        self.activation_groups, start = [], 0
        for name, group in itertools.groupby(specs, key=lambda spec: spec.activation):
            networks = slice(start, start := start + len(list(group)))
            views = inputs[networks], self.activations[networks], self.input_delta[networks]
            self.activation_groups.append((*_ACTIVATIONS[name], *views))

        is_hidden = index + 2 < len(pre_activations)
        has_skip = [is_hidden and (index + 2 >= len(spec.layers) or spec.skips[index + 1]) for spec in specs]
        self.skip_mask = inputs.new_tensor(has_skip).view(-1, 1, 1) if any(has_skip) else None
        skip_width = min(width, self.outputs.shape[1])
        self.skip_forward_views = self.outputs[:, :skip_width], inputs[:, :skip_width]
        self.skip_backward_views = self.input_delta[:, :skip_width], self.output_delta[:, :skip_width]

        self.dropout, self.dropout_outputs = None, activations_with_ones
        if any(spec.dropout for spec in specs):
            self.dropout = DropoutMasks([spec.dropout for spec in specs], self.activations)
            self.dropout_outputs = torch.ones_like(activations_with_ones)

    def forward(self, weights: Tensor) -> None:
        for activate, _, pre_activations, activations, _ in self.activation_groups:
            activate(pre_activations, activations)
        if self.dropout:
            self.dropout_mask = self.dropout.sample_mask()
            torch.mul(self.activations, self.dropout_mask, out=self.dropout_outputs[:, :-1])
        torch.bmm(weights, self.dropout_outputs, out=self.outputs)
        if self.skip_mask is not None:
            self.skip_forward_views[0].addcmul_(self.skip_forward_views[1], self.skip_mask)

    def backward(self, weights: Tensor, weight_gradient: Tensor) -> None:
        _multiply_into(torch.bmm, self.output_delta, self.dropout_outputs.mT, weight_gradient)
        torch.bmm(weights[:, :, :-1].mT, self.output_delta, out=self.input_delta)
        if self.dropout:
            self.input_delta.mul_(self.dropout_mask)
        for _, backpropagate, pre_activations, activations, delta in self.activation_groups:
            backpropagate(delta, pre_activations, activations)
        if self.skip_mask is not None:
            self.skip_backward_views[0].addcmul_(self.skip_backward_views[1], self.skip_mask)


def _multiply_into(matmul: Callable[..., Tensor], left: Tensor, right: Tensor, out: Tensor) -> None:
    """Write `matmul(left, right)` to `out`, which may have a different dtype."""
    if left.dtype == out.dtype:
        matmul(left, right, out=out)
    else:
        out.copy_(matmul(left, right))
