"""Selection of the split strategy for a source's labeled rows, and fitting of the preprocessing on each result."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import Field

from neuroevo.core.errors import InputError, format_names
from neuroevo.core.schema import Schema
from neuroevo.data.config import DataConfig
from neuroevo.data.duplicates import encode_values, find_duplicates, find_record_keys, get_first_indices, is_enumerable
from neuroevo.data.group_detection import detect_group_column
from neuroevo.data.partition import EXCLUDED, MIN_ROW_COUNT, SPLITS, TRAIN, SplitConstraints, merge_ids, partition_rows
from neuroevo.data.preprocessing import ImageInputs, Preprocessing, TableInputs, apply_column_names, find_column
from neuroevo.data.probe import TrainingSampler, has_identifier_name
from neuroevo.data.readers import cells
from neuroevo.data.readers.raw import RawData
from neuroevo.data.targets import TaskKind, compute_class_keys, fit_target, is_declared_categorical
from neuroevo.data.task import Split
from neuroevo.data.time_detection import detect_time_key, find_period_keys, get_time_columns, parse_times

SplitSetting = Literal["group", "order_by"]
SPLIT_SETTINGS: tuple[SplitSetting, ...] = ("group", "order_by")
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_TIME_BLOCK_COUNT = 20


def is_disabled(setting: object) -> bool:
    """Return whether `setting` is the string "none", in any letter case."""
    return isinstance(setting, str) and setting.lower() == "none"


class SplitRecord(Schema):
    """What a run stores about its split, besides the row indices."""

    automatic: dict[SplitSetting, str] = Field(default_factory=dict)  #: The detected group column and time key.
    excluded_row_count: int = 0  #: Labeled rows that are in no split.
    record_keys: list[str] = Field(default_factory=list)  #: The input columns in which duplicates may differ.


@dataclass(frozen=True)
class SplitData:
    """The raw rows of each split, and the preprocessing fitted on the training split."""

    split_indices: np.ndarray  #: For each labeled row, an index into SPLITS, or EXCLUDED.
    row_ids: np.ndarray  #: For each labeled row; rows that must share a split have equal IDs.
    rows: dict[str, RawData]
    preprocessing: Preprocessing
    automatic: dict[SplitSetting, str]
    notes: list[str]
    record_keys: list[str]

    @cached_property
    def encoded(self) -> dict[str, Split]:
        """The preprocessed inputs and targets of each split."""
        inputs, target = self.preprocessing.inputs, self.preprocessing.target
        return {name: Split(inputs.encode(rows), target.encode(rows.y)) for name, rows in self.rows.items()}

    @property
    def record(self) -> SplitRecord:
        """The metadata that a run stores to restore this split."""
        excluded_count = int((self.split_indices == EXCLUDED).sum())
        return SplitRecord(automatic=self.automatic, excluded_row_count=excluded_count, record_keys=self.record_keys)


class Splitter:
    """Creates or restores the splits of one source.

    Its per-row arrays cover the labeled rows of the source's parts, concatenated in the order of SPLITS.
    """

    def __init__(
        self,
        source: RawData,
        parts: dict[str, RawData],
        task_kind: TaskKind,
        settings: DataConfig,
        test_fraction: float,
    ) -> None:
        """`source` is the training part as it was read. `parts` has labeled rows, with the targets in `y`."""
        self.source, self.task_kind, self.settings = source, task_kind, settings
        self.parts = {name: parts[name] for name in SPLITS if name in parts}
        held_out_fractions = {"test": test_fraction, "val": settings.val_share}
        self.held_out_fractions = {
            name: fraction for name, fraction in held_out_fractions.items() if fraction and name not in parts
        }
        self.source_splits = np.concatenate(
            [np.full(len(rows), SPLITS.index(name)) for name, rows in self.parts.items()]
        )
        names = list(source.x.columns) if source.is_table else []
        self.ignored_columns = {find_column(names, name, "ignored"): "ignored" for name in settings.ignore}
        self._parsed_times: dict[str, pd.Series] = {}
        self.explicit_columns = {
            setting: find_column(names, value, setting.removesuffix("_by"))
            for setting in SPLIT_SETTINGS
            if (value := getattr(settings, setting)) is not None and (value in names or not is_disabled(value))
        }

    def create_split(self) -> SplitData:
        """Return a split by the explicit group and time columns, and by those detected on the training rows."""
        data = self._split_by_columns({})
        detected = self._detect_columns(data)
        # If the data is too small for both constraints, one is better than none.
        single_constraints = [{setting: name} for setting, name in detected.items()]
        for automatic in [detected, *single_constraints] if len(detected) > 1 else single_constraints:
            with suppress(InputError):
                if self._is_usable(candidate := self._split_by_columns(automatic)):
                    return candidate
        if not detected:
            return data
        note = f"The rows cannot be split by {format_names(detected.values())}, so the test error may be optimistic."
        return replace(data, notes=[*data.notes, note])

    def _is_usable(self, data: SplitData) -> bool:
        """Return whether an automatic split leaves enough held-out rows, mostly of classes that it trains on."""
        if len(data.automatic | self.explicit_columns) > 1 and min(map(len, data.rows.values())) < MIN_ROW_COUNT:
            return False
        return self.task_kind != "classify" or all((split.y < 0).mean() <= 0.5 for split in data.encoded.values())

    def restore_split(
        self, stored_indices: dict[str, np.ndarray], record: SplitRecord | None, preprocessing: Preprocessing | None
    ) -> SplitData | None:
        """Return a stored run's split, or None if it is not a split of these rows.

        A run without a `record` did not keep duplicates together. Without `preprocessing`, it is fitted again.
        """
        stored = record or SplitRecord()
        split_indices = np.full(len(self.source_splits), EXCLUDED)
        if stored_indices.keys() != {*self.parts, *self.held_out_fractions}:
            return None
        for name, row_indices in stored_indices.items():
            part = name if name in self.parts else "train"
            indices = self.parts[part].y.index.get_indexer(row_indices)
            if (indices < 0).any():
                return None
            split_indices[np.flatnonzero(self.source_splits == SPLITS.index(part))[indices]] = SPLITS.index(name)
        automatic = {key: name for key, name in stored.automatic.items() if getattr(self.settings, key) is None}
        has_columns = all(
            self.source.is_table and set(get_time_columns(self.source.x, key)) <= set(self.source.x)
            for key in automatic.values()
        )
        if (split_indices == EXCLUDED).sum() != stored.excluded_row_count or not has_columns:
            return None
        rows = self._select_splits(split_indices)
        preprocessing = preprocessing or self._fit_preprocessing(rows["train"], automatic)
        row_ids = np.arange(len(split_indices))
        if record:
            row_ids = self._identify_rows({*getattr(preprocessing.inputs, "dropped", ()), *stored.record_keys})[0]
        return SplitData(split_indices, row_ids, rows, preprocessing, automatic, [], stored.record_keys)

    def get_training_groups(self, data: SplitData) -> np.ndarray | None:
        """Return IDs from 0 for the training rows that must share a fold, or None if each row is independent."""
        groups = self._get_groups(data.rows["train"], data.automatic, is_from_source=True)
        merged = merge_ids(groups, data.row_ids[data.split_indices == TRAIN])
        return None if groups is None and merged.max() + 1 == len(merged) else merged

    def get_test_groups(self, data: SplitData) -> np.ndarray | None:
        """Return IDs from 0 for the test rows whose errors are correlated: groups, duplicates or periods."""
        if "test" not in data.rows:
            return None
        rows, is_from_source = data.rows["test"], "test" in self.held_out_fractions
        groups = self._get_groups(rows, data.automatic, is_from_source)
        if groups is None and is_from_source and (times := self._get_times(rows, data.automatic)) is not None:
            groups = times.argsort(kind="stable").argsort() * _TIME_BLOCK_COUNT // len(times)
        merged = merge_ids(groups, data.row_ids[data.split_indices == SPLITS.index("test")])
        return None if merged.max() + 1 == len(merged) else merged

    def get_unused_columns(self, automatic: dict[SplitSetting, str]) -> dict[str, str]:
        """Return the reason for each unused column. A detected group column that the user ignores stays "ignored"."""
        detected, explicit = (
            {columns["group"]: "the group"} if "group" in columns else {}
            for columns in (automatic, self.explicit_columns)
        )
        return detected | self.ignored_columns | explicit

    def _split_by_columns(self, automatic: dict[SplitSetting, str]) -> SplitData:
        train = self.parts["train"]
        groups, times = self._get_groups(train, automatic, is_from_source=True), self._get_times(train, automatic)
        constraints, dropped = SplitConstraints(self._targets, groups, times), set(self.get_unused_columns(automatic))
        row_ids, notes = self._identify_rows(dropped)
        record_keys: list[str] | None = None
        while True:
            partition = partition_rows(
                self.source_splits, row_ids, constraints, self.held_out_fractions, self.settings.split_seed
            )
            rows = self._select_splits(partition.split_indices)
            preprocessing = self._fit_preprocessing(rows["train"], automatic)
            previous_ids = row_ids
            # Rows that differ only in a dropped column, such as an identifier, are duplicates too.
            newly_dropped = set(getattr(preprocessing.inputs, "dropped", ())) - dropped
            if record_keys is None:
                record_keys = self._find_record_keys(preprocessing)
                newly_dropped |= set(record_keys)
            if newly_dropped:
                row_ids, notes = self._identify_rows(dropped := dropped | newly_dropped)
            if np.array_equal(row_ids, previous_ids):
                if record_keys:
                    notes.append(f"Duplicates may differ in {format_names(record_keys)}, which is unique to each row.")
                notes += partition.notes
                return SplitData(partition.split_indices, row_ids, rows, preprocessing, automatic, notes, record_keys)

    def _find_record_keys(self, preprocessing: Preprocessing) -> list[str]:
        if not isinstance(inputs := preprocessing.inputs, TableInputs):
            return []
        table = self.parts["train"].x[[column.name for column in inputs.columns]]
        return find_record_keys(
            table, [column.name for column in inputs.columns if column.kind == "date"], self._targets
        )

    @cached_property
    def _targets(self) -> np.ndarray:
        y = self.parts["train"].y
        y = y if isinstance(y, pd.Series) else y.iloc[:, 0]
        if self.task_kind == "classify":
            return pd.factorize(compute_class_keys(y, is_declared_categorical(y)))[0]
        return cells.parse_numbers(y)[0]

    def _get_table(self, rows: RawData) -> pd.DataFrame:
        """Return the inputs of any part under the column names of the training part."""
        names = list(self.parts["train"].x.columns)
        table = apply_column_names(rows.x, [names, list(self.source.x.columns)])
        by_folded_name = {name.casefold(): name for name in names if name not in table}
        return table.rename(columns=lambda name: name if name in names else by_folded_name.get(name.casefold(), name))

    def _identify_rows(self, dropped: set[str]) -> tuple[np.ndarray, list[str]]:
        """Return an ID for each labeled row, equal for the duplicates that must share a split, and the notes."""
        inputs, row_count = [rows.x for rows in self.parts.values()], len(self.parts["train"])
        if self.source.is_table:
            tables = [inputs[0], *map(self._get_table, list(self.parts.values())[1:])]
            names = [name for name in tables[0] if name not in dropped and all(name in table for table in tables)]
            if not names:
                return np.arange(len(self.source_splits)), []
            inputs = [table[names] for table in tables]
        row_ids = find_duplicates(inputs)
        distinct_count, noun = row_ids[:row_count].max(initial=-1) + 1, "rows" if self.source.is_table else "images"
        if distinct_count == row_count:
            return row_ids, []
        summary = f"Found {row_count - distinct_count:,} duplicates among the inputs of {row_count:,} {noun}"
        if is_enumerable(inputs[0], row_ids[:row_count]):
            return np.arange(len(row_ids)), [
                f"{summary}. With only {distinct_count:,} distinct inputs, the splits share them: "
                "the test error holds for these inputs only."
            ]
        return row_ids, [f"{summary}. Equal {noun} share a split."]

    def _get_groups(self, rows: RawData, automatic: dict[SplitSetting, str], is_from_source: bool) -> np.ndarray | None:
        if (name := (automatic | self.explicit_columns).get("group")) is None:
            return None
        column = self.source.x[name].loc[rows.y.index] if is_from_source else self._get_table(rows).get(name)
        return None if column is None else encode_values(column)

    def _get_times(self, rows: RawData, automatic: dict[SplitSetting, str]) -> np.ndarray | None:
        if (name := (automatic | self.explicit_columns).get("order_by")) is None:
            return None
        times = self._parsed_times.get(name)
        if times is None:
            labeled = self.source.x[get_time_columns(self.source.x, name)].loc[self.parts["train"].y.index]
            times = self._parsed_times[name] = pd.Series(parse_times(labeled, self.settings.day_first), labeled.index)
        if "order_by" in self.explicit_columns and times.isna().any():
            row = times.index[times.isna()][0] + 1
            raise InputError(f"Data row {row} has no {name!r}, so its position in the order is unknown.")
        return times.loc[rows.y.index].fillna(-np.inf).to_numpy()

    def _select_splits(self, split_indices: np.ndarray) -> dict[str, RawData]:
        splits = {}
        for index, name in enumerate(SPLITS):
            if name in self.parts or name in self.held_out_fractions:
                part = name if name in self.parts else "train"
                is_selected = split_indices[self.source_splits == SPLITS.index(part)] == index
                if not is_selected.any():
                    raise self._make_empty_split_error(name, bool((split_indices == EXCLUDED).any()))
                splits[name] = self.parts[part].select_rows(np.flatnonzero(is_selected))
        return splits

    def _make_empty_split_error(self, name: str, has_exclusions: bool) -> InputError:
        y = self.parts["train"].y
        if has_exclusions:
            cause = "all of them duplicate test rows, or --group and --order-by put them into different splits."
        else:
            cause = (
                f"the target {y.name if isinstance(y, pd.Series) else y.columns[0]!r} is missing in them, or none of "
                "its values repeats. Choose another --target, or --task regress for a numeric target."
            )
        return InputError(f"There are no {SPLIT_NAMES[name]} rows: {cause}")

    def _fit_preprocessing(self, train: RawData, automatic: dict[SplitSetting, str]) -> Preprocessing:
        target = fit_target(train.y, self.task_kind)
        if not train.is_table:
            image_inputs = ImageInputs.fit(train.x, bool(self.source.files), self.settings.pixel_type == "legacy")
            return Preprocessing(inputs=image_inputs, target=target)
        inputs = TableInputs.fit(train.x, self.source.x, self.get_unused_columns(automatic), self.settings.day_first)
        if self.settings.damp is not False:
            inputs = inputs.damp_irrelevant_columns(train, target.encode(train.y))
        return Preprocessing(inputs=inputs, target=target)

    def _detect_columns(self, data: SplitData) -> dict[SplitSetting, str]:
        """Return the columns detected on the training rows of `data`, for the settings that are None."""
        inputs = data.preprocessing.inputs
        if not isinstance(inputs, TableInputs) or not self.held_out_fractions:
            return {}
        day_first = {column.name: column.day_first for column in inputs.columns if column.kind == "date"}
        table = data.rows["train"].x
        # Ignoring an identifier or a date does not remove the dependence between rows.
        day_first |= {
            name: self.settings.day_first for name in self.ignored_columns if cells.is_date_column(table[name])
        }
        period_keys = [key for key in find_period_keys(table) if key not in day_first]
        time_columns = {*day_first, *(name for key in period_keys for name in get_time_columns(table, key))}
        unrelated = [name for name in self.ignored_columns if not (name in time_columns or has_identifier_name(name))]
        sampler = TrainingSampler(
            table=table.drop(columns=unrelated),
            features=data.encoded["train"].x,
            targets=data.encoded["train"].y,
            row_indices=get_first_indices(data.row_ids[data.split_indices == TRAIN]),
            feature_columns=[column.name for column in inputs.columns for _ in range(column.input_count)],
            date_columns=list(day_first),
        )
        group = detect_group_column(sampler) if self.settings.group is None else None
        order_by = None
        if self.settings.order_by is None:
            order_by = detect_time_key(sampler, group or self.explicit_columns.get("group"), day_first, period_keys)
        if order_by in period_keys and group in get_time_columns(table, order_by):
            group = None  # The rows of one year resemble each other because of the drift.
        return {setting: name for setting, name in zip(SPLIT_SETTINGS, (group, order_by), strict=True) if name}
