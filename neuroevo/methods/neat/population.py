"""NEAT (Stanley & Miikkulainen 2002): topologies grow from the minimal one, and speciation protects new structure.

A link's key serves as its innovation number, so disjoint and excess genes have the same coefficient, as in the paper.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field

from neuroevo.core.schema import Schema
from neuroevo.kernels.state_dict import StateDict, validate_state_keys
from neuroevo.methods.neat.kernels import compare_links
from neuroevo.methods.neat.links import FIRST_OUTPUT_ID, TARGET_BIT_SHIFT, find_hidden_nodes

_MIN_NORMALIZED_GENOME_SIZE = 20  # The distance between smaller genomes is not divided by their size.
_MAX_SPECIES_SIZE_WITHOUT_ELITE = 5
_LINK_ATTEMPT_COUNT = 20
_INHERIT_DISABLED_RATE, _NO_CROSSOVER_RATE, _INTERSPECIES_MATING_RATE = 0.75, 0.25, 0.001


class NeatConfig(Schema):
    """The settings of NEAT's speciation and mutation."""

    population: int = Field(default=150, ge=2, le=100_000)
    threshold: float = Field(default=3, gt=0)  #: The compatibility distance below which a genome joins a species.
    c1: float = Field(default=1, ge=0)  #: That distance's coefficient of the links that only one genome has.
    c3: float = Field(default=0.4, ge=0)  #: Its coefficient of the mean weight difference of matching links.
    stagnation: int = Field(default=15, ge=1)  #: Generations without improvement until a species stops reproducing.
    survival: float = Field(default=0.2, gt=0, le=1)  #: The fraction of a species that reproduces.
    add_node: float = Field(default=0.03, ge=0, le=1)
    add_link: float = Field(default=0.3, ge=0, le=1)
    mutation_rate: float = Field(default=0.8, ge=0, le=1)  #: The fraction of children whose weights mutate.
    redrawn: float = Field(default=0.1, ge=0, le=1)  #: The fraction of those weights that are resampled.
    sigma: float = Field(default=2, gt=0)
    sigma_decades: float = Field(default=0, ge=0)  #: Each child's sigma is up to this many powers of ten smaller.


