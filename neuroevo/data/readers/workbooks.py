"""Reading of one sheet of a workbook as a grid of text cells."""

import io
import re
import zipfile
from collections.abc import Collection, Iterable
from functools import reduce
from itertools import chain

import pandas as pd

from neuroevo.core.errors import InputError, format_names, make_unknown_name_error
from neuroevo.data.readers.headers import find_known_header
from neuroevo.data.readers.raw import check_size
from neuroevo.data.readers.streams import TableFile, check_expansion, iterate_chunks

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_XLSX_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_ODS_ELEMENT = re.compile(rb'<table:(?:covered-)?table(-row|-cell|)(?=[ />])(?:(?=[^>]*-repeated="(\d+)"))?([^>]*)')
#: A sheet's bounding box may have this many cells, or this many for each filled cell if that is more.
_MAX_SPARSE_CELLS, _MAX_SPARSITY = 2**22, 50


def read_sheet(
    file: TableFile, sheet: int | str | None, names: Collection[str], is_required: bool, notes: list[str]
) -> pd.DataFrame:
    """Return the sheet that `sheet` selects by name or index, and report the other sheets in `notes`.

    If `sheet` is None, or absent and not `is_required`, return the largest one, preferring those with the columns
    `names`.
    """
    content = io.BytesIO(file.read_bytes())
    if zipfile.is_zipfile(content):
        _check_workbook(file, content)
    with pd.ExcelFile(content, engine="calamine") as workbook:
        sheet_names = workbook.sheet_names
        name_by_key = {str(index): name for index, name in enumerate(sheet_names)}
        name_by_key |= {name.casefold(): name for name in sheet_names}
        selected = None if sheet is None else name_by_key.get(str(sheet).casefold())
        if sheet is not None and selected is None and is_required:
            raise make_unknown_name_error("sheet", sheet, sheet_names)
        options = {"header": None, "dtype": str, "keep_default_na": False, "na_values": [""]}
        grids = pd.read_excel(workbook, [selected] if selected else None, **options)
    name = max(grids, key=lambda n: (bool(names) and find_known_header(grids[n], names) is not None, grids[n].size))
    if others := [other for other in sheet_names if other != name]:
        notes.append(f"Read the sheet {name!r}, not {format_names(others)}; --set sheet=NAME selects another.")
    return grids[name]


def _check_workbook(file: TableFile, content: io.BytesIO) -> None:
    """Raise InputError if the workbook exceeds the expansion limit, or a sheet is too large or too sparse.

    The parser allocates each sheet's bounding box, so one distant cell costs as much memory as a full sheet.
    """
    with zipfile.ZipFile(content) as archive:
        check_expansion(file.path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            measure = _measure_ods_sheets if member.filename == "content.xml" else _measure_xlsx_sheet
            with archive.open(member) as stream:
                row_count, column_count, cell_count = measure(iterate_chunks(stream))
            check_size((row_count, column_count), file.path)
            if row_count * column_count > max(_MAX_SPARSE_CELLS, _MAX_SPARSITY * cell_count):
                raise InputError(
                    f"A sheet of {file.path} spans {row_count:,} rows and {column_count:,} columns, but stores only "
                    f"{cell_count:,} values. Delete the cells outside the table."
                )


def _measure_xlsx_sheet(chunks: Iterable[bytes]) -> tuple[int, int, int]:
    """Return the last row and column that have a value, and the count of stored values."""
    row_count = column_count = cell_count = 0
    for cells in filter(None, map(_XLSX_FILLED_CELL.findall, chunks)):
        letters, row_numbers = zip(*cells, strict=True)
        column_count = max(column_count, *map(_parse_column_letters, set(letters)))
        row_count, cell_count = max(row_count, *map(int, row_numbers)), cell_count + len(cells)
    return row_count, column_count, cell_count


def _measure_ods_sheets(chunks: Iterable[bytes]) -> tuple[int, int, int]:
    """Return the counts of `_measure_xlsx_sheet` over all sheets. ODS stores repeat counts, not cell addresses."""
    row_count = column_count = cell_count = row = column = 0
    for tag, repeats, attributes in chain.from_iterable(map(_ODS_ELEMENT.findall, chunks)):
        if tag != b"-cell":
            row, column = row + int(repeats or 1) if tag else 0, 0
            continue
        column += int(repeats or 1)
        if b"value-type" in attributes:
            row_count, column_count, cell_count = max(row_count, row), max(column_count, column), cell_count + 1
    return row_count, column_count, cell_count


def _parse_column_letters(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
