"""Table searches with teachers: ensembles on the front, distillation, unused columns, exports and resuming."""

import shutil

import numpy as np
import pandas as pd
import pytest
from support import get_reproducible_results, make_bar_images, make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import REPEATED_LOSS, SMOOTH_LOSS, CompletedTrial, Trial, TrialResult
from neuroevo.data.task import Split, SupervisedTask
from neuroevo.encodings import make_encoding
from neuroevo.results.model import Model
from neuroevo.storage.run_directory import RunWriter
from neuroevo.trainers.ensemble_selection import perturb_member_weights, select_member_weights

OPTIONS = {"evaluations": 24, "effort": 6, "population": 6, "folds": 2}


def make_price_table(row_count=400):
    """Return the orders table with a noisy, right-skewed regression target."""
    table = make_orders_table(row_count).drop(columns="grade")
    noise = np.random.default_rng(1).normal(0, 0.1, row_count)
    return table.assign(price=np.exp(0.6 * table["size"] + (table["colour"] == "red") + noise))


@pytest.fixture(scope="module")
def price_run(tmp_path_factory):
    return run_small_search(make_price_table(), out=tmp_path_factory.mktemp("price") / "run", **OPTIONS)


def pick_ensemble(run):
    trials = run.trials()
    return run.pick(int(trials[trials["purpose"] == "ensemble"]["id"].iloc[0]))


def test_teachers_count_as_candidates_and_students_name_their_ensemble(price_run):
    trials, state = price_run.trials(), price_run.read_full_state()
    assert trials["failure"].isna().all()
    assert price_run.evaluations == trials["purpose"].isin(["new", "teacher"]).sum() == OPTIONS["evaluations"]
    teacher_ids = {trial.teacher_ids for trial in state.trials.values() if trial.purpose == "finishing"}
    assert teacher_ids - {()} == {(pick_ensemble(price_run).id,)}


def test_ensemble_is_the_weighted_mean_of_its_members_with_their_summed_costs(price_run):
    model, rows = pick_ensemble(price_run), make_price_table().iloc[price_run.rows("val")]
    inputs, members = model.inputs(rows), model.module.members
    expected = sum(weight * member(inputs) for weight, member in zip(model.genome["weights"], members, strict=True))
    np.testing.assert_allclose(model.module(inputs).detach(), expected.detach(), atol=1e-5)
    assert len(members) > 1
    assert model.params == sum(parameter.numel() for parameter in model.module.parameters())
    assert model.val_error == pytest.approx(np.sqrt(np.mean((model.predict(rows) - rows["price"]) ** 2)), rel=1e-4)


def test_every_front_model_predicts_its_test_error_from_only_the_columns_that_it_uses(tmp_path):
    run = run_small_search(make_price_table(), out=tmp_path / "run", objectives="error,inputs", limit="inputs<=3")
    rows = make_price_table().iloc[run.rows("test")]
    for trial_id, column_count in zip(run.front()["id"], run.front()["inputs"], strict=True):
        model = run.pick(trial_id)
        names = [column.name for column in model.preprocessing.inputs.columns]
        error = np.sqrt(np.mean((model.predict(rows[names]) - rows["price"]) ** 2))
        assert (model.test_error, len(names)) == (pytest.approx(error, rel=1e-4), column_count)


@pytest.mark.parametrize("name", ["model.onnx", "directory"])
def test_ensemble_with_every_kind_of_input_gene_exports(price_run, tmp_path, name):
    metadata = pick_ensemble(price_run).metadata
    assert not any(map(any, metadata["encoding"]["profile"]["knots"]))  # An export has only the knots that it uses.
    metadata |= {key: price_run.manifest[key] for key in ("encoding", "shape", "preprocessing")}
    encoding = make_encoding(metadata["encoding"], tuple(metadata["shape"]), 1)
    inputs = dict.fromkeys(encoding.config.input_kinds, "2222")
    member = encoding.repair_inputs({**encoding.create_genome([4], {}), "inputs": inputs, "target_transform": "log"})
    assert member["inputs"].keys() == inputs.keys()
    genome = {"members": [member, encoding.create_genome([], {})], "weights": [0.7, 0.3]}
    model = Model(metadata | {"genomes": [genome]}, encoding.build_module(genome).state_dict())
    rows = make_price_table()
    np.testing.assert_allclose(
        ne.load_export(model.export(tmp_path / name)).predict(rows), model.predict(rows), atol=1e-3
    )


def test_run_that_is_interrupted_in_each_phase_ends_like_an_uninterrupted_one(price_run, tmp_path, monkeypatch):
    append_event, interrupted_purposes = RunWriter.append_event, set()

    def interrupt_once_per_purpose(writer, kind, **fields):
        append_event(writer, kind, **fields)
        purpose = writer.state.jobs[fields["job"]].trials[0].purpose if kind == "done" else None
        if purpose and purpose not in interrupted_purposes:
            interrupted_purposes.add(purpose)
            raise KeyboardInterrupt

    monkeypatch.setattr(RunWriter, "append_event", interrupt_once_per_purpose)
    for _ in range(6):
        try:
            run = run_small_search(make_price_table(), out=tmp_path / "run", **OPTIONS)
            break
        except KeyboardInterrupt:
            continue
    assert interrupted_purposes >= {"new", "teacher", "ensemble", "finishing"}
    assert get_reproducible_results(run) == get_reproducible_results(price_run)


