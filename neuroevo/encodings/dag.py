"""The base class of CNN encodings whose genome decodes to a directed acyclic graph (DAG) of nodes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.chain_config import Augment
from neuroevo.encodings.dag_node import Node
from neuroevo.encodings.layers.base import LayerSpec, Shape, to_image_shape

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["DagConfig", "DagEncoding", "DagTrainingConfig", "Node"]


class DagTrainingConfig(Schema):
    """The training hyperparameters that every genome of a DAG encoding shares."""

    rate: float = Field(default=0.004, gt=0)  #: Learning rate.
    weight_decay: float = Field(default=0, ge=0)
    batch: int = Field(default=128, ge=2)  #: Batch size.
    augment: Augment = "none"


class DagConfig(Schema):
    """The keys that the TOML files of all DAG encodings have."""

    description: str = ""
    family: str
    training: DagTrainingConfig = DagTrainingConfig()


class DagEncoding(ABC):
    """Derives layer shapes, costs, a description and a module from the nodes that a subclass decodes."""

    config_type: ClassVar[type[DagConfig]]

    def __init__(self, config: Mapping[str, object], shape: Shape, outputs: int) -> None:
        self.config = self.config_type.parse(config)
        self.shape, self.outputs = shape, outputs
        self.training_genes = self.config.training.model_dump() | ({"augment": "none"} if len(shape) < 3 else {})

    @abstractmethod
    def decode_nodes(self, genome: Genome) -> list[Node]:
        """Return the hidden nodes in topological order. A linear output layer follows the last one."""

    def get_initial_genomes(self) -> list[Genome]:
        """Return no genomes, so that a strategy starts from random samples."""
        return []

    def create_genome(self, layers: object, genes: Genome) -> Genome:
        """Raise InputError, because a `network` stage cannot specify a DAG."""
        raise InputError(f"A network stage cannot use an encoding of the family {self.config.family!r}. Use a search.")

    def get_layer_specs(self, genome: Genome) -> list[LayerSpec]:
        """Return the shapes and costs of each hidden node, then of the output layer."""
        shapes, specs = [to_image_shape(self.shape)], []
        for node in self._get_nodes_with_output(genome):
            specs.append(node.infer_spec(shapes[node.sources[0] if node.sources else -1]))
            shapes.append(specs[-1].output_shape)
        return specs

    def cost(self, genome: Genome) -> dict[str, int]:
        """Return the parameter count, including batch normalization, and the FLOPs for one example."""
        specs = self.get_layer_specs(genome)
        norm_param_count = sum(2 * spec.output_shape[0] for spec in specs[:-1] if spec.weight_count)
        return {
            "params": norm_param_count + sum(spec.param_count for spec in specs),
            "flops": sum(spec.flop_count for spec in specs),
        }

    def describe(self, genome: Genome) -> str:
        """Return the architecture on one line, such as "1x28x28 > conv3 16 > average > 10"."""
        return " > ".join(["x".join(map(str, self.shape)), *self._format_labels(genome), str(self.outputs)])

    def get_diagram(self, genome: Genome) -> list[tuple[str, list[int]]]:
        """Return the label and source indices of the input, each hidden node and the output layer."""
        nodes = enumerate(self._get_nodes_with_output(genome))
        vertices = [(node.format_label(), list(node.sources or [index])) for index, node in nodes]
        return [("x".join(map(str, self.shape)), []), *vertices]

    def build_module(self, genome: Genome) -> nn.Module:
        """Return a new `DagModule`, with weights drawn from torch's global RNG."""
        from neuroevo.encodings.dag_module import DagModule

        return DagModule(self.decode_nodes(genome), self.get_layer_specs(genome))

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Copy the parent's `weights` into the nodes of `child` that have the same name and operation."""
        from neuroevo.encodings.inheritance import copy_weights_by_name

        copy_weights_by_name(child, weights)

    def _get_nodes_with_output(self, genome: Genome) -> list[Node]:
        return [*self.decode_nodes(genome), Node("dense", self.outputs)]

    def _format_labels(self, genome: Genome) -> list[str]:
        """Return the labels that `describe` puts between the input and the output."""
        return [node.format_label() for node in self.decode_nodes(genome)]
