"""Readers of in-memory arrays, .npz archives and IDX files."""

import gzip
import math
import re
import sys
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, format_names, wrap_read_errors
from neuroevo.data.readers.raw import MAX_VALUES, RawData, check_size, check_width
from neuroevo.data.readers.tables import normalize_table

_CHANNEL_COUNTS = (1, 3, 4)
_IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$")
_IDX_KEYS = {"train": "train", "t10k": "test", "test": "test", "images": "x", "labels": "y"}
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MAX_ARCHIVE_BYTES = 8 * MAX_VALUES


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_arrays(x: Any, y: Any = None) -> RawData:
    """Return `x` and `y` as validated RawData.

    An `x` with one or two axes is a table. One with three or four is a stack of images, channels first or last.
    """
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame) and _is_permutation(x.index, y.index):
        raise InputError("x and y have the same index in different orders. Give y.loc[x.index], or y.to_numpy().")
    with wrap_read_errors("the inputs as an array"):
        x = pd.DataFrame(x) if isinstance(x, list) and x and isinstance(x[0], dict) else x
        x = x if isinstance(x, pd.DataFrame) or _is_sparse(x) else np.asarray(x)
    _validate_input_shape(x.shape, "The sparse matrix, as a dense array," if _is_sparse(x) else "The data")
    x = _convert_to_dense(x)
    x = normalize_table(pd.DataFrame(x)) if x.ndim <= 2 else _convert_to_channels_first(x)
    if y is None:
        return RawData(x)
    with wrap_read_errors("the targets as an array"):
        y = y if isinstance(y, pd.Series | pd.DataFrame) or _is_sparse(y) else np.asarray(y)
    _validate_target_shape(y.shape, len(x))
    y = _convert_to_dense(y)
    if y.ndim == 2 and y.shape[1] > 1:
        return RawData(x, normalize_table(pd.DataFrame(y)))
    y = y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y
    return RawData(x, y.reset_index(drop=True) if isinstance(y, pd.Series) else y.reshape(-1))


def _is_sparse(array: object) -> bool:
    """Return whether `array` is a SciPy sparse matrix, without the start-up cost of importing SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(array)


def _convert_to_dense(array: Any) -> Any:
    if _is_sparse(array):
        return array.toarray()
    if isinstance(array, pd.Series) and isinstance(array.dtype, pd.SparseDtype):
        return array.sparse.to_dense()
    if isinstance(array, pd.DataFrame) and any(isinstance(dtype, pd.SparseDtype) for dtype in array.dtypes):
        return array.apply(_convert_to_dense)
    return array


def _validate_input_shape(shape: tuple[int, ...], source: object) -> None:
    if not 1 <= len(shape) <= 4 or 0 in shape:
        raise InputError(f"The inputs have shape {shape}. Give rows by columns, or a stack of images.")
    check_size(shape, source)
    if len(shape) == 2:
        check_width(shape[1])


def _validate_target_shape(shape: tuple[int, ...], row_count: int) -> None:
    if len(shape) not in (1, 2) or shape[0] != row_count or 0 in shape:
        raise InputError(f"There are {row_count:,} inputs, but the targets have shape {shape}. Give one for each.")
    check_size(shape, "The targets")
    check_width(math.prod(shape[1:]))


def _is_permutation(first: pd.Index, second: pd.Index) -> bool:
    return len(first) == len(second) and not first.equals(second) and bool(first.isin(second).all())


def _convert_to_channels_first(images: np.ndarray) -> np.ndarray:
    if images.dtype.kind not in "biuf" or (images.dtype.kind == "f" and not np.isfinite(images).all()):
        raise InputError("Images must contain finite numbers only.")
    if images.dtype != np.uint8:
        images = images.astype(np.float32, copy=False)
    if images.ndim == 3:
        return images[:, None]
    if images.shape[3] in _CHANNEL_COUNTS and images.shape[1] not in _CHANNEL_COUNTS:
        return images.transpose(0, 3, 1, 2)
    return images


def _validate_headers(headers: Mapping[tuple[str, str], _ArrayHeader], source: Path) -> None:
    """Check the size limits before an archive is expanded. The keys are (split, "x" or "y")."""
    inputs = {split: header for (split, role), header in headers.items() if role == "x"}
    for split, header in inputs.items():
        _validate_input_shape(header.shape, source)
        if (split, "y") in headers:
            _validate_target_shape(headers[split, "y"].shape, header.shape[0])
    check_size([sum(math.prod(header.shape) for header in inputs.values())], source)
    if (byte_count := sum(header.byte_count for header in headers.values())) > _MAX_ARCHIVE_BYTES:
        raise InputError(f"{source} expands to {byte_count:,} bytes; the limit is {_MAX_ARCHIVE_BYTES:,}.")


def _create_splits(arrays: Mapping[tuple[str, str], np.ndarray]) -> dict[str, RawData]:
    return {split: read_arrays(x, arrays.get((split, "y"))) for (split, role), x in arrays.items() if role == "x"}


def read_npz(path: Path) -> dict[str, RawData]:
    """Return the arrays `x` and `y`, or `x_train`, `y_train`, `x_val` and so on, by split name."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged, or not an .npz file.")
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower().replace("_valid", "_val"): name for name in archive.namelist()}
        suffixes = {"train": "" if "x" in members else "_train", "val": "_val", "test": "_test"}
        selected = {
            (split, role): members[role + suffix]
            for split, suffix in suffixes.items()
            for role in "xy"
            if f"x{suffix}" in members and role + suffix in members
        }
        if not selected:
            names = format_names(name.removesuffix(".npy") for name in members.values())
            raise InputError(f"{path} must contain x and y, or x_train and y_train. It contains {names}.")
        _validate_headers({key: _read_npy_header(archive.open(name)) for key, name in selected.items()}, path)
        with np.load(path, allow_pickle=False) as arrays:
            return _create_splits({key: arrays[name] for key, name in selected.items()})


