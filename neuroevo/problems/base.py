"""The `Problem` interface: all that depends on what a run optimizes. The driver imports it without torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from neuroevo.core.errors import InputError
from neuroevo.core.evaluation import Evaluator, TestScores, WorkerPool
from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome
from neuroevo.core.registry_entry import TrainingStage
from neuroevo.data.config import DataConfig
from neuroevo.data.metrics import error
from neuroevo.data.task import DIAGNOSTIC_SAMPLE_SIZES

if TYPE_CHECKING:
    import numpy as np

    from neuroevo.stages.cross_validation import CrossValidationConfig
    from neuroevo.trainers.interfaces import Trainer, TrainFunction

#: The JSON contents of run.json, or a part of them.
type Manifest = Mapping[str, Any]
#: Functions of (predictions, targets, module), by name. The first is the loss, which selects checkpoints.
type Metrics = Mapping[str, Callable[..., float]]
type LayerConfigs = Sequence[int | dict[str, object]]

_GRADIENT_COST = 4  # The cost of one row's input gradient, in forward passes.


@dataclass(frozen=True)
class ProblemInputs:
    """The parts of a launch's arguments and pipeline that define its problem."""

    source: object  #: A path, a DataFrame or arrays; None if the pipeline has no data.
    test_source: object
    data_config: DataConfig
    output_directory: Path  #: If it holds this run already, the problem must match what is stored there.
    first_stage: Manifest  #: The settings of the first stage.
    encoding_name: str = "auto"
    genes: Mapping[str, object] = field(default_factory=dict)  #: Overrides of the encoding's genes.
    #: Returns the layers of a fixed network, given whether the data is images. None if the layers are searched.
    get_layers: Callable[[bool], LayerConfigs] | None = None
    #: Whether the pipeline is one search that trains by gradients, which the tabular encoding is made for.
    is_gradient_search: bool = False
    has_default_objectives: bool = False  #: Whether there are search stages, and none lists its objectives.

    def require_source(self) -> object:
        """Return the data source, or raise InputError if there is none."""
        if (source := self.data_config.source if self.source is None else self.source) is None:
            raise InputError('There is no data. Give --data, or put source = "FILE" under [data] in the pipeline.')
        return source


@dataclass(frozen=True)
class ExecutionDefaults:
    """How the jobs of a problem are scheduled."""

    #: Torch's threads. Their count changes the last bits of sums, so a run that must be repeatable uses one.
    #: "all if timed" uses all of them only in an in-process run with a time budget.
    threads: Literal["one", "all", "all if timed"] = "one"
    #: Whether jobs run one at a time on the driver, without a timeout, and use the workers as a `WorkerPool`.
    runs_on_driver: bool = False
    parallel_reduction: int = 0  #: Subtracted from the default number of outstanding jobs.
    is_cpu_bound: bool = False  #: Whether a search is limited by the host's work per candidate, even on a GPU.


@dataclass(frozen=True)
class WorkerContext:
    """The settings of a launch that an evaluator needs besides its problem."""

    train_functions: Mapping[int, TrainFunction]  #: By stage index.
    seed: int
    device: str
    precision: str = "auto"
    thread_count: int | None = 1  #: None leaves torch's own count.
    metrics: Metrics = field(default_factory=lambda: {"error": error})
    required_metric_names: Sequence[str] = ()  #: What a user's function must return, the loss first.
    latency_batch: int | None = None  #: None if latency is not measured.
    has_several_lineages: bool = False  #: Whether a stage passes on a front of weight vectors.
    worker_pool: WorkerPool | None = None  #: Only on the driver; see `ExecutionDefaults.runs_on_driver`.


