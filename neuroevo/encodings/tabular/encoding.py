"""The tabular encoding: a chain of dense layers, with input genes for each column of one table.

A network's genome is a chain's, plus "inputs". An ensemble's is {"members": [genome, ...], "weights": [3, 1, ...]};
it has costs, a description and a module, but no variation.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome, TrialResult, get_genome_key
from neuroevo.data.table_profile import TableProfile
from neuroevo.encodings.chain import ChainEncoding, mutate_one_value, scale_widths
from neuroevo.encodings.genes import CategoricalGene
from neuroevo.encodings.layers.base import LayerSpec, Shape
from neuroevo.encodings.layers.dense import DENSE_KIND
from neuroevo.encodings.layers.planning import plan_layers
from neuroevo.encodings.tabular.config import InputRecipe, TabularConfig, TabularInitialGenome
from neuroevo.encodings.tabular.importances import decode_importances
from neuroevo.encodings.tabular.input_genes import KINDS, InputSpace
from neuroevo.encodings.tabular.input_plan import create_input_plan

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import Tensor, nn

_INPUT_MUTATION_PROBABILITY = 0.4
_AIMED_MUTATION_PROBABILITY = 0.2
_REGULARIZERS = ("dropout", "input_dropout", "weight_decay")
_SCALE_RATIO = 1.3  # The maximum ratio between consecutive scales of an initial genome.
_DESCRIBED_COLUMN_COUNT = 8  # The surrogate sees the encodings of this many most important columns one by one.
# Importances relative to the highest: those at which a teacher may drop a column, and above which a student needs it.
_NEGLIGIBLE_RATIOS, _ESSENTIAL_RATIO = (1 / 256, 1 / 64, 1 / 32), 1 / 10
_PRUNING_RATIO, _MIN_PRUNED_SCALE, _MIN_PRUNED_PARAMETER_COUNT = 0.78, 0.015, 40
_STUDENT_GENES = {"labels": "teacher", "dropout": 0.0, "input_dropout": 0.0, "smoothing": 0.0, "loss": "squared"}


def is_ensemble(genome: Genome) -> bool:
    """Return whether `genome` is an ensemble's."""
    return "members" in genome