def _read_npy_header(stream: IO[bytes]) -> _ArrayHeader:
    with stream:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    return _ArrayHeader(shape, dtype)


def find_idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """Return the files in `directory` that have MNIST-style names, keyed by (split, "x" or "y")."""
    matches = (
        (_IDX_NAME.search(path.name.lower()), path) for path in sorted(directory.glob("[!.]*")) if path.is_file()
    )
    return {(_IDX_KEYS[match[1]], _IDX_KEYS[match[2]]): path for match, path in matches if match}


def read_idx(files: dict[tuple[str, str], Path]) -> dict[str, RawData]:
    """Return the arrays in `files`, a result of `find_idx_files`, by split name."""
    paths = {key: path for key, path in files.items() if (key[0], "x") in files}
    directory = next(iter(files.values())).parent
    if not paths:
        raise InputError(f"{directory} has IDX labels, but no IDX images.")
    with ExitStack() as stack:
        streams, headers, arrays = {}, {}, {}
        for key, path in paths.items():
            with wrap_read_errors(path):
                open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
                streams[key] = stack.enter_context(open_file(path, "rb"))
                headers[key] = _read_idx_header(streams[key])
        _validate_headers(headers, directory)
        for key, path in paths.items():
            with wrap_read_errors(path):
                arrays[key] = _read_idx_values(streams[key], headers[key])
    return _create_splits(arrays)


def _read_idx_header(stream: IO[bytes]) -> _ArrayHeader:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        raise ValueError("it is not an IDX file")
    return _ArrayHeader(tuple(np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()), np.dtype(_IDX_TYPES[magic[2]]))


def _read_idx_values(stream: IO[bytes], header: _ArrayHeader) -> np.ndarray:
    content = stream.read(header.byte_count)
    if len(content) < header.byte_count or stream.read(1):
        raise ValueError(f"its length does not match the shape in its header, {header.shape}")
    values = np.frombuffer(content, header.dtype).reshape(header.shape)
    return values.astype(header.dtype.newbyteorder("="), copy=False)
