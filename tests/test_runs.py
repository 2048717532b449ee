"""Budgets, resuming, the run directory, and the `Run` API."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
from support import make_orders_table, read_events, run_small_search

import neuroevo as ne
from neuroevo.core.budget import Clock
from neuroevo.storage.run_directory import RunWriter

TABLE = make_orders_table()


def test_evaluation_budget_is_cumulative_and_can_be_extended(tmp_path):
    first = run_small_search(TABLE, evaluations=20, out=tmp_path).trials()
    assert run_small_search(TABLE, evaluations=20, out=tmp_path).trials().equals(first)
    extended_run = run_small_search(TABLE, evaluations=30, out=tmp_path)
    assert extended_run.evaluations == 30
    assert extended_run.trials().head(len(first)).equals(first)
    assert extended_run.trials()["purpose"].iloc[-1] != "new"
    assert extended_run.front()["test_error"].notna().all()


def test_time_budget_yields_a_front_and_can_be_extended(tmp_path):
    with pytest.raises(ne.NoCandidateError, match="untrained"):
        run_small_search(TABLE, evaluations=None, time=0.01, out=tmp_path)
    first = ne.load(tmp_path).status()
    assert (first["state"], first["front_size"] > 0) == ("finished", True)
    second = run_small_search(TABLE, evaluations=None, time=first["seconds"] + 4, out=tmp_path).status()
    assert second["completed"] > first["completed"]
    assert read_events(tmp_path, "launched")[1]["clock"] >= first["seconds"]


@pytest.mark.parametrize(
    ("data", "changed_options", "expected_message"),
    [
        (TABLE.assign(size=TABLE["size"] + 1), {}, "rows or values differ"),
        (TABLE, {"target": "colour"}, "the target was 'grade', and is now 'colour'"),
        (TABLE, {"seed": 4}, "seed was 0, and is now 4"),
        (TABLE, {"objectives": "error,flops"}, "objectives"),
        (TABLE, {"ignore": "size"}, "ignored columns"),
        (TABLE, {"parallel": 9}, "parallel was 2"),
        (TABLE, {"test": "none"}, "differ"),
    ],
)
def test_resume_rejects_changed_data_or_settings(tmp_path, data, changed_options, expected_message):
    run_small_search(TABLE, evaluations=2, out=tmp_path)
    journal = (tmp_path / "journal.jsonl").read_bytes()
    with pytest.raises(ne.InputError, match=expected_message):
        run_small_search(data, evaluations=4, out=tmp_path, **changed_options)
    assert (tmp_path / "journal.jsonl").read_bytes() == journal


def test_resume_rejects_changed_encoding(tmp_path, small_mlp):
    run_small_search(TABLE, encoding=small_mlp, out=tmp_path / "run")
    (tmp_path / "edited.toml").write_text(small_mlp.read_text().replace("max = 16", "max = 20"))
    with pytest.raises(ne.InputError, match=r"width\.max was 16, and is now 20"):
        run_small_search(TABLE, encoding=tmp_path / "edited.toml", out=tmp_path / "run")


def test_lock_rejects_second_driver_but_allows_readers(orders_run, orders_csv, tmp_path):
    shutil.copytree(orders_run.path, tmp_path / "run")
    with RunWriter(tmp_path / "run", Clock()) as writer:
        writer.append_event("launched", budget={"evaluations": 99})
        with pytest.raises(ne.InputError, match="Another search is running"):
            run_small_search(orders_csv, out=tmp_path / "run")
        run = ne.load(tmp_path / "run")
        assert run.status()["state"] == "running"
        assert run.front()["test_error"].isna().all()


def test_non_empty_output_directory_is_rejected_and_unmodified(tmp_path):
    (tmp_path / "unrelated.txt").write_text("content")
    with pytest.raises(ne.InputError, match="holds other files"):
        run_small_search(TABLE, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["unrelated.txt"]


def test_load_reports_corrupt_journal_and_newer_format(orders_run, tmp_path):
    run_directory = shutil.copytree(orders_run.path, tmp_path / "run")
    (run_directory / "journal.jsonl").write_text("not JSON\n")
    with pytest.raises(ne.InputError, match="line 1 of"):
        ne.load(run_directory).front()
    (run_directory / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ne.InputError, match="newer neuroevo"):
        ne.load(run_directory)


def test_checkpoint_count_is_bounded_and_front_models_load(small_mlp):
    run = run_small_search(TABLE, encoding=small_mlp, evaluations=300, effort=1)
    assert len(list(run.path.glob("weights/*"))) < 40
    assert [run.pick(row["id"]).params for row in run.get_front_rows()] == run.front()["params"].tolist()


def test_temporary_run_directory_is_deleted_with_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_small_search(TABLE, evaluations=2)
    run_directory, model = run.path, run.pick()
    del run
    gc.collect()
    assert not run_directory.exists()
    assert not list(tmp_path.iterdir())
    assert set(model.predict(TABLE)) <= {3, 7, 20}


def test_pick_applies_rules_and_rejects_invalid_arguments():
    run = run_small_search(TABLE.assign(grade=TABLE["size"] ** 2), effort=20)
    front = run.front()
    assert run.pick().val_error == front["val_error"].min()
    assert run.pick("smallest").params == front["params"].min()
    assert run.pick("best", where=f"params<{front['params'].max()}").id == front["id"].iloc[-2]
    assert run.trials()["id"].is_monotonic_increasing
    for which, where, expected_message in (
        ("kne", None, "'knee'"),
        (10**6, None, "no stored model"),
        ("best", "params<1", "meets"),
    ):
        with pytest.raises(ne.InputError, match=expected_message):
            run.pick(which, where)


def test_module_reproduces_model_predictions(orders_run):
    model = orders_run.pick()
    assert sum(parameter.numel() for parameter in model.module.parameters()) == model.params
    with torch.no_grad():
        classes = model.module(model.inputs(TABLE)).argmax(1).numpy()
    np.testing.assert_array_equal(np.array(model.labels)[classes], model.predict(TABLE))


def test_regression_error_reaches_noise_floor_in_target_units():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (1500, 2))
    y = 1000 + 50 * np.sin(x[:, 0] * x[:, 1]) + rng.normal(0, 2, 1500)
    run = run_small_search((x, y), evaluations=4, effort=100, limit="params<=600")
    model, rows = run.pick(), run.rows("test")
    assert model.test_error == pytest.approx(np.sqrt(np.mean((model.predict(x[rows]) - y[rows]) ** 2)), rel=1e-5)
    assert 1.7 < model.test_error < 2.6


def test_in_process_tabular_search_uses_one_thread(monkeypatch):
    thread_counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    run_small_search(TABLE, evaluations=2, time=60)
    assert set(thread_counts[::2]) == {1}


def test_infeasible_constraints_raise_or_warn():
    with pytest.raises(ne.InputError, match=r"meets params<=3\. The nearest found has \d+ params"):
        run_small_search(TABLE, limit="params<=3")
    run = run_small_search(TABLE, limit="error<0")
    with pytest.warns(UserWarning, match="No model meets error<0"):
        assert run.front()["feasible"].tolist() == [False]


def test_error_constraint_gives_final_training_to_smaller_near_feasible_networks():
    run = run_small_search("example:digits", limit="error<=12%", effort=15, folds=0, population=12)
    trials = run.trials().set_index("id")
    finalists = trials.loc[trials.query("purpose == 'finishing'")["start"]]
    assert (finalists["val_error"] > 0.12).any()
    assert run.pick("smallest").params < finalists.query("val_error <= 0.12")["params"].min()
