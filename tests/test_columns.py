"""Tests of labels, categories, missing values and times, in training and in every prediction path."""

import json
import runpy
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from support import run_small_search
from test_docs import read_example

import neuroevo as ne
from neuroevo.data.columns import TextColumn
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.readers import sources
from neuroevo.data.readers.raw import RawData
from neuroevo.data.readers.tables import ColumnHints

SEARCH_OPTIONS = {"evaluations": 4, "effort": 60, "folds": 0, "trainer": "adamw", "quiet": True}


def make_features(row_count=400):
    return np.random.default_rng(0).normal(size=(row_count, 3))


def make_table(**columns):
    return pd.DataFrame({"x": make_features(len(next(iter(columns.values()))))[:, 0], **columns})


@pytest.fixture
def prepare_csv(tmp_path):
    def write_and_prepare(table, **settings):
        table.to_csv(tmp_path / "table.csv", index=False)
        return prepare_data(tmp_path / "table.csv", None, DataConfig(**settings))

    return write_and_prepare


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (["1.1", "1.10", "2.3"], {}),
        (["3.10", "3.20", "3.9"], {"task": "classify"}),
        (["AS", "EU", "NA"], {}),
        (["APAC", "EMEA", "NA"], {}),
        (["Ca", "K", "Na"], {}),
        (["NA", "north", "null"], {"categorical": ["y"]}),
        (["NA", "north", "null"], {"na_values": []}),
        ([f"{code:04}" for code in range(101, 270, 7)], {}),
    ],
)
def test_labels_keep_their_spelling(prepare_csv, labels, settings):
    table = make_table(y=labels * 12)
    for data in (
        prepare_csv(table, **settings),
        prepare_data((table[["x"]], table["y"]), None, DataConfig(**settings))
        if "categorical" not in settings
        else prepare_data(table, None, DataConfig(**settings)),
    ):
        assert sum(map(len, data.row_indices.values())) == len(table)
        for split, indices in data.row_indices.items():
            decoded = [data.preprocessing.target.labels[code] for code in data.task.splits[split].y]
            assert decoded == table["y"][indices].tolist()


def test_missing_marker_among_text_labels_warns(prepare_csv):
    with pytest.warns(UserWarning, match="'NA' in 20 rows.*categorical"):
        assert prepare_csv(make_table(y=["yes", "no", "NA"] * 20)).preprocessing.target.labels == ["no", "yes"]


def test_integer_labels_of_a_file_stay_integers(prepare_csv):
    assert prepare_csv(make_table(y=["10", "20", "?"] * 20)).preprocessing.target.labels == [10, 20]
    data = prepare_data(make_table(y=pd.Categorical(["1", "2"] * 20)), None, DataConfig())
    assert data.preprocessing.target.labels == ["1", "2"]


def test_predict_preserves_string_labels_that_contain_only_digits():
    table = pd.DataFrame(make_features(), columns=["a", "b", "c"])
    table["label"] = np.where(table["a"] + table["b"] > 0, "10", "20")
    predictions = ne.search(table, target="label", **SEARCH_OPTIONS).pick().predict(table)
    assert set(predictions.tolist()) == {"10", "20"}


def test_predict_ignores_column_that_is_constant_up_to_rounding_error():
    """Column 2 contains 0.3 and 0.1 + 0.2, which differ by one unit in the last place."""
    x = make_features()
    y = x[:, 0] + x[:, 1]
    x[:, 2] = np.where(x[:, 2] > 0, 0.3, 0.1 + 0.2)
    model = ne.search((x, y), **SEARCH_OPTIONS).pick()
    float32_round_trip = x.astype(np.float32).astype(np.float64)
    assert np.abs(model.predict(float32_round_trip) - model.predict(x)).max() < 0.01


