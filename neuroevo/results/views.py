"""How a stored run is read, for each kind of problem: its table columns, model loader and report sections.

A view needs neither the data nor the user's code, and imports torch only to load a model.
"""

from __future__ import annotations

import pkgutil
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.evaluation import TestScores
from neuroevo.core.objectives import NETWORK_PROPERTIES, ObjectiveSet
from neuroevo.core.records import CompletedTrial, Genome, Job, Trial, TrialResult
from neuroevo.core.registry import resolve_entry
from neuroevo.results.files import list_run_inputs
from neuroevo.storage.run_directory import RunDirectory
from neuroevo.storage.schema import JsonObject

if TYPE_CHECKING:
    from torch import nn

    from neuroevo.results.evolved import Evolved
    from neuroevo.results.model import Model

#: One row of a table, by column name.
type Row = dict[str, Any]
#: Each node's label and the indices of its input nodes, in topological order.
type Diagram = list[tuple[str, list[int]]]


@dataclass(frozen=True)
class UserCode:
    """What the caller supplies of the code that a run directory does not store."""

    module: nn.Module | None = None  #: A module with the structure of the evolved one.
    decode_genome: Callable[[Genome], Genome] = dict  #: Returns the argument of the user's function.


@dataclass(frozen=True)
class Candidate:
    """One evaluated point of a `ne.minimize` run, as `Run.pick` returns it."""

    id: int  #: The trial id.
    genes: Genome  #: The argument that the function was called with.
    values: dict[str, float]  #: Every value that the function and `cost` returned, by name.
    score: float  #: The value of the first objective that the function returns.


class ResultView(ABC):
    """Reads the results of one kind of problem. The problem's registry entry names its view."""

    has_weights = True  #: Whether models are loaded from weights files, which are retained for the front only.
    has_diagnostics = False  #: Whether a report shows each model's errors and its dependence on the inputs.

    def __init__(self, directory: RunDirectory, manifest: JsonObject, user_code: UserCode) -> None:
        self.directory, self.manifest, self.user_code = directory, manifest, user_code
        self.objectives = ObjectiveSet.from_json(manifest["goal"])

    @property
    @abstractmethod
    def default_axes(self) -> tuple[str, str]:
        """The columns of the front that a plot shows by default."""

    @property
    def best_loss_column(self) -> str:
        """The name of the column of a comparison that has each run's lowest loss."""
        return f"best_{self.objectives.primary}"

    @abstractmethod
    def get_comparison_identity(self) -> dict[str, object]:
        """Return what must be equal in two runs for their losses to be comparable, keyed by a phrase for errors."""

    @abstractmethod
    def get_front_columns(self, is_cross_validated: bool) -> list[str]:
        """Return the front's column names, in order."""

    @abstractmethod
    def get_model_values(self, completed: CompletedTrial) -> Row:
        """Return a model's values, including at least those of the front's columns that it has."""

    @abstractmethod
    def create_trial_row(self, trial: Trial, result: TrialResult, job: Job, end_time: float) -> Row:
        """Return one row of `Run.trials`."""

    @abstractmethod
    def summarize_best(self, front: Sequence[CompletedTrial]) -> dict[str, float | None]:
        """Return the entry of `Run.status` for the best result."""

    @abstractmethod
    def load_model(self, completed: CompletedTrial) -> object:
        """Return what `Run.pick` returns for `completed`."""

    def load_ensemble(self, select_members: Callable[[], Iterable[CompletedTrial]]) -> Model:
        """Return the average of the models that `select_members` returns; raise InputError if this kind has none."""
        raise InputError("An ensemble averages networks that were trained on data, and this run has none.")

    def describe_result(self, completed: CompletedTrial) -> str:
        """Return a result's loss, for the progress line."""
        return f"{self.objectives.primary} {completed.loss:.4g}"

    def format_usage_command(self, run_path: Path, trial_id: int) -> str:
        """Return the shell command or Python expression that a report shows for using a model."""
        return f"neuroevo.load({str(run_path)!r}).pick({trial_id})"

    def describe_data(self) -> dict[str, object]:
        """Return the entries of a report that describe the targets, the input columns and the split."""
        return {"leaks": [], "automatic_split": {}, "target": None, "targets": [], "labels": [], "columns": []}

    def preview_samples(self, completed: CompletedTrial) -> dict[str, object]:
        """Return the samples that a report shows of a generative model; nothing for other models."""
        return {}

    def get_diagram(self, completed: CompletedTrial) -> Diagram | None:
        """Return a model's graph, or None unless its encoding defines `get_diagram`."""
        return None

    def get_column_dtypes(self, columns: Iterable[str]) -> dict[str, str]:
        """Return the pandas dtypes of those `columns` that may have missing values and must stay numeric."""
        return {}

    def create_model_rows(self, completed_trials: Iterable[CompletedTrial], is_cross_validated: bool) -> list[Row]:
        """Return the front's row of each trial."""
        columns = self.get_front_columns(is_cross_validated)
        rows = (
            {"id": completed.id, "feasible": not self.objectives.compute_violation(completed.values)}
            | self.get_model_values(completed)
            for completed in completed_trials
        )
        return [{name: row.get(name) for name in columns} for row in rows]


