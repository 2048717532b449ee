"""Dispatch of each form of the DATA argument to its reader."""

import os
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, format_names, make_unknown_name_error, wrap_read_errors
from neuroevo.data.config import DataConfig
from neuroevo.data.readers import arrays, formats, images, workbooks
from neuroevo.data.readers.cells import mask_values
from neuroevo.data.readers.declarations import check_values, declare_categories, preserve_label_text
from neuroevo.data.readers.mixtures import MIXTURES
from neuroevo.data.readers.raw import RawData
from neuroevo.data.readers.streams import TableFile
from neuroevo.data.readers.tables import ColumnHints, TableReader, normalize_table, reset_index

EXAMPLES = ("digits", "iris", "wine", "breast_cancer", "diabetes")
_DEFAULT_SETTINGS = DataConfig()
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data", ".arff", ".libsvm", ".svm")
_TABLE_SUFFIXES = (*_TEXT_SUFFIXES, *workbooks.SUFFIXES, *formats.PARQUET_SUFFIXES, *formats.JSON_SUFFIXES)


def read_source(
    source: object,
    settings: DataConfig = _DEFAULT_SETTINGS,
    *,
    known: ColumnHints | None = None,
    shape: tuple[int, ...] | None = None,
    labelled: bool | None = True,
) -> dict[str, RawData]:
    """Return the rows of `source` by split name. A source without splits has only "train".

    `known` and `shape` describe the training table or images that `source` must match. If `labelled` is true, image
    files need class directories. If it is false, they need `shape`; if None, they need neither.
    """
    file = _find_table_file(source)
    if known is None and settings.sheet is not None and not (file and file.suffix in workbooks.SUFFIXES):
        raise InputError(f"The setting sheet={settings.sheet!r} needs a workbook, but the data is not one.")
    if file:
        splits = {
            "train": next(TableReader(file, settings, known or ColumnHints(), is_training=True).iterate_batches())
        }
    else:
        splits = _read_arrays_or_images(source, settings, shape, labelled)
        splits = {split: _apply_settings(rows, settings, known or ColumnHints()) for split, rows in splits.items()}
    if known is None and (rows := splits.get("train")) and rows.is_table:
        rows.x.attrs |= {"na_values": settings.na_values, "sheet": settings.sheet}  # The model stores them.
        splits["train"] = replace(rows, notes=(*rows.notes, *check_values(rows, settings, bool(labelled))))
    return splits


def _apply_settings(rows: RawData, settings: DataConfig, hints: ColumnHints) -> RawData:
    """Apply `na_values` and `categorical` to data that no `TableReader` has read."""
    x, y = rows.x, rows.y
    if rows.is_table:
        x = declare_categories(mask_values(x, settings.na_values), settings, hints.columns, has_target=y is None)
        x.attrs = {}  # A user's DataFrame may have its own.
    elif settings.categorical:
        raise InputError("The setting categorical names columns, but the data is images.")
    if y is not None and (settings.na_values or (y.ndim == 1 and y.dtype.kind in "OU")):
        y = mask_values(pd.DataFrame(y), settings.na_values)
        y = preserve_label_text(y.iloc[:, 0], settings) if rows.y.ndim == 1 else y
    return replace(rows, x=x, y=y)


def _read_arrays_or_images(
    source: object, settings: DataConfig, shape: tuple[int, ...] | None, is_labeled: bool | None
) -> dict[str, RawData]:
    if isinstance(source, tuple) and len(source) == 2:
        return {"train": arrays.read_arrays(*source)}
    if not isinstance(source, str | os.PathLike):
        return {"train": arrays.read_arrays(source)}
    if str(source).startswith("example:"):
        return {"train": RawData(_load_example(str(source).removeprefix("example:")))}
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or directory {str(source)!r}.")
    if path.is_dir() and (files := arrays.find_idx_files(path)):
        return arrays.read_idx(files)
    if path.suffix.lower() == ".npz":
        return arrays.read_npz(path)
    if is_labeled:
        return images.read_labeled_images(path, settings.image_size, shape, settings.pixel_type)
    if shape is None and is_labeled is False:
        raise InputError(f"{path} is not a table, and the model was trained on one.")
    return {"train": images.read_unlabeled_images(path, settings.image_size, shape, settings.pixel_type)}


def iterate_batches(
    source: object,
    known: ColumnHints | None = None,
    shape: tuple[int, ...] | None = None,
    settings: DataConfig = _DEFAULT_SETTINGS,
) -> Iterator[RawData]:
    """Yield the rows to predict, in batches for table and image files. A source with splits gives its test split."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    image_sources = source if isinstance(source, list) else [source]
    if file := _find_table_file(source):
        yield from TableReader(file, settings, known or ColumnHints(), is_training=False).iterate_batches()
    elif path and shape and _is_image_source(path) and path.exists():
        yield from images.iterate_image_batches(path, shape, settings.pixel_type)
    elif shape and not path and image_sources and all(map(images.is_image_or_path, image_sources)):
        yield images.read_image_list(image_sources, shape, settings.pixel_type)
    elif shape and getattr(source, "shape", None) in (shape, (*shape[1:], shape[0]), shape[1:]):  # A single image.
        yield arrays.read_arrays(np.asarray(source)[None])
    else:
        if known and isinstance(source, pd.DataFrame):  # An index that the training file stored as a column.
            source = reset_index(source, known.columns)
        splits = _read_arrays_or_images(source, settings, None, is_labeled=False)
        if len(splits) > 1 and "test" not in splits:
            raise InputError("The data has several splits and no test split. Give the rows to predict as x.")
        yield splits.get("test") or next(iter(splits.values()))


def _find_table_file(source: object) -> TableFile | None:
    """Return the table that `source` names: a file, a directory of Parquet parts, or a zip archive's only table."""
    if not isinstance(source, str | os.PathLike) or not (path := Path(source).expanduser()).exists():
        return None
    if path.is_dir():
        return TableFile(path) if formats.find_parquet_parts(path) else None
    if path.suffix.lower() != ".zip":
        return None if path.suffix.lower() in (".npz", *images.SUFFIXES) else TableFile(path)
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if "__MACOSX" not in name]
    if any(name.lower().endswith(images.SUFFIXES) for name in members):
        return None
    members = [name for name in members if not PurePosixPath(name.lower()).name.startswith((".", "readme", "licen"))]
    tables = [name for name in members if name.lower().endswith(_TABLE_SUFFIXES)]
    if len(tables) > 1:
        raise InputError(f"{path} contains several tables: {format_names(tables)}. Extract the one to read.")
    return TableFile(path, tables[0]) if tables else None


def _is_image_source(path: Path) -> bool:
    return not arrays.find_idx_files(path) if path.is_dir() else path.suffix.lower() in (".zip", *images.SUFFIXES)


def _load_example(name: str) -> pd.DataFrame:
    if name in MIXTURES:
        return normalize_table(pd.DataFrame(MIXTURES[name].sample_points()))
    if name not in EXAMPLES:
        raise make_unknown_name_error("example", name, (*EXAMPLES, *MIXTURES))
    from sklearn import datasets

    return normalize_table(getattr(datasets, f"load_{name}")(as_frame=True).frame)
