"""The base of trainers that fit a network in one step, and their cost constants. This module imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field, field_validator

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.data.task import SupervisedTask
from neuroevo.trainers.base import BaseTrainer, TrainerConfig
from neuroevo.trainers.interfaces import TaskInfo

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest

#: Seconds on a reference core: the overhead of a fit, one floating-point operation, and one element-wise operation.
#: The reference core is a nominal CPU core. `TimeBudget` scales its estimates by the measured speed of the workers.
SECONDS_PER_FIT, SECONDS_PER_FLOP, SECONDS_PER_ELEMENT = 3e-3, 1.5e-11, 1.5e-9


class OneShotTrainer[C: Schema, E](BaseTrainer, ABC):
    """A trainer whose single step is the complete fit. It accepts only the networks of `encoding_type`."""

    is_one_shot = True
    config_type: type[C]
    encoding_type: type[E]

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        if not (isinstance(encoding, self.encoding_type) and isinstance(task_info, SupervisedTask)):
            raise InputError(f"{config.name} fits only the networks of its own encoding. docs/field.md lists them.")
        self.settings: C = self.config_type.parse(config.settings)
        self.encoding: E = encoding
        self.task = task_info

    @abstractmethod
    def estimate_fit_seconds(self, genome: Genome) -> float:
        """Return the estimated duration of `fit_module` on a reference core."""

    @abstractmethod
    def fit_module(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
        """Fit the request's module in place.

        Import torch inside this method, because the driver process imports the class to estimate durations.
        """

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Return the estimated duration of the fit, including its overhead."""
        return SECONDS_PER_FIT + self.estimate_fit_seconds(genomes[0])

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Fit the request's module, and score it on the validation split."""
        from neuroevo.trainers.evaluator import TrainingOutput

        self.fit_module(evaluator, request)
        request.budget_tracker.step_count = 1
        output = TrainingOutput("float32")
        output.evaluate_checkpoint(evaluator, request.modules[0])
        return [output]


class InnerSearchConfig(Schema):
    """The optional optimizer that tunes the parameters for which a one-shot trainer has no closed form."""

    optimizer: str | None = None
    population: int = Field(default=12, ge=2, le=10_000)
    generations: int = Field(default=15, ge=1)

    @field_validator("optimizer")
    @classmethod
    def _validate_optimizer(cls, name: str | None) -> str | None:
        if name is not None and name not in REGISTRY["optimizer"]:
            raise make_unknown_name_error("optimizer", name, REGISTRY["optimizer"])
        return name

    @property
    def evaluation_count(self) -> int:
        """The number of candidates that the inner search evaluates."""
        return self.population * self.generations if self.optimizer else 0


def estimate_ridge_seconds(row_count: int, feature_count: int, pass_count: float = 1) -> float:
    """Return the estimated duration of `pass_count` ridge regressions, each in the smaller of primal and dual form."""
    gram_size = min(row_count, feature_count)
    flop_count = row_count * feature_count * gram_size + gram_size**3 / 3
    return pass_count * (2 * SECONDS_PER_FLOP * flop_count + 3 * SECONDS_PER_ELEMENT * row_count * feature_count)
