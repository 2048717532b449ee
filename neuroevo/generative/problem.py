"""The problem of `ne.gan`: evolve generators that imitate unlabeled data. The driver imports it without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from neuroevo.core.errors import InputError
from neuroevo.core.evaluation import Evaluator, TestScores
from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.records import CompletedTrial
from neuroevo.encodings import read_encoding_config
from neuroevo.generative.config import GanConfig
from neuroevo.generative.summary import summarize_metrics
from neuroevo.problems.base import (
    ExecutionDefaults,
    Manifest,
    Problem,
    ProblemInputs,
    WorkerContext,
    get_source_location,
)
from neuroevo.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest

_METRIC_NAMES = ("precision", "recall", "frechet", "copied")
_MIXTURE_METRIC_NAMES = ("modes", "high_quality")


class GanProblem(Problem):
    """The examples to imitate, and the encoding of their generators."""

    kind = "gan"
    requires_training = True

    def __init__(self, inputs: ProblemInputs) -> None:
        from neuroevo.generative.encoding import GeneratorEncoding
        from neuroevo.generative.samples import prepare_gan_data

        source, directory = inputs.require_source(), RunDirectory(inputs.output_directory)
        if inputs.test_source is not None:
            raise InputError("A generator's test rows are held out of its data. --set test_share=0 holds none out.")
        stored_manifest = directory.read_manifest() if directory.has_manifest else None
        is_resumed = stored_manifest is not None and stored_manifest["problem"] == self.kind
        stored_indices = directory.read_split_indices() if is_resumed else None
        data, self.split_indices, digest, self.notes = prepare_gan_data(
            source, inputs.data_config, stored_manifest, stored_indices
        )
        self._data, self.has_images = data, len(data.shape) == 3
        self.defaults = ExecutionDefaults("all if timed" if self.has_images else "one")
        self.reported_metrics = (*_METRIC_NAMES, *(_MIXTURE_METRIC_NAMES if data.mixture else ()))
        default_name = "generator-cnn" if self.has_images else "generator-mlp"
        config = read_encoding_config(default_name if inputs.encoding_name == "auto" else inputs.encoding_name)
        row_count = len(self.split_indices["train"])
        self._encoding = GeneratorEncoding(config, data.shape, data.codec.one_hot_widths, row_count, inputs.genes)
        self._manifest = {
            "encoding": config,
            "digest": digest,
            "shape": data.shape,
            "codec": data.codec.model_dump(),
            "sources": [get_source_location(source), None],
        }

    @property
    def space(self) -> SearchSpace:
        return cast(SearchSpace, self._encoding)  # It has the methods that `IslandStage` uses.

    def build_manifest(self) -> Manifest:
        return self._manifest

    def get_identity(self, manifest: Manifest, settings: Mapping[str, object]) -> dict[str, object]:
        return {
            **settings,
            **manifest["goal"],
            "the list of dropped columns": sorted(manifest["codec"].get("dropped", ())),
            "parallel": manifest["parallel"],
            "encoding": manifest["encoding"],
        }

    def create_evaluator(self, context: WorkerContext) -> Evaluator:
        from neuroevo.generative.evaluator import GanEvaluator

        return GanEvaluator(self._data, self._encoding, context)

    def summarize_front(self, front: Sequence[CompletedTrial], test_scores: Mapping[int, TestScores]) -> str:
        best, mixture = min(front, key=lambda completed: completed.loss), self._data.mixture
        return summarize_metrics(test_scores.get(best.id, best.values), len(mixture.centers) if mixture else None)


@dataclass(frozen=True)
class IslandTrainer:
    """The worker side of a gan stage."""

    config: GanConfig

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Train one island's generator and discriminator for one trial."""
        from neuroevo.generative.evaluator import GanEvaluator, train_island

        return train_island(self.config, cast(GanEvaluator, evaluator), request)
