"""Fitted preprocessing that converts raw rows or images to network inputs. A run stores it as JSON."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field

from neuroevo.core.errors import InputError, format_names, make_unknown_name_error
from neuroevo.core.schema import Schema
from neuroevo.data.columns import MAX_LEVEL_COUNT, Column, fit_column
from neuroevo.data.readers.cells import mask_values
from neuroevo.data.readers.raw import RawData, check_size
from neuroevo.data.relevance import compute_relevance_factors, is_wide_table
from neuroevo.data.targets import Target
from neuroevo.data.task import ChannelNormalization

_STATISTICS_SAMPLE_SIZE = 5000


def find_column(names: Sequence[str], requested: str | int, role: str) -> str:
    """Return the column that `requested` refers to: by exact name, by case-insensitive name, or by index.

    `role` describes the column in the InputError that is raised if there is none.
    """
    text = " ".join(str(requested).split())
    if (name := _match_name(names, text)) is not None:
        return name
    if text.removeprefix("-").isdecimal() and -len(names) <= int(text) < len(names):
        return names[int(text)]
    raise make_unknown_name_error(f"{role} column", requested, names)


def find_target_columns(names: Sequence[str], target: int | str | list[int | str] | None) -> list[str]:
    """Return the columns that the setting `target` names; by default the last."""
    target = -1 if target is None or target == [] else target
    references = target if isinstance(target, list) else [target]
    if isinstance(target, str) and target.casefold() not in map(str.casefold, names):
        references = [*target.split(",")]
    return list(dict.fromkeys(find_column(names, reference, "target") for reference in references))


def _match_name(names: Collection[str], requested: str) -> str | None:
    if requested in names:
        return requested
    matches = [name for name in names if name.casefold() == requested.casefold()]
    return matches[0] if len(matches) == 1 else None


def apply_column_names(table: pd.DataFrame, layouts: Sequence[Sequence[str]]) -> pd.DataFrame:
    """Return `table` with the column names of the first layout of equal width, if it has no header."""
    if list(table.columns) != [str(index) for index in range(table.shape[1])]:
        return table
    for names in layouts:
        if len(names) == table.shape[1]:
            return table.set_axis(list(names), axis=1)
    widths = " or ".join(str(width) for width in sorted({len(names) for names in layouts}))
    raise InputError(f"The rows have no header and {table.shape[1]} columns, where {widths} are expected.")


def find_text_column_names(
    columns: Sequence[str], layouts: Sequence[Sequence[str]], text: Collection[str]
) -> list[str]:
    """Return the names in a new table's `columns` that correspond to the training columns `text`."""
    renamed, folded_names = (
        apply_column_names(pd.DataFrame(columns=columns), layouts),
        {name.casefold() for name in text},
    )
    return [original for original, name in zip(columns, renamed, strict=True) if name.casefold() in folded_names]


