"""NSGA-Net's search (Lu et al. 2019): exploration by NSGA-II, then exploitation by sampling a Bayesian network."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Protocol, runtime_checkable

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome, Proposal
from neuroevo.core.strategy import ProposalRequest
from neuroevo.strategies.genetic import Nsga2, VariationConfig

_MAX_HISTORY_LENGTH = 2000
_SAMPLE_COUNT = 200


@runtime_checkable
class BlockSpace(Protocol):
    """A search space whose genomes are fixed-length sequences of blocks, the Bayesian network's variables."""

    def split_blocks(self, genome: Genome) -> Sequence[str]:
        """Return the blocks of `genome`, in order."""

    def join_blocks(self, blocks: Sequence[str]) -> Genome:
        """Return the genome that consists of `blocks`."""


class Nsga2BayesConfig(VariationConfig):
    """The variation probabilities and the length of the exploration phase of `Nsga2Bayes`."""

    explore: float = Field(default=2 / 3, ge=0, le=1)  #: The fraction of the budget before exploitation starts.


def sample_block_sequences(history: Sequence[Sequence[str]], rng: Generator) -> Iterator[list[str]]:
    """Yield samples of the Markov chain p(block 1) p(block 2 | block 1) ..., with the frequencies in `history`."""
    successors = defaultdict(list)
    for blocks in history:
        for index, block in enumerate(blocks):
            successors[index, blocks[index - 1] if index else ""].append(block)
    for _ in range(_SAMPLE_COUNT if history else 0):
        sequence = [""]
        for index in range(len(history[0])):
            choices = successors[index, sequence[-1]]
            sequence.append(choices[rng.integers(len(choices))])
        yield sequence[1:]


class Nsga2Bayes(Nsga2):
    """NSGA-II that ends by sampling from a Bayesian network fitted to the genomes it has evaluated."""

    config_type = Nsga2BayesConfig

    def __init__(self, space: SearchSpace, goal: ObjectiveSet, population: int, seed: int, **settings: object) -> None:
        super().__init__(space, goal, population, seed, **settings)
        if not isinstance(space, BlockSpace):
            raise InputError("The strategy 'nsga2-bayes' requires a phase-based encoding, such as nsga-net.")
        self._block_space: BlockSpace = space
        self._history: deque[Sequence[str]] = deque(maxlen=_MAX_HISTORY_LENGTH)

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        """Yield NSGA-II's proposals, preceded during exploitation by samples of the Bayesian network."""
        if request.progress >= self.settings.explore:
            for blocks in sample_block_sequences(self._history, request.rng):
                yield Proposal(self._block_space.join_blocks(blocks))
        yield from super().propose(request)

    def tell(self, completed: CompletedTrial) -> None:
        """Update the pool, and add a new candidate's blocks to the Bayesian network's data."""
        super().tell(completed)
        if completed.trial.purpose == "new":
            self._history.append(self._block_space.split_blocks(completed.trial.genome))
