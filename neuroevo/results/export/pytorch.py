"""Export of a model as a directory: weights, preprocessing, a model card, and a model.py that needs no neuroevo."""

import inspect
import json
import re
import zlib
from pathlib import Path
from types import ModuleType

import safetensors.torch
import torch
from torch import nn

from neuroevo.results.export.inference import InferenceModule
from neuroevo.results.export.layout import FORMAT_VERSION, METADATA_FILE, WEIGHTS_FILE
from neuroevo.results.export.preprocessing import serialize_preprocessing
from neuroevo.results.export.tracing import wrap_torch_export
from neuroevo.results.export.verification import check_agreement, generate_probe_inputs
from neuroevo.results.predictor import Predictor
from neuroevo.results.templates import render_template


def write_pytorch_directory(model: Predictor, module: nn.Module, directory: Path) -> None:
    """Generate model.py from `module`, verify it against `model`, and write the export's files into `directory`."""
    preprocessing, probe_inputs = serialize_preprocessing(model.preprocessing), generate_probe_inputs(model)
    weights = {name: value.contiguous().clone() for name, value in module.state_dict().items()}
    source = render_template(
        "model.py",
        inference_module_source=inspect.getsource(InferenceModule),
        network_source=_generate_network_source(model, module),
        is_tabular="columns" in preprocessing,
    )
    generated = ModuleType("model")
    exec(source, vars(generated))  # The source has no user text: column names and labels are only in `preprocessing`.
    check_agreement(model, probe_inputs, generated.Model(preprocessing, weights).answers(probe_inputs).numpy())
    weights_content = safetensors.torch.save(weights)
    metadata = {"format": FORMAT_VERSION, **model.metadata, "weights_checksum": zlib.crc32(weights_content)}
    files = {
        WEIGHTS_FILE: weights_content,
        "preprocessing.json": json.dumps(preprocessing).encode(),
        "model.py": source.encode(),
        "README.md": render_template("card.md", model=model, **dict(model.preprocessing)).encode(),
        METADATA_FILE: json.dumps(metadata, indent=1).encode(),
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)


def _generate_network_source(model: Predictor, module: nn.Module) -> str:
    """Return the body of `run_network(weights, inputs)`: the operations that torch traces, for any batch size."""
    example = torch.zeros(2, *model.metadata["shape"])
    with wrap_torch_export(model.id):
        program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    state_dict, expressions = module.state_dict(), {}
    for spec in program.graph_signature.input_specs:
        if spec.target is None or spec.target in state_dict:
            expressions[spec.arg.name] = "inputs" if spec.target is None else f"weights[{spec.target!r}]"
        else:  # A constant tensor that is derived from the genome, and so is not in the state dict.
            value = program.constants[spec.target]
            expressions[spec.arg.name] = f"torch.tensor({value.tolist()}, dtype={value.dtype}, device=inputs.device)"
    body = program.graph.python_code("self").src.partition("def forward")[2].partition("\n")[2]
    lines = (line.partition(";")[0] for line in body.splitlines() if line.strip() and "aten._assert" not in line)
    body = re.sub(r"\b\w+\b(?![(.])", lambda match: expressions.get(match[0], match[0]), "\n".join(lines))
    return re.sub(r"return \((\w+),\)", r"return \1", re.sub(r"torch\.ops\.(aten\.\w+)\.default", r"\1", body))