def select_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the columns `names`, matched case-insensitively. Raise InputError if any is missing."""
    matches = [_match_name(table.columns, name) for name in names]
    if missing := [name for name, match in zip(names, matches, strict=True) if match is None]:
        raise InputError(f"The rows lack the column {format_names(missing)}. They have {format_names(table.columns)}.")
    return table[matches].set_axis(list(names), axis=1)


def describe_dropped_columns(reasons: Mapping[str, str]) -> list[str]:
    """Return one log message for each distinct reason. `reasons` maps the dropped columns' names to their reasons."""
    return [
        f"Dropped {format_names(name for name in reasons if reasons[name] == reason)}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]


class TableInputs(Schema):
    """The fitted encoders of the input columns of a table, and the options for reading new rows."""

    kind: Literal["table"] = "table"
    layouts: list[list[str]]  #: The source's columns with and without the target, for rows that have no header.
    columns: list[Annotated[Column, Field(discriminator="kind")]]
    dropped: dict[str, str]  #: The reason for dropping each unused column.
    decimal_comma: bool | None  #: From the training file. It resolves "1.234" in a new file that is ambiguous.
    damped: int = 0  #: The number of columns that were scaled down as irrelevant.
    na_values: list[int | float | str] | None = None
    sheet: int | str | None = None  #: Read from a new workbook that has it.
    text_encoding: str | None = "cp1252"  #: For a new file that is not Unicode. None detects it.

    @classmethod
    def fit(
        cls, table: pd.DataFrame, full_table: pd.DataFrame, unused_columns: dict[str, str], day_first: bool | None
    ) -> Self:
        """Return encoders fitted on the training rows `table`.

        `full_table` has the rows of all splits, and determines the column types. `unused_columns` maps the columns that
        must be dropped to their reasons.
        """
        dropped, columns = dict(unused_columns), []
        # The only column, or a column of a numeric array, is never dropped as an identifier.
        has_several_columns = table.shape[1] - len(dropped) > 1
        for name in table.columns.drop(list(unused_columns)):
            allow_identifier = has_several_columns and not (
                name.isdigit() and pd.api.types.is_numeric_dtype(table[name])
            )
            encoder = fit_column(table[name], full_table[name], allow_identifier, day_first)
            if isinstance(encoder, str):
                dropped[name] = encoder
            else:
                columns.append(encoder)
        if not columns:
            reasons = "".join(f" {name!r} is {reason}." for name, reason in list(dropped.items())[:10])
            raise InputError(f"Besides the target, the table has no column to learn from.{reasons}")
        layouts = [list(full_table.columns), list(table.columns)]
        reader_options = {
            name: full_table.attrs.get(name) for name in ("decimal_comma", "na_values", "sheet", "text_encoding")
        }
        return cls(layouts=layouts, columns=columns, dropped=dropped, **reader_options)

    def damp_irrelevant_columns(self, rows: RawData, targets: np.ndarray) -> Self:
        """Return a copy that scales down the numeric columns of a wide table that are unrelated to `targets`."""
        widths = [column.input_count for column in self.columns]
        if not is_wide_table(len(rows), sum(min(width, MAX_LEVEL_COUNT) for width in widths)):
            return self
        column_factors = compute_relevance_factors(self.encode(rows), targets)[np.cumsum([0, *widths[:-1]])]
        columns = [
            column.scale_input(factor) if column.kind == "number" else column
            for column, factor in zip(self.columns, column_factors, strict=True)
        ]
        damped_count = sum(
            column.kind == "number" and factor < 1 for column, factor in zip(self.columns, column_factors, strict=True)
        )
        return self.model_copy(update={"columns": columns, "damped": int(damped_count)})

    @property
    def normalization(self) -> ChannelNormalization:
        """The identity normalization, because `encode` already standardizes."""
        return ChannelNormalization()

    def select_input_columns(self, rows: RawData) -> pd.DataFrame:
        """Return the raw input columns of `rows` in training order, with `na_values` masked."""
        if not rows.is_table:
            raise InputError("The model was trained on a table, but these are images.")
        table = select_columns(apply_column_names(rows.x, self.layouts), [column.name for column in self.columns])
        return mask_values(table, self.na_values)

    def warn_about_unseen_categories(self, rows: RawData) -> RawData:
        """Warn if `rows` have unexpectedly many unseen categories, and return `rows`.

        An unseen category, including a new spelling of a known one, is encoded as all zeros.
        """
        sample = self.select_input_columns(RawData(rows.x[:: 1 + len(rows) // _STATISTICS_SAMPLE_SIZE]))
        for column in (column for column in self.columns if column.kind == "text"):
            unseen = (series := sample[column.name])[column.parse_cells(series) < 0]
            if unseen.hasnans and not column.rare:
                warnings.warn(f"Column {column.name!r} has missing values, and had none in training.", stacklevel=1)
            unseen = unseen.dropna()
            if len(unseen) > len(series) * (column.rare and 2 * column.rare + 0.5):
                unseen_names, known_names = format_names(unseen.unique().tolist(), 3), format_names(column.levels, 6)
                warnings.warn(
                    f"Column {column.name!r} has {unseen_names}, unseen in training. Its levels are {known_names}.",
                    stacklevel=1,
                )
        return rows

    def encode(self, rows: RawData) -> np.ndarray:
        """Return the float32 network inputs, one row for each of `rows`."""
        table = self.select_input_columns(rows)
        check_size(shape := (len(table), sum(column.input_count for column in self.columns)), "The table")
        encoded = np.empty(shape[::-1], np.float32)
        for index, feature in enumerate(
            array for column in self.columns for array in column.encode(table[column.name])
        ):
            encoded[index] = feature
        return np.ascontiguousarray(encoded.T)


class ImageInputs(Schema):
    """The shape, pixel range and channel statistics of the training images."""

    kind: Literal["images"] = "images"
    shape: tuple[int, int, int]
    mean: list[float]
    deviation: list[float]  #: The standard deviation of each channel.
    in_bytes: bool  #: Whether training pixels ranged from 0 to 255.
    fractional: bool = False  #: Whether some training pixels were not integers.
    pixel_type: Literal["uint8", "float32", "legacy"] = "legacy"  #: How image files are decoded for prediction.

    @classmethod
    def fit(cls, images: np.ndarray, from_files: bool = False, is_legacy: bool = False) -> "ImageInputs":
        """Return the statistics of a sample of `images`.

        Float images that were decoded `from_files` never count as ranging from 0 to 255. `is_legacy` keeps the image
        decoding of a stored run without a `pixel_type`.
        """
        sample = images[:: max(1, len(images) // _STATISTICS_SAMPLE_SIZE)]
        channels = [sample[:, channel] for channel in range(sample.shape[1])]
        has_byte_range = images.dtype == np.uint8 or (
            not from_files and sample.min() >= 0 and 128 <= sample.max() <= 255
        )
        return cls(
            shape=images.shape[1:],
            mean=[channel.mean(dtype=float) for channel in channels],
            deviation=[channel.std(dtype=float) or 1.0 for channel in channels],
            in_bytes=bool(has_byte_range),
            pixel_type="legacy" if is_legacy else "uint8" if has_byte_range else "float32",
            fractional=bool(images.dtype != np.uint8 and (sample % 1).any()),
        )

    @property
    def normalization(self) -> ChannelNormalization:
        """The per-channel normalization to apply to each batch."""
        return ChannelNormalization(tuple(self.mean), tuple(self.deviation))

    def encode(self, rows: RawData) -> np.ndarray:
        """Return the images unchanged, after validating their shape and pixel range.

        Pixels keep their dtype, often a quarter of float32's size; `scale` is applied to each batch.
        """
        actual_shape = tuple(rows.x.shape[1:])
        if rows.is_table or actual_shape != self.shape:
            description = "a table" if rows.is_table else f"images of shape {actual_shape}"
            raise InputError(f"Expected images of shape {self.shape} (channels, height, width), but got {description}.")
        if rows.x.dtype == np.uint8 and not self.in_bytes:
            raise InputError("These pixels range from 0 to 255, but training pixels did not. Scale them alike.")
        if self.in_bytes and rows.x.dtype != np.uint8 and rows.x.max() <= 1 and (rows.x % 1).any():
            raise InputError("These pixels range up to 1, but training pixels ranged to 255. Scale them alike.")
        return rows.x


class Preprocessing(Schema):
    """The fitted encoders of the inputs and of the target."""

    inputs: Annotated[TableInputs | ImageInputs, Field(discriminator="kind")]
    target: Annotated[Target, Field(discriminator="task")]
