"""The adapter that runs any optimizer as a search strategy, over a space that decodes points of the unit cube."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

import torch

from neuroevo.core.errors import InputError
from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome, Proposal, get_genome_key
from neuroevo.core.seeds import create_rng, draw_seed
from neuroevo.core.strategy import ProposalRequest, Strategy
from neuroevo.optimizers.base import Optimizer

# Counts of consecutive generations without a new genome.
_RESTART_INTERVAL = 20
_MAX_IDLE_GENERATION_COUNT = 200  # Then the space counts as exhausted.
_INFEASIBLE_LOSS = 1e30  # The loss of a failed or infeasible genome is a multiple of this that grows with severity.


class _VectorSpace(Protocol):
    @property
    def dimensions(self) -> int: ...

    def decode(self, point: Sequence[float], /) -> Genome: ...


class OptimizerStrategy(Strategy):
    """A strategy that proposes an optimizer's decoded population.

    Generations advance only in `propose`, and depend only on what was asked and told, so a resumed run repeats them.
    """

    max_objective_count = 1

    def __init__(
        self,
        optimizer_type: type[Optimizer],
        space: SearchSpace,
        objectives: ObjectiveSet,
        population: int,
        seed: int,
        **settings: object,
    ) -> None:
        super().__init__(space, objectives, population, seed)
        if not hasattr(space, "decode"):
            raise InputError("An optimizer needs genomes of a fixed length, such as those of hpo, ippso or nsga-net.")
        self._vector_space = cast(_VectorSpace, space)
        config = optimizer_type.config_type.parse({"population": population, "spread": 1, "radius": 1, **settings})
        if config.needs_gradients or hasattr(config, "objective"):
            raise InputError("This optimizer supports only network weights. Use pso, de or cma-es, for example.")
        self.settings, self._optimizer_type, self._rng = config, optimizer_type, create_rng(seed, "optimizer")
        self._losses: dict[str, float] = {}  #: By genome key, from each genome's first trial.
        self._seen_keys: set[str] = set()
        self._idle_generation_count = 0
        self._restart_optimizer()

    def tell(self, completed: CompletedTrial) -> None:
        violation = self.goal.compute_violation(completed.values)
        loss = _INFEASIBLE_LOSS * (1 + math.log1p(violation) / 1e3) if violation else completed.loss
        self._losses.setdefault(get_genome_key(completed.trial.genome), loss)

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        pending_keys = {get_genome_key(trial.genome) for trial in request.pending}
        while self._idle_generation_count < _MAX_IDLE_GENERATION_COUNT:
            if admissible_genomes := [genome for genome in self._genomes if request.is_admissible(genome)]:
                yield from map(Proposal, admissible_genomes)
            keys = list(map(get_genome_key, self._genomes))
            if admissible_genomes or pending_keys.intersection(keys):
                return
            new_keys = {key for key in keys if key in self._losses} - self._seen_keys
            self._seen_keys |= new_keys
            self._idle_generation_count = 0 if new_keys else self._idle_generation_count + 1
            if self._idle_generation_count % _RESTART_INTERVAL == _RESTART_INTERVAL - 1:
                self._restart_optimizer()
                continue
            # Scaled so that it is the same on a replay, when more trials have been asked since.
            self._optimizer.progress = round(request.progress * len(self._seen_keys) / max(len(request.asked), 1), 4)
            losses = [
                self._losses[key] if key in self._losses else self._compute_penalty(genome, request)
                for key, genome in zip(keys, self._genomes, strict=True)
            ]
            self._optimizer.tell(torch.tensor(losses, dtype=torch.float64))
            self._decode_population()

    def _compute_penalty(self, genome: Genome, request: ProposalRequest) -> float:
        """Return the loss of a rejected genome, graded so that a wholly infeasible or too slow population recovers."""
        violation = self.goal.compute_violation(self.space.cost(genome))
        return _INFEASIBLE_LOSS * (2 + math.log1p(violation) + request.estimate_step_seconds(genome))

    def _restart_optimizer(self) -> None:
        initial_point = torch.zeros(self._vector_space.dimensions, dtype=torch.float32)
        self._optimizer = self._optimizer_type(self.settings, initial_point, draw_seed(self._rng))
        self._decode_population()

    def _decode_population(self) -> None:
        population = self._optimizer.ask()
        points = ((population[0 : len(population)].nan_to_num() + 1) / 2).clamp(0, 1)
        self._genomes = [self._vector_space.decode(point) for point in points.tolist()]
