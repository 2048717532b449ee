"""Tests of explicit group and time splits, target leakage detection and multi-target regression."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data

TABLE = make_orders_table()


@given(st.integers(3, 60), st.integers(0, 99))
def test_no_group_is_in_two_splits_or_folds(group_count, seed):
    groups = np.r_[np.arange(group_count), np.random.default_rng(seed).zipf(1.5, 240 - group_count) % group_count]
    table = TABLE[["size", "grade"]].assign(patient=groups)
    data = prepare_data(table, None, DataConfig(target="size", group="patient", split_seed=seed))
    assert sum(len(set(groups[rows])) for rows in data.row_indices.values()) == group_count
    assert data.preprocessing.inputs.dropped["patient"] == "the group"
    if data.task.can_cross_validate(3):
        training_groups = groups[data.row_indices["train"]]
        assert sum(len(set(training_groups[data.task.create_fold(fold, 3)[1]])) for fold in range(3)) == len(
            set(training_groups)
        )


def test_order_by_holds_out_strictly_later_rows():
    table = TABLE.assign(day=(days := pd.to_datetime(TABLE["day"])).dt.strftime("%d %b %Y"))
    run = run_small_search(table, order_by="day", evaluations=2)
    train, val, test = (days[run.rows(split)] for split in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()
    assert len(test) == pytest.approx(36, abs=2)
    assert "cross-validation" not in set(run.trials()["purpose"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "shop"}, "3 different values"),
        ({"group": "grade"}, "both the target and the group"),
        ({"order_by": "weight"}, "has no 'weight'"),
        ({"order_by": "colour"}, "numbers or dates"),
        ({"target": "size,grade", "task": "classify"}, "only regression"),
    ],
)
def test_invalid_split_options_raise_error_with_cause(options, message):
    with pytest.raises(ne.InputError, match=message):
        prepare_data(TABLE, None, DataConfig(**options))


def test_only_columns_that_determine_the_target_are_reported_as_leaks():
    noise = np.random.default_rng(0).random(240)
    table = TABLE.assign(band=TABLE["grade"].map({3: "low", 7: "mid", 20: "top"}), fee=TABLE["grade"] + noise)
    with pytest.warns(UserWarning, match="from 'band', 'fee' alone"):
        run_small_search(table, target="grade", evaluations=1, folds=0)
    assert prepare_data(TABLE.assign(feet=TABLE["size"] * 3.28), None, DataConfig(target="size")).leaky_columns == [
        "feet"
    ]
    for source in (TABLE, TABLE.sort_values("grade"), "example:iris", "example:breast_cancer", "example:diabetes"):
        assert prepare_data(source, None, DataConfig()).leaky_columns == []


@pytest.mark.parametrize("trainer", ["auto", "levenberg-marquardt"])
@pytest.mark.parametrize("norm", ["none", "layer"])
def test_multi_target_predictions_are_in_original_units(trainer, norm):
    x = np.random.default_rng(0).normal(size=(200, 2))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "sum": x.sum(1) + 100, "gap": 30 * (x[:, 0] - x[:, 1])})
    steps = 300 if trainer == "auto" else 10
    stages = [
        {"kind": "network", "layers": [8], "norm": norm, "rate": 0.05},
        {"kind": "train", "method": trainer, "steps": steps},
    ]
    run = ne.run({"stage": stages}, table, target="sum,gap", evaluations=1, quiet=True)
    test, model = table.iloc[run.rows("test")], run.pick()
    residuals = model.predict(test) - test[["sum", "gap"]].to_numpy()
    errors, stds = np.sqrt((residuals**2).mean(axis=0)), table.iloc[run.rows("train"), 2:].std(ddof=0)
    assert np.sqrt(((errors / stds) ** 2).mean()) == pytest.approx(model.test_error, rel=1e-3)
    row = run.front().set_index("id").loc[model.id]
    assert [row["test_rmse_sum"], row["test_rmse_gap"]] == pytest.approx(errors, rel=1e-3)
    assert row["test_error_low"] < row["test_error"] < row["test_error_high"]
    assert (residuals.std(axis=0) < [0.4, 12]).all()
    assert list(next(model.iterate_output_columns(test))) == ["prediction_sum", "prediction_gap"]
