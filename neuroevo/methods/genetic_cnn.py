"""The encoding of CNNs as graphs (after Xie & Yuille 2017): each node applies an operation to the sum of its inputs."""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.records import Genome
from neuroevo.encodings.dag import DagConfig, DagEncoding, Node

#: The `Node` operation and kernel size of each name.
_OPERATIONS: dict[str, tuple[Literal["conv", "separable", "max", "sum"], int]] = {
    "conv3": ("conv", 3),
    "conv1": ("conv", 1),
    "sep3": ("separable", 3),
    "maxpool3": ("max", 3),
    "identity": ("sum", 1),
}
#: A stage's JSON genes: [operation name, source ids] for each node. Id 0 is the input; the last node is the output.
type StageGraph = list[list[Any]]


class GeneticCnnConfig(DagConfig):
    """The stages of a `GeneticCnnEncoding`, and the operations that their nodes may have."""

    widths: list[int] = Field(min_length=1, max_length=8)  #: The channel count of each stage.
    nodes: int = Field(default=5, ge=1, le=16)  #: The maximum per stage.
    operations: list[Literal["conv3", "conv1", "sep3", "maxpool3", "identity"]] = Field(min_length=1)


def remove_unused_nodes(stage: StageGraph) -> StageGraph:
    """Return `stage` without the nodes that do not reach its output, renumbered so that equal graphs compare equal."""
    used_ids = {len(stage)}
    for node_id in range(len(stage), 0, -1):
        used_ids.update(stage[node_id - 1][1] if node_id in used_ids else ())
    new_ids = {old_id: new_id for new_id, old_id in enumerate(sorted(used_ids | {0}))}
    used_nodes = (stage[old_id - 1] for old_id in new_ids if old_id)
    return [[operation, sorted(new_ids[source] for source in set(sources))] for operation, sources in used_nodes]


class GeneticCnnEncoding(DagEncoding):
    """CNNs with one graph per stage, and pooling between stages. Nodes read only earlier ones, so there is no cycle."""

    config_type = GeneticCnnConfig
    config: GeneticCnnConfig

    def decode_nodes(self, genome: Genome) -> list[Node]:
        """Return each stage's input convolution and graph, followed by global average pooling."""
        nodes: list[Node] = []
        for stage_index, (stage, width) in enumerate(zip(genome["stages"], self.config.widths, strict=True)):
            if stage_index:
                nodes.append(Node("max", 0, 2, 2, name=f"{stage_index}in"))
            nodes.append(Node("conv", width, 3, name=f"{stage_index}in"))
            input_id = len(nodes)
            for index, (name, sources) in enumerate(stage):
                operation, kernel = _OPERATIONS[name]
                node_width = width if operation in ("conv", "separable") else 0
                source_ids = tuple(input_id + source for source in sources)
                nodes.append(Node(operation, node_width, kernel, sources=source_ids, name=f"{stage_index}node{index}"))
        return [*nodes, Node("average", name="end")]

    def sample(self, rng: Generator) -> Genome:
        """Return a genome whose nodes each read one or two random earlier nodes."""

        def sample_stage() -> StageGraph:
            node_ids = range(1, rng.integers(1, self.config.nodes + 1) + 1)
            return [[self._sample_operation(rng), rng.integers(node_id, size=2).tolist()] for node_id in node_ids]

        return self._assemble_genome([sample_stage() for _ in self.config.widths])

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy with one node added, one edge flipped, or one operation resampled."""
        stages, stage_index = list(genome["stages"]), rng.integers(len(genome["stages"]))
        stage = stages[stage_index] = list(stages[stage_index])
        index, move = int(rng.integers(len(stage))), rng.integers(3)
        operation, sources = stage[index]
        if move == 0 and len(stage) < self.config.nodes:
            stage.append([self._sample_operation(rng), [len(stage), int(rng.integers(len(stage) + 1))]])
        elif move == 1 and index:
            stage[index] = [operation, list(set(sources) ^ {int(rng.integers(index + 1))}) or [0]]
        else:
            stage[index] = [self._sample_operation(rng), sources]
        return self._assemble_genome(stages)

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a child that takes each stage from a random parent."""
        pairs = zip(first["stages"], second["stages"], strict=True)
        return self._assemble_genome([pair[rng.integers(2)] for pair in pairs])

    def features(self, genome: Genome) -> Sequence[float]:
        """Return, per stage, the operation and extra-edge counts, and whether its output reads its input."""
        return [
            count / 4
            for stage in genome["stages"]
            for count in (
                *(sum(node[0] == name for node in stage) for name in self.config.operations),
                sum(len(sources) - 1 for _, sources in stage),
                0 in stage[-1][1],
            )
        ]

    def _format_labels(self, genome: Genome) -> list[str]:
        return [
            f"[{' '.join(name + '<' + '+'.join(map(str, sources)) for name, sources in stage)}] {width}"
            for stage, width in zip(genome["stages"], self.config.widths, strict=True)
        ]

    def _sample_operation(self, rng: Generator) -> str:
        return str(rng.choice(self.config.operations))

    def _assemble_genome(self, stages: Sequence[StageGraph]) -> Genome:
        return {"stages": [remove_unused_nodes(stage) for stage in stages], **self.training_genes}
