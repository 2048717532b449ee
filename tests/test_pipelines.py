"""Pipelines of several stages: stage order, budget sharing, resume and validation."""

import numpy as np
import pandas as pd
import pytest
from support import get_reproducible_results, make_bar_images, make_orders_table, read_events, run_cli, run_small_search
from test_contract import SimulatedKill, kill_after_events
from test_field import SETTINGS_BY_PIPELINE

import neuroevo as ne
from neuroevo.core.registry import find_bundled_files, read_toml
from neuroevo.stages import refinement

RNG = np.random.default_rng(0)
CURVE_TABLE = pd.DataFrame(RNG.uniform(-2, 2, (300, 2)), columns=["a", "b"]).eval("y = 10 * sin(a * b)")
NETWORK = {"kind": "network", "layers": [6], "activation": "tanh", "count": 2}
SEARCH = {"kind": "search", "effort": 3, "population": 4, "limit": "params<=300"}
EVOLVE = {"kind": "evolve", "method": "pso", "population": 8, "generations": 12}
TRAIN = {"kind": "train", "method": "levenberg-marquardt", "steps": 8}
PRUNE, SELECT = {"kind": "prune", "sparsity": [0.25, 0.5]}, {"kind": "select", "keep": 2}


def run_stages(*stages, data=CURVE_TABLE, **options):
    budget = {"evaluations": 6} if any(stage["kind"] == "search" for stage in stages) else {"evaluations": 10**6}
    return ne.run({"stage": list(stages)}, data, **{"quiet": True, "parallel": 2} | budget | options)


@pytest.mark.parametrize("data", [CURVE_TABLE, make_orders_table()], ids=["regress", "classify"])
@pytest.mark.parametrize(
    "name",
    [name for name in find_bundled_files("pipeline") if not (name.endswith("gan") or name in SETTINGS_BY_PIPELINE)],
)
def test_bundled_pipeline_runs_without_failures(name, data):
    small_budgets = {"search": {"effort": 3}, "evolve": {"generations": 3}, "train": {"steps": 5}}
    run = run_stages(
        *(stage | small_budgets.get(stage["kind"], {}) for stage in read_toml("pipeline", name)["stage"]), data=data
    )
    assert run.trials()["failure"].isna().all()
    assert len(run.pick().predict(data)) == len(data)


@pytest.mark.parametrize(
    "stages",
    [
        (NETWORK, TRAIN, EVOLVE, TRAIN),
        (NETWORK, EVOLVE | {"method": "nsga2"}, SELECT, TRAIN),
        (NETWORK, TRAIN, SEARCH, SELECT | {"keep": "best"}, PRUNE),
        (SEARCH, SELECT | {"keep": "front", "where": "params<=200"}, SEARCH, EVOLVE | {"spread": 5}),
    ],
    ids=lambda stages: "-".join(stage["kind"] for stage in stages),
)
def test_stages_in_any_valid_order_never_increase_the_best_error(stages):
    run = run_stages(*stages)
    summaries = run.stages().query("kind in ['evolve', 'train', 'prune']")
    assert run.trials()["failure"].isna().all()
    assert (summaries["models_out"] >= summaries["models_in"]).all()
    assert (summaries["error_after"] <= summaries["error_before"]).all()
    for row in run.get_front_rows():
        residuals = run.pick(row["id"]).predict(CURVE_TABLE) - CURVE_TABLE["y"].to_numpy()
        errors = [np.sqrt(np.mean(residuals[run.rows(split)] ** 2)) for split in ("val", "test")]
        assert errors == pytest.approx([row["val_error"], row["test_error"]], rel=1e-4)


def test_paused_training_is_reproducible_on_workers_and_after_kills(tmp_path, monkeypatch, client):
    monkeypatch.setattr(refinement, "_CHECKPOINT_INTERVAL_SECONDS", 1e-3)
    stages = (SEARCH, SELECT, EVOLVE | {"batch_size": 50}, PRUNE, TRAIN | {"steps": 3})
    uninterrupted = run_stages(*stages)
    assert (uninterrupted.trials()["purpose"] == "evolve").sum() > 4
    for launch_index in range(200):
        with monkeypatch.context() as patch:
            kill_after_events(patch, 4 + launch_index % 3)
            try:
                resumed = run_stages(*stages, out=tmp_path)
                break
            except SimulatedKill:
                continue
    assert (
        get_reproducible_results(resumed)
        == get_reproducible_results(uninterrupted)
        == get_reproducible_results(run_stages(*stages, client=client))
    )


@pytest.mark.parametrize(
    "stage", [TRAIN, TRAIN | {"method": "soap"}, TRAIN | {"method": "l-bfgs"}, EVOLVE | {"spread": 0.01}]
)
def test_pruned_connections_stay_zero(stage):
    trials = run_stages(NETWORK | {"count": 1}, TRAIN, PRUNE | {"sparsity": 0.5}, stage).trials()
    assert trials["connections"].tolist() == [18, 18, 9, 18, 9]
    assert trials["val_error"].iloc[-1] < trials["val_error"].iloc[2]


def test_evaluations_are_shared_by_evolve_stages_and_their_models():
    unbounded_stage = {"kind": "evolve", "population": 10}
    trials = run_stages(NETWORK, unbounded_stage | {"share": 0.75}, unbounded_stage, evaluations=800).trials()
    assert trials["calls"].tolist() == [0, 0, 300, 300, 100, 100]


