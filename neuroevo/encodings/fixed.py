"""The base class of encodings with a fixed architecture, a few hyperparameter genes and a dedicated trainer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome, get_genome_key
from neuroevo.core.schema import Schema
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.encodings.layers.base import LayerSpec, Shape

if TYPE_CHECKING:
    from torch import Tensor, nn

_MAX_INITIAL_GENOME_COUNT = 24


class FixedEncodingConfig(Schema):
    """The TOML file of a `FixedEncoding`."""

    description: str = ""
    family: str
    genes: dict[str, Any]  #: The definition of each gene, as `GeneSpace` takes it.
    usual: dict[str, Any] = Field(default_factory=dict)  #: The default value of each gene.
    rows: int = 0  #: The task's training row count. The run sets this and `classes`.
    classes: int = 0  #: The task's class count, or 0 for regression.


class FixedEncoding(GeneSpace, ABC):
    """A gene space whose genes are the hyperparameters of one kind of network.

    A gene that repeats, for example once per layer, is named by its base name, a space and its index.
    """

    trainer: ClassVar[str]  #: The registry name of the default trainer.
    genes_type: ClassVar[type[Schema]]  #: Validates gene values, by base name.
    sweep_gene: ClassVar[str | None] = None  #: The gene whose range the initial genomes sweep.

    def __init__(self, config: Mapping[str, object], shape: Shape, outputs: int) -> None:
        self.config, self.shape, self.outputs = FixedEncodingConfig.parse(config), shape, outputs
        self.input_size = math.prod(shape)
        super().__init__(self._get_gene_definitions())
        for coordinate in (0, 1):
            self._validate_genome(self.decode([coordinate] * self.dimensions))

    @abstractmethod
    def build_module(self, genome: Genome) -> nn.Module:
        """Return a new network for `genome`."""

    def get_initial_genomes(self) -> list[Genome]:
        """Return genomes that cover the range of `sweep_gene` evenly, with defaults for the other genes."""
        if self.sweep_gene is None:
            return [self.fill_defaults({})]
        coordinates = np.linspace(0, 1, _MAX_INITIAL_GENOME_COUNT)
        genomes = (
            self.fill_defaults({self.sweep_gene: self.genes[self.sweep_gene].decode_value(coordinate)})
            for coordinate in coordinates
        )
        return list({get_genome_key(genome): genome for genome in genomes}.values())

    def create_genome(self, layers: Sequence[object], genes: Genome) -> Genome:
        """Return the genome of a `network` stage: `genes` plus defaults. Raise InputError if `layers` is not empty."""
        if layers:
            raise InputError(f"The encoding {self.config.family} has no layers. Its genes are {', '.join(self.genes)}.")
        self._validate_genome(genome := {**self.fill_defaults({}), **genes})
        return genome

    def fill_defaults(self, values: Genome) -> Genome:
        """Return `values` plus defaults. A gene without a default in its range takes the midpoint of the range."""

        def get_default_value(name: str) -> object:
            try:
                return self.genes[name].parse_value(self.config.usual.get(_get_base_name(name)))
            except InputError:
                return self.genes[name].decode_value(0.5)

        return self._assemble_genome(lambda name: values[name] if name in values else get_default_value(name))

    def get_layer_specs(self, genome: Genome) -> Sequence[LayerSpec]:
        """Return no specs, because these networks are not built from `Layer` kinds."""
        return []

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Load the parent's `weights` only if the two genomes are identical."""
        if genome == parent:
            child.load_state_dict(weights)

    def _get_gene_definitions(self) -> Mapping[str, object]:
        """Return the gene definitions. A subclass may adapt them to the task."""
        return self.config.genes

    def _validate_genome(self, genome: Genome) -> None:
        self.genes_type.parse({_get_base_name(name): value for name, value in genome.items()})

    def _format_architecture(self, *hidden_labels: object) -> str:
        """Return "input shape > hidden labels > output count"."""
        return " > ".join(["x".join(map(str, self.shape)), *map(str, hidden_labels), str(self.outputs)])


def _get_base_name(gene_name: str) -> str:
    return gene_name.partition(" ")[0]
