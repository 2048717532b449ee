"""Heuristics that separate data rows from title, header, unit, comment and total rows.

A grid is a DataFrame of text cells whose columns are numbered, because its header is not yet identified.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, format_names
from neuroevo.data.readers.cells import (
    DATE_PATTERN,
    NON_NUMERIC_TOKENS,
    convert_to_text,
    convert_to_value_text,
    parse_numbers,
)

_SAMPLE_ROWS, _SAMPLE_COLUMNS, _MAX_TITLE_ROWS = 2000, 40, 30
_MAX_REPEATED_HEADER_FRACTION = 0.02
_TOTAL_PATTERN = r"(?:grand )?totals?:?|sum:?"
#: A number in any locale format, or a date. "Numeric" in this module includes both.
_NUMERIC_PATTERN = "[-+(\u2212$€£¥ ]*" + rf"[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?[-%)$€£ ]*|{DATE_PATTERN}"
_UNIT_PATTERN = r"[^\w\s]\D*|[^\W\d]{1,3}|\D+/\S+"
_COMMENT_PATTERN = r"[#*`(†%].*|.*\w: .*|(?:\S+\s+){3}.*"


def normalize_name(name: object) -> str:
    """Return the key by which column names are matched, which ignores case and repeated whitespace."""
    return " ".join(str(name).split()).casefold()


def find_known_header(grid: pd.DataFrame, names: Collection[str]) -> int | None:
    """Return the index of the first row that has half of `names`, or half of whose cells are in `names`."""
    for index, row in enumerate(grid.head(_MAX_TITLE_ROWS).to_numpy()):
        cells = {normalize_name(cell) for cell in row if isinstance(cell, str)}
        if 2 * len(cells.intersection(names)) >= max(1, min(len(names), len(row))):
            return index
    return None


def find_header(grid: pd.DataFrame, is_required: bool, has_known_columns: bool) -> int | None:
    """Return the index of the header row, or None if there is none and `is_required` is false.

    With `has_known_columns`, a row is a header only if it has text above a numeric column, or consecutive numbers.
    """
    index = count_title_rows(grid)
    if _is_consecutive(grid.iloc[index].dropna(), allow_any_start=True):  # Column numbers may be above the names.
        is_required = is_required or _starts_with_text_row(grid.iloc[index + 1 :], is_training=not has_known_columns)
    return index if is_required or _starts_with_header(_sample_grid(grid.iloc[index:]), has_known_columns) else None


def find_repeated_header(grid: pd.DataFrame) -> int | None:
    """Return the index of a header that recurs in `grid`, as in concatenated files, or None.

    `find_header` takes a row that recurs for data, so it is applied to the grid without the repetitions.
    """
    index = count_title_rows(grid)
    body = grid.iloc[index + 1 :]
    remaining = drop_repeated_rows(body, grid.iloc[[index]])
    if len(remaining) == len(body):
        return None
    # A frequent row is a header only if it has text above a numeric column.
    is_frequent = len(body) - len(remaining) > max(1, _MAX_REPEATED_HEADER_FRACTION * len(body))
    return index if _starts_with_header(_sample_grid(pd.concat([grid.iloc[[index]], remaining])), is_frequent) else None


def drop_repeated_rows(body: pd.DataFrame, header_rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows that equal one of `header_rows`, ignoring case and a byte order mark.

    A row of only numbers could be data, and is kept.
    """
    for _, row in header_rows.iterrows():
        names = row.dropna().astype("str")
        text_names = names[~names.str.fullmatch(_NUMERIC_PATTERN)]
        if text_names.empty:
            continue
        matches, expected = body, _normalize_cells(row)
        for column in [text_names.index[-1], *body.columns]:  # The first comparison usually leaves no row.
            matches = matches[_normalize_cells(matches[column]) == expected[column]]
            if matches.empty:
                break
        else:
            body = body.drop(index=matches.index)
    return body


def _normalize_cells(cells: pd.Series) -> pd.Series:
    # Quotes that follow a byte order mark are parsed as part of the cell.
    return cells.astype("str").fillna("").str.strip('\ufeff" ').str.lower()