@pytest.mark.parametrize("other", [np.nan, 5.0])
def test_rounding_error_does_not_determine_the_scale(other):
    table = make_table(a=[0.3, 0.1 + 0.2] * 45 + [other] * 10, y=make_features(100)[:, 1])
    inputs = prepare_data(table, None, DataConfig()).preprocessing.inputs
    rounded = table.assign(a=table["a"].astype(np.float32))
    np.testing.assert_allclose(inputs.encode(RawData(rounded)), inputs.encode(RawData(table)), atol=1e-5)


@pytest.mark.parametrize("code", [-999, -200, 9999])
def test_sentinel_is_reported_and_can_be_declared_missing(prepare_csv, code):
    table = make_table(y=np.where(np.arange(100) < 7, code, make_features(100)[:, 1] + 20))
    with pytest.warns(UserWarning, match=f"{code} in 7 rows"):
        prepare_csv(table)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for data in (
            prepare_csv(table, na_values=[code]),
            prepare_data((table[["x"]].to_numpy(), table["y"].to_numpy()), None, DataConfig(na_values=[code])),
        ):
            assert sorted(np.concatenate(list(data.row_indices.values()))) == list(range(7, 100))
        prepare_csv(table.assign(y=table["y"].mask(table["y"] == code, 0)))


def test_every_repeated_category_has_an_input(prepare_csv):
    shops = np.random.default_rng(0).integers(0, 200, 4000)
    data = prepare_csv(make_table(shop=[f"shop{index:03}" for index in shops], y=shops + 0.5))
    np.testing.assert_array_equal(data.task.splits["test"].x[:, 1:], np.eye(200)[shops[data.row_indices["test"]]])


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("zip", [44496, 50811, 97913], {}),
        ("store", [3, 14, 15], {"categorical": [1]}),
        ("version", ["1.1", "1.10", "2.0"], {"categorical": ["version"]}),
    ],
)
def test_numeric_codes_are_categories(prepare_csv, name, values, settings):
    table = make_table(**{name: values * 20}, y=make_features(60)[:, 1])
    inputs = prepare_csv(table, **settings).preprocessing.inputs
    assert inputs.columns[1].levels == sorted(str(value).removesuffix(".0") for value in values)
    assert sorted(inputs.columns[1].parse_cells(table[name].head(3))) == [0, 1, 2]


@pytest.mark.parametrize("time_format", ["%H:%M", "%H:00:00", "%I:%M %p"])
def test_time_of_day_is_read_as_hours(prepare_csv, time_format):
    times = pd.date_range("2024-01-01", periods=60, freq="47min").strftime(time_format)
    column = prepare_csv(make_table(at=times, y=[0, 1] * 30)).preprocessing.inputs.columns[1]
    np.testing.assert_allclose(
        column.parse_cells(pd.Series(["8:30:00", "12:15 AM", "1:00 pm", None])), [8.5, 0.25, 13, np.nan]
    )


@pytest.mark.parametrize("far_date", ["9999-12-31", "0001-01-01", "9999-12-31 00:00:00.0000000"])
def test_far_dates_are_finite(prepare_csv, far_date):
    dates = [far_date] * 9 + pd.date_range("2020-01-01", periods=51).strftime("%Y-%m-%d").tolist()
    data = prepare_csv(make_table(day=dates, y=[0, 1] * 30))
    expected_days = np.datetime64(far_date[:10]).astype(int)
    assert data.preprocessing.inputs.columns[1].parse_cells(pd.Series([far_date]))[0] == expected_days
    assert np.isfinite(data.task.splits["train"].x).all()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\n,\n1,2\n\n,\n3,4\n,\n", [None, 1, None, 3, None]),
        ("a\tb\n\t\n1\t2\n", [None, 1]),
        ("a,b\n-,-\n1,2\n3,4\n", ["-", "1", "3"]),
        ("a,b\n,\n", [None]),
        ('a\n1\n\n""\n4\n\n', [1, None, None, 4]),
        ("a,b\nred,1\nblue,2\nNew York,\n", ["red", "blue", "New York"]),
        ("a,b,y\none two three four,,\nred,,\n", ["one two three four", "red"]),
        ("a,b\nAB,red\n1,blue\n2,green\n", ["AB", "1", "2"]),
    ],
)
def test_prediction_reader_returns_every_row(tmp_path, content, expected):
    (tmp_path / "new.csv").write_text(content)
    column_values = next(sources.iterate_batches(tmp_path / "new.csv", ColumnHints(["a", "b", "y"]))).x["a"]
    assert [None if pd.isna(cell) else cell for cell in column_values] == expected


