"""A search space of named genes. A conditional gene is active only when earlier genes have certain values."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
from numpy.random import Generator

from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.records import Genome
from neuroevo.encodings.variables import Variable, parse_variable

MAX_GENE_COUNT = 1000
_MAX_CACHED_COSTS = 20_000


class GeneSpace:
    """A `SearchSpace` whose genomes map the names of the active genes to their values.

    `genes` maps each name to a definition that `parse_variable` accepts. `cost` is the user's function from gene values
    to the objectives that are known without an evaluation.
    """

    def __init__(self, genes: Mapping[str, object], cost: Callable[[dict[str, object]], object] | None = None) -> None:
        if not isinstance(genes, Mapping) or not 0 < len(genes) <= MAX_GENE_COUNT:
            raise InputError(f"A space must map the names of 1 to {MAX_GENE_COUNT:,} genes to their choices or ranges.")
        self.genes: dict[str, Variable] = {}
        self._conditions: dict[str, dict[str, list[object]]] = {}
        for name, definition in genes.items():
            with _wrap_gene_errors(name):
                gene = parse_variable(definition)
                self._conditions[name] = {
                    parent: self._parse_condition(parent, values) for parent, values in dict(gene.when or {}).items()
                }
                self.genes[name] = gene
        self.dimensions, self._cost_function = len(self.genes), cost
        self._cost_cache: dict[str, dict[str, float]] = {}
        names_by_domain = defaultdict(list)
        for name, gene in self.genes.items():
            names_by_domain[gene.serialize_domain()].append(name)
        self._same_domain_groups = [names for names in names_by_domain.values() if len(names) > 1]

    def _parse_condition(self, parent: str, values: object) -> list[object]:
        """Return the values of the gene `parent` that satisfy one entry of `when`."""
        if parent not in self.genes:
            raise make_unknown_name_error("earlier gene", parent, self.genes)
        return [self.genes[parent].parse_value(v) for v in (values if isinstance(values, list | range) else [values])]

    def serialize_genes(self) -> dict[str, str]:
        """Return each gene's domain and conditions as a string. A run stores these to detect a changed space."""
        suffixes = {name: f" when {conditions}" if conditions else "" for name, conditions in self._conditions.items()}
        return {name: gene.serialize_domain() + suffixes[name] for name, gene in self.genes.items()}

    def parse_genome(self, values: object) -> Genome:
        """Validate a user's mapping of gene names to values, and return it as a genome, without inactive genes."""
        if not isinstance(values, Mapping):
            raise InputError(f"A candidate must map gene names to values; got {values!r}.")
        for name in values.keys() - self.genes.keys():
            raise make_unknown_name_error("gene", name, self.genes)

        def parse_gene_value(name: str) -> object:
            with _wrap_gene_errors(name):
                if name not in values:
                    raise InputError(f"the candidate {dict(values)!r} has no value for it.")
                return self.genes[name].parse_value(values[name])

        return self._assemble_genome(parse_gene_value)

    def get_arguments(self, genome: Genome) -> dict[str, object]:
        """Return `genome` as the user's function receives it, with choice labels replaced by the original objects."""
        return {name: self.genes[name].get_argument(value) for name, value in genome.items()}

    def get_initial_genomes(self) -> list[Genome]:
        """Return no genomes, so that a strategy starts from random samples."""
        return []

    def decode(self, coordinates: Sequence[float]) -> Genome:
        """Return the genome at a point of the unit hypercube, which has one coordinate per gene."""
        coordinates_by_name = dict(zip(self.genes, coordinates, strict=True))
        return self._assemble_genome(lambda name: self.genes[name].decode_value(coordinates_by_name[name]))

    def sample(self, rng: Generator) -> Genome:
        """Return the genome at a uniformly random point of the unit hypercube."""
        return self.decode(rng.random(self.dimensions).tolist())

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return `genome` with one random active gene mutated. Genes that become active get random values."""
        name = list(genome)[rng.integers(len(genome))]
        return self._sample_missing_genes({**genome, name: self.genes[name].mutate_value(genome[name], rng)}, rng)

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a uniform crossover of two genomes. Active genes that it leaves without a value get a random one."""
        values = {**second, **{name: first[name] for name in first if rng.random() < 0.5}}
        return self._sample_missing_genes(values, rng)

    def describe(self, genome: Genome) -> str:
        """Return the genes as comma-separated `name=value` pairs."""
        return ", ".join(f"{name}={f'{v:.4g}' if isinstance(v, float) else v}" for name, v in genome.items())

    def features(self, genome: Genome) -> Sequence[float]:
        """Return the surrogate's feature vector for `genome`. The features of an inactive gene are zero."""
        features_by_name = {
            name: gene.encode_value(genome[name])
            if name in genome
            else [0.0] * len(gene.encode_value(gene.decode_value(0)))
            for name, gene in self.genes.items()
        }
        active_flags = [0.5 * (name in genome) for name, conditions in self._conditions.items() if conditions]
        # Where genes share a domain, such as one operation per layer, the count of each value is a useful feature.
        group_totals = [
            sum(column) * math.sqrt(2 / self.dimensions)
            for names in self._same_domain_groups
            for column in zip(*(features_by_name[name] for name in names), strict=True)
        ]
        features = chain(*features_by_name.values(), active_flags, group_totals)
        return [value / math.sqrt(self.dimensions) for value in features]

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the cached result of the user's `cost` function. Raise InputError if that function fails."""
        if self._cost_function is None:
            return {}
        if (key := repr(genome)) not in self._cost_cache:
            if len(self._cost_cache) >= _MAX_CACHED_COSTS:
                self._cost_cache.clear()
            try:
                self._cost_cache[key] = _parse_costs(self._cost_function(self.get_arguments(genome)))
            except Exception as error:
                raise InputError(f"cost failed on {self.describe(genome)}: {type(error).__name__}: {error}") from error
        return self._cost_cache[key]

    def _sample_missing_genes(self, values: Genome, rng: Generator) -> Genome:
        return self._assemble_genome(
            lambda name: values[name] if name in values else self.genes[name].decode_value(rng.random())
        )

    def _assemble_genome(self, get_value: Callable[[str], object]) -> Genome:
        """Return a genome by calling `get_value` for each active gene, in definition order."""
        genome: dict[str, object] = {}
        for name, conditions in self._conditions.items():
            # Values are compared by repr, as `Choice` does, because 0, 0.0 and False are equal but distinct choices.
            if all(
                parent in genome and repr(genome[parent]) in map(repr, allowed_values)
                for parent, allowed_values in conditions.items()
            ):
                genome[name] = get_value(name)
        return genome


def _parse_costs(result: object) -> dict[str, float]:
    if not isinstance(result, Mapping) or not all(map(math.isfinite, result.values())):
        raise ValueError(f"it must return finite numbers by name, like {{'params': 1200}}, not {result!r:.200}.")
    return {name: int(v) if isinstance(v, int | np.integer) else float(v) for name, v in result.items()}


@contextmanager
def _wrap_gene_errors(name: str) -> Iterator[None]:
    """Convert a ValueError or TypeError into an InputError that names the gene."""
    try:
        if not isinstance(name, str):
            raise InputError("its name must be a string.")
        yield
    except (ValueError, TypeError) as error:
        raise InputError(f"The gene {name!r}: {error}") from None
