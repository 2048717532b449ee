"""The encoding of the networks that NEAT evolves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.fixed import FixedEncoding

if TYPE_CHECKING:
    from torch import nn

    from neuroevo.methods.neat.module import Neat


class _NeatGenes(Schema):
    activations: Literal["sigmoid", "mixed"]
    substrate: int = Field(ge=0, le=32)  #: The side of HyperNEAT's hidden grid; 0 selects plain NEAT.


class NeatEncoding(FixedEncoding):
    """Minimal NEAT or HyperNEAT networks. The evolved topology is stored in the module's state, not in the genome."""

    trainer, genes_type = "neat", _NeatGenes

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the parameter and FLOP counts of the minimal network."""
        return self._build_minimal_module(genome).get_costs()

    def describe(self, genome: Genome) -> str:
        """Return the description of the minimal network."""
        return self._build_minimal_module(genome).describe()

    def build_module(self, genome: Genome) -> nn.Module:
        """Return a network without hidden nodes, with random weights."""
        return self._build_minimal_module(genome, advance_rng=True)

    def _build_minimal_module(self, genome: Genome, advance_rng: bool = False) -> Neat:
        import torch

        from neuroevo.methods.neat.module import HyperNeat, Neat

        with torch.random.fork_rng([], enabled=not advance_rng):
            if genome["substrate"]:
                return HyperNeat(self.shape, self.outputs, genome["substrate"])
            return Neat(self.input_size, self.outputs, activations=genome["activations"])
