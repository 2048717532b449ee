"""Copying, moving and resetting a user's module, including the state that `state_dict` and `Module.to` omit."""

import copy
import random
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_IMMUTABLE_TYPES = (str, bytes, int, float, type(None))
_RANDOM_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MAX_CLONED_ELEMENTS = 2**16

type AttributeKey = tuple[str, str]  #: The qualified name of a submodule, and the name of its attribute.
type _Namespace = dict[str, Any]  #: The `__dict__` or `_buffers` of a module.


def is_dense_tensor(value: object) -> bool:
    """Return whether `value` is a tensor with strided, as opposed to sparse, storage."""
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def find_tensor_attributes(module: nn.Module) -> dict[AttributeKey, list[Tensor]]:
    """Return the tensors that are neither parameters nor buffers, including those nested in containers."""
    return {
        (prefix, name): tensors
        for prefix, submodule in module.named_modules()
        for name, value in vars(submodule).items()
        if name not in _BASE_ATTRIBUTES and (tensors := list(filter(_is_plain_tensor, pytree.tree_leaves(value))))
    }


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy. `copy.deepcopy` alone rejects compressed sparse tensors and non-leaf tensors."""
    tensors = [*module.buffers(), *(tensor for group in find_tensor_attributes(module).values() for tensor in group)]
    unsupported = [tensor for tensor in tensors if not (is_dense_tensor(tensor) and tensor.is_leaf)]
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in unsupported})


def move_module(module: nn.Module, device: torch.device, excluded: Collection[AttributeKey] = ()) -> nn.Module:
    """Move parameters, buffers and plain tensor attributes to `device` in place, except the `excluded` attributes."""
    for (prefix, name), tensors in find_tensor_attributes(module.to(device)).items():
        if (prefix, name) not in excluded and any(tensor.device != device for tensor in tensors):
            attributes = vars(module.get_submodule(prefix))
            attributes[name] = pytree.tree_map_only(_is_plain_tensor, lambda t: t.to(device), attributes[name])
    return module


def is_recurrent(module: nn.Module) -> bool:
    """Return whether `module` contains an `nn.RNN`, `nn.LSTM` or `nn.GRU`."""
    return any(isinstance(submodule, nn.RNNBase) for submodule in module.modules())


@contextmanager
def disable_cudnn_if_recurrent(module: nn.Module) -> Iterator[None]:
    """Disable cuDNN inside the context if `module` is recurrent.

    cuDNN's RNN kernels have no backward pass in evaluation mode, and require their own layout of the weights.
    """
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = was_enabled and not is_recurrent(module)
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


class ModuleSnapshot:
    """The attributes, buffers and frozen parameters of a module. Random generators are excluded, so they advance."""

    def __init__(self, module: nn.Module) -> None:
        submodules = list(module.modules())
        namespaces: list[_Namespace] = [vars(submodule) for submodule in submodules]
        namespaces += [submodule._buffers for submodule in submodules]
        self._namespaces = [(namespace, dict(namespace)) for namespace in namespaces]
        self._shared: dict[int, object] = {id(value): value for value in (*submodules, *module.parameters())}
        tensors: list[Tensor] = [parameter for parameter in module.parameters() if not parameter.requires_grad]
        self._flat_containers: list[tuple[_Namespace, str, Iterable[object]]] = []
        self._targets: list[tuple[_Namespace, str]] = []
        for namespace in namespaces:
            for name, value in namespace.items():
                if name in _BASE_ATTRIBUTES or _is_immutable(value):
                    continue
                if isinstance(value, Tensor):
                    tensors.append(value)
                elif type(value) in (list, set, dict) and all(map(_is_immutable, _get_items(value))):
                    self._flat_containers.append((namespace, name, value.copy()))
                else:
                    self._targets.append((namespace, name))
        self._shared |= {id(tensor): tensor for tensor in tensors}
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self._versions = [tensor._version for tensor in tensors]
        memo = dict(self._shared)
        self._objects = copy.deepcopy([namespace[name] for namespace, name in self._targets], memo)
        self._shared |= {id(value): value for value in memo.values() if isinstance(value, _RANDOM_GENERATOR_TYPES)}

    def restore_module(self) -> None:
        """Reset the module to its state when the snapshot was taken, apart from its trainable parameters."""
        for namespace, entries in self._namespaces:
            namespace.clear()
            namespace.update(entries)
        for index, (tensor, original) in enumerate(self._tensors):
            # A write through `.data` does not increment `_version`, so only large tensors rely on that counter.
            is_small = is_dense_tensor(original) and original.numel() <= _MAX_CLONED_ELEMENTS
            if is_small or tensor._version != self._versions[index]:
                if tensor.grad_fn is not None:
                    tensor.detach_()
                tensor.data, self._versions[index] = original.clone(), tensor._version
        for namespace, name, container in self._flat_containers:
            namespace[name] = copy.copy(container)
        if self._targets:
            objects = copy.deepcopy(self._objects, dict(self._shared))
            for (namespace, name), value in zip(self._targets, objects, strict=True):
                namespace[name] = value


def _is_immutable(value: object) -> bool:
    return isinstance(value, _IMMUTABLE_TYPES) or (isinstance(value, tuple) and all(map(_is_immutable, value)))


def _get_items(container: Iterable[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container
