"""`predict`, `export`, `sample` and `report` never overwrite inputs, and write their output atomically."""

import os
import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest
from support import make_orders_table

import neuroevo as ne
from neuroevo.engine.security import make_certificates
from neuroevo.pipeline import diagnostics
from neuroevo.results.export.layout import FILE_NAMES
from neuroevo.results.files import check_output_path, stage_output_file
from neuroevo.storage.run_directory import RunDirectory

STORED = Path(__file__).parent / "stored" / "format-1"
COMMANDS = {
    "predict": (["predict", "run", "new.csv", "--out"], "output.csv"),
    "export": (["export", "run", "--to"], "output.onnx"),
    "sample": (["sample", "gan", "--out"], "output.csv"),
    "report": (["report", "run", "--out"], "output.html"),
}


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.fixture
def workspace(orders_run, orders_csv, tmp_path, monkeypatch):
    """A working directory with a search on train.csv, a generator run and new rows."""
    monkeypatch.chdir(tmp_path)
    manifest_path = shutil.copytree(orders_run.path, tmp_path / "run") / "run.json"
    manifest_path.write_text(manifest_path.read_text().replace(str(orders_csv), str(tmp_path / "train.csv")))
    shutil.copytree(STORED / "gan", "gan")
    shutil.copy(orders_csv, "train.csv")
    make_orders_table(5).to_csv("new.csv", index=False)
    return tmp_path


@pytest.fixture
def forbid_model_loading(monkeypatch):
    monkeypatch.setattr(RunDirectory, "read_weights", lambda *_: pytest.fail("A model was loaded."))


@pytest.mark.parametrize("name", COMMANDS)
def test_existing_file_is_replaced_only_with_force(workspace, command, name):
    arguments, output_name = COMMANDS[name]
    (output_path := workspace / output_name).write_text("edited")
    output_path.chmod(0o600)
    before = read_tree(workspace)
    assert "--force" in command(*arguments, output_name, status=2).err
    assert read_tree(workspace) == before
    command(*arguments, output_name, "--force")
    after = read_tree(workspace)
    assert [path for path in after if after[path] != before.get(path)] == [output_path]
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", COMMANDS)
def test_force_never_replaces_a_linked_input(workspace, command, forbid_model_loading, name, link):
    arguments, output_name = COMMANDS[name]
    run_directory = workspace / arguments[1]
    targets = [run_directory / "journal.jsonl", run_directory / "run.json", next(run_directory.glob("weights/*"))]
    targets += [workspace / "train.csv"] * (name != "sample") + [workspace / "new.csv"] * (name == "predict")
    for target in targets:
        link(target, output_name)
        before = read_tree(workspace)
        assert "even with --force" in command(*arguments, output_name, "--force", status=2).err
        assert read_tree(workspace) == before
        os.unlink(output_name)


@pytest.mark.parametrize(
    "output_name",
    ["train.csv", "run/../new.csv", "run/splits.npz", "run/recap.json", "gan/journal.jsonl", "gan/weights/new.csv"],
)
def test_force_never_replaces_data_or_files_of_any_run(workspace, command, forbid_model_loading, output_name):
    before = read_tree(workspace)
    assert "even with --force" in command("predict", "run", "new.csv", "--out", output_name, "--force", status=2).err
    assert read_tree(workspace) == before


def test_files_of_an_input_directory_or_export_are_protected(workspace, command):
    shutil.copytree(STORED / "export", "model")
    arguments = ["predict", "model", STORED / "rows.csv", "--force", "--out"]
    assert "even with --force" in command(*arguments, "model/model.json", status=2).err
    for _ in range(2):
        command(*arguments, "model/predictions.csv")
    (workspace / "images").mkdir()
    (workspace / "cats").mkdir()
    (workspace / "images" / "cats").symlink_to(workspace / "cats")
    (workspace / "images" / "loop").symlink_to(workspace / "images")
    for name in ("cats/0.png", "images/predictions.csv"):
        (workspace / name).touch()
    with pytest.raises(ne.InputError, match="is the input"):
        check_output_path(Path("cats/0.png"), True, [Path("images")])
    check_output_path(Path("images/predictions.csv"), True, [Path("images")])


