"""What a trainer receives and returns on a worker: the request, the output, and access to data and metrics."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, Protocol, TypeGuard

import torch
from torch import Tensor, nn

from neuroevo.core.records import SMOOTH_LOSS, Genome
from neuroevo.data.task import SupervisedTask
from neuroevo.kernels.device_data import DeviceData
from neuroevo.kernels.objective import FlatObjective
from neuroevo.kernels.state_dict import StateDict
from neuroevo.trainers.budget import BudgetTracker

if TYPE_CHECKING:
    from neuroevo.kernels.scoring.scorers import Scorer
    from neuroevo.trainers.reevaluation import NoiseStatus


class DynamicModule(Protocol):
    """A module whose structure is part of its state dict, so that its genome does not give its size."""

    def get_costs(self) -> Mapping[str, float]:
        """Return the current `params` and `flops`."""

    def describe(self) -> str:
        """Return the current architecture as one line."""

    def state_dict(self) -> Mapping[str, Tensor]:
        """Return the weights and the structure, which `load_state_dict` restores together."""


def is_dynamic_module(module: object) -> TypeGuard[DynamicModule]:
    """Return whether the class of `module` defines the methods of `DynamicModule`."""
    return hasattr(type(module), "get_costs") and hasattr(type(module), "describe")


class BatchSource(Protocol):
    """Training examples that are addressed by index."""

    def sample_batch_indices(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the row indices of each batch, without end."""

    def get_batch(self, indices: Tensor, augment: str) -> tuple[Tensor, Tensor]:
        """Return the augmented inputs and the targets of the rows at `indices`."""


@dataclass(frozen=True)
class TrainingRequest:
    """The modules that a trainer is to train, and its budget."""

    modules: list[nn.Module]
    genomes: list[Genome]
    budget_tracker: BudgetTracker
    seed: int
    state: StateDict | None = None  #: The trainer's state from the trial that paused.
    is_sparse: bool = False  #: Whether connections that are zero must stay zero.
    sparsity: float | None = None  #: The fraction of connections to prune.
    alternative_index: int | None = None  #: The index of the individual to take from the Pareto front in `state`.
    is_final: bool = False  #: Whether this is final training, as opposed to the evaluation of a candidate.


@dataclass
class TrainingOutput:
    """A trainer's result for one module: the checkpoint with the lowest loss so far."""

    precision: str
    loss: float = math.inf
    scores: Mapping[str, float] = field(default_factory=dict)
    cross_validation_loss: float | None = None  #: The loss over all folds, in a cross-validation job.
    weights: dict[str, Tensor] | None = None
    scoring_seconds: float = 0.0  #: The duration of the last validation pass.
    step_count: int | None = None  #: None if it equals the `BudgetTracker`'s count.
    paused: bool = False  #: Whether a later trial is to resume from `state`.
    supersedes: bool = False  #: Whether this unbiased estimate of a noisy score replaces earlier results.
    alternative_count: int = 0  #: The number of further Pareto-optimal weight vectors in `state`.
    architecture: str | None = None  #: The description of a `DynamicModule`.
    state: dict[str, Tensor] = field(default_factory=dict)  #: Tensors to store with the weights.
    genome: Genome | None = None  #: Set if the worker determined it.
    column_importances: str | None = None

    def evaluate_checkpoint(self, evaluator: "NetworkEvaluator", module: nn.Module) -> None:
        """Score `module` on the validation split, and keep its weights if they are the best so far."""
        start_time = time.monotonic()
        scores = evaluator.compute_metrics(module, "val")
        self.scoring_seconds = time.monotonic() - start_time
        self.update_best(scores, module)

    def update_best(self, scores: Mapping[str, float], module: nn.Module) -> None:
        """Keep a copy of the weights if all `scores` are finite and the loss is the lowest so far.

        The loss is the first score. If that is an error rate, which is noisy, a smooth loss takes precedence.
        """
        name = next(iter(scores))
        loss = scores.get(SMOOTH_LOSS, scores[name]) if name in ("error", "balanced_error") else scores[name]
        if loss < self.loss and all(map(math.isfinite, scores.values())):
            self.loss, self.scores = loss, scores
            self.weights = {name: value.clone() for name, value in module.state_dict().items()}
            if is_dynamic_module(module):
                self.scores, self.architecture = {**scores, **module.get_costs()}, module.describe()


class NetworkEvaluator(ABC):
    """A trainer's access to the problem: batches, metrics, the flat objective and population scoring.

    A problem overrides what it supports. The driver rejects a trainer that needs more, before any job runs.
    """

    device: torch.device
    precision: str  #: The requested training precision, or "auto".
    has_several_lineages: bool  #: Whether a stage passes on a front whose members are fine-tuned separately.
    validation_row_count: int  #: The number of rows in one validation pass.
    primary_metric = "error"  #: The name of the metric that selects checkpoints.
    has_validation_split = True  #: Whether metrics are on held-out rows, so that later weights may score worse.
    has_score_function = False  #: Whether the metric is a user's function, whose calls count toward the budget.
    has_regression_targets = False  #: Whether `task` exists and is a regression.
    has_bfloat16 = False  #: Whether the device computes in bfloat16 natively.
    microbatch_count = 1  #: The number of microbatches in a batch. It increases after an out-of-memory error.
    last_error: Exception | None = None  #: From a user's score; it is raised if no individual has a score.
    noise_status: "NoiseStatus"  #: Assigned only if there is a user's score.
    start_score: float | None = None  #: The user's score of the weights that the trial starts from, if it is known.

    @abstractmethod
    def compute_metrics(self, module: nn.Module, split: str) -> dict[str, float]:
        """Return the metrics of `module` on `split`, the loss first."""

    @property
    def task(self) -> SupervisedTask:
        """The labeled splits."""
        self._raise_unsupported("labeled splits")

    def get_inputs(self, split: str) -> DeviceData:
        """Return the inputs of `split` on the device."""
        self._raise_unsupported("labeled splits")

    def sample_batch_indices(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the training row indices of each batch, without end."""
        self._raise_unsupported("training batches")

    def get_batch(self, indices: Tensor, augment: str) -> tuple[Tensor, Tensor]:
        """Return the augmented inputs and the targets of the training rows at `indices`."""
        self._raise_unsupported("training batches")

    def select_batch_source(self, genome: Genome) -> BatchSource:
        """Return the examples from which the gradient loop trains the network of `genome`."""
        return self

    def iterate_batches(self, batch_size: int, augment: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield training batches of (inputs, targets), without end."""
        return (self.get_batch(indices, augment) for indices in self.sample_batch_indices(batch_size))

    def create_objective(self, request: TrainingRequest, loss: str | None = None) -> FlatObjective:
        """Return the training loss of the request's first module as a function of one weight vector."""
        self._raise_unsupported("flat objective")

    def create_scorer(
        self, objective: FlatObjective, rows: Tensor | None, dtype: torch.dtype, deadline: float
    ) -> "Scorer":
        """Return a function from a population of weight vectors to their losses on `rows`, or on all rows."""
        from neuroevo.kernels.scoring.scorers import create_scorer  # Imports numba, which a search does not need.

        return create_scorer(objective, rows, dtype)

    def score_state_dicts(self, state_dicts: Sequence[Mapping[str, Tensor]], deadline: float) -> list[float]:
        """Return the user's score of each individual in a population of `DynamicModule`s, up to `deadline`."""
        self._raise_unsupported("score function")

    def _raise_unsupported(self, feature: str) -> NoReturn:
        raise TypeError(f"{type(self).__name__} has no {feature}.")
