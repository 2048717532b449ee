"""The chain encoding: a variable-length sequence of layers. `mlp` and `cnn` are two configurations of it.

A genome is {"layers": [{"kind": "dense", "width": 8}, ...], "activation": "relu", "rate": 0.01, ...}.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from neuroevo.core.errors import InputError, format_names
from neuroevo.core.operators import splice_sequences
from neuroevo.core.records import Genome, get_genome_key
from neuroevo.encodings.chain_config import MAX_LAYER_COUNT, ChainConfig, InitialGenome, NetworkGenes
from neuroevo.encodings.genes import CategoricalGene, Gene, GeneSet, IntRangeGene
from neuroevo.encodings.layers.base import LayerSpec, Shape, get_layer, get_layer_kinds, to_image_shape
from neuroevo.encodings.layers.dense import DENSE_KIND
from neuroevo.encodings.layers.planning import find_redundant_layer, plan_layers

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import Tensor, nn

_SCALE_RATIO = 1.12  # The maximum ratio between consecutive scales of an initial genome.
_RESCALE_LOG_STD = 0.25  # Standard deviation of the natural logarithm of the factor that rescales all widths.
_CHANGE_KIND_PROBABILITY = 0.15
_CHANGE_WIDTH_PROBABILITY = 0.6  # Given that the kind is kept.


class ChainEncoding:
    """The search space of sequential networks that `config` defines, for inputs of `shape` and `outputs` outputs."""

    config_type: ClassVar[type[ChainConfig]] = ChainConfig

    def __init__(self, config: Mapping[str, object], shape: Shape, outputs: int) -> None:
        self.config, self.shape, self.outputs = self.config_type.parse(config), shape, outputs
        self.genes_by_kind = {kind: gene_set.get_genes() for kind, gene_set in self.config.layers.items()}
        self.network_genes: dict[str, CategoricalGene] = dict(self.config.genes)
        self._max_input_side = max(to_image_shape(shape)[1:])
        self._cached_plan: tuple[Genome | None, list[LayerSpec]] = None, []
        # A gene that has no effect on this task is fixed, because it would only produce duplicate candidates.
        if outputs == 1:
            self.network_genes["smoothing"] = CategoricalGene([0.0])
        if len(shape) < 3:
            self.network_genes["augment"] = CategoricalGene(["none"])

    @property
    def supports_packing(self) -> bool:
        """Whether the batched MLP kernel supports every kind of layer in the search space."""
        kinds = get_layer_kinds()  # A template's `kind` may name a gene instead.
        return all(kind in kinds and get_layer(kind).supports_packing for kind in self.genes_by_kind)

    def get_initial_genomes(self) -> list[Genome]:
        """Return the initial genomes: each [[starters]] entry at geometrically spaced scales, without duplicates."""
        genomes = {}
        for initial in self.config.starters:
            min_scale, max_scale = initial.scale.min, initial.scale.max
            scale_count = 1 + math.ceil(math.log(max_scale / min_scale, _SCALE_RATIO))
            for scale in np.geomspace(min_scale, max_scale, scale_count):
                genome = self._repair_genome(scale_widths(initial.layers, scale), dict(initial.genes))
                genomes[get_genome_key(genome)] = genome
        return list(genomes.values())

    def create_genome(self, layers: Sequence[int | Genome], genes: Genome) -> Genome:
        """Return the genome of an explicitly given network, in which an integer layer is a dense layer of that width.

        Omitted genes take their defaults. Raises InputError for a value that the schemas reject; the ranges of this
        encoding's configuration do not apply.
        """
        layer_values: list[Genome] = [
            {"kind": DENSE_KIND, "width": layer} if isinstance(layer, int) else layer for layer in layers
        ]
        InitialGenome.parse({"layers": layer_values, "genes": genes})
        _validate_layer_sequence(layer_values)
        complete_layers = []
        for layer in layer_values:
            values = {name: layer[name] for name in layer if name != "kind"}
            genes_type = get_layer(layer["kind"]).genes_type
            complete_layers.append({"kind": layer["kind"], **_complete_values(values, genes_type)})
        return {"layers": complete_layers, **_complete_values(genes, NetworkGenes)}

    def sample(self, rng: Generator) -> Genome:
        """Return a random genome, with a uniformly drawn depth and kinds of layer."""
        depth = rng.integers(self.config.depth.min, self.config.depth.max + 1)
        layers = [self._sample_layer(rng) for _ in range(depth)]
        return self._repair_genome(layers, _sample_values(self.network_genes, rng))

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy of `genome` with a layer added, removed or changed, all widths rescaled, or one gene changed.

        A mutation of the layers that `depth` does not allow changes a network gene instead.
        """
        layers, values = list(genome["layers"]), genome
        index = int(rng.integers(len(layers))) if layers else 0
        mutation = rng.choice(["add", "remove", "change", "rescale", "network"], p=[0.15, 0.1, 0.3, 0.2, 0.25])
        if mutation == "add" and len(layers) < self.config.depth.max:
            index = int(rng.integers(len(layers) + 1))
            layers.insert(index, self._sample_inserted_layer(layers[:index], rng))
        elif mutation == "remove" and len(layers) > self.config.depth.min:
            del layers[index]
        elif mutation == "change" and layers:
            layers[index] = self._mutate_layer(layers[index], rng)
        elif mutation == "rescale":
            layers = scale_widths(layers, math.exp(rng.normal(0, _RESCALE_LOG_STD)))
        else:
            values = mutate_one_value(values, self.network_genes, rng)
        return self._repair_genome(layers, values)

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a child by cut-and-splice crossover of the layers and uniform crossover of the network genes."""
        values = {name: (first if rng.random() < 0.5 else second)[name] for name in self.network_genes}
        return self._repair_genome(splice_sequences(first["layers"], second["layers"], rng), values)

    def get_layer_specs(self, genome: Genome) -> list[LayerSpec]:
        """Return the spec of each layer of `genome`, including the output layer."""
        # Callers ask about one genome many times in a row, and never modify it, so it is cached by identity.
        if self._cached_plan[0] is not genome:
            self._cached_plan = genome, plan_layers(genome, self.shape, self.outputs)
        return self._cached_plan[1]

    def cost(self, genome: Genome) -> dict[str, int]:
        """Return the exact number of parameters, and of FLOPs per example."""
        specs = self.get_layer_specs(genome)
        return {"params": sum(spec.param_count for spec in specs), "flops": sum(spec.flop_count for spec in specs)}

    def features(self, genome: Genome) -> Sequence[float]:
        """Return the surrogate's features: depth, widths, layer counts, map sizes and the network genes that vary."""
        specs = self.get_layer_specs(genome)
        weighted_specs = [spec for spec in specs[:-1] if spec.weight_count]
        log_widths = [math.log(spec.output_shape[0]) for spec in weighted_specs] or [0.0]
        features = [math.log(len(log_widths)) / 2, log_widths[0] / 8, log_widths[-1] / 8]
        features += [min(log_widths) / 4, max(log_widths) / 8]
        kinds = [spec.kind for spec in specs]
        features += [math.sqrt(kinds.count(kind)) / 4 for kind in self.genes_by_kind]
        if len(self.shape) == 3:
            conv_specs = [spec for spec in weighted_specs if len(spec.output_shape) == 3]
            log_areas = [math.log(math.prod(spec.output_shape[1:])) for spec in conv_specs] or [0.0]
            mean_kernel = sum(spec.kernel for spec in conv_specs) / max(len(conv_specs), 1)
            features += [log_areas[0] / 8, log_areas[-1] / 8, mean_kernel / 10, math.log(specs[-1].flat_input_size) / 8]
        for name, gene in self.network_genes.items():
            if not gene.is_fixed:
                features += [feature / 2 for feature in gene.encode_value(genome[name])]
        return features

    def describe(self, genome: Genome) -> str:
        """Return a one-line description of the architecture, such as "4 > 16 > 3 (relu, dropout 0.1)"."""
        specs = self.get_layer_specs(genome)
        labels = ["x".join(map(str, self.shape))]
        for spec in specs:
            labels += spec.layer.format_labels(spec)
        settings = [genome["activation"]] if specs[-1].context.activation else []
        if any(spec.context.norm != "none" and len(spec.input_shape) == 1 for spec in specs):
            settings.append(f"{genome['norm']} norm")
        if genome["dropout"] and settings:
            settings.append(f"dropout {genome['dropout']:g}")
        return " > ".join(labels) + f" ({', '.join(settings) or 'linear'})"

    def build_module(self, genome: Genome) -> nn.Module:
        """Return the network of `genome`, with initial weights from torch's global random generator."""
        from neuroevo.encodings.layers.blocks import build_chain

        return build_chain(self.get_layer_specs(genome), self.shape)

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Copy the `weights` of `parent` into `child`, the network of `genome`, wherever their layers match."""
        from neuroevo.encodings.inheritance import align_layers, copy_chain_weights

        parent_indices = align_layers(genome["layers"], parent["layers"])
        copy_chain_weights(child, self.get_layer_specs(genome), self.get_layer_specs(parent), parent_indices, weights)

    def _sample_layer(self, rng: Generator) -> Genome:
        kind = str(rng.choice(list(self.genes_by_kind)))
        return {"kind": kind, **_sample_values(self.genes_by_kind[kind], rng)}

    def _sample_inserted_layer(self, preceding_layers: Sequence[Genome], rng: Generator) -> Genome:
        """Return a random layer as wide as its input, since a random width is usually a bottleneck or oversized."""
        layer = self._sample_layer(rng)
        widths = [preceding["width"] for preceding in preceding_layers if "width" in preceding]
        return {**layer, "width": widths[-1], "stride": 1} if widths else layer

    def _mutate_layer(self, layer: Genome, rng: Generator) -> Genome:
        """Return `layer` with a resampled kind, or with one gene changed."""
        genes = self.genes_by_kind[layer["kind"]]
        if not genes or rng.random() < _CHANGE_KIND_PROBABILITY:
            return {**self._sample_layer(rng), **{name: layer[name] for name in genes}}
        if "width" in genes and rng.random() < _CHANGE_WIDTH_PROBABILITY:
            return {**layer, "width": _round_width(genes["width"].mutate_value(layer["width"], rng))}
        return mutate_one_value(layer, genes, rng)

    def _repair_genome(self, layers: Sequence[Genome], network_values: Genome) -> Genome:
        """Return the nearest genome in the search space, in a canonical form, so equal networks have equal genomes."""
        depth, genes_by_kind = self.config.depth, self.genes_by_kind
        repaired = [layer for layer in layers if layer["kind"] in genes_by_kind][: depth.max]
        while len(repaired) < depth.min:
            repaired.append(repaired[-1] if repaired else {"kind": next(iter(genes_by_kind))})
        # A layer on feature maps cannot follow a flat one.
        repaired.sort(key=lambda layer: get_layer(layer["kind"]).is_flat)
        repaired = [{"kind": layer["kind"], **_clip_values(layer, genes_by_kind[layer["kind"]])} for layer in repaired]
        while len(repaired) > depth.min and (index := find_redundant_layer(repaired, self._max_input_side)) is not None:
            del repaired[index]
        return {"layers": repaired, **_clip_values(network_values, self.network_genes)}


def _round_width(width: float) -> int:
    """Round large widths to multiples of 4 or 8: finer steps change little, and fill SIMD registers poorly."""
    multiple = 8 if width > 48 else 4 if width > 24 else 1
    return round(width / multiple) * multiple


def scale_widths(layers: Sequence[Genome], factor: float) -> list[Genome]:
    """Multiply each width by `factor`. Repair drops the `width` of a kind that has no such gene."""
    return [{**layer, "width": _round_width(layer.get("width", 0) * factor)} for layer in layers]


def _sample_values(genes: Mapping[str, Gene], rng: Generator) -> Genome:
    return {name: gene.sample_value(rng) for name, gene in genes.items()}


def _clip_values(values: Genome, genes: Mapping[str, Gene]) -> Genome:
    """Return the nearest allowed value of each of `genes`, or its default if `values` has none."""
    return {name: gene.get_nearest_value(values.get(name)) for name, gene in genes.items()}


def mutate_one_value(values: Genome, genes: Mapping[str, Gene], rng: Generator) -> Genome:
    """Return `values` with one of the `genes` that are not fixed changed."""
    mutable_names = [name for name, gene in genes.items() if not gene.is_fixed]
    if not mutable_names:
        return values
    name = mutable_names[rng.integers(len(mutable_names))]
    return {**values, name: genes[name].mutate_value(values[name], rng)}


def _complete_values(values: Genome, genes_type: type[GeneSet]) -> Genome:
    """Validate `values` as single-valued genes of `genes_type`, and return them with defaults for the other genes."""
    range_names = _get_range_gene_names(genes_type)
    domains = {name: {"min": value, "max": value} if name in range_names else [value] for name, value in values.items()}
    return _clip_values({}, genes_type.parse(domains).get_genes())


@cache
def _get_range_gene_names(genes_type: type[GeneSet]) -> set[str]:
    annotations = {name: field.annotation for name, field in genes_type.model_fields.items()}
    return {name for name, cls in annotations.items() if isinstance(cls, type) and issubclass(cls, IntRangeGene)}


def _validate_layer_sequence(layers: Sequence[Genome]) -> None:
    """Raise InputError if there are too many `layers`, or if a layer on feature maps follows a flat one."""
    if len(layers) > MAX_LAYER_COUNT:
        raise InputError(f"layers has {len(layers)} entries; there may be {MAX_LAYER_COUNT} layers at most.")
    is_flat = [get_layer(layer["kind"]).is_flat for layer in layers]
    if is_flat != sorted(is_flat):
        flat_kinds = format_names(kind for kind in get_layer_kinds() if get_layer(kind).is_flat)
        actual_kinds = format_names(layer["kind"] for layer in layers)
        raise InputError(f"Layers of the kinds {flat_kinds} must come last; got {actual_kinds}.")
