"""Generic code neither names nor loads a published method; it reaches one only through the registry."""

import re
import subprocess
import sys
from pathlib import Path

import neuroevo
from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import resolve_target
from neuroevo.methods import METHOD_ENTRIES

PACKAGE_DIRECTORY = Path(neuroevo.__file__).parent
#: Each module and package of `methods`, and other words that only they should use.
METHOD_NAMES = {
    *(path.stem for path in (PACKAGE_DIRECTORY / "methods").iterdir() if not path.name.startswith(("_", "."))),
    *("hyperneat", "cppn", "ekf", "ukf", "enkf", "spiking", "liquid", "uploaded"),
}
#: The package's `__init__` has the lazy `ne.Neat` and `ne.HyperNeat`, and the CLI's help texts give examples.
EXEMPT_PATHS = {"methods", "__init__.py", "cli"}
#: Error messages that tell the user which methods have a feature.
NAMES_IN_USER_MESSAGES = {"results/predictor.py": {"kalman"}, "optimizers/strategy.py": {"ippso", "nsga_net"}}


def find_method_names(text):
    """Return the method names in `text`, including those within a snake_case or CamelCase identifier."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)).lower()
    return sorted(name for name in METHOD_NAMES if re.search(rf"\b{name.replace('_', ' ?')}s?\b", words))


def test_method_names_are_found_in_identifiers():
    assert find_method_names("HyperNeat(fit_elm, 'NSGA-Net') # overwhelm") == ["elm", "neat", "nsga_net"]


def test_generic_code_names_no_method():
    names_by_path = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        if relative_path.parts[0] not in EXEMPT_PATHS:
            allowed_names = NAMES_IN_USER_MESSAGES.get(relative_path.as_posix(), set())
            if names := set(find_method_names(path.read_text())) - allowed_names:
                names_by_path[relative_path] = names
    assert names_by_path == {}


def test_listing_the_registry_imports_no_method():
    program = """
import sys
from neuroevo.core.registry import list_entries
list_entries()
print([name for name in sys.modules if name.startswith(("neuroevo.methods.", "torch"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_every_method_entry_is_registered_and_resolves():
    for kind, entries in METHOD_ENTRIES.items():
        for name, entry in entries.items():
            assert REGISTRY[kind][name] is entry
            assert all(callable(resolve_target(target)) for target in (entry.target, entry.factory) if target)


def test_every_method_cost_is_declared_by_its_encoding():
    assert all(name in resolve_target(entry.target).cost_names for name, entry in REGISTRY["cost"].items())
