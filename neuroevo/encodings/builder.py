"""A user-defined encoding: a gene space, and a function that builds a module from gene values."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from neuroevo.core.errors import InputError, format_names
from neuroevo.core.records import Genome
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.encodings.inheritance import copy_weights_by_name
from neuroevo.encodings.layers.base import LayerSpec, Shape

_MAX_CACHED_TRACES = 5000
_TracedLayer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


class BuilderEncoding(GeneSpace):
    """Builds networks with the user's `builder(genes, shape, outputs)`, and measures costs by one forward pass."""

    offspring = 24  #: Offspring that a surrogate screens per proposal. It is small because `cost` builds each module.

    def __init__(
        self, builder: Callable[..., nn.Module], genes: Mapping[str, object], shape: Shape, outputs: int
    ) -> None:
        super().__init__(genes)
        self.builder, self.shape, self.outputs = builder, shape, outputs
        self._traces: dict[str, tuple[dict[str, float], list[LayerSpec]]] = {}

    def build_module(self, genome: Genome) -> nn.Module:
        """Return the module that the user's function builds for `genome`."""
        return self.builder(self.get_arguments(genome), self.shape, self.outputs)

    def create_genome(self, layers: Sequence[object], genes: Genome) -> Genome:
        """Return the genome of a `network` stage. A gene that is not in `genes` takes the midpoint of its range."""
        if layers:
            raise InputError(f"A registered encoding takes no `layers`. Its genes are {format_names(self.genes)}.")
        return self.parse_genome(
            {name: gene.get_argument(gene.decode_value(0.5)) for name, gene in self.genes.items()} | dict(genes)
        )

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Copy the parent's `weights` into the tensors of `child` that have the same names."""
        copy_weights_by_name(child, weights)

    def cost(self, genome: Genome) -> dict[str, float]:
        """Return the parameter count, and the FLOPs of the dense and convolution layers for one example."""
        return self._trace_module(genome)[0]

    def get_layer_specs(self, genome: Genome) -> list[LayerSpec]:
        """Return the shapes of the dense and convolution layers, in call order."""
        return self._trace_module(genome)[1]

    def _trace_module(self, genome: Genome) -> tuple[dict[str, float], list[LayerSpec]]:
        if (key := repr(genome)) in self._traces:
            return self._traces[key]
        if len(self._traces) >= _MAX_CACHED_TRACES:
            self._traces.clear()
        cost: dict[str, float] = {"params": 1, "flops": 0}
        specs: list[LayerSpec] = []

        def record_layer(layer: _TracedLayer, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            cost["flops"] += 2 * layer.weight.numel() * output[0].numel() // len(layer.weight)
            width, area = len(layer.weight), output[0].numel() // len(layer.weight)
            shapes = (layer.weight[0].numel(),), (width,) if area == 1 else (width, area, 1)
            specs.append(LayerSpec("dense" if area == 1 else "conv", *shapes, layer.weight.numel()))

        # If the user's code raises here, it raises again in the trial, which records the error.
        with suppress(Exception), torch.random.fork_rng([]), torch.no_grad():
            module = self.build_module(genome).eval()
            for layer in module.modules():
                if isinstance(layer, _TracedLayer):
                    layer.register_forward_hook(record_layer)
            module(torch.zeros(1, *self.shape))
            cost["params"] = sum(parameter.numel() for parameter in module.parameters())
        self._traces[key] = cost, specs
        return cost, specs
