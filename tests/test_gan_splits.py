"""Tests of how a generator's data is split."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import neuroevo as ne
from neuroevo.core.seeds import create_rng
from neuroevo.data.config import DataConfig
from neuroevo.generative import samples
from neuroevo.generative.samples import prepare_gan_data

ROW_IDS = np.arange(400) % 100


def make_table(row_ids):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(row_ids.max() + 1, 2))[row_ids], columns=["a", "b"])


def assert_no_id_in_two_splits(row_ids, indices):
    assert sorted(np.concatenate(list(indices.values()))) == list(range(len(row_ids)))
    for first, second in combinations(indices.values(), 2):
        assert not set(row_ids[first]) & set(row_ids[second])


@pytest.mark.parametrize("variant", ["table", "identifier", "ignored", "images"])
def test_duplicates_share_a_split(variant):
    rng, table = np.random.default_rng(0), make_table(ROW_IDS)
    source = {
        "table": table,
        "identifier": table.assign(row_id=np.arange(400)),
        "ignored": table.assign(noise=rng.random(400)),
        "images": rng.integers(0, 256, (100, 6, 6), dtype=np.uint8)[ROW_IDS],
    }[variant]
    _, indices, _, notes = prepare_gan_data(source, DataConfig(ignore=["noise"] * (variant == "ignored")))
    assert_no_id_in_two_splits(ROW_IDS, indices)
    assert [len(indices[split]) for split in ("train", "val", "test")] == [280, 60, 60]
    assert "300 duplicates" in " ".join(notes)


def test_very_frequent_row_stays_in_training():
    row_ids = np.r_[np.zeros(300, int), 1:101]
    indices = prepare_gan_data(make_table(row_ids), DataConfig())[1]
    assert_no_id_in_two_splits(row_ids, indices)
    assert [len(indices[split]) for split in ("train", "val", "test")] == [370, 15, 15]


@pytest.mark.parametrize("row_ids", [np.arange(400) % 5, np.r_[np.zeros(390, int), 1:11]])
def test_splits_share_rows_if_too_few_are_distinct(row_ids):
    _, indices, _, notes = prepare_gan_data(make_table(row_ids), DataConfig())
    assert [len(indices[split]) for split in ("train", "val", "test")] == [280, 60, 60]
    assert "the splits share them" in " ".join(notes)


@pytest.mark.parametrize(
    ("row_count", "settings", "test_count", "val_count"),
    [
        (203, {}, 30, 30),
        (40, {"test_share": 0.05, "val_share": 0.01}, 6, 6),
        (40, {"test_share": 0.45, "val_share": 0.45}, 18, 18),
        (100, {"test_share": 0}, 0, 15),
    ],
)
def test_distinct_rows_are_split_by_one_permutation(row_count, settings, test_count, val_count):
    indices = prepare_gan_data(make_table(np.arange(row_count)), DataConfig(split_seed=3, **settings))[1]
    chunks = np.split(create_rng(3, "samples").permutation(row_count), [test_count, test_count + val_count])
    expected = {split: sorted(rows) for split, rows in zip(("test", "val", "train"), chunks, strict=True) if len(rows)}
    assert {split: rows.tolist() for split, rows in indices.items()} == expected


def test_resumed_run_trains_on_its_stored_split(tmp_path, monkeypatch):
    """The stored split ignores duplicates, so it differs from the split of a new run."""
    table, options = make_table(ROW_IDS), {"out": tmp_path, "effort": 1, "critic_width": 8, "quiet": True}
    with monkeypatch.context() as patch:
        patch.setattr(samples, "find_duplicates", lambda inputs: np.arange(len(inputs[0])))
        stored_indices = ne.gan(table, evaluations=2, **options).rows("train")
    assert stored_indices.tolist() != prepare_gan_data(table, DataConfig())[1]["train"].tolist()
    resumed_splits, create_data = [], samples.GanData

    def record_splits(splits, codec, mixture):
        resumed_splits.append((splits["train"], codec.encode(table)[stored_indices]))
        return create_data(splits, codec, mixture)

    with monkeypatch.context() as patch:
        patch.setattr(samples, "GanData", record_splits)
        assert ne.gan(table, evaluations=4, **options).evaluations == 4
    [(actual, expected)] = resumed_splits
    np.testing.assert_array_equal(actual, expected)
