"""Model selection, hypervolume, confidence intervals, plots and the comparison of runs."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, mannwhitneyu
from support import SCRIPT_INJECTION, make_orders_table, run_small_search

import neuroevo as ne
from neuroevo.problems.diagnostics import compute_error_interval

POINTS = {0: (10, 1), 1: (4, 2), 2: (3.1, 6), 3: (3, 10), 4: (11, 11)}
SCRIPTS = Path(__file__).parent.parent / "scripts"


@pytest.fixture(scope="module")
def five_point_run():
    """A run that evaluated each of POINTS once, as (error, size)."""

    def look_up_point(genes):
        return dict(zip(("error", "size"), POINTS[genes["x"]], strict=True))

    start = [{"x": x} for x in (4, 0, 1, 2, 3)]
    return ne.minimize(
        look_up_point, {"x": list(POINTS)}, objectives="error,size", start=start, evaluations=5, quiet=True
    )


def minimize_sphere(seed, evaluations=20, strategy="random", high=1):
    space = {name: ne.Float(-1, high) for name in "ab"}
    options = {"seed": seed, "evaluations": evaluations, "strategy": strategy, "population": 4, "quiet": True}
    return ne.minimize(lambda genes: genes["a"] ** 2 + genes["b"] ** 2, space, **options)


@pytest.mark.parametrize(
    ("pick_options", "expected_x"),
    [
        ({"within": "5%"}, 2),
        ({"which": "smallest", "within": 0.5}, 1),
        ({"within": 0}, 3),
        ({"weights": {"size": 1}}, 0),
        ({"weights": "error=20, size=1"}, 2),
        ({"which": "knee", "where": "size>5"}, 3),
    ],
)
def test_pick_selects_the_expected_point(five_point_run, pick_options, expected_x):
    assert five_point_run.pick(**pick_options).genes == {"x": expected_x}


@pytest.mark.parametrize(
    ("pick_options", "expected_message"),
    [
        ({"within": "few"}, "like 5%"),
        ({"weights": "eror=1"}, "mean 'error'"),
        ({"which": "knee", "within": 1}, "only one"),
    ],
)
def test_pick_rejects_invalid_options(five_point_run, pick_options, expected_message):
    with pytest.raises(ne.InputError, match=expected_message):
        five_point_run.pick(**pick_options)


def test_hypervolume_over_time_equals_the_dominated_area(five_point_run):
    actual = five_point_run.hypervolume({"error": 12, "size": 12})
    assert actual["hypervolume"].tolist() == pytest.approx([1, 22, 82, 87.4, 87.6])
    assert actual["evaluations"].tolist() == [1, 2, 3, 4, 5]


def test_error_interval_matches_wilson_and_has_nominal_coverage():
    wilson = binomtest(7, 50).proportion_ci(method="wilson")
    actual = compute_error_interval(np.eye(2)[[1] * 7 + [0] * 43], np.zeros(50, int))
    assert tuple(actual.values()) == pytest.approx(tuple(wilson), abs=1e-4)
    intervals = [
        compute_error_interval(residuals, np.zeros(200))
        for residuals in np.random.default_rng(0).normal(0, 3, (1000, 200))
    ]
    assert np.mean([bounds["error_low"] < 3 < bounds["error_high"] for bounds in intervals]) == pytest.approx(
        0.95, abs=0.02
    )


def test_plot_and_notebook_html_show_the_front(injection_run):
    front, figure = injection_run.front(), injection_run.plot("flops", "val_error")
    assert figure.data[1].x.tolist() == front["flops"].tolist()
    assert (front["test_error_low"] <= front["test_error"]).all()
    assert injection_run._repr_html_().count("<tr") == len(front) + 1
    function_run = ne.minimize(lambda _: 1, {SCRIPT_INJECTION: [SCRIPT_INJECTION]}, evaluations=1, quiet=True)
    assert SCRIPT_INJECTION not in function_run._repr_html_()


def test_compare_truncates_to_equal_cost_and_reports_p_values(command):
    runs = [minimize_sphere(seed) for seed in range(3)] + [minimize_sphere(seed, 30, "ga") for seed in range(3)]
    actual = json.loads(command("compare", *(run.path for run in runs), "--json").out)
    expected = [run.trials()["error"][:20].min() for run in runs]
    assert (actual["by"], actual["cost"]) == ("evaluations", 20)
    assert [row["best_error"] for row in actual["runs"]] == pytest.approx(expected)
    assert {row["method"] for row in actual["methods"]} == {"strategy=random", "strategy=ga"}
    assert actual["methods"][1]["p"] == pytest.approx(mannwhitneyu(expected[:3], expected[3:]).pvalue)
    assert [row["error"] for row in actual["front"]] == pytest.approx([min(expected)])


def test_compare_rejects_different_data_splits_or_spaces():
    options = {"evaluations": 1, "folds": 0}
    first = run_small_search(make_orders_table(), **options)
    for other in (
        run_small_search(make_orders_table(seed=1), **options),
        run_small_search(make_orders_table(), split_seed=1, **options),
        minimize_sphere(0, 2),
    ):
        with pytest.raises(ne.InputError, match="not comparable"):
            ne.compare([first, other])
    with pytest.raises(ne.InputError, match="spaces"):
        ne.compare([minimize_sphere(0, 2), minimize_sphere(0, 2, high=2)])


def test_compare_rejects_different_score_functions():
    module, options = torch.nn.Linear(1, 1), {"generations": 1, "quiet": True}
    runs = [ne.evolve(module, score=score, **options) for score in (lambda m: m.bias**2, lambda m: m.bias.abs())]
    with pytest.raises(ne.InputError, match="different loss or score functions"):
        ne.compare(runs)


def test_example_scripts_explore_front_and_errors(orders_run, orders_csv, tmp_path):
    model = runpy.run_path(SCRIPTS / "explore_front.py")["explore_front"](orders_run.path, tmp_path / "front.html")
    assert model.params <= orders_run.pick().params
    assert (tmp_path / "front.html").exists()
    misclassified_rows = runpy.run_path(SCRIPTS / "explore_mistakes.py")["find_misclassified_rows"](
        orders_run.path, orders_csv
    )
    assert len(misclassified_rows) == round(orders_run.pick().val_error * len(orders_run.rows("val")))
