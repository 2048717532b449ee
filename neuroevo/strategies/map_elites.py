"""MAP-Elites (Mouret & Clune 2015): quality-diversity search over a grid of descriptors."""

import math
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Annotated

from pydantic import Field

from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import NETWORK_PROPERTIES, ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome, Proposal
from neuroevo.core.seeds import create_rng
from neuroevo.core.strategy import ProposalRequest, Strategy
from neuroevo.strategies.genetic import VariationConfig, compute_fitness_key, create_child
from neuroevo.strategies.sampling import propose_initial_genomes, sample_proposals

_MAX_OFFSPRING_COUNT = 1000
_DESCRIPTOR_SAMPLE_COUNT = 20  # Random genomes from which the valid descriptor names are collected.


class MapElitesConfig(VariationConfig):
    """The variation probabilities and the grid of `MapElites`."""

    #: Maps each descriptor to its cell width. For a network's size metrics, such as params, the width is in log2 units.
    descriptors: dict[str, Annotated[float, Field(gt=0)]] | None = None


class MapElites(Strategy):
    """Keeps the best trial of each grid cell, its elite, and selects parents uniformly among the elites."""

    config_type = MapElitesConfig

    def __init__(self, space: SearchSpace, goal: ObjectiveSet, population: int, seed: int, **settings: object) -> None:
        super().__init__(space, goal, population, seed, **settings)
        self._cell_widths = self.settings.descriptors or ({"params": 1, "flops": 1} if goal.log_scale else {})
        if not self._cell_widths:
            raise InputError(
                "map-elites requires `descriptors`, as in strategy={'method': 'map-elites', 'descriptors': {'x': 1}}."
            )
        rng = create_rng(seed, "descriptors")
        genomes = [space.sample(rng) for _ in range(_DESCRIPTOR_SAMPLE_COUNT)]
        valid_names = {*goal.required_names}.union(
            *(_collect_descriptors(genome, space.cost(genome)) for genome in genomes)
        )
        for name in self._cell_widths.keys() - valid_names:
            raise make_unknown_name_error("descriptor", name, sorted(valid_names))
        self.elites: dict[Hashable, CompletedTrial] = {}  #: By cell: a tuple with one index per descriptor.

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        """Yield offspring of random elites after the initial population, then initial genomes and samples."""
        rng, elites = request.rng, list(self.elites.values())
        if len(request.asked) >= self.population and elites:
            for first, second in rng.integers(len(elites), size=(_MAX_OFFSPRING_COUNT, 2)):
                yield create_child(self.space, self.settings, elites[first], elites[second], rng)
        yield from propose_initial_genomes(self.space, request)
        yield from sample_proposals(self.space, rng)

    def tell(self, completed: CompletedTrial) -> None:
        """Make `completed` the elite of its cell if the cell is empty or has a worse one."""
        descriptors = _collect_descriptors(completed.trial.genome, completed.values)
        cell = tuple(self._compute_cell_index(name, descriptors.get(name)) for name in self._cell_widths)
        incumbent = self.elites.get(cell, completed)
        self.elites[cell] = min(incumbent, completed, key=partial(compute_fitness_key, self.goal))

    def parents(self) -> set[int]:
        """Return the trial ids of the elites."""
        return {elite.id for elite in self.elites.values()}

    def _compute_cell_index(self, name: str, value: object) -> Hashable:
        if not isinstance(value, int | float):
            return repr(value)
        is_log_scale = self.goal.log_scale and name in NETWORK_PROPERTIES
        return math.floor((math.log2(max(value, 1e-9)) if is_log_scale else value) / self._cell_widths[name])


def _collect_descriptors(genome: Genome, metrics: Mapping[str, float]) -> dict[str, object]:
    """Return every value that can be a descriptor: the layer count, the genes and `metrics`."""
    depth = {"depth": len(genome["layers"])} if isinstance(genome.get("layers"), list) else {}
    return {**depth, **genome, **metrics}
