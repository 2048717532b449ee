"""Builds a run's manifest, and checks that a later launch describes the same run."""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path

from neuroevo.core.errors import InputError
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.pipeline.config import PipelineConfig
from neuroevo.problems.base import Manifest, Problem, flatten_json
from neuroevo.storage.run_directory import RunDirectory

# Different values of these settings can describe the same run, so their effects are compared instead.
_UNCOMPARED_SETTINGS = {
    "description",
    "plugins",
    "source",
    "encoding",
    "objectives",
    "limit",
    "target",
    "task",
    "ignore",
    "damp",
}
_MAX_REPORTED_DIFFERENCES = 3


def build_manifest(config: PipelineConfig, problem: Problem, goal: ObjectiveSet, parallel: int) -> Manifest:
    """Return the contents of run.json, as they would be read back from it."""
    manifest = {
        "problem": problem.kind,
        "versions": _get_versions(),
        "settings": config.model_dump(),
        "parallel": parallel,
        "goal": goal.to_json(),
        **problem.build_manifest(),
    }
    return json.loads(json.dumps(manifest))


def restore_pixel_type(config: PipelineConfig, problem_kind: str, output_directory: Path) -> PipelineConfig:
    """Return `config` with the "legacy" image decoder if it sets none and resumes a run that used that decoder.

    The migration from format 1 adds that `pixel_type` to a manifest, so the original command does not specify it.
    """
    if config.data.pixel_type is not None or not (directory := RunDirectory(output_directory)).has_manifest:
        return config
    stored = directory.read_manifest()
    if stored["problem"] != problem_kind or stored["settings"]["data"]["pixel_type"] != "legacy":
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"pixel_type": "legacy"})})


def validate_same_run(problem: Problem, stored: Manifest, current: Manifest) -> None:
    """Raise InputError, naming the differences, unless the `current` manifest may resume the `stored` one."""
    if stored["problem"] == problem.kind:
        old, new = (problem.get_identity(manifest, _get_compared_settings(manifest)) for manifest in (stored, current))
    else:
        old, new = ({"the kind of problem": manifest["problem"]} for manifest in (stored, current))
    differences = [
        f"{key} was {old.get(key)!r}, and is now {new.get(key)!r}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]
    if not differences and stored.get("digest") != current.get("digest"):
        if problem.digest_mismatch_message:
            raise InputError(problem.digest_mismatch_message)
        differences = ["the data's rows or values differ"]
    if differences:
        summary = "; ".join(differences[:_MAX_REPORTED_DIFFERENCES])
        raise InputError(f"--out holds a different run: {summary}. Use the same data and settings, or a new --out.")


@cache
def _get_versions() -> dict[str, str]:
    return {name: version(name) for name in ("neuroevo-engine", "torch", "numpy")}


def _get_compared_settings(manifest: Manifest) -> dict[str, object]:
    return {
        key: value
        for key, value in flatten_json(manifest["settings"])
        if key.split(".")[-1] not in _UNCOMPARED_SETTINGS
    }
