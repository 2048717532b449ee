"""The encoding of time-to-first-spike networks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.fixed import FixedEncoding

if TYPE_CHECKING:
    from torch import nn


class _SnnGenes(Schema):
    hidden: int = Field(ge=1, le=1024)


class SnnEncoding(FixedEncoding):
    """Spiking networks of one hidden layer, with a gene for its width. Each neuron fires at most once."""

    trainer, genes_type, sweep_gene = "pso", _SnnGenes, "hidden"

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the parameter count (a weight and a delay per synapse) and the estimated FLOP count."""
        synapse_count = (self.input_size + 1) * genome["hidden"] + (genome["hidden"] + 1) * self.outputs
        return {"params": 2 * synapse_count, "flops": 12 * synapse_count + 200 * (genome["hidden"] + self.outputs)}

    def describe(self, genome: Genome) -> str:
        """Return the layer widths."""
        return f"{self._format_architecture(genome['hidden'])} (spiking)"

    def build_module(self, genome: Genome) -> nn.Module:
        """Return an `SnnModule` with random weights and delays."""
        from neuroevo.methods.snn.module import SnnModule

        return SnnModule([self.input_size, genome["hidden"], self.outputs])