def test_stored_text_column_distinguishes_missing_from_level_none():
    column = TextColumn.parse({"name": "garage", "levels": ["attached", "detached", "none"]})
    assert column.parse_cells(pd.Series([None, "None"])).tolist() == [-1, 2]


def test_every_prediction_path_applies_reader_settings_and_returns_each_row(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = make_table(
        garáž=["None", "Přístavba", "Detached"] * 40, store=[7, 8, 9, -999] * 30, at=["9:30", "1:00 PM"] * 60
    )
    table.loc[:9, "x"] = -999
    table = table.assign(
        day=["9999-12-31", *pd.date_range("2020-01-01", periods=119).astype(str)], y=make_features(120)[:, 1]
    )
    table.to_csv("train.csv", index=False, encoding="cp1250")
    settings = {"na_values": [-999, "void", "2020-01-05"], "categorical": ["store"], "text_encoding": "cp1250"}
    model = run_small_search("train.csv", evaluations=1, folds=0, **settings).pick()
    content = "x,garáž,store,at,day\n-999,None,-999,8:30:00,2020-01-05\n,,,,\n"
    content += "2,Přístavba,8,1:15 PM,9999-12-31\nvoid,None,7,,2020-02-01\n"
    (path := tmp_path / "new.csv").write_bytes(content.encode("cp1250"))
    (tmp_path / "utf8.csv").write_bytes(content.encode())
    declared = {"x": [None, None, 2, None], "garáž": ["None", "None", "Přístavba", "None"], "store": [None, None, 8, 7]}
    declared |= {"at": [8.5, None, 13.25, None], "day": [None, None, "9999-12-31", "2020-02-01"]}
    expected = model.predict(pd.DataFrame(declared))
    assert len(set(expected)) == 4

    monkeypatch.setattr(sys, "argv", ["model.py", str(path)])
    capsys.readouterr()
    runpy.run_path(str(model.export("model") / "model.py"), run_name="__main__")
    results = [json.loads(capsys.readouterr().out), ne.load_export(model.export("titanic.onnx")).predict(path)]
    results += [model.predict(source) for source in (path, "utf8.csv", pd.read_csv("utf8.csv"))]
    # The ONNX graph takes hours, and seconds since 1970.
    seconds = np.array(["2020-01-05", "9999-12-31", "2020-02-01"], "datetime64[s]").astype(int)
    raw = pd.read_csv("utf8.csv", dtype=str, keep_default_na=False).replace("void", "")
    raw.assign(at=declared["at"], day=np.insert(seconds.astype(float), 1, np.nan)).to_csv("titanic.csv", index=False)
    exec(read_example("export.md", "python"), namespace := {})
    for result in (*results, namespace["labels"]):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_prediction_reads_the_training_sheet(tmp_path):
    table = make_table(y=[0, 1] * 30)
    with pd.ExcelWriter(path := tmp_path / "table.xlsx", engine="openpyxl") as workbook:
        table.head(40).to_excel(workbook, sheet_name="clean", index=False)
        table.to_excel(workbook, sheet_name="raw", index=False)
    table.head(3).to_excel(tmp_path / "new.xlsx", index=False, engine="openpyxl")
    model = run_small_search(path, sheet="clean", evaluations=1, folds=0).pick()
    assert [len(model.predict(source)) for source in (path, tmp_path / "new.xlsx")] == [40, 3]
