"""EvoCNN's encoding (Sun, Xue, Zhang & Yen 2020): a variable-length list of layers, which the paper calls units."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

from numpy.random import Generator
from pydantic import Field, model_validator

from neuroevo.core.errors import InputError
from neuroevo.core.operators import apply_polynomial_mutation, apply_sbx_crossover
from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.chain_config import MAX_LAYER_COUNT
from neuroevo.encodings.dag import DagConfig, DagEncoding, Node
from neuroevo.encodings.genes import PositiveIntRangeGene
from neuroevo.encodings.layers.base import Shape
from neuroevo.encodings.variables import Float, Int

_MIN_INIT_STD = 1e-3  #: With 0, a layer's neurons would start identical and stay identical.


class MaxUnitCounts(Schema):
    """The maximum number of units of each kind."""

    conv: int = Field(default=5, ge=1, le=MAX_LAYER_COUNT)
    pool: int = Field(default=3, ge=0, le=MAX_LAYER_COUNT)
    dense: int = Field(default=3, ge=1, le=MAX_LAYER_COUNT)


class EvoCnnConfig(DagConfig):
    """The gene ranges of an `EvoCnnEncoding`."""

    most: MaxUnitCounts = MaxUnitCounts()
    kernel: PositiveIntRangeGene
    maps: PositiveIntRangeGene  #: A convolution's channel count.
    pool: PositiveIntRangeGene  #: A pooling layer's kernel size and stride.
    units: PositiveIntRangeGene  #: A dense layer's width.
    mean: tuple[float, float] = (-1, 1)  #: Of a layer's initial weights.
    deviation: tuple[float, float] = (0, 1)  #: The standard deviation of a layer's initial weights.

    @model_validator(mode="after")
    def _validate_deviation(self) -> Self:
        if self.deviation[0] < 0:
            raise InputError(f"`deviation` cannot be negative; got {list(self.deviation)}.")
        return self


class EvoCnnEncoding(DagEncoding):
    """CNNs of a convolution, then convolution and pooling units in any order, then dense units.

    A unit with weights also has genes for the mean and standard deviation of its initialization.
    """

    config_type = EvoCnnConfig
    config: EvoCnnConfig

    def __init__(self, config: Mapping[str, object], shape: Shape, output_count: int) -> None:
        super().__init__(config, shape, output_count)
        ranges = self.config
        kernel, channels, pool_size, width = (
            Int(gene.min, gene.max) for gene in (ranges.kernel, ranges.maps, ranges.pool, ranges.units)
        )
        init_genes = {"mean": Float(*ranges.mean), "deviation": Float(*ranges.deviation)}
        self._genes_by_kind: dict[str, dict[str, Float]] = {
            "conv": {"kernel": kernel, "width": channels, **init_genes},
            "pool": {"kernel": pool_size, "max": Int(0, 1)},
            "dense": {"width": width, **init_genes},
        }
        self._max_counts: dict[str, int] = ranges.most.model_dump()

    def decode_nodes(self, genome: Genome) -> list[Node]:
        """Return one node per unit."""
        return [
            Node("max" if unit["max"] else "mean", 0, unit["kernel"], unit["kernel"])
            if unit["kind"] == "pool"
            else Node(
                unit["kind"],
                unit["width"],
                unit.get("kernel", 1),
                normal_init=(unit["mean"], max(unit["deviation"], _MIN_INIT_STD)),
            )
            for unit in genome["units"]
        ]

    def sample(self, rng: Generator) -> Genome:
        """Return a genome with a random number of random units of each kind."""
        counts = {kind: int(rng.integers(min(1, limit), limit + 1)) for kind, limit in self._max_counts.items()}
        middle_kinds = rng.permutation(["conv"] * (counts["conv"] - 1) + ["pool"] * counts["pool"]).tolist()
        kinds = ("conv", *middle_kinds, *["dense"] * counts["dense"])
        return self._assemble_genome([self._sample_unit(kind, rng) for kind in kinds])

    def mutate(self, genome: Genome, rng: Generator) -> Genome:
        """Return a copy with one unit added, deleted or modified. An invalid addition or deletion modifies instead."""
        units, move = list(genome["units"]), rng.integers(3)
        index = int(rng.integers(len(units)))
        if move == 0:
            units.insert(index, self._sample_unit(str(rng.choice(list(self._genes_by_kind))), rng))
        elif move == 1:
            del units[index]
        if move == 2 or not self._is_valid_sequence([unit["kind"] for unit in units]):
            units = list(genome["units"])
            positions = apply_polynomial_mutation(self._encode_unit(units[index]), rng)
            units[index] = self._decode_unit(units[index]["kind"], positions)
        return self._assemble_genome(units)

    def cross(self, first: Genome, second: Genome, rng: Generator) -> Genome:
        """Return `first` with its n-th unit of each kind crossed with that of `second`, where one exists, by SBX."""
        partners = {
            kind: iter([unit for unit in second["units"] if unit["kind"] == kind]) for kind in self._genes_by_kind
        }

        def cross_unit(unit: Genome) -> Genome:
            if (partner := next(partners[unit["kind"]], None)) is None:
                return unit
            positions = apply_sbx_crossover(self._encode_unit(unit), self._encode_unit(partner), rng)
            return self._decode_unit(unit["kind"], positions)

        return self._assemble_genome([cross_unit(unit) for unit in first["units"]])

    def features(self, genome: Genome) -> Sequence[float]:
        """Return, for each kind, the logarithm of its unit count and the mean of each gene in [0, 1]."""
        features = []
        for kind, genes in self._genes_by_kind.items():
            rows = [self._encode_unit(unit) for unit in genome["units"] if unit["kind"] == kind] or [[0.5] * len(genes)]
            features += [math.log(len(rows)) / 2, *(sum(column) / len(rows) for column in zip(*rows, strict=True))]
        return features

    def _is_valid_sequence(self, kinds: list[str]) -> bool:
        is_dense = [kind == "dense" for kind in kinds]
        is_within_counts = all(kinds.count(kind) <= limit for kind, limit in self._max_counts.items())
        return is_within_counts and kinds[0] == "conv" and is_dense[-1] and is_dense == sorted(is_dense)

    def _encode_unit(self, unit: Genome) -> list[float]:
        return [gene.get_coordinate(unit[name]) for name, gene in self._genes_by_kind[unit["kind"]].items()]

    def _decode_unit(self, kind: str, positions: Sequence[float]) -> Genome:
        pairs = zip(self._genes_by_kind[kind].items(), positions, strict=True)
        return {"kind": kind, **{name: round(gene.decode_value(position), 4) for (name, gene), position in pairs}}

    def _sample_unit(self, kind: str, rng: Generator) -> Genome:
        return self._decode_unit(kind, rng.random(len(self._genes_by_kind[kind])).tolist())

    def _assemble_genome(self, units: list[Genome]) -> Genome:
        return {"units": units, **self.training_genes}