def test_extended_evaluation_budget_is_a_total_over_all_stages(tmp_path):
    stages = (NETWORK | {"count": 1}, *[{"kind": "evolve", "population": 8}] * 2)
    assert [run_stages(*stages, evaluations=total, out=tmp_path).evaluations for total in (100, 110, 200)] == [
        100,
        110,
        200,
    ]


def test_a_larger_budget_reopens_the_search_and_reruns_later_stages(tmp_path):
    run_stages(SEARCH, SELECT, TRAIN, out=tmp_path)
    stages = run_stages(SEARCH, SELECT, TRAIN, evaluations=9, out=tmp_path).trials()["stage"]
    assert stages[stages.diff() != 0].tolist() == [0, 2, 0, 2]
    assert ne.load(tmp_path).evaluations == 9


def test_stage_deadlines_follow_their_budget_fractions(tmp_path):
    run_stages(
        NETWORK,
        {"kind": "evolve", "share": 0.25},
        {"kind": "train", "method": "adam"},
        time=40,
        evaluations=80,
        steps=2,
        out=tmp_path,
    )
    event_by_stage = {event["jobs"][0]["stage"]: event for event in read_events(tmp_path, "asked")}
    start_time = event_by_stage[1]["clock"]
    assert event_by_stage[1]["jobs"][0]["until"] == pytest.approx(start_time + 0.25 * (39.5 - start_time), abs=0.2)
    assert event_by_stage[2]["jobs"][0]["until"] == pytest.approx(39.5, abs=0.3)


def test_model_too_large_for_a_method_passes_through_unchanged():
    summary = run_stages(SEARCH | {"limit": "params>2000"}, SELECT, EVOLVE | {"method": "cma-es"}).stages().iloc[-1]
    assert summary["too_large"] == summary["models_in"] == summary["models_out"] > 0


def test_search_applies_a_sequence_of_trainers():
    trials = run_small_search(
        CURVE_TABLE, trainer=[{"method": "pso", "population": 5}, "adam"], limit="params<=300"
    ).trials()
    assert trials["failure"].isna().all()
    assert (trials["calls"] == 5 * trials["steps"]).all()


def test_a_convolutional_network_evolves_on_images():
    layers = [{"kind": "conv", "width": 3, "kernel": 3}, {"kind": "pool"}]
    stages = (NETWORK | {"layers": layers, "grid": 1}, EVOLVE | {"loss": "error"}, TRAIN | {"steps": 20})
    assert run_stages(*stages, data=make_bar_images()).pick().val_error < 0.2


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ((TRAIN,), {}, "must begin with"),
        ((SEARCH, NETWORK), {}, "must come first"),
        ((NETWORK, PRUNE), {}, "trains nothing"),
        ((NETWORK, EVOLVE | {"share": 0.7}, TRAIN | {"share": 0.7}), {}, "come to 1.4"),
        ((NETWORK, {"kind": "trian"}), {}, "Did you mean 'train'"),
        ((NETWORK, EVOLVE | {"inertai": 1}), {}, "stage.1: .*Did you mean 'inertia'"),
        ((NETWORK, EVOLVE | {"generatons": 1}), {}, "Did you mean 'generations'"),
        ((NETWORK, EVOLVE | {"method": "adam"}), {}, "'adam' belongs in a train stage"),
        ((NETWORK, EVOLVE | {"loss": "error"}), {}, "does not suit"),
        ((NETWORK | {"activaton": "relu"}, TRAIN), {}, "Did you mean 'activation'"),
        ((NETWORK | {"layers": [0]}, TRAIN), {}, "width"),
        ((NETWORK | {"layers": [100, 100]}, TRAIN), {}, "at most 5,000 weights"),
        ((NETWORK, TRAIN, TRAIN), {"steps": 3}, "Several stages have 'steps'"),
        ((NETWORK, TRAIN), {"set": {"stage.5.steps": 3}}, "Unknown setting"),
    ],
)
def test_invalid_pipeline_is_rejected_before_the_run_directory_is_created(stages, options, message, tmp_path):
    with pytest.raises(ne.InputError, match=message):
        run_stages(*stages, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_cli_runs_a_pipeline_file_with_a_relative_data_source(tmp_path):
    CURVE_TABLE.to_csv(tmp_path / "curve.csv", index=False)
    (tmp_path / "custom.toml").write_text(
        'data.source = "curve.csv"\n[[stage]]\nkind = "network"\nlayers = [4]\n'
        '[[stage]]\nkind = "evolve"\ngenerations = 3\n'
    )
    process = run_cli(
        "run", tmp_path / "custom.toml", "--set", "stage.1.population=7", "--workers", 0, "--out", tmp_path / "r"
    )
    assert "Stage 1, evolve pso: 1 model, best error" in process.stderr
    assert ne.load(tmp_path / "r").evaluations == 21


@pytest.mark.parametrize("encoding", ["graph", "nsga-net", "ippso", "evocnn"])
def test_network_stage_rejects_a_search_only_encoding(encoding):
    stages = [{"kind": "network", "encoding": encoding}, {"kind": "train"}]
    with pytest.raises(ne.InputError, match="network stage cannot use"):
        ne.run({"stage": stages}, make_bar_images(), quiet=True)
