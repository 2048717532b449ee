"""The search space of generators: a variable-length list of layer widths, and latent and training genes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from numpy.random import Generator
from pydantic import Field

from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.operators import splice_sequences
from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.encodings.genes import PositiveIntRangeGene
from neuroevo.generative.layer_spec import GeneratorLayerSpec, estimate_em_cost

if TYPE_CHECKING:
    from torch import Tensor, nn

LATENTS = ("normal", "uniform", "mixture", "fitted")
#: Mutating one of these would invalidate the trained weights, so they differ only between initial genomes.
_IMMUTABLE_GENES = ("latent", "noise", "components")
_MAX_FITTED_COLUMNS, _MIN_ROWS_PER_COMPONENT, _MAX_EM_COST_PER_ROW = 100, 20, 80_000
_MAX_INITIAL_SIDE, _LAYER_MUTATION_RATE = 8, 0.35


class GeneratorEncodingConfig(Schema):
    """The contents of a generator encoding file: gene ranges and initial genomes."""

    description: str = ""
    family: str
    depth: PositiveIntRangeGene
    width: PositiveIntRangeGene
    genes: dict[str, object]
    starters: list[dict[str, object]] = Field(min_length=1)  #: The initial genomes.


class GeneratorEncoding:
    """Convolutional generators for images, and MLP generators for tables.

    `shape` is that of one encoded example, and `row_count` the size of the training split. `pinned_genes`, which may
    include `layers`, never vary.
    """

    def __init__(
        self,
        encoding_config: Mapping[str, object],
        shape: Sequence[int],
        one_hot_widths: Sequence[int],
        row_count: int,
        pinned_genes: Mapping[str, object],
    ) -> None:
        if encoding_config.get("family") != "generator":
            raise InputError("A gan stage needs an encoding of generators, such as generator-mlp or generator-cnn.")
        self.config = GeneratorEncodingConfig.parse(encoding_config)
        self.shape, self.one_hot_widths, self.row_count = tuple(shape), list(one_hot_widths), row_count
        self.is_convolutional, self.pinned_genes = len(shape) == 3, dict(pinned_genes)
        self.upsampling_count = max(1, math.ceil(math.log2(max(shape[1:], default=1) / _MAX_INITIAL_SIDE)))
        self._mutable_space = GeneSpace(
            {name: gene for name, gene in self.config.genes.items() if name not in _IMMUTABLE_GENES}
        )
        for initial_genes in self.config.starters:
            _validate_genes({**initial_genes, **pinned_genes})

    def get_initial_genomes(self) -> list[Genome]:
        """Return the configured initial genomes, with the pinned genes applied."""
        return [self._repair_genome(initial_genes) for initial_genes in self.config.starters]

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return `genome` with either its layers mutated, or each mutable gene with probability 0.5."""
        if "layers" not in self.pinned_genes and rng.random() < _LAYER_MUTATION_RATE:
            return self.mutate_layers(genome, rng)
        mutable_names = [name for name in self._mutable_space.genes if name not in self.pinned_genes]
        genes = self._mutable_space.genes
        changes = {name: genes[name].mutate_value(genome[name], rng) for name in mutable_names if rng.random() < 0.5}
        return self._repair_genome({**genome, **changes})

    def mutate_layers(self, genome: Genome, rng: Generator) -> Genome:
        """Return `genome` with one layer duplicated, removed or resized, or with all widths scaled."""
        layers, depth, width = list(genome["layers"]), self.config.depth, self.config.width
        index = int(rng.integers(len(layers)))
        match int(rng.integers(4)):
            case 0 if len(layers) < depth.max:
                layers.insert(index, layers[index])
            case 1 if len(layers) > depth.min:
                del layers[index]
            case 2:
                factor = rng.choice([0.5, 0.7, 1.4])
                layers = [width.get_nearest_value(factor * old_width) for old_width in layers]
            case _:
                layers[index] = width.mutate_value(layers[index], rng)
        return self._repair_genome({**genome, "layers": layers})

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a child with spliced layers, the latent of `first` and the training genes of `second`."""
        layers = splice_sequences(first["layers"], second["layers"], rng)[: self.config.depth.max] or first["layers"]
        return self._repair_genome(
            {**first, **{name: second[name] for name in self._mutable_space.genes}, "layers": layers}
        )

    def infer_layer_specs(self, genome: Genome) -> list[GeneratorLayerSpec]:
        """Return the dimensions of each dense or convolutional layer, from the latent to the output."""
        widths = genome["layers"]
        if not self.is_convolutional:
            return [GeneratorLayerSpec(*pair) for pair in itertools.pairwise([genome["noise"], *widths, self.shape[0]])]
        initial_size = tuple(math.ceil(side / 2**self.upsampling_count) for side in self.shape[1:])
        specs = [GeneratorLayerSpec(genome["noise"], widths[0] * math.prod(initial_size))]
        for index, (input_width, output_width) in enumerate(itertools.pairwise([*widths, self.shape[0]])):
            upsampling_index = index - (len(widths) - self.upsampling_count)
            input_size = tuple(side * 2 ** max(upsampling_index, 0) for side in initial_size)
            specs.append(GeneratorLayerSpec(input_width, output_width, 3 if upsampling_index < 0 else 4, input_size))
        return specs

    def cost(self, genome: Genome) -> dict[str, int]:
        """Return the parameter count, and the FLOPs of generating one sample."""
        specs, latent_size = self.infer_layer_specs(genome), genome["noise"]
        weight_counts = [spec.input_width * spec.output_width * max(spec.kernel_size, 1) ** 2 for spec in specs]
        params_per_component = {"mixture": 2 * latent_size, "fitted": 1 + latent_size + latent_size**2}
        latent_params = params_per_component.get(genome["latent"], 0) * genome["components"]
        norm_params = 2 * sum(genome["layers"]) * self.is_convolutional
        bias_count = sum(spec.output_width for spec in specs)
        mac_count = sum(count * math.prod(spec.input_size) for count, spec in zip(weight_counts, specs, strict=True))
        return {"params": sum(weight_counts) + bias_count + latent_params + norm_params, "flops": 2 * mac_count}

    def describe(self, genome: Genome) -> str:
        """Return a one-line summary of the latent, the layer widths and the training genes."""
        latent = f"{genome['latent']} {genome['noise']}" + f" x{genome['components']}" * (genome["components"] > 1)
        hyperparameters = ", ".join(f"{name} {genome[name]:.2g}" for name in ("rate", "critic_rate", "penalty"))
        layers = " > ".join([latent, *map(str, genome["layers"]), "x".join(map(str, self.shape))])
        return f"{layers} ({hyperparameters})"

    def build_module(self, genome: Genome) -> "nn.Module":
        """Return an untrained generator for `genome`."""
        from neuroevo.generative.modules import GeneratorModule

        return GeneratorModule(genome, self.infer_layer_specs(genome), self.shape, self.one_hot_widths)

    def inherit_weights(
        self, child: "nn.Module", genome: Genome, parent: Genome, weights: Mapping[str, "Tensor"]
    ) -> None:
        """Copy the parent's `weights` into the parameters of `child` that have the same names."""
        from neuroevo.encodings.inheritance import copy_weights_by_name

        copy_weights_by_name(child, weights)

    def _repair_genome(self, genes: Genome) -> Genome:
        """Apply the pinned genes, and adjust the latent and the depth to what the data allows."""
        genome = {**genes, **self.pinned_genes}
        if genome["latent"] == "fitted" and (self.is_convolutional or self.shape[0] > _MAX_FITTED_COLUMNS):
            genome["latent"] = "mixture"
        if genome["latent"] == "fitted":  # A component with few rows would memorize them.
            genome["noise"] = self.shape[0]
            max_component_count = min(
                self.row_count // _MIN_ROWS_PER_COMPONENT, _MAX_EM_COST_PER_ROW // estimate_em_cost(self.shape[0])
            )
            genome["components"] = min(genome["components"], max(1, max_component_count))
        elif genome["latent"] != "mixture":
            genome["components"] = 1
        missing_layer_count = self.upsampling_count - len(genome["layers"]) if self.is_convolutional else 0
        return genome | {"layers": [*genome["layers"], *genome["layers"][-1:] * missing_layer_count]}


class _GeneratorGenes(Schema):
    layers: list[int] = Field(min_length=1, max_length=64)
    latent: str
    noise: int = Field(ge=1, le=4096)  #: The latent dimension.
    components: int = Field(ge=1, le=4096)
    rate: float = Field(gt=0)
    critic_rate: float = Field(gt=0)
    penalty: float = Field(ge=0)  #: The weight of the discriminator's gradient penalty.


def _validate_genes(genes: Mapping[str, object]) -> None:
    if (parsed := _GeneratorGenes.parse(dict(genes))).latent not in LATENTS:
        raise make_unknown_name_error("latent", parsed.latent, LATENTS)
    if not 1 <= min(parsed.layers) <= max(parsed.layers) <= 4096:
        raise InputError(f"A generator's layers must be 1 to 4,096 wide; got {parsed.layers}.")