def read_header(
    grid: pd.DataFrame, index: int, is_short: bool, known_names: Sequence[str], is_training: bool, notes: list[str]
) -> tuple[list[str], int]:
    """Return the column names of the header at `index`, and the index of the first data row.

    `is_short` means that the header has one cell fewer than the data rows. A header may span two rows. A row of units
    below it is skipped, and reported in `notes`.
    """
    names = grid.iloc[index]
    if _starts_with_text_row(grid.iloc[index + 1 :], is_training):
        lower_row = grid.iloc[index + 1]
        completes_names = (names.isna() & lower_row.notna()).iloc[1:].any() or names.dropna().duplicated().any()
        is_numbered = _is_consecutive(names.dropna(), allow_any_start=True)
        if completes_names or (is_numbered and lower_row.nunique() == len(lower_row)):
            names, index, is_short = lower_row, index + 1, False
    if is_short and pd.isna(names.iloc[-1]) and names.iloc[:-1].notna().all():
        names = names.shift(int(_has_row_names(grid.iloc[index + 1 :], known_names)))
    elif index and (groups := grid.iloc[index - 1]).count() > 1:
        is_repeated = names.duplicated(keep=False) & names.notna()
        names = names.mask(is_repeated, (groups.ffill() + " " + names).fillna(names)).fillna(groups)
    start = index + 1
    if _starts_with_text_row(grid.iloc[start:], is_training):
        notes.append(f"Skipped a row of units below the header: {format_names(grid.iloc[start].dropna(), 5)}.")
        start += 1
    return names.fillna("").tolist(), start


def _has_row_names(body: pd.DataFrame, known_names: Sequence[str]) -> bool:
    """Return whether the unnamed column of a short header is the first, as R writes it, rather than the last."""
    rows = body.head(_SAMPLE_ROWS).dropna(subset=body.columns[-1])
    first, last = (convert_to_text(rows.iloc[:, index]).dropna() for index in (0, -1))
    if last.empty or (known_names and known_names[-1].startswith("unnamed")):
        return False
    if known_names and known_names[0].startswith("unnamed"):
        return True
    is_first_numeric, is_last_numeric = (cells.str.fullmatch(_NUMERIC_PATTERN).mean() > 0.5 for cells in (first, last))
    if first.is_unique and (not is_first_numeric or first.str.fullmatch(r"\d+(?:\.0)?").all()):
        return True
    if is_first_numeric == is_last_numeric:
        width = body.shape[1]
        raise InputError(f"The header has {width - 1} cells, but the rows have {width}. Add the missing column name.")
    return bool(is_last_numeric)


def _starts_with_text_row(body: pd.DataFrame, is_training: bool) -> bool:
    """Return whether the first row has text in columns that are otherwise numeric, or has only dashes."""
    if len(body) < 2 or body.iloc[0].str.fullmatch(_NUMERIC_PATTERN).any():
        return False
    sample = _sample_grid(body)
    first_row, is_numeric = sample.iloc[0].dropna(), sample.apply(lambda cells: cells.str.fullmatch(_NUMERIC_PATTERN))
    if len(first_row) and first_row.str.fullmatch("-+" if is_training else "-{3,}").all():
        return True
    text_cells = convert_to_value_text(sample.iloc[0][is_numeric.iloc[1:].sum() > sample.iloc[1:].count() / 2]).dropna()
    if len(text_cells) != 1:
        return len(text_cells) > 1
    # A single text cell may be an invalid value in a data row. That row's other values would occur in later rows.
    cells = first_row[first_row.str.strip("- ") != ""]
    if not is_training:
        return sample.shape[1] > 1 and len(cells) == 1 and bool(text_cells.str.fullmatch(_UNIT_PATTERN).all())
    return not any((sample[name].iloc[1:] == cell).any() for name, cell in cells.items())


