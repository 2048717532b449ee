"""Evolves neural networks: given data and a budget, it returns a Pareto front of trained models."""

from importlib import import_module
from typing import TYPE_CHECKING

from neuroevo.core.errors import ClusterError, InputError, NoCandidateError

if TYPE_CHECKING:
    from neuroevo.api import compare, evolve, gan, load, load_export, minimize, report, run, search
    from neuroevo.core.plugins import register
    from neuroevo.core.records import Proposal
    from neuroevo.core.strategy import Strategy
    from neuroevo.encodings.variables import Choice, Float, Int
    from neuroevo.estimators import NeuroevoClassifier, NeuroevoRegressor
    from neuroevo.methods.neat.module import HyperNeat, Neat
    from neuroevo.results.evolved import Evolved
    from neuroevo.results.model import Model
    from neuroevo.results.run import Run
    from neuroevo.results.views import Candidate

__all__ = [
    "Candidate",
    "Choice",
    "ClusterError",
    "Evolved",
    "Float",
    "HyperNeat",
    "InputError",
    "Int",
    "Model",
    "Neat",
    "NeuroevoClassifier",
    "NeuroevoRegressor",
    "NoCandidateError",
    "Proposal",
    "Run",
    "Strategy",
    "compare",
    "evolve",
    "gan",
    "load",
    "load_export",
    "minimize",
    "register",
    "report",
    "run",
    "search",
]
# The module of each name, imported on first use: every worker and command imports this package, and most need few.
_MODULE_BY_NAME = dict.fromkeys(
    ("compare", "evolve", "gan", "load", "load_export", "minimize", "report", "run", "search"), "api"
)
_MODULE_BY_NAME |= dict.fromkeys(("NeuroevoClassifier", "NeuroevoRegressor"), "estimators")
_MODULE_BY_NAME |= dict.fromkeys(("Choice", "Float", "Int"), "encodings.variables")
_MODULE_BY_NAME |= dict.fromkeys(("HyperNeat", "Neat"), "methods.neat.module")
_MODULE_BY_NAME |= {"Proposal": "core.records", "Strategy": "core.strategy", "register": "core.plugins"}
_MODULE_BY_NAME |= {
    "Candidate": "results.views",
    "Evolved": "results.evolved",
    "Model": "results.model",
    "Run": "results.run",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("neuroevo-engine")
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"neuroevo.{_MODULE_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'neuroevo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
