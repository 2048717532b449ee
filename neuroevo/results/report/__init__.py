"""The HTML report of a run: one self-contained file that works offline."""

import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from neuroevo.core.atomic import resolve_path
from neuroevo.results.files import check_output_path, stage_output_file
from neuroevo.results.report.contents import build_report_data, group_tracebacks
from neuroevo.results.run import Run
from neuroevo.results.templates import render_template


def check_report_path(run: Run, path: Path, force: bool, data: object = None) -> None:
    """Raise InputError unless the report may be written at `path`. `data` is the argument of `ne.report`."""
    data_paths = [Path(data)] if isinstance(data, str | os.PathLike) else []
    check_output_path(path, force or _is_default_report(run, path), [*run.input_paths, *data_paths])


def write_report(run: Run, path: Path, diagnostics: Mapping[int, object], force: bool) -> Path:
    """Write the report atomically, and return `path`. `diagnostics` has, by trial id, those that the run lacks."""
    with stage_output_file(path, force or _is_default_report(run, path), run.input_paths) as staged_path:
        page = render_template(
            "report.html",
            run=build_report_data(run, diagnostics),
            tracebacks=group_tracebacks(run),
            plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
            js=(files(__name__) / "report.js").read_text("utf-8"),
            css=(files(__name__) / "report.css").read_text("utf-8"),
        )
        # A traceback can quote a file name that is not valid Unicode.
        staged_path.write_text(page, "utf-8", errors="backslashreplace")
    return path


def _is_default_report(run: Run, path: Path) -> bool:
    """Return whether `path` is the run's own report.html, and not a symbolic link from there to another file."""
    return resolve_path(path) == resolve_path(run.path) / "report.html"
