"""The schema of a tabular encoding's TOML file: a chain's, with input recipes, teachers and further genes."""

from typing import Annotated, Literal

from pydantic import Field

from neuroevo.core.schema import Schema
from neuroevo.data.table_profile import TableProfile
from neuroevo.encodings.chain_config import ChainConfig, Fraction, InitialGenome, NetworkGenes, NetworkGeneValues
from neuroevo.encodings.genes import CategoricalGene, define_default_choice

#: The ways to encode a column. Their order is that of a network's features.
InputKind = Literal["raw", "piecewise", "threshold", "periodic", "quantile", "embedding", "target"]
Count = Annotated[int, Field(ge=0, le=1024)]


class TabularGenes(NetworkGenes):
    """The [genes] table of a tabular encoding."""

    input_dropout: CategoricalGene[Fraction] = define_default_choice(0.0)
    #: During training, each feature is scaled by its column's importance to this power.
    emphasis: CategoricalGene[Annotated[float, Field(ge=0, le=1)]] = define_default_choice(0.0)
    labels: CategoricalGene[Literal["data", "teacher"]] = define_default_choice("data")
    loss: CategoricalGene[Literal["squared", "huber"]] = define_default_choice("squared")
    target_transform: CategoricalGene[Literal["none", "log"]] = define_default_choice("none")


class TabularGeneValues(NetworkGeneValues):
    """One optional value for each gene of `TabularGenes`."""

    input_dropout: float | None = None
    emphasis: float | None = None
    labels: Literal["data", "teacher"] | None = None
    loss: Literal["squared", "huber"] | None = None
    target_transform: Literal["none", "log"] | None = None


class InputRecipe(Schema):
    """A rule that gives input genes for any table."""

    columns: int | None = Field(default=None, ge=1)  #: The number of most important columns to use; None for all.
    number: Literal["raw", "quantile", "none"] = "raw"
    category: Literal["raw", "target", "embedding", "none"] = "raw"
    piecewise: Count = 0  #: Bins for a column of average importance.
    periodic: Count = 0  #: Harmonics for a column of average importance.
    thresholds: Count = 0  #: The number of splits with the highest gains, over all the columns.


class TabularInitialGenome(InitialGenome):
    """A [[starters]] or [[teachers]] entry. It stands for one network for each scale and each recipe in `inputs`."""

    genes: TabularGeneValues = TabularGeneValues()
    inputs: list[InputRecipe] = Field(default=[InputRecipe()], min_length=1)


class TabularConfig(ChainConfig):
    """The contents of a tabular encoding's TOML file, with the profile of the table that a run adds."""

    family: Literal["tabular"]  # type: ignore[assignment]
    input_kinds: list[InputKind] = Field(default=["raw"], min_length=1)
    genes: TabularGenes = Field(default_factory=TabularGenes)
    starters: list[TabularInitialGenome] = Field(default_factory=list)  # type: ignore[assignment]
    teachers: list[TabularInitialGenome] = Field(default_factory=list)
    profile: TableProfile
    classes: int  #: The number of classes; 0 for regression.
    #: The columns that a module receives; None for all. A loaded model leaves out those that it does not use.
    present_columns: list[int] | None = None
