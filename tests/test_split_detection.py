"""Tests of time splits by periods, duplicates with a record key, concatenated files and the exported model's input."""

import json
import runpy
import sys

import numpy as np
import pandas as pd
import pytest
from support import run_small_search

import neuroevo as ne
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import StoredData, prepare_data
from neuroevo.data.splitter import SplitRecord

ROW_COUNT = 400
DAYS, WEEKS, MONTHS, QUARTERS = (
    pd.date_range("1900-01-01", periods=ROW_COUNT, freq=frequency) for frequency in ("3D", "7D", "MS", "QS")
)
TIME_COLUMNS = {
    "days": {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
    "months": {"YrSold": MONTHS.year, "MoSold": MONTHS.month},
    "month names": {"Year": MONTHS.year, "Month": MONTHS.month_name()},
    "quarters": {"year": QUARTERS.year, "quarter": "Q" + QUARTERS.quarter.astype(str)},
    "weeks": {name: WEEKS.isocalendar()[name].to_numpy(int) for name in ("year", "week")},
    "years": {"year": 1600 + np.arange(ROW_COUNT)},
    "1900Q1": {"period": QUARTERS.to_period("Q").strftime("%YQ%q")},
    "1900-Q1": {"period": QUARTERS.to_period("Q").strftime("%Y-Q%q")},
    "Q1 1900": {"period": QUARTERS.to_period("Q").strftime("Q%q %Y")},
    "1900-W01": {"period": WEEKS.strftime("%G-W%V")},
    "1900-01": {"period": MONTHS.strftime("%Y-%m")},
    "1900M01": {"period": MONTHS.strftime("%YM%m")},
}
RECORD_KEYS = {
    "date": pd.date_range("2020-01-01", periods=500, freq="7h").astype(str),
    "integer": 10_000 + np.random.default_rng(1).choice(10**6, 500, replace=False),
}


def make_dated_table(time_format, has_drift):
    x, noise = np.random.default_rng(0).normal(size=(2, ROW_COUNT))
    return pd.DataFrame({**TIME_COLUMNS[time_format], "x": x, "y": x + (noise.cumsum() if has_drift else noise)})


def make_repeated_table(key_kind, column_count=4):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(100, column_count))).add_prefix("x").assign(y=rng.choice(["a", "b"], 100))
    table = pd.concat([table] * 5, ignore_index=True)
    table.insert(0, "entry", RECORD_KEYS[key_kind])
    return table


def restore_data(table, data, record):
    stored = StoredData(DataConfig(), data.row_indices, data.preprocessing, record, standardizes_error=True)
    return prepare_data(table, None, DataConfig(), stored)


