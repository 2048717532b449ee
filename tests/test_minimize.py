"""`ne.minimize`: convergence, gene types, constraints, failures and resuming."""

import math
import os
import subprocess
import sys
import time

import moocore
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import run_cli

import neuroevo as ne
from neuroevo.encodings.gene_space import GeneSpace

BRANIN_SPACE = {"x": ne.Float(-5, 10), "y": ne.Float(0, 15)}


def compute_branin(genes):
    x, y = genes["x"], genes["y"]
    return (
        (y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6) ** 2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10
    )


def run_minimize(function=compute_branin, space=BRANIN_SPACE, **options):
    return ne.minimize(function, space, **{"evaluations": 16, "quiet": True} | options)


def serialize_trials(run):
    return run.trials().drop(columns=["seconds", "ended_at"]).to_json(double_precision=15)


@pytest.mark.slow
def test_minimize_converges_on_branin():
    scores = [run_minimize(evaluations=45, seed=seed).pick().score for seed in range(3)]
    assert 0.397887 < np.median(scores) < 0.45


def test_minimize_supports_negative_objectives_and_constraints_on_metrics():
    """The minimum of x + y on the unit disc is -sqrt(2)."""
    space = {"x": ne.Float(-2, 2), "y": ne.Float(-2, 2)}
    run = run_minimize(
        lambda g: {"error": g["x"] + g["y"], "radius": math.hypot(g["x"], g["y"])},
        space,
        limit="radius<=1",
        evaluations=45,
    )
    assert -math.sqrt(2) <= run.pick().score < -1.33


@pytest.mark.parametrize(("strategy", "evaluations"), [("guided", 80), ("nsga3", 400)])
@pytest.mark.slow
def test_three_objective_front_approaches_dtlz2_hypervolume(strategy, evaluations):
    """DTLZ2, whose true Pareto front has hypervolume 1.1^3 - pi / 6."""

    def compute_dtlz2(genes):
        a, b, radius = genes["a"] * math.pi / 2, genes["b"] * math.pi / 2, 1 + 8 * (genes["c"] - 0.3) ** 2
        return {
            "u": radius * math.cos(a) * math.cos(b),
            "v": radius * math.cos(a) * math.sin(b),
            "w": radius * math.sin(a),
        }

    run = run_minimize(
        compute_dtlz2,
        dict.fromkeys("abc", ne.Float(0, 1)),
        objectives="u,v,w",
        strategy=strategy,
        evaluations=evaluations,
    )
    assert moocore.hypervolume(run.front()[["u", "v", "w"]], ref=[1.1] * 3) > 0.75 * (1.1**3 - math.pi / 6)


def test_minimize_supports_conditional_genes_initial_points_and_object_choices():
    space = {"kind": [dict, list], "size": ne.Int(1, 9, when={"kind": list}), "shape": [(1, 2), (3,)]}
    calls = []

    def compute_error(genes):
        calls.append(genes)
        return {"error": genes.get("size", 5) + len(genes["shape"]), "note": 7}

    run = run_minimize(compute_error, space, start=[{"kind": list, "size": 4, "shape": (3,)}], evaluations=100)
    assert calls[0] == {"kind": list, "size": 4, "shape": (3,)}
    assert all(("size" in genes) == (genes["kind"] is list) for genes in calls)
    assert len(calls) == len(set(map(str, calls))) == run.evaluations == 20
    assert run.pick().genes == {"kind": list, "size": 1, "shape": (3,)}
    assert set(run.trials()["note"]) == {7}


def test_cost_is_an_objective_and_is_constrained_before_evaluation():
    run = run_minimize(lambda g: 1 / g["n"], {"n": ne.Int(1, 50)}, cost=lambda g: {"size": g["n"]}, limit="size<=9")
    assert run.front()["size"].tolist() == sorted(run.trials()["n"]) == list(range(1, 10))
    assert (run.pick("smallest").genes, run.pick(where="n<5").genes) == ({"n": 1}, {"n": 4})


