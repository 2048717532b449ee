"""The engine's contract for the pipelines whose methods have their own trainers, and federated averaging."""

import copy

import numpy as np
import pytest
import torch
from support import get_reproducible_results, make_bar_images, make_orders_table
from test_contract import SimulatedKill, kill_after_events
from torch import nn

import neuroevo as ne
from neuroevo.core.registry import find_bundled_files, read_toml
from neuroevo.methods.federated.averaging import partition_rows, run_round, sparsify_dense_layers
from neuroevo.stages import refinement

TABLE = make_orders_table()
SMALL_SETTINGS_BY_ENCODING = {
    "elm": {"genes": {"units": {"min": 4, "max": 24}, "activation": ["tanh", "similarity"], "C": [1.0]}},
    "pnn": {},
    "lsm": {"genes": {"neurons": [40]}},
    "federated": {"trainer": {"method": "federated-sparse", "rounds": 2, "clients": 4, "iid": False}},
    "snn": {"generations": 4, "stage.1.population": 8, "stage.1.keep": 2, "count": 1},
    "neat": {"generations": 4, "stage.1.population": 12, "stage.1.add_node": 0.6, "count": 1},
}
LOCAL_OPTIMIZER_SETTINGS = {
    name: {"layers": [4], "steps": 6, "count": 1} for name in ("ekf", "ekf-decoupled", "ukf", "enkf", "eki", "rso")
}
SETTINGS_BY_PIPELINE = LOCAL_OPTIMIZER_SETTINGS | {
    name: SMALL_SETTINGS_BY_ENCODING[encoding]
    for name in find_bundled_files("pipeline")
    if (encoding := read_toml("pipeline", name)["stage"][0].get("encoding")) in SMALL_SETTINGS_BY_ENCODING
}
for pipeline_name in ("elm-swarm", "pnn-evolved"):
    SETTINGS_BY_PIPELINE[pipeline_name] = SETTINGS_BY_PIPELINE[pipeline_name] | {
        "trainer": {"method": pipeline_name, "generations": 2, "population": 4}
    }


def run_small_pipeline(name, data=TABLE, **options):
    evaluations = 1000 if "generations" in SETTINGS_BY_PIPELINE[name] else 4
    return ne.run(
        name,
        data,
        **{"evaluations": evaluations, "parallel": 2, "quiet": True, "set": SETTINGS_BY_PIPELINE[name]} | options,
    )


@pytest.mark.parametrize("name", SETTINGS_BY_PIPELINE)
@pytest.mark.slow
def test_resumed_run_is_reproducible_and_reports_its_models_errors(name, client, tmp_path, monkeypatch):
    monkeypatch.setattr(refinement, "_CHECKPOINT_INTERVAL_SECONDS", 2e-3)  # So that methods pause.
    uninterrupted = run_small_pipeline(name)
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        kill_after_events(patch, 6)
        run_small_pipeline(name, out=tmp_path)
    assert get_reproducible_results(run_small_pipeline(name, out=tmp_path, client=client)) == get_reproducible_results(
        uninterrupted
    )
    assert uninterrupted.trials()["failure"].isna().all()
    assert f"--pick {uninterrupted.pick().id} " in ne.report(uninterrupted).read_text()
    for row in uninterrupted.get_front_rows():
        model = uninterrupted.pick(row["id"])
        is_misclassified = model.predict(TABLE) != TABLE["grade"].to_numpy()
        assert (
            is_misclassified[uninterrupted.rows("val")].mean(),
            is_misclassified[uninterrupted.rows("test")].mean(),
        ) == (
            row["val_error"],
            row["test_error"],
        )
        assert row["params"] == sum(weights.numel() for weights in model.module.parameters())


@pytest.mark.parametrize("name", sorted(set(SETTINGS_BY_PIPELINE) - {"elm-weighted"}))
def test_multi_target_regression(name):
    run = run_small_pipeline(name, target="size,weight")
    assert run.trials()["failure"].isna().all()
    assert run.pick().predict(TABLE).shape == (len(TABLE), 2)


@pytest.mark.parametrize(("name", "suffix"), [("elm", ""), ("pnn", ".onnx"), ("cppn", ""), ("hyperneat", ".onnx")])
def test_export_reproduces_probabilities(name, suffix, tmp_path):
    model = run_small_pipeline(name, data := make_bar_images()).pick()
    actual = ne.load_export(model.export(tmp_path / f"model{suffix}")).probabilities(data[0])
    np.testing.assert_allclose(actual, model.probabilities(data[0]), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("search", {"trainer": "pnn"}, "only the networks of its own encoding"),
        ("search", {"objectives": "error,uploaded"}, "quantity 'uploaded'"),
        ("elm", {"trainer": "adamw"}, "Use elm-regularised"),
        ("elm", {"genes": {"unit": [4]}}, "Did you mean 'units'"),
        ("elm-weighted", {"target": "size"}, "is for classes"),
        ("neat", {"stage.0.layers": [4]}, "has no layers"),
    ],
)
def test_invalid_settings_raise_input_error(name, options, message):
    with pytest.raises(ne.InputError, match=message):
        ne.run(name, TABLE, set=options, evaluations=1, quiet=True)


@pytest.mark.parametrize("xi", [0, 0.25])
def test_federated_round_keeps_masks_and_equals_a_centralized_sgd_step(xi):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(20, 10), nn.Tanh(), nn.Linear(10, 3)).double()
    x, y, masks = torch.randn(60, 20, dtype=torch.float64), torch.arange(60) % 3, sparsify_dense_layers(module, 2)
    reference, client_rows = copy.deepcopy(module), partition_rows(y, 1 if xi else 6, iid=False)
    assert [int(mask.sum()) for mask in masks.values()] == [2 * 30, 2 * 13]
    run_round(module, masks, [client_rows], lambda rows: (x[rows], y[rows]), "cross-entropy", 0.1, xi)
    assert not module[0].weight[masks["0.weight"] == 0].any()
    assert module[0].weight.count_nonzero() == 60 * (1 - xi)
    if not xi:
        assert max(len(y[rows].unique()) for rows in client_rows) == 2
        nn.functional.cross_entropy(reference(x), y).backward()
        for (name, initial), updated in zip(reference.named_parameters(), module.parameters(), strict=True):
            torch.testing.assert_close(updated, initial - 0.1 * initial.grad * masks.get(name, 1), atol=1e-10, rtol=0)


def test_federated_cnn_uploads_fewer_parameters_than_it_has():
    trials = run_small_pipeline("federated-sparse", make_bar_images(), encoding="federated-cnn", evaluations=2).trials()
    assert trials["failure"].isna().all()
    assert (trials["uploaded"] <= trials["params"]).all() and (trials["uploaded"] < trials["params"]).any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETTINGS_BY_PIPELINE)
def test_pipeline_runs_on_cuda(name):
    run = run_small_pipeline(name, device="cuda")
    assert set(run.trials()["device"]) == {"cuda"}
    assert run.trials()["failure"].isna().all()
    assert run.pick().test_error is not None
