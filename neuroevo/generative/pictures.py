"""Rendering of generated samples as one image."""

import math

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from neuroevo.core.errors import InputError

_CANVAS_SIZE, _MARGIN, _GRID_SPACING = 640, 20, 2


def render_image_grid(images: np.ndarray, pixel_range: tuple[float, float]) -> Image.Image:
    """Return `images` arranged in a grid. Pixels that are not uint8 are rescaled from `pixel_range` to 0..255."""
    if images.ndim == 4 and images.shape[3] not in (3, 4):
        raise InputError(f"Images of {images.shape[3]} channels cannot be rendered. Write them to an .npy file.")
    if images.dtype != np.uint8:
        images = np.interp(images, pixel_range, (0, 255)).round().astype(np.uint8)
    column_count, height, width = (
        math.ceil(len(images) ** 0.5),
        images.shape[1] + _GRID_SPACING,
        images.shape[2] + _GRID_SPACING,
    )
    canvas = Image.new(
        "RGB",
        (column_count * width - _GRID_SPACING, math.ceil(len(images) / column_count) * height - _GRID_SPACING),
        "grey",
    )
    for index, image in enumerate(images):
        canvas.paste(Image.fromarray(image), (index % column_count * width, index // column_count * height))
    zoom = max(1, _CANVAS_SIZE // canvas.width)
    return canvas.resize((zoom * canvas.width, zoom * canvas.height), Image.Resampling.NEAREST)


def render_scatter_plot(samples: pd.DataFrame | np.ndarray) -> Image.Image:
    """Return a scatter plot of `samples`, which must have exactly two numeric columns."""
    table = pd.DataFrame(samples)
    if table.shape[1] != 2 or table.select_dtypes("number").shape[1] != 2:
        raise InputError("Only images and 2D points can be rendered. Write these samples to a .csv file.")
    points = table.dropna().to_numpy(float)
    coordinates = _MARGIN + (points - points.min(0)) / np.maximum(np.ptp(points, axis=0), 1e-300) * (
        _CANVAS_SIZE - 2 * _MARGIN
    )
    canvas = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), "white")
    drawing = ImageDraw.Draw(canvas)
    for x, y in coordinates:
        drawing.circle((x, _CANVAS_SIZE - y), 1, "navy")
    return canvas