class Problem(Protocol):
    """What a run optimizes. It is created on the driver, and sent once to each worker.

    A kind of problem subclasses this, overrides the defaults that do not apply, and has an entry in the registry's
    "problem" table. A stored run has no `Problem`; its `ResultView` reads it.
    """

    kind: ClassVar[str]  #: The name of its registry entry.
    defaults: ExecutionDefaults = ExecutionDefaults()
    notes: Sequence[str] = ()  #: Messages about how the data was read.
    split_indices: Mapping[str, np.ndarray] = {}  #: The data's row indices, by split; empty without splits.
    has_images: bool = False
    training_row_count: int = 0  #: Converts a search stage's `epochs` to steps.
    teacher_fold_count: int = 0  #: The folds on which a table search cross-validates each teacher.
    default_metric: str = "error"  #: What a search minimizes unless it lists its objectives.
    reported_metrics: Sequence[str] = ()  #: Shown in the front besides the objectives.
    calls_per_fine_tuner: int = 0  #: Evaluations to reserve for each fine-tuning stage.
    has_user_pipeline: bool = True  #: Whether the user wrote the stages, so that messages may name stage indices.
    requires_training: bool = False  #: Whether a run fails if its time budget ends before any network is trained.
    #: Converts a stored genome to the form that the user's code takes. A `Run` keeps it, so it must not hold the data.
    genome_decoder: Callable[[Genome], Genome] = dict
    #: Raised in place of the generic message if only the data digest differs from the stored run's.
    digest_mismatch_message: ClassVar[str | None] = None

    @property
    def space(self) -> SearchSpace:
        """The genomes that the stages work on."""

    def build_manifest(self) -> Manifest:
        """Return the entries of run.json that describe this problem."""

    def get_identity(self, manifest: Manifest, settings: Mapping[str, object]) -> dict[str, object]:
        """Return what must be equal to resume the run of `manifest`, keyed by a phrase for error messages.

        `settings` has the manifest's pipeline settings by dotted path, and belongs in the result.
        """

    def create_evaluator(self, context: WorkerContext) -> Evaluator:
        """Return the worker side of this problem. It is called once in each process that runs jobs."""

    def create_genome(self, layers: LayerConfigs, genes: Mapping[str, object]) -> Genome:
        """Return the genome that a stage specifies. By default the space has only the empty genome."""
        return {}

    def create_trainer(self, name: str, settings: Mapping[str, object], stage_kind: TrainingStage) -> Trainer:
        """Return the trainer registered as `name` for a stage of `stage_kind`, or raise InputError."""
        raise InputError(f"The method {name!r} does not apply to a {self.kind} problem.")

    def resolve_metrics(self, names: Iterable[str]) -> Metrics:
        """Return the metrics that a search stage computes for the objectives `names`, or raise InputError."""
        raise InputError(f"A search stage does not apply to a {self.kind} problem.")

    def create_cross_validation_config(
        self, fold_count: int, objectives: ObjectiveSet, population_size: int
    ) -> CrossValidationConfig | None:
        """Return how a search cross-validates its finalists, or None if it should not."""
        return None

    def complete_objectives(self, objectives: ObjectiveSet) -> ObjectiveSet:
        """Return the pipeline's objectives with what this problem adds; raise InputError if one is undefined."""
        return objectives

    def check_front(
        self, front: Sequence[CompletedTrial], test_scores: Mapping[int, TestScores], objectives: ObjectiveSet
    ) -> str | None:
        """Return a warning to store with the run if its final, non-empty front is poor."""
        return None

    def summarize_front(self, front: Sequence[CompletedTrial], test_scores: Mapping[int, TestScores]) -> str | None:
        """Return a message to log at the end of the run."""
        return None


def get_test_cost_ratio(problem: Problem) -> float:
    """Return the cost of a model's test scoring and diagnostics, divided by that of one validation pass."""
    if "test" not in problem.split_indices:
        return 0
    row_count = len(problem.split_indices["test"])
    diagnosed_row_count = min(row_count, DIAGNOSTIC_SAMPLE_SIZES[problem.has_images])
    return (row_count + _GRADIENT_COST * diagnosed_row_count) / len(problem.split_indices["val"])


def get_source_location(source: object) -> str | None:
    """Return where a report can read the data again, or None for data in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(source)) else str(source)


def flatten_json(value: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield (dotted path, value) for each leaf of nested objects and lists of objects."""
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(child, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