def drop_comment_rows(
    body: pd.DataFrame, is_training: bool, unsplit_lines: Collection[str], notes: list[str]
) -> pd.DataFrame:
    """Drop footnotes, comments and code fences: sparse rows whose first cell occurs in no complete row.

    Unless `is_training`, a comment in a text column must be one of `unsplit_lines`, the lines that have no separator.
    """
    is_incomplete = body.iloc[:, -1].isna()
    if body.shape[1] < 2 or not is_incomplete.any():
        return body
    candidates, complete_cells = body[is_incomplete], body.iloc[:, 0][~is_incomplete]
    first_cells, counts = candidates.iloc[:, 0], candidates.count(axis=1)
    text = convert_to_text(first_cells)
    is_comment = text.str.fullmatch(_COMMENT_PATTERN) & (counts == 1)
    if is_training and len(complete_cells):
        is_sparse = (counts == 1) | ((counts <= max(2, body.shape[1] // 2)) & text.str.fullmatch(_COMMENT_PATTERN))
        is_comment |= is_sparse & (candidates.index > complete_cells.index[-1])
    elif not body.iloc[:_SAMPLE_ROWS, 0].dropna().str.fullmatch(_NUMERIC_PATTERN).mean() > 0.5:
        is_comment &= first_cells.isin(unsplit_lines)
    is_comment &= text.notna() & ~text.str.fullmatch(_NUMERIC_PATTERN) & ~first_cells.isin(complete_cells.unique())
    if not is_comment.any() or complete_cells.head(_SAMPLE_ROWS).str.fullmatch(_COMMENT_PATTERN).mean() > 0.5:
        return body
    notes.append(f"Skipped {is_comment.sum():,} comment lines: {format_names(text[is_comment], 3)}.")
    return body.drop(index=candidates.index[is_comment])


def drop_total_row(body: pd.DataFrame) -> pd.DataFrame:
    """Drop a last row that is labeled as a total.

    A complete numeric row that equals no column's sum is data, and is kept.
    """
    label = convert_to_text(body.iloc[-1]).dropna().head(1)
    is_total = len(body) > 2 and label.str.fullmatch(_TOTAL_PATTERN, case=False).any()
    if not is_total or (body[label.index[0]] == label.iloc[0]).sum() > 1:
        return body
    numbers = np.array([parse_numbers(cells)[0] for _, cells in body.items()])
    matches_sum = np.isclose(np.nansum(numbers[:, :-1], axis=1), numbers[:, -1], rtol=0.01)
    is_complete = body.iloc[-1].notna().all() and np.isfinite(numbers[:, -1]).sum() >= len(numbers) / 2
    return body if is_complete and not matches_sum.any() else body.iloc[:-1]


def _sample_grid(grid: pd.DataFrame) -> pd.DataFrame:
    """Return the first rows of the leftmost and rightmost columns, where targets and labels usually are."""
    outer_columns = grid.columns[: _SAMPLE_COLUMNS // 2].union(grid.columns[-_SAMPLE_COLUMNS // 2 :])
    return grid.head(_SAMPLE_ROWS)[outer_columns]


def count_title_rows(grid: pd.DataFrame) -> int:
    """Return the number of leading title rows, which a spreadsheet pads with empty cells to the table's width."""
    counts = grid.head(_MAX_TITLE_ROWS).notna().sum(axis=1).to_numpy()
    for index, count in enumerate(counts):
        numeric_count = grid.iloc[index].str.fullmatch(_NUMERIC_PATTERN).sum()
        if count > max(1, min(2, counts.max() / 2 - 1)) or count in (numeric_count, counts.max()):
            return index
    return 0


def _is_consecutive(row: pd.Series, allow_any_start: bool = False) -> bool:
    """Return whether the numeric cells of `row` are consecutive integers: by default, years or indices from 0."""
    numeric_cells = row[row.str.fullmatch(_NUMERIC_PATTERN)].head(_SAMPLE_COLUMNS // 2 - 1)
    if len(numeric_cells) < 2 or not numeric_cells.str.fullmatch("[0-9]{1,4}").all():
        return False
    numbers = numeric_cells.astype(int).to_numpy()
    is_valid_start = allow_any_start or numbers[0] >= 1900 or (numbers[0] == 0 and len(numbers) > 2)
    return bool(is_valid_start and (np.diff(numbers) == 1).all())


def _starts_with_header(sample: pd.DataFrame, has_known_columns: bool) -> bool:
    """Return whether the first row of `sample` differs in type or values from the rows below it."""
    first_row, body = convert_to_text(sample.iloc[0]), sample.iloc[1:]
    if _is_consecutive(first_row) and len(body) and not _is_consecutive(body.iloc[0], allow_any_start=True):
        return True
    repeated_columns = [name for name, cell in first_row.dropna().items() if (body[name] == cell).any()]
    if 2 * first_row[repeated_columns].str.fullmatch(_NUMERIC_PATTERN).sum() > len(first_row):
        return False  # Most cells are numbers that occur in later rows, so a text cell is an invalid value.
    has_numeric_column = has_repeated_text = has_unseen_text = False
    for name, is_numeric in first_row.dropna().str.fullmatch(_NUMERIC_PATTERN).items():
        cells = convert_to_text(body[name]).dropna()
        if len(cells) and cells.str.fullmatch(_NUMERIC_PATTERN).mean() > 0.5:
            if (
                not is_numeric
                and first_row[name].lower() not in NON_NUMERIC_TOKENS
                and not (cells == first_row[name]).any()
            ):
                return True
            has_numeric_column = True
        elif (cells == first_row[name]).any():
            has_repeated_text = True
        elif len(cells) and cells.value_counts().min() >= 10:
            has_unseen_text = True
    return not (has_known_columns or has_repeated_text) and (has_unseen_text or not has_numeric_column)
