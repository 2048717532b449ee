"""Gradients of a single arbitrary module, computed by autograd into the optimizer's buffers."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from neuroevo.kernels.training.soap import SoapOptimizer, get_aligned_size


class AutogradModel:
    """A module paired with a `SoapOptimizer`.

    The module's parameters become views of the optimizer's weight buffer, so a step copies no weights. Each batch is
    split into `microbatch_count` microbatches, which reduces memory; batch normalization sees each one separately.
    """

    def __init__(
        self,
        module: nn.Module,
        learning_rate: float,
        weight_decay: float,
        label_smoothing: float,
        max_precondition_dim: int,
        dtype: torch.dtype,
        microbatch_count: int = 1,
    ) -> None:
        self.module, self._label_smoothing, self._dtype = module, label_smoothing, dtype
        self._microbatch_count = microbatch_count
        matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1 and parameter.requires_grad]
        vectors = [parameter for parameter in module.parameters() if parameter.ndim <= 1 and parameter.requires_grad]
        vector_sizes = [get_aligned_size(vector.numel(), vector.device) for vector in vectors]
        # Biases and normalization scales go last, as one stack of 1x1 matrices: no preconditioning or weight decay.
        shapes = [(1, len(matrix), matrix[0].numel()) for matrix in matrices] + [(sum(vector_sizes), 1, 1)]
        self.optimizer = SoapOptimizer(shapes, max_precondition_dim, matrices[0].device)
        for learning_rates in self.optimizer.learning_rates:
            learning_rates.fill_(learning_rate)
        for decays in self.optimizer.weight_decays[:-1]:
            decays.fill_(weight_decay)

        def create_parameter_views(stacks: list[Tensor]) -> list[Tensor]:
            segments = [*stacks[:-1], *stacks[-1].split(vector_sizes)]
            pairs = zip(matrices + vectors, segments, strict=True)
            return [_view_as_parameter(segment, parameter) for parameter, segment in pairs]

        self._parameters, self._gradients = matrices + vectors, create_parameter_views(self.optimizer.gradients)
        for parameter, view in zip(self._parameters, create_parameter_views(self.optimizer.weights), strict=True):
            parameter.data = view.copy_(parameter.data)

    def update_modules(self) -> None:
        """Do nothing, because the module's parameters share memory with the optimizer's weights."""

    def compute_gradients(self, x: Tensor, y: Tensor, absolute: bool = False) -> None:
        """Write the gradients of the batch's loss to the optimizer's gradient buffers.

        The loss is the mean cross-entropy for integer `y`. For floating-point `y` it is half the mean squared error,
        or the mean absolute error if `absolute`.
        """
        split_count = max(1, min(self._microbatch_count, len(y) // 2))  # Batch normalization needs two rows.
        microbatches = zip(x.tensor_split(split_count), y.tensor_split(split_count), strict=True)
        for index, (inputs, targets) in enumerate(microbatches):
            loss = self._compute_loss(inputs, targets, absolute) * (len(targets) / len(y))
            # `materialize_grads` gives zeros for parameters that the forward pass does not use.
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
            (torch._foreach_add_ if index else torch._foreach_copy_)(self._gradients, gradients)

    def _compute_loss(self, x: Tensor, y: Tensor, absolute: bool) -> Tensor:
        with nullcontext() if self._dtype == torch.float32 else torch.autocast(x.device.type, self._dtype):
            outputs = self.module(x).float()
        if y.is_floating_point():
            residuals = outputs - y.view_as(outputs)
            return (residuals.abs() if absolute else residuals.square() / 2).sum() / len(y)
        return nn.functional.cross_entropy(outputs, y, label_smoothing=self._label_smoothing)


def _view_as_parameter(segment: Tensor, parameter: Tensor) -> Tensor:
    """Return a view of `segment` with the shape of `parameter`. Convolution filters are channels-last."""
    if parameter.ndim != 4:
        return segment.flatten()[: parameter.numel()].view(parameter.shape)
    out_channels, in_channels, height, width = parameter.shape
    return segment.view(out_channels, height, width, in_channels).permute(0, 3, 1, 2)
