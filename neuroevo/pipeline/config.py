"""The schemas of a pipeline and of a launch, and their construction from a TOML file, options and --set."""

import datetime
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from neuroevo.core.budget import Budget
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.plugins import import_reference
from neuroevo.core.registry import read_toml
from neuroevo.core.schema import Schema, make_unknown_setting_error
from neuroevo.data.config import DataConfig
from neuroevo.generative.config import GanConfig

type _Table = dict[str, Any]  # A TOML table.

_DEFAULT_SECONDS = 300
_REFERENCE_SETTINGS = ("function", "cost", "space", "start")  # Each accepts a reference of the form "module:name".
_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60, "min": 60, "s": 1, "sec": 1}
_DURATION_TERM = r"(\d+\.?\d*|\.\d+) ?(d|h|min|m|sec|s) ?"


def _parse_duration(value: object) -> object:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if not isinstance(value, str) or re.fullmatch(r"-?[\d.]+", text := value.strip().lower()):
        return value
    if not re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        raise InputError(f"Cannot read the duration {value!r}. Write it like 90s, 10m or 1h30m.")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_DURATION_TERM, text))


def _convert_to_list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float | dict) else value


def split_method_settings(component: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name and the settings of a component that is specified by name, or as a table with a `method`."""
    settings = {"method": component} if isinstance(component, str) else dict(component)
    if "method" not in settings:
        raise InputError(f"{settings} needs a `method`, which names the component that the other settings configure.")
    return str(settings.pop("method")), settings


Duration = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, le=365 * 86_400)]
BudgetFraction = Annotated[float | None, Field(gt=0, le=1)]
ConstraintList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _OpenStageConfig(Schema):
    """A stage that accepts undeclared settings, which its method or its encoding validates."""

    model_config = ConfigDict(extra="allow")


class _StrategyStageConfig(Schema):
    """The settings of every stage that runs a search strategy."""

    strategy: str | dict[str, Any] = "guided"  #: A name, or a table of its `method` and settings.
    objectives: Annotated[list[str] | None, BeforeValidator(_convert_to_list)] = None
    limit: ConstraintList = Field(default_factory=list)
    population: int = Field(default=24, ge=2, le=10_000)
    share: BudgetFraction = None

    @property
    def method(self) -> str:
        return split_method_settings(self.strategy)[0]


class SearchConfig(_StrategyStageConfig):
    """A `search` stage: architecture search. docs/search.md describes the settings."""

    kind: Literal["search"]
    encoding: str = "auto"
    genes: dict[str, Any] = Field(default_factory=dict)  #: They override the encoding's genes of the same names.
    trainer: Annotated[list[str | dict[str, Any]], BeforeValidator(_convert_to_list)] = Field(
        default=["auto"], min_length=1
    )
    effort: int | None = Field(default=None, ge=1)
    epochs: float | None = Field(default=None, gt=0, le=1e6)
    finish: float = Field(default=0.4, ge=0, le=0.9)
    teach: Annotated[float, Field(ge=0, le=0.9)] | None = None  #: The teachers' fraction of the budget.
    folds: Annotated[int, Field(ge=2, le=20)] | Literal[0] = 5
    inherit: bool = True
    stop_early: bool = True
    pack: bool = True
    latency_batch: int = Field(default=1, ge=1, le=65_536)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class MinimizeConfig(_StrategyStageConfig):
    """A `minimize` stage. The settings that may contain the user's code are excluded from the manifest."""

    kind: Literal["minimize"]
    function: Any = Field(exclude=True)
    space: Any = Field(exclude=True)
    cost: Any = Field(default=None, exclude=True)
    start: Any = Field(default=(), exclude=True)


class GanStageConfig(GanConfig):
    """A `gan` stage: evolution of generators on islands."""

    kind: Literal["gan"]
    encoding: str = "auto"
    objectives: Annotated[list[Literal["error", "params", "flops"]], BeforeValidator(_convert_to_list)] = Field(
        default=["error", "params"]
    )
    islands: int | None = Field(default=None, ge=1, le=10_000)
    effort: int = Field(default=300, ge=1)
    genes: dict[str, Any] = Field(default_factory=dict)  #: Genes that are fixed to one value.
    share: None = None


class NetworkConfig(_OpenStageConfig):
    """A `network` stage: `count` untrained copies of one architecture. Undeclared settings are genes."""

    kind: Literal["network"]
    encoding: str = "auto"
    layers: list[int | dict[str, Any]] | None = None
    image_layers: list[int | dict[str, Any]] | None = None  #: It replaces `layers` for image data.
    count: int = Field(default=1, ge=1, le=10_000)

    @model_validator(mode="after")
    def _validate_layers(self) -> Self:
        if self.layers is None and self.encoding == "auto":
            raise InputError("A network stage needs `layers`, such as [16, 8].")
        return self

    def get_layers(self, has_images: bool) -> list[int | dict[str, Any]]:
        """Return the layers for image data or for tabular data."""
        return (self.image_layers if has_images else None) or self.layers or []


class SelectConfig(Schema):
    """A `select` stage: it passes on a subset of its input models."""

    kind: Literal["select"]
    keep: Literal["front", "best", "knee", "smallest"] | Annotated[int, Field(ge=1)] = "front"
    where: ConstraintList = Field(default_factory=list)


class EvolveConfig(_OpenStageConfig):
    """An `evolve` stage: gradient-free optimization of each model's weights."""

    kind: Literal["evolve"]
    method: str = "pso"
    generations: int | None = Field(default=None, ge=1)
    share: BudgetFraction = None


class TrainConfig(_OpenStageConfig):
    """A `train` stage: it trains each model with a gradient-based or other local method."""

    kind: Literal["train"]
    method: str = "auto"
    steps: int | None = Field(default=None, ge=1)
    share: BudgetFraction = None


class PruneConfig(Schema):
    """A `prune` stage: it outputs one pruned copy of each model for each sparsity."""

    kind: Literal["prune"]
    sparsity: Annotated[list[Annotated[float, Field(gt=0, lt=1)]], BeforeValidator(_convert_to_list)] = Field(
        min_length=1
    )


StageConfig = (
    SearchConfig
    | MinimizeConfig
    | GanStageConfig
    | NetworkConfig
    | SelectConfig
    | EvolveConfig
    | TrainConfig
    | PruneConfig
)
STAGES = {get_args(schema.model_fields["kind"].annotation)[0]: schema for schema in get_args(StageConfig)}


class PipelineConfig(Schema):
    """The settings that identify a run. They are stored in the manifest and cannot change on resume."""

    description: str = ""
    plugins: Annotated[list[str], BeforeValidator(_convert_to_list)] = Field(default_factory=list)
    seed: int = Field(default=0, ge=0)
    data: DataConfig = Field(default_factory=DataConfig)
    stage: list[Annotated[StageConfig, Field(discriminator="kind")]] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        kinds = [stage.kind for stage in self.stage]
        for kind in {"minimize", "gan"}.intersection(kinds):
            if len(kinds) > 1:
                raise InputError(f"A {kind} stage must be the only one: it makes no predictor for others to work on.")
            return self
        if kinds[0] not in ("search", "network"):
            raise InputError(f"A pipeline must begin with a search or a network; {kinds[0]} has no model to work on.")
        if "network" in kinds[1:]:
            raise InputError("A network stage must come first, or it would discard the models before it.")
        if not {"search", "evolve", "train"} & set(kinds):
            raise InputError("The pipeline trains nothing. Add a search, evolve or train stage.")
        searches = {(stage.encoding, repr(stage.genes)) for stage in self.stage if stage.kind == "search"}
        if len(searches) > 1 or len({getattr(stage, "encoding", "auto") for stage in self.stage} - {"auto"}) > 1:
            raise InputError("All of a pipeline's stages must use the same encoding.")
        fractions = [stage.share for stage in self.stage if hasattr(stage, "share")]
        if (total := sum(filter(None, fractions))) > 1 + 1e-9 or (total > 1 - 1e-9 and None in fractions):
            raise InputError(f"The stages' shares come to {total:g}. They must leave part of 1 for every stage.")
        return self

    @property
    def encoding(self) -> str:
        """The name of the encoding that the stages share, or "auto" if no stage sets one."""
        return next((name for stage in self.stage if (name := getattr(stage, "encoding", "auto")) != "auto"), "auto")

    def get_budget_fractions(self) -> list[float]:
        """Return each stage's fraction of the budget.

        Stages without a `share` divide the remainder equally. Stages that do not train get 0.
        """
        fractions = [getattr(stage, "share", 0) for stage in self.stage]
        default = (1 - sum(filter(None, fractions))) / max(1, fractions.count(None))
        return [default if fraction is None else fraction for fraction in fractions]


class LaunchConfig(Schema):
    """The budget and the execution settings of one launch. Except for `parallel`, they may change on resume."""

    time: Duration | None = None
    evaluations: int | None = Field(default=None, ge=1)
    generations: int | None = Field(default=None, ge=1)
    trial_timeout: Duration = 3600
    workers: int | None = Field(default=None, ge=0, le=1024)  #: None: one per GPU, or else one per core.
    parallel: int | None = Field(default=None, ge=1)
    device: str = "auto"
    scheduler: str | None = None
    client: Any = None
    tls: str | None = None
    insecure: bool = False
    worker_timeout: Duration = 600  #: How long to wait without a usable worker before the run fails.
    dry_run: bool = False
    same_results: bool = False  #: The user asserts that an edit of their function does not change its results.

    @model_validator(mode="after")
    def _validate_cluster(self) -> Self:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", self.device):
            raise make_unknown_name_error("device", self.device, ("auto", "cpu", "cuda", "cuda:0"))
        if ":" in self.device and self.is_remote:
            raise InputError(f"--device {self.device} names a GPU of this host. On a cluster, use --device cuda.")
        if sum(map(bool, (self.workers, self.scheduler, self.client is not None))) > 1:
            raise InputError("Give only one of --workers, --scheduler and client=.")
        if (self.tls or self.insecure) and not self.scheduler:
            raise InputError("--tls and --insecure go with --scheduler. A cluster that we start stays on loopback.")
        return self

    @property
    def is_remote(self) -> bool:
        """Whether the launch uses an existing Dask cluster, given by `scheduler` or `client`."""
        return bool(self.scheduler) or self.client is not None

    @property
    def budget(self) -> Budget:
        """The limits `time`, `evaluations` and `generations`. If none is set, the time limit is `_DEFAULT_SECONDS`."""
        counts = (self.evaluations, self.generations)
        return Budget(self.time or (None if any(counts) else _DEFAULT_SECONDS), *counts)


def build_configs(
    pipeline: str | Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[PipelineConfig, LaunchConfig]:
    """Read a pipeline, apply `overrides`, import its plugins, and return the validated configurations.

    A key of `overrides` is a path such as `stage.1.population`, or a setting name that occurs in only one table.
    """
    document = read_toml("pipeline", pipeline) if isinstance(pipeline, str) else dict(pipeline)
    stages, data, launch = document.get("stage"), document.setdefault("data", {}), dict[str, Any]()
    if not (isinstance(stages, list) and all(isinstance(table, dict) for table in (data, *stages))):
        raise InputError("A pipeline needs one or more [[stage]] tables, and [data] must be a table too.")
    # The copies keep the overrides out of the caller's tables.
    stages, data = document["stage"], document["data"] = list(map(dict, stages)), dict(data)
    tables_by_key = _index_settings(document, launch)
    if isinstance(pipeline, str) and isinstance(source := data.get("source"), str) and ":" not in source:
        data["source"] = str(Path(pipeline).parent / Path(source).expanduser())
    for key, value in overrides.items():
        _apply_override(key, value, stages, tables_by_key)
    directory = Path(pipeline).expanduser().parent if isinstance(pipeline, str) else None
    for stage in stages if any(stage["kind"] == "minimize" for stage in stages) else ():
        names = [name for name in _REFERENCE_SETTINGS if isinstance(stage.get(name), str)]
        stage |= {name: import_reference(stage[name], directory) for name in names}
    config = PipelineConfig.parse(document)
    for plugin in config.plugins:
        import_reference(plugin, directory)
    return config, LaunchConfig.parse(launch)


def _index_settings(document: _Table, launch: _Table) -> dict[str, list[_Table]]:
    """Return the tables that each override key can refer to."""
    tables: defaultdict[str, list[_Table]] = defaultdict(list, seed=[document])
    launch_names = [name for name in LaunchConfig.model_fields if name != "generations"]
    tables |= {name: [launch] for name in launch_names}
    tables |= {key: [document["data"]] for name in DataConfig.model_fields for key in (name, f"data.{name}")}
    for index, stage in enumerate(document["stage"]):
        if str(stage.get("kind")) not in STAGES:
            raise make_unknown_name_error(f"kind, in stage.{index},", stage.get("kind"), STAGES)
        for name in {*STAGES[stage["kind"]].model_fields, *stage}:
            tables[f"stage.{index}.{name}"].append(stage)
            tables[name] += [] if name in launch_names else [stage]
        if isinstance(stage.get("trainer"), dict):  # --set can override the settings that the file gives the trainer.
            stage["trainer"] = dict(stage["trainer"])
            tables |= {name: [stage["trainer"]] for name in stage["trainer"].keys() - tables.keys()}
    return tables


def _apply_override(key: str, value: object, stages: list[_Table], tables_by_key: Mapping[str, list[_Table]]) -> None:
    prefix, _, name = key.replace("-", "_").rpartition(".")
    # An open stage accepts any name here; its method validates it later.
    open_stages = [
        stage
        for index, stage in enumerate(stages)
        if prefix == f"stage.{index}" and issubclass(STAGES[stage["kind"]], _OpenStageConfig)
    ]
    if not (tables := open_stages or tables_by_key.get(key.replace("-", "_"))):
        raise make_unknown_setting_error(
            key, sorted(other for other in tables_by_key if ("." in other) == ("." in key))
        )
    if len(tables) > 1:
        raise InputError(f"Several stages have {key!r}. Say which, as in stage.{stages.index(tables[0])}.{key}.")
    tables[0][name] = _convert_to_list(value) if name in ("ignore", "mutations") else value


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE, where VALUE is a TOML value or else a string."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key.strip(), value.strip()
