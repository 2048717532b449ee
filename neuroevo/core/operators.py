"""DEAP's and pymoo's selection, survival and variation operators, seeded from a NumPy generator."""

import math
import random
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from deap.tools import crossover, mutation, selection

from neuroevo.core.seeds import draw_seed

_DEAP_LOCK = threading.Lock()
_DISTRIBUTION_INDEX = 1  # DEAP's eta. A low value lets children lie far from their parents.


@contextmanager
def _use_seeded_random(module: ModuleType, rng: np.random.Generator) -> Iterator[None]:
    # DEAP draws from the global `random`, as do Dask's threads. Seeding it would race with them.
    with _DEAP_LOCK:
        vars(module)["random"] = random.Random(draw_seed(rng))
        try:
            yield
        finally:
            vars(module)["random"] = random


class _Fitness(tuple[float, ...]):
    """A DEAP fitness, where larger is better. As a tuple, it is compared in C."""

    @property
    def values(self) -> "_Fitness":
        return self


@dataclass(slots=True)
class _Individual:
    index: int
    fitness: _Fitness


def _create_individuals(keys: Sequence[Sequence[float]]) -> list[_Individual]:
    return [_Individual(index, _Fitness([-value for value in key])) for index, key in enumerate(keys)]


def select_by_tournament(
    keys: Sequence[Sequence[float]], count: int, tournament_size: int, rng: np.random.Generator
) -> list[int]:
    """Return the indices of the winners of `count` tournaments. The lexicographically smallest key wins."""
    with _use_seeded_random(selection, rng):
        return [winner.index for winner in selection.selTournament(_create_individuals(keys), count, tournament_size)]


def select_by_roulette(fitness: Sequence[float], count: int, rng: np.random.Generator) -> list[int]:
    """Return `count` indices, drawn in proportion to `fitness`, which must not be negative or all zero."""
    individuals = [_Individual(index, _Fitness([value])) for index, value in enumerate(fitness)]
    with _use_seeded_random(selection, rng):
        selected_indices = [winner.index for winner in selection.selRoulette(individuals, count)]
    if missing_count := count - len(selected_indices):  # Rounding can make a draw select no individual.
        selected_indices += select_by_roulette(fitness, missing_count, rng)
    return selected_indices


def select_best(keys: Sequence[Sequence[float]], count: int) -> list[int]:
    """Return the indices of the `count` lexicographically smallest keys, the smallest first."""
    return [winner.index for winner in selection.selBest(_create_individuals(keys), count)]


def splice_sequences[T](first: Sequence[T], second: Sequence[T], rng: np.random.Generator) -> list[T]:
    """Return a prefix of `first` joined to a suffix of `second`, with independent cut points."""
    with _use_seeded_random(crossover, rng):
        return crossover.cxMessyOnePoint(list(first), list(second))[0]


def apply_sbx_crossover(first: Sequence[float], second: Sequence[float], rng: np.random.Generator) -> list[float]:
    """Return one child of simulated binary crossover within the unit box."""
    with _use_seeded_random(crossover, rng):
        return crossover.cxSimulatedBinaryBounded(list(first), list(second), _DISTRIBUTION_INDEX, 0, 1)[0]


def apply_polynomial_mutation(values: Sequence[float], rng: np.random.Generator) -> list[float]:
    """Return a copy of `values` after polynomial mutation within the unit box."""
    with _use_seeded_random(mutation, rng):
        return mutation.mutPolynomialBounded(list(values), _DISTRIBUTION_INDEX, 0, 1, 1)[0]


def select_by_rank_and_crowding(
    points: np.ndarray, violations: np.ndarray, count: int, rng: np.random.Generator
) -> dict[int, tuple[float, float, float]]:
    """Apply NSGA-II survival. Return a sort key, smaller for better individuals, by each survivor's index."""
    from pymoo.operators.survival.rank_and_crowding import RankAndCrowding

    return _run_survival(RankAndCrowding(), points, violations, count, rng)


def select_by_reference_directions(
    points: np.ndarray, violations: np.ndarray, count: int, rng: np.random.Generator
) -> dict[int, tuple[float, float, float]]:
    """Apply NSGA-III survival, with the finest Das-Dennis lattice that has at most `count` directions."""
    from pymoo.algorithms.moo.nsga3 import ReferenceDirectionSurvival
    from pymoo.util.reference_direction import das_dennis

    objective_count = points.shape[1]
    partition_count = max((n for n in range(1, count) if math.comb(n + objective_count - 1, n) <= count), default=1)
    # pymoo disables all warnings permanently here, and divides by zero if an objective is constant.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        return _run_survival(
            ReferenceDirectionSurvival(das_dennis(partition_count, objective_count)), points, violations, count, rng
        )


def _run_survival(
    survival: Any, points: np.ndarray, violations: np.ndarray, count: int, rng: np.random.Generator
) -> dict[int, tuple[float, float, float]]:
    from pymoo.core.population import Population
    from pymoo.core.problem import Problem

    population = Population.new(F=points, G=violations[:, None])
    problem = Problem(n_var=1, n_obj=points.shape[1], n_ieq_constr=int(violations.any()))  # Twice as fast with none.
    survivors = survival.do(problem, population, n_survive=count, random_state=rng, return_indices=True)
    # Infeasible individuals get no rank or crowding distance; they are ordered by violation.
    return {
        int(index): (violations[index], population[index].get("rank") or 0, -(population[index].get("crowding") or 0))
        for index in sorted(survivors)
    }