class Genes(NamedTuple):
    """A NEAT genome: one element per link, sorted by key."""

    keys: np.ndarray
    weights: np.ndarray
    enabled: np.ndarray

    def get_enabled_links(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys and the weights of the enabled links."""
        return self.keys[self.enabled], self.weights[self.enabled]


@dataclass
class _Species:
    representative: Genes
    best_loss: float = math.inf
    stagnant_generation_count: int = 0
    indices: list[int] = field(default_factory=list)  #: Into the population, best first.


class NeatPopulation:
    """A NEAT population that minimizes a loss. `genomes` is the generation to evaluate."""

    def __init__(
        self, config: NeatConfig, initial_genes: Genes, input_count: int, output_count: int, seed: int
    ) -> None:
        self.config, self.input_count, self.output_count = config, input_count, output_count
        self.rng = np.random.default_rng(seed)
        self.genomes = [initial_genes, *(self._mutate_weights(initial_genes) for _ in range(config.population - 1))]
        self.species: list[_Species] = []
        self.generation = 0
        self._nodes_by_split_link: dict[int, int] = {}  #: The nodes that were added in this generation.

    def tell(self, losses: np.ndarray) -> None:
        """Create the next generation from one loss per genome. A non-finite loss ranks last."""
        config, losses = self.config, np.nan_to_num(losses, nan=1e30, posinf=1e30, neginf=1e30)
        self._assign_species(losses)
        best_index, self._nodes_by_split_link = int(losses.argmin()), {}
        active_species = [
            species
            for species in self.species
            if species.stagnant_generation_count < config.stagnation or best_index in species.indices
        ]
        # Losses have any scale and heavy tails, so fitness is the margin below their 90th percentile.
        fitness = (np.quantile(losses, 0.9) - losses).clip(0) + 1e-30
        # A species' mean fitness is the sum of its shared fitnesses.
        cumulative = np.cumsum([fitness[species.indices].mean() for species in active_species])
        child_counts = np.diff((cumulative / cumulative[-1] * (config.population - 1)).round(), prepend=0).astype(int)
        children = [self.genomes[best_index]]
        for species, child_count in zip(active_species, child_counts, strict=True):
            indices = species.indices
            has_elite = child_count > 0 and len(indices) > _MAX_SPECIES_SIZE_WITHOUT_ELITE and indices[0] != best_index
            children += [self.genomes[indices[0]]] * int(has_elite)
            parent_indices = indices[: int(config.survival * len(indices)) + 1]
            children += [self._create_child(parent_indices, losses) for _ in range(child_count - has_elite)]
        self.genomes, self.generation = children, self.generation + 1

    def compute_distance(self, first: Genes, second: Genes) -> float:
        """Return the compatibility distance of two genomes."""
        unmatched_count, weight_difference = compare_links(first.keys, first.weights, second.keys, second.weights)
        size = max(len(first.keys), len(second.keys))
        normalizer = size if size >= _MIN_NORMALIZED_GENOME_SIZE else 1
        return self.config.c1 * unmatched_count / normalizer + self.config.c3 * weight_difference

    def cross_genomes(self, fitter: Genes, other: Genes) -> Genes:
        """Return a child with the links of `fitter`. A link that both have takes its weight from either parent."""
        indices = other.keys.searchsorted(fitter.keys).clip(max=len(other.keys) - 1)
        is_matching, uniform = other.keys[indices] == fitter.keys, self.rng.random((2, len(indices)))
        is_disabled = ~fitter.enabled | (is_matching & ~other.enabled[indices])
        weights = np.where(is_matching & (uniform[0] < 0.5), other.weights[indices], fitter.weights)
        return Genes(fitter.keys, weights, ~is_disabled | (uniform[1] >= _INHERIT_DISABLED_RATE))

    def add_node(self, genes: Genes) -> Genes:
        """Return `genes` with a random enabled link split by a new node, or unchanged if that is impossible."""
        if not len(enabled_indices := np.flatnonzero(genes.enabled)):
            return genes
        key = int(genes.keys[index := enabled_indices[self.rng.integers(len(enabled_indices))]])
        target, source = divmod(key, 2**TARGET_BIT_SHIFT)
        low, high = max(source, self.input_count) + 1, min(target, FIRST_OUTPUT_ID)
        if low >= high:  # No node id is left between the two, which takes about twenty nested splits.
            return genes
        node = self._nodes_by_split_link.setdefault(key, int(self.rng.integers(low, high)))
        genes = genes._replace(enabled=genes.enabled & (genes.keys != key))
        return _insert_link(
            _insert_link(genes, node << TARGET_BIT_SHIFT | source, 1),
            target << TARGET_BIT_SHIFT | node,
            genes.weights[index],
        )

    def add_link(self, genes: Genes) -> Genes:
        """Return `genes` with a new random feed-forward link, or unchanged if no attempt finds one."""
        hidden = find_hidden_nodes(genes.keys, self.input_count)
        sources = self.rng.choice(np.r_[: self.input_count + 1, hidden], _LINK_ATTEMPT_COUNT)
        targets = self.rng.choice(np.r_[hidden, FIRST_OUTPUT_ID + np.arange(self.output_count)], _LINK_ATTEMPT_COUNT)
        for source, target in zip(sources, targets, strict=True):
            if source < target and (key := target << TARGET_BIT_SHIFT | source) not in genes.keys:
                return _insert_link(genes, key, self.rng.normal(0, self._draw_sigma()))
        return genes

    def state_dict(self) -> StateDict:
        """Return the state between two generations. The genomes and the species' representatives are concatenated."""
        genomes = [*self.genomes, *(species.representative for species in self.species)]
        return {
            "genes": [torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*genomes, strict=True)],
            "ends": np.cumsum([len(genes.keys) for genes in genomes]).tolist(),
            "species": [(species.best_loss, species.stagnant_generation_count) for species in self.species],
            "rng": self.rng.bit_generator.state,
            "generation": self.generation,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Continue from `state`. Raise ValueError if it has an unknown key or lacks one."""
        # The trainer stores its reevaluator in the same dict.
        validate_state_keys(self, state, ("genes", "ends", "species", "rng", "generation"), ("reevaluator",))
        fields = (np.split(tensor.cpu().numpy(), state["ends"][:-1]) for tensor in state["genes"])
        genomes, size = [Genes(*arrays) for arrays in zip(*fields, strict=True)], len(self.genomes)
        self.genomes, self.generation, self.rng.bit_generator.state = genomes[:size], state["generation"], state["rng"]
        self.species = [
            _Species(genes, *statistics) for genes, statistics in zip(genomes[size:], state["species"], strict=True)
        ]

    def _assign_species(self, losses: np.ndarray) -> None:
        for species in self.species:
            species.indices = []
        for index, genes in enumerate(self.genomes):
            for species in self.species:
                if self.compute_distance(genes, species.representative) < self.config.threshold:
                    species.indices.append(index)
                    break
            else:
                self.species.append(_Species(genes, indices=[index]))
        self.species = [species for species in self.species if species.indices]
        for species in self.species:
            species.representative = self.genomes[species.indices[self.rng.integers(len(species.indices))]]
            species.indices.sort(key=losses.__getitem__)
            if (loss := float(losses[species.indices[0]])) < species.best_loss:
                species.best_loss, species.stagnant_generation_count = loss, 0
            else:
                species.stagnant_generation_count += 1

    def _create_child(self, parent_indices: list[int], losses: np.ndarray) -> Genes:
        draws = self.rng.random(7).tolist()
        crossover_draw, interspecies_draw, node_draw, link_draw, weight_draw, parent_draw, mate_draw = draws
        mate_indices = range(len(losses)) if interspecies_draw < _INTERSPECIES_MATING_RATE else parent_indices
        pair = parent_indices[int(parent_draw * len(parent_indices))], mate_indices[int(mate_draw * len(mate_indices))]
        genes = self.genomes[pair[0]]
        if crossover_draw >= _NO_CROSSOVER_RATE and pair[0] != pair[1]:
            genes = self.cross_genomes(*(self.genomes[index] for index in sorted(pair, key=losses.__getitem__)))
        if node_draw < self.config.add_node:
            return self.add_node(genes)
        if link_draw < self.config.add_link:
            return self.add_link(genes)
        return self._mutate_weights(genes) if weight_draw < self.config.mutation_rate else genes

    def _draw_sigma(self) -> float:
        return self.config.sigma * 10 ** (-self.config.sigma_decades * self.rng.random())

    def _mutate_weights(self, genes: Genes) -> Genes:
        steps = self.rng.standard_normal(len(genes.keys), np.float32) * self._draw_sigma()
        return genes._replace(weights=steps + genes.weights * (self.rng.random(len(steps)) >= self.config.redrawn))


def _insert_link(genes: Genes, key: int, weight: float) -> Genes:
    if key in genes.keys:
        return genes
    index = genes.keys.searchsorted(key)
    return Genes(*(np.insert(array, index, value) for array, value in zip(genes, (key, weight, True), strict=True)))
