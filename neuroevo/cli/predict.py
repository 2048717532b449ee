"""The commands that load one model: `predict` and `export`."""

from __future__ import annotations

import csv
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from typer import Argument, Option

from neuroevo.cli.options import Force, Plugins, RunPath, Where, load_plugins
from neuroevo.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from neuroevo.results.model import Model
    from neuroevo.results.run import Run

Pick = Annotated[str | None, Option(help="best (default), knee, smallest, ensemble, or a model's id.", metavar="PICK")]
Within = Annotated[str | None, Option(help="Pick the smallest within this tolerance of the best error.", metavar="5%")]
Weights = Annotated[
    str | None, Option(help="Pick the lowest weighted sum of the objectives.", metavar="error=3,params=1")
]


def write_predictions(
    run: Annotated[Path, Argument(help="A run directory, or an export.", metavar="RUN|EXPORT")],
    data: Annotated[str, Argument(help="Rows or images like the training data. The target may be absent.")],
    pick: Pick = None,
    where: Where = None,
    within: Within = None,
    weights: Weights = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    deviations: Annotated[bool, Option("--deviations", help="Add a Kalman filter's uncertainty.")] = False,
    out: Annotated[Path | None, Option(help="Default: standard output.", metavar="FILE.csv")] = None,
    force: Force = False,
    plugin: Plugins = None,
) -> None:
    """Write a CSV with a prediction for each row of DATA, in order."""
    from neuroevo.results.export.layout import is_export, list_export_files
    from neuroevo.results.export_loader import read_export
    from neuroevo.results.files import stage_output_file
    from neuroevo.results.run import Run

    opened_run = None if is_export(run) else Run(run)
    if opened_run is None and (where or within or weights or pick not in (None, "best")):
        raise InputError("An export has one model, so --pick, --where, --within and --weights do not apply.")
    model_paths = opened_run.input_paths if opened_run else list_export_files(run)
    input_paths = [Path(data), *model_paths, *load_plugins(plugin)]
    with ExitStack() as stack:
        file = sys.stdout
        if out is not None:
            staged_path = stack.enter_context(stage_output_file(out, force, input_paths))
            file = stack.enter_context(staged_path.open("w", encoding="utf-8", newline=""))
        model = _select_model(opened_run, pick, where, within, weights) if opened_run else read_export(run)
        row_count = _write_csv(model.iterate_output_columns(data, probabilities, deviations), file)
    print(f"Predicted {row_count:,} rows with model {model.id}: {model.architecture}.", file=sys.stderr)


def export_model(
    run: RunPath,
    to: Annotated[Path, Option(help="An ONNX file, or a directory for PyTorch.", metavar="FILE.onnx|DIR")],
    pick: Pick = None,
    where: Where = None,
    within: Within = None,
    weights: Weights = None,
    force: Force = False,
    plugin: Plugins = None,
) -> None:
    """Write one model, with its preprocessing and labels, for use without neuroevo."""
    from neuroevo.results.export import check_export_path
    from neuroevo.results.run import Run

    opened_run = Run(run)
    check_export_path(to.expanduser(), force, [*opened_run.input_paths, *load_plugins(plugin)])
    model = _select_model(opened_run, pick, where, within, weights, require_feasible=True)
    print(f"Checked and wrote model {model.id} to {model.export(to, force)}: {model.architecture}.", file=sys.stderr)


def _select_model(
    run: Run, pick: str | None, where: Where, within: Within, weights: Weights, require_feasible: bool = False
) -> Model:
    """Load the selected model. With `require_feasible`, one that violates the constraints must be picked by id."""
    with warnings.catch_warnings(action="ignore"):
        front = run.get_front_trials()
    if require_feasible and front and run.objectives.compute_violation(front[0].values) and not str(pick).isdecimal():
        constraints = " and ".join(map(str, run.objectives.constraints))
        raise InputError(f"No model meets {constraints}. Search longer, or use the nearest with --pick {front[0].id}.")
    model = run.pick(pick, where, within=within, weights=weights)
    if hasattr(model, "sample"):
        raise InputError("This run contains generators, which make no predictions. Use `neuroevo sample`.")
    if not hasattr(model, "predict"):
        raise InputError("This run optimized a user's module or function. Get its result with ne.load(RUN).pick().")
    return model


def _write_csv(batches: Iterator[dict[str, np.ndarray]], file: TextIO) -> int:
    """Write a header and the rows of each batch of columns, and return the row count."""
    from neuroevo.results.formatting import escape_formula

    writer, first_batch, row_count = csv.writer(file, lineterminator="\n"), next(batches), 0
    writer.writerow(first_batch)
    for batch in chain([first_batch], batches):
        columns = [
            map(escape_formula, cells) if cells.dtype.kind in "OU" else cells.tolist() for cells in batch.values()
        ]
        writer.writerows(zip(*columns, strict=True))
        row_count += len(next(iter(batch.values())))
    return row_count
