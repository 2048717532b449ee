"""Reading of image files into one array of shape (count, channels, height, width)."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageOps, UnidentifiedImageError

from neuroevo.core.errors import InputError, wrap_read_errors
from neuroevo.data.readers.image_files import SUFFIXES as SUFFIXES
from neuroevo.data.readers.image_files import ImageFiles, label_files, open_image_files
from neuroevo.data.readers.pixels import (
    PixelType,
    Shape,
    decode_file,
    decode_image,
    is_high_depth,
    list_pages,
    open_image,
)
from neuroevo.data.readers.raw import RawData, check_size
from neuroevo.data.targets import DIRECTORY_LABELS

_SAMPLE_SIZE, _BATCH_VALUES = 100, 2**26
_MIN_THREADED_PIXELS, _MAX_CONCURRENT_PIXELS, _MAX_THREAD_COUNT = 2**16, 2**26, 8


class _Header(NamedTuple):
    page_count: int
    is_high_depth: bool
    is_color: bool
    is_animated: bool


def read_labeled_images(
    path: Path, max_side: int, shape: Shape | None, pixel_type: PixelType = None
) -> dict[str, RawData]:
    """Return the images of a CLASS/image or SPLIT/CLASS/image layout by split name.

    If `shape` is None, they are resized to their most common size, scaled down to at most `max_side` pixels a side.
    """
    with open_image_files(path, pixel_type == "legacy") as files:
        labeled, layout_notes = label_files(files, pixel_type == "legacy")
        labels = pd.Categorical([file.label for file in labeled])
        labels = labels.rename_categories(labels.categories.rename(DIRECTORY_LABELS))
        if shape is None and len(labels.categories) == 1:
            raise InputError(f"The images in {path} are of a single class, {labels[0]!r}. Use one directory for each.")
        rows = _read_rows(files, [file.name for file in labeled], max_side, shape, pixel_type)
    splits, start = {}, 0
    for split, count in Counter(file.split for file in labeled).items():
        span, start = slice(start, start + count), start + count
        splits[split] = RawData(rows.x[span], labels[span], rows.files[span], [*rows.notes, *layout_notes])
    return splits


def read_unlabeled_images(path: Path, max_side: int, shape: Shape | None, pixel_type: PixelType = None) -> RawData:
    """Return every image under `path`, without labels. `max_side` applies if `shape` is None."""
    with open_image_files(path, pixel_type == "legacy") as files:
        return _read_rows(files, files.names, max_side, shape, pixel_type)


def iterate_image_batches(path: Path, shape: Shape, pixel_type: PixelType = None) -> Iterator[RawData]:
    """Yield every image under `path`, resized to `shape`, in batches of bounded size."""
    with open_image_files(path) as files:
        batch_size = max(1, _BATCH_VALUES // math.prod(shape))
        for names in (files.names[start : start + batch_size] for start in range(0, len(files.names), batch_size)):
            yield RawData(_decode_files(files, names, shape, pixel_type), files=names)


def is_image_or_path(source: object) -> bool:
    """Return whether `source` is a Pillow image, or a path with an image suffix."""
    return isinstance(source, Image.Image) or (
        isinstance(source, str | Path) and str(source).lower().endswith(SUFFIXES)
    )


def read_image_list(sources: Sequence[Any], shape: Shape, pixel_type: PixelType = None) -> RawData:
    """Return `sources`, each a Pillow image or a path, resized to `shape`."""
    names = [f"item {index}" if isinstance(item, Image.Image) else str(item) for index, item in enumerate(sources)]

    def decode(source: Any, name: str) -> np.ndarray:
        with _wrap_image_errors(f"the image {name!r}"):
            # Loading discards the other pages and the low bytes, so an image that is not loaded is read from its file.
            is_unloaded = getattr(source, "tile", None) and source.fp and source.tell() == 0
            if isinstance(source, Image.Image) and (pixel_type == "legacy" or not is_unloaded):
                return decode_image(source, shape, pixel_type)
            with nullcontext(source.fp) if is_unloaded else Path(source).expanduser().open("rb") as stream:
                return decode_file(stream, shape, pixel_type)

    return RawData(_stack_images(map(decode, sources, names), names, shape, "The list"))


def _read_rows(
    files: ImageFiles, names: list[str], max_side: int, shape: Shape | None, pixel_type: PixelType
) -> RawData:
    sample_names = names[:: max(1, len(names) // _SAMPLE_SIZE)]
    headers, notes = {name: _read_header(files, name) for name in sample_names}, files.describe_skipped()
    page_count = 1 if pixel_type == "legacy" else _get_page_count(files, headers)
    if page_count > 1:
        notes.append(f"The {page_count:,} pages of each TIFF file are its channels.")
    if animated_name := next((name for name, header in headers.items() if header.is_animated), None):
        notes.append(f"Only the first frame of an animated image, such as {animated_name!r}, is used.")
    if is_sample_high_depth := all(header.is_high_depth for header in headers.values()):
        headers = {name: _read_header(files, name) for name in names}
    name_by_depth = {header.is_high_depth: name for name, header in headers.items()}
    if pixel_type is None:
        pixel_type = "uint8" if False in name_by_depth else "float32"
    if pixel_type == "uint8" and len(name_by_depth) == 2:
        notes.append(f"Converted images such as {name_by_depth[True]!r} to 8 bits, as {name_by_depth[False]!r} has.")
    if shape is not None:
        return RawData(_decode_files(files, names, shape, pixel_type), files=names, notes=notes)

    # The headers of 8-bit files were only sampled, so any of the others may be in color.
    is_color = any(header.is_color for header in headers.values()) or (page_count == 1 and not is_sample_high_depth)
    shape = (page_count * (3 if is_color else 1), *_find_common_size(files, sample_names, max_side))
    images = _decode_files(files, names, shape, pixel_type)
    if page_count == 1 and is_color and all((image[0] == image).all() for image in images):
        images = images[:, :1].copy()
    return RawData(images, files=names, notes=notes)


@contextmanager
def _wrap_image_errors(description: str) -> Iterator[None]:
    with wrap_read_errors(description):
        try:
            yield
        except UnidentifiedImageError:
            raise OSError("it is damaged, not an image, or of a sample format that Pillow does not read") from None


@contextmanager
def _open_stream(files: ImageFiles, name: str) -> Iterator[IO[bytes]]:
    with _wrap_image_errors(f"the image {name!r} in {files.path}"), files.open_file(name) as stream:
        yield stream


def _read_header(files: ImageFiles, name: str) -> _Header:
    with _open_stream(files, name) as stream:
        image = open_image(stream)
        is_color = Image.getmodebase(image.mode) != "L"
        is_animated = image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False)
        return _Header(len(list_pages(image)), is_high_depth(image), is_color, is_animated)


def _get_page_count(files: ImageFiles, headers: dict[str, _Header]) -> int:
    (page_count, name), *others = {header.page_count: name for name, header in headers.items()}.items()
    if others:
        raise InputError(
            f"The page count is {page_count} in {name!r} and {others[0][0]} in {others[0][1]!r}, in {files.path}. "
            "Pages are read as channels, so all files need the same count."
        )
    return page_count


def _find_common_size(files: ImageFiles, names: list[str], max_side: int) -> Shape:
    sizes = Counter[tuple[int, int]]()
    for name in names:
        with _open_stream(files, name) as stream:
            image = open_image(stream)
            image.draft(None, (max_side, max_side))  # Only the aspect ratio of a large JPEG is needed.
            ImageOps.exif_transpose(image, in_place=True)
            sizes[image.size] += 1
    width, height = sizes.most_common(1)[0][0]
    scale = min(1, max_side / max(width, height))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _decode_files(files: ImageFiles, names: list[str], shape: Shape, pixel_type: PixelType) -> np.ndarray:
    def decode(name: str) -> np.ndarray:
        with _open_stream(files, name) as stream:
            return decode_file(stream, shape, pixel_type)

    def decode_all() -> Iterator[np.ndarray]:
        with _open_stream(files, names[0]) as stream:
            pixel_count = math.prod(open_image(stream).size)
        # Pillow releases the GIL while it decodes and resizes, which outweighs the overhead only for large images.
        thread_count = min(os.cpu_count() or 1, _MAX_THREAD_COUNT, 1 + _MAX_CONCURRENT_PIXELS // pixel_count)
        with ThreadPoolExecutor(thread_count) as executor:
            yield from (executor.map if pixel_count >= _MIN_THREADED_PIXELS else map)(decode, names)

    return _stack_images(decode_all(), names, shape, files.path)


def _stack_images(decoded: Iterable[np.ndarray], names: Sequence[str], shape: Shape, source: object) -> np.ndarray:
    """Stack `decoded`, which is lazy so that the size limit is checked before any image is decoded."""
    if len(shape) != 3:
        raise InputError(f"{source} contains image files, but the model takes inputs of shape {shape}.")
    check_size((len(names), *shape), source)
    images = np.empty(0)
    for index, pixels in enumerate(decoded):
        if index == 0:
            images = np.empty((len(names), *pixels.shape), pixels.dtype)
        elif pixels.dtype != images.dtype:
            raise InputError(f"{names[0]!r} and {names[index]!r} differ in bit depth. Use that of the training images.")
        images[index] = pixels
    return images.transpose(0, 3, 1, 2)
