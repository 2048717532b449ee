"""Decoding of one image to an array of a given shape. docs/image-data.md states the rules."""

import sys
from typing import IO, Any, Literal

import numpy as np
from PIL import Image, ImageOps, ImageStat, TiffImagePlugin

#: "uint8" converts high-depth images to 8 bits, and "float32" keeps their values; None chooses from the files.
#: "legacy" is the lossy decoder that models without a stored pixel type were trained with.
PixelType = Literal["uint8", "float32", "legacy"] | None
Shape = tuple[int, ...]

MAX_PIXELS = 2**26  #: Per image. A JPEG decodes without extra copies, so only Pillow's limit applies to it.
_MIN_WHITE_LEVEL = 230
_MIN_FULL_RANGE_PEAK = 2**12  # A 16-bit image below this has at most 16 levels in its high byte.
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]])
_SIGNED_SAMPLE_FORMAT, _SEPARATE_PLANES = 2, 2
_NEW_SUBFILE_TYPE_TAG, _THUMBNAIL_OR_MASK = 254, 0b101
# Pillow unpacks only the high byte of a 16-bit colour sample. The opposite byte order unpacks the low byte.
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {"LA;16B": "ARGB"} | {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBX", "RGBA")
    for order, opposite in _OPPOSITE_BYTE_ORDERS.items()
}


def open_image(stream: IO[bytes]) -> Image.Image:
    """Open an image without decoding it, and enforce `MAX_PIXELS`: a small file can expand to gigabytes."""
    image = Image.open(stream)
    if image.width * image.height > MAX_PIXELS and image.format not in ("JPEG", "MPO"):
        raise ValueError(f"it has {image.width * image.height:,} pixels; the limit is {MAX_PIXELS:,}")
    return image


def decode_file(stream: IO[bytes], shape: Shape, pixel_type: PixelType) -> np.ndarray:
    """Return (height, width, channels) for a `shape` of (channels, height, width). TIFF pages become channels."""
    if pixel_type == "legacy":
        drafted = Image.open(stream)
        drafted.draft(None, (max(shape[1:]),) * 2)
        return decode_image(drafted, shape, pixel_type)
    page_indices = list_pages(image := open_image(stream))
    if shape[0] not in (len(page_indices), 3 * len(page_indices)):
        raise ValueError(f"its page count, {len(page_indices)}, does not fit the channel count, {shape[0]}")
    pages, page_shape = [], (shape[0] // len(page_indices), *shape[1:])
    for page_index in page_indices:
        image.seek(page_index)
        pages.append(_decode_page(image, _read_low_bytes(image, stream), page_shape, pixel_type))
    return pages[0] if len(pages) == 1 else np.dstack(pages)


def decode_image(image: Image.Image, shape: Shape, pixel_type: PixelType) -> np.ndarray:
    """Decode the current frame of `image`, without modifying it."""
    if shape[0] not in (1, 3):
        raise ValueError(f"it is a single frame, which does not fit the channel count, {shape[0]}")
    if pixel_type != "legacy":
        return _decode_page(image.copy(), None, shape, pixel_type)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return _resize_8_bit(_composite_image(image, "white") if image.has_transparency_data else image, shape)


def list_pages(image: Image.Image) -> list[int]:
    """Return the indices of a TIFF's full-resolution pages, or `[0]` for any other format."""
    page_indices, size = [0], image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.is_animated:
        for page_index in range(1, image.n_frames):
            image.seek(page_index)
            if image.size == size and not _get_tiff_tag(image, _NEW_SUBFILE_TYPE_TAG) & _THUMBNAIL_OR_MASK:
                page_indices.append(page_index)
        image.seek(0)
    return page_indices


def is_high_depth(image: Image.Image) -> bool:
    """Return whether the samples are of another type than uint8. `image` must not be loaded yet."""
    return image.mode[0] in "IF" or _is_signed(image) or _get_raw_mode(image) in _LOW_BYTE_RAW_MODES


def _decode_page(image: Image.Image, low_bytes: np.ndarray | None, shape: Shape, pixel_type: PixelType) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if low_bytes is None and not is_high_depth(image):
        if image.has_transparency_data:
            image = _convert_mode(image, "RGBA")
            image = _composite_image(image, "black" if _is_white(image) else "white")
        return _resize_8_bit(image, shape)
    values = _read_values(image, low_bytes)
    if pixel_type == "uint8":
        values = _convert_to_uint8(values)
        return _resize_8_bit(Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), shape)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(values, 2, 0)]
    pixels = np.dstack([np.asarray(plane.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)) for plane in planes])
    if len(planes) > shape[0]:
        return (pixels @ _LUMA_WEIGHTS).astype(np.float32)
    return pixels.repeat(shape[0] // len(planes), axis=2)


def _resize_8_bit(image: Image.Image, shape: Shape) -> np.ndarray:
    mode = "RGB" if shape[0] == 3 else "L"
    image = image if image.mode == "L" else _convert_mode(image, mode)
    image = image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(_convert_mode(image, mode)))


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # convert() would copy.


