"""Verification that an export agrees with its model. The inputs are synthetic, because a run stores no data."""

import warnings

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.columns import Column, DateColumn, TextColumn
from neuroevo.data.preprocessing import ImageInputs
from neuroevo.results.export.onnx_runtime import SECONDS_PER_DAY
from neuroevo.results.export.preprocessing import get_category_codes
from neuroevo.results.predictor import Predictor

_PROBE_COUNT = 48
_TOLERANCE = 2e-3  # For regression, relative to the standard deviation of the target or the outputs, if that is larger.
_DAY_RANGE = (-719_162, 2_932_896)  # The years 1 to 9999, in days since 1970.


def generate_probe_inputs(model: Predictor) -> pd.DataFrame | np.ndarray:
    """Return seeded random raw inputs: images with the channels last, or rows with missing and unseen values."""
    inputs, rng = model.preprocessing.inputs, np.random.default_rng(0)
    if not isinstance(inputs, ImageInputs):
        columns = {column.name: _generate_column(column, rng) for column in inputs.columns}
        return pd.DataFrame(dict.fromkeys(inputs.layouts[1], 0) | columns)
    images = rng.normal(inputs.mean, inputs.deviation, (_PROBE_COUNT, *inputs.shape[1:], inputs.shape[0]))
    images = images[..., 0] if inputs.shape[0] == 1 else images
    if inputs.in_bytes and not inputs.fractional:
        return images.clip(0, 255).astype(np.uint8)
    return images.astype(np.float32)


def predict_probe_inputs(model: Predictor, probe_inputs: pd.DataFrame | np.ndarray) -> np.ndarray:
    """Return the model's probabilities or values, without warnings about the deliberately unseen categories.

    Images are passed with the channels first, where the reader cannot mistake that axis for a spatial one.
    """
    with warnings.catch_warnings(action="ignore"):
        return model.predict_outputs(probe_inputs.transpose(0, 3, 1, 2) if probe_inputs.ndim == 4 else probe_inputs)


def check_agreement(model: Predictor, probe_inputs: pd.DataFrame | np.ndarray, actual: np.ndarray) -> None:
    """Raise InputError unless `actual`, the export's probabilities or values for `probe_inputs`, match the model's."""
    expected = predict_probe_inputs(model, probe_inputs)
    scale = np.maximum(getattr(model.preprocessing.target, "deviation", 1), expected.std(axis=0))
    if not (max_error := (np.abs(actual - expected) / scale).max()) <= _TOLERANCE:
        raise InputError(f"The export differs from model {model.id} by {max_error:.3g}, so nothing was written.")


def _generate_column(column: Column, rng: np.random.Generator) -> pd.Series | np.ndarray:
    if isinstance(column, TextColumn):
        return rng.choice([*get_category_codes(column), "never seen"], _PROBE_COUNT)
    is_missing, scaling = rng.random(_PROBE_COUNT) < 0.1, column.scaling
    if isinstance(column, DateColumn):
        days = rng.uniform(column.span[0] - 9, column.span[1] + 9, _PROBE_COUNT).clip(*_DAY_RANGE)
        return pd.Series((SECONDS_PER_DAY * days).astype("datetime64[s]")).mask(is_missing)
    values = rng.normal(scaling.median, scaling.tail_scale or scaling.deviation, _PROBE_COUNT)
    return np.where(is_missing, np.nan, values)
