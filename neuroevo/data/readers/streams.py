"""Byte and text streams of a table file, with decompression and encoding detection.

The expansion limit bounds a file's decompressed size, as a guard against decompression bombs.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

import chardet
from pandas.io.common import get_handle

from neuroevo.core.errors import InputError

_COMPRESSION_SUFFIX = re.compile(r"(\.tar)?(\.(gz|bz2|xz|zst))?$")
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_LEGACY_ENCODINGS = ["cp1252", "gb18030", "cp932"]
_CHUNK_BYTES = 2**16
#: The expansion limit is the larger of MAX_EXPANDED_BYTES and MAX_EXPANSION_RATIO times the file's size.
MAX_EXPANDED_BYTES, MAX_EXPANSION_RATIO = 2**26, 100


def check_expansion(path: Path, byte_count: int) -> None:
    """Raise InputError if `byte_count` decompressed bytes exceed the limit for the file at `path`."""
    if byte_count > (limit := max(MAX_EXPANDED_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size)):
        raise InputError(
            f"{path} expands to more than {limit:,} bytes, the limit for a file of its size. "
            "Decompress it first, or save it as CSV."
        )


def iterate_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield chunks that end at a newline, unless a line is longer than `_CHUNK_BYTES`."""
    while chunk := stream.read(_CHUNK_BYTES):
        yield chunk + stream.readline(_CHUNK_BYTES)


def _detect_encoding(sample: bytes, training_encoding: str | None) -> str | None:
    # chardet can misdetect an isolated accented letter as Cyrillic, so cp1251 requires consecutive non-ASCII bytes.
    cyrillic = ["cp1251"] if re.search(rb"[\x80-\xff]{2}", sample) else []
    candidates = [*_UNICODE_ENCODINGS, *([training_encoding] if training_encoding else _LEGACY_ENCODINGS + cyrillic)]
    return chardet.detect(sample, include_encodings=candidates, no_match_encoding=None, compat_names=False)["encoding"]


class TableFile:
    """The file at `path`, or the `member` of the zip archive at `path`."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member = path, member
        #: The format's suffix: ".csv" for "table.CSV.gz".
        self.suffix = PurePath(_COMPRESSION_SUFFIX.sub("", (member or path.name).lower())).suffix
        self.encoding, self.line_count = "utf-8", 0

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content, without the expansion limit."""
        if self.member:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
                yield stream
        else:
            with get_handle(self.path, "rb", compression="infer", is_text=False) as handles:
                yield handles.handle

    def read_bytes(self) -> bytes:
        """Return the decompressed content, within the expansion limit."""
        return b"".join(self._iterate_checked_chunks())

    def scan_text(self, encoding: str | None, training_encoding: str | None) -> None:
        """Set `line_count` and `encoding`, and enforce the expansion limit.

        If `encoding` is None, it is detected. `training_encoding` is the text encoding of the file that the model was
        trained on; if given, it is the only candidate besides Unicode.
        """
        sample = b""
        for chunk in self._iterate_checked_chunks():
            self.line_count += chunk.count(b"\n") or chunk.count(b"\r")
            if not sample and (not chunk.isascii() or b"\0" in chunk):
                # Numbers and repeated cells mislead the detector's language models. UTF-16 cannot be split as bytes.
                sample = chunk if b"\0" in chunk else b" ".join(dict.fromkeys(re.findall(rb"[^\s\d,;.]+", chunk)))
        encoding = encoding or _detect_encoding(sample, training_encoding)
        if encoding is None:
            raise InputError(f"{self.path} is not a text table in a known encoding. If it is text, set text_encoding.")
        self.encoding = "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        """Open the content as text, without a byte order mark. Call `scan_text` first."""
        with self.open_bytes() as stream:
            try:
                yield io.TextIOWrapper(stream, "utf-8-sig" if self.encoding == "utf-8" else self.encoding)
            except UnicodeError as error:
                raise InputError(f"{self.path} is not valid {self.encoding}: {error}. Set text_encoding.") from None

    def _iterate_checked_chunks(self) -> Iterator[bytes]:
        byte_count = 0
        with self.open_bytes() as stream:
            for chunk in iterate_chunks(stream):
                check_expansion(self.path, byte_count := byte_count + len(chunk))
                yield chunk