def test_failures_are_recorded_and_avoided():
    def compute_error(genes):
        if genes["x"] > 5:
            raise RuntimeError("too far")
        return math.nan if genes["y"] > 14 else -genes["x"]

    run = run_minimize(compute_error, evaluations=40)
    assert run.trials()["failure"].str.contains("too far").any()
    assert run.status()["failed"] < 20
    assert -5 <= run.pick().score < -4
    with pytest.raises(ne.NoCandidateError, match="has no 'error'"):
        run_minimize(lambda genes: {"loss": 1})


@pytest.mark.parametrize("strategy", ["guided", "pso-decay"])
@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run_on_two_workers(strategy, tmp_path):
    calls, options = [], {"strategy": strategy, "parallel": 3, "population": 4, "evaluations": 24}

    def raise_interrupts(genes):
        calls.append(genes)
        if len(calls) in (7, 15):
            raise KeyboardInterrupt
        return compute_branin(genes)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_minimize(raise_interrupts, out=tmp_path, **options)
    assert serialize_trials(run_minimize(raise_interrupts, out=tmp_path, **options)) == serialize_trials(
        run_minimize(workers=2, **options)
    )
    assert len(calls) == 26


def test_resume_accepts_larger_budget_and_rejects_changed_space_or_function(tmp_path):
    initial_trials = run_minimize(out=tmp_path, evaluations=5).trials()
    with pytest.raises(ne.InputError, match="the gene 'x'"):
        run_minimize(space=BRANIN_SPACE | {"x": ne.Float(0, 1)}, out=tmp_path)
    with pytest.raises(ne.InputError, match="code has changed"):
        run_minimize(edited_function := lambda genes: compute_branin(genes), out=tmp_path, evaluations=7)
    run_minimize(edited_function, out=tmp_path, evaluations=7, same_results=True)
    extended_trials = run_minimize(edited_function, out=tmp_path, evaluations=9).trials()
    assert (len(extended_trials), extended_trials["x"][:5].tolist()) == (9, initial_trials["x"].tolist())


@pytest.mark.slow
def test_timeout_and_worker_crash_fail_only_their_own_trials():
    def compute_error(genes):
        return time.sleep(60) if genes["n"] == 0 else os._exit(1) if genes["n"] == 1 else genes["n"]

    trials = run_minimize(compute_error, {"n": [0, 1, 2, 3]}, workers=1, trial_timeout=1).trials().sort_values("n")
    assert trials["failure"].str[:9].fillna("").tolist() == ["Timed out", "Its worke", "", ""]


