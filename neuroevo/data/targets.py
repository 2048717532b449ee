"""Encoders that convert the target column to class indices or standardized values."""

from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pandas.api import types
from pydantic import AllowInfNan

from neuroevo.core.errors import InputError
from neuroevo.core.schema import Schema
from neuroevo.data.readers import cells

MAX_CLASS_COUNT = 1000
DIRECTORY_LABELS = "directory"  #: The name of a categorical's categories if they are directory names.
_LOW_CARDINALITY = 20

TaskKind = Literal["classify", "regress"]
Label = bool | int | Annotated[float, AllowInfNan()] | str


class ClassificationTarget(Schema):
    """The mapping between class labels and class indices."""

    task: Literal["classify"] = "classify"
    name: str
    keys: list[str]  #: The normalized form of each class, from `compute_class_keys`.
    labels: list[Label]  #: The original value of each class.
    literal: bool  #: Whether the classes were declared, by a categorical dtype or by directories, and so match exactly.

    def encode(self, series: pd.Series) -> np.ndarray:
        """Return the class indices. A class that is absent from the training rows is -1, which no prediction equals."""
        return pd.Index(self.keys).get_indexer(compute_class_keys(series, self.literal)).astype(np.int64)


class RegressionTarget(Schema):
    """The standardization of one numeric target."""

    task: Literal["regress"] = "regress"
    name: str
    mean: float
    deviation: float  #: The standard deviation.

    def encode(self, series: pd.Series) -> np.ndarray:
        """Return the standardized values. Raise InputError for a non-numeric cell."""
        numbers, invalid_values = cells.parse_numbers(series)
        cells.reject_invalid_values(invalid_values, "numbers")
        return (numbers - self.mean) / self.deviation


class MultiRegressionTarget(Schema):
    """The standardization of several numeric targets."""

    task: Literal["regress several"] = "regress several"
    name: str
    parts: list[RegressionTarget]

    @property
    def mean(self) -> np.ndarray:
        """The mean of each target."""
        return np.array([part.mean for part in self.parts])

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation of each target."""
        return np.array([part.deviation for part in self.parts])

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Return the standardized values, with one column for each target."""
        return np.column_stack([part.encode(table.iloc[:, index]) for index, part in enumerate(self.parts)])


Target = ClassificationTarget | RegressionTarget | MultiRegressionTarget


def is_declared_categorical(series: pd.Series) -> bool:
    """Return whether `series` has a categorical dtype, whose values are classes verbatim."""
    return isinstance(series.dtype, pd.CategoricalDtype)


def compute_class_keys(series: pd.Series, is_literal: bool) -> pd.Series:
    """Return the text that identifies the class of each cell, normalized unless `is_literal`.

    A label such as "NA", which `find_labeled_rows` accepted, is its own key.
    """
    if is_literal:
        return series.astype("str")
    keys = cells.normalize_categories(series)
    return keys.fillna(series.astype("str").str.strip()) if keys.hasnans else keys


def find_labeled_rows(series: pd.Series | pd.DataFrame, task_kind: TaskKind) -> np.ndarray:
    """Return a mask of the rows in which no target is missing."""
    if isinstance(series, pd.DataFrame):
        return np.all([find_labeled_rows(column, task_kind) for _, column in series.items()], axis=0)
    if task_kind == "classify":
        return (series if is_declared_categorical(series) else cells.convert_to_labels(series)).notna().to_numpy()
    numbers, invalid_values = cells.parse_numbers(series)
    cells.reject_invalid_values(invalid_values, "the numbers to predict")
    return ~np.isnan(numbers)


def infer_task_kind(series: pd.Series, integers_are_labels: bool) -> TaskKind:
    """Return "classify" for text, and for integers that are few or look like class codes; otherwise "regress"."""
    if is_declared_categorical(series):
        return "classify"
    if cells.is_date_column(series) and series.nunique() > _LOW_CARDINALITY:
        raise InputError(f"The target {series.name!r} holds dates. Choose another --target, or make it a number.")
    numbers, invalid_values = cells.parse_numbers(series)
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(invalid_values):
        return (
            "regress" if len(values) > _LOW_CARDINALITY and len(invalid_values) <= 0.05 * counts.sum() else "classify"
        )
    if len(values) == 0:
        return "classify"
    if (values % 1).any() or len(values) > MAX_CLASS_COUNT or counts.mean() < 2:
        return "regress"
    if cells.has_leading_zeros(series):
        return "classify"
    if integers_are_labels and len(values) > 2:
        return (
            "classify"
            if types.is_integer_dtype(series) and counts.mean() >= 5
            else _infer_from_integer_counts(values, counts)
        )
    return _infer_from_integer_counts(values, counts)


def _infer_from_integer_counts(values: np.ndarray, counts: np.ndarray) -> TaskKind:
    are_class_codes = (
        values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1 and counts.min() >= counts.mean() / 3
    )
    return "classify" if len(values) <= _LOW_CARDINALITY or are_class_codes else "regress"


def fit_target(series: pd.Series | pd.DataFrame, task_kind: TaskKind) -> Target:
    """Return the encoder of the training targets. Raise InputError if they are constant or have too many classes."""
    if isinstance(series, pd.DataFrame):
        parts = [fit_target(column, task_kind) for _, column in series.items()]
        return MultiRegressionTarget.parse({"name": ", ".join(series.columns), "parts": parts})
    name = str(series.name)
    if task_kind == "regress":
        numbers = cells.parse_numbers(series)[0]
        if np.ptp(numbers) <= cells.get_rounding_error(numbers, series.dtype):
            raise InputError(f"The target {name!r} is {numbers[0]:g} in every training row: there is nothing to learn.")
        return RegressionTarget(name=name, mean=numbers.mean(), deviation=numbers.std())
    keys = compute_class_keys(series, is_declared_categorical(series))
    class_table = pd.DataFrame({"key": keys, "label": series}).value_counts().reset_index()
    class_table = class_table[class_table["count"] > 0].drop_duplicates("key").sort_values("key")
    # Strings from a DataFrame stay strings. Those parsed from a text file or from directory names have no type yet.
    is_untyped = series.attrs.get("is_text") or (
        is_declared_categorical(series) and series.cat.categories.name == DIRECTORY_LABELS
    )
    labels = convert_to_json_labels(class_table["label"], parse_integers=bool(is_untyped))
    if len(labels) == 1:
        raise InputError(f"The target {name!r} has a single class, {labels[0]!r}: there is nothing to learn.")
    if len(labels) > MAX_CLASS_COUNT or (len(labels) > _LOW_CARDINALITY and len(labels) > 0.9 * len(series)):
        raise InputError(
            f"The target {name!r} has {len(labels):,} classes in {len(series):,} training rows. Classes must repeat, "
            f"and the limit is {MAX_CLASS_COUNT:,}. Choose another --target, or --task regress for a numeric target."
        )
    return ClassificationTarget(
        name=name, keys=class_table["key"].tolist(), labels=labels, literal=is_declared_categorical(series)
    )


def convert_to_json_labels(labels: pd.Series, parse_integers: bool = True) -> list[Label]:
    """Return JSON-serializable labels: numbers and booleans unchanged, and everything else as text."""
    inferred = pd.Series(labels.tolist())
    if types.is_numeric_dtype(inferred):
        return inferred.tolist()
    text = inferred.astype("str").str.strip()
    # "7" converts to an integer, but "007" stays text.
    are_integers = parse_integers and text.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all()
    return [int(label) for label in text] if are_integers else text.tolist()
