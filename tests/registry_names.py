"""Groups of built-in trainer names, for parametrizing tests."""

from neuroevo.core.builtins import REGISTRY

_BUILT_IN_TRAINERS = {name: entry for name, entry in REGISTRY["trainer"].items() if not entry.is_user_defined}
LOCAL_OPTIMIZER_NAMES = [name for name, entry in _BUILT_IN_TRAINERS.items() if entry.factory]
GRADIENT_TRAINER_NAMES = [name for name, entry in _BUILT_IN_TRAINERS.items() if "trainers.gradient:" in entry.target]
