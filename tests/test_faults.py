"""Failures of candidates, workers, devices and neuroevo itself: their isolation, retries and tracebacks."""

import html
import itertools
import logging
from logging.handlers import BufferingHandler

import pytest
import torch
from support import get_reproducible_results, make_bar_images, make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.core.builtins import REGISTRY, RegistryEntry
from neuroevo.kernels.training.autograd import AutogradModel

TABLE = make_orders_table()
FOUR_WIDTH_ENCODING = "depth = { min = 1, max = 1 }\nlayers.dense.width = { min = 4, max = 7 }\n"


@pytest.fixture
def run_faulty_search(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTRY["trainer"], "faulty", RegistryEntry("faulty:FaultInjectingTrainer", ""))
    monkeypatch.setattr("neuroevo.strategies.sampling._MAX_SAMPLE_COUNT", 100)  # Enough to exhaust these spaces.
    monkeypatch.setenv("FAULT_MARKER_PATH", str(tmp_path / "crash_marker"))

    def run_search(fault, widths="5", genes="", **options):
        monkeypatch.setenv("FAULT", fault)
        monkeypatch.setenv("FAULTY_WIDTHS", widths)
        (tmp_path / "space.toml").write_text(FOUR_WIDTH_ENCODING + genes)
        return run_small_search(TABLE, encoding=tmp_path / "space.toml", trainer="faulty", parallel=2, **options)

    return run_search


@pytest.mark.parametrize(
    ("fault", "expected_reason", "options"),
    [
        ("raise", "MemoryError: too big", {}),
        ("nan weights", "Diverged", {}),
        ("nan", "Diverged", {}),
        ("inf", "Diverged", {}),
        ("-inf", "Diverged", {}),
        ("hang", "Timed out", {"trial_timeout": 2}),
        pytest.param("hang", "Timed out", {"trial_timeout": 2, "workers": 1}, marks=pytest.mark.slow),
        pytest.param("exit", "worker died 3 times", {"workers": 1}, marks=pytest.mark.slow),
    ],
)
def test_faulty_candidate_fails_only_its_own_trial(run_faulty_search, fault, expected_reason, options):
    run = run_faulty_search(fault, **options)
    [failed_trial] = run.trials().dropna(subset="failure").itertuples()
    assert expected_reason in failed_trial.failure
    assert failed_trial.genome["layers"][0]["width"] == 5
    assert failed_trial.id not in run.front()["id"].tolist()
    assert [run.status()[key] for key in ("state", "completed", "failed")] == ["finished", 3, 1]


@pytest.mark.slow
def test_retry_after_worker_crash_gives_identical_results(run_faulty_search, tmp_path):
    assert get_reproducible_results(run_faulty_search("exit once", workers=1)) == get_reproducible_results(
        run_faulty_search("none")
    )
    assert (tmp_path / "crash_marker").exists()


def test_run_aborts_when_all_initial_trials_fail_with_the_same_error(run_faulty_search, tmp_path):
    genes = f"genes.rate = {[rate / 1000 for rate in range(1, 100)]}"
    with pytest.raises(ne.NoCandidateError, match="MemoryError: too big"):
        run_faulty_search("raise", "4,5,6,7", genes, evaluations=300, out=tmp_path / "run")
    assert ne.load(tmp_path / "run").status()["failed"] <= 24


@pytest.mark.parametrize("budget", [{"evaluations": 100}, {"evaluations": None, "time": "1h"}])
def test_search_ends_when_the_space_is_exhausted(run_faulty_search, budget):
    assert run_faulty_search("none", genes="genes.rate = [0.01, 0.02]", **budget).evaluations == 8


def test_child_inherits_parent_weights_and_uses_its_own_learning_rate(run_faulty_search):
    """With a learning rate of 1e-12, a child that is at least as wide as its parent must have the same error."""
    genes = f"genes.rate = [1e-12, 0.03]\ngenes.weight_decay = {[decay / 100 for decay in range(20)]}"
    trials = run_faulty_search("none", genes=genes, evaluations=100, effort=10).trials().set_index("id")
    pairs = trials.query("purpose == 'new'").merge(trials, left_on="start", right_index=True, suffixes=("", "_parent"))
    frozen_pairs = pairs[
        [child["rate"] < parent["rate"] for child, parent in zip(pairs.genome, pairs.genome_parent, strict=True)]
    ]
    frozen_pairs = frozen_pairs.query("params >= params_parent")
    assert len(frozen_pairs)
    assert frozen_pairs["val_error"].tolist() == frozen_pairs["val_error_parent"].tolist()


