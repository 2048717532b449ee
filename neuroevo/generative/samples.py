"""Preparation of a generator's data: reading, splitting and encoding."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import create_rng
from neuroevo.data.config import DataConfig
from neuroevo.data.duplicates import find_duplicates, is_enumerable
from neuroevo.data.partition import SPLITS
from neuroevo.data.preprocessing import describe_dropped_columns, find_column
from neuroevo.data.readers import sources
from neuroevo.data.readers.mixtures import MIXTURES, Mixture
from neuroevo.generative.codec import ImageCodec, TableCodec

MIN_ROW_COUNT = 40
_MIN_SPLIT_SIZE = 6  # The metrics need five nearest neighbors for each row.


@dataclass(frozen=True)
class GanData:
    """The encoded splits that a generator is trained and scored on, and their codec."""

    splits: dict[str, np.ndarray]
    codec: TableCodec | ImageCodec
    mixture: Mixture | None  #: The true distribution, for the built-in mixture examples.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one encoded example."""
        return self.splits["train"].shape[1:]


def prepare_gan_data(
    source: object,
    settings: DataConfig,
    stored_manifest: Mapping[str, object] | None = None,
    stored_indices: Mapping[str, np.ndarray] | None = None,
) -> tuple[GanData, dict[str, np.ndarray], str, list[str]]:
    """Return the encoded data, each split's indices into the source's training rows, a digest, and log messages.

    If the digest matches that of `stored_manifest`, its codec and `stored_indices` are reused, because the stored
    weights and scores are valid only for that encoding and split.
    """
    if (settings.target, settings.task, settings.group, settings.order_by) != (None,) * 4:
        raise InputError("A generator models all columns, so it takes no --target, --task, --group or --order-by.")
    parts = sources.read_source(source, settings, labelled=None)
    rows = parts.get("train") or next(iter(parts.values()))
    if len(rows) < MIN_ROW_COUNT:
        raise InputError(f"There are only {len(rows)} examples; a generator needs at least {MIN_ROW_COUNT}.")
    examples = rows.x.assign(y=rows.y) if rows.is_table and rows.y is not None else rows.x
    digest = _compute_digest(examples)
    if stored_manifest is None or stored_manifest.get("digest") != digest:
        stored_manifest, stored_indices = {}, None
    ignored: list[str] = []
    if rows.is_table:
        ignored = list(dict.fromkeys(find_column(list(examples), name, "ignored") for name in settings.ignore))

    def fit_codec(train_indices: np.ndarray) -> TableCodec | ImageCodec:
        if not rows.is_table:
            return ImageCodec.fit(examples[train_indices])
        is_array = not isinstance(source, pd.DataFrame) and list(examples) == list(map(str, range(examples.shape[1])))
        return TableCodec.fit(examples.iloc[train_indices], examples, ignored, settings.day_first, is_array)

    duplicate_notes: list[str] = []
    if stored_indices:
        indices, codec = dict(stored_indices), fit_codec(stored_indices["train"])
    else:
        indices, codec, duplicate_notes = _split_and_fit(examples, set(ignored), settings, fit_codec)
    if codec.kind == "table" and "codec" in stored_manifest:
        stored_codec = TableCodec.parse(stored_manifest["codec"])
        if [column.name for column in stored_codec.columns] == [column.name for column in codec.columns]:
            codec = stored_codec
    mixture = MIXTURES.get(source.removeprefix("example:")) if isinstance(source, str) and ":" in source else None
    sizes = ", ".join(f"{len(indices[split]):,} {split}" for split in SPLITS if split in indices)
    notes = [f"Read {len(rows):,} {'rows' if rows.is_table else 'images'}: {sizes}.", *rows.notes, *duplicate_notes]
    notes += describe_dropped_columns(_get_dropped_columns(codec))
    encoded = codec.encode(examples)
    data = GanData({split: encoded[split_indices] for split, split_indices in indices.items()}, codec, mixture)
    return data, indices, digest, notes


def _split_and_fit(
    examples: pd.DataFrame | np.ndarray,
    dropped: set[str],
    settings: DataConfig,
    fit_codec: Callable[[np.ndarray], TableCodec | ImageCodec],
) -> tuple[dict[str, np.ndarray], TableCodec | ImageCodec, list[str]]:
    """Return each split's indices, the codec fitted on the training split, and log messages.

    Rows that differ only in a dropped column are duplicates too. Fitting finds those columns, so the rows are split
    again until no further column is dropped.
    """
    indices, notes = _split_examples(examples, dropped, settings)
    while True:
        codec, previous_indices = fit_codec(indices["train"]), indices
        if newly_dropped := set(_get_dropped_columns(codec)) - dropped:
            indices, notes = _split_examples(examples, dropped := dropped | newly_dropped, settings)
        if np.array_equal(indices["train"], previous_indices["train"]):
            return indices, codec, notes


def _split_examples(
    examples: pd.DataFrame | np.ndarray, dropped: set[str], settings: DataConfig
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return each split's indices and log messages. Equal examples share a split, unless too few are distinct."""
    compared, noun = examples, "images"
    if isinstance(examples, pd.DataFrame):
        compared, noun = examples.drop(columns=list(dropped)), "rows"
    row_ids = find_duplicates([compared])
    indices, distinct_count = _split_by_id(row_ids, settings), row_ids.max() + 1
    if distinct_count == len(row_ids):
        return indices, []
    summary = f"Found {len(row_ids) - distinct_count:,} duplicates among {len(row_ids):,} {noun}"
    sizes = [len(indices.get(split, ())) for split in {"train", "val", *indices}]
    if min(sizes) >= _MIN_SPLIT_SIZE and not is_enumerable(compared, row_ids):
        return indices, [f"{summary}. Equal {noun} share a split."]
    note = f"{summary}. With only {distinct_count:,} distinct {noun}, the splits share them."
    return _split_by_id(np.arange(len(row_ids)), settings), [note]


def _split_by_id(row_ids: np.ndarray, settings: DataConfig) -> dict[str, np.ndarray]:
    """Return the indices of each non-empty split of a random partition that keeps rows with equal IDs together.

    An ID whose rows would fill over half of the validation split stays in training, unless that size is typical.
    """
    sizes = np.bincount(row_ids)
    order = create_rng(settings.split_seed, "samples").permutation(len(sizes))
    order = order[sizes[order] <= max(settings.val_share * len(row_ids) / 2, np.median(sizes))]
    row_count, indices = int(sizes[order].sum()), {}
    is_train = np.ones(len(row_ids), bool)
    test_count = round(settings.test_share * row_count)
    counts = {"test": test_count and max(_MIN_SPLIT_SIZE, test_count)}
    counts["val"] = max(_MIN_SPLIT_SIZE, round(settings.val_share * row_count))
    for split, count in counts.items():
        held_out_ids, order = np.split(order, [count and sizes[order].cumsum().searchsorted(count) + 1])
        indices[split] = np.flatnonzero(np.isin(row_ids, held_out_ids))
        is_train[indices[split]] = False
    indices["train"] = np.flatnonzero(is_train)
    return {split: split_indices for split, split_indices in indices.items() if len(split_indices)}


def _get_dropped_columns(codec: TableCodec | ImageCodec) -> dict[str, str]:
    return codec.dropped if codec.kind == "table" else {}


def _compute_digest(examples: pd.DataFrame | np.ndarray) -> str:
    if isinstance(examples, pd.DataFrame):
        examples = pd.util.hash_pandas_object(examples, index=False).to_numpy()
    return hashlib.sha256(np.ascontiguousarray(examples).data).hexdigest()
