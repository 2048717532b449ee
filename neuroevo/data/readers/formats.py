"""Readers of the table formats that declare their columns: Parquet, JSON, ARFF and LIBSVM."""

import io
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.readers.cells import NUMBER_PATTERN
from neuroevo.data.readers.raw import check_size, check_width
from neuroevo.data.readers.streams import TableFile

PARQUET_SUFFIXES, JSON_SUFFIXES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_BATCH_VALUES, _JSON_BATCH_ROWS = 2**22, 2**16
_LIBSVM_LINE_PATTERN = re.compile(
    rf"\s*{NUMBER_PATTERN}(?:\s+qid:\d+)?(?:\s+\d+:(?!0\d){NUMBER_PATTERN})*\s*(?:#.*\s*)?"
)


def find_parquet_parts(directory: Path) -> list[Path]:
    """Return the non-hidden files under `directory` in natural order, or an empty list if one is not Parquet."""
    parts = []
    for path in filter(Path.is_file, directory.rglob("[!._]*")):
        if path.suffix.lower() not in PARQUET_SUFFIXES:
            return []
        parts.append(path)
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def read_parquet(file: TableFile, is_training: bool) -> Iterator[pd.DataFrame]:
    """Yield a Parquet file or directory as one table if `is_training`, otherwise in batches."""
    import pyarrow as pa
    from pyarrow import dataset

    if file.path.is_dir():
        parts = list(map(str, find_parquet_parts(file.path)))
        data = dataset.dataset(parts, format="parquet", partitioning="hive", partition_base_dir=str(file.path))
    elif file.member or file.suffix != file.path.suffix.lower():
        data = dataset.ParquetFileFormat().make_fragment(pa.py_buffer(file.read_bytes()))
    else:
        data = dataset.dataset(file.path, format="parquet")
    shape = data.count_rows(), len(data.scanner().projected_schema)
    if is_training or not shape[0]:
        check_size(shape, file.path)
        yield data.to_table().to_pandas()
    else:
        batches = data.to_batches(batch_size=_BATCH_VALUES // shape[1] + 1, batch_readahead=0, fragment_readahead=0)
        yield from (batch.to_pandas() for batch in batches if len(batch))


def read_json(file: TableFile, lines: list[str], is_training: bool) -> Iterator[pd.DataFrame]:
    """Yield JSON Lines, in batches unless `is_training`, or one JSON array. `lines` is a sample of `file`."""
    with file.open_text() as text:
        if lines[0].lstrip().startswith("["):
            yield pd.read_json(text, orient="records", dtype=False, precise_float=True)
            return
        if not all(line.lstrip().startswith("{") for line in lines):
            raise InputError(f"{file.path} must have one JSON object on each line, or be one array of objects.")
        batches = pd.read_json(text, lines=True, dtype=False, precise_float=True, chunksize=_JSON_BATCH_ROWS)
        yield from [pd.concat(batches)] if is_training else batches


def is_arff(lines: list[str]) -> bool:
    """Return whether the first of `lines` that is not a comment is an ARFF `@relation` declaration."""
    return next((line for line in lines if not line.startswith("%")), "").lower().startswith("@relation")


def read_arff(file: TableFile) -> pd.DataFrame:
    """Return a dense ARFF file, with its nominal attributes as categoricals and the others as text.

    SciPy parses only the header, because it rejects strings, non-ASCII values and mixed quoting in the rows.
    """
    from scipy.io import arff

    with file.open_text() as text:
        header = "".join(takewhile(lambda line: not line.lstrip().lower().startswith("@data"), text))
        body = re.sub(r"(?m)^\s*%.*", "", text.read())
    header = re.sub(r"(?im)^(\s*@attribute\s+(?:'.*?'|\S+)\s+)(?:string|date)\b.*", r"\1numeric", header)
    metadata = arff.loadarff(io.StringIO(header + "@data\n"))[1]
    names = [name.strip("'\"") for name in metadata.names()]
    if body.lstrip().startswith("{"):
        raise InputError(f"{file.path} is in sparse ARFF format, which is not read. Save it as dense ARFF or CSV.")
    check_size((file.line_count, len(names)), file.path)
    quote = re.search(r"(?m)(?:^|,) *(['\"])", body)
    table = pd.read_csv(
        io.StringIO(body),
        header=None,
        dtype=str,
        keep_default_na=False,
        na_values=["?"],
        skipinitialspace=True,
        quotechar=quote[1] if quote else "'",
        escapechar="\\",
    )
    if table.shape[1] != len(names):
        raise InputError(f"{file.path} declares {len(names)} attributes, but its rows have {table.shape[1]} cells.")
    nominal = [name for name, kind in zip(names, metadata.types(), strict=True) if kind == "nominal"]
    return table.set_axis(names, axis=1).astype(dict.fromkeys(nominal, "category"))


def is_libsvm(file: TableFile, lines: list[str]) -> bool:
    """Return whether `file` has a LIBSVM suffix, or its sample `lines` have the form `label index:value ...`."""
    if file.suffix in (".libsvm", ".svm", ".svmlight"):
        return True
    rows = [line for line in lines if not line.startswith("#")]
    return any(row.count(":") > 1 for row in rows) and all(map(_LIBSVM_LINE_PATTERN.fullmatch, rows))


def read_libsvm(file: TableFile, known_names: Collection[str]) -> pd.DataFrame:
    """Return the columns feature_1, feature_2, ... and label. Absent features are 0, also those in `known_names`."""
    from sklearn.datasets import load_svmlight_file

    with file.open_text() as text:
        matrix, labels = load_svmlight_file(io.BytesIO(text.read().encode()), zero_based=True)
    check_width(matrix.shape[1])
    check_size(matrix.shape, file.path)
    table = pd.DataFrame(matrix.toarray()).add_prefix("feature_")
    names = [name for name in known_names if name.startswith("feature_")]
    table = table.reindex(columns=names or table.columns[int(0 not in matrix.indices) :], fill_value=0.0)
    return table.assign(label=labels if (labels % 1).any() else labels.astype(np.int64))