def test_run_with_teachers_reopens_with_a_budget_that_has_none(price_run, tmp_path):
    shutil.copytree(price_run.path, tmp_path / "run")
    run = run_small_search(make_price_table(), out=tmp_path / "run", **OPTIONS | {"evaluations": 12, "time": "1h"})
    journal = run.path / "journal.jsonl"
    for path in (journal, run.path / "journal.backup"):  # Removing the last line makes the run an interrupted one.
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    run = run_small_search(make_price_table(), out=tmp_path / "run", **OPTIONS | {"evaluations": 26})
    assert (run.evaluations, run.trials()["failure"].notna().sum()) == (26, 0)


@pytest.mark.gpu
def test_errors_of_a_search_with_teachers_on_cuda_equal_cpu_predictions(tmp_path):
    table = make_price_table()
    run = run_small_search(table, out=tmp_path / "run", device="cuda:0", **OPTIONS | {"effort": 20})
    assert run.trials()["failure"].isna().all()
    rows = table.iloc[run.rows("test")]
    for model in map(run.pick, run.front()["id"]):
        assert model.test_error == pytest.approx(np.sqrt(np.mean((model.predict(rows) - rows["price"]) ** 2)), rel=1e-3)


def test_label_that_is_a_few_thresholds_on_a_few_of_many_columns_is_solved(tmp_path):
    x = np.random.default_rng(0).normal(size=(2500, 30))
    y = (x[:, 3] > 0.2) + 2 * ((x[:, 17] < -0.4) & (x[:, 9] < 1))
    run = run_small_search(
        (x, y), out=tmp_path / "run", evaluations=10, effort=60, population=10, objectives="error,inputs"
    )
    assert run.pick("best").test_error <= 0.006


def test_teachers_obey_limits_unless_they_are_requested(tmp_path):
    options = OPTIONS | {"limit": "params<=60", "folds": 0, "effort": 2}
    assert run_small_search(make_orders_table(), out=tmp_path / "a", **options).trials()["params"].max() <= 60
    run = run_small_search(make_orders_table(), out=tmp_path / "b", teach=0.4, **options)
    assert run.trials().groupby("purpose")["params"].min()["teacher"] > 60 >= run.front()["params"].max()
    assert run.front()["feasible"].all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (make_orders_table(), {"encoding": "mlp", "teach": 0.3}, "`teach` needs the tabular encoding"),
        (make_orders_table(), {"encoding": "tabular", "genes": {"norm": ["layer"]}}, "--encoding mlp"),
        (make_orders_table(), {"encoding": "mlp", "objectives": "error,inputs"}, "no quantity 'inputs'"),
        (make_bar_images(), {"encoding": "tabular"}, "this data is images"),
    ],
)
def test_settings_that_do_not_apply_are_rejected(tmp_path, data, options, message):
    with pytest.raises(ne.InputError, match=message):
        run_small_search(data, out=tmp_path / "run", **options)


def test_greedy_weights_approach_the_inverse_variances_of_independent_errors():
    rng, variances = np.random.default_rng(0), np.array([1, 1, 2, 4, 400])
    errors = (rng.normal(size=(5, 20_000, 1)) * np.sqrt(variances)[:, None, None]).astype("f")
    weights = select_member_weights(errors, lambda mean: np.square(mean).mean(), lambda members: True)
    np.testing.assert_allclose(weights / weights.sum(), 1 / variances / (1 / variances).sum(), atol=0.04)
    limited = select_member_weights(errors, lambda mean: np.square(mean).mean(), lambda members: members.sum() <= 2)
    assert np.flatnonzero(limited).tolist() == [0, 1]


def test_perturbed_weights_beat_the_best_candidate_or_are_not_returned():
    predictions, rng = np.array([[[3.0]], [[-1.0]]]), np.random.default_rng(0)
    weights = perturb_member_weights(np.ones(2), predictions, lambda mean: abs(mean).sum(), lambda _: True, rng)
    assert abs(weights @ [3, -1]) < 1
    assert perturb_member_weights(np.ones(2), abs(predictions), np.sum, lambda _: True, rng) is None


@pytest.mark.parametrize(
    ("copy_target", "has_entity_groups", "expected"), [(0, False, [0, 9]), (1, False, []), (0, True, [])]
)
def test_repeated_rows_count_only_if_their_targets_agree_and_rows_are_independent(
    copy_target, has_entity_groups, expected
):
    groups, y = np.arange(10) % 9, np.array([0] * 9 + [copy_target])
    task = SupervisedTask(
        {"train": Split(groups[:, None], y)}, 2, training_groups=groups, has_entity_groups=has_entity_groups
    )
    assert task.find_repeated_rows().tolist() == expected


@pytest.mark.parametrize(("extra_metrics", "expected_ids"), [({}, [0, 1]), ({REPEATED_LOSS: 0}, [0, 2])])
def test_model_that_fits_repeated_rows_is_not_displaced_by_an_equal_validation_error(extra_metrics, expected_ids):
    archive = ParetoArchive(ObjectiveSet(("error", "params")))
    for trial_id, (params, error, smooth_loss) in enumerate([(10, 0.03, 0.06), (100, 0.02, 0.04), (1000, 0.02, 0.025)]):
        result = TrialResult(trial_id, {"error": error, SMOOTH_LOSS: smooth_loss} | extra_metrics)
        archive.add_trials([CompletedTrial(Trial(trial_id, trial_id, {}, "", {"params": params}), result)])
    assert [completed.id for completed in archive.front] == expected_ids


def test_every_front_model_of_a_table_with_repeated_rows_is_stored_and_tested(tmp_path):
    table = make_price_table(300).drop(columns="order_id")
    run = run_small_search(pd.concat([table, table[:90]]), out=tmp_path / "run", **OPTIONS | {"folds": 0})
    assert REPEATED_LOSS in run.read_full_state().completed_trials[0].result.metrics
    assert all(run.pick(trial_id).test_error > 0 for trial_id in run.front()["id"])
