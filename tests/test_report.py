"""The HTML report: its embedded data, and its behavior in a browser."""

import html
import json
import re
import shutil

import pandas as pd
import pytest
import torch
from support import SCRIPT_INJECTION, make_bar_images, run_small_search
from test_contract import SimulatedKill, kill_after_events

import neuroevo as ne


def divide_by_rounded_gene(genes):
    """Raise ZeroDivisionError for x below 0.7."""
    return 1 / round(genes["x"] - 0.2)


def read_report_data(path):
    return json.loads(re.search('type="application/json">(.*?)</script>', path.read_text())[1])


@pytest.fixture(scope="module")
def open_report():
    """A function that opens a report in Chromium. Any page error, dialog or network request fails the test."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page, violations = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: violations.append(error))
        page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or violations.append(request.url))

        def open_page(path):
            page.goto(path.as_uri())
            assert not violations
            return page

        yield open_page
        assert not violations


def test_confusion_matrix_matches_predictions_on_test_rows(orders_run, orders_csv, tmp_path):
    report, table = (
        read_report_data(ne.report(orders_run, tmp_path / "r.html")),
        pd.read_csv(orders_csv).iloc[orders_run.rows("test")],
    )
    best = next(model for model in report["models"] if model["row"]["id"] == report["picks"]["best"])
    labels, expected = (
        report["labels"],
        table.assign(prediction=orders_run.pick().predict(table))[["grade", "prediction"]],
    )
    actual = {(int(labels[a]), int(labels[b])): count for a, b, count in best["diagnosis"]["confusion"]}
    assert actual == expected.value_counts().to_dict()
    assert {report["columns"][column] for column, _ in best["diagnosis"]["dependence"][:2]} == {"size", "colour"}


def test_unfinished_run_gets_diagnostics_on_validation_rows(orders_csv, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        kill_after_events(patch, 6)
        run_small_search(shutil.copy(orders_csv, tmp_path / "orders.csv"), out=tmp_path / "run")
    assert {model["diagnosis"]["split"] for model in read_report_data(ne.report(tmp_path / "run"))["models"]} == {"val"}
    (tmp_path / "orders.csv").unlink()
    with pytest.warns(UserWarning, match="lacks"):
        assert read_report_data(ne.report(tmp_path / "run"))["models"][0]["diagnosis"] is None


def test_tracebacks_of_failed_trials_are_grouped_and_escaped(tmp_path, monkeypatch):
    start = [{"x": x} for x in (0.1, 0.2, 0.3, 0.4, 1.0)]
    run = ne.minimize(divide_by_rounded_gene, {"x": ne.Float(0, 2)}, start=start, evaluations=5, quiet=True)
    injection = f'Traceback (most recent call last):\n  File "<stdin>"\nValueError: </pre>{SCRIPT_INJECTION}'
    trials = run.trials().assign(traceback=[injection, "KeyError: 'x'", injection, None, None])
    monkeypatch.setattr(run, "trials", lambda: trials)
    page = ne.report(run, tmp_path / "report.html").read_text()
    entries = re.findall("<details><summary>([^<]*)</summary><pre>([^<]*)</pre></details>", page)
    actual = {title: html.unescape(text) for title, text in entries}
    assert actual == {"Trials 0, 2": injection, "Trial 1": "KeyError: 'x'"}
    assert SCRIPT_INJECTION not in page


def test_browser_shows_injected_markup_as_text_and_clicks_select_models(injection_run, open_report, tmp_path):
    page, front = open_report(ne.report(injection_run, tmp_path / "r.html")), injection_run.front()
    assert SCRIPT_INJECTION in page.inner_text("h1")
    assert SCRIPT_INJECTION in page.locator("#model .xtick").all_text_contents()
    page.select_option("#y", "test_error")
    assert page.text_content("#front .ytitle") == "test_error"
    page.click("#models tbody tr >> nth=-1")
    assert f"--pick {front['id'].iloc[-1]} " in page.inner_text("#model code")
    page.locator("#front .trace >> nth=-3").locator(".point").first.click(force=True)
    page.wait_for_selector(f"#model >> text=--pick {front['id'].iloc[0]} ")


def test_browser_renders_every_problem_kind(open_report, tmp_path):
    gan_options = {"evaluations": 2, "effort": 2, "critic_width": 8, "quiet": True}
    runs = {
        "ZeroDivisionError": ne.minimize(divide_by_rounded_gene, {"x": ne.Float(0, 2)}, evaluations=8, quiet=True),
        "evolve pso": ne.evolve(
            torch.nn.Linear(2, 1), score=lambda m: m.bias**2, method="pso", generations=2, quiet=True
        ),
        "Samples": ne.gan("example:iris", **gan_options),
        "Residuals": run_small_search("example:diabetes", evaluations=2, folds=0),
        "Saliency map": run_small_search(make_bar_images(), evaluations=1, encoding="graph", limit="flops<2m"),
    }
    for expected_text, run in runs.items():
        assert expected_text in open_report(ne.report(run, tmp_path / "r.html", force=True)).inner_text("main")
    dag_model = read_report_data(tmp_path / "r.html")["models"][0]
    assert len(dag_model["diagram"]) > len(dag_model["row"]["architecture"].split(" > "))
