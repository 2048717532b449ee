"""The supervised problem: predict a target from labeled data, with networks from an encoding."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from neuroevo.core.errors import InputError, format_names
from neuroevo.core.evaluation import Evaluator, TestScores
from neuroevo.core.interfaces import Encoding
from neuroevo.core.objectives import NETWORK_PROPERTIES, ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome
from neuroevo.core.registry import find_bundled_files, resolve_entry
from neuroevo.core.registry_entry import TrainingStage
from neuroevo.data.config import DataConfig
from neuroevo.data.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS
from neuroevo.data.table_profile import TableProfile
from neuroevo.encodings import adapt_encoding_config, make_encoding, needs_table_profile, read_encoding_config
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.problems.base import (
    ExecutionDefaults,
    LayerConfigs,
    Manifest,
    Metrics,
    Problem,
    ProblemInputs,
    WorkerContext,
    flatten_json,
    get_source_location,
)
from neuroevo.problems.baseline import check_baseline
from neuroevo.stages.cross_validation import MAX_VALIDATION_ROW_COUNT, CrossValidationConfig
from neuroevo.storage.run_directory import RunDirectory
from neuroevo.trainers.factory import make_trainer
from neuroevo.trainers.interfaces import Trainer

if TYPE_CHECKING:
    from neuroevo.data.prepare import StoredData

_MAX_TEACHER_FOLD_COUNT, _MAX_TEACHER_VALIDATION_ROW_COUNT = 3, 300
_RARE_CLASS_MAJORITY = 8 / 9  # From this fraction up, predicting only the majority class nearly minimizes `error`.


class SupervisedProblem(Problem):
    """A classification or regression task. A run that resumes keeps its splits, preprocessing and default metric."""

    kind = "supervised"
    requires_training = True

    def __init__(self, inputs: ProblemInputs) -> None:
        source = inputs.require_source()
        from neuroevo.data.prepare import prepare_data  # Imports pandas, which workers do not need.

        stored = read_stored_data(inputs.output_directory)
        with threadpool_limits(1, "blas"):  # Its threads would spin while the starting workers occupy the cores.
            data = prepare_data(source, inputs.test_source, inputs.data_config, stored)
        self.task = task = data.task
        self.training_row_count = task.row_count
        self.split_indices, self.has_images = data.row_indices, len(task.input_shape) == 3
        self._is_resumed = stored is not None
        # A table's small operations gain little from threads, and slow down badly if those must share the cores.
        self.defaults = ExecutionDefaults("all if timed") if self.has_images else ExecutionDefaults(is_cpu_bound=True)
        stored_config = RunDirectory(inputs.output_directory).read_manifest()["encoding"] if stored else {}
        name = self._select_encoding_name(inputs, stored_config)
        encoding_config = read_encoding_config(name)
        if name in find_bundled_files("encoding") and encoding_config["description"] == stored_config.get(
            "description"
        ):
            encoding_config = stored_config  # A release may have tuned the bundled file since the run began.
        encoding_config = adapt_encoding_config(encoding_config, inputs.genes, task.row_count, task.class_count)
        try:
            if needs_table_profile(encoding_config):
                encoding_config |= self._create_table_config(stored_config)
            self._encoding = make_encoding(encoding_config, task.input_shape, task.output_count)
        except InputError as error:
            raise InputError(f"In the encoding {name}: {error}") from None
        fold_count = min(inputs.first_stage.get("folds", 0), _MAX_TEACHER_FOLD_COUNT)
        if len(task.splits["val"]) <= _MAX_TEACHER_VALIDATION_ROW_COUNT and task.can_cross_validate(fold_count):
            self.teacher_fold_count = fold_count
        self._manifest = {
            "encoding": encoding_config,
            "digest": data.digest,
            "shape": task.input_shape,
            "outputs": task.output_count,
            "preprocessing": data.preprocessing.model_dump(),
            "leaks": data.leaky_columns,
            "split": data.split_record.model_dump(),
            "sources": [get_source_location(source), get_source_location(inputs.test_source)],
        }
        if data.leaky_columns:
            advice = "If that is not known when predicting, --ignore it."
            warnings.warn(
                f"The target follows almost exactly from {format_names(data.leaky_columns)} alone. {advice}",
                stacklevel=1,
            )
        self.notes = list(data.notes)
        has_rare_class = task.class_count and task.majority_fraction >= _RARE_CLASS_MAJORITY
        keeps_error = stored and RunDirectory(inputs.output_directory).read_manifest()["goal"]["lead"] == "error"
        if inputs.has_default_objectives and has_rare_class and not keeps_error:
            self.default_metric = "balanced_error"
            self.notes.append(
                f"One class has {task.majority_fraction:.1%} of the training rows, so models are ranked by "
                f"{self.default_metric}; --objectives error,params undoes that."
            )

    @property
    def space(self) -> Encoding:
        return self._encoding

    def build_manifest(self) -> Manifest:
        return self._manifest

    def get_identity(self, manifest: Manifest, settings: Mapping[str, object]) -> dict[str, object]:
        inputs, target = manifest["preprocessing"]["inputs"], manifest["preprocessing"]["target"]
        ignored_names = sorted(name for name, reason in inputs.get("dropped", {}).items() if reason == "ignored")
        return {
            "the target": target["name"],
            "the task": target["task"],
            **settings,
            **{key: None for key in ("data.group", "data.order_by") if str(settings.get(key)).lower() == "none"},
            **{f"the detected {key}": name for key, name in manifest.get("split", {}).get("automatic", {}).items()},
            **manifest["goal"],
            "parallel": manifest["parallel"],
            **dict(flatten_json({**manifest["encoding"], "profile": None}, "encoding.")),
            "encoding.description": None,
            "the list of ignored columns": ignored_names,
            "the count of damped columns": inputs.get("damped", 0),
            "the data's list of columns": inputs.get("layouts", [None])[0],
        }

    def create_evaluator(self, context: WorkerContext) -> Evaluator:
        from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
        from neuroevo.problems.tabular_evaluator import TabularEvaluator

        if isinstance(self._encoding, TabularEncoding):
            return TabularEvaluator(self.task, self._encoding, context)
        return SupervisedEvaluator(self.task, self._encoding, context)

    def create_genome(self, layers: LayerConfigs, genes: Mapping[str, object]) -> Genome:
        return self._encoding.create_genome(layers, genes)  # type: ignore[attr-defined]

    def create_trainer(self, name: str, settings: Mapping[str, object], stage_kind: TrainingStage) -> Trainer:
        return make_trainer(name, settings, self._encoding, self.task, stage_kind)

    def resolve_metrics(self, names: Iterable[str]) -> Metrics:
        metrics = {name: resolve_entry("objective", name) for name in names if name not in NETWORK_PROPERTIES}
        for name in metrics.keys() & (REGRESSION_METRICS if self.task.class_count else CLASSIFICATION_METRICS):
            expected, actual = ("regression", "classes") if self.task.class_count else ("classes", "a quantity")
            raise InputError(f"The objective {name!r} is for {expected}, and this target is {actual}. See --task.")
        return metrics

    def create_cross_validation_config(
        self, fold_count: int, objectives: ObjectiveSet, population_size: int
    ) -> CrossValidationConfig | None:
        row_count = len(self.split_indices["val"])
        if self.has_images or row_count > MAX_VALIDATION_ROW_COUNT or not self.task.can_cross_validate(fold_count):
            return None
        is_fraction = bool(self.task.class_count) and objectives.primary.endswith("error")
        return CrossValidationConfig(fold_count, row_count, is_fraction, population_size)

    def complete_objectives(self, objectives: ObjectiveSet) -> ObjectiveSet:
        """Add the target names. Warn of a split with one class: it cannot tell a classifier from a constant."""
        task = self.task
        for split, label in (("val", "validation"), ("test", "test")):
            if task.class_count and split in task.splits and (y := task.splits[split].y).min() == y.max():
                message = f"All {len(y):,} {label} rows have the same class"
                if split == "val" and "auc_error" in objectives.required_names and not self._is_resumed:
                    raise InputError(
                        f"{message}, so auc_error is undefined. Add rows or groups of the other classes, "
                        "or choose another objective."
                    )
                warnings.warn(f"{message}, so their scores say nothing about the other classes.", stacklevel=1)
        return replace(objectives, target_names=task.target_names)

    def check_front(
        self, front: Sequence[CompletedTrial], test_scores: Mapping[int, TestScores], objectives: ObjectiveSet
    ) -> str | None:
        return check_baseline(front, test_scores, objectives, self.task)

    def _create_table_config(self, stored_config: Manifest) -> dict[str, object]:
        """Return the profile and the class count. A resumed run keeps its profile, which its genomes refer to."""
        if self.has_images:
            raise InputError("its networks take the columns of a table, and this data is images.")
        profile = stored_config.get("profile")
        if not profile or tuple(profile["widths"]) != self.task.column_widths:
            profile = TableProfile.fit(self.task).model_dump()
        return {"profile": profile, "classes": self.task.class_count}

    def _select_encoding_name(self, inputs: ProblemInputs, stored_config: Manifest) -> str:
        if inputs.encoding_name != "auto":
            return inputs.encoding_name
        if inputs.get_layers is None:
            if self.has_images:
                return "cnn"
            is_tabular = inputs.is_gradient_search and "norm" not in inputs.genes
            return "tabular" if is_tabular and stored_config.get("family", "tabular") == "tabular" else "mlp"
        layers = inputs.get_layers(self.has_images)
        return "cnn" if any(isinstance(layer, dict) and "kernel" in layer for layer in layers) else "mlp"


def read_stored_data(path: Path) -> StoredData | None:
    """Return how the run in the directory `path` prepared its data, or None if there is no supervised run."""
    from neuroevo.data.prepare import StoredData
    from neuroevo.data.preprocessing import Preprocessing
    from neuroevo.data.splitter import SplitRecord

    directory = RunDirectory(path)
    if not directory.has_manifest or (manifest := directory.read_manifest())["problem"] != SupervisedProblem.kind:
        return None
    return StoredData(
        settings=DataConfig.parse(manifest["settings"]["data"]),
        row_indices=directory.read_split_indices(),
        preprocessing=Preprocessing.parse(manifest["preprocessing"]),
        split_record=SplitRecord.parse(manifest["split"]) if "split" in manifest else None,
        standardizes_error="targets" in manifest["goal"],
    )
