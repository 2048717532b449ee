"""Filters a search's proposals before training: rejects duplicate, infeasible and unaffordable genomes."""

from functools import cached_property
from itertools import islice

from neuroevo.core.interfaces import JobPlanner, SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import Genome, get_genome_key
from neuroevo.core.seeds import create_rng
from neuroevo.stages.time_budget import TimeBudget
from neuroevo.strategies.sampling import sample_proposals

MAX_PARAMETER_COUNT = 50_000_000
# Step times up to this multiple of the fastest network's always pass, so even the shortest budget has candidates.
_ALWAYS_AFFORDABLE_RATIO = 2.5
_MAX_EXAMPLE_COUNT = 100


class FeasibilityFilter:
    """Decides whether a search may train a genome, from what is known without training it."""

    def __init__(
        self,
        space: SearchSpace,
        trainer: JobPlanner,
        goal: ObjectiveSet,
        seed: int,
        time_budget: TimeBudget | None,
        limits_size: bool,
    ) -> None:
        self._limits_size = limits_size  #: Whether `MAX_PARAMETER_COUNT` applies.
        self._space, self._trainer, self._goal, self._seed, self._time_budget = space, trainer, goal, seed, time_budget
        self.seen_keys: set[str] = set()  #: The `genome_key` of every candidate and stage input.

    def is_feasible(self, genome: Genome) -> bool:
        """Return whether `genome` satisfies the constraints on its static costs, and the trainer supports it."""
        cost = self._space.cost(genome)
        is_too_large = self._limits_size and cost["params"] > MAX_PARAMETER_COUNT
        return not (is_too_large or self._goal.compute_violation(cost) or self._trainer.check_genome(genome))

    @cached_property
    def feasible_examples(self) -> list[Genome]:
        """The space's feasible initial genomes, or else feasible random samples. Empty if none was found."""
        rng = create_rng(self._seed, "examples")
        samples = (proposal.genome for proposal in sample_proposals(self._space, rng))
        initial_genomes = list(filter(self.is_feasible, self._space.get_initial_genomes()))
        return initial_genomes or list(islice(filter(self.is_feasible, samples), _MAX_EXAMPLE_COUNT))

    def is_admissible(self, clock: float, step_count: int, genome: Genome) -> bool:
        """Return whether `genome` is new, feasible, and fast enough for a first trial of `step_count` steps."""
        if get_genome_key(genome) in self.seen_keys or not self.is_feasible(genome):
            return False
        if (time_budget := self._time_budget) is None:
            return True
        step_seconds = self._trainer.estimate_step_seconds([genome])
        if self._trainer.is_one_shot:
            return time_budget.can_complete_one_shot_fit(step_seconds, clock) or (
                not self.seen_keys and step_seconds <= self._min_step_seconds
            )
        return (
            time_budget.can_afford_first_trial(step_seconds, step_count)
            or step_seconds <= _ALWAYS_AFFORDABLE_RATIO * self._min_step_seconds
        )

    @cached_property
    def _min_step_seconds(self) -> float:
        return min(self._trainer.estimate_step_seconds([genome]) for genome in self.feasible_examples)