def _composite_image(image: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, background), _convert_mode(image, "RGBA"))


def _is_white(rgba: Image.Image) -> bool:
    """Return whether the visible pixels would vanish on a white background."""
    *color_sums, alpha_sum = ImageStat.Stat(rgba.convert("RGBa")).sum
    return alpha_sum > 0 and 255 * min(color_sums) >= _MIN_WHITE_LEVEL * alpha_sum


def _read_values(image: Image.Image, low_bytes: np.ndarray | None) -> np.ndarray:
    """Return the samples of a high-depth image as float32 (height, width, 1 or 3), on the file's own scale."""
    samples = np.atleast_3d(np.asarray(image))
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow has no mode for int8 or uint32.
        samples = samples.view(
            {("L", True): "i1", ("I", False): "u4"}.get((image.mode, _is_signed(image)), samples.dtype)
        )
    values = samples.astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or infinite pixels")
    if low_bytes is None:
        return values
    values = 256 * values[..., :3] + low_bytes
    if image.mode == "RGBA":
        opacity = samples[..., 3:] / np.float32(255)
        values = values * opacity + (0 if _is_white(image) else 65535) * (1 - opacity)
    return values


def _read_low_bytes(image: Any, stream: IO[bytes]) -> np.ndarray | None:
    """Return the low bytes of a 16-bit colour image, by decoding it again; None for any other image."""
    if (
        _get_tiff_tag(image, TiffImagePlugin.PLANAR_CONFIGURATION) == _SEPARATE_PLANES
        and _get_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) > 8
        and len(image.getbands()) > 1
    ):
        raise ValueError("16-bit colour in separate planes is not supported. Save it interleaved, or as an .npz")
    if (raw_mode := _LOW_BYTE_RAW_MODES.get(_get_raw_mode(image))) is None:
        return None
    reopened = Image.open(stream)
    reopened.seek(image.tell())
    reopened.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in reopened.tile
    ]
    return np.asarray(ImageOps.exif_transpose(reopened))[..., : 1 if raw_mode == "ARGB" else 3]


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    if low >= 0 and high <= 255 and (high > 1 or not (values % 1).any()):
        return values.round().astype(np.uint8)
    if low >= 0 and _MIN_FULL_RANGE_PEAK <= high <= 65535:
        return (values // 256).astype(np.uint8)
    raise ValueError(
        f"its values run from {low:g} to {high:g}, but training images are 8-bit, so its scale is ambiguous. "
        "Save all images with the same bit depth"
    )


def _is_signed(image: Image.Image) -> bool:
    return _get_tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT) == _SIGNED_SAMPLE_FORMAT


def _get_tiff_tag(image: Image.Image, tag: int) -> int:
    """Return the tag's first value, or 0 if `image` lacks the tag or is not a TIFF."""
    value = image.tag_v2.get(tag, 0) if isinstance(image, TiffImagePlugin.TiffImageFile) else 0
    return value[0] if isinstance(value, tuple) else value


def _get_raw_mode(image: Any) -> str:
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return arguments[0] if isinstance(arguments, tuple) else arguments
