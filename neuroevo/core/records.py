"""Immutable records that strategies, stages, workers and the journal exchange. storage/schema.py stores them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

#: JSON data that only its encoding interprets. Operators return new genomes and never modify one.
Genome = Mapping[str, Any]
Purpose = Literal["new", "promoted", "finishing", "cross-validation", "teacher", "ensemble", "evolve", "train", "prune"]
DEFAULT_METRIC = "error"
#: Metrics of a tabular network: a low-variance loss on the validation split, and the same loss on training rows.
SMOOTH_LOSS, TRAINING_LOSS = "smooth_loss", "training_loss"
REPEATED_LOSS = "repeated_loss"  #: The loss on a table's repeated training rows, if there are many.
_OVERFIT_RATIO = 0.75  # Of the loss on training rows to that on validation rows.


def get_genome_key(genome: Genome) -> str:
    """Return a hashable key that is equal for equal genomes."""
    return json.dumps(genome, sort_keys=True)


@dataclass(frozen=True)
class Proposal:
    """A genome that a strategy proposes for evaluation."""

    genome: Genome
    parents: tuple[int, ...] = ()  #: Ids of the trials that it derives from. It inherits the first one's weights.
    predicted_loss: float | None = None  #: A surrogate's prediction of the loss, on any monotonic scale.


@dataclass(frozen=True)
class Trial:
    """One period of training, or one evaluation, of a candidate. A promoted candidate has several trials."""

    id: int
    candidate_id: int  #: The id of this genome's first trial.
    genome: Genome
    architecture: str  #: The genome's description, for display.
    cost: Mapping[str, float]  #: The objectives that are known without training.
    purpose: Purpose = "new"
    rung: int = 0  #: The number of times that ASHA has promoted the candidate.
    warm_start_id: int | None = None  #: The id of the trial whose weights initialize this one.
    parents: tuple[int, ...] = ()
    is_sparse: bool = False  #: Whether weights that are zero must remain zero.
    sparsity: float | None = None  #: The fraction of connections to prune.
    alternative_index: int | None = None  #: An index into the Pareto front that is stored in the warm-start checkpoint.
    fold_count: int = 0  #: The number of cross-validation folds, or 0 for none.
    predicted_loss: float | None = None  #: Copied from the proposal.
    #: The trials whose predictions this one uses: the model that it is distilled from, or an ensemble's candidates.
    teacher_ids: tuple[int, ...] = ()

    @property
    def is_new_candidate(self) -> bool:
        """Whether it is the first trial of a candidate that counts toward an evaluation budget."""
        return self.purpose in ("new", "teacher")

    @property
    def required_checkpoint_ids(self) -> tuple[int, ...]:
        """The ids of the trials whose weights it needs."""
        return self.teacher_ids if self.warm_start_id is None else (self.warm_start_id, *self.teacher_ids)


@dataclass(frozen=True)
class Usage:
    """The resources that training has consumed."""

    steps: int = 0  #: Gradient steps, or generations.
    evaluation_count: int = 0  #: Evaluations of the objective.
    seconds: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.steps + other.steps, self.evaluation_count + other.evaluation_count, self.seconds + other.seconds
        )


@dataclass(frozen=True)
class Quota:
    """An upper limit for each field of Usage. None is unlimited."""

    steps: int | None = None
    evaluation_count: int | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class TrialBudget:
    """The budget of a training that may span several jobs, and how much of it the earlier jobs used."""

    quota: Quota = Quota()
    spent: Usage = Usage()
    pause_after: int | Literal["by time"] | None = None  #: The step count after which it may checkpoint and return.
    resumes: bool = False  #: Whether it restores the optimizer state of the warm-start checkpoint.


@dataclass(frozen=True)
class Job:
    """Trials that train together on one worker."""

    trials: tuple[Trial, ...]
    steps: int | None  #: None trains until the deadline.
    step_seconds: float  #: The trainer's estimate of the seconds per step on a reference core.
    deadline: float | None = None  #: The time on the run's clock, in seconds, by which the job must end.
    stage_index: int = 0  #: The stage's index in the pipeline.
    budget: TrialBudget | None = None

    @property
    def id(self) -> int:
        """The id of the first trial."""
        return self.trials[0].id

    def get_completed_trials(self, results: Sequence["TrialResult"]) -> list["CompletedTrial"]:
        """Pair each successful result with its trial."""
        trials = {trial.id: trial for trial in self.trials}
        return [
            CompletedTrial(result.update_trial(trials[result.trial_id]), result)
            for result in results
            if result.failure is None
        ]


@dataclass(frozen=True)
class TrialResult:
    """The metrics or the failure of one trial, and the resources that it used."""

    trial_id: int  #: The trial's id.
    metrics: Mapping[str, float] = field(default_factory=dict)  #: On the validation split. All are finite.
    failure: str | None = None  #: A one-line reason, or None if the trial succeeded.
    steps: int = 0
    seconds: float = 0.0  #: This trial's fraction of its job's duration.
    scoring_seconds: float = 0.0  #: The part of `seconds` that one pass over the validation split took.
    device: str | None = None
    precision: str | None = None
    evaluation_count: int = 0  #: Evaluations of the objective.
    paused: bool = False  #: Whether training can continue from the state that is stored with the weights.
    alternative_count: int = 0  #: The size of the Pareto front in that state, for a multi-objective optimizer.
    cross_validation_loss: float | None = None  #: The out-of-fold loss on the training split.
    architecture: str | None = None  #: Set if the trainer changed it; `metrics` then has the new costs.
    supersedes: bool = False  #: Whether it re-evaluated a noisy score, so that no earlier trial may be on the front.
    traceback: str | None = None  #: Of the exception that caused `failure`, if one did.
    #: The key of the loss in `metrics`. The driver sets it to `ObjectiveSet.primary` when it records the result.
    primary_metric: str = DEFAULT_METRIC
    genome: Genome | None = None  #: Set if the worker determined it, as for an ensemble; `metrics` then has the costs.
    column_importances: str | None = None  #: One digit for each column of a table, from 0 to 9.

    @property
    def is_overfit(self) -> bool:
        """Whether the network is known to fit its training rows much better than the validation rows."""
        return self.metrics.get(TRAINING_LOSS, math.inf) < _OVERFIT_RATIO * self.metrics.get(SMOOTH_LOSS, 0)

    def update_trial(self, trial: Trial) -> Trial:
        """Return `trial` with the genome of this result, if it has one."""
        return trial if self.genome is None else replace(trial, genome=self.genome)


@dataclass(frozen=True)
class CompletedTrial:
    """A successful trial with its result."""

    trial: Trial
    result: TrialResult

    @property
    def id(self) -> int:
        """The trial's id."""
        return self.trial.id

    @property
    def loss(self) -> float:
        """The value of the primary objective, by which trials are ranked."""
        return self.result.metrics[self.result.primary_metric]

    @property
    def smooth_loss(self) -> float:
        """A loss that ranks trials with less noise than `loss`, if the trial has one."""
        return self.result.metrics.get(SMOOTH_LOSS, self.loss)

    @property
    def architecture(self) -> str:
        """The description of the network after training."""
        return self.result.architecture or self.trial.architecture

    @cached_property
    def values(self) -> Mapping[str, float]:
        """The costs and the metrics by name. A measured value overrides a cost of the same name."""
        return {**self.trial.cost, **self.result.metrics}
