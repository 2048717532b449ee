"""Reading of a table file, in any supported format, into named and typed columns."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, format_names, wrap_read_errors
from neuroevo.data.config import DataConfig
from neuroevo.data.readers import formats, headers, workbooks
from neuroevo.data.readers.cells import mask_values
from neuroevo.data.readers.declarations import declare_categories
from neuroevo.data.readers.numbers import convert_numeric_columns
from neuroevo.data.readers.raw import RawData, check_size, check_width
from neuroevo.data.readers.streams import TableFile
from neuroevo.data.readers.text import TextTable, read_sample_lines

_UNSUPPORTED_SUFFIXES = (".npy", ".pkl")
_MAX_HEADER_ONLY_ROWS = 1000  # Limits the cost of checking for concatenated files without data rows.


@dataclass(frozen=True)
class ColumnHints:
    """The layout of the training table, which a test or prediction table must match. Other columns are dropped."""

    columns: Sequence[str] = ()
    decimal_comma: bool | None = None
    #: Given the new table's columns, returns those that are categorical.
    find_text_columns: Callable[[list[str]], Collection[str]] = lambda _: ()
    text_encoding: str | None = None  #: The encoding of a new file that is not Unicode.


class TableReader:
    """Reads a file as one table if `is_training`; otherwise in batches for prediction, which keep empty rows."""

    def __init__(self, file: TableFile, settings: DataConfig, hints: ColumnHints, is_training: bool) -> None:
        self.file, self.settings, self.hints, self.is_training = file, settings, hints, is_training
        self.expected_names = {name.casefold() for name in hints.columns if not name.isdigit()}
        self.notes: list[str] = []
        self.separator: str | None = None
        self.has_header = True
        self.is_text = False  #: Whether the format stores every cell as text.

    def iterate_batches(self) -> Iterator[RawData]:
        """Yield the rows with their dtypes inferred. The `attrs` of each table record how it was parsed."""
        if self.file.suffix in _UNSUPPORTED_SUFFIXES:
            raise InputError(f"{self.file.suffix} files are not read. Give a text table, a workbook, Parquet or .npz.")
        first_row, decimal_comma, settings, names = 0, self.hints.decimal_comma, self.settings, self.expected_names
        with wrap_read_errors(self.file.path):
            for table in self._iterate_tables():
                if table.empty and self.is_training:
                    raise InputError(f"{self.file.path} has no rows.")
                is_used = [headers.normalize_name(name) in names or str(name).isdigit() for name in table.columns]
                table = normalize_table(table.loc[:, is_used] if names and any(is_used) else table)
                table.index += first_row
                first_row += len(table)
                table = mask_values(table, settings.na_values)
                table = declare_categories(table, settings, self.hints.columns, has_target=self.is_training)
                if self.is_text:
                    categories = [name for name, dtype in table.dtypes.items() if dtype == "category"]
                    text_columns = {*self.hints.find_text_columns(list(table)), *categories}
                    table = convert_numeric_columns(table, self.separator, decimal_comma, text_columns)
                    decimal_comma = table.attrs["decimal_comma"]
                    table = mask_values(table, settings.na_values)  # Matches formatted numbers such as -999,0.
                    table.attrs |= {"header": self.has_header, "is_text": True}
                if (encoding := self.file.encoding) != "utf-8":
                    table.attrs["text_encoding"] = encoding
                    columns = format_names(sorted(table.columns, key=str.isascii))
                    self.notes.append(
                        f"Decoded as {encoding}, with the columns {columns}; --set text_encoding=NAME overrides that."
                    )
                yield RawData(table, notes=tuple(self.notes) if self.is_training else ())

    def _iterate_tables(self) -> Iterator[pd.DataFrame]:
        """Dispatch on the file's format, and return its tables before dtype inference."""
        file, hints = self.file, self.hints
        if file.suffix in workbooks.SUFFIXES:
            grid = workbooks.read_sheet(file, self.settings.sheet, self.expected_names, not hints.columns, self.notes)
            return self._name_columns(iter([grid]), has_short_header=False, unsplit_lines=())
        if file.suffix in formats.PARQUET_SUFFIXES or file.path.is_dir():
            return map(self._reset_index, formats.read_parquet(file, self.is_training))
        file.scan_text(self.settings.text_encoding, hints.text_encoding)
        lines = read_sample_lines(file)
        if file.suffix in formats.JSON_SUFFIXES:
            return formats.read_json(file, lines, self.is_training)
        if file.suffix == ".arff" or formats.is_arff(lines):
            rows, self.is_text = formats.read_arff(file), True
            is_positional = bool(hints.columns) and not self.expected_names  # The training table had no header.
            return iter([rows.set_axis(range(rows.shape[1]), axis=1) if is_positional else rows])
        if formats.is_libsvm(file, lines):
            return iter([formats.read_libsvm(file, hints.columns)])
        table = TextTable(file, lines, self.expected_names)
        self.separator, grids = table.separator, table.iterate_grids()
        if self.is_training:
            check_size((file.line_count, table.width), file.path)
            grids = iter([pd.concat(grids, ignore_index=True)])
        return self._name_columns(grids, table.has_short_header, table.unsplit_lines)

    def _reset_index(self, table: pd.DataFrame) -> pd.DataFrame:
        """Convert a stored pandas index to columns, unless it is unnamed integers."""
        if table.index.names == [None] and table.index.dtype.kind in "iu":
            return table
        result = reset_index(table)
        if added := [name for name in result if name not in table]:
            self.notes.append(f"Read the stored index {format_names(added)} as a column.")
        return result

    def _name_columns(
        self, grids: Iterator[pd.DataFrame], has_short_header: bool, unsplit_lines: Collection[str]
    ) -> Iterator[pd.DataFrame]:
        """Yield the data rows of `grids`, with the column names of the header in the first grid.

        Without a header, the columns are named by index.
        """
        known_names, header, is_training = self.hints.columns, self.settings.header, self.is_training
        self.is_text = True
        grid = next(grids)
        if (nonempty := _drop_empty_rows(grid)).empty:
            raise InputError(f"{self.file.path} is empty.")
        # Empty columns at the edges are padding, unless the rows need them to be as wide as the training table.
        first_column, last_column = np.take([name for name, cells in nonempty.items() if cells.count()], [0, -1])
        columns = slice(None) if len(known_names) - grid.shape[1] in (0, 1) else slice(first_column, last_column)
        grid, nonempty = grid.loc[:, columns], nonempty.loc[:, columns]
        index = headers.find_known_header(nonempty, self.expected_names) if self.expected_names else None
        if index is None and header is not False:
            index = headers.find_header(nonempty, is_required=bool(header), has_known_columns=bool(known_names))
            index = headers.find_repeated_header(nonempty) if index is None else index
        self.has_header, names = index is not None, list(map(str, range(grid.shape[1])))
        if index is None:
            start = 0 if known_names else headers.count_title_rows(nonempty)
        else:
            names, start = headers.read_header(nonempty, index, has_short_header, known_names, is_training, self.notes)
        first_body = nonempty.iloc[start:] if is_training else grid.loc[nonempty.index[start - 1] + 1 if start else 0 :]
        header_rows = nonempty.iloc[: start if self.has_header else 0]
        if len(first_body) <= _MAX_HEADER_ONLY_ROWS and headers.drop_repeated_rows(first_body, header_rows).empty:
            raise InputError(f"{self.file.path} has a header but no rows.")
        later_grids = (later.loc[:, columns] for later in grids if len(later))
        for body in chain([first_body], later_grids):
            data_rows = headers.drop_repeated_rows(body, header_rows)
            if skipped_count := len(body) - len(data_rows):
                self.notes.append(f"Skipped {skipped_count:,} rows that repeat the header.")
            body = headers.drop_comment_rows(data_rows, is_training, unsplit_lines, self.notes)
            if is_training and self.has_header and len(body):  # Prediction returns one row for each input row.
                body = headers.drop_total_row(body)
            if len(body):
                yield body.set_axis(names, axis=1)


def reset_index(table: pd.DataFrame, names: Collection[str] | None = None) -> pd.DataFrame:
    """Convert the index levels that are not already columns to columns; only those in `names`, if given."""
    levels = [name or f"index_{level}" for level, name in enumerate(table.index.names)]
    selected = [name for name in levels if name not in table and (names is None or name in names)]
    return table.rename_axis(levels).reset_index(selected) if selected else table


def normalize_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with unique string column names, a RangeIndex, and bytes decoded as UTF-8."""
    check_width(table.shape[1])
    names = [" ".join(str(name).split()) or f"unnamed {index}" for index, name in enumerate(table.columns)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two columns are named {repeated[0]!r}. Rename one.")
    table = table.set_axis(names, axis=1).reset_index(drop=True)
    for name in table.columns[table.dtypes == np.dtype(object)]:
        if pd.api.types.infer_dtype(table[name]) == "bytes":
            table[name] = table[name].str.decode("utf-8", "backslashreplace")
    return table


def _drop_empty_rows(grid: pd.DataFrame) -> pd.DataFrame:
    return grid if any(cells.count() == len(grid) for _, cells in grid.items()) else grid.dropna(how="all")
