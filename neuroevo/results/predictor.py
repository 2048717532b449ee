"""The prediction interface that torch models and ONNX exports share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.core.records import Genome
from neuroevo.data.config import DataConfig
from neuroevo.data.preprocessing import ImageInputs, Preprocessing, find_text_column_names
from neuroevo.data.readers import sources
from neuroevo.data.readers.raw import RawData
from neuroevo.data.readers.tables import ColumnHints
from neuroevo.data.targets import ClassificationTarget, MultiRegressionTarget

type Label = str | int | float | bool


class ModelMetadata(TypedDict):
    """All of a model except its weights, as JSON. Exports store these keys."""

    id: int | str  #: The trial's id, or "ensemble".
    architecture: str
    genomes: list[Genome]  #: One per member of an ensemble.
    params: float
    flops: float
    val_error: float | None
    test_error: float | None
    test_interval: Sequence[float] | None
    encoding: Mapping[str, object]
    shape: Sequence[int]  #: Of one preprocessed example.
    outputs: int
    preprocessing: Mapping[str, object]
    format: NotRequired[int]  #: Only in an export.
    weights_checksum: NotRequired[int]  #: Only in an exported directory.


class Predictor(ABC):
    """A trained model that maps raw rows or images to the user's labels, or to values in the target's units.

    Attributes:
        id: The id of the trial that trained the model, or "ensemble".
        architecture: A one-line description of the layers.
        params: The number of parameters.
        flops: The floating-point operations per example.
        val_error: The error on the validation rows, or None for an ensemble.
        test_error: The error on the test rows, or None if it was not measured.
        test_interval: The 95% confidence interval of `test_error`, or None.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self.metadata = metadata
        self.id, self.architecture = metadata["id"], metadata["architecture"]
        self.params, self.flops = metadata["params"], metadata["flops"]
        self.val_error, self.test_error = metadata["val_error"], metadata["test_error"]
        self.test_interval = metadata["test_interval"] and tuple(metadata["test_interval"])
        self.preprocessing = Preprocessing.parse(metadata["preprocessing"])
        #: Whether the errors are in standard deviations of each target.
        self.is_error_standardized = isinstance(self.preprocessing.target, MultiRegressionTarget)

    @abstractmethod
    def _predict_batch(self, rows: RawData) -> np.ndarray:
        """Return a column for each class's probability, or for each target's value."""

    @property
    def labels(self) -> list[Label] | None:
        """The class label of each output, or None for regression."""
        return getattr(self.preprocessing.target, "labels", None)

    def predict(self, data: object) -> np.ndarray:
        """Predict a label, or the target's value, for each example.

        Args:
            data: Raw examples like the training data: a DataFrame, an array, a path, images, or a single row as a
                dict or Series. The target column may be absent.

        Returns:
            An array of shape (examples,), or (examples, targets) for several regression targets.

        Raises:
            InputError: If `data` cannot be read, lacks a column, or has values or a shape that the model cannot take.
        """
        return np.concatenate(
            [self._decode_outputs(self._predict_batch(rows)) for rows in self.iterate_raw_batches(data)]
        )

    def probabilities(self, data: object) -> np.ndarray:
        """Predict the probability of each class for each example.

        Args:
            data: Raw examples, as for `predict`.

        Returns:
            An array of shape (examples, classes), with columns in the order of `labels`.

        Raises:
            InputError: If the model is a regression, or as for `predict`.
        """
        self._require_labels()
        return self.predict_outputs(data)

    def predict_outputs(self, data: object) -> np.ndarray:
        """Return a row per example, with a column for each class's probability or for each target's value."""
        return np.concatenate([self._predict_batch(rows) for rows in self.iterate_raw_batches(data)])

    def deviations(self, data: object) -> np.ndarray:
        """Return the standard deviation of each prediction of a regression that a Kalman filter trained.

        Args:
            data: Raw examples, as for `predict`.

        Returns:
            An array of the same shape as the predictions, in the target's units.

        Raises:
            InputError: If the model is of another kind or was loaded from an export, or as for `predict`.
        """
        return np.concatenate(
            [self._decode_outputs(self._predict_batch_stds(rows)) for rows in self.iterate_raw_batches(data)]
        )

    def _predict_batch_stds(self, rows: RawData) -> np.ndarray:
        raise InputError("Only a regression that a Kalman filter trained has deviations, and only in its run.")

    def iterate_output_columns(
        self, data: object, probabilities: bool = False, deviations: bool = False
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield the output columns of `neuroevo predict` by name, one batch of rows at a time."""
        target, labels = self.preprocessing.target, self._require_labels() if probabilities else []
        suffixes = [f"_{part.name}" for part in target.parts] if isinstance(target, MultiRegressionTarget) else [""]
        for rows in self.iterate_raw_batches(data):
            outputs, columns = self._predict_batch(rows), {"file": np.array(rows.files, object)} if rows.files else {}
            predictions = self._decode_outputs(outputs).reshape(len(rows), -1)
            columns |= {f"prediction{suffix}": column for suffix, column in zip(suffixes, predictions.T, strict=True)}
            columns |= {f"probability_{label}": outputs[:, index] for index, label in enumerate(labels)}
            stds = self._predict_batch_stds(rows).T if deviations else ()
            yield columns | {f"deviation{suffix}": column for suffix, column in zip(suffixes, stds, strict=False)}

    def iterate_raw_batches(self, data: object) -> Iterator[RawData]:
        """Read `data` in batches, with the parsing options that the training data had."""
        inputs = self.preprocessing.inputs
        if isinstance(inputs, ImageInputs):
            return sources.iterate_batches(data, shape=inputs.shape, settings=DataConfig(pixel_type=inputs.pixel_type))
        rows = [dict(data)] if isinstance(data, dict | pd.Series) else data  # A single row.
        text = partial(
            find_text_column_names, layouts=inputs.layouts, text=[c.name for c in inputs.columns if c.kind == "text"]
        )
        hints = ColumnHints(inputs.layouts[0], inputs.decimal_comma, text, inputs.text_encoding)
        config = DataConfig(na_values=inputs.na_values or None, sheet=inputs.sheet)
        return map(inputs.warn_about_unseen_categories, sources.iterate_batches(rows, hints, settings=config))

    def _decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return each row's most probable label, or its values, without the target axis if there is one target."""
        if self.labels is not None:
            return pd.Series(self.labels).to_numpy()[outputs.argmax(axis=1)]
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _require_labels(self) -> list[Label]:
        if not isinstance(target := self.preprocessing.target, ClassificationTarget):
            raise InputError(f"The model is a regression of {target.name!r}, so it has no class probabilities.")
        return target.labels

    def __repr__(self) -> str:
        error = "" if self.val_error is None else f", val_error={self.val_error:.4g}"
        return f"{type(self).__name__}(id={self.id}, params={self.params}{error}, {self.architecture!r})"