class FunctionView(ResultView):
    """The results of `ne.minimize`: genes, and the values that the function returned."""

    has_weights = False

    @property
    def default_axes(self) -> tuple[str, str]:
        return self._get_metric_column((*self.objectives.secondary[-1:], "id")[0]), self._get_metric_column(
            self.objectives.primary
        )

    def get_comparison_identity(self) -> dict[str, object]:
        return {"functions or spaces": (self.manifest["space"], self.manifest.get("function"))}

    def get_front_columns(self, is_cross_validated: bool) -> list[str]:
        metrics = map(self._get_metric_column, (*self.objectives.objectives, *self.objectives.required_names))
        return list(dict.fromkeys(("id", *self.manifest["space"], *metrics, "feasible")))

    def get_model_values(self, completed: CompletedTrial) -> Row:
        return {**completed.trial.genome, **self._rename_metrics(completed.values)}

    def create_trial_row(self, trial: Trial, result: TrialResult, job: Job, end_time: float) -> Row:
        metrics = self._rename_metrics({**dict.fromkeys(self.objectives.objectives), **trial.cost, **result.metrics})
        user_values = {**dict.fromkeys(self.manifest["space"]), **trial.genome, **metrics}
        details = {"failure": result.failure, "seconds": result.seconds, "ended_at": end_time}
        details |= {"forecast": trial.predicted_loss, "traceback": result.traceback}
        return {"id": trial.id, **user_values, **details} | user_values  # On a name collision, the user's value wins.

    def summarize_best(self, front: Sequence[CompletedTrial]) -> dict[str, float | None]:
        return {f"best_{self.objectives.primary}": min((completed.loss for completed in front), default=None)}

    def load_model(self, completed: CompletedTrial) -> Candidate:
        genes = self.user_code.decode_genome(completed.trial.genome)
        return Candidate(completed.id, genes, dict(completed.values), completed.loss)

    def _get_metric_column(self, name: str) -> str:
        """A gene keeps its column, so a returned value of the same name gets a suffix."""
        return f"{name}_value" if name in self.manifest["space"] else name

    def _rename_metrics(self, values: Mapping[str, object]) -> Row:
        return {self._get_metric_column(name): value for name, value in values.items()}


class NetworkView(ResultView):
    """The columns of any run whose results are networks: sizes, metrics by split, and the architecture."""

    has_error_interval = True  #: Whether the front shows the test error's 95% interval.

    @property
    def default_axes(self) -> tuple[str, str]:
        names = (*self.objectives.secondary[-1:], "params")[0], self.objectives.primary
        x_column, y_column = (name if name in NETWORK_PROPERTIES else f"val_{name}" for name in names)
        return x_column, y_column

    @property
    def best_loss_column(self) -> str:
        return f"best_val_{self.objectives.primary}"

    def get_comparison_identity(self) -> dict[str, object]:
        return {"data, columns, targets or splits": (self.manifest["problem"], self.manifest["digest"])}

    def get_front_columns(self, is_cross_validated: bool) -> list[str]:
        goal = self.objectives
        sizes = dict.fromkeys(
            ("params", "flops", *(name for name in goal.required_names if name in NETWORK_PROPERTIES))
        )
        scores = [f"{split}_{name}" for name in self._list_metric_names() for split in ("val", "test")]
        scores += [f"val_{name}" for name in goal.reported_metrics]
        scores += ["test_error_low", "test_error_high"] * self.has_error_interval
        return ["id", *sizes, *scores, *[f"cv_{goal.primary}"] * is_cross_validated, "feasible", "architecture"]

    def get_model_values(self, completed: CompletedTrial) -> Row:
        return {
            **completed.values,
            "architecture": completed.architecture,
            f"cv_{self.objectives.primary}": completed.result.cross_validation_loss,
            **{f"val_{name}": value for name, value in completed.values.items()},
            **{f"test_{name}": value for name, value in self.get_test_scores(completed).items()},
        }

    def create_trial_row(self, trial: Trial, result: TrialResult, job: Job, end_time: float) -> Row:
        completed, goal = CompletedTrial(trial, result), self.objectives
        return (
            {"id": trial.id, "candidate": trial.candidate_id, "purpose": trial.purpose, "rung": trial.rung}
            | {"start": trial.warm_start_id, "parents": trial.parents}
            | {name: completed.values[name] for name in trial.cost}
            | {f"val_{name}": result.metrics.get(name) for name in self._list_metric_names()}
            | {f"cv_{goal.primary}": result.cross_validation_loss, "forecast": trial.predicted_loss}
            | {"architecture": completed.architecture}
            | {"failure": result.failure, "steps": result.steps, "seconds": result.seconds, "device": result.device}
            | {"precision": result.precision, "calls": result.evaluation_count}
            | {
                name: completed.values.get(name)
                for name in ("connections", *goal.required_names)
                if name in NETWORK_PROPERTIES[2:]
            }
            | {f"val_{name}": result.metrics.get(name) for name in goal.reported_metrics}
            | self.get_extra_trial_values(result)
            | {"stage": job.stage_index, "ended_at": end_time, "genome": trial.genome, "traceback": result.traceback}
        )

    def summarize_best(self, front: Sequence[CompletedTrial]) -> dict[str, float | None]:
        return {"best_val_error": min((completed.values["error"] for completed in front), default=None)}

    def describe_result(self, completed: CompletedTrial) -> str:
        return f"val_{super().describe_result(completed)} at {completed.values['params']:,} params"

    def get_column_dtypes(self, columns: Iterable[str]) -> dict[str, str]:
        numeric_columns = (name for name in columns if name.startswith(("val_", "test_", "cv_", "forecast", "start")))
        return {name: "Int64" if name == "start" else "float64" for name in numeric_columns}

    def get_extra_trial_values(self, result: TrialResult) -> Row:
        """Return the columns of `Run.trials` that only this kind of problem has."""
        return {}

    def get_test_scores(self, completed: CompletedTrial) -> TestScores:
        """Return a model's test scores, or none before the run has finished."""
        return self.directory.state.test_scores.get(completed.id, {})

    def _list_metric_names(self) -> list[str]:
        names = ("error", *(name for name in self.objectives.required_names if name not in NETWORK_PROPERTIES))
        return list(dict.fromkeys((*names, *(f"rmse_{target}" for target in self.objectives.target_names))))


