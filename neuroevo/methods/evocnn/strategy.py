"""EvoCNN's selection (Sun, Xue, Zhang & Yen 2020): slack binary tournaments, which ignore small loss differences."""

import math
from collections.abc import Sequence
from functools import partial

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.records import CompletedTrial
from neuroevo.strategies.genetic import FitnessKey, GeneticStrategy, Survivors, VariationConfig, compute_fitness_key


class EvoCnnGaConfig(VariationConfig):
    """The tournament thresholds and the elitism of `EvoCnnGa`."""

    alpha: float = Field(default=0.05, ge=0)  #: A loss that is lower by more than this wins the tournament.
    beta: float = Field(default=100, ge=0)  #: Otherwise it loses if it has more than this many additional parameters.
    elites: float = Field(default=0.2, gt=0, le=1)  #: The fraction of the population that survives by loss alone.


class EvoCnnGa(GeneticStrategy):
    """A genetic algorithm that uses slack tournaments to select both parents and non-elite survivors."""

    config_type = EvoCnnGaConfig
    required_metrics = ("error_spread",)

    def select_winner(self, first: CompletedTrial, second: CompletedTrial) -> CompletedTrial:
        """Return a tournament's winner, decided by feasibility, loss, parameter count and `error_spread` in turn."""
        better, worse = sorted((first, second), key=partial(compute_fitness_key, self.goal))
        if self.goal.compute_violation(worse.values) or worse.loss - better.loss > self.settings.alpha:
            return better
        if better.values.get("params", 0) - worse.values.get("params", 0) > self.settings.beta:
            return worse
        return min(better, worse, key=lambda individual: individual.values.get("error_spread", 0))

    def _select_survivors(self, individuals: Sequence[CompletedTrial], rng: Generator) -> Survivors:
        ranking = sorted(range(len(individuals)), key=lambda index: compute_fitness_key(self.goal, individuals[index]))
        elite_count = math.ceil(self.settings.elites * self.population)
        survivors, remaining = ranking[:elite_count], ranking[elite_count:]
        while remaining and len(survivors) < self.population:
            [winner_index] = self._select_parents([individuals[index] for index in remaining], (), 1, rng)
            survivors.append(remaining.pop(winner_index))
        return dict.fromkeys(survivors, ())

    def _select_parents(
        self, individuals: Sequence[CompletedTrial], fitness_keys: Sequence[FitnessKey], count: int, rng: Generator
    ) -> list[int]:
        return [
            first if self.select_winner(individuals[first], individuals[second]) is individuals[first] else second
            for first, second in rng.integers(len(individuals), size=(count, 2)).tolist()
        ]
