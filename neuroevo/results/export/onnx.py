"""Export of a model as one ONNX graph, from raw columns or pixels to labels or values in the target's units."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from neuroevo.data.preprocessing import ImageInputs, TableInputs
from neuroevo.results.export.inference import InferenceModule
from neuroevo.results.export.layout import FORMAT_VERSION
from neuroevo.results.export.onnx_runtime import (
    METADATA_KEY,
    SECONDS_PER_DAY,
    OnnxModel,
    get_input_name,
    uses_matrix_input,
)
from neuroevo.results.export.preprocessing import get_category_codes, serialize_preprocessing
from neuroevo.results.export.tracing import wrap_torch_export
from neuroevo.results.export.verification import check_agreement, generate_probe_inputs, predict_probe_inputs
from neuroevo.results.predictor import Label, Predictor

_DOUBLE = TensorProto.DOUBLE
_OPSET, _ML_OPSET = 20, 2
_NAME_PREFIX = "neuroevo/"  # Keeps internal value names from colliding with the user's column names.
_TRACED_INPUT, _TRACED_OUTPUT = "raw", "answers"


def write_onnx(model: Predictor, module: nn.Module, path: Path) -> None:
    """Trace `module`, verify the graph against `model` in ONNX Runtime, and write it to `path`."""
    inputs, probe_inputs = model.preprocessing.inputs, generate_probe_inputs(model)
    example = torch.tensor(probe_inputs[:2] if isinstance(inputs, ImageInputs) else np.zeros((2, len(inputs.columns))))
    inference_module = InferenceModule(serialize_preprocessing(model.preprocessing), module).eval()
    with wrap_torch_export(model.id):
        program = torch.onnx.export(
            inference_module,
            (example,),
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            dynamo=True,
            verbose=False,
            input_names=[_TRACED_INPUT],
            output_names=[_TRACED_OUTPUT],
            opset_version=_OPSET,
        )
    assert program is not None
    proto = onnx.compose.add_prefix(program.model_proto, _NAME_PREFIX)
    builder = _GraphBuilder(proto.graph)
    if isinstance(inputs, ImageInputs):
        builder.add_image_input(probe_inputs)
    else:
        builder.add_table_inputs(inputs)
    builder.add_network_and_outputs(model.labels, model.metadata["outputs"])
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", _ML_OPSET))
    helper.set_model_props(proto, {METADATA_KEY: json.dumps({"format": FORMAT_VERSION, **model.metadata})})
    onnx.checker.check_model(proto)
    exported_model = OnnxModel(content := proto.SerializeToString())
    for batch in (probe_inputs, probe_inputs[:1]):
        check_agreement(model, batch, predict_probe_inputs(exported_model, batch))
    path.write_bytes(content)


class _GraphBuilder:
    """Rebuilds a traced graph in place, with input nodes before the traced nodes and output nodes after them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.traced_nodes = graph, list(graph.node)
        for field in (graph.node, graph.input, graph.output, graph.metadata_props):
            del field[:]
        for node in self.traced_nodes:  # Each has a stack trace, with paths of the user's machine.
            del node.metadata_props[:]

    def add_image_input(self, example_images: np.ndarray) -> None:
        """Add the input `images`, with the dtype and image shape of `example_images`."""
        element_type = helper.np_dtype_to_tensor_dtype(example_images.dtype)
        images = self._add_input("images", element_type, *example_images.shape[1:])
        self._add_node("Identity", images, name=_TRACED_INPUT)

    def add_table_inputs(self, inputs: TableInputs) -> None:
        """Add an input per column, or the single matrix `x`, and the nodes that convert them to float64 columns."""
        if uses_matrix_input(inputs):
            indices = self._add_constant([inputs.layouts[1].index(column.name) for column in inputs.columns])
            matrix = self._add_input("x", _DOUBLE, len(inputs.layouts[1]))
            self._add_node("Gather", matrix, indices, axis=1, name=_TRACED_INPUT)
            return
        columns, axis = [], self._add_constant([1])
        for column in inputs.columns:
            element_type = TensorProto.STRING if column.kind == "text" else _DOUBLE
            values = self._add_input(get_input_name(column.name), element_type)
            if codes := get_category_codes(column, inputs.na_values):
                values = self._add_node(
                    "LabelEncoder",
                    values,
                    domain="ai.onnx.ml",
                    keys_strings=list(codes),
                    values_int64s=list(codes.values()),
                    default_int64=-1,
                )
                values = self._add_node("Cast", values, to=_DOUBLE)
            elif column.kind == "date":
                values = self._add_node("Div", values, self._add_constant(float(SECONDS_PER_DAY)))
            columns.append(self._add_node("Unsqueeze", values, axis))
        self._add_node("Concat", *columns, axis=1, name=_TRACED_INPUT)

    def add_network_and_outputs(self, labels: Sequence[Label] | None, output_count: int) -> None:
        """Append the traced nodes, then the output `prediction` and, for a classifier, `probabilities`."""
        self.graph.node.extend(self.traced_nodes)
        outputs = _NAME_PREFIX + _TRACED_OUTPUT
        if labels is not None:
            label_table = self._add_constant(np.array(labels, object if isinstance(labels[0], str) else None))
            prediction = self._add_node("Gather", label_table, self._add_node("ArgMax", outputs, axis=1, keepdims=0))
            self._add_output("prediction", prediction, self.graph.initializer[-1].data_type)
            self._add_output("probabilities", outputs, _DOUBLE, output_count)
        elif output_count > 1:
            self._add_output("prediction", outputs, _DOUBLE, output_count)
        else:
            self._add_output("prediction", self._add_node("Squeeze", outputs, self._add_constant([1])), _DOUBLE)

    def _add_input(self, name: str, element_type: int, *shape: int) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, element_type, ["rows", *shape]))
        return name

    def _add_output(self, name: str, source: str, element_type: int, *shape: int) -> None:
        self.graph.node.append(helper.make_node("Identity", [source], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, element_type, ["rows", *shape]))

    def _add_constant(self, value: ArrayLike) -> str:
        name = f"{_NAME_PREFIX}constant {len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _add_node(self, operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        name = _NAME_PREFIX + (name or f"value {len(self.graph.node)}")
        self.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name