class SupervisedView(NetworkView):
    """Predictors, with their preprocessing."""

    has_diagnostics = True

    def load_model(self, completed: CompletedTrial) -> Model:
        return self._load_models([completed])[0]

    def load_ensemble(self, select_members: Callable[[], Iterable[CompletedTrial]]) -> Model:
        from neuroevo.results.model import Ensemble

        return Ensemble(self._load_models(list(select_members())))

    def _load_models(self, trials: Sequence[CompletedTrial]) -> list[Model]:
        """Return models that all take the same columns: those that any of them uses."""
        from neuroevo.results.model import Model, drop_unused_columns

        manifest = drop_unused_columns(self.manifest, [completed.trial.genome for completed in trials])
        models = [
            Model.from_trial(
                completed, self.get_test_scores(completed), manifest, self.directory.read_weights(completed.id)
            )
            for completed in trials
        ]
        for model in models:
            model.input_paths = list_run_inputs(self.directory.path, self.manifest)
        return models

    def format_usage_command(self, run_path: Path, trial_id: int) -> str:
        return f"neuroevo export {shlex.quote(str(run_path))} --pick {trial_id} --to model.onnx"

    def describe_data(self) -> dict[str, object]:
        inputs, target = (self.manifest["preprocessing"][key] for key in ("inputs", "target"))
        return {
            "leaks": self.manifest.get("leaks", []),
            "automatic_split": self.manifest.get("split", {}).get("automatic", {}),
            "target": target.get("name"),
            "targets": [component["name"] for component in target.get("parts", [target])],
            "labels": list(map(str, target.get("labels", ()))),
            "columns": [column["name"] for column in inputs.get("columns", ())],
        }

    def get_diagram(self, completed: CompletedTrial) -> Diagram | None:
        config = self.manifest["encoding"]
        if (family := config.get("family")) not in REGISTRY["family"]:  # A report does not need the user's plugins.
            return None
        if not hasattr(encoding_type := resolve_entry("family", family), "get_diagram"):
            return None
        encoding = encoding_type(config, tuple(self.manifest["shape"]), self.manifest["outputs"])
        return encoding.get_diagram(completed.trial.genome)


class ModuleView(NetworkView):
    """The results of `ne.evolve`: weights for the user's module."""

    has_error_interval = False

    def get_comparison_identity(self) -> dict[str, object]:
        functions = self.manifest["loss"], self.manifest["score"]
        return super().get_comparison_identity() | {"loss or score functions": functions}

    def load_model(self, completed: CompletedTrial) -> Evolved:
        from neuroevo.results.evolved import Evolved

        return Evolved(completed, self.directory.read_weights(completed.id), self.user_code.module)


def create_view(directory: RunDirectory, user_code: UserCode | None = None) -> ResultView:
    """Return the view that the registry names for the kind of problem in `directory`."""
    manifest = directory.read_manifest()
    if (entry := REGISTRY["problem"].get(manifest["problem"])) is None:
        raise make_unknown_name_error("kind of problem", manifest["problem"], REGISTRY["problem"])
    return pkgutil.resolve_name(entry.preset["view"])(directory, manifest, user_code or UserCode())
