"""Look-up of components and bundled TOML files by name. A component's module is imported on first use."""

import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import make_unknown_name_error, wrap_read_errors

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel has the TOML directories inside the package; a checkout has them beside it.
_WHEEL_BUNDLE_DIRECTORY = _PACKAGE_DIRECTORY / "shipped"
_BUNDLE_DIRECTORY = _WHEEL_BUNDLE_DIRECTORY if _WHEEL_BUNDLE_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent
_PUBLIC_KINDS = ("encoding", "strategy", "optimizer", "trainer", "objective")


def resolve_entry(kind: str, name: str) -> Any:
    """Return the class or function that is registered under `kind` and `name`; raise InputError if there is none."""
    if name not in REGISTRY[kind]:
        raise make_unknown_name_error(kind, name, REGISTRY[kind])
    return resolve_target(REGISTRY[kind][name].target)


def resolve_target(target: object) -> Any:
    """Return the object that a "module:attribute" string refers to, or `target` itself if it is not a string."""
    if not isinstance(target, str):
        return target
    module_name, attribute = target.split(":")
    return getattr(import_module(module_name), attribute)


def find_bundled_files(kind: str) -> dict[str, Path]:
    """Return the bundled TOML files of a kind, "encoding" or "pipeline", by name."""
    return {path.stem: path for path in sorted((_BUNDLE_DIRECTORY / f"{kind}s").glob("*.toml"))}


def read_toml(kind: str, name_or_path: str) -> dict[str, Any]:
    """Return the contents of the bundled file with this name, or else of the file at this path."""
    paths = find_bundled_files(kind)
    path = paths.get(name_or_path, Path(name_or_path).expanduser())
    if not path.suffix and not path.is_file():
        raise make_unknown_name_error(kind, name_or_path, [*paths, *REGISTRY.get(kind, ())])
    with wrap_read_errors(path):
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def list_entries() -> list[dict[str, str]]:
    """Return the kind, name and description of everything that users can name, as `neuroevo list` shows them.

    Users know every method of an evolve stage as an optimizer, including one that is implemented as a trainer.
    """
    components = [
        {"kind": "optimizer" if "evolve" in entry.stages else kind, "name": name, "description": entry.description}
        for kind in _PUBLIC_KINDS
        for name, entry in REGISTRY[kind].items()
    ]
    components.sort(key=lambda component: _PUBLIC_KINDS.index(component["kind"]))
    return _list_bundled_entries("encoding") + components + _list_bundled_entries("pipeline")


def _list_bundled_entries(kind: str) -> list[dict[str, str]]:
    return [
        {"kind": kind, "name": name, "description": read_toml(kind, name)["description"], "file": str(path)}
        for name, path in find_bundled_files(kind).items()
    ]
