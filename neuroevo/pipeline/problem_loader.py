"""Selects the kind of problem for a pipeline and its data, from the registry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.registry import resolve_entry
from neuroevo.pipeline.config import GanStageConfig, NetworkConfig, PipelineConfig, SearchConfig
from neuroevo.problems.base import Problem, ProblemInputs

_GRADIENT_TRAINERS = (["auto"], ["soap"], ["adamw"])


@dataclass(frozen=True)
class ProblemLoader:
    """A problem that is not loaded yet, so that the workers can start while the driver reads its data."""

    kind: str
    load_problem: Callable[[PipelineConfig, Path], Problem]  #: Takes the launch's config and output directory.

    @property
    def preload_module(self) -> str:
        """The module that workers import before their first task."""
        return REGISTRY["problem"][self.kind].preset["preload"]


def create_problem_loader(source: object, test_source: object, config: PipelineConfig) -> ProblemLoader:
    """Return the loader of the last registered kind that accepts the pipeline's first stage and the data source."""
    first_stage, location = config.stage[0], config.data.source if source is None else source
    kind = next(
        kind
        for kind, entry in reversed(REGISTRY["problem"].items())
        if first_stage.kind in entry.preset.get("first_stages", ())
        and (location if isinstance(location, str) else "").startswith(entry.preset.get("source_prefix", ""))
    )
    return ProblemLoader(kind, partial(_load_problem, kind, source, test_source))


def _load_problem(
    kind: str, source: object, test_source: object, config: PipelineConfig, output_directory: Path
) -> Problem:
    first_stage, searches = config.stage[0], [stage for stage in config.stage if isinstance(stage, SearchConfig)]
    inputs = ProblemInputs(
        source,
        test_source,
        config.data,
        output_directory,
        first_stage=dict(first_stage),
        encoding_name=config.encoding,
        genes=next((stage.genes for stage in config.stage if isinstance(stage, SearchConfig | GanStageConfig)), {}),
        get_layers=first_stage.get_layers if isinstance(first_stage, NetworkConfig) else None,
        is_gradient_search=len(config.stage) == len(searches) == 1 and searches[0].trainer in _GRADIENT_TRAINERS,
        has_default_objectives=bool(searches) and not any(stage.objectives for stage in searches),
    )
    return resolve_entry("problem", kind)(inputs)
