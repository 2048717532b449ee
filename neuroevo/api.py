"""The functions of the Python API, which the package exports as `ne.search`, `ne.evolve` and so on."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuroevo.core.budget import Clock
from neuroevo.core.errors import InputError
from neuroevo.pipeline.config import LaunchConfig, PipelineConfig, build_configs
from neuroevo.pipeline.launch import launch_pipeline
from neuroevo.pipeline.problem_loader import ProblemLoader, create_problem_loader
from neuroevo.results.run import Run
from neuroevo.results.views import UserCode
from neuroevo.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from distributed import Client
    from numpy.typing import ArrayLike
    from pandas import DataFrame
    from torch import Tensor, nn

    from neuroevo.results.comparison import Comparison
    from neuroevo.results.predictor import Predictor

    type Data = str | os.PathLike[str] | DataFrame | tuple[ArrayLike, ArrayLike]
    type Genes = dict[str, Any]  # The user's function knows the type of each gene.

_CLUSTER_SETTINGS = {"scheduler", "tls", "insecure", "dry_run"}


def search(
    data: Data,
    *,
    target: str | int | Sequence[str | int] | None = None,
    task: str | None = None,
    test: Data | None = None,
    ignore: str | Sequence[str | int] | None = None,
    group: str | int | None = None,
    order_by: str | int | None = None,
    encoding: str | os.PathLike[str] | None = None,
    strategy: str | Mapping[str, object] | None = None,
    objectives: str | Sequence[str] | None = None,
    limit: str | Sequence[str] | None = None,
    time: str | float | timedelta | None = None,
    evaluations: int | None = None,
    trial_timeout: str | float | timedelta | None = None,
    out: str | os.PathLike[str] | None = None,
    set: Mapping[str, object] | None = None,
    seed: int | None = None,
    split_seed: int | None = None,
    parallel: int | None = None,
    device: str | None = None,
    workers: int | None = 0,
    client: Client | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Search for networks that fit `data`, by evolving their architectures and training each.

    Args:
        data: A file or directory, a DataFrame, (x, y) arrays, or a name such as "example:digits".
        target: The column or columns to predict.
        task: "classify" or "regress". By default it is inferred from the target.
        test: Separate test data, or "none" for no test split. By default test rows are held out of `data`.
        ignore: Columns that are not inputs.
        group: A column whose rows with equal values stay in one split.
        order_by: A time column. The latest rows are then held out.
        encoding: The search space: a name from `neuroevo list`, or a TOML file.
        strategy: The search algorithm: a name, or a mapping of its `method` and settings.
        objectives: The quantities to minimize, such as "error,params".
        limit: Constraints, such as "params<=5000".
        time: The time budget, in seconds or like "10m". With no budget at all, it is 5 minutes.
        evaluations: The maximum number of candidates.
        trial_timeout: The duration after which a trial is stopped and recorded as failed.
        out: The run directory. A run that is already there resumes. Without `out`, a temporary directory is used,
            and deleted with the returned object.
        set: Other settings by name or dotted path, as with `--set`.
        seed: The seed of the search and of training.
        split_seed: The seed of the split into training, validation and test rows.
        parallel: The number of outstanding jobs. If it is fixed and there is no time budget, results do not depend on
            the worker count.
        device: "auto", "cpu", "cuda" or "cuda:N".
        workers: The number of worker processes. 0 trains in this process; None starts one per GPU, or else per core.
        client: A Dask client whose workers run the trials.
        quiet: Whether to print no progress. The run's neuroevo.log is written either way.
        **settings: Other settings by name, such as `population`.

    Returns:
        The run. `run.front()` lists its Pareto front, and `run.pick()` loads a model.

    Raises:
        InputError: The data or a setting cannot be used, or `out` holds a different run.
        NoCandidateError: Every candidate failed, or the time budget ended before any was trained.
        ClusterError: The workers did not start or were lost, or a GPU failed.
    """
    options = {name: value for name, value in locals().items() if name not in ("data", "settings")}
    return run("search", data, **options, **settings)


