"""The settings for reading and splitting data."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from neuroevo.core.errors import InputError
from neuroevo.core.schema import Schema


class DataConfig(Schema):
    """Settings for reading, splitting and preprocessing a data source. docs/data.md is the reference."""

    source: str | None = None  #: The data source, if a pipeline file specifies it.
    target: int | str | list[int | str] | None = None
    task: Literal["classify", "regress"] | None = None
    ignore: list[int | str] = Field(default_factory=list)
    group: int | str | None = None  #: Rows with equal values in this column share a split.
    order_by: int | str | None = None  #: The last rows by this column are held out.
    split_seed: int = Field(default=0, ge=0)
    val_share: float = Field(default=0.15, gt=0, le=0.45)
    test_share: float = Field(default=0.15, ge=0, le=0.45)
    header: bool | None = None
    text_encoding: str | None = None  #: A Python codec name. None detects it.
    na_values: list[int | float | str] | None = None  #: Values to read as missing.
    categorical: list[int | str] | None = None  #: Columns to read as categories.
    sheet: int | str | None = None  #: The sheet of a workbook.
    day_first: bool | None = None
    damp: bool | None = None  #: False disables the downscaling of irrelevant columns in a wide table.
    image_size: int = Field(default=64, ge=1, le=1024)
    pixel_type: Literal["uint8", "float32", "legacy"] | None = None  #: The dtype of decoded image files.

    @field_validator("text_encoding")
    @classmethod
    def _normalize_codec_name(cls, name: str | None) -> str | None:
        try:
            return None if name is None else codecs.lookup(name).name
        except LookupError:
            raise InputError(f"Unknown encoding {name!r}. Give a Python codec name, such as utf-8 or cp1250.") from None
