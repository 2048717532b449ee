"""Parsing of delimited text into grids of cells, in blocks, so that a file may be larger than memory."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from neuroevo.core.errors import InputError
from neuroevo.data.readers.cells import MISSING_TOKENS, NUMBER_PATTERN
from neuroevo.data.readers.raw import check_width
from neuroevo.data.readers.streams import TableFile

BLOCK_CHARACTERS = 2**25
_SEPARATORS = ("\t", ";", "|", ",", " ")  # Earlier ones win ties: commas and spaces also occur inside cells.
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 2**21
_QUOTED_PATTERN = r'"[^"]*(?:""[^"]*)*"'
_END_MARKER = "end-of-block"  # The last cell of a block, unless the block ends inside a quoted cell.

csv.field_size_limit(2**30)  # With a wrong candidate separator, a wide table's entire line is one field.


def read_sample_lines(file: TableFile) -> list[str]:
    """Return the first lines that are not blank."""
    with file.open_text() as text:
        sample = io.StringIO(text.read(_SAMPLE_CHARACTERS) + text.readline(_SAMPLE_CHARACTERS))
    lines = list(islice(filter(str.strip, sample), _SAMPLE_ROWS))
    if not lines:
        raise InputError(f"{file.path} is empty.")
    return lines


class TextTable:
    """A delimited text file, whose separator, width and title lines are detected from a sample."""

    def __init__(self, file: TableFile, lines: list[str], expected_names: Collection[str]) -> None:
        """`lines` is a sample of `file`. `expected_names` are the case-folded columns that it should have."""
        self.file = file
        self.unsplit_lines: set[str] = set()  #: The lines parsed so far that have no separator.
        layouts = {separator: _measure_layout(lines, separator) for separator in _SEPARATORS}
        if 2 * sum(bool(re.search(r"[\d.] {2,}[-+.]?\d.*\t", line)) for line in lines) > len(lines):
            layouts = {" ": layouts[" "]} | layouts  # Numbers aligned with spaces, and then a tab.
        self.separator = max(layouts, key=lambda separator: layouts[separator][0])
        agreement, self.width, self._preamble_length, self.has_short_header = layouts[self.separator]
        if agreement < 0.5 or lines[0].strip().strip('"').casefold() in expected_names:  # A single column.
            self.separator, self.width, self._preamble_length, self.has_short_header = "\t", 1, 0, False
        check_width(self.width)

    def iterate_grids(self) -> Iterator[pd.DataFrame]:
        """Yield each block as a DataFrame of text cells with `width` numbered columns."""
        with self.file.open_text() as text:
            for _ in range(self._preamble_length):
                next(line for line in text if line.strip())
            while block := _read_block(text):
                yield self._parse_block(self._remove_padding(block))

    def _remove_padding(self, block: str) -> str:
        if self.separator == " ":
            return re.sub(rf" *({_QUOTED_PATTERN}|[^ \n]+) *", r"\1 ", block.replace("\t", " ") + "\n").replace(
                " \n", "\n"
            )
        if block.startswith(" ") or f"{self.separator} " in block or "\n " in block:
            return re.sub(rf"(?m)(?:^|(?<=[{self.separator}]))(?: *({_QUOTED_PATTERN})| +)", r"\1", block)
        return block

    def _parse_block(self, block: str) -> pd.DataFrame:
        """Parse `block`. Arrow skips rows without `width` cells, so those are padded or trimmed, and reinserted."""
        ragged_rows: list[pyarrow.csv.InvalidRow] = []
        grid = self._parse_rows(
            block.rstrip("\n") + "\n" + self.separator * (self.width - 1) + _END_MARKER, ragged_rows
        )
        if grid.empty or grid.iloc[-1, -1] != _END_MARKER:
            raise InputError(f"{self.file.path} has an opening quotation mark without a closing one.")
        self.unsplit_lines |= {row.text for row in ragged_rows if row.actual_columns == 1}
        if ragged_rows:
            indices = [row.number - 1 for row in ragged_rows]
            resized = self._parse_rows("".join(map(self._resize_row, ragged_rows)), []).set_axis(indices)
            resized = resized[[bool(row.text.strip(" \t")) for row in ragged_rows]]
            grid = grid.set_axis(pd.RangeIndex(len(grid) + len(indices)).difference(indices))
            grid = pd.concat([grid, resized]).sort_index(ignore_index=True)
        return grid.iloc[:-1]

    def _resize_row(self, row: pyarrow.csv.InvalidRow) -> str:
        if row.actual_columns < self.width:
            return row.text + self.separator * (self.width - row.actual_columns) + "\n"
        kept, *surplus = row.text.rsplit(self.separator, row.actual_columns - self.width)
        if any(cell.strip(' "').lower() not in MISSING_TOKENS for cell in surplus):
            raise InputError(
                f"A row of {self.file.path} has more than {self.width} cells. It starts {row.text[:60]!r}."
            )
        return kept + "\n"

    def _parse_rows(self, text: str, ragged_rows: list[pyarrow.csv.InvalidRow]) -> pd.DataFrame:
        def record_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged_rows.append(row)
            return "skip"

        names, content = list(map(str, range(self.width))), text.encode()
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            # Arrow numbers ragged rows only when it uses one thread.
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=self.width > 1,  # In a single column, an empty line is a missing value.
                invalid_row_handler=record_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), null_values=[""], strings_can_be_null=True
            ),
        )
        return table.to_pandas().set_axis(range(self.width), axis=1)


def _read_block(text: TextIO) -> str:
    """Return the next block, which ends with a non-empty line, and outside quotes unless a quote is unbalanced."""
    parts = [text.read(BLOCK_CHARACTERS), text.readline()]
    quote_count = sum(part.count('"') for part in parts)
    while parts[-1] == "\n" or (quote_count % 2 and len(parts) < _SAMPLE_ROWS):
        parts.append(text.readline())
        quote_count += parts[-1].count('"')
    return "".join(parts)


def _measure_layout(lines: list[str], separator: str) -> tuple[float, int, int, bool]:
    """Return the layout that `separator` gives `lines`.

    Its fields are the fraction of rows that have the most common width (0 for a single column), the table's width, the
    number of title lines, and whether the header has one cell too few.
    """
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    widths = [len(row) for row in rows]
    width = max(Counter(widths).items(), key=lambda item: (item[1], item[0]))[0]
    start = widths.index(width)
    # A header may be wider than rows that omit their last cells, or lack a cell for row names or a trailing separator.
    previous = start - 1
    if any(re.fullmatch(NUMBER_PATTERN, cell) for cell in rows[start]):  # A data row: comments may follow the header.
        previous = max((index for index in range(start) if not lines[index].startswith("#")), default=-1)
    if previous >= 0 and widths[previous] >= max(2, width - 1) and not lines[previous].startswith("#"):
        first_cells = [row[0] for row in rows[start:] if row]
        has_row_names = len(set(first_cells)) == len(first_cells) and not re.search(r"\d\.\d", " ".join(first_cells))
        start = previous if separator != " " or (widths[previous] == width - 1 and has_row_names) else start
    if width == 1 or start > len(rows) / 2:
        return 0, 1, 0, False
    is_short = widths[start] == width - 1
    agreement = (is_short + widths[start:].count(width)) / len(widths[start:])
    return round(agreement, 1), max(width, widths[start]), start, is_short
