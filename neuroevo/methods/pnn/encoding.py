"""The genome encoding of probabilistic neural networks (PNNs): Gaussian kernel estimators over stored training rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.fixed import FixedEncoding

if TYPE_CHECKING:
    from torch import nn


class _PnnGenes(Schema):
    stored: int = Field(ge=1)  #: The number of training rows to store.
    sigma: float = Field(gt=0)  #: The kernel width, relative to the norm of a typical row.
    unit_length: bool  #: Whether rows are normalized to unit length.


class PnnEncoding(FixedEncoding):
    """Probabilistic neural networks, with genes for the number of stored rows and the kernel width."""

    trainer, genes_type, sweep_gene = "pnn", _PnnGenes, "stored"
    needs_task_size = True  #: The module's shapes depend on the task's row and class counts.

    def _get_gene_definitions(self) -> dict[str, Any]:
        """Return the gene definitions, with the range of `stored` clipped to the training row count."""
        genes, row_count = dict(self.config.genes), self.config.rows
        if isinstance(gene := genes.get("stored"), dict):
            genes["stored"] = gene | {bound: min(gene[bound], row_count) for bound in gene.keys() & {"min", "max"}}
        return genes

    def count_stored_rows(self, genome: Genome) -> int:
        """Return how many training rows the network stores."""
        return min(genome["stored"], self.config.rows)

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the parameter and FLOP counts. Stored rows and their targets count as parameters."""
        row_count, target_count = self.count_stored_rows(genome), 1 if self.config.classes else self.outputs
        return {
            "params": row_count * (self.input_size + target_count) + self.input_size,
            "flops": 2 * row_count * (self.input_size + self.outputs),
        }

    def describe(self, genome: Genome) -> str:
        """Return the input shape and the stored row and output counts, followed by the other genes."""
        details = f"sigma {genome['sigma']:.2g}" + ", unit length" * genome["unit_length"]
        return f"{self._format_architecture(f'{self.count_stored_rows(genome)} stored rows')} ({details})"

    def build_module(self, genome: Genome) -> nn.Module:
        """Return a `PnnModule` whose stored rows are still zero."""
        from neuroevo.methods.pnn.module import PnnModule

        return PnnModule(self.count_stored_rows(genome), self.input_size, self.outputs, self.config.classes > 0, genome)
