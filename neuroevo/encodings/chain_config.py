"""The schema of a chain encoding's TOML file. The schemas of its layers are derived from the layer registry."""

from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, create_model, model_validator

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.encodings.genes import (
    CategoricalGene,
    GeneSet,
    IntRangeGene,
    PositiveIntRangeGene,
    define_default_choice,
)
from neuroevo.encodings.layers.base import get_layer, get_layer_kinds

MAX_LAYER_COUNT = 64
Fraction = Annotated[float, Field(ge=0, lt=1)]
Activation = Literal["relu", "silu", "gelu", "tanh"]
Norm = Literal["none", "layer", "batch"]
Augment = Literal["none", "shift", "flip", "shift+flip"]


class NetworkGenes(GeneSet):
    """The [genes] table: the genes that apply to the whole network and to its training."""

    activation: CategoricalGene[Activation] = define_default_choice("relu")
    norm: CategoricalGene[Norm] = define_default_choice("none")
    grid: CategoricalGene[Annotated[int, Field(ge=0)]] = define_default_choice(0)
    dropout: CategoricalGene[Fraction] = define_default_choice(0.0)
    rate: CategoricalGene[Annotated[float, Field(gt=0)]] = define_default_choice(0.004)  #: Peak learning rate.
    weight_decay: CategoricalGene[Annotated[float, Field(ge=0)]] = define_default_choice(0.0)
    smoothing: CategoricalGene[Fraction] = define_default_choice(0.0)  #: Label smoothing.
    augment: CategoricalGene[Augment] = define_default_choice("none")
    batch: CategoricalGene[Annotated[int, Field(ge=2)]] = define_default_choice(128)  #: Batch size.


#: The training hyperparameters of a genome that has no genes for them.
TRAINING_DEFAULTS = {
    name: NetworkGenes.model_fields[name].default[0]
    for name in ("rate", "weight_decay", "smoothing", "augment", "batch")
}


class NetworkGeneValues(Schema):
    """One optional value for each gene of `NetworkGenes`."""

    activation: Activation | None = None
    norm: Norm | None = None
    grid: int | None = None
    dropout: float | None = None
    rate: float | None = None
    weight_decay: float | None = None
    smoothing: float | None = None
    augment: Augment | None = None
    batch: int | None = None


@cache
def _create_layers_schema(kinds: tuple[str, ...]) -> type[Schema]:
    """Return the schema of the [layers] table: an optional gene set for each of `kinds`."""
    fields: dict[str, Any] = {kind: (get_layer(kind).genes_type | None, None) for kind in kinds}
    return create_model("LayersConfig", __base__=Schema, **fields)


@cache
def _create_layer_values_schema(kinds: tuple[str, ...]) -> type[Schema]:
    """Return the schema of one explicit layer: its kind, a relative width, and optional values for all other genes."""
    fields: dict[str, Any] = {"kind": (Literal[kinds], ...), "width": (float, Field(default=1, gt=0))}
    for kind in kinds:
        for name, field in get_layer(kind).genes_type.model_fields.items():
            value_type = type(field.default[0]) if isinstance(field.default, list) else float | str
            fields.setdefault(name, (value_type | None, None))
    return create_model("LayerValues", __base__=Schema, **fields)


def _parse_layers_table(table: object) -> dict[str, GeneSet]:
    """Return the gene set of each kind that `table` allows, in registry order."""
    layers = _create_layers_schema(get_layer_kinds()).model_validate(table)
    return {kind: gene_set for kind, gene_set in layers if gene_set is not None}


def _parse_layer_values(values: object) -> dict[str, object]:
    return vars(_create_layer_values_schema(get_layer_kinds()).model_validate(values))


class InitialGenome(Schema):
    """A [[starters]] entry: a network for the initial population, whose widths are multiplied by each `scale`."""

    layers: list[Annotated[Genome, PlainValidator(_parse_layer_values)]]
    scale: PositiveIntRangeGene = PositiveIntRangeGene(min=1, max=1)
    genes: NetworkGeneValues = NetworkGeneValues()


class ChainConfig(Schema):
    """The contents of a chain encoding's TOML file, which define its search space."""

    description: str = ""
    family: Literal["chain"] = "chain"
    depth: IntRangeGene  #: The number of hidden layers.
    layers: Annotated[dict[str, GeneSet], PlainValidator(_parse_layers_table)]
    genes: NetworkGenes = Field(default_factory=NetworkGenes)
    starters: list[InitialGenome] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        if not self.layers:
            raise InputError("[layers] allows no kind of layer.")
        if self.depth.max > MAX_LAYER_COUNT:
            raise InputError(f"depth.max is {self.depth.max}; the limit is {MAX_LAYER_COUNT}.")
        return self
