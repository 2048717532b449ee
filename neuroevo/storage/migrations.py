"""In-memory upgrades of manifests of earlier run formats. A journal of any format is read as it was written."""

import copy
from collections.abc import Callable
from pathlib import Path

from neuroevo.core.errors import InputError
from neuroevo.storage.schema import RUN_FORMAT, JsonObject, ProblemKind

#: For these optimizers `weight_decay` is a setting of the update rule, which format 2 does not rename.
_OPTIMIZERS_WITH_WEIGHT_DECAY = ("openai-es", "low-rank-es", "pgpe")
#: A format-1 manifest has no `problem`, but each of these keys occurs for one kind only.
_PROBLEM_BY_KEY: dict[str, ProblemKind] = {"module": "module", "space": "function", "codec": "gan"}


def upgrade_manifest(manifest: JsonObject, run_path: Path) -> JsonObject:
    """Return `manifest` in the current format, without modifying it. Raise InputError if its format is newer."""
    if manifest["format"] > RUN_FORMAT:
        raise InputError(
            f"{run_path} has run format {manifest['format']}, from a newer neuroevo; this version reads formats up to "
            f"{RUN_FORMAT}. Upgrade with `pip install --upgrade neuroevo-engine`."
        )
    while manifest["format"] < RUN_FORMAT:
        manifest = _MIGRATIONS[manifest["format"]](copy.deepcopy(manifest))
    return manifest


def _upgrade_format_1(manifest: JsonObject) -> JsonObject:
    problem = next((kind for key, kind in _PROBLEM_BY_KEY.items() if key in manifest), "supervised")
    reads_data = problem in ("supervised", "gan")
    # Runs that predate `pixel_type` must keep the image decoder that they were trained with.
    manifest["settings"]["data"].setdefault("pixel_type", "legacy" if reads_data else None)
    manifest["goal"] = {"lead": "error", "logarithmic": True, "reported": []} | manifest["goal"]
    if reads_data:
        manifest.setdefault("sources", [None, None])
    if problem == "supervised":
        manifest.setdefault("leaks", [])
    for stage in manifest["settings"]["stage"]:
        for settings in [stage] if stage["kind"] == "evolve" else stage.get("trainer", ()):
            if isinstance(settings, dict):
                _rename_weight_decay(settings)
    return manifest | {"format": 2, "problem": problem}


def _rename_weight_decay(settings: JsonObject) -> None:
    if "weight_decay" in settings and settings["method"] not in _OPTIMIZERS_WITH_WEIGHT_DECAY:
        settings["l2_penalty"] = settings.pop("weight_decay")


#: By the format that each function upgrades to the next one. A function may modify its argument.
_MIGRATIONS: dict[int, Callable[[JsonObject], JsonObject]] = {1: _upgrade_format_1}