def assert_split_by_row_order(data):
    train, val, test = (data.row_indices[name] for name in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()


@pytest.mark.parametrize("time_format", TIME_COLUMNS)
def test_periods_give_time_split_only_if_target_drifts(time_format, tmp_path):
    make_dated_table(time_format, has_drift=True).to_csv(path := tmp_path / "walk.csv", index=False)
    data = prepare_data(path, None, DataConfig())
    assert data.split_record.automatic == {"order_by": ",".join(TIME_COLUMNS[time_format])}
    assert_split_by_row_order(data)
    restored = restore_data(path, data, data.split_record)
    assert (restored.digest, restored.split_record) == (data.digest, data.split_record)
    assert prepare_data(make_dated_table(time_format, has_drift=False), None, DataConfig()).split_record.automatic == {}


@pytest.mark.parametrize("time_format", [name for name in TIME_COLUMNS if "period" in TIME_COLUMNS[name]])
def test_order_by_accepts_period_column(time_format):
    table = make_dated_table(time_format, has_drift=False)
    assert_split_by_row_order(prepare_data(table, None, DataConfig(order_by="period")))
    table.loc[300, "period"] = "1950Q7"
    with pytest.raises(ne.InputError, match="row 301 has '1950Q7'"):
        prepare_data(table, None, DataConfig(order_by="period"))


@pytest.mark.parametrize("time_format", ["months", "quarters", "1900Q1"])
def test_seasonal_effect_keeps_random_split(time_format):
    table = make_dated_table(time_format, has_drift=False)
    table["y"] += 3 * np.sin(2 * np.pi * np.arange(ROW_COUNT) / (12 if time_format == "months" else 4))
    assert prepare_data(table, None, DataConfig()).split_record.automatic == {}


@pytest.mark.parametrize("column_count", [2, 6])
@pytest.mark.parametrize("key_kind", RECORD_KEYS)
def test_duplicates_with_unique_record_key_share_split(key_kind, column_count):
    data = prepare_data(make_repeated_table(key_kind, column_count), None, DataConfig())
    assert sum(len(set(indices % 100)) for indices in data.row_indices.values()) == 100
    assert len(set(data.task.training_groups)) == len(data.row_indices["train"]) / 5


def test_resumed_run_uses_only_its_stored_record_keys():
    data = prepare_data(table := make_repeated_table("date"), None, DataConfig())
    assert np.array_equal(restore_data(table, data, data.split_record).task.training_groups, data.task.training_groups)
    assert restore_data(table, data, SplitRecord()).task.training_groups is None


@pytest.mark.parametrize("key_kind", RECORD_KEYS)
def test_chance_matches_are_not_duplicates(key_kind):
    rng = np.random.default_rng(0)
    celsius = rng.normal(15, 5, 500).round(1)
    for columns in (
        {name: rng.choice(list("abcdef"), 500) for name in ("shop", "color", "size")},
        {"celsius": celsius},
        {"celsius": celsius, "fahrenheit": 1.8 * celsius + 32},
        {name: rng.random(500) * (np.arange(500) % 4 > 0) for name in ("a", "b", "c")},
    ):
        table = pd.DataFrame({"entry": RECORD_KEYS[key_kind], **columns, "y": rng.normal(size=500)})
        assert prepare_data(table, None, DataConfig()).task.training_groups is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("is_numeric", [True, False])
def test_concatenated_files_train_like_one_table(is_numeric, encoding, tmp_path):
    values = np.random.default_rng(0).choice([1.5, 2.5, 4] if is_numeric else ["red", "green", "blue"], (120, 5))
    table = pd.DataFrame(values, columns=["a", "b", "c", "d", "y"])
    table.to_csv(tmp_path / "one.csv", index=False)
    parts = (table[start : start + 40].to_csv(index=False).encode(encoding) for start in (0, 40, 80))
    (tmp_path / "three.csv").write_bytes(b"".join(parts))
    expected, actual = (prepare_data(tmp_path / name, None, DataConfig()) for name in ("one.csv", "three.csv"))
    assert (actual.digest, actual.preprocessing) == (expected.digest, expected.preprocessing)


def test_recurring_first_row_of_headerless_table_is_data(tmp_path):
    (path := tmp_path / "rows.csv").write_text("red,apple\ngreen,pear\nblue,plum\n" * 20)
    assert sum(map(len, prepare_data(path, None, DataConfig()).row_indices.values())) == 60


def test_exported_model_accepts_other_case_no_rows_and_repeated_header(tmp_path, monkeypatch, capsys):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "y"])
    model = run_small_search(table, evaluations=1, folds=0).pick()
    script, expected = str(model.export(tmp_path / "model") / "model.py"), list(model.predict(table))
    exported = runpy.run_path(script)["load"]()
    assert exported.predict(table.rename(columns=str.upper)) == pytest.approx(expected, abs=1e-5)
    assert exported.predict(table[:0]) == exported.predict([]) == []
    with pytest.raises(ValueError, match="lack the column 'a'"):
        exported.predict(table[["b"]])

    (path := tmp_path / "rows.csv").write_text(table[:1].to_csv(index=False) + table[1:].to_csv(index=False))
    assert list(model.predict(path)) == pytest.approx(expected, abs=1e-5)
    monkeypatch.setattr(sys, "argv", ["model.py", str(path)])
    capsys.readouterr()
    runpy.run_path(script, run_name="__main__")
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=1e-5)
