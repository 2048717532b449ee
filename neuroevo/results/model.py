"""A trained torch network with its preprocessing, and an ensemble of such networks."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.errors import wrap_read_errors
from neuroevo.core.records import CompletedTrial, Genome
from neuroevo.core.registry import resolve_entry
from neuroevo.data.readers.raw import RawData
from neuroevo.data.targets import ClassificationTarget
from neuroevo.data.task import compute_softmax
from neuroevo.encodings import make_encoding
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.kernels.default_dtype import use_default_dtype
from neuroevo.kernels.device_data import DeviceData, compute_outputs
from neuroevo.kernels.ensemble import EnsembleModule
from neuroevo.kernels.state_dict import filter_weights, unflatten_state
from neuroevo.results.export import write_export
from neuroevo.results.predictor import ModelMetadata, Predictor


class Model(Predictor):
    """A trained torch network with its preprocessing, as `Run.pick` and `ne.load_export` return it.

    The weights are in memory, so the model still works after the run directory is deleted.

    Attributes:
        module: The `torch.nn.Module`, in evaluation mode. It takes the result of `inputs`, and returns a logit for
            each of `labels`, or the standardized value of each target.
        genome: The genes that define the network, or None for an ensemble of several.

    `Predictor` documents the other attributes, such as `params` and `test_error`.
    """

    input_paths: Sequence[Path] = ()  #: The files that it was loaded or trained from, which `export` never replaces.

    def __init__(self, metadata: ModelMetadata, weights: Mapping[str, Tensor]) -> None:
        super().__init__(metadata)
        self.genome = metadata["genomes"][0] if len(metadata["genomes"]) == 1 else None
        encoding = make_encoding(metadata["encoding"], tuple(metadata["shape"]), metadata["outputs"])
        with torch.random.fork_rng([]), use_default_dtype():
            modules = [encoding.build_module(genome) for genome in metadata["genomes"]]
        module = modules[0] if len(modules) == 1 else EnsembleModule(modules, self.labels is not None)
        with wrap_read_errors(f"the weights of model {self.id}"):
            module.load_state_dict(filter_weights(weights))
        self.module: nn.Module = module.eval()
        self._posterior = unflatten_state(weights, torch.device("cpu")) or {}

    @classmethod
    def from_trial(
        cls, completed: CompletedTrial, test_scores: Mapping[str, float], manifest: Mapping[str, Any], weights: bytes
    ) -> Self:
        """Build the model of a trial from its run's `manifest` and the content of its safetensors file."""
        interval = [test_scores["error_low"], test_scores["error_high"]] if "error_low" in test_scores else None
        metadata = ModelMetadata(
            id=completed.id,
            architecture=completed.architecture,
            genomes=[completed.trial.genome],
            params=completed.values["params"],
            flops=completed.values["flops"],
            val_error=completed.values["error"],
            test_error=test_scores.get("error"),
            test_interval=interval,
            encoding=manifest["encoding"],
            shape=manifest["shape"],
            outputs=manifest["outputs"],
            preprocessing=manifest["preprocessing"],
        )
        with wrap_read_errors(f"the weights of model {completed.id}"):
            model = cls(metadata, safetensors.torch.load(weights))
        # A run without this key measured the error of several targets in their own units.
        model.is_error_standardized = bool(manifest["goal"].get("targets"))
        return model

    def inputs(self, data: object) -> Tensor:
        """Preprocess raw examples into the tensor that `module` takes.

        Args:
            data: Raw examples, as for `predict`.

        Returns:
            A float tensor with the examples along its first axis, on the device of `module`.

        Raises:
            InputError: As for `predict`.
        """
        return torch.cat(
            [chunk for rows in self.iterate_raw_batches(data) for chunk in self._encode_rows(rows).iterate_chunks()]
        )

    def _predict_batch_stds(self, rows: RawData) -> np.ndarray:
        state_key = next((key for key in REGISTRY["uncertainty"] if key in self._posterior), None)
        if isinstance(target := self.preprocessing.target, ClassificationTarget) or state_key is None:
            return super()._predict_batch_stds(rows)
        compute_variances = resolve_entry("uncertainty", state_key)
        variances = torch.cat(
            [compute_variances(self.module, self._posterior, x) for x in self._encode_rows(rows).iterate_chunks()]
        )
        return variances.sqrt().double().numpy() * target.deviation

    def export(self, to: str | os.PathLike[str], force: bool = False) -> Path:
        """Write the network, its preprocessing and its labels for use without neuroevo.

        The export is checked against this model on synthetic inputs, and then written atomically.

        Args:
            to: A path that ends in .onnx for an ONNX file. Any other path names a directory, whose model.py needs
                only torch and safetensors.
            force: Whether to replace an existing file or export. Input data and runs are never replaced.

        Returns:
            The path that was written.

        Raises:
            InputError: If `to` may not be written or names an unsupported format, if the network cannot be exported,
                or if the export's predictions differ from this model's.
            OSError: If writing fails.
        """
        reference = copy.copy(self)
        reference.module = copy.deepcopy(self.module).cpu().float().eval()
        return write_export(reference, reference.module, Path(to).expanduser(), force, self.input_paths)

    def _predict_batch(self, rows: RawData) -> np.ndarray:
        outputs, target = compute_outputs(self.module, self._encode_rows(rows)), self.preprocessing.target
        if isinstance(target, ClassificationTarget):
            return compute_softmax(outputs)
        return outputs.astype(float) * target.deviation + target.mean

    def _encode_rows(self, rows: RawData) -> DeviceData:
        inputs = self.preprocessing.inputs
        return DeviceData(inputs.encode(rows), inputs.normalization, next(self.module.parameters()).device)


