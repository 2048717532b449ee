"""Damage to a journal or to weights is detected, deletes nothing, and has a remedy that works."""

import json
import re
import shutil
import subprocess

import pytest
from support import get_reproducible_results, make_orders_table, run_small_search
from test_output_files import STORED, read_tree

import neuroevo as ne

TABLE = make_orders_table()
OPTIONS = {"evaluations": 16, "folds": 0, "pack": False, "limit": "params<300"}


@pytest.fixture(scope="module")
def intact_run(tmp_path_factory):
    return run_small_search(TABLE, out=tmp_path_factory.mktemp("intact") / "run", **OPTIONS)


@pytest.fixture
def run_directory(intact_run, tmp_path):
    return shutil.copytree(intact_run.path, tmp_path / "my run")


def extend_run(run_directory):
    return run_small_search(TABLE, out=run_directory, **OPTIONS | {"evaluations": 17})


def assert_resume_is_refused(run_directory, pattern):
    before = read_tree(run_directory)
    with pytest.raises(ne.InputError, match=pattern) as raised:
        extend_run(run_directory)
    assert read_tree(run_directory) == before
    return str(raised.value)


def run_suggested_command(message, program):
    subprocess.run(re.search(f"`({program} .*?)`", message)[1], shell=True, check=True)


def assert_restore_recovers(message, run_directory, intact_run):
    run_suggested_command(message, "cp")
    assert get_reproducible_results(ne.load(run_directory)) == get_reproducible_results(intact_run)
    assert extend_run(run_directory).evaluations == 17
    assert (run_directory / "journal.backup").read_bytes() == (run_directory / "journal.jsonl").read_bytes()


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def test_deleted_journal_is_refused_and_both_remedies_work(intact_run, run_directory, tmp_path, command):
    (run_directory / "journal.jsonl").unlink()
    message = assert_resume_is_refused(run_directory, "journal.jsonl is missing.*backup.*new --out")
    assert "is missing" in command("status", run_directory, status=2).err
    assert get_reproducible_results(
        run_small_search(TABLE, out=tmp_path / "new", **OPTIONS)
    ) == get_reproducible_results(intact_run)
    assert_restore_recovers(message, run_directory, intact_run)


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.3, 0.6])
def test_truncated_journal_is_refused(intact_run, run_directory, kept_fraction):
    content = (journal_path := run_directory / "journal.jsonl").read_bytes()
    journal_path.write_bytes(content[: int(kept_fraction * len(content))])
    message = assert_resume_is_refused(run_directory, "nothing was deleted.*is truncated")
    with pytest.warns(UserWarning, match="is truncated"):
        run = ne.load(run_directory)
    assert all(len(run.pick(row["id"]).predict(TABLE)) == len(TABLE) for row in run.get_front_rows())
    assert_restore_recovers(message, run_directory, intact_run)


def test_journal_shorter_than_its_backup_is_refused(intact_run, run_directory):
    lines = (journal_path := run_directory / "journal.jsonl").read_bytes().splitlines(keepends=True)
    journal_path.write_bytes(b"".join(lines[:-2]))
    message = assert_resume_is_refused(run_directory, "journal.backup has 2 more lines")
    assert_restore_recovers(message, run_directory, intact_run)