def test_slow_function_is_not_called_past_the_deadline():
    run = run_minimize(lambda genes: time.sleep(0.4) or 1, evaluations=None, time=1.5)
    assert 1 <= run.evaluations <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {}}, "1 to 1,000 genes"),
        ({"space": {"x": (0, 1)}}, "gene 'x'.*list of choices"),
        ({"space": {"x": ne.Int(0, 3, when={"y": 1})}}, "earlier gene 'y'"),
        ({"start": [{"x": 99, "y": 1}]}, "99 is not a number from -5 to 10"),
        ({"cost": lambda genes: 3}, "finite numbers by name"),
        ({"cost": lambda genes: {"error": 1}}, "nothing to add"),
        ({"cost": lambda genes: {"size": 4}, "limit": "size<1"}, "nearest found has 4 size"),
        ({"objectives": "a,b", "strategy": "de"}, "minimises a alone"),
        ({"strategy": {"method": "guided", "ofspring": 3}}, "Did you mean 'offspring'"),
        ({"strategy": "map-elites"}, "requires `descriptors`"),
        ({"function": "no_such_module:f"}, "Cannot import"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(options, message):
    with pytest.raises(ne.InputError, match=message):
        run_minimize(**options)


@given(st.integers(1, 50), st.integers(0, 30), st.booleans())
def test_every_value_and_both_bounds_can_be_reached(low, span, log):
    space = GeneSpace(
        {"n": ne.Int(low, low + span, log=log), "f": ne.Float(low, low + span, log=log), "c": list("abc")}
    )
    genomes = [space.decode([coordinate] * 3) for coordinate in np.linspace(0, 1, 400)]
    assert {genome["n"] for genome in genomes} == set(range(low, low + span + 1))
    assert {genome["c"] for genome in genomes} == set("abc")
    assert (genomes[0]["f"], genomes[-1]["f"]) == (low, low + span)


def test_minimize_does_not_import_torch():
    script = "import sys, neuroevo as ne; ne.minimize(len, {'x': ne.Float(0, 1)}, evaluations=12)"
    script += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_front_csv_escapes_spreadsheet_formulas(tmp_path):
    run_minimize(lambda genes: 1, {"=name": ["=1+1"]}, out=tmp_path)
    assert run_cli("front", tmp_path, "--csv").stdout.splitlines() == ["id,'=name,error,feasible", "0,'=1+1,1.0,True"]


def test_minimize_isolates_choices_from_mutation_by_objective():
    received = []

    def compute_error(genes):
        received.append((list(genes["sizes"]), list(genes["config"]["layers"])))
        genes["sizes"].insert(0, 4)
        genes["config"]["layers"].clear()
        return genes["rate"]

    space = {"sizes": [[8], [8, 8]], "config": [{"layers": [1]}], "rate": ne.Float(0, 1)}
    run = run_minimize(compute_error, space, evaluations=6)
    assert received == [(sizes, [1]) for sizes in run.trials()["sizes"]]
    assert run.pick().genes["sizes"] in space["sizes"] == [[8], [8, 8]]


def test_minimize_records_scalar_tensor_metrics():
    metrics = {"tensor": torch.tensor(0.5, requires_grad=True), "array": np.array([0.25]), "flag": np.True_}
    non_scalars = {"vector": torch.ones(2), "text": "7", "none": None}
    trials = run_minimize(
        lambda genes: {"error": torch.tensor(genes["x"]), **metrics, **non_scalars}, evaluations=2
    ).trials()
    assert trials[list(metrics)].to_numpy().tolist() == [[0.5, 0.25, 1.0]] * 2
    assert not non_scalars.keys() & set(trials)


@pytest.mark.parametrize("value", [0, False, 1.0, True])
def test_minimize_distinguishes_equal_choices_in_conditions(value):
    space = GeneSpace({"warmup": [0, False, 1.0, True], "schedule": ne.Choice(["constant"], when={"warmup": value})})
    genomes = [space.decode([coordinate, 0]) for coordinate in (0.1, 0.3, 0.6, 0.9)]
    assert [repr(genome["warmup"]) for genome in genomes if "schedule" in genome] == [repr(value)]


@pytest.mark.parametrize("objectives", ["error", "error,epochs"])
def test_minimize_keeps_gene_column_when_metric_has_same_name(objectives):
    def compute_metrics(genes):
        return {"error": 1 / genes["epochs"], "epochs": 3}

    run = run_minimize(compute_metrics, {"epochs": ne.Int(10, 99)}, objectives=objectives, evaluations=4)
    trials = run.trials()
    assert run.front()["epochs"].tolist() == [run.pick().genes["epochs"]]
    assert (trials["error"] == 1 / trials["epochs"]).all()
    assert trials["epochs_value"].tolist() == [3] * 4


@pytest.mark.parametrize(
    "gene", [ne.Int(0, 2**63 - 1), ne.Int(1, 2**64 - 1, log=True), ne.Int(-(2**63), 5), ne.Int(2**62 + 1, 2**62 + 9)]
)
def test_minimize_supports_full_int64_range(gene):
    space = GeneSpace({"seed": gene})
    assert space.decode([1])["seed"] == space.parse_genome({"seed": gene.high})["seed"] == gene.high
    assert space.decode([0])["seed"] == gene.low
    run = run_minimize(lambda genes: -genes["seed"], {"seed": gene}, start=[{"seed": gene.high}], evaluations=6)
    assert all(gene.low <= seed <= gene.high for seed in run.trials()["seed"].tolist())
    assert run.front()["seed"].tolist() == [gene.high]


def test_optimizer_strategy_converges_when_objective_has_large_offset():
    run = run_minimize(lambda genes: 1e9 + (genes["x"] - 2) ** 2, strategy="cma-es", population=8, evaluations=160)
    assert run.pick().genes["x"] == pytest.approx(2, abs=0.01)
