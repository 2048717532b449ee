"""The mapping between a flat weight vector and a module's parameters, and detection of modules that are plain MLPs."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda pre_activations: pre_activations,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "leaky_relu": functional.leaky_relu,
    "gelu_tanh": lambda pre_activations: functional.gelu(pre_activations, approximate="tanh"),
    "gelu": functional.gelu,
}
_ACTIVATION_NAMES_BY_REPR = {
    repr(module): name
    for name, module in zip(
        list(ACTIVATIONS)[1:],
        (nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.LeakyReLU(), nn.GELU("tanh"), nn.GELU()),
        strict=True,
    )
} | {repr(nn.ReLU(inplace=True)): "relu"}
#: The target of a `torch.fx` node is a function, or the name of a tensor method.
_ACTIVATION_NAMES_BY_TARGET: dict[object, str] = {
    **{function: name for name, function in ACTIVATIONS.items()},
    functional.relu: "relu",
    **{name: name for name in ("relu", "tanh", "sigmoid")},
}
_DEFAULT_KEYWORDS = {"inplace": False, "negative_slope": 0.01}


@dataclass(frozen=True)
class DenseStack:
    """A sequence of dense layers, each followed by an activation. The flat vector holds each matrix, then its bias."""

    widths: tuple[int, ...]  #: The input width, then the output width of each layer.
    activations: tuple[str, ...]  #: One key of `ACTIVATIONS` per layer.
    flattens_input: bool = False


@dataclass(frozen=True)
class ParameterLayout:
    """The shapes of the parameters that a flat weight vector concatenates."""

    shapes: tuple[tuple[int, ...], ...]
    stack: DenseStack | None = None  #: Set if the module is a plain MLP.

    def split_parameters(self, vectors: Tensor) -> list[Tensor]:
        """Return one view of `vectors` per parameter, keeping any leading axes."""
        segments = vectors.split([math.prod(shape) for shape in self.shapes], dim=-1)
        pairs = zip(segments, self.shapes, strict=True)
        return [segment.view(*vectors.shape[:-1], *shape) for segment, shape in pairs]

    def get_connection_mask(self, device: torch.device) -> Tensor:
        """Return a mask that is true for connection weights, and false for biases and normalization scales."""
        return torch.cat([torch.full((math.prod(shape),), len(shape) > 1, device=device) for shape in self.shapes])

    def get_unit_indices(self, device: torch.device) -> Tensor:
        """Return the index of the filter or dense unit that each weight feeds. A bias shares its matrix's indices."""
        indices, start, stop = [], 0, 0
        for previous_shape, shape in itertools.pairwise(((), *self.shapes)):
            unit_count = shape[0] if shape else 1
            is_bias = len(shape) == 1 and len(previous_shape) > 1 and previous_shape[0] == unit_count
            if not is_bias:
                start, stop = stop, stop + unit_count
            indices.append(torch.arange(start, stop, device=device).repeat_interleave(math.prod(shape[1:])))
        return torch.cat(indices)


def get_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that require gradients, in the order of the flat weight vector."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def concatenate_parameters(parameters: Iterable[Tensor]) -> Tensor:
    """Return a flat copy of `parameters`. Unlike `parameters_to_vector`, it accepts channels-last and other strides."""
    return torch.cat([parameter.detach().reshape(-1) for parameter in parameters])


def trace_dense_stack(module: nn.Module) -> DenseStack | None:
    """Return the `DenseStack` that is equivalent to `module` in evaluation mode.

    Return None if the module has forward hooks, or is anything but a chain of dense layers and known activations.
    """
    if any(submodule._forward_hooks or submodule._forward_pre_hooks for submodule in module.modules()):
        return None
    root = nn.Sequential(module)
    try:
        nodes = list(fx.Tracer().trace(root).nodes)
    except Exception:  # Tracing calls the user's `forward` with proxy tensors, so it may raise any exception.
        return None
    layers: list[nn.Linear] = []
    activations: list[str] = []
    flattens_input = False
    for previous, node in itertools.pairwise(nodes):
        if node.args != (previous,) or any(_DEFAULT_KEYWORDS.get(key) != value for key, value in node.kwargs.items()):
            return None
        submodule = root.get_submodule(str(node.target)) if node.op == "call_module" else None
        if submodule is None:
            activation = _ACTIVATION_NAMES_BY_TARGET.get(node.target)
        else:
            activation = _ACTIVATION_NAMES_BY_REPR.get(repr(submodule))
        if type(submodule) is nn.Linear:
            layers.append(submodule)
            activations.append("identity")
        elif activation and activations[-1:] == ["identity"]:
            activations[-1] = activation
        elif repr(submodule) == repr(nn.Flatten()) and not layers:
            flattens_input = True
        elif node.op != "output" and type(submodule) not in (nn.Dropout, nn.Identity):
            return None
    traced_ids = [id(parameter) for layer in layers for parameter in (layer.weight, layer.bias)]
    if not layers or traced_ids != [id(parameter) for parameter in get_trainable_parameters(module)]:
        return None
    widths = (layers[0].in_features, *(layer.out_features for layer in layers))
    return DenseStack(widths, tuple(activations), flattens_input)
