"""The protocols between strategies, encodings, trainers, stages and the run loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import Tensor, nn

    from neuroevo.core.records import CompletedTrial, Genome, Job, TrialResult


class SearchSpace(Protocol):
    """The operations on genomes that a strategy needs. None of them modifies its arguments."""

    def get_initial_genomes(self) -> Sequence[Genome]:
        """Return predefined genomes of various sizes to evaluate first. There may be none."""

    def sample(self, rng: Generator) -> Genome:
        """Return a random genome."""

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a mutated copy of `genome`."""

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return one child of two parents."""

    def cost(self, genome: Genome) -> Mapping[str, float]:
        """Return the objectives that are known without training."""

    def features(self, genome: Genome) -> Sequence[float]:
        """Return a fixed-length vector for a surrogate. Unrelated genomes should be at a distance of about 1."""

    def describe(self, genome: Genome) -> str:
        """Return a one-line description of `genome`, for display."""


class TeacherSpace(SearchSpace, Protocol):
    """A search space that also has teachers: wide networks whose ensemble the other networks learn from."""

    def get_teacher_genomes(self) -> list[list[Genome]]:
        """Return each first teacher at several scales, from the narrowest to the widest."""

    def convert_to_teacher(self, genome: Genome) -> Genome:
        """Return `genome` with the genes that every teacher has."""

    def mutate_teacher(self, genome: Genome, result: TrialResult | None, rng: Generator) -> Genome:
        """Return a mutant of a teacher, aimed by its `result` if it has one."""

    def create_students(self, teacher: Genome, result: TrialResult, rng: Generator) -> list[Genome]:
        """Return pruned copies of `teacher`, in order of decreasing size."""


class Encoding(SearchSpace, Protocol):
    """A search space whose genomes can be built into torch modules."""

    outputs: int  #: The number of output units.

    def get_layer_specs(self, genome: Genome) -> Sequence[Any]:
        """Return a `LayerSpec` for each layer, from which a trainer estimates the time of a step."""

    def build_module(self, genome: Genome) -> nn.Module:
        """Return a new network, initialized from torch's global random generator."""

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Copy into `child` those of its parent's `weights` whose layers are compatible."""


class JobPlanner(Protocol):
    """The methods of a trainer that stages call to plan jobs. They run on the driver, without torch."""

    is_one_shot: bool  #: Whether training is a single step that cannot be interrupted or continued.

    @property
    def proposal_batch_size(self) -> int:
        """The number of candidates to propose at a time, so that packs can be filled."""

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        """Estimate the seconds of one step of these genomes, trained together, on a reference core."""

    def group_genomes(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Return groups of indices into `genomes`: packs that train faster together than separately."""

    def check_genome(self, genome: Genome) -> str | None:
        """Return the reason why the trainer does not support `genome`, or None if it does."""

    def get_default_step_count(self, genome: Genome) -> int:
        """Return the number of training steps to use when no budget sets it."""


class Stage(Protocol):
    """The planner of one pipeline stage. Only `record_submission`, `tell` and `extend_budget` change its state."""

    def ask(self, clock: float, first_id: int) -> list[Job]:
        """Return new jobs, with trial ids from `first_id`. No jobs, while none is pending, ends the stage."""

    def record_submission(self, job: Job) -> None:
        """Record that a job from `ask` is in the journal."""

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Record a job's results."""

    def extend_budget(self, clock: float) -> bool:
        """Prepare to continue with a larger budget. Return whether this stage can use it."""

    def get_required_checkpoints(self) -> set[int]:
        """Return the ids of the trials whose weights must be kept."""

    def get_outputs(self) -> list[CompletedTrial]:
        """Return the models that the next stage receives."""


class Planner(Protocol):
    """The source of jobs for the run loop. Replaying `record_submission`, `tell` and `extend_budget` restores it."""

    def ask(self, clock: float) -> list[Job]:
        """Return new jobs. No jobs, while none is pending, ends the loop."""

    def record_submission(self, job: Job, clock: float) -> None:
        """Record that a job from `ask` is in the journal."""

    def extend_budget(self, clock: float) -> None:
        """Reopen a finished run whose budget was increased."""

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Record a job's results. There are none if its deadline passed before it started."""

    def get_required_checkpoints(self) -> set[int]:
        """Return the ids of the trials whose weights must be kept."""
