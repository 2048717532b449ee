"""Tests of the default metrics, and of the checks for an untrained front or one that does not beat a constant."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from support import make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.data.task import Split, SupervisedTask
from neuroevo.kernels.device_data import DeviceData
from neuroevo.problems.diagnostics import compute_diagnostics


def test_imbalanced_classes_default_to_balanced_error():
    rng = np.random.default_rng(0)
    y = (rng.random(4000) < 0.02).astype(int)
    x = rng.normal(size=(4000, 2)) + y[:, None]
    run = run_small_search((x, y), evaluations=2, effort=60)
    assert run.objectives.objectives == ("balanced_error", "params")
    assert balanced_accuracy_score(y, run.pick().predict(x)) > 0.7
    with pytest.warns(UserWarning, match="better than a constant.*balanced_error"):
        assert run_small_search((x, y), evaluations=1, effort=60, objectives="error").objectives.primary == "error"


def test_multi_target_error_is_invariant_to_target_units():
    x = np.random.default_rng(0).normal(size=(200, 2))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "price": x[:, 0] ** 2, "ratio": np.sin(x[:, 1])})
    fronts = [
        run_small_search(table.assign(price=table["price"] * unit), target="price,ratio", evaluations=3).front()
        for unit in (1, 2**20)
    ]
    for name, factor in (("val_error", 1), ("test_rmse_ratio", 1), ("test_rmse_price", 2**20)):
        assert fronts[1][name].tolist() == pytest.approx((factor * fronts[0][name]).tolist(), rel=1e-4)


def test_untrained_front_is_an_error_until_resumed_and_trained(orders_csv, command, tmp_path):
    arguments = ("search", orders_csv, "--workers", 0, "--out", tmp_path, "--set", "effort=40")
    for _ in range(2):
        assert "The front is untrained" in command(*arguments, "--time", "0.001s", status=3).err
    assert "The front is untrained" in ne.report(tmp_path).read_text()
    command(*arguments, "--evaluations", ne.load(tmp_path).evaluations + 1)
    with pytest.raises(ne.NoCandidateError, match="untrained"):
        ne.search(orders_csv, time=0.001, quiet=True)


def test_warns_only_if_front_does_not_beat_constant_baseline():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="better than a constant.*the mean"):
        run_small_search((rng.normal(size=(300, 3)), rng.normal(size=300)), evaluations=2, effort=40)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run_small_search(make_orders_table(), evaluations=2, effort=40)


def test_recurrent_network_diagnostics_disable_cudnn():
    class RecurrentModule(torch.nn.GRU):
        def forward(self, x):
            cudnn_states.append(torch.backends.cudnn.enabled)
            return super().forward(x[:, :, None])[0][:, -1]

    cudnn_states, x = [], np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    task = SupervisedTask({"train": (split := Split(x, np.zeros(20))), "test": split}, 0, column_widths=(1, 1, 1))
    inputs = DeviceData(x, task.normalization, torch.device("cpu"))
    diagnostics = compute_diagnostics(RecurrentModule(1, 1, batch_first=True), inputs, np.ones(20), task, "test")
    assert (cudnn_states, torch.backends.cudnn.enabled) == ([False], True)
    assert sum(fraction for _, fraction in diagnostics["dependence"]) == pytest.approx(1, abs=1e-3)
