"""Bounded-size samples of the training rows, on which group and time columns are detected."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

SAMPLE_SIZE = 1500
_MAX_FEATURES, _MAX_CLASSES, _MIN_CLASS_SIZE = 128, 8, 10
_MAX_KEY_COLUMNS, _MAX_GROUP_SAMPLE = 8, 50
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?:^|[\W_])(?i:id|uuid|key)$|[a-z](?:Id|ID)$|^(?i:id)[\W_]|^(?i:patient|subject|participant|person|user|customer"
    r"|client|student|speaker|animal|device|machine|session|recording|specimen)[\W_]?(?i:id|no|nr|number|code|name)?$"
)


def has_identifier_name(name: str) -> bool:
    """Return whether a column name suggests an entity identifier, such as `patient_id` or `subject`."""
    return bool(_IDENTIFIER_NAME_PATTERN.search(name))


@dataclass(frozen=True)
class TrainingSampler:
    """Deterministic samples of the training rows, in raw and encoded form."""

    table: pd.DataFrame  #: The raw training rows, with the columns that may be split by.
    features: np.ndarray  #: The same rows, encoded.
    targets: np.ndarray  #: Class indices, or standardized values.
    row_indices: np.ndarray  #: The rows to sample from: one of each set of duplicates.
    feature_columns: Sequence[str]  #: The column that each feature comes from.
    date_columns: Sequence[str]

    @cached_property
    def sample_indices(self) -> np.ndarray:
        """The sorted indices of at most SAMPLE_SIZE random rows."""
        count = min(SAMPLE_SIZE, len(self.row_indices))
        return np.sort(np.random.default_rng(0).choice(self.row_indices, count, replace=False))

    @cached_property
    def key_columns(self) -> list[str]:
        """The columns of text or integers that could name an entity, the most likely first."""
        sample = self.table.iloc[self.sample_indices]
        dtypes = sample.dtypes.drop(list(self.date_columns)).to_dict()
        names: list[str] = []
        for name in sorted(dtypes, key=lambda name: (not has_identifier_name(name), dtypes[name].kind in "iuf")):
            is_number = dtypes[name].kind in "iuf"
            values = sample[name].dropna().astype(float if is_number else "str")
            if values.nunique() > 2 and not (is_number and (values % 1).any()):
                names.append(name)
            if len(names) == _MAX_KEY_COLUMNS:
                break
        return names

    def sample_groups(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of random values of column `name` that repeat, and their group IDs. Empty if few repeat."""
        column = self.table[name]
        codes = pd.factorize(column.astype("str") if column.dtype == object else column)[0][self.row_indices]
        sizes, rng = np.bincount(codes + 1)[1:], np.random.default_rng(0)
        repeated = rng.permutation(np.flatnonzero(sizes > 1))
        if sizes[repeated].sum() < 0.3 * len(codes):
            return self.row_indices[:0], codes[:0]
        selected = repeated[np.minimum(sizes[repeated], _MAX_GROUP_SAMPLE).cumsum() <= SAMPLE_SIZE]
        indices = np.flatnonzero(np.isin(codes, selected, kind="table"))
        indices = np.sort(rng.choice(indices, min(SAMPLE_SIZE, len(indices)), replace=False))
        return self.row_indices[indices], pd.factorize(codes[indices])[0]

    def get_features(self, rows: np.ndarray, excluded_columns: Collection[str]) -> np.ndarray:
        """Return centered features without dates. For a wide table, return those with the largest variance."""
        excluded = {*excluded_columns, *self.date_columns}
        features = self.features[rows][:, np.array([name not in excluded for name in self.feature_columns])]
        features = features[:, np.argsort(-features.var(axis=0), kind="stable")[:_MAX_FEATURES]].astype(float)
        return features - features.mean(axis=0)

    def get_targets(self, rows: np.ndarray) -> np.ndarray:
        """Return a column for each frequent class, or for each regression target with its outliers clipped."""
        targets = self.targets[rows]
        if targets.dtype.kind == "f":
            targets = targets.reshape(len(rows), -1)
            return targets.clip(*np.percentile(targets, [1, 99], axis=0))
        counts = np.bincount(targets)
        classes = np.argsort(-counts, kind="stable")[:_MAX_CLASSES]
        is_frequent = np.minimum(counts[classes], len(rows) - counts[classes]) >= _MIN_CLASS_SIZE
        return (targets[:, None] == classes[is_frequent]).astype(float)
