"""Registration and import of users' components. A command or pipeline file imports one; a stored run never does."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.objectives import NETWORK_PROPERTIES
from neuroevo.core.registry import find_bundled_files
from neuroevo.core.registry_entry import RegistryEntry
from neuroevo.core.strategy import Strategy

_REGISTRABLE_KINDS = ("encoding", "strategy", "trainer", "objective")
_CALLABLE_TRAINER_FACTORY = "neuroevo.trainers.custom:CallableTrainer"


def register[T: Callable[..., object]](kind: str, name: str, **details: object) -> Callable[[T], T]:
    """Register a user's function or class as a named component. docs/extending.md shows each kind.

    Args:
        kind: "encoding", "strategy", "trainer" or "objective".
        name: The name that settings refer to it by. It replaces an earlier user-defined component of that name.
        **details: `space`, the genes of an encoding. The other kinds take none.

    Returns:
        The decorator. It returns its argument unchanged.

    Raises:
        InputError: `kind` is unknown, `details` do not suit it, `name` is built in, or a decorated strategy is not a
            subclass of `ne.Strategy`.
    """
    if kind not in _REGISTRABLE_KINDS:
        raise make_unknown_name_error("kind of component", kind, _REGISTRABLE_KINDS)
    if set(details) != ({"space"} if kind == "encoding" else set()):
        raise InputError("An encoding is registered with space={...}, and the other kinds with nothing more.")
    if name in _list_reserved_names(kind):
        raise InputError(f"neuroevo has its own {kind} called {name!r}. Choose another name.")

    def add_entry(component: T) -> T:
        if kind == "strategy" and not (isinstance(component, type) and issubclass(component, Strategy)):
            raise InputError("A strategy must be a subclass of ne.Strategy.")
        description = (component.__doc__ or "").strip().partition("\n")[0]
        factory = _CALLABLE_TRAINER_FACTORY if kind == "trainer" else None
        REGISTRY[kind][name] = RegistryEntry(component, description, details, factory)
        return component

    return add_entry


def _list_reserved_names(kind: str) -> list[str]:
    """Return the names that already have a built-in meaning in a setting that takes a `kind`."""
    names = [name for name, entry in REGISTRY[kind].items() if not entry.is_user_defined]
    if kind == "encoding":
        return [*names, *REGISTRY["family"], *find_bundled_files("encoding")]
    if kind == "objective":
        return [*names, *NETWORK_PROPERTIES]
    return [*names, *REGISTRY["optimizer"]]  # Any optimizer can serve as a strategy or as a trainer.


def import_reference(reference: str, directory: Path | None = None) -> Any:
    """Import and return "module" or "module:attribute", searching `directory` and the working directory first."""
    for search_path in map(str, (Path.cwd(), *([directory.absolute()] if directory else []))):
        if search_path not in sys.path:
            sys.path.insert(0, search_path)  # Never removed, since workers inherit sys.path.
    module_name, _, attribute = reference.partition(":")
    try:
        module = import_module(module_name.removesuffix(".py"))
        return getattr(module, attribute) if attribute else module
    except Exception as error:
        raise InputError(f"Cannot import {reference!r}: {type(error).__name__}: {error}") from error
