"""Elitist genetic search: NSGA-II (Deb et al. 2002), NSGA-III (Deb & Jain 2014), and a single-objective GA.

The algorithms are asynchronous: results arrive one at a time, and nothing waits for a generation to end. Each result
joins a pool, from which parents can be selected at any time. When the pool reaches twice the population size,
survivor selection halves it.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.random import Generator
from pydantic import Field

from neuroevo.core import operators as selection
from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Proposal
from neuroevo.core.schema import Schema
from neuroevo.core.seeds import create_rng
from neuroevo.core.strategy import ProposalRequest, Strategy
from neuroevo.strategies.sampling import propose_initial_genomes, sample_proposals

#: Compared lexicographically; the better individual has the smaller key.
FitnessKey = Sequence[float]
#: Maps each survivor's index to its fitness key.
Survivors = Mapping[int, FitnessKey]
_MAX_ATTEMPTS_PER_CHILD = 40


class VariationConfig(Schema):
    """The probabilities of the variation operators."""

    #: The probability of crossover instead of mutation. It is low because crossover loses much of the trained weights.
    crossover: float = Field(default=0.15, ge=0, le=1)
    mutation: float = Field(default=0.25, ge=0, le=0.9)  #: The probability of each further mutation of a child.


def create_child(
    space: SearchSpace, config: VariationConfig, first: CompletedTrial, second: CompletedTrial, rng: Generator
) -> Proposal:
    """Return a crossover of both parents or a mutant of `first`, after a geometric number of further mutations."""
    genome = first.trial.genome
    if first is not second and rng.random() < config.crossover:
        child = Proposal(space.cross(genome, second.trial.genome, rng), (first.id, second.id))
    elif mutate_with_feedback := getattr(space, "mutate_with_feedback", None):
        child = Proposal(mutate_with_feedback(genome, first.result, rng), (first.id,))
    else:
        child = Proposal(space.mutate(genome, rng), (first.id,))
    while rng.random() < config.mutation:
        child = Proposal(space.mutate(child.genome, rng), child.parents)
    return child


def compute_fitness_key(goal: ObjectiveSet, completed: CompletedTrial) -> tuple[float, float]:
    """Return the single-objective ranking key: the constraint violation first, then the loss."""
    return goal.compute_violation(completed.values), completed.loss


class GeneticStrategy(Strategy):
    """The base class of genetic strategies with tournament selection. A subclass defines survivor selection."""

    config_type = VariationConfig
    accepts_suggestions = True
    tournament_size = 2

    def __init__(self, space: SearchSpace, goal: ObjectiveSet, population: int, seed: int, **settings: object) -> None:
        super().__init__(space, goal, population, seed, **settings)
        self.pool: dict[int, CompletedTrial] = {}  #: Each candidate's best trial, by candidate id.

    @abstractmethod
    def _select_survivors(self, individuals: Sequence[CompletedTrial], rng: Generator) -> Survivors:
        """Return the best `population` individuals."""

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        """Yield the initial population until it is complete, and offspring afterwards. Samples are the fallback."""
        if len(request.asked) < self.population or not self.pool:
            yield from propose_initial_genomes(self.space, request)
            yield from sample_proposals(self.space, request.rng)
        yield from self._generate_offspring(request.count, request.rng)
        yield from sample_proposals(self.space, request.rng)

    def tell(self, completed: CompletedTrial) -> None:
        """Add a trial to the pool, and apply survivor selection if the pool is full."""
        self.pool[completed.trial.candidate_id] = completed
        if len(self.pool) >= 2 * self.population:
            individuals = list(self.pool.values())
            indices = sorted(self._select_survivors(individuals, create_rng(self.seed, "survival", completed.id)))
            self.pool = {individuals[index].trial.candidate_id: individuals[index] for index in indices}

    def parents(self) -> set[int]:
        """Return the trial ids in the pool."""
        return {individual.id for individual in self.pool.values()}

    def _generate_offspring(self, batch_size: int, rng: Generator) -> Iterator[Proposal]:
        if not (individuals := list(self.pool.values())):
            return
        survivors = self._select_survivors(individuals, rng)
        individuals = [individuals[index] for index in survivors]
        for _ in range(_MAX_ATTEMPTS_PER_CHILD):
            indices = self._select_parents(individuals, list(survivors.values()), 2 * batch_size, rng)
            for first, second in zip(indices[::2], indices[1::2], strict=True):
                yield create_child(self.space, self.settings, individuals[first], individuals[second], rng)

    def _select_parents(
        self, individuals: Sequence[CompletedTrial], fitness_keys: Sequence[FitnessKey], count: int, rng: Generator
    ) -> list[int]:
        """Return the indices of the winners of `count` tournaments."""
        return selection.select_by_tournament(fitness_keys, count, self.tournament_size, rng)


class Nsga2(GeneticStrategy):
    """NSGA-II: survivor selection by Pareto rank and crowding distance, or by truncation for a single objective."""

    survival_operator = staticmethod(selection.select_by_rank_and_crowding)

    def _select_survivors(self, individuals: Sequence[CompletedTrial], rng: Generator) -> Survivors:
        if not self.goal.secondary:
            fitness_keys = [compute_fitness_key(self.goal, individual) for individual in individuals]
            return {index: fitness_keys[index] for index in selection.select_best(fitness_keys, self.population)}
        violations = np.array(
            [self.goal.compute_violation(individual.values) for individual in individuals], dtype=float
        )
        return self.survival_operator(self.goal.get_scaled_points(individuals), violations, self.population, rng)


class Nsga3(Nsga2):
    """NSGA-III: survivor selection by reference directions, for many objectives."""

    survival_operator = staticmethod(selection.select_by_reference_directions)


class Ga(Nsga2):
    """A single-objective genetic algorithm with truncation survival and tournaments of three."""

    tournament_size = 3
    max_objective_count = 1