def test_journal_truncated_after_the_last_asked_line_is_refused(tmp_path):
    options = OPTIONS | {"evaluations": 3, "finish": 0, "stop_early": False}
    run_small_search(TABLE, out=tmp_path, **options)
    lines = (journal_path := tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    journal_path.write_text("".join(lines[:2]))
    with pytest.raises(ne.InputError, match="lacks 3 jobs' results"):
        run_small_search(TABLE, out=tmp_path, **options)


@pytest.mark.parametrize("damage", ["tensor", "header", "truncated", "swapped", "deleted"])
def test_damaged_weights_are_refused_and_other_models_load(intact_run, run_directory, damage):
    best_id = intact_run.pick().id
    path = run_directory / "weights" / f"{best_id}.safetensors"
    other_path = next(other for other in path.parent.iterdir() if other != path)
    {
        "tensor": lambda: flip_bit(path, -4),
        "header": lambda: flip_bit(path, 12),
        "truncated": lambda: path.write_bytes(path.read_bytes()[:-9]),
        "swapped": lambda: shutil.copy(other_path, path),
        "deleted": path.unlink,
    }[damage]()
    pattern = f"{path.name} is (corrupt|missing).*backup"
    with pytest.raises(ne.InputError, match=pattern):
        ne.load(run_directory).pick()
    assert_resume_is_refused(run_directory, pattern)
    assert len(ne.load(run_directory).pick(other_path.stem).predict(TABLE)) == len(TABLE)


def test_snapshot_keeps_checksums_and_is_ignored_after_a_journal_edit(tmp_path, monkeypatch):
    monkeypatch.setattr("neuroevo.storage.run_directory._LINES_BETWEEN_SNAPSHOTS", 1)
    expected_front = run_small_search(TABLE, out=tmp_path, **OPTIONS).get_front_rows()
    flip_bit(tmp_path / "weights" / f"{expected_front[0]['id']}.safetensors", -4)
    with pytest.raises(ne.InputError, match="checksum mismatch"):
        ne.load(tmp_path).pick("smallest")
    journal_path = tmp_path / "journal.jsonl"
    journal_path.write_text(journal_path.read_text().partition("\n")[2])
    assert ne.load(tmp_path).get_front_rows() == expected_front


def test_weights_without_a_checksum_are_checked_for_structure(tmp_path):
    run = ne.load(shutil.copytree(STORED / "search", tmp_path / "run"))
    path = run.path / "weights" / f"{run.pick().id}.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ne.InputError, match=f"{path.name} is corrupt"):
        run.pick()


def test_corrupt_export_weights_are_refused(intact_run, tmp_path):
    model = intact_run.pick()
    flip_bit(model.export(tmp_path) / "model.safetensors", -4)
    with pytest.raises(ne.InputError, match=r"model\.safetensors is corrupt.*--force"):
        ne.load_export(tmp_path)
    assert (
        ne.load_export(model.export(tmp_path, force=True)).predict_outputs(TABLE) == model.predict_outputs(TABLE)
    ).all()


@pytest.mark.parametrize("event", ["asked", "done", "finished"])
def test_corrupt_line_is_recovered_from_the_backup(intact_run, run_directory, event):
    lines = (journal_path := run_directory / "journal.jsonl").read_bytes().splitlines(keepends=True)
    index = max(index for index, line in enumerate(lines) if json.loads(line)["event"] == event)
    # The flipped digit leaves valid JSON, so only the checksum can detect it.
    flip_bit(journal_path, len(b"".join(lines[:index])) + lines[index].index(b".") + 1)
    with pytest.raises(ne.InputError, match="checksum mismatch"):
        ne.load(run_directory).front()
    message = assert_resume_is_refused(run_directory, f"line {index + 1} of")
    assert_restore_recovers(message, run_directory, intact_run)


@pytest.mark.filterwarnings("ignore:Some models may be absent")
@pytest.mark.parametrize("index", range(11))
def test_corrupt_line_without_a_backup_can_be_removed(tmp_path, index):
    run_directory = shutil.copytree(STORED / "search", tmp_path / "my run")
    lines = (journal_path := run_directory / "journal.jsonl").read_bytes().splitlines(keepends=True)
    lines[index] = b"\xff\0" + lines[index][9:]
    journal_path.write_bytes(b"".join(lines))
    with pytest.raises(ne.InputError, match=f"line {index + 1} of") as raised:
        ne.load(run_directory).front()
    run_suggested_command(str(raised.value), "sed")
    run = ne.load(run_directory)
    assert run.get_front_rows()
    assert all(len(run.pick(row["id"]).predict(STORED / "rows.csv")) for row in run.get_front_rows())
    assert len(run.trials()) >= 4
