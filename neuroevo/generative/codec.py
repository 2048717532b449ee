"""Invertible encodings between the user's rows or images and a generator's outputs."""

from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from neuroevo.core.errors import InputError
from neuroevo.core.schema import Schema
from neuroevo.data.columns import MAX_LEVEL_COUNT, fit_column
from neuroevo.data.readers import cells
from neuroevo.data.targets import Label, convert_to_json_labels
from neuroevo.generative.numeric_codec import NumericCodec

_MAX_LOW_CARDINALITY = 10  # A numeric column with at most this many distinct values is one-hot encoded.


class CategoricalCodec(Schema):
    """The one-hot codec of a categorical or low-cardinality column."""

    kind: Literal["category"] = "category"
    name: str
    keys: list[str]  #: The normalized text of each category. "" represents missing values, and values too rare to keep.
    labels: list[Label | None]  #: The original value of each of `keys`, which `decode` returns.
    temporal_dtype: str | None = None  #: For dates or durations, whose labels are text.

    @classmethod
    def fit(cls, series: pd.Series) -> "CategoricalCodec":
        """Return the codec of the MAX_LEVEL_COUNT most frequent values of `series`."""
        keys = cells.normalize_categories(series)
        levels = keys.value_counts().sort_index().nlargest(MAX_LEVEL_COUNT).index.sort_values()
        original_values = series.groupby(keys).first()[levels]
        if series.dtype.kind == "f":  # The shortest representation turns the float32 0.10000000149 into 0.1.
            original_values = pd.Series([float(str(value)) for value in original_values.to_numpy()])
        labels = convert_to_json_labels(original_values) if len(levels) else []
        temporal_dtype = str(series.dtype) if isinstance(series.dtype, np.dtype) and series.dtype.kind in "mM" else None
        missing_level_count = int(not keys.isin(levels).all())
        return cls(
            name=str(series.name),
            keys=[*levels, *[""] * missing_level_count],
            labels=[*labels, *[None] * missing_level_count],
            temporal_dtype=temporal_dtype,
        )

    @property
    def choice_count(self) -> int:
        """The width of the one-hot block."""
        return len(self.keys)

    def encode(self, series: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return an empty block of continuous values, and the level index of each cell."""
        return np.empty((len(series), 0)), pd.Index(self.keys).get_indexer(
            cells.normalize_categories(series).fillna("")
        )

    def decode(self, continuous: np.ndarray, choice_indices: np.ndarray) -> np.ndarray:
        """Return the label of each of `choice_indices`."""
        return pd.Series(self.labels, dtype=self.temporal_dtype).to_numpy()[choice_indices]


class TableCodec(Schema):
    """The codec of a table. An encoded row has all continuous values, followed by each column's one-hot block."""

    kind: Literal["table"] = "table"
    #: The `kind` of a `NumericCodec` is "amount".
    columns: list[Annotated[NumericCodec | CategoricalCodec, Field(discriminator="kind")]]
    dropped: dict[str, str]  #: The reason for dropping each unused column.
    #: Whether numeric samples are returned as an array. It is None in runs of storage format 1, which return an array
    #: if all column names are digits.
    is_array: bool | None = None

    @classmethod
    def fit(
        cls,
        table: pd.DataFrame,
        full_table: pd.DataFrame,
        ignored: list[str],
        day_first: bool | None,
        is_array: bool = False,
    ) -> "TableCodec":
        """Return the codec fitted on the training rows `table`. `full_table` determines the column types."""
        columns: list[NumericCodec | CategoricalCodec] = []
        dropped = dict.fromkeys(ignored, "ignored")
        for name, series in table.drop(columns=ignored).items():
            # A str result is the reason for dropping the column. Constant and empty columns are kept, as categorical.
            encoder = fit_column(series, full_table[name], allow_identifier=not name.isdigit(), day_first=day_first)
            if isinstance(encoder, str) and encoder not in ("constant", "empty"):
                dropped[name] = encoder
            elif (
                isinstance(encoder, str)
                or encoder.kind == "text"
                or (encoder.kind == "number" and series.nunique() <= _MAX_LOW_CARDINALITY)
            ):
                columns.append(CategoricalCodec.fit(series))
            else:
                parse_options = encoder.model_dump(include={"name", "day_first", "unit"})
                columns.append(NumericCodec(is_date=encoder.kind == "date", **parse_options).fit_parameters(series))
        if not any(column.kind == "amount" or column.choice_count > 1 for column in columns):
            raise InputError("The table has no column that varies, besides identifiers and free text.")
        return cls(columns=columns, dropped=dropped, is_array=is_array)

    @property
    def one_hot_widths(self) -> list[int]:
        """The width of each non-empty one-hot block."""
        return [column.choice_count for column in self.columns if column.choice_count]

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Return the rows of `table` as a float32 matrix."""
        parts = [(column, *column.encode(table[column.name])) for column in self.columns]
        one_hot = [choice_indices[:, None] == np.arange(column.choice_count) for column, _, choice_indices in parts]
        return np.column_stack([*(continuous for _, continuous, _ in parts), *one_hot]).astype(np.float32)

    def decode(self, rows: np.ndarray) -> pd.DataFrame | np.ndarray:
        """Return a DataFrame of the encoded `rows`, or an array if the source was a numeric array."""
        table = pd.DataFrame({column.name: column.decode(*part) for column, *part in self._split_by_column(rows)})
        is_array = all(name.isdigit() for name in table) if self.is_array is None else self.is_array
        return table.to_numpy() if is_array and all(dtype.kind in "iuf" for dtype in table.dtypes) else table

    def quantize_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with continuous values clipped and rounded as by `encode(decode(rows))`, but with no table."""
        parts = [
            column.quantize_values(*part) for column, *part in self._split_by_column(rows) if column.kind == "amount"
        ]
        return np.column_stack([*parts, rows[:, len(parts) :]]).astype(np.float32)

    def _split_by_column(
        self, rows: np.ndarray
    ) -> list[tuple[NumericCodec | CategoricalCodec, np.ndarray, np.ndarray]]:
        """Return each column's codec, its continuous values and the argmax of its one-hot block."""
        widths = [
            *(int(column.kind == "amount") for column in self.columns),
            *(column.choice_count for column in self.columns),
        ]
        parts, column_count = np.split(rows, np.cumsum(widths)[:-1], axis=1), len(self.columns)
        return [
            (column, continuous, one_hot.argmax(1) if one_hot.size else np.zeros(len(rows), int))
            for column, continuous, one_hot in zip(
                self.columns, parts[:column_count], parts[column_count:], strict=True
            )
        ]


class ImageCodec(Schema):
    """The codec of images. Pixels keep their dtype, and a generator's range of -1 to 1 maps to `span`."""

    kind: Literal["images"] = "images"
    span: tuple[float, float]  #: The minimum and maximum training pixel.
    in_bytes: bool  #: Whether the pixels are uint8.

    @classmethod
    def fit(cls, images: np.ndarray) -> "ImageCodec":
        """Return the codec of `images`. Raise InputError if all pixels are equal."""
        if images.min() == images.max():
            raise InputError("Every pixel of every image is the same: there is nothing to learn.")
        return cls(span=(float(images.min()), float(images.max())), in_bytes=images.dtype == np.uint8)

    @property
    def one_hot_widths(self) -> list[int]:
        """An empty list, because images have no one-hot blocks."""
        return []

    def encode(self, images: np.ndarray) -> np.ndarray:
        """Return `images` unchanged; they are normalized per batch on the device."""
        return images

    def decode(self, images: np.ndarray) -> np.ndarray:
        """Return pixels of shape (count, height, width), with the channels last if there are several."""
        low, high = self.span
        pixels = np.moveaxis(low + (images + 1) * (high - low) / 2, 1, -1)
        pixels = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
        return pixels.round().astype(np.uint8) if self.in_bytes else pixels


class StoredCodec(Schema):
    """A wrapper that parses a stored codec of either kind."""

    codec: Annotated[TableCodec | ImageCodec, Field(discriminator="kind")]
