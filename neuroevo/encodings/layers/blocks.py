"""Builds the torch module of a chain from its layer specs: one block per layer."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from neuroevo.encodings.layers.base import LayerSpec, Shape

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": lambda: nn.GELU("tanh"),
    "tanh": nn.Tanh,
}


class ResidualBlock(nn.Sequential):
    """A sequence of modules whose input is added to its output."""

    def forward(self, inputs: Tensor) -> Tensor:
        branch = super().forward(inputs)
        return branch + inputs.reshape(branch.shape)


def build_chain(specs: Sequence[LayerSpec], input_shape: Shape) -> nn.Sequential:
    """Return the network for examples of `input_shape`. Each state dict key starts with the index of its spec."""
    blocks = [_build_block(spec, spec.input_shape if index else input_shape) for index, spec in enumerate(specs)]
    module = nn.Sequential(*blocks)
    # The Jacobian kernel has a fast path for networks whose parameters are all in `nn.Linear` modules.
    vars(module)["dense_only"] = all(spec.is_packable for spec in specs)
    return module


def _build_block(spec: LayerSpec, incoming_shape: Shape) -> nn.Module:
    """Return a block that reshapes `incoming_shape` to the spec's, normalizes, activates and applies the layer."""
    modules: OrderedDict[str, nn.Module] = OrderedDict()
    if len(incoming_shape) < len(spec.input_shape):
        modules["unflatten"] = nn.Unflatten(1, spec.input_shape)
    elif len(incoming_shape) > len(spec.input_shape):
        modules["flatten"] = nn.Flatten()
    if spec.context.norm == "batch":
        modules["norm"] = (nn.BatchNorm2d if len(spec.input_shape) == 3 else nn.BatchNorm1d)(spec.input_shape[0])
    elif spec.context.norm == "layer":
        modules["norm"] = nn.LayerNorm(spec.input_shape[0])
    if spec.context.activation is not None:
        modules["activation"] = _ACTIVATIONS[spec.context.activation]()
    modules |= spec.layer.build_modules(spec)
    if not spec.layer.is_residual:
        return nn.Sequential(modules)
    # With zero weights the block is the identity, so inserting it preserves the network's function.
    for parameter in next(reversed(modules.values())).parameters():
        nn.init.zeros_(parameter)
    return ResidualBlock(modules)
