"""Tests of duplicate handling, automatic group and time splits, confidence intervals and stored splits."""

import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.problems.diagnostics import compute_error_interval

STORED_DIRECTORY = Path(__file__).parent / "stored" / "format-1-splits"


def make_features(row_count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 4)).round(4), columns=list("abcd"))


def make_duplicates():
    table = make_features(150).assign(y=np.random.default_rng(1).integers(2, size=150))
    return pd.concat([table] * 6, ignore_index=True)


def make_patients(name="patient_id", patient_count=80, visit_count=5):
    patients = np.arange(patient_count).repeat(visit_count)
    table = make_features(len(patients)) / 10 + make_features(patient_count, seed=1).to_numpy()[patients]
    labels = np.random.default_rng(2).integers(2, size=patient_count)
    return table.assign(**{name: [f"P{patient}" for patient in patients]}, y=labels[patients])


def make_random_walks(series_count=1, length=400):
    table = make_features(series_count * length)
    walks = np.random.default_rng(1).normal(size=(series_count, length)).cumsum(axis=1).ravel()
    dates = np.tile(pd.date_range("2020-01-01", periods=length).astype(str), series_count)
    return table.assign(store=np.arange(series_count).repeat(length), date=dates, y=walks + table["a"])


def prepare_with_options(source, test=None, **settings):
    return prepare_data(source, test, DataConfig(**settings))


def assert_disjoint(keys, index_sets):
    for first, second in combinations(index_sets, 2):
        assert not set(np.asarray(keys)[first]) & set(np.asarray(keys)[second])


