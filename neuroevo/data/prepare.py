"""Preparation of a supervised task: target selection, splitting, preprocessing, and log messages about each."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, format_names
from neuroevo.data.config import DataConfig
from neuroevo.data.leakage import find_leaky_columns
from neuroevo.data.preprocessing import (
    ImageInputs,
    Preprocessing,
    TableInputs,
    apply_column_names,
    describe_dropped_columns,
    find_target_columns,
    find_text_column_names,
    select_columns,
)
from neuroevo.data.readers import cells, sources
from neuroevo.data.readers.raw import RawData
from neuroevo.data.readers.tables import ColumnHints
from neuroevo.data.splitter import SPLIT_NAMES, SplitData, SplitRecord, Splitter, is_disabled
from neuroevo.data.targets import ClassificationTarget, TaskKind, find_labeled_rows, infer_task_kind
from neuroevo.data.task import SupervisedTask


@dataclass(frozen=True)
class PreparedData:
    """An encoded task, with the metadata that a run stores and logs about it."""

    task: SupervisedTask
    preprocessing: Preprocessing
    row_indices: dict[str, np.ndarray]  #: Each split's row indices, within the part of the source that it came from.
    digest: str  #: The SHA-256 of the raw values of all splits.
    notes: list[str]  #: Log messages that describe the data and each automatic decision.
    leaky_columns: list[str]  #: The columns that alone determine the target.
    split_record: SplitRecord


@dataclass(frozen=True)
class StoredData:
    """The splits and preprocessing of an existing run. Its weights and scores are valid only for these."""

    settings: DataConfig
    row_indices: dict[str, np.ndarray]
    preprocessing: Preprocessing
    split_record: SplitRecord | None  #: None for a run whose splits and folds ignore duplicates.
    standardizes_error: bool  #: Whether the error of a multi-target regression is in standard deviations.


def prepare_data(source: object, test: object, settings: DataConfig, stored: StoredData | None = None) -> PreparedData:
    """Read, split and encode `source`.

    `test` is a second source, "none" for no test split, or None for the source's own test rows or else a held-out
    fraction. The splits and preprocessing of `stored` are reused if they fit the data; the caller must compare the
    digests.
    """
    parts = sources.read_source(source, settings)
    if "train" not in parts:
        raise InputError("The data has no training rows.")
    source_train = parts["train"]
    column_names = list(source_train.x.columns) if source_train.is_table else []
    source_notes = [note for rows in parts.values() for note in rows.notes]
    if is_disabled(test):
        parts.pop("test", None)
    elif test is not None:
        parts["test"] = _read_test_source(test, source_train, settings)
        source_notes += [f"Test data: {note}" for note in parts["test"].notes]

    target_names = _choose_targets(source_train, column_names, settings)
    parts = {split: _separate_target(rows, column_names, target_names) for split, rows in parts.items()}
    y = parts["train"].y
    if stored and stored.preprocessing.target.name != (str(y.name) if y.ndim == 1 else ", ".join(y.columns)):
        stored = None
    if stored and settings.task == stored.settings.task:
        task_kind = _get_task_kind(stored.preprocessing)
    else:
        task_kind = _choose_task_kind(y, settings, has_separate_targets=not target_names)
    labeled_parts = {
        split: rows.select_rows(np.flatnonzero(find_labeled_rows(rows.y, task_kind))) for split, rows in parts.items()
    }
    unlabeled_count = sum(len(parts[split]) - len(rows) for split, rows in labeled_parts.items())
    test_fraction = 0 if is_disabled(test) else settings.test_share
    splitter = Splitter(source_train, labeled_parts, task_kind, settings, test_fraction)
    for name, reason in splitter.get_unused_columns({}).items():
        if name in target_names:
            raise InputError(f"The column {name!r} is both the target and {reason}.")
    data = (stored and _restore_split(splitter, stored)) or splitter.create_split()

    task, inputs = _build_task(splitter, data, stored), data.preprocessing.inputs
    is_default_target = bool(target_names) and settings.target is None
    notes = _describe_preprocessing(task, data.preprocessing, unlabeled_count, is_default_target, settings)
    if source_train.is_table and source_train.x.attrs.get("header") is False:
        notes.insert(0, "Found no header, so columns are named by index; --set header=true overrides that.")
    notes[:0] = [
        _describe_sizes(splitter, data),
        *dict.fromkeys(source_notes),
        *_describe_automatic_split(data),
        *data.notes,
    ]
    row_indices = {split: rows.y.index.to_numpy() for split, rows in data.rows.items()}
    leaky_columns = (
        find_leaky_columns(inputs.select_input_columns(data.rows["train"]), task.splits["train"].y)
        if isinstance(inputs, TableInputs)
        else []
    )
    return PreparedData(
        task, data.preprocessing, row_indices, _compute_digest(data.rows, inputs), notes, leaky_columns, data.record
    )


def _read_test_source(source: object, train: RawData, settings: DataConfig) -> RawData:
    """Read the test rows with the column types, or the image shape and pixel type, of `train`."""
    if train.is_table:
        names = list(train.x.columns)
        text_names = [name for name in names if train.x[name].dtype.kind == "O"]
        match_text_columns = partial(find_text_column_names, layouts=[names], text=text_names)
        hints = ColumnHints(names, train.x.attrs.get("decimal_comma"), match_text_columns)
        parts = sources.read_source(source, settings, known=hints)
    else:
        settings = settings.model_copy(update={"pixel_type": settings.pixel_type or train.x.dtype.name})
        parts = sources.read_source(source, settings, shape=train.x.shape[1:])
    return parts.get("test") or next(iter(parts.values()))


def _get_task_kind(preprocessing: Preprocessing) -> TaskKind:
    return "classify" if isinstance(preprocessing.target, ClassificationTarget) else "regress"


def _restore_split(splitter: Splitter, stored: StoredData) -> SplitData | None:
    """Reuse the stored preprocessing too, unless the columns or the settings that it depends on have changed."""
    inputs, source = stored.preprocessing.inputs, splitter.source
    is_reusable = splitter.task_kind == _get_task_kind(stored.preprocessing)
    if isinstance(inputs, TableInputs):
        is_reusable &= (
            source.is_table
            and list(source.x.columns) == inputs.layouts[0]
            and _get_ignored_columns(splitter.get_unused_columns({})) == _get_ignored_columns(inputs.dropped)
            and (splitter.settings.damp is False) == (stored.settings.damp is False)
        )
    else:
        is_reusable &= source.x.shape[1:] == inputs.shape
    return splitter.restore_split(
        stored.row_indices, stored.split_record, stored.preprocessing if is_reusable else None
    )


def _get_ignored_columns(reasons: dict[str, str]) -> set[str]:
    return {name for name, reason in reasons.items() if reason == "ignored"}


def _build_task(splitter: Splitter, data: SplitData, stored: StoredData | None) -> SupervisedTask:
    inputs, target = data.preprocessing.inputs, data.preprocessing.target
    target_names = tuple(part.name for part in getattr(target, "parts", ()))
    return SupervisedTask(
        data.encoded,
        class_count=len(target.labels) if isinstance(target, ClassificationTarget) else 0,
        target_std=1.0 if isinstance(target, ClassificationTarget) else target.deviation,
        normalization=inputs.normalization,
        target_mean=0.0 if isinstance(target, ClassificationTarget) else target.mean,
        column_widths=tuple(column.input_count for column in getattr(inputs, "columns", ())),
        categorical_columns=frozenset(
            index for index, column in enumerate(getattr(inputs, "columns", ())) if column.kind == "text"
        ),
        training_groups=splitter.get_training_groups(data),
        is_time_ordered="order_by" in data.automatic | splitter.explicit_columns,
        has_entity_groups="group" in data.automatic | splitter.explicit_columns,
        test_groups=None if stored and not stored.split_record else splitter.get_test_groups(data),
        target_names=() if stored and not stored.standardizes_error else target_names,
    )


def _choose_targets(rows: RawData, names: list[str], settings: DataConfig) -> list[str]:
    """Return the targets' columns; none if the source has separate targets."""
    has_split_column = any(not (name is None or is_disabled(name)) for name in (settings.group, settings.order_by))
    if not rows.is_table and (settings.ignore or has_split_column):
        raise InputError("--ignore, --group and --order-by name columns, but the data is images.")
    if rows.y is not None:
        if settings.target is not None:
            raise InputError("--target names a column of a table, but this data comes with its own targets.")
        return []
    if not rows.is_table:
        raise InputError("The images have no labels.")
    return find_target_columns(names, settings.target)