def run(
    pipeline: str | os.PathLike[str] | Mapping[str, object],
    data: Data | None = None,
    *,
    test: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    set: Mapping[str, object] | None = None,
    workers: int | None = 0,
    quiet: bool = False,
    **settings: object,
) -> Run:
    """Run a pipeline: a sequence of stages that search, evolve, train, prune or select models.

    Args:
        pipeline: The name of a bundled pipeline, a TOML file, or a mapping of the same form as the file.
        data: As for `search`. By default it is the pipeline's `data.source`. A minimize stage takes none.
        test: Separate test data, or "none" for no test split. By default test rows are held out of `data`.
        out: The run directory, as for `search`.
        set: Settings by name or dotted path, such as {"stage.1.population": 50}. They override `settings`.
        workers: The number of worker processes. 0 runs in this process; None starts one per GPU, or else per core.
        quiet: Whether to print no progress.
        **settings: Other arguments of `search`, and stage settings, by name. A value of None is ignored.

    Returns:
        The run. `run.stages()` summarizes each stage.

    Raises:
        InputError: The pipeline, the data or a setting cannot be used, or `out` holds a different run.
        NoCandidateError: Every candidate failed, or the time budget ended before any was trained.
        ClusterError: The workers did not start or were lost, or a GPU failed.
    """
    clock = Clock()
    overrides = {name: _convert_path(value) for name, value in settings.items() if value is not None}
    config, launch_config = build_configs(_convert_path(pipeline), {**overrides, "workers": workers, **(set or {})})
    loader = create_problem_loader(data, test, config)
    return _launch_in_directory(loader, config, launch_config, clock, out, quiet)


def evolve(
    module: nn.Module,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None,
    score: Callable[[nn.Module], float | Tensor] | None = None,
    method: str = "sep-cma-es",
    then: str | Mapping[str, object] | Sequence[str | Mapping[str, object]] | None = None,
    generations: int | None = None,
    evaluations: int | None = None,
    time: str | float | timedelta | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = 0,
    client: Client | None = None,
    trial_timeout: str | float | timedelta = "1h",
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: object,
) -> Run:
    """Evolve a copy of a module's parameters to minimize a `loss` on `data`, or any `score` of the module.

    Args:
        module: The initial module, with float32 or float64 parameters. It is not modified.
        data: An (x, y) pair of tensors, arrays or DataFrames, used without preprocessing or splitting.
        loss: "mse", "mae", "bce", "cross-entropy", "error", or a function of (outputs, y) that returns a scalar.
            The default is "mse" for floating-point targets, and otherwise "cross-entropy".
        score: A function of the module that returns a number to minimize. The search uses it instead of `loss`.
            At least one of `data` and `score` is required.
        method: The name of an optimizer, as in `neuroevo list`.
        then: Fine-tuners to run afterwards, each a name or a mapping like {"method": "adam", "steps": 500}. They
            need `data`, and a result is kept only if it is better.
        generations: The maximum number of generations.
        evaluations: The maximum number of evaluations of the loss or score.
        time: The time budget, in seconds or like "10m". With no budget at all, it is 5 minutes.
        seed: The seed of the optimizer and of the fine-tuners.
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" is the module's own device if that is a GPU or if there is
            a `score`, and otherwise a GPU if the module and the loss run on it.
        workers: The number of worker processes that score the population. 0 scores it in this process; None starts
            one per GPU, or else per core.
        client: A Dask client whose workers score the population.
        trial_timeout: The time limit of a worker for one chunk of a population.
        out: The run directory, as for `search`.
        quiet: Whether to print no progress.
        **settings: The settings of `method`, such as `population`; or `scheduler`, `tls`, `insecure` and `dry_run`.

    Returns:
        The run. `run.pick()` has the best `.module` and its `.score`.

    Raises:
        InputError: The module, the data or a setting cannot be used, or `out` holds a different run.
        NoCandidateError: Every trial failed.
        ClusterError: The workers did not start or were lost, or a GPU failed.
    """
    from neuroevo.kernels.module_state import copy_module
    from neuroevo.problems.module import create_module_problem

    clock = Clock()
    cluster_settings = {name: _convert_path(settings.pop(name)) for name in settings.keys() & _CLUSTER_SETTINGS}
    tuners = [then] if isinstance(then, str | Mapping) else then or []
    stages = [
        {"kind": "network", "layers": []},
        {"kind": "evolve", "method": method, **{name: value for name, value in settings.items() if value is not None}},
        *({"kind": "train", **({"method": tuner} if isinstance(tuner, str) else tuner)} for tuner in tuners),
    ]
    config = PipelineConfig.parse({"seed": seed, "stage": stages})
    budget = {"generations": generations, "evaluations": evaluations, "time": time, "trial_timeout": trial_timeout}
    launch_config = LaunchConfig.parse(
        {**budget, **cluster_settings, "workers": workers, "client": client, "device": device}
    )
    problem, selected_device = create_module_problem(module, data, loss, score, launch_config.device, len(tuners))
    if selected_device == "cpu" or (
        launch_config.workers == 0 and not launch_config.is_remote
    ):  # A worker uses the GPU that it was given.
        launch_config = launch_config.model_copy(update={"device": selected_device})
    return _launch_in_directory(
        ProblemLoader(problem.kind, lambda *_: problem), config, launch_config, clock, out, quiet, copy_module(module)
    )


