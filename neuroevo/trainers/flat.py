"""Shared code of the trainers that optimize one flat weight vector, and can pause and resume."""

from typing import ClassVar, Protocol

import torch
from torch import Tensor

from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.kernels.objective import FlatObjective
from neuroevo.kernels.state_dict import StateDict, Stateful, flatten_state
from neuroevo.trainers.base import BaseTrainer, TrainerConfig
from neuroevo.trainers.budget import BudgetTracker
from neuroevo.trainers.evaluator import NetworkEvaluator
from neuroevo.trainers.interfaces import TaskInfo
from neuroevo.trainers.reevaluation import Reevaluator

_MAX_STATE_BYTES = 2**28  # Storing and transferring a larger state costs more than a pause saves.
#: Seconds on a reference core: one floating-point operation, and the overhead of a step.
SECONDS_PER_FLOP, SECONDS_PER_STEP = 1e-11, 2e-4


class SizeLimitedConfig(Protocol):
    """The settings of a method that may limit the size of the network."""

    @property
    def max_weight_count(self) -> int | None:
        """The largest supported number of weights; None if there is no limit."""


class FlatTrainer(BaseTrainer):
    """The base of trainers that optimize one flat weight vector, whose length their settings may limit."""

    large_network_methods: ClassVar[str]  #: The methods to suggest for a network above that limit.
    settings: SizeLimitedConfig  #: The validated settings, which the subclass assigns.

    def __init__(self, config: TrainerConfig, encoding: Encoding, task_info: TaskInfo) -> None:
        self.name, self.encoding = config.name, encoding

    def check_genome(self, genome: Genome) -> str | None:
        """Return an error message if the network has more than `settings.max_weight_count` weights."""
        weight_count, max_weight_count = self.encoding.cost(genome)["params"], self.settings.max_weight_count
        if max_weight_count is None or weight_count <= max_weight_count:
            return None
        return (
            f"{self.name} takes at most {max_weight_count:,} weights, and the network has {weight_count:,}. "
            f"Use {self.large_network_methods}."
        )


def create_reevaluator(
    evaluator: NetworkEvaluator, objective: FlatObjective, tracker: BudgetTracker, state: StateDict | None = None
) -> Reevaluator[Tensor] | None:
    """Return a `Reevaluator` of weight vectors that starts from `objective.weights`; None without a user's score."""

    def evaluate_candidates(candidates: list[Tensor], deadline: float) -> list[float]:
        return evaluator.create_scorer(objective, None, objective.weights.dtype, deadline)(
            torch.stack(candidates)
        ).tolist()

    if not evaluator.has_score_function:
        return None
    return Reevaluator(evaluator.noise_status, tracker, evaluate_candidates, objective.weights.clone(), state)


def should_pause(optimizer: Stateful, tracker: BudgetTracker) -> bool:
    """Return whether a pause is due and the optimizer's tensors are small enough to store."""
    if not tracker.may_pause():
        return False
    return sum(value.nbytes for value in vars(optimizer).values() if isinstance(value, Tensor)) <= _MAX_STATE_BYTES


def create_paused_state(optimizer: Stateful, **extra_state: object) -> dict[str, Tensor]:
    """Return the checkpoint tensors from which the next trial resumes `optimizer`."""
    return flatten_state({"method": optimizer.state_dict(), **extra_state})


def is_checkpoint_step(step: int) -> bool:
    """Return whether to validate after `step`: true for steps 1 to 8, then for four steps in each doubling.

    Early steps change the weights most, and each checkpoint costs a pass over the validation rows.
    """
    return step % (1 << max(0, step.bit_length() - 3)) == 0