def _separate_target(rows: RawData, names: list[str], target_names: list[str]) -> RawData:
    if rows.is_table != bool(names):
        raise InputError("The training and test data must both be tables, or both be images.")
    if isinstance(rows.y, pd.DataFrame):
        return rows
    if rows.y is not None:
        return RawData(rows.x, pd.Series(rows.y).rename(target_names[0] if target_names else "y"))
    if not target_names:
        raise InputError("The validation or test inputs come without their targets.")
    table = apply_column_names(rows.x, [names])
    target_table = select_columns(table, target_names)
    return RawData(
        table.drop(columns=target_names, errors="ignore"),
        target_table if len(target_names) > 1 else target_table[target_names[0]],
    )


def _choose_task_kind(y: pd.Series | pd.DataFrame, settings: DataConfig, has_separate_targets: bool) -> TaskKind:
    if isinstance(y, pd.Series):
        return settings.task or infer_task_kind(y, integers_are_labels=has_separate_targets)
    is_multilabel = has_separate_targets and not settings.task and y.isin([0, 1]).all(axis=None)
    has_text = any(len(cells.parse_numbers(column)[1]) > len(y) / 2 for _, column in y.items())
    if settings.task == "classify" or is_multilabel or has_text:
        raise InputError(f"There are {y.shape[1]} targets, which only regression takes. Give one column of classes.")
    return "regress"


