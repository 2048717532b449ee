"""A template encoding with two more genes, which make its dense layers sparse and cheap to upload (Zhu & Jin 2020)."""

from collections.abc import Mapping

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome
from neuroevo.encodings.layers.base import Shape
from neuroevo.encodings.template import TemplateEncoding


def count_links(eps: float, input_count: int, output_count: int) -> int:
    """Return the number of nonzero weights of a sparse dense layer.

    The paper samples each link independently; a fixed count with the same mean makes the cost exact.
    """
    return max(1, min(input_count * output_count, round(eps * (input_count + output_count))))


def count_dropped_links(xi: float, link_count: int) -> int:
    """Return how many of a layer's smallest weights a client omits from its upload."""
    return int(xi * link_count)


class FederatedEncoding(TemplateEncoding):
    """A template with the genes `eps`, the density of its dense layers, and `xi`, the fraction that clients drop."""

    trainer, custom_gene_names = "federated-sparse", ("eps", "xi")
    cost_names = ("uploaded",)  #: The keys of `cost` besides "params" and "flops".

    def __init__(self, config: Mapping[str, object], shape: Shape, output_count: int) -> None:
        super().__init__(config, shape, output_count)
        for genes in (self.space.decode([position] * self.dimensions) for position in (0, 1)):
            if not (genes.get("eps", 0) > 0 and 0 <= genes.get("xi", -1) < 1):
                raise InputError("it requires the genes `eps` and `xi`, with eps > 0 and 0 <= xi < 1.")

    def cost(self, genome: Genome) -> dict[str, int]:
        """Return the template's costs and "uploaded", the number of parameters that a client sends in a round."""
        costs, genes = super().cost(genome), genome["genes"]
        uploaded_count = costs["params"]
        for spec in self.get_layer_specs(genome):
            if spec.kind == "dense":
                link_count = count_links(genes["eps"], spec.flat_input_size, spec.output_shape[0])
                uploaded_count -= spec.weight_count - link_count + count_dropped_links(genes["xi"], link_count)
        return costs | {"uploaded": uploaded_count}

    def describe(self, genome: Genome) -> str:
        """Return the template's description, with `eps` and `xi` added inside its closing parenthesis."""
        return f"{super().describe(genome)[:-1]}, eps {genome['genes']['eps']:g}, xi {genome['genes']['xi']:g})"