def assert_ordered(dates, row_indices):
    train, val, test = (pd.to_datetime(dates).iloc[row_indices[name]] for name in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()


@pytest.mark.parametrize("variant", ["unmodified", "identifier", "name", "ignored", "spelling", "images"])
def test_equal_inputs_share_a_split_and_a_fold(variant):
    table, keys = make_duplicates(), np.arange(900) % 150
    images = np.random.default_rng(0).integers(0, 256, (150, 6, 6), dtype=np.uint8)
    source = {
        "identifier": table.assign(row_id=np.arange(900) + 5000),
        "name": table.assign(name=[f"name {index}" for index in range(900)]),
        "ignored": table.assign(noise=np.random.default_rng(0).random(900)),
        "spelling": table.assign(color=np.where(keys % 2, "red", np.where(np.arange(900) < 450, "Blue", "blue "))),
        "images": (images[keys], table["y"].to_numpy()),
    }.get(variant, table)
    settings = {} if variant == "images" else {"target": "y", "ignore": ["noise"] * (variant == "ignored")}
    data = prepare_with_options(source, **settings)
    assert_disjoint(keys, data.row_indices.values())
    assert_disjoint(keys[data.row_indices["train"]], [data.task.create_fold(index, 5)[1] for index in range(5)])
    assert [len(data.row_indices[name]) for name in ("val", "test")] == pytest.approx([135, 135], abs=6)
    assert table["y"][data.row_indices["test"]].mean() == pytest.approx(table["y"].mean(), abs=0.05)
    assert "750 duplicates" in " ".join(data.notes)


def test_groups_that_share_duplicates_are_merged():
    table = make_features(200).assign(site=np.arange(200) // 4, y=np.arange(200) % 2)
    table.iloc[100:120, :4] = table.iloc[:20, :4].to_numpy()
    data = prepare_with_options(table, group="site")
    assert sum(map(len, data.row_indices.values())) == 200
    assert_disjoint(table["a"], data.row_indices.values())
    assert_disjoint(table["site"], data.row_indices.values())


def test_duplicates_at_other_times_are_excluded_from_training():
    table = make_features(200).assign(id=np.arange(200), y=np.arange(200) % 2)
    table.iloc[190:, :4] = table.iloc[:10, :4].to_numpy()
    assert prepare_with_options(table, order_by="id").row_indices["train"].tolist() == list(range(10, 140))


@pytest.mark.parametrize("level_counts", [(2, 2), (3, 4, 2), (100,)])
def test_every_row_of_a_lookup_table_is_trained_on(level_counts):
    grid = pd.MultiIndex.from_product([[f"v{level}" for level in range(count)] for count in level_counts])
    table = pd.concat([grid.to_frame(index=False).add_prefix("x").assign(y=np.arange(len(grid)) * 0.5)] * 30)
    data = prepare_with_options(table)
    assert table["y"].iloc[data.row_indices["train"]].nunique() == len(grid)
    assert f"only {len(grid)} distinct inputs" in " ".join(data.notes)


def test_duplicates_of_test_rows_are_excluded_from_training():
    table = make_features(200).assign(id=np.arange(200), y=np.arange(200) % 2)
    test = pd.concat([table[:30], make_features(20, seed=5).assign(y=1)]).drop(columns="id").rename(columns=str.upper)
    data = prepare_with_options(table, test)
    assert sorted([*data.row_indices["train"], *data.row_indices["val"]]) == list(range(30, 200))
    assert len(data.row_indices["test"]) == 50
    assert "30 test rows also occur in the training data" in " ".join(data.notes)
    with pytest.raises(ne.InputError, match="200 test rows also occur"):
        prepare_with_options(table, table)


def test_duplicates_across_source_splits_are_excluded(tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 256, (80, 6, 6), dtype=np.uint8), np.arange(80) % 2
    parts = {"train": slice(50), "val": slice(45, 65), "test": slice(62, 80)}
    arrays = {f"x_{name}": images[rows] for name, rows in parts.items()}
    arrays |= {f"y_{name}": labels[rows] for name, rows in parts.items()}
    np.savez(tmp_path / "data.npz", **arrays)
    row_indices = prepare_with_options(tmp_path / "data.npz").row_indices
    assert {name: rows.tolist() for name, rows in row_indices.items()} == {
        name: list(range(count)) for name, count in (("train", 45), ("val", 17), ("test", 18))
    }


@pytest.mark.parametrize(("name", "ignore"), [("patient_id", []), ("who", []), ("patient_id", ["patient_id"])])
def test_near_duplicates_are_split_by_group(name, ignore):
    data = prepare_with_options(table := make_patients(name), ignore=ignore)
    assert_disjoint(table[name], data.row_indices.values())
    assert [note for note in data.notes if "--group none" in note and repr(name) in note]
    assert data.task.test_groups.tolist() == pd.factorize(table[name][data.row_indices["test"]])[0].tolist()
    assert prepare_with_options(table, group="none").task.training_groups is None


@pytest.mark.parametrize("variant", ["sorted", "shuffled", "panel", "ignored"])
def test_random_walks_are_split_by_time(variant):
    table = make_random_walks(40, 30) if variant == "panel" else make_random_walks()
    table = table.sample(frac=1, random_state=0) if variant == "shuffled" else table
    data = prepare_with_options(table, ignore=["date"] * (variant == "ignored"))
    assert_ordered(table["date"], data.row_indices)
    assert data.split_record.automatic == {"order_by": "date"}
    assert [note for note in data.notes if "--order-by none" in note]
    assert not prepare_with_options(table, order_by="none").task.is_time_ordered


@pytest.mark.parametrize("effect", ["none", "weekday", "season", "age", "category"])
def test_independent_rows_are_split_randomly(effect):
    rng = np.random.default_rng(1)
    days, shops = rng.integers(0, 1100, 800), rng.integers(0, 30, 800)
    days = days if effect == "age" else np.sort(days)
    effects = {"weekday": days % 7 > 4, "season": np.sin(days / 58.13), "age": days / 300, "category": np.sin(shops)}
    table = make_features(800).assign(date=pd.Timestamp("2020") + pd.to_timedelta(days, "D"), shop_id=shops)
    table["y"] = table["a"] * table["b"] + 5 * effects.get(effect, 0)
    data = prepare_with_options(table)
    assert data.split_record.automatic == {}
    assert not data.task.is_time_ordered and data.task.training_groups is None


@pytest.mark.parametrize("settings", [{}, {"group": "store_id", "order_by": "date"}])
def test_group_and_time_splits_combine(settings):
    table = make_random_walks(20, 60).rename(columns={"store": "store_id"})
    table[["b", "c", "d"]] = table[["b", "c", "d"]] / 20 + make_features(20, seed=3).to_numpy()[table["store_id"], 1:]
    data = prepare_with_options(table, **settings)
    assert_disjoint(table["store_id"], data.row_indices.values())
    assert_ordered(table["date"], data.row_indices)
    assert not data.task.can_cross_validate(5)


def test_groups_that_are_the_classes_are_not_held_out():
    table = make_patients(patient_count=20, visit_count=10)
    data = prepare_with_options(table.assign(y=table["patient_id"] + "x"))
    assert data.task.splits["test"].y.min() == 0
    assert "cannot be split by 'patient_id'" in " ".join(data.notes)


def test_few_positive_groups_occur_in_every_split_or_auc_is_rejected():
    table = make_features(400).assign(patient=np.arange(400) // 20)
    for seed in range(5):
        data = prepare_with_options(table.assign(y=table["patient"] < 3), group="patient", split_seed=seed)
        assert all(set(split.y) == {0, 1} for split in data.task.splits.values())
    with pytest.raises(ne.InputError, match="auc_error is undefined"):
        run_small_search(table.assign(y=table["patient"] < 1), group="patient", objectives="auc_error,params")


@pytest.mark.parametrize("is_classification", [True, False])
def test_interval_covers_the_error_of_correlated_groups(is_classification):
    rng, groups, is_covered = np.random.default_rng(0), np.arange(40).repeat(10), []
    for _ in range(400):
        residuals = (rng.normal(0, 0.96, 40)[groups] + rng.normal(0, 0.28, 400)) * 3
        predictions = np.eye(2)[(residuals > 0).astype(int)] if is_classification else residuals
        interval = compute_error_interval(predictions, np.zeros(400, int), groups)
        is_covered.append(interval["error_low"] < (0.5 if is_classification else 3) < interval["error_high"])
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.035)


def test_resumed_run_keeps_its_detected_split(tmp_path):
    options = {"evaluations": 1, "out": tmp_path}
    test_rows = run_small_search(table := make_patients(), **options).rows("test")
    assert_disjoint(table["patient_id"], [test_rows, ne.load(tmp_path).rows("train")])
    assert run_small_search(table, **options | {"evaluations": 2}).evaluations == 2
    with pytest.raises(ne.InputError, match="detected group was 'patient_id'"):
        run_small_search(table, group="none", **options)
    with pytest.raises(ne.InputError, match="different run"):
        run_small_search(pd.concat([table, table[:1]]), **options)


@pytest.mark.parametrize(("name", "target"), [("rare", "label"), ("targets", "walk,ratio")])
def test_stored_run_resumes_with_its_stored_split_and_metrics(name, target, tmp_path):
    """The rows have duplicates, a drifting date, a rare class and two units; format 1 handled none of them."""
    directory, table = (
        shutil.copytree(STORED_DIRECTORY / name, tmp_path / "run"),
        pd.read_csv(STORED_DIRECTORY / "rows.csv"),
    )
    options = {"target": target, "effort": 20, "limit": "params<100", "folds": 0, "quiet": True}
    run = ne.search(STORED_DIRECTORY / "rows.csv", out=directory, evaluations=4, **options)
    assert (run.evaluations, run.objectives.primary) == (4, "error")
    for row in run.get_front_rows():
        test = table.iloc[run.rows("test")]
        predictions, targets = run.pick(row["id"]).predict(test), test[target.split(",")].to_numpy().squeeze()
        expected = np.mean(predictions != targets) if name == "rare" else np.sqrt(np.mean((predictions - targets) ** 2))
        assert row["test_error"] == pytest.approx(expected, rel=1e-3)
    assert ne.report(directory, data=STORED_DIRECTORY / "rows.csv").exists()


def test_none_is_accepted_for_a_table_without_such_columns_and_for_images():
    settings = {"group": "none", "order_by": "none"}
    assert (
        prepare_with_options(make_orders_table(), **settings).digest == prepare_with_options(make_orders_table()).digest
    )
    assert (
        prepare_with_options(
            (np.random.default_rng(0).random((30, 6, 6)), np.arange(30) % 2), **settings
        ).task.row_count
        > 0
    )
