"""Tests that samples keep the format and distribution of each column type, and that copies are detected."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import neuroevo as ne
from neuroevo.generative.codec import TableCodec
from neuroevo.generative.metrics import compute_sample_metrics
from neuroevo.generative.problem import summarize_metrics

ROW_COUNT = 600


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    amounts = rng.lognormal(3, 0.5, ROW_COUNT).round(2)
    amounts[::100] = 1e7
    dates = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, ROW_COUNT), "D")
    return pd.DataFrame(
        {
            "price": rng.normal(size=ROW_COUNT).round(2).astype(np.float32),
            "balance": np.where(rng.random(ROW_COUNT) < 0.7, 0, rng.normal(0, 500, ROW_COUNT)).round(2),
            "amount": amounts,
            "order_date": dates.strftime("%Y%m%d").astype(int),
            "duration": pd.to_timedelta(rng.integers(1, 999, ROW_COUNT), "min"),
        }
    )


def train_generator(data, **options):
    return ne.gan(data, **{"evaluations": 2, "effort": 3, "critic_width": 8, "quiet": True} | options)


@pytest.fixture(scope="module")
def samples(table):
    return train_generator(table).pick().sample(2000, seed=0)


def test_sample_preserves_decimal_count_of_float32_column(samples):
    assert samples["price"].equals(samples["price"].round(2))


def test_sample_preserves_point_mass_at_zero(samples):
    assert (samples["balance"] == 0).mean() == pytest.approx(0.7, abs=0.07)


def test_sample_preserves_quartiles_of_column_with_outliers(table, samples):
    quartiles = [rows["amount"].quantile([0.25, 0.5, 0.75]).tolist() for rows in (samples, table)]
    assert quartiles[0] == pytest.approx(quartiles[1], rel=0.2)


def test_sample_produces_valid_dates_for_yyyymmdd_integers(samples):
    assert pd.to_datetime(samples["order_date"].astype(str), format="%Y%m%d", errors="coerce").notna().all()


def test_sample_preserves_timedelta_dtype(table, samples):
    assert samples["duration"].dtype == table["duration"].dtype
    assert samples["duration"].equals(samples["duration"].dt.round("min"))


@pytest.mark.parametrize("names", [["2021", "2022", "2023"], ["0", "1", "2"]])
def test_sample_returns_dataframe_when_column_names_are_digits(names):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=names)
    assert train_generator(table).pick().sample(5).columns.tolist() == names


def create_columns():
    rng = np.random.default_rng(0)
    dates = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900 * 24, 200), "h"))
    numbers, index = pd.Series(rng.normal(50, 9, 200).round(1)), np.arange(200)
    return {
        "yyyymm": dates.dt.strftime("%Y%m").astype(int),
        "yyyymmddhh": dates.dt.strftime("%Y%m%d%H").astype(int),
        "yyyymmdd with sentinel and missing values": dates.dt.strftime("%Y%m%d")
        .astype(float)
        .mask(index < 2, 99991231)
        .mask(index > 190),
        "two point masses and missing values": numbers.mask(index < 40, 100).mask(index > 150, -1).mask(index == 99),
        "date with point mass": dates.dt.floor("D").mask(index < 50, pd.Timestamp("1900-01-01")),
        "six decimals": pd.Series(rng.normal(0, 0.001, 200).round(6)),
        "few durations": pd.Series(pd.to_timedelta(rng.choice([5, 10, 30], 200), "min")),
        "durations with missing values": pd.Series(pd.to_timedelta(rng.integers(1, 9999, 200), "s")).mask(index < 9),
    }


@pytest.mark.parametrize("name", create_columns())
def test_codec_round_trip_is_exact(name):
    table = pd.DataFrame({"value": create_columns()[name]})
    codec = TableCodec.parse(json.loads(TableCodec.fit(table, table, [], None).model_dump_json()))
    rows = codec.encode(table)
    decoded = codec.decode(rows)
    assert decoded["value"].isna().equals(table["value"].isna())
    assert decoded["value"].dropna().tolist() == table["value"].dropna().tolist()
    if codec.columns[0].kind == "amount":
        rows[:, 0] += np.random.default_rng(0).normal(0, 0.3, len(rows))
        np.testing.assert_allclose(codec.quantize_rows(rows), codec.encode(codec.decode(rows)), atol=1e-5)


def test_codec_preserves_decimals_of_float32_categories():
    table = pd.DataFrame({"dose": np.tile(np.float32([0.1, 0.2, 0.7]), 20)})
    codec = TableCodec.fit(table, table, [], None)
    assert set(codec.decode(codec.encode(table))["dose"]) == {0.1, 0.2, 0.7}


@pytest.mark.parametrize(("level_count", "training_count"), [(1000, 500), (10, 500), (1000, 30_000)])
def test_copied_separates_copies_from_new_rows(level_count, training_count):
    """With 10 levels in 3 columns, about 40% of new rows equal a training row."""
    rows = torch.tensor(np.random.default_rng(0).integers(level_count, size=(training_count + 1000, 3))) / level_count
    training, held_out, new_rows = rows.split([training_count, 500, 500])
    assert compute_sample_metrics(training[-500:], held_out, training)["copied"] == 1
    assert compute_sample_metrics(new_rows, held_out, training)["copied"] < 0.15


def test_copied_detects_copies_when_every_row_is_repeated():
    training = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)).repeat(4, 1)
    scores = compute_sample_metrics(training, training[:50], training)
    assert scores["copied"] == 1
    assert "100% of held-out rows equal one too" in summarize_metrics(scores, None)


def test_stored_generator_resumes_with_its_codec(tmp_path, table):
    """The stored codec lacks the point mass that fitting finds, so its rows have fewer values."""
    old_table_codec = TableCodec.fit(table, table, [], None)
    columns = [column.model_copy(update={"point_masses": []}) for column in old_table_codec.columns]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TableCodec, "fit", lambda *_: old_table_codec.model_copy(update={"columns": columns}))
        train_generator(table, out=tmp_path)
    run = train_generator(table, out=tmp_path, evaluations=4)
    assert run.evaluations == 4
    assert run.trials()["failure"].isna().all()
    assert run.pick(run.front()["id"].max()).sample(3).shape == (3, 5)
