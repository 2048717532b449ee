"""The template encoding: one fixed chain whose sizes and settings are genes, for hyperparameter search."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.chain import ChainEncoding
from neuroevo.encodings.chain_config import NetworkGenes
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.encodings.layers.base import Shape
from neuroevo.encodings.layers.dense import DENSE_KIND

# A template overrides every method that reads the chain's configuration, so any valid one will do.
_PLACEHOLDER_CHAIN_CONFIG = {"depth": {"min": 0, "max": 0}, "layers": {DENSE_KIND: {"width": {"min": 1, "max": 1}}}}


class TemplateConfig(Schema):
    """The contents of a template encoding's TOML file."""

    description: str = ""
    family: str
    layers: list[dict[str, object]] = Field(min_length=1)  #: Each value is a constant or the name of a gene.
    genes: dict[str, object]
    starters: list[dict[str, object]] = Field(default_factory=list)  #: The gene values of each initial genome.


class TemplateEncoding(ChainEncoding):
    """A search space of named genes that are substituted into a fixed list of layers.

    A genome is a chain genome with one more key, "genes", which holds the values that were substituted.
    """

    #: Genes that a subclass interprets, and that therefore need not be network genes or be named by a layer.
    custom_gene_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Mapping[str, object], shape: Shape, outputs: int) -> None:
        super().__init__(_PLACEHOLDER_CHAIN_CONFIG, shape, outputs)
        self.template = TemplateConfig.parse(config)
        self.space = GeneSpace(self.template.genes)
        self.dimensions = self.space.dimensions
        self.genes_by_kind = {str(layer.get("kind")): {} for layer in self.template.layers}
        used_names = {value for layer in self.template.layers for value in layer.values() if isinstance(value, str)}
        for name in self.space.genes.keys() - used_names - {*self.custom_gene_names} - NetworkGenes.model_fields.keys():
            raise InputError(f"The gene {name!r} is not a network setting, and no layer names it.")
        # Decoding the ends and the middle of the ranges rejects most invalid values before the search starts.
        for coordinate in (0, 0.5, 1):
            self.decode([coordinate] * self.dimensions)

    def get_initial_genomes(self) -> list[Genome]:
        """Return the initial genomes of the configuration, except those with values outside the genes' ranges."""
        genomes = []
        for values in self.template.starters:
            with suppress(InputError):
                genomes.append(self._fill_template(self.space.parse_genome(values)))
        return genomes

    def decode(self, coordinates: Sequence[float]) -> Genome:
        """Return the genome at a point of the unit hypercube, which has one coordinate per gene."""
        return self._fill_template(self.space.decode(coordinates))

    def sample(self, rng: Generator) -> Genome:
        """Return the genome at a uniformly random point of the unit hypercube."""
        return self._fill_template(self.space.sample(rng))

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy of `genome` with one gene mutated."""
        return self._fill_template(self.space.mutate(genome["genes"], rng))

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a child by uniform crossover of the genes."""
        return self._fill_template(self.space.cross(first["genes"], second["genes"], rng))

    def features(self, genome: Genome) -> Sequence[float]:
        """Return the surrogate's features, which depend on the gene values only."""
        return self.space.features(genome["genes"])

    def _fill_template(self, values: Genome) -> Genome:
        """Return the genome for gene `values`, omitting layers that have width 0 or name an inactive gene."""
        layers = [
            {key: values.get(v) if isinstance(v, str) and v in self.space.genes else v for key, v in layer.items()}
            for layer in self.template.layers
        ]
        layers = [layer for layer in layers if layer.get("width") != 0 and None not in layer.values()]
        network_values = {name: value for name, value in values.items() if name in NetworkGenes.model_fields}
        return {**self.create_genome(layers, network_values), "genes": values}
