"""The base class of search strategies, and the request that they answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.random import Generator

from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome, Proposal, Trial
from neuroevo.core.schema import Schema


@dataclass(frozen=True)
class ProposalRequest:
    """The argument of `Strategy.propose`."""

    count: int  #: The maximum number of proposals that will be accepted.
    #: Whether a genome is new, and satisfies the constraints that are known without training.
    is_admissible: Callable[[Genome], bool]
    rng: Generator
    asked: Sequence[Trial] = ()  #: The first trial of every candidate so far.
    pending: Sequence[Trial] = ()  #: The subset of `asked` that has no result yet.
    progress: float = 0.0  #: The fraction of the search's budget that is spent.
    estimate_step_seconds: Callable[[Genome], float] = lambda _: 1.0  #: The relative cost of training a genome.


class Strategy(ABC):
    """Chooses the genomes to evaluate. A resumed run replays only `tell`, so update all persistent state there."""

    config_type: ClassVar[type[Schema]] = Schema
    max_objective_count: ClassVar[float] = math.inf
    required_metrics: ClassVar[tuple[str, ...]] = ()  #: The metrics that it needs besides the objectives.
    accepts_suggestions: ClassVar[bool] = False  #: Whether a search may also evaluate pruned copies of its teachers.

    def __init__(self, space: SearchSpace, goal: ObjectiveSet, population: int, seed: int, **settings: Any) -> None:
        self.space, self.goal, self.population, self.seed = space, goal, population, seed
        self.settings: Any = self.config_type.parse(settings)

    @abstractmethod
    def propose(self, request: ProposalRequest) -> Iterable[Proposal]:
        """Yield proposals, best first. Those that fail `request.is_admissible` are skipped."""

    def tell(self, completed: CompletedTrial) -> None:  # noqa: B027
        """Record a new candidate's result, or an improved result of a known candidate."""

    def parents(self) -> set[int]:
        """Return the ids of the trials whose weights a later proposal may inherit."""
        return set()