@pytest.mark.parametrize(("max_row_count", "expected_failure_count"), [(16, 0), (1, 3)])
@pytest.mark.slow
def test_out_of_memory_retries_with_microbatches_before_failing_the_trial(
    monkeypatch, max_row_count, expected_failure_count
):
    def raise_out_of_memory(self, x, y, absolute, loss=AutogradModel._compute_loss):
        if len(x) > max_row_count and next(call_counter) < 9:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss(self, x, y, absolute)

    call_counter = itertools.count()
    monkeypatch.setattr(AutogradModel, "_compute_loss", raise_out_of_memory)
    run = run_small_search(make_bar_images(), evaluations=6)
    assert (
        run.trials()["failure"].dropna().tolist() == ["OutOfMemoryError: CUDA out of memory"] * expected_failure_count
    )


def test_device_fault_ends_run_without_failing_a_trial(monkeypatch, tmp_path):
    def raise_device_fault(*_):
        raise torch.AcceleratorError("an illegal memory access")

    monkeypatch.setattr(AutogradModel, "_compute_loss", raise_device_fault)
    with pytest.raises(ne.ClusterError, match="The GPU failed"):
        run_small_search(make_bar_images(), out=tmp_path)
    assert ne.load(tmp_path).status()["failed"] == 0


def test_failed_trial_has_its_traceback_in_trials_report_and_log(run_faulty_search, tmp_path):
    trials = run_faulty_search("raise", out=tmp_path / "run").trials()
    [traceback] = trials["traceback"].dropna()
    assert trials["traceback"].notna().equals(trials["failure"].notna())
    assert 'raise MemoryError("too big")' in traceback
    assert traceback in html.unescape(ne.report(tmp_path / "run").read_text())
    log = (tmp_path / "run" / "neuroevo.log").read_text()
    assert traceback in log
    assert "INFO Finished in" in log


@pytest.mark.parametrize(
    ("attribute", "replacement", "expected_error"),
    [
        ("neuroevo.trainers.gradient_loop._BLOCK_STEP_COUNT", 0, ZeroDivisionError),
        ("neuroevo.trainers.gradient_loop._WARMUP_FRACTION", None, TypeError),
    ],
)
def test_internal_error_ends_run_resumably(monkeypatch, tmp_path, attribute, replacement, expected_error):
    with monkeypatch.context() as patch, pytest.raises(expected_error):
        patch.setattr(attribute, replacement)
        run_small_search(TABLE, evaluations=2, out=tmp_path)
    assert [ne.load(tmp_path).status()[key] for key in ("state", "failed")] == ["interrupted", 0]
    assert expected_error.__name__ in (tmp_path / "neuroevo.log").read_text()
    assert get_reproducible_results(run_small_search(TABLE, evaluations=2, out=tmp_path)) == get_reproducible_results(
        run_small_search(TABLE, evaluations=2)
    )


@pytest.mark.parametrize(("score", "expected"), [(lambda _: {}["key"], "KeyError"), (lambda _: None, "TypeError")])
def test_error_in_user_score_fails_the_trial(score, expected):
    with pytest.raises(ne.NoCandidateError, match=expected):
        ne.evolve(torch.nn.Linear(2, 1), score=score, generations=1, quiet=True)


def test_function_failure_has_traceback_and_quiet_run_still_logs(capsys):
    logger, handler = logging.getLogger("neuroevo"), BufferingHandler(1000)
    logger.addHandler(handler)
    try:
        run = ne.minimize(lambda genes: 1 / genes["x"], {"x": [0, 1]}, evaluations=2, quiet=True)
    finally:
        logger.removeHandler(handler)
    [traceback] = run.trials()["traceback"].dropna()
    assert "ZeroDivisionError" in traceback
    assert handler.buffer[-1].getMessage().startswith("Finished in")
    assert not capsys.readouterr().err
