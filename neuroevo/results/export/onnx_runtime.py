"""Prediction with an exported ONNX file, through ONNX Runtime."""

import os
from pathlib import Path

import numpy as np

from neuroevo.core.errors import InputError, wrap_read_errors
from neuroevo.data.columns import TextColumn
from neuroevo.data.preprocessing import ImageInputs, TableInputs
from neuroevo.data.readers.raw import RawData
from neuroevo.results.export.layout import parse_metadata
from neuroevo.results.export.preprocessing import get_category_codes
from neuroevo.results.predictor import Predictor

METADATA_KEY = "neuroevo"
SECONDS_PER_DAY = 86_400
_OUTPUT_NAMES = ("prediction", "probabilities")
_INPUT_VALUES_PER_BATCH = 2**18


def uses_matrix_input(inputs: TableInputs) -> bool:
    """Return whether the graph takes one matrix, which it does if the training data was numbers without names."""
    return all(map(str.isdigit, inputs.layouts[1])) and all(column.kind == "number" for column in inputs.columns)


def get_input_name(column_name: str) -> str:
    """Return the graph input for a column: its name, with a suffix if an output has the same name."""
    return f"{column_name} (input)" if column_name in _OUTPUT_NAMES else column_name


class OnnxModel(Predictor):
    """An exported ONNX file, run on the CPU, as `ne.load_export` returns it.

    Args:
        source: The file's path or content.

    Raises:
        InputError: If the file cannot be read, was not exported by neuroevo, or has a newer format.
    """

    def __init__(self, source: Path | bytes) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The official builds send telemetry to Microsoft.
        import onnxruntime

        with wrap_read_errors(source if isinstance(source, Path) else "the export"):
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 3
            content = source.read_bytes() if isinstance(source, Path) else source
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            if METADATA_KEY not in (properties := self._session.get_modelmeta().custom_metadata_map):
                raise InputError("The ONNX file was not written by `neuroevo export`.")
            super().__init__(parse_metadata(properties[METADATA_KEY]))

    def _predict_batch(self, rows: RawData) -> np.ndarray:
        feed, output_name = self._build_feed(rows), "prediction" if self.labels is None else "probabilities"
        batch_size = max(16, _INPUT_VALUES_PER_BATCH // int(np.prod(self.metadata["shape"])))
        chunks = (
            {name: values[start : start + batch_size] for name, values in feed.items()}
            for start in range(0, len(rows), batch_size)
        )
        return np.concatenate([self._session.run([output_name], chunk)[0] for chunk in chunks]).reshape(len(rows), -1)

    def _build_feed(self, rows: RawData) -> dict[str, np.ndarray]:
        """Return the value of each graph input for `rows`."""
        inputs = self.preprocessing.inputs
        if isinstance(inputs, ImageInputs):
            images = inputs.encode(rows).transpose(0, 2, 3, 1)
            images = images.astype(np.uint8 if self._session.get_inputs()[0].type == "tensor(uint8)" else np.float32)
            return {"images": images[..., 0] if inputs.shape[0] == 1 else images}
        table, feed = inputs.select_input_columns(rows), {}
        for column in inputs.columns:
            values = column.parse_cells(table[column.name])
            if isinstance(column, TextColumn):
                # The readers match more spellings than the graph lists, so each code becomes a listed spelling.
                spelling_by_code = {code: spelling for spelling, code in get_category_codes(column).items()}
                values = np.array([*map(spelling_by_code.get, range(len(column.levels))), "\0"], object)[values]
            feed[column.name] = values * SECONDS_PER_DAY if column.kind == "date" else values
        if uses_matrix_input(inputs):
            return {"x": np.column_stack([feed.get(name, np.zeros(len(rows))) for name in inputs.layouts[1]])}
        return {get_input_name(name): values for name, values in feed.items()}
