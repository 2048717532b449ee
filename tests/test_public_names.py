"""Documented names never disappear. Additions pass; a deliberate removal edits the snapshot and the changelog."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

from typer.main import get_command

import neuroevo as ne
from neuroevo.cli.main import app
from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import list_entries
from neuroevo.data.config import DataConfig
from neuroevo.pipeline.config import STAGES, LaunchConfig, PipelineConfig

STORED = Path(__file__).parent / "stored"


def collect_public_names():
    """Return the current names by namespace."""
    run = ne.load(STORED / "format-1" / "search")
    names = {"ne": [name for name in ne.__all__ if hasattr(ne, name)], "Run": dir(run), "Model": dir(run.pick())}
    names["Evolved"] = dir(ne.load(STORED / "format-1-methods" / "finished" / "evolve").pick())
    names["Generator"] = dir(ne.load(STORED / "format-1" / "gan").pick())
    for name in names["ne"]:
        if inspect.isfunction(function := getattr(ne, name)):
            names[f"arguments of ne.{name}"] = inspect.signature(function).parameters
    names["commands"] = commands = get_command(app).commands
    for name, command in commands.items():
        names[f"options of {name}"] = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    for name, schema in {"pipeline": PipelineConfig, "data": DataConfig, "launch": LaunchConfig, **STAGES}.items():
        names[f"settings of {name}"] = schema.model_fields
    for entry in list_entries():
        names.setdefault(f"registry kind {entry['kind']}", []).append(entry["name"])
    names["encoding families"] = REGISTRY["family"]
    for kind, entries in REGISTRY.items():
        for name, entry in entries.items():
            component = None if entry.is_user_defined else pkgutil.resolve_name(entry.target)
            if schema := getattr(component, "config_type", None):
                names[f"settings of {kind} {name}"] = schema.model_fields
    return names


def test_documented_names_still_exist():
    snapshot, current = json.loads((STORED / "public-names" / "names.json").read_text()), collect_public_names()
    # The snapshot has the trainers under their former internal kinds.
    snapshot = {re.sub(" (tuner|fitter) ", " trainer ", namespace): names for namespace, names in snapshot.items()}
    missing = {namespace: set(names.split()) - set(current.get(namespace, ())) for namespace, names in snapshot.items()}
    assert {namespace: names for namespace, names in missing.items() if names} == {}
