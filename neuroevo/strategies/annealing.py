"""Simulated annealing over genomes.

By default a move is the search space's mutation. If the space lists several `neighborhoods`, each is annealed in turn
for an equal fraction of the budget, starting from the best genome so far and at the initial temperature.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome, Proposal
from neuroevo.core.schema import Schema
from neuroevo.core.seeds import create_rng
from neuroevo.core.strategy import ProposalRequest, Strategy
from neuroevo.strategies.genetic import compute_fitness_key
from neuroevo.strategies.sampling import sample_proposals

_MAX_ATTEMPTS_PER_NEIGHBORHOOD = 60
# The caller skips duplicate and inadmissible proposals. The moves per proposal increase by 1 after this many attempts.
_ATTEMPTS_PER_DISTANCE = 10


class Neighborhood(Protocol):
    """One kind of move between genomes."""

    def sample_neighbor(self, genome: Genome, rng: Generator) -> Genome:
        """Return a random genome that is one move from `genome`."""

    def contains_move(self, parent: Genome, child: Genome) -> bool:
        """Return whether `child` differs from `parent` in something that this neighborhood changes."""


@runtime_checkable
class MultiNeighborhoodSpace(Protocol):
    """A search space that replaces its mutation with a sequence of neighborhoods for annealing."""

    @property
    def neighborhoods(self) -> Sequence[Neighborhood]:
        """In annealing order. A move that several of them contain is attributed to the first."""


class AnnealingConfig(Schema):
    """The geometric cooling schedule of `AnnealingStrategy`."""

    temperature: float = Field(default=0.05, ge=0)  #: The initial temperature, as a fraction of the current loss.
    cooling: float = Field(default=0.9, gt=0, le=1)  #: The factor applied to the temperature after each result.


class _ChainState(NamedTuple):
    current: CompletedTrial
    best: CompletedTrial


class AnnealingStrategy(Strategy):
    """A single Markov chain with Metropolis acceptance, for one objective."""

    config_type, max_objective_count = AnnealingConfig, 1

    def __init__(self, space: SearchSpace, goal: ObjectiveSet, population: int, seed: int, **settings: object) -> None:
        super().__init__(space, goal, population, seed, **settings)
        self._neighborhoods = space.neighborhoods if isinstance(space, MultiNeighborhoodSpace) else ()
        self._move_operators = [neighborhood.sample_neighbor for neighborhood in self._neighborhoods] or [space.mutate]
        self._genomes_by_trial: dict[int, Genome] = {}
        self._state: _ChainState | None = None
        self._neighborhood_index = 0
        self._cooling_step_count = 0  #: The number of results since the current neighborhood started.

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        """Yield neighbors of the current genome at increasing distances, then random samples."""
        if self._state is None:
            yield from map(Proposal, self.space.get_initial_genomes()[: 0 if request.asked else 1])
        else:
            neighborhood_count = len(self._move_operators)
            scheduled_index = min(int(request.progress * neighborhood_count), neighborhood_count - 1)
            # When a small neighborhood is exhausted, the next one starts early.
            for index in range(max(self._neighborhood_index, scheduled_index), neighborhood_count):
                parent = self._state.current if index == self._neighborhood_index else self._state.best
                for attempt in range(_MAX_ATTEMPTS_PER_NEIGHBORHOOD):
                    genome = parent.trial.genome
                    for _ in range(1 + attempt // _ATTEMPTS_PER_DISTANCE):
                        genome = self._move_operators[index](genome, request.rng)
                    yield Proposal(genome, (parent.id,))
        yield from sample_proposals(self.space, request.rng)

    def tell(self, completed: CompletedTrial) -> None:
        """Accept or reject a move, and lower the temperature. A move from a later neighborhood starts that one."""
        self._genomes_by_trial[completed.id] = completed.trial.genome
        current, best = self._state or (completed, completed)
        if (index := self._find_neighborhood_index(completed)) > self._neighborhood_index:
            self._neighborhood_index, self._cooling_step_count, current = index, 0, best
        temperature = self.settings.temperature * abs(current.loss) * self.settings.cooling**self._cooling_step_count
        # Metropolis criterion: an increase d of the loss is accepted with probability exp(-d / temperature).
        max_increase = -temperature * math.log1p(-create_rng(self.seed, "annealing", completed.id).random())
        violation, loss = compute_fitness_key(self.goal, completed)
        if (violation, loss - max_increase) <= compute_fitness_key(self.goal, current):
            current = completed
        self._state = _ChainState(current, min(best, completed, key=partial(compute_fitness_key, self.goal)))
        self._cooling_step_count += 1

    def parents(self) -> set[int]:
        """Return the ids of the current and the best trial."""
        return {completed.id for completed in self._state or ()}

    def _find_neighborhood_index(self, completed: CompletedTrial) -> int:
        """Return the index of the neighborhood that produced a trial, or 0 if it has no known parent.

        It is derived from the genomes, because a resumed run replays `tell` but not `propose`.
        """
        parent_ids = completed.trial.parents
        if parent_ids and parent_ids[0] in self._genomes_by_trial:
            for index, neighborhood in enumerate(self._neighborhoods):
                if neighborhood.contains_move(self._genomes_by_trial[parent_ids[0]], completed.trial.genome):
                    return index
        return 0
