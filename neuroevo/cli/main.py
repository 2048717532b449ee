"""The entry point: it registers the commands, and converts their exceptions to messages and exit codes."""

import gc
import sys
import warnings
from typing import Annotated

import typer

import neuroevo
from neuroevo.cli import cluster, inspect, predict, report, sample, train
from neuroevo.core import signals
from neuroevo.core.errors import ClusterError, InputError, NoCandidateError

app = typer.Typer(
    help="Evolve a Pareto front of trained neural networks from a data set, within a time budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(neuroevo.__version__)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("search")(train.run_search)
app.command("run")(train.run_pipeline)
app.command("gan")(train.run_gan)
app.command("front")(inspect.print_front)
app.command("predict")(predict.write_predictions)
app.command("export")(predict.export_model)
app.command("sample")(sample.write_samples)
app.command("status")(inspect.print_status)
app.command("report")(report.create_report)
app.command("compare")(report.print_comparison)
app.command("list")(inspect.print_registry)
app.command("worker")(cluster.run_workers)
app.command("certificates")(cluster.create_certificates)

_EXIT_CODES = {InputError: 2, NoCandidateError: 3, ClusterError: 1, OSError: 1, MemoryError: 1}


def main() -> None:
    """Run the command in `sys.argv`, and exit. An expected error prints one line, without a traceback."""
    signals.install_handlers()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="neuroevo")
    except tuple(_EXIT_CODES) as error:
        print(f"Error: {str(error) or 'Out of memory.'}", file=sys.stderr)
        sys.exit(next(code for error_type, code in _EXIT_CODES.items() if isinstance(error, error_type)))
    finally:
        # Freezing skips the final collection of torch's and Dask's objects. Triton, which torch's exporters and
        # optimizers import, needs that collection: its nanobind bindings report each uncollected object as a leak.
        if "triton" not in sys.modules:
            gc.freeze()
