"""The command-line interface, mostly run in subprocesses."""

import asyncio
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
from support import (
    CLI_COMMAND,
    get_reproducible_results,
    make_orders_table,
    read_events,
    run_cli,
    run_small_search,
    wait_until,
)

import neuroevo as ne
from neuroevo.engine import host


def test_search_prints_front_and_inferred_target(orders_csv, tmp_path):
    process = run_cli("search", orders_csv, "--evaluations", 4, "--set", "effort=3", "--workers", 0, cwd=tmp_path)
    assert process.stdout.split()[:6] == ["id", "params", "flops", "val_error", "test_error", "test"]
    assert "Target 'grade' (the last column)" in process.stderr
    assert ne.load(tmp_path / "runs" / "shop").evaluations == 4


def test_front_status_and_list_print_machine_readable_output(orders_run, command):
    front = json.loads(command("front", orders_run.path, "--json").out)
    assert front == orders_run.get_front_rows()
    filtered_csv = command("front", orders_run.path, "--csv", "--where", f"params<={front[0]['params']}").out
    assert pd.read_csv(io.StringIO(filtered_csv))["id"].tolist() == [front[0]["id"]]
    status = json.loads(command("status", orders_run.path, "--json").out)
    assert (status["state"], status["completed"], status["failed"]) == ("finished", 24, 0)
    names = {entry["name"] for entry in json.loads(run_cli("list", "--json").stdout)}
    assert names >= {"mlp", "cnn", "nsga2", "ga", "random", "adam", "search"}


@pytest.mark.parametrize("command", ["--help", "front", "status"])
def test_read_only_commands_import_no_heavy_library(orders_run, command):
    arguments = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:], command, orders_run.path]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "distributed", "sklearn", "scipy"}


def test_worker_passes_scheduler_timeout_to_its_workers(command, monkeypatch):
    timeouts = []

    def create_failing_nanny(address, death_timeout, **options):
        timeouts.append(death_timeout)
        startup = asyncio.get_running_loop().create_future()
        startup.set_exception(TimeoutError())
        return startup

    monkeypatch.setattr(host, "GpuPinnedNanny", create_failing_nanny)
    monkeypatch.setattr(host, "kill_workers", lambda nannies: None)
    output = command("worker", "127.0.0.1:1", "--workers=1", "--device=cpu", "--scheduler-timeout=2m", status=1)
    assert timeouts == [120]
    assert "120 s (--scheduler-timeout)" in output.err


def test_help_and_export_print_no_library_warning(orders_run, tmp_path):
    assert run_cli("--help").stderr == ""
    for name in ("model.onnx", "model"):
        process = run_cli("export", orders_run.path, "--to", tmp_path / name)
        [message] = (process.stdout + process.stderr).splitlines()
        assert message.startswith("Checked and wrote model")


def test_predict_on_raw_test_rows_reproduces_the_test_error(orders_run, tmp_path, command):
    rows = make_orders_table().iloc[orders_run.rows("test")]
    rows.drop(columns="grade").to_csv(tmp_path / "new.csv", index=False)
    run_cli("predict", orders_run.path, tmp_path / "new.csv", "--pick", "knee", "--out", tmp_path / "out.csv")
    is_misclassified = pd.read_csv(tmp_path / "out.csv")["prediction"] != rows["grade"].to_numpy()
    assert is_misclassified.mean() == orders_run.pick("knee").test_error
    overwrite_attempt = command(
        "predict", orders_run.path, tmp_path / "new.csv", "--out", tmp_path / "new.csv", status=2
    )
    assert "lost" in overwrite_attempt.err


def test_user_text_is_not_interpreted_as_markup_or_formula(tmp_path, command):
    table = make_orders_table()
    table["[bold]grade"] = table.pop("grade").map({3: "=1+1", 7: "-1", 20: "@SUM(A1)"})
    table.to_csv(data := tmp_path / "injection.csv", index=False)
    options = ("--evaluations", 6, "--set", "effort=20", "--set=finish=0", "--workers", 0, "--out", tmp_path / "run")
    assert "'[bold]grade'" in command("search", data, *options).err
    assert set(command("predict", tmp_path / "run", data).out.split()) == {"prediction", "'=1+1", "-1", "'@SUM(A1)"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [(["--target", "grad"], "'grade'"), (["--target", "shop"], "single class"), (["--set", "efort=3"], "'effort'")],
)
def test_bad_input_exits_2_with_one_message(orders_csv, tmp_path, arguments, expected_message):
    process = run_cli(
        "search", orders_csv, *arguments, *["--workers=0"] * ("shop" in arguments), status=2, cwd=tmp_path
    )
    [message] = process.stderr.splitlines()
    assert expected_message in message
    assert not process.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_no_successful_candidate_exits_3(orders_csv, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "divergent.toml").write_text(
        "depth = {min=2, max=2}\nlayers.dense.width = {min=8, max=9}\ngenes.rate = [1e30]"
    )
    options = ("--encoding", "divergent.toml", "--workers", 0, "--set", "effort=5")
    assert "Diverged" in command("search", orders_csv, *options, status=3).err


@pytest.mark.slow
def test_signal_leaves_resumable_run_and_no_worker_process(orders_csv, small_mlp, tmp_path):
    options = {"encoding": small_mlp, "evaluations": 200, "parallel": 3, "out": tmp_path / "run"}
    flags = [f"--{name}={value}" for name, value in options.items()] + ["--set=effort=10", "--set=population=4"]
    arguments = ["search", str(orders_csv), "--workers=1", *flags]
    cases = [(os.kill, signal.SIGKILL, -9), (os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, 130)]
    for send_signal, signal_number, exit_code in cases:
        done_count = len(read_events(tmp_path / "run", "done"))
        with subprocess.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.PIPE, start_new_session=True) as driver:
            wait_until(lambda done_count=done_count: len(read_events(tmp_path / "run", "done")) > done_count)
            children = psutil.Process(driver.pid).children(recursive=True)
            send_signal(driver.pid, signal_number)
            stderr = driver.communicate(timeout=60)[1].decode()
            assert "Traceback" not in stderr, stderr
        assert driver.returncode == exit_code
        wait_until(lambda children=children: not any(map(is_process_alive, children)), 20)
        assert ne.load(tmp_path / "run").status()["state"] == "interrupted"
    run_cli(*arguments, "--workers=0")
    uninterrupted = run_small_search(orders_csv, effort=10, **options | {"out": None})
    assert get_reproducible_results(ne.load(tmp_path / "run")) == get_reproducible_results(uninterrupted)


def test_signal_suppressed_by_a_library_still_stops_the_run(orders_csv, tmp_path):
    script = """
import contextlib, signal
from neuroevo.cli.main import main
from neuroevo.engine.loop import Loop

def record_after_signal(self, record=Loop._record_ended_jobs):
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)
    record(self)

Loop._record_ended_jobs = record_after_signal
main()
"""
    arguments = ["search", orders_csv, "--workers=0", "--evaluations=50", "--set=effort=2", "--out", tmp_path / "run"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 130


def is_process_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_top_level_encodings_directory_cannot_shadow_the_standard_library():
    assert {path.suffix for path in (Path(__file__).parent.parent / "encodings").iterdir()} == {".toml"}
