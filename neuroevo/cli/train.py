"""The commands that start or resume a run: `search`, `run` and `gan`."""

import itertools
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from typer import Argument, Option

from neuroevo.cli.inspect import print_front
from neuroevo.cli.options import Device, Insecure, Plugins, Tls, load_plugins, make_option
from neuroevo.core import signals

_DATA_HELP = "A table, a directory or zip of class directories, IDX files, an .npz, or example:digits."
Target = Annotated[str | None, make_option("The column to predict: name, or 0-based index. Default: last.", "COL,...")]
Group = Annotated[
    str | None, make_option("Keep rows with equal values in this column in one split. Default: detected.", "COL|none")
]
OrderBy = Annotated[
    str | None, make_option("Hold out the last rows by these numbers or dates. Default: detected.", "COL|none")
]
TaskKind = Annotated[str | None, make_option("Default: inferred from the target.", "classify|regress")]
Test = Annotated[str | None, make_option("Test rows. Default: 15% are held out.", "DATA|none")]
Ignore = Annotated[str | None, make_option("Columns to exclude.", "COL,...")]
Time = Annotated[str | None, make_option("Wall-clock time for the whole run. Default: 5m.", "DURATION")]
Evaluations = Annotated[int | None, make_option("Candidates to train; without a search, calls of the objective.", "N")]
Timeout = Annotated[str | None, make_option("Fail a trial after this long. Default: 1h.", "DURATION")]
Out = Annotated[
    Path | None, make_option("The run directory. An existing run is resumed. Default: new, in runs/.", "DIR")
]
Set = Annotated[list[str] | None, make_option("Any other setting, such as stage.0.population=48.", "KEY=VALUE")]
Seed = Annotated[int | None, make_option("Seeds the search. Default: 0.", "S")]
SplitSeed = Annotated[int | None, make_option("Seeds the splits. Default: 0.", "S")]
Parallel = Annotated[int | None, make_option("Jobs proposed ahead of results. Default: two or three per worker.", "N")]
Workers = Annotated[int | None, make_option("Default: one per GPU, else per core. 0 runs in process.", "N")]
Scheduler = Annotated[
    str | None, make_option("Use the workers of this Dask scheduler: its address or scheduler file.", "ADDRESS")
]
DryRun = Annotated[bool, Option("--dry-run", help="Validate the inputs and time a few candidates; save nothing.")]


def run_search(
    data: Annotated[str, Argument(help=_DATA_HELP)],
    target: Target = None,
    task: TaskKind = None,
    test: Test = None,
    ignore: Ignore = None,
    group: Group = None,
    order_by: OrderBy = None,
    encoding: Annotated[str | None, make_option("Default: mlp for tables, cnn for images.", "NAME|FILE")] = None,
    strategy: Annotated[str | None, make_option("Default: guided. See `neuroevo list`.", "NAME")] = None,
    objectives: Annotated[
        str | None,
        make_option(
            "Such as error,flops. Default: error,params; balanced_error,params if a class is rare.", "NAME,..."
        ),
    ] = None,
    limit: Annotated[list[str] | None, make_option("A constraint, such as 'params<=5000'.", "CONDITION")] = None,
    time: Time = None,
    evaluations: Evaluations = None,
    trial_timeout: Timeout = None,
    out: Out = None,
    set: Set = None,
    seed: Seed = None,
    split_seed: SplitSeed = None,
    parallel: Parallel = None,
    device: Device = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls: Tls = None,
    insecure: Insecure = False,
    dry_run: DryRun = False,
    plugin: Plugins = None,
) -> None:
    """Evolve networks for DATA, and print the front of error against size."""
    _launch_pipeline(**locals(), pipeline="search")


def run_pipeline(
    pipeline: Annotated[str, Argument(help="A TOML file, or a name from `neuroevo list`.")],
    data_argument: Annotated[
        str | None, Argument(help="The same as --data.", metavar="[DATA]", show_default=False)
    ] = None,
    data: Annotated[str | None, make_option(f"{_DATA_HELP} Default: the pipeline's data.source.", "DATA")] = None,
    target: Target = None,
    task: TaskKind = None,
    test: Test = None,
    ignore: Ignore = None,
    group: Group = None,
    order_by: OrderBy = None,
    time: Time = None,
    evaluations: Evaluations = None,
    trial_timeout: Timeout = None,
    out: Out = None,
    set: Set = None,
    seed: Seed = None,
    split_seed: SplitSeed = None,
    parallel: Parallel = None,
    device: Device = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls: Tls = None,
    insecure: Insecure = False,
    dry_run: DryRun = False,
    plugin: Plugins = None,
) -> None:
    """Run a pipeline of stages, and print the front."""
    data = data or data_argument
    options = dict(locals())
    del options["data_argument"]
    _launch_pipeline(**options)


def run_gan(
    data: Annotated[str, Argument(help="A table, images, an .npz with x, example:grid25 or example:ring8.")],
    ignore: Ignore = None,
    time: Time = None,
    evaluations: Evaluations = None,
    trial_timeout: Timeout = None,
    out: Out = None,
    set: Set = None,
    seed: Seed = None,
    split_seed: SplitSeed = None,
    parallel: Parallel = None,
    device: Device = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tls: Tls = None,
    insecure: Insecure = False,
    dry_run: DryRun = False,
) -> None:
    """Evolve generators of rows or images like DATA, and print the front of their error against size."""
    _launch_pipeline(**locals(), pipeline="gan", test=None, plugin=None)


def _launch_pipeline(
    pipeline: str,
    data: str | None,
    test: str | None,
    out: Path | None,
    set: list[str] | None,
    plugin: list[str] | None,
    **options: object,
) -> None:
    """Start or resume a run, and print its front. `options` that are not None override settings, as does `set`."""
    from neuroevo.core.budget import Clock

    clock = Clock()  # Started before the slow imports, which count toward --time.
    from neuroevo.pipeline.config import build_configs, parse_assignment
    from neuroevo.pipeline.launch import launch_pipeline
    from neuroevo.pipeline.problem_loader import create_problem_loader

    load_plugins(plugin)
    overrides = {name: value for name, value in options.items() if value is not None}
    pipeline_config, launch_config = build_configs(pipeline, overrides | dict(map(parse_assignment, set or ())))
    run_directory = out.expanduser() if out else _find_unused_run_directory(data or pipeline)
    try:
        with TemporaryDirectory(prefix="neuroevo-") if launch_config.dry_run else nullcontext("") as scratch_directory:
            launch_pipeline(
                create_problem_loader(data, test, pipeline_config),
                run_directory,
                pipeline_config,
                launch_config,
                clock,
                quiet=False,
                scratch_directory=Path(scratch_directory),
            )
    except BaseException:
        if not signals.stop_requested.is_set():  # A library may have wrapped the interrupt in another exception.
            raise
        print(f"Interrupted. To resume, repeat the command with --out {run_directory}.", file=sys.stderr)
        raise typer.Exit(130) from None
    if not launch_config.dry_run:
        print(f"The run is in {run_directory}.", file=sys.stderr)
        print_front(run_directory)


def _find_unused_run_directory(source: str) -> Path:
    """Return the first of runs/NAME, runs/NAME-2, ... that does not exist, where NAME is the stem of `source`."""
    name = Path(source.removeprefix("example:")).absolute().stem
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for path in (Path("runs", name) for name in names) if not path.exists())
