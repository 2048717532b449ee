"""NSGA-Net's encoding (Lu et al. 2019): phases of convolutions, each a string of link bits and one skip bit."""

from collections.abc import Sequence

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.encodings.dag import DagConfig, DagEncoding, Node


class NsgaNetConfig(DagConfig):
    """The phases of an `NsgaNetEncoding`."""

    widths: list[int] = Field(min_length=1, max_length=8)  #: The channel count of each phase.
    nodes: int = Field(default=6, ge=2, le=16)  #: Per phase.


class NsgaNetEncoding(DagEncoding):
    """CNNs with one bit string per phase, which selects the links among its 3x3 convolutions."""

    config_type = NsgaNetConfig
    config: NsgaNetConfig

    @property
    def possible_links(self) -> list[tuple[int, int]]:
        """The (target, source) of each link bit of a phase."""
        return [(target, source) for target in range(self.config.nodes) for source in range(target)]

    @property
    def dimensions(self) -> int:
        """The number of bits in a genome."""
        return len(self.config.widths) * (len(self.possible_links) + 1)

    def decode(self, positions: Sequence[float]) -> Genome:
        """Return the genome whose bits are `positions`, thresholded at 0.5."""
        return self._assemble_genome(["01"[position >= 0.5] for position in positions])

    def decode_nodes(self, genome: Genome) -> list[Node]:
        """Return each phase's input convolution, linked nodes and output sum, followed by global average pooling."""
        nodes: list[Node] = []
        for phase, (bits, width) in enumerate(zip(genome["phases"], self.config.widths, strict=True)):
            if phase:
                nodes.append(Node("max", 0, 2, 2, name=f"{phase}in"))
            nodes.append(Node("conv", width, 1 if phase else 3, name=f"{phase}in"))
            input_id, node_ids = len(nodes), dict[int, int]()
            links = [link for link, bit in zip(self.possible_links, bits, strict=False) if bit == "1"]
            for index in sorted({index for link in links for index in link}):
                source_ids = tuple(node_ids[source] for target, source in links if target == index)
                nodes.append(Node("conv", width, 3, sources=source_ids or (input_id,), name=f"{phase}node{index}"))
                node_ids[index] = len(nodes)
            sources = {source for _, source in links}
            output_ids = [node_id for index, node_id in node_ids.items() if index not in sources]
            if bits[-1] == "1" or not output_ids:
                output_ids.append(input_id)
            nodes.append(Node("sum", sources=tuple(output_ids), name=f"{phase}out"))
        return [*nodes, Node("average", name="end")]

    def sample(self, rng: Generator) -> Genome:
        """Return a genome with a random link density.

        At a fixed density of 0.5, nearly every node would be in use, and all networks would have about the same size.
        """
        return self.decode((rng.random(self.dimensions) < rng.uniform(0.05, 0.6)).tolist())

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy with one bit flipped."""
        bits, index = list("".join(genome["phases"])), rng.integers(self.dimensions)
        bits[index] = "10"[int(bits[index])]
        return self._assemble_genome(bits)

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a child that keeps the parents' common bits, and whose number of ones lies between theirs."""
        first_bits, second_bits = "".join(first["phases"]), "".join(second["phases"])
        differing_indices = [index for index, bit in enumerate(first_bits) if bit != second_bits[index]]
        min_count, max_count = sorted(
            sum(bits[index] == "1" for index in differing_indices) for bits in (first_bits, second_bits)
        )
        one_indices = set(rng.permutation(differing_indices)[: rng.integers(min_count, max_count + 1)].tolist())
        return self._assemble_genome(
            ["01"[index in one_indices] if index in differing_indices else bit for index, bit in enumerate(first_bits)]
        )

    def features(self, genome: Genome) -> Sequence[float]:
        """Return the bits, scaled so that two random genomes are about 1 apart."""
        return [int(bit) * (2 / self.dimensions) ** 0.5 for bit in "".join(genome["phases"])]

    def split_blocks(self, genome: Genome) -> list[str]:
        """Return the phases' bit strings, which are the variables of `Nsga2Bayes`'s Bayesian network."""
        return genome["phases"]

    def join_blocks(self, blocks: Sequence[str]) -> Genome:
        """Return the genome whose phases are `blocks`."""
        return self._assemble_genome(list("".join(blocks)))

    def _format_labels(self, genome: Genome) -> list[str]:
        return [f"phase {bits} {width}" for bits, width in zip(genome["phases"], self.config.widths, strict=True)]

    def _assemble_genome(self, bits: Sequence[str]) -> Genome:
        size = len(self.possible_links) + 1
        return {
            "phases": ["".join(bits[start : start + size]) for start in range(0, len(bits), size)],
            **self.training_genes,
        }