def _compute_digest(splits: dict[str, RawData], inputs: TableInputs | ImageInputs) -> str:
    """Hash the raw values: preprocessed ones may differ in their last bits from machine to machine."""
    digest = hashlib.sha256()
    for split, rows in splits.items():
        x = rows.x
        if isinstance(inputs, TableInputs):
            x = pd.util.hash_pandas_object(inputs.select_input_columns(rows), index=False).to_numpy()
        digest.update(f"{split}{rows.x.shape}".encode())
        digest.update(np.ascontiguousarray(x).data)
        digest.update(pd.util.hash_pandas_object(rows.y, index=False).to_numpy().data)
    return digest.hexdigest()


def _describe_sizes(splitter: Splitter, data: SplitData) -> str:
    sizes = ", ".join(f"{len(rows):,} {SPLIT_NAMES[name]}" for name, rows in data.rows.items())
    if excluded_count := data.record.excluded_row_count:
        sizes += f", {excluded_count:,} excluded"
    train, columns = data.rows["train"], data.automatic | splitter.explicit_columns
    noun = "rows" if train.is_table else f"images of {'x'.join(map(str, train.x.shape[1:]))}"
    if "group" in columns:
        sizes += f", in whole groups ({train.x[columns['group']].nunique(dropna=False):,} to train on)"
    return f"Read {len(data.split_indices):,} {noun}: {sizes}{', in that order' if 'order_by' in columns else ''}."


def _describe_automatic_split(data: SplitData) -> list[str]:
    reasons = {
        "group": "by group, since the rows of each {!r} are near-duplicates (--group none disables this)",
        "order_by": "by time, since the target drifts along {!r} (--order-by none disables this)",
    }
    choices = [reasons[setting].format(name) for setting, name in data.automatic.items()]
    return [f"Split {', and '.join(choices)}."] if choices else []


def _describe_preprocessing(
    task: SupervisedTask,
    preprocessing: Preprocessing,
    unlabeled_count: int,
    is_default_target: bool,
    settings: DataConfig,
) -> list[str]:
    inputs, target = preprocessing.inputs, preprocessing.target
    notes = []
    if unlabeled_count:
        notes.append(f"Excluded {unlabeled_count:,} rows that have no target.")
    task_description = f"regress (error is RMSE{' in standard deviations of each target' if task.target_names else ''})"
    if isinstance(target, ClassificationTarget):
        task_description = f"classify into {task.class_count} classes ({format_names(target.labels, 10)})"
    target_hint = " (the last column)" if is_default_target else ""
    task_hint = "" if settings.task else "; --task overrides that"
    notes.append(f"Target {target.name!r}{target_hint}: {task_description}{task_hint}.")
    if unseen_count := sum(int((split.y < 0).sum()) for split in task.splits.values() if task.class_count):
        notes.append(f"{unseen_count:,} held-out rows have a class that no training row has; they count as errors.")
    if isinstance(inputs, TableInputs):
        kinds = ", ".join(
            f"{count} {kind}" for kind, count in Counter(column.kind for column in inputs.columns).items()
        )
        notes.append(f"Columns: {kinds}, giving {task.input_shape[0]} inputs.")
        if inputs.damped:
            notes.append(
                f"Damped {inputs.damped:,} columns that are unrelated to the target; --set damp=false disables this."
            )
        notes += describe_dropped_columns(inputs.dropped)
    return notes
