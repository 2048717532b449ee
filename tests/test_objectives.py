"""Metrics, latency, cross-validation and ensembles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics
from support import make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Trial, TrialResult
from neuroevo.data import metrics
from neuroevo.data.task import Split, SupervisedTask

TABLE = make_orders_table()


@given(st.integers(0, 1000))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    targets, weights = rng.permutation([0] * 20 + [1] * 6 + [2] * 3), rng.integers(1, 4, (29, 3))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    balanced_accuracy = sklearn_metrics.balanced_accuracy_score(targets, probabilities.argmax(axis=1))
    assert metrics.balanced_error(probabilities, targets) == pytest.approx(1 - balanced_accuracy)
    assert metrics.log_loss(probabilities, targets) == pytest.approx(sklearn_metrics.log_loss(targets, probabilities))
    assert metrics.auc_error(probabilities, targets) == pytest.approx(
        1 - sklearn_metrics.roc_auc_score(targets, probabilities, multi_class="ovr")
    )
    assert metrics.mae(probabilities[:, 0], targets) == pytest.approx(
        sklearn_metrics.mean_absolute_error(targets, probabilities[:, 0])
    )


def test_reported_metric_matches_saved_weights_in_target_units():
    table = TABLE.eval("y = 500 + 40 * size ** 2")
    run = run_small_search(table, objectives="mae,params")
    for row in run.get_front_rows():
        absolute_errors = np.abs(run.pick(row["id"]).predict(table) - table["y"].to_numpy())
        assert [absolute_errors[run.rows(split)].mean() for split in ("val", "test")] == pytest.approx(
            [row["val_mae"], row["test_mae"]], 1e-4
        )


def test_balanced_error_objective_recalls_the_rare_class():
    rng = np.random.default_rng(0)
    y = (rng.random(6000) < 0.03).astype(int)
    x = rng.normal(size=(6000, 2)) + y[:, None]
    run = run_small_search((x, y), objectives="balanced_error", evaluations=3, effort=100)
    assert sklearn_metrics.recall_score(y, run.pick().predict(x)) > 0.6


@pytest.mark.parametrize(("objective", "target"), [("mae", "grade"), ("auc_error", "size")])
def test_metric_of_another_task_is_rejected(objective, target):
    with pytest.raises(ne.InputError, match=f"{objective}' is for"):
        run_small_search(TABLE, target=target, objectives=objective)


@pytest.mark.parametrize("strategy", ["guided", "nsga3"])
def test_front_of_four_objectives_with_latency_is_non_dominated(strategy, small_mlp):
    names = ["val_log_loss", "val_auc_error", "latency", "params"]
    options = {"strategy": strategy, "encoding": small_mlp, "evaluations": 40, "parallel": 1}
    points = (
        run_small_search(TABLE, objectives="log-loss,auc_error,latency,params", **options).front()[names].to_numpy()
    )
    assert (points[:, 2] > 0).all()
    assert not ((points[:, None] <= points).all(axis=2) & (points[:, None] < points).any(axis=2)).any()


def test_folds_partition_the_training_rows_and_are_stratified():
    y = np.repeat([0, 1], [40, 10])
    task = SupervisedTask({"train": Split(np.arange(50)[:, None], y), "val": Split(np.zeros((1, 1)), y[:1])}, 2)
    folds = [task.create_fold(index, 5) for index in range(5)]
    assert sorted(np.concatenate([held_out for _, held_out in folds])) == list(range(50))
    for fold_task, held_out in folds:
        assert y[held_out].sum() == 2
        assert sorted([*fold_task.splits["train"].x[:, 0], *held_out]) == list(range(50))


@pytest.mark.slow
def test_cross_validation_removes_selection_bias_on_random_labels():
    rng = np.random.default_rng(1)
    data = rng.normal(size=(200, 4)), rng.integers(2, size=200)
    options = {"evaluations": 48, "effort": 20, "population": 12}
    holdout_front = run_small_search(data, folds=0, **options).front()
    cross_validated_front = run_small_search(data, **options).front()
    assert "cv_error" not in holdout_front
    assert holdout_front["val_error"].min() < 0.36
    networks = cross_validated_front[~cross_validated_front["architecture"].str.startswith("ensemble")]
    assert len(networks) > 0
    assert networks["cv_error"].between(0.38, 0.62).all()


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 5), st.none() | st.integers(0, 5)), max_size=20))
def test_incremental_front_equals_the_front_of_all_trials(results):
    objectives, all_trials, archive, front = ObjectiveSet(("error", "params")), [], [], []
    for trial_id, (params, error, cv_error) in enumerate(results):
        trial = Trial(trial_id, trial_id, {}, "", {"params": params})
        all_trials.append(
            CompletedTrial(trial, TrialResult(trial_id, {"error": error}, cross_validation_loss=cv_error))
        )
        front, archive = objectives.compute_archive([*archive, all_trials[-1]])
    assert front == objectives.compute_front(all_trials)


def test_regression_ensemble_averages_its_members():
    table = TABLE.eval("y = order_id % 97")  # Noise, so that all models have similar errors.
    run = run_small_search(table, task="regress", folds=0)
    ensemble = run.pick("ensemble")
    assert len(ensemble.members) > 1
    assert ensemble.predict(table) == pytest.approx(
        np.mean([m.predict(table) for m in ensemble.members], axis=0), abs=1e-3
    )
    assert ensemble.params == sum(parameter.numel() for parameter in ensemble.module.parameters())
    assert max(member.params for member in run.pick("ensemble", where="params<=500").members) <= 500


def test_classification_ensemble_averages_probabilities(orders_run):
    ensemble = orders_run.pick("ensemble")
    probabilities = sum(member.module(member.inputs(TABLE)).softmax(1) for member in ensemble.members)
    assert ensemble.predict(TABLE).tolist() == [ensemble.labels[index] for index in probabilities.argmax(1)]
