"""The commands that analyze runs: `report` and `compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from neuroevo.cli.inspect import print_table
from neuroevo.cli.options import AsJson, Force, Plugins, RunPath, load_plugins

_TABLE_TITLES = {
    "runs": "Runs",
    "methods": "Medians over seeds; p is from a Mann-Whitney U test of hypervolumes against the first row",
    "front": "Merged front",
}


def create_report(
    run: RunPath,
    out: Annotated[Path | None, Option(help="Default: report.html in the run directory.", metavar="FILE.html")] = None,
    data: Annotated[str | None, Option(help="An unfinished run's data, if it has moved.", metavar="DATA")] = None,
    force: Force = False,
    plugin: Plugins = None,
) -> None:
    """Write one HTML file that shows the front, each model on it, and the run's progress and failures."""
    from neuroevo import api

    load_plugins(plugin)
    print(api.report(run, out, data, force))


def print_comparison(
    runs: Annotated[list[Path], Argument(help="Runs on the same data and splits.", metavar="RUN...")],
    by: Annotated[
        str | None, Option(help="The unit of cost. Default: that of the budgets.", metavar="seconds|evaluations")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs at equal cost, and merge their fronts."""
    from neuroevo import api

    comparison = api.compare(runs, by)
    tables = {
        name: json.loads(getattr(comparison, name).to_json(orient="records", double_precision=15))
        for name in _TABLE_TITLES
    }
    if as_json:
        print(json.dumps({"by": comparison.by, "cost": comparison.cost, **tables}, indent=1))
        return
    print(f"The state of each run after {comparison.cost:,.4g} {comparison.by}.", file=sys.stderr)
    for name, rows in tables.items():
        if rows:
            print(f"\n{_TABLE_TITLES[name]}")
            print_table(rows)
