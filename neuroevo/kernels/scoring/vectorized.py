"""Scores a population of CNNs together: under `torch.vmap`, a layer of all individuals is one grouped convolution."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from neuroevo.kernels.hardware import disable_tf32
from neuroevo.kernels.losses import LOSSES, flatten_examples
from neuroevo.kernels.objective import FlatObjective
from neuroevo.kernels.scoring.population import Population, split_range

_MAX_BLOCK_ELEMENTS = 2**27  # In the largest activation of a block of individuals.
#: In evaluation mode these have no state, and treat each row independently.
_STATELESS_TYPES = {
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout, nn.Dropout2d, nn.Linear, nn.Conv1d, nn.Conv2d),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid),
}


def supports_vectorized_scorer(objective: FlatObjective) -> bool:
    """Return whether the loss is built in, and the module consists of stateless torch layers without hooks."""
    return isinstance(objective.loss, str) and all(map(_is_stateless, objective.module.modules()))


def _is_stateless(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return False
    if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d):
        return bool(module.track_running_stats)
    return type(module) in _STATELESS_TYPES


class VectorizedScorer:
    """Scores a module that `supports_vectorized_scorer` accepts, in blocks of individuals and chunks of rows."""

    def __init__(self, objective: FlatObjective, rows: Tensor | None, dtype: torch.dtype) -> None:
        self._objective, self._use_bfloat16 = objective, dtype == torch.bfloat16
        self._rows, self._layout = rows, objective.untraced_layout
        self._names = [name for name, parameter in objective.module.named_parameters() if parameter.requires_grad]
        self._block_size = _MAX_BLOCK_ELEMENTS // self._count_activation_elements()

    def __call__(self, population: Population) -> Tensor:
        device_type, block_losses = self._objective.weights.device.type, []
        with disable_tf32(), torch.autocast(device_type, torch.bfloat16, self._use_bfloat16, cache_enabled=False):
            for block in split_range(len(population), self._block_size):
                parameters = self._layout.split_parameters(self._objective.apply_mask(population[block]))
                chunk_losses = [
                    fraction * self._compute_losses(torch.vmap(partial(self._run_module, x))(parameters), y)
                    for x, y, fraction in self._objective.iterate_chunks(self._rows)
                ]
                block_losses.append(torch.stack(chunk_losses).sum(0))
        return torch.cat(block_losses)

    def _run_module(self, x: Tensor, parameters: list[Tensor]) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)  # vmap does not support channels-last in every operator.
        named_parameters = dict(zip(self._names, parameters, strict=True))
        return flatten_examples(functional_call(self._objective.module, named_parameters, x))

    def _compute_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return LOSSES[str(self._objective.loss)](outputs.to(self._objective.weights.dtype), flatten_examples(y))

    @torch.no_grad()
    def _count_activation_elements(self) -> int:
        """Return the size of one individual's largest activation on a chunk of rows, or of its weights if larger."""
        x, module = next(self._objective.iterate_chunks(self._rows))[0], self._objective.module
        sizes = [len(self._objective.weights)]
        hooks = [
            layer.register_forward_hook(lambda _, __, output: sizes.append(len(x) * output.numel()))
            for layer in module.modules()
        ]
        try:
            module(x[:1])
        finally:
            for hook in hooks:
                hook.remove()
        return max(sizes)
