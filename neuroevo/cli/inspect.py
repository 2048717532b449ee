"""The read-only commands: `front`, `status` and `list`. None of them imports torch."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated

from typer import Option

from neuroevo.cli.options import AsJson, Plugins, RunPath, Where, load_plugins
from neuroevo.core.errors import InputError


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows` as an aligned table on standard output."""
    from rich.console import Console

    from neuroevo.results.formatting import format_front_table

    # Rows are not wrapped in a pipe or a log file.
    Console(width=None if sys.stdout.isatty() else 1000).print(format_front_table(rows))


def print_front(
    run: RunPath,
    where: Where = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Print a run's Pareto front, smallest model first."""
    from neuroevo.results.run import Run

    if as_json and as_csv:
        raise InputError("Pass --json or --csv, not both.")
    opened_run = Run(run)
    rows = opened_run.get_front_rows(where)
    if as_json:
        print(json.dumps(rows, indent=1))
    elif as_csv:
        from neuroevo.results.formatting import escape_formula

        lines = (opened_run.front_columns, *(row.values() for row in rows))
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(escape_formula, line) for line in lines)
    elif rows:
        print_table(rows)
    else:
        print(f"No model on the front meets {' and '.join(where)}." if where else "No model yet.", file=sys.stderr)


def print_status(run: RunPath, as_json: AsJson = False) -> None:
    """Print a run's state (running, finished or interrupted) and its progress."""
    from neuroevo.results.run import Run

    status = Run(run).status()
    if as_json:
        print(json.dumps(status, indent=1))
        return
    for name, value in status.items():
        if value is not None:
            print(f"{name:<20}{value:.6g}" if isinstance(value, float) else f"{name:<20}{value}")


def print_registry(as_json: AsJson = False, plugin: Plugins = None) -> None:
    """List the encodings, strategies, optimizers, trainers, objectives and pipelines."""
    from neuroevo.core.registry import list_entries

    load_plugins(plugin)
    if as_json:
        print(json.dumps(list_entries(), indent=1))
        return
    for entry in list_entries():
        print(f"{entry['kind']:<10}{entry['name']:<29}{entry['description']}")
        if "file" in entry:
            print(f"{'':<39}{entry['file']}")