def drop_unused_columns(manifest: Mapping[str, Any], genomes: Sequence[Genome]) -> Mapping[str, Any]:
    """Return `manifest` for models of `genomes` that neither require nor preprocess a column that none of them uses."""
    encoding = make_encoding(manifest["encoding"], tuple(manifest["shape"]), manifest["outputs"])
    if not isinstance(encoding, TabularEncoding):
        return manifest
    used, inputs = encoding.get_used_columns({"members": genomes}), manifest["preprocessing"]["inputs"]
    columns = [inputs["columns"][index] for index in used]
    unused_names = {column["name"] for column in inputs["columns"]} - {column["name"] for column in columns}
    dropped = inputs["dropped"] | dict.fromkeys(sorted(unused_names), "not used by this model")
    profile = encoding.profile.remove_values().model_dump()
    return {
        **manifest,
        "encoding": manifest["encoding"]
        | {"present_columns": used, "profile": profile, "starters": [], "teachers": []},
        "shape": [sum(encoding.profile.widths[index] for index in used)],
        "preprocessing": manifest["preprocessing"] | {"inputs": inputs | {"columns": columns, "dropped": dropped}},
    }


class Ensemble(Model):
    """The average of several models of one run, as `Run.pick("ensemble")` returns it.

    It averages class probabilities, or regression values. `params` and `flops` are the sums over the members. The run
    never scores the average, so `val_error`, `test_error` and `test_interval` are None.

    Args:
        members: One or more models with the same encoding and preprocessing. They are kept in `members`.
    """

    def __init__(self, members: Sequence[Model]) -> None:
        self.members, self.input_paths = list(members), members[0].input_paths
        metadata: ModelMetadata = {
            **members[0].metadata,
            "id": "ensemble",
            "architecture": "the average of " + ", ".join(str(member.id) for member in members),
            "genomes": [genome for member in members for genome in member.metadata["genomes"]],
            "params": sum(member.params for member in members),
            "flops": sum(member.flops for member in members),
            "val_error": None,
            "test_error": None,
            "test_interval": None,
        }
        modules = [member.module for member in members]
        super().__init__(metadata, (EnsembleModule(modules, False) if len(modules) > 1 else modules[0]).state_dict())
