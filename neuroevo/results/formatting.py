"""Formatting of tables, counts and durations for the terminal, and escaping of CSV cells."""

import re
from collections.abc import Iterator, Mapping, Sequence

from rich.table import Column, Table
from rich.text import Text

# The prefixes that a spreadsheet evaluates as a formula. A signed number or a lone sign is not one.
_FORMULA_PREFIX = re.compile(r"[=@\t\r]|[-+](?![\d.]*$)")


def format_front_table(rows: Sequence[Mapping[str, object]]) -> Table:
    """Return `rows` as a rich table, without empty columns. Cells are `Text`, so none is parsed as markup."""
    rows = [dict(_iterate_display_cells(row)) for row in rows]
    names = dict.fromkeys(name for row in rows for name, cell in row.items() if cell is not None and name != "feasible")
    columns = (
        Column(Text(name), overflow="fold")
        if name == "architecture"
        else Column(Text(name), justify="right", no_wrap=True)
        for name in names
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_format_cell(name, row.get(name))) for name in names))
    return table


def _iterate_display_cells(row: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the column names and cells to show, with both bounds of the confidence interval in one cell."""
    for name, cell in row.items():
        if name == "test_error_low" and cell is not None:
            yield "test 95%", f"{cell:.3g} to {row['test_error_high']:.3g}"
        elif name.startswith("val_rmse_") and row.get(name.replace("val", "test", 1)) is not None:
            continue  # One column for each target keeps the table within a terminal's width.
        elif name != "test_error_high":
            yield name, cell


def _format_cell(column_name: str, cell: object) -> str:
    if isinstance(cell, float):
        return format(cell, "#.4g")
    text = "" if cell is None else f"{cell:,}" if type(cell) is int and column_name != "id" else str(cell)
    return text if text.isprintable() else repr(text)


def escape_formula(cell: object) -> object:
    """Prefix a CSV cell with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 trial" or "1,200 trials"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Return text such as "45s", "2m05s" or "1h30m". A negative duration is "0s"."""
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
