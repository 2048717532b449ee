"""State dicts of paused methods, and their conversion to the named tensors of a checkpoint."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_type_hints

import torch
from torch import Tensor

STATE_PREFIX = "state/"  #: Distinguishes the tensors of a state dict from the module weights in the same checkpoint.
_JSON_NAME = f"{STATE_PREFIX}json"

#: Tensors and JSON values, nested to any depth.
type StateDict = dict[str, Any]


@dataclass(frozen=True)
class StateKey:
    """The key under which an attribute is stored. It is part of the run format, so it never changes."""

    name: str
    is_optional: bool = False  #: Whether the attribute may be unassigned, and so absent from the state dict.


class Stateful:
    """An object whose state dict holds the attributes that its class annotates with a `StateKey`.

    For example, `step_count: Annotated[int, StateKey("steps")]` stores `step_count` as "steps". Subclasses inherit
    the declarations. Every other attribute must be derivable from the constructor's arguments.
    """

    state_keys: ClassVar[Mapping[str, StateKey]] = {}  #: By attribute name, in declaration order.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.state_keys = {
            attribute: key
            for attribute, annotation in get_type_hints(cls, include_extras=True).items()
            for key in getattr(annotation, "__metadata__", ())
            if isinstance(key, StateKey)
        }

    def state_dict(self) -> StateDict:
        """Return the declared attributes by stored key. Tensors are not copied."""
        state: StateDict = {}
        for attribute, key in self.state_keys.items():
            if not key.is_optional or hasattr(self, attribute):
                value = getattr(self, attribute)
                state[key.name] = value.state_dict() if isinstance(value, Stateful) else value
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Assign the declared attributes from `state`. Raise ValueError if it has an unknown key or lacks one."""
        keys = self.state_keys
        required_keys = [key.name for key in keys.values() if not key.is_optional]
        validate_state_keys(self, state, required_keys, [key.name for key in keys.values() if key.is_optional])
        for attribute, key in keys.items():
            if isinstance(nested := getattr(self, attribute, None), Stateful):
                nested.load_state_dict(state[key.name])
            elif key.name in state:
                setattr(self, attribute, state[key.name])


def validate_state_keys(
    owner: object, state: StateDict, required_keys: Collection[str], optional_keys: Collection[str] = ()
) -> None:
    """Raise ValueError if `state` lacks one of `required_keys`, or has a key that is in neither collection."""
    keys_by_problem = {
        "missing": set(required_keys) - state.keys(),
        "unknown": state.keys() - {*required_keys, *optional_keys},
    }
    if problems := [f"{problem} keys {sorted(keys)}" for problem, keys in keys_by_problem.items() if keys]:
        raise ValueError(f"Cannot load the state dict of {type(owner).__name__}: it has {' and '.join(problems)}.")


def flatten_state(state: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the tensors of `state` under numbered names, and its other values as JSON in one byte tensor."""
    tensors: dict[str, Tensor] = {}

    def register_tensor(tensor: Tensor) -> dict[str, str]:
        tensors[name := f"{STATE_PREFIX}{len(tensors)}"] = tensor
        return {"tensor": name}

    serialized = json.dumps(state, default=register_tensor).encode()
    return tensors | {_JSON_NAME: torch.frombuffer(bytearray(serialized), dtype=torch.uint8)}


def unflatten_state(tensors: Mapping[str, Tensor], device: torch.device) -> StateDict | None:
    """Return the state dict that `flatten_state` stored in `tensors`, copied to `device`; None if there is none."""
    if _JSON_NAME not in tensors:
        return None

    def resolve_tensor(node: StateDict) -> Tensor | StateDict:
        return tensors[node["tensor"]].to(device, copy=True) if node.keys() == {"tensor"} else node

    return json.loads(tensors[_JSON_NAME].numpy().tobytes(), object_hook=resolve_tensor)


def filter_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the module weights of a checkpoint, without the tensors of its state dict."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(STATE_PREFIX)}
