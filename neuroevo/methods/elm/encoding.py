"""The encoding of extreme learning machines."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.fixed import FixedEncoding

if TYPE_CHECKING:
    from torch import nn


class _ElmGenes(Schema):
    units: int = Field(ge=1, le=16_384)
    activation: Literal["sigmoid", "tanh", "relu", "similarity"]  #: "similarity" is a Gaussian radial basis function.
    gain: float = Field(gt=0)
    C: float = Field(gt=0)  #: The inverse of the ridge penalty.


class ElmEncoding(FixedEncoding):
    """Networks of one random hidden layer, with genes for its width, activation and scale, and the ridge penalty."""

    trainer, genes_type, sweep_gene = "elm-regularised", _ElmGenes, "units"

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the parameter and FLOP counts."""
        weight_count = genome["units"] * (self.input_size + self.outputs)
        bias_count = genome["units"] * (genome["activation"] != "similarity")
        return {"params": weight_count + bias_count, "flops": 2 * weight_count}

    def describe(self, genome: Genome) -> str:
        """Return the layer widths, followed by the other genes."""
        details = f"{genome['activation']}, gain {genome['gain']:.2g}, C {genome['C']:.2g}"
        return f"{self._format_architecture(genome['units'])} ({details})"

    def build_module(self, genome: Genome) -> nn.Module:
        """Return an `ElmModule` whose readout is not yet fitted."""
        from neuroevo.methods.elm.module import ElmModule

        return ElmModule(self.input_size, self.outputs, genome)