class TabularEncoding(ChainEncoding):
    """The search space of MLPs with input genes, for the table whose profile is in `config`."""

    config: TabularConfig
    config_type = TabularConfig
    cost_names = ("inputs",)
    needs_table_profile = True
    offspring = 120

    def __init__(self, config: Mapping[str, object], shape: Shape, outputs: int) -> None:
        super().__init__(config, shape, outputs)
        if not self.supports_packing or DENSE_KIND not in self.genes_by_kind or self.config.genes.norm.root != ["none"]:
            raise InputError(
                'it needs dense layers, and supports only those and skip, with norm = ["none"]. Use --encoding mlp.'
            )
        self.profile, self.classifies = self.config.profile, bool(self.config.classes)
        self._settings = config
        self.input_space = InputSpace(self.profile, self.config.input_kinds)
        #: Preprocessed training rows, on which inheritance measures importance. Only training needs them.
        self.sample_rows = np.zeros((2, *shape), np.float32)
        fixed_genes: dict[str, str | float] = {"loss": "squared"} if self.classifies else {"smoothing": 0.0}
        fixed_genes |= {} if self.profile.log_transform else {"target_transform": "none"}
        self.network_genes |= {name: CategoricalGene([value]) for name, value in fixed_genes.items()}
        self._described_columns = np.argsort(-self.input_space.importances, kind="stable")[:_DESCRIBED_COLUMN_COUNT]

    def get_initial_genomes(self) -> list[Genome]:
        """Return each [[starters]] entry with each of its input recipes, at geometrically spaced scales."""
        return self._initial_genomes

    def get_teacher_genomes(self) -> list[list[Genome]]:
        """Return the networks of each [[teachers]] entry and input recipe, from the narrowest to the widest."""
        ladders = (ladder for entry in self.config.teachers for ladder in self._expand_entry(entry))
        return [list(map(self.convert_to_teacher, ladder)) for ladder in ladders]

    def convert_to_teacher(self, genome: Genome) -> Genome:
        """Return `genome` with the data's labels, and with larger batches, which amortize a wide network's updates."""
        return {**genome, "labels": "data", "batch": 2 * self.network_genes["batch"].root[0]}

    def create_genome(self, layers: Sequence[int | Genome], genes: Genome) -> Genome:
        """Return the genome of an explicitly given network, which takes every column raw."""
        defaults = {name: gene.root[0] for name, gene in self.network_genes.items()}
        levels = self.input_space.apply_recipe(InputRecipe())
        return self._set_levels({**defaults, **super().create_genome(layers, genes)}, levels)

    def sample(self, rng: Generator) -> Genome:
        """Return a random chain with random input genes."""
        return self._set_levels(super().sample(rng), self.input_space.sample_levels(rng))

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy of `genome` with a mutation of its chain or of its input genes."""
        return self.mutate_with_feedback(genome, None, rng)

    def mutate_with_feedback(self, genome: Genome, result: TrialResult | None, rng: Generator) -> Genome:
        """Return a mutant that is aimed by the parent's `result`: by its column importances, and whether it overfit."""
        draw = rng.random()
        if draw < _INPUT_MUTATION_PROBABILITY:
            levels = self.input_space.mutate_levels(self.get_levels(genome), self._get_importances(result), rng)
            return self._set_levels(genome, levels)
        if result and draw < _INPUT_MUTATION_PROBABILITY + _AIMED_MUTATION_PROBABILITY:
            return self._adjust_capacity(genome, -1 if result.is_overfit else 1, rng)
        return {**super().mutate(genome, rng), "inputs": genome["inputs"]}

    def mutate_teacher(self, genome: Genome, result: TrialResult | None, rng: Generator) -> Genome:
        """Return a mutant that stays wide and keeps its important columns, since a teacher's size does not matter."""
        operation = rng.choice(["capacity", "gene", "width", "resolution", "prune"], p=[0.3, 0.25, 0.15, 0.2, 0.1])
        levels = self.get_levels(genome)
        if operation == "capacity" and result:
            return self._adjust_capacity(genome, -1 if result.is_overfit else 1, rng)
        if operation == "width":
            return self._scale_genome(genome, float(rng.choice([0.8, 1.25, 1.5])))
        if operation == "resolution":
            return self._set_levels(genome, self.input_space.rescale_levels(levels, rng))
        if operation == "prune":
            return self._set_levels(genome, levels * (self._get_importances(result) > rng.choice(_NEGLIGIBLE_RATIOS)))
        return mutate_one_value(genome, self.network_genes, rng)

    def _adjust_capacity(self, genome: Genome, direction: int, rng: Generator) -> Genome:
        """Return `genome` wider or less regularized if `direction` is 1, and more regularized if it is -1."""
        name = _REGULARIZERS[rng.integers(len(_REGULARIZERS))]
        choices = [choice for choice in self.network_genes[name].root if (genome[name] - choice) * direction > 0]
        if choices:
            return {**genome, name: min(choices, key=lambda choice: abs(choice - genome[name]))}
        return self._scale_genome(genome, rng.uniform(1.15, 1.5) ** direction)

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return a child of the chains' crossover, in which each column has the input genes of a random parent."""
        first_levels, second_levels = self.get_levels(first), self.get_levels(second)
        levels = np.where(rng.random(first_levels.shape[1]) < 0.5, first_levels, second_levels)
        return self._set_levels(super().cross(first, second, rng), levels)

    def create_students(self, teacher: Genome, result: TrialResult, rng: Generator) -> list[Genome]:
        """Return ever smaller networks, each pruned from the last in its widths and its least important features."""
        importances, levels = self._get_importances(result), self.get_levels(teacher)
        genes = {**teacher, **_STUDENT_GENES, "weight_decay": 0.01, "rate": 2 * teacher["rate"]}
        students: list[Genome] = []
        student, scale = teacher, 1.0
        while (size := self.cost(student)["params"]) > _MIN_PRUNED_PARAMETER_COUNT and scale > _MIN_PRUNED_SCALE:
            scale *= _PRUNING_RATIO
            # Features are pruned to the extent that they account for the parameters, and that some are dispensable.
            first_layer_fraction = self.get_layer_specs(student)[0].param_count / size
            counts = self.input_space.count_features(levels).sum(axis=0)
            dispensable_fraction = 1 - (importances[counts > 0] > _ESSENTIAL_RATIO).sum() / counts.sum()
            fraction = (1 - _PRUNING_RATIO) * min(2 * first_layer_fraction, 1) * min(2 * dispensable_fraction + 0.2, 1)
            if rng.random() < fraction * counts.sum():
                levels = self.input_space.prune_levels(levels, importances, fraction, rng)
            students.append(student := self._set_levels(self._scale_genome(genes, scale), levels))
            levels = self.get_levels(student)
        return students

    def replace_profile(self, profile: TableProfile) -> TabularEncoding:
        """Return the same search space for other rows of the table."""
        return TabularEncoding({**self._settings, "profile": profile}, self.shape, self.outputs)

    def repair_inputs(self, genome: Genome) -> Genome:
        """Return `genome` with the nearest input genes that this encoding's profile supports."""
        return self._set_levels(genome, self.get_levels(genome))

    def get_levels(self, genome: Genome) -> np.ndarray:
        """Return the input genes as a matrix by kind and column. For an ensemble, they are its members' maximum."""
        if is_ensemble(genome):
            return np.max([self.get_levels(member) for member in genome["members"]], axis=0)
        return self.input_space.decode_levels(genome["inputs"])

    def get_used_columns(self, genome: Genome) -> list[int]:
        """Return the indices of the columns that the model reads."""
        return np.flatnonzero(self.get_levels(genome).any(axis=0)).tolist()

    def get_layer_specs(self, genome: Genome) -> list[LayerSpec]:
        """Return the specs of the dense layers. The first takes the features."""
        if self._cached_plan[0] is not genome:
            feature_count = int(self.input_space.count_features(self.get_levels(genome)).sum())
            self._cached_plan = genome, plan_layers(genome, (feature_count,), self.outputs)
        return self._cached_plan[1]

    def cost(self, genome: Genome) -> dict[str, int]:
        """Return the parameters, with those of the input layer; the FLOPs; and the number of used columns."""
        levels = self.get_levels(genome)
        if is_ensemble(genome):
            costs = list(map(self.cost, genome["members"]))
            cost = {name: sum(member_cost[name] for member_cost in costs) for name in ("params", "flops")}
        else:
            cost = super().cost(genome)
            cost["params"] += self.input_space.count_parameters(levels)
        return cost | {"inputs": int(levels.any(axis=0).sum())}

    def features(self, genome: Genome) -> Sequence[float]:
        """Return the chain's features, the importance that the used columns cover, and the encodings' resolutions."""
        levels, importances = self.get_levels(genome), self.input_space.importances
        resolutions = np.sqrt(levels)
        uncovered = importances[~levels.any(axis=0)].sum()
        by_column = resolutions[:, self._described_columns].max(axis=0) * np.sqrt(importances[self._described_columns])
        summary = [math.sqrt(uncovered), *(resolutions @ importances / 4), *(by_column / 3)]
        return [*super().features(genome), *map(float, summary)]

    def describe(self, genome: Genome) -> str:
        """Return a line such as "12 > 16 > 3 (relu) on 5 columns: 4 raw, 8 threshold"."""
        levels = self.get_levels(genome)
        columns = f"{(count := levels.any(axis=0).sum())} column{'s' * bool(count > 1)}"
        if is_ensemble(genome):
            return f"ensemble of {len(genome['members'])} on {columns}"
        counts = self.input_space.count_features(levels).sum(axis=1)
        kinds = ", ".join(f"{count} {kind}" for kind, count in zip(KINDS, counts, strict=True) if count)
        layers = super().describe(genome).partition(" > ")[2]
        return f"{counts.sum()} > {layers} on {columns}: {kinds}"

    def build_module(self, genome: Genome) -> nn.Module:
        """Return the network or the ensemble of `genome`, with initial weights from torch's global generator."""
        from neuroevo.encodings.layers.blocks import build_chain
        from neuroevo.encodings.tabular.modules import InputLayer, TabularNetwork
        from neuroevo.kernels.ensemble import EnsembleModule

        if is_ensemble(genome):
            return EnsembleModule(list(map(self.build_module, genome["members"])), self.classifies, genome["weights"])
        specs, sizes = self.get_layer_specs(genome), self.input_space.get_sizes(self.get_levels(genome))
        inputs = InputLayer(create_input_plan(self.profile, sizes, self._input_offsets, genome["emphasis"]))
        log_transform = self.profile.log_transform if genome["target_transform"] == "log" else None
        return TabularNetwork(inputs, build_chain(specs, specs[0].input_shape), self.classifies, log_transform)

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Copy the parent's `weights` into `child`. A narrower layer gets the most important units."""
        import torch

        from neuroevo.encodings.tabular.inheritance import convert_body_weights, sort_units_by_importance
        from neuroevo.encodings.tabular.modules import TabularNetwork

        if all(genome[name] == parent[name] for name in ("layers", "inputs")):
            child.load_state_dict(weights)
            return
        parent_module, rows = self.build_module(parent).eval(), torch.tensor(self.sample_rows)
        assert isinstance(parent_module, TabularNetwork) and isinstance(child, TabularNetwork)
        parent_module.load_state_dict(weights)
        if genome["layers"] != parent["layers"]:
            sort_units_by_importance(parent_module, rows)
        body_weights = convert_body_weights(parent_module, child.inputs, rows)
        super().inherit_weights(child.body, genome, {**parent, "inputs": genome["inputs"]}, body_weights)

    @cached_property
    def _input_offsets(self) -> np.ndarray:
        """The index of each column's first input, among the inputs of the present columns."""
        widths, present_columns = self.input_space.widths, self.config.present_columns
        if present_columns is not None:
            widths = widths * np.isin(np.arange(len(widths)), present_columns)
        return widths.cumsum() - widths

    @cached_property
    def _initial_genomes(self) -> list[Genome]:
        genomes = (genome for entry in self.config.starters for row in self._expand_entry(entry) for genome in row)
        return list({get_genome_key(genome): genome for genome in genomes}.values())

    def _expand_entry(self, entry: TabularInitialGenome) -> list[list[Genome]]:
        """Return the genomes of `entry` by input recipe, then by scale."""
        scale_count = 1 + math.ceil(math.log(entry.scale.max / entry.scale.min, _SCALE_RATIO))
        chains = [
            self._repair_genome(scale_widths(entry.layers, scale), dict(entry.genes))
            for scale in np.geomspace(entry.scale.min, entry.scale.max, scale_count)
        ]
        inputs = (self.input_space.encode_levels(self.input_space.apply_recipe(recipe)) for recipe in entry.inputs)
        return [[{**chain, "inputs": genes} for chain in chains] for genes in inputs]

    def _get_importances(self, result: TrialResult | None) -> np.ndarray:
        """Return the columns' importances relative to the highest: those that `result` measured, else the profile's."""
        if result and result.column_importances:
            return decode_importances(result.column_importances)
        return self.input_space.importances / self.input_space.importances.max()

    def _repair_genome(self, layers: Sequence[Genome], network_values: Genome) -> Genome:
        """Also make the first layer dense, as the batched kernel requires."""
        genome = super()._repair_genome(layers, network_values)
        if genome["layers"] and genome["layers"][0]["kind"] != DENSE_KIND:
            return super()._repair_genome([{"kind": DENSE_KIND}, *genome["layers"][1:]], network_values)
        return genome

    def _scale_genome(self, genome: Genome, factor: float) -> Genome:
        return {**self._repair_genome(scale_widths(genome["layers"], factor), genome), "inputs": genome["inputs"]}

    def _set_levels(self, genome: Genome, levels: np.ndarray) -> Genome:
        return {**genome, "inputs": self.input_space.encode_levels(levels)}
