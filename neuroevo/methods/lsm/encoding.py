"""The encoding of liquid state machines, and its neighborhoods for simulated annealing."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator
from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.fixed import FixedEncoding
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.methods.lsm.projection import Projection

if TYPE_CHECKING:
    from torch import nn

_MAX_LAYER_COUNT, _MAX_LIQUIDS_PER_LAYER = 3, 4
_MEAN_FEEDFORWARD_FAN_IN = 48
_PER_LIQUID_GENE_NAMES = ("share", "density", "excitatory")


class _LsmGenes(Schema):
    neurons: int = Field(ge=12, le=16_384)  #: The total over all liquids.
    steps: int = Field(ge=1, le=1000)
    layers: int = Field(ge=1, le=_MAX_LAYER_COUNT)
    parallel: int = Field(ge=1, le=_MAX_LIQUIDS_PER_LAYER)
    share: float = Field(gt=0)  #: A liquid's relative size.
    density: float = Field(ge=0, le=1)  #: The fraction of a liquid's possible recurrent links that exist.
    excitatory: float = Field(ge=0, le=1)  #: The fraction of a liquid's neurons that are excitatory.


@dataclass(frozen=True)
class GeneNeighborhood:
    """An annealing neighborhood whose moves mutate one gene of a group."""

    encoding: FixedEncoding
    gene_names: tuple[str, ...]  #: Without the liquid's suffix: "share" matches the gene "share 1.2".

    def sample_neighbor(self, genome: Genome, rng: Generator) -> Genome:
        """Return `genome` with one random gene of the group mutated."""
        names = self._find_genes(genome)
        name = names[rng.integers(len(names))]
        return self.encoding.fill_defaults({**genome, name: self.encoding.genes[name].mutate_value(genome[name], rng)})

    def contains_move(self, parent: Genome, child: Genome) -> bool:
        """Return whether `child` changes or removes one of the group's genes in `parent`."""
        return any(parent[name] != child.get(name) for name in self._find_genes(parent))

    def _find_genes(self, genome: Genome) -> list[str]:
        return [name for name in genome if name.partition(" ")[0] in self.gene_names]


class LsmEncoding(FixedEncoding):
    """Liquids in layers and in parallel, which divide a fixed count of neurons (Tian et al. 2020)."""

    trainer, genes_type = "readout", _LsmGenes

    @property
    def neighborhoods(self) -> list[GeneNeighborhood]:
        """The phases of simulated annealing: the layout, the division of the neurons, then the connectivity."""
        gene_groups = (("layers", "parallel"), ("share",), ("density", "excitatory"))
        return [GeneNeighborhood(self, gene_names) for gene_names in gene_groups]

    @property
    def channel_count(self) -> int:
        """The number of input units: one per pixel, or two per table column, for values above and below its mean."""
        return self.input_size * (1 if len(self.shape) == 3 else 2)

    def _get_gene_definitions(self) -> dict[str, Any]:
        """Return the gene definitions, with a conditional copy of each per-liquid gene, such as "share 1.2"."""
        genes = dict(self.config.genes)
        definitions = {name: gene for name, gene in genes.items() if name not in _PER_LIQUID_GENE_NAMES}
        layout_genes = GeneSpace(definitions).genes
        for layer, index in itertools.product(range(1, _MAX_LAYER_COUNT + 1), range(1, _MAX_LIQUIDS_PER_LAYER + 1)):
            conditions = {}
            for name, min_count in (("layers", layer), ("parallel", index)):
                if name in layout_genes:
                    counts = {layout_genes[name].decode_value(position) for position in np.linspace(0, 1, 50)}
                    conditions[name] = sorted(count for count in counts if count >= min_count)
            for name in filter(genes.__contains__, _PER_LIQUID_GENE_NAMES):
                gene = genes[name] if isinstance(genes[name], dict) else {"choices": genes[name]}
                definitions[f"{name} {layer}.{index}"] = gene | {"when": conditions}
        return definitions

    def compute_projections(self, genome: Genome) -> list[Projection]:
        """Return two projections for each liquid: from the previous layer, then its recurrent one."""
        liquid_ids = list(itertools.product(range(1, genome["layers"] + 1), range(1, genome["parallel"] + 1)))
        cumulative_sizes = np.cumsum([0, *(genome[f"share {layer}.{index}"] for layer, index in liquid_ids)])
        # Every liquid gets one neuron, and the remainder is divided in proportion.
        extra_counts = (cumulative_sizes / cumulative_sizes[-1] * (genome["neurons"] - len(liquid_ids))).round()
        liquid_bounds = (self.channel_count + extra_counts + np.arange(len(cumulative_sizes))).astype(int).tolist()
        layer_bounds = [0, *liquid_bounds[:: genome["parallel"]]]
        liquids = itertools.starmap(range, itertools.pairwise(liquid_bounds))
        projections = []
        for (layer, index), liquid in zip(liquid_ids, liquids, strict=True):
            previous_layer, suffix = range(layer_bounds[layer - 1], layer_bounds[layer]), f"{layer}.{index}"
            feedforward_degree = max(1, round(min(0.5, _MEAN_FEEDFORWARD_FAN_IN / len(previous_layer)) * len(liquid)))
            recurrent_degree = round(genome[f"density {suffix}"] * len(liquid))
            projections.append(Projection(previous_layer, liquid, feedforward_degree, None))
            projections.append(Projection(liquid, liquid, recurrent_degree, genome[f"excitatory {suffix}"]))
        return projections

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the parameter count, and the FLOP count if every unit fires at every step."""
        projections = self.compute_projections(genome)
        link_count = sum(len(projection.sources) * projection.out_degree for projection in projections)
        readout_size = (genome["neurons"] + 1) * self.outputs
        return {"params": link_count + readout_size, "flops": genome["steps"] * link_count + 2 * readout_size}

    def describe(self, genome: Genome) -> str:
        """Return the sizes of each layer's liquids."""
        sizes = [str(len(projection.targets)) for projection in self.compute_projections(genome)[::2]]
        layers = map("+".join, itertools.batched(sizes, genome["parallel"]))
        return f"{self._format_architecture(*layers)} (liquids)"

    def build_module(self, genome: Genome) -> nn.Module:
        """Return an `LsmModule` with random links, whose readout is not yet fitted."""
        from neuroevo.methods.lsm.module import LsmModule

        return LsmModule(self.compute_projections(genome), self.channel_count, genome, self.outputs)