def test_only_the_runs_own_report_is_refreshed(workspace):
    (report_path := workspace / "run" / "report.html").write_text("stale")
    assert "plotly" in ne.report("run").read_text()
    with pytest.raises(ne.InputError, match="already exists"):
        ne.report("gan", report_path)
    report_path.rename("thesis.html")
    report_path.symlink_to(workspace / "thesis.html")
    with pytest.raises(ne.InputError, match="already exists"):
        ne.report("run")


def test_report_path_is_checked_before_the_data_is_read(workspace, monkeypatch):
    monkeypatch.setattr(diagnostics, "compute_missing_diagnostics", lambda *_: pytest.fail("Data was read."))
    os.link("new.csv", "rows.html")
    with pytest.raises(ne.InputError, match="is the input"):
        ne.report("run", "rows.html", data="new.csv", force=True)


def test_sample_protects_the_training_data(workspace, command):
    run = ne.gan("train.csv", evaluations=1, effort=1, quiet=True)
    assert "is the input" in command("sample", run.path, "--out", "train.csv", "--force", status=2).err


def test_file_created_concurrently_is_not_overwritten(tmp_path):
    with pytest.raises(ne.InputError, match="already exists"), stage_output_file(tmp_path / "out.csv") as staged_path:
        staged_path.write_text("staged")
        (tmp_path / "out.csv").write_text("concurrent")
    assert read_tree(tmp_path) == {tmp_path / "out.csv": b"concurrent"}


@pytest.mark.parametrize("output_name", ["absent/out.csv", "gan", "new.csv/out.csv"])
def test_unwritable_path_is_rejected_before_loading_a_model(workspace, command, forbid_model_loading, output_name):
    assert "Cannot write" in command("predict", "run", "new.csv", "--out", output_name, status=2).err


def test_pipe_needs_no_force(workspace, command):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        command("predict", "run", "new.csv", "--out", "pipe")
        assert len(pd.read_csv(pipe)) == 5


@pytest.mark.parametrize("name", ["m.tflite", "m.TFLite", "m.h5", "m.keras", "m.mlpackage", "m.pt2", "m.onnx.gz"])
def test_unsupported_format_is_rejected_by_extension(workspace, command, forbid_model_loading, name):
    assert f"format {Path(name).suffix} is not supported" in command("export", "run", "--to", name, status=2).err
    assert not os.path.lexists(name)


@pytest.mark.parametrize("failing_rename", [1, 3, 6, 10])
def test_export_directory_is_replaced_atomically(workspace, monkeypatch, failing_rename):
    def write_files(model, module, directory):
        for name in FILE_NAMES:
            (directory / name).write_text("new")

    def replace_or_fail(source, target, replace=Path.replace):
        sources.append(source)
        if len(sources) == failing_rename:
            raise OSError("No space left on device")
        return replace(source, target)

    model, sources = ne.load("run").pick(), []
    (shutil.copytree(STORED / "export", workspace / "model.v2") / "notes.txt").write_text("unrelated")
    before = read_tree(workspace)
    monkeypatch.setattr("neuroevo.results.export.pytorch.write_pytorch_directory", write_files)
    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(ne.InputError, match="force=True"):
        model.export("model.v2")
    with pytest.raises(OSError, match="No space"):
        model.export("model.v2", force=True)
    assert read_tree(workspace) == before
    model.export("model.v2", force=True)
    contents = {path.name: content for path, content in read_tree("model.v2").items()}
    assert contents == dict.fromkeys(FILE_NAMES, b"new") | {"notes.txt": b"unrelated"}


def test_failed_write_creates_no_directory(workspace, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    model, before = ne.load("run").pick(), read_tree(workspace)
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    monkeypatch.setattr(Path, "write_text", raise_disk_full)
    for write in (model.export, make_certificates):
        with pytest.raises(OSError, match="No space"):
            write(workspace / "new" / "directory")
    assert read_tree(workspace) == before


def test_python_export_protects_the_training_data(workspace):
    os.link("train.csv", "model.onnx")
    for rule in ("best", "ensemble"):
        with pytest.raises(ne.InputError, match="is the input"):
            ne.load("run").pick(rule).export("model.onnx", force=True)
