"""The record that the registry holds for each name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

type TrainingStage = Literal["search", "evolve", "train"]

FINE_TUNING_FACTORY = "neuroevo.trainers.fine_tuning:FineTuningTrainer"


@dataclass(frozen=True)
class RegistryEntry:
    """A named component: where its code is, and its preset settings."""

    target: object  #: "module:attribute", imported on first use; or a user's class or function itself.
    description: str
    preset: Mapping[str, Any] = field(default_factory=dict)  #: Default settings, which the user's override.
    #: "module:attribute" of the trainer class that runs `target`. None if `target` needs no such adapter.
    factory: str | None = None
    stages: tuple[TrainingStage, ...] = ("search", "train")  #: Of a trainer or optimizer: the stages that accept it.

    @property
    def is_user_defined(self) -> bool:
        """Whether `ne.register` added the entry."""
        return not isinstance(self.target, str)


def create_entry(path: str, description: str, **preset: object) -> RegistryEntry:
    """Return the entry of a built-in component. `path` is "module:attribute", relative to the neuroevo package."""
    return RegistryEntry(f"neuroevo.{path}", description, preset)


def create_local_optimizer_entry(
    path: str, description: str, factory: str = FINE_TUNING_FACTORY, **preset: object
) -> RegistryEntry:
    """Return the "trainer" entry of a `LocalOptimizer` class, which the trainer class `factory` runs."""
    return RegistryEntry(f"neuroevo.{path}", description, preset, factory)


def create_optimizer_entry(path: str, description: str, **preset: object) -> RegistryEntry:
    """Return the entry of an ask/tell `Optimizer` class, which `EvolutionTrainer` runs."""
    factory = "neuroevo.trainers.evolution:EvolutionTrainer"
    return RegistryEntry(f"neuroevo.{path}", description, preset, factory, stages=("search", "evolve"))
