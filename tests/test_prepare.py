"""Tests of target selection, hold-out sampling and preprocessing in `prepare_data`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_orders_table

from neuroevo import InputError
from neuroevo.data.config import DataConfig
from neuroevo.data.prepare import prepare_data
from neuroevo.data.preprocessing import Preprocessing
from neuroevo.data.readers.raw import RawData
from neuroevo.data.splits import hold_out_stratified

TABLE = make_orders_table()
RNG = np.random.default_rng(0)


def prepare_with_options(source=TABLE, test=None, **settings):
    return prepare_data(source, test, DataConfig(**settings))


def test_notes_describe_splits_target_and_dropped_columns():
    notes = " ".join(prepare_with_options(TABLE.assign(name=[f"n{i}" for i in range(240)]), target="GRADE").notes)
    for expected_text in (
        "240 rows",
        "168 training",
        "'grade'",
        "3 classes",
        "'order_id': an identifier",
        "'shop': constant",
    ):
        assert expected_text in notes
    assert "'name': an identifier or free text" in notes


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.floats(0.05, 0.45), st.integers(0, 99))
def test_stratified_hold_out_is_proportional_and_keeps_a_training_row_per_class(sizes, fraction, seed):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    count = round(fraction * len(strata))
    held_out_counts = np.bincount(
        strata[hold_out_stratified(strata, count, np.random.default_rng(seed))], minlength=len(sizes)
    )
    assert (np.abs(held_out_counts - np.array(sizes) * count / len(strata)) <= 1).all()
    assert (held_out_counts < sizes).all()


def test_splits_partition_the_rows_and_follow_the_split_seed():
    first, repeated, other = (prepare_with_options(split_seed=seed).row_indices for seed in (0, 0, 1))
    assert sorted(np.concatenate(list(first.values()))) == list(range(240))
    assert first["test"].tolist() == repeated["test"].tolist() != other["test"].tolist()
    assert "test" not in prepare_with_options(test="none").row_indices


def test_preprocessing_is_fitted_on_training_rows_only():
    original = prepare_with_options()
    modified_table = TABLE.copy()
    modified_table.loc[
        np.concatenate([original.row_indices["val"], original.row_indices["test"]]), ["size", "colour"]
    ] = [
        1e6,
        "pink",
    ]
    assert prepare_with_options(modified_table).preprocessing == original.preprocessing


def test_standardization_matches_scikit_learn():
    from sklearn.preprocessing import StandardScaler

    x = RNG.normal(3, 7, (200, 4))
    data = prepare_with_options((x, x.sum(axis=1)))
    expected = StandardScaler().fit(x[data.row_indices["train"]]).transform(x[data.row_indices["test"]])
    np.testing.assert_allclose(data.task.splits["test"].x, expected, atol=1e-5)


def test_outliers_do_not_compress_the_interquartile_range():
    x = RNG.normal(size=200)
    x[::40] = 1e12
    inputs = prepare_with_options((x, RNG.normal(size=200))).task.splits["train"].x
    assert np.subtract(*np.percentile(inputs, [75, 25])) > 0.1


def test_preprocessing_round_trips_through_json_and_matches_columns_by_name():
    data = prepare_with_options()
    inputs = Preprocessing.model_validate_json(data.preprocessing.model_dump_json()).inputs
    rows = TABLE.iloc[data.row_indices["test"], ::-1].rename(columns=str.upper).assign(extra=1)
    np.testing.assert_array_equal(inputs.encode(RawData(rows)), data.task.splits["test"].x)
    with pytest.raises(InputError, match="lack the column 'size'"):
        inputs.encode(RawData(TABLE.drop(columns="size")))


@pytest.mark.parametrize(
    "labels", [[3, 7, 20], ["no", "yes"], [True, False], ["007", "7a"], ["a", "A"], ["None", "Mild"], [0.0, 1.0]]
)
def test_labels_round_trip_unchanged(labels):
    y = pd.Series(labels * 30)
    target = prepare_with_options(pd.DataFrame({"x": RNG.normal(size=len(y)), "y": y})).preprocessing.target
    assert [target.labels[index] for index in target.encode(y)] == y.tolist()


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (RNG.normal(size=600), "regress"),
        (RNG.poisson(30, 600), "regress"),
        (RNG.integers(3, 9, 600), "classify"),
        (np.arange(600) % 26, "classify"),
    ],
)
def test_task_kind_is_inferred_from_the_target(y, task):
    assert prepare_with_options(pd.DataFrame({"x": RNG.normal(size=600), "y": y})).preprocessing.target.task == task


def test_npz_splits_are_preserved(tmp_path):
    sizes = {"train": 40, "val": 7, "test": 9}
    arrays = {f"{v}_{split}": RNG.normal(size=size) for split, size in sizes.items() for v in "xy"}
    np.savez(tmp_path / "data.npz", **arrays)
    assert {
        name: len(split) for name, split in prepare_with_options(tmp_path / "data.npz").task.splits.items()
    } == sizes


def test_explicit_test_table_is_used_and_unlabeled_rows_are_excluded():
    data = prepare_with_options(
        TABLE.assign(grade=TABLE["grade"].mask(TABLE.index < 10)), test=make_orders_table(50, seed=1)
    )
    assert len(data.task.splits["test"]) == 50
    assert data.task.splits["test"].y.min() == 0
    assert "Excluded 10 rows that have no target." in data.notes


def test_npz_with_pickled_objects_is_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([{}] * 20), y=np.arange(20))
    with pytest.raises(InputError, match="pickle"):
        prepare_with_options(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("nowhere.csv", {}, "no file or directory 'nowhere.csv'"),
        ("example:digitz", {}, "Did you mean 'digits'"),
        (TABLE, {"target": "grad"}, "Did you mean 'grade'"),
        (TABLE, {"target": 7}, "Unknown target column"),
        (TABLE, {"target": "shop"}, "single class"),
        (TABLE, {"target": "colour", "task": "regress"}, "holds the numbers to predict"),
        (TABLE, {"ignore": ["grade"]}, "both the target and ignored"),
        (TABLE[["shop", "grade"]], {}, "no column to learn from"),
        (TABLE.head(5), {}, "at least 10"),
        ((np.zeros((20, 2)), np.zeros(19)), {}, "20 inputs"),
        ((np.broadcast_to(np.uint8(0), (10**6, 64, 64)), np.zeros(10**6)), {}, "the limit is"),
    ],
)
def test_invalid_input_raises_error_with_cause(source, settings, message):
    with pytest.raises(InputError, match=message):
        prepare_with_options(source, **settings)


def encode_new_values(column, new_values):
    """Fit the preprocessing on `column`, and return the network inputs for `new_values`."""
    inputs = prepare_with_options(pd.DataFrame({"a": column, "y": RNG.normal(size=len(column))})).preprocessing.inputs
    return inputs.encode(RawData(pd.DataFrame({"a": new_values})))


def test_date_after_the_training_range_gives_bounded_inputs():
    inputs = encode_new_values(pd.date_range("2020-01-01", periods=480, freq="h"), pd.to_datetime(["2020-06-10"]))
    assert np.abs(inputs).max() < 2


def test_day_first_is_fixed_by_training_data():
    with pytest.raises(InputError, match="day first"):
        encode_new_values(pd.date_range("2020-01-01", periods=90).strftime("%d/%m/%Y"), ["03/04/2020", "04/13/2020"])


def test_boolean_spellings_are_equivalent():
    assert encode_new_values([True, False] * 20, ["1", "0", "yes", "FALSE"])[:, 0].tolist() == [-1, 1, -1, 1]


@pytest.mark.parametrize("column", [pd.Categorical([10, 20, 30] * 20), ["02134", "10001", "94110"] * 20])
def test_categorical_and_zero_padded_codes_are_one_hot_encoded(column):
    assert encode_new_values(column, column[:3]).tolist() == np.eye(3).tolist()


def test_column_type_does_not_depend_on_the_split():
    table = pd.DataFrame({"rooms": ["5+"] + ["1", "2", "3"] * 10, "y": RNG.normal(size=31)})
    assert {
        prepare_with_options(table, split_seed=seed).preprocessing.inputs.columns[0].kind for seed in range(12)
    } == {"text"}


def test_categorical_labels_are_not_normalized():
    labels = ["1.1", "1.10", "na"]
    assert (
        prepare_with_options(
            (RNG.normal(size=30), pd.Series(labels * 10, dtype="category"))
        ).preprocessing.target.labels
        == labels
    )


def test_integer_target_matches_name_before_index_and_nested_column_is_accepted():
    table = pd.DataFrame(RNG.normal(size=(30, 3)), columns=[1, 2, 3]).assign(lists=[[1]] * 30)
    assert prepare_with_options(table, target=1).preprocessing.target.name == "1"


def test_irrelevant_columns_are_damped_only_if_others_are_significant():
    x = np.random.default_rng(0).normal(size=(600, 300))
    stds = prepare_with_options((x, x[:, 0] + x[:, 1])).task.splits["train"].x.std(axis=0)
    assert stds[:2] == pytest.approx(1, abs=0.01)
    assert np.median(stds) == pytest.approx(0.1, abs=0.01)
    for y, settings in ((x[:, 0] * x[:, 1] > 0, {}), (x[:, 0] + x[:, 1], {"damp": False})):
        assert prepare_with_options((x, y), **settings).task.splits["train"].x.std(axis=0) == pytest.approx(1, abs=0.01)