def minimize(
    function: Callable[[Genes], object],
    space: Mapping[str, object],
    *,
    cost: Callable[[Genes], Mapping[str, float]] | None = None,
    objectives: str | Sequence[str] | None = None,
    limit: str | Sequence[str] | None = None,
    start: Sequence[Mapping[str, object]] | None = None,
    strategy: str | Mapping[str, object] | None = None,
    evaluations: int | None = None,
    time: str | float | timedelta | None = None,
    trial_timeout: str | float | timedelta | None = None,
    seed: int | None = None,
    parallel: int | None = None,
    workers: int | None = 0,
    client: Client | None = None,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Minimize a function of a dictionary of genes.

    Args:
        function: Takes the genes by name. It returns one number, which is named "error", or a mapping of several.
        space: Maps each gene to a list of choices, an `Int`, a `Float` or a `Choice`.
        cost: Takes the genes, and returns the objectives that are known without calling `function`. It must be fast.
        objectives: The names to minimize. The default is "error" and, unless `strategy` supports only one
            objective, every name that `cost` returns.
        limit: Constraints, such as "size<=100".
        start: Genes of candidates to evaluate first.
        strategy: The search algorithm: a name, or a mapping of its `method` and settings.
        evaluations: The maximum number of candidates.
        time: The time budget, in seconds or like "10m". With no budget at all, it is 5 minutes.
        trial_timeout: The duration after which a call is stopped and recorded as failed.
        seed: The seed of the search.
        parallel: The number of outstanding calls, as for `search`.
        workers: The number of worker processes. 0 calls `function` in this process; None starts one per GPU, or
            else per core.
        client: A Dask client whose workers call `function`.
        out: The run directory, as for `search`.
        quiet: Whether to print no progress.
        **settings: Other settings by name, such as `population`.

    Returns:
        The run. `run.pick()` is the best `Candidate`, and `run.front()` lists the Pareto front.

    Raises:
        InputError: `space` or a setting cannot be used, or `out` holds a different run.
        NoCandidateError: Every call of `function` failed.
        ClusterError: The workers did not start or were lost, or a GPU failed.
    """
    options = {name: value for name, value in locals().items() if name != "settings"}
    return run({"stage": [{"kind": "minimize"}]}, **options, **settings)


def gan(data: Data | ArrayLike, **options: Any) -> Run:
    """Evolve generators of points, images or table rows that resemble `data`.

    Args:
        data: A file or directory, a DataFrame, an array, or a name such as "example:iris".
        **options: The arguments of `search` for the budget, the workers, `seed`, `out` and `quiet`, and any
            setting of a gan stage.

    Returns:
        The run. `run.pick().sample(1000)` samples from the best generator.

    Raises:
        InputError: The data or a setting cannot be used, or `out` holds a different run.
        NoCandidateError: Every candidate failed, or the time budget ended before any was trained.
        ClusterError: The workers did not start or were lost, or a GPU failed.
    """
    return run("gan", data, **options)


def load(path: str | os.PathLike[str], module: nn.Module | None = None) -> Run:
    """Open a stored run, whether it has finished or not.

    Args:
        path: The run directory.
        module: For a run of `evolve`, a module of the same architecture, since a run stores no code. Without it,
            `run.pick()` has only `score` and `state_dict`.

    Returns:
        The run. Its methods read the directory's current contents.

    Raises:
        InputError: `path` holds no readable run or one of a newer format, or `module` is a class.
    """
    if isinstance(module, type):
        raise InputError(f"module= takes a module, not its class. Pass {module.__name__}(...).")
    return Run(path, UserCode(module))


def load_export(path: str | os.PathLike[str]) -> Predictor:
    """Load an exported model, without executing any code from it.

    Args:
        path: An ONNX file or a directory that `Model.export` wrote. An ONNX file needs no torch.

    Returns:
        The model, whose `predict` takes raw data.

    Raises:
        InputError: `path` cannot be read, is not an export, or is corrupt.
    """
    from neuroevo.results.export_loader import read_export

    return read_export(Path(path).expanduser())


def report(
    run: Run | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    data: Data | None = None,
    force: bool = False,
) -> Path:
    """Write a run's report as one self-contained HTML file.

    Args:
        run: A run, or its directory.
        out: The path of the report. The default is report.html in the run directory, which is always replaced.
        data: The run's data, to diagnose models that have no test scores yet. By default it is read from its
            original path; if that fails, the report omits those diagnostics, with a warning.
        force: Whether to replace an existing file at `out`.

    Returns:
        The path of the report.

    Raises:
        InputError: `run` cannot be read; `out` does not end in .html or .htm, exists without `force`, or is a file
            of a run or its input; or `data` is needed and differs from the run's.
    """
    from neuroevo.pipeline.diagnostics import compute_missing_diagnostics
    from neuroevo.results.report import check_report_path, write_report

    run = run if isinstance(run, Run) else Run(run)
    if (path := Path(out or run.original_path / "report.html")).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report's name must end in .html; got {path.name!r}.")
    check_report_path(run, path, force, data)
    return write_report(run, path, compute_missing_diagnostics(run, data), force)


def compare(runs: Iterable[Run | str | os.PathLike[str]], by: str | None = None) -> Comparison:
    """Compare runs on the same problem, each truncated to the lowest cost that any of them spent.

    Args:
        runs: Two or more runs, or their directories.
        by: The unit of cost: "seconds" or "evaluations". The default is "seconds" if any run has a time budget.

    Returns:
        The comparison, with the tables `runs`, `methods` and `front`.

    Raises:
        InputError: There are fewer than two distinct runs, one cannot be read, they differ in data, splits or
            objectives, or `by` is unknown or has different meanings in them.
    """
    from neuroevo.results import comparison

    runs = [runs] if isinstance(runs, str | os.PathLike | Run) else runs
    return comparison.compare_runs([run if isinstance(run, Run) else Run(run) for run in runs], by)


def _convert_path[T](value: T | os.PathLike[str]) -> T | str:
    """Return a path object as a string, and any other value unchanged."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _has_completed_trials(directory: Path) -> bool:
    with suppress(InputError):
        return bool(RunDirectory(directory).read_journal().completed_trials)
    return False


def _launch_in_directory(
    loader: ProblemLoader,
    config: PipelineConfig,
    launch_config: LaunchConfig,
    clock: Clock,
    out: str | os.PathLike[str] | None,
    quiet: bool,
    module: nn.Module | None = None,
) -> Run:
    """Launch in `out`, or in a temporary directory that is deleted with the returned run."""
    is_temporary = out is None or launch_config.dry_run
    directory = Path(tempfile.mkdtemp(prefix="neuroevo-") if is_temporary else out or "").expanduser()
    try:
        problem = launch_pipeline(
            loader, Path(out or directory).expanduser(), config, launch_config, clock, quiet, directory
        )
    except BaseException as error:
        if _has_completed_trials(directory) and not isinstance(error, ValueError):
            error.add_note(
                f"Finished trials are kept: neuroevo.load({str(directory)!r}) opens it, and out= resumes it."
            )
        elif is_temporary:
            shutil.rmtree(directory)
        raise
    result = Run(directory, UserCode(module, problem.genome_decoder))
    if is_temporary:
        weakref.finalize(result, shutil.rmtree, directory, ignore_errors=True)
    return result
