"""The declared keys of the run format, and the migration from format 1."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from test_output_files import read_tree

import neuroevo as ne
from neuroevo.core.budget import Clock
from neuroevo.core.records import Job, Quota, Trial, TrialBudget, TrialResult, Usage
from neuroevo.storage import schema
from neuroevo.storage.migrations import upgrade_manifest
from neuroevo.storage.run_directory import LOG_FILE, RunDirectory, RunWriter, is_run_entry

STORED_DIRECTORY = Path(__file__).parent / "stored"
SEARCH_OPTIONS = {"effort": 20, "limit": "params<200", "folds": 0, "quiet": True}
#: No field has its default value, and no two fields of a record are equal, so a dropped or swapped field is detected.
TRIAL = Trial(1, 2, {"width": 3}, "dense", {"params": 4}, "prune", 5, 6, (7, 8), True, 0.5, 9, 10, 0.25, (20, 21))
JOB = Job((TRIAL,), 11, 0.125, 12.5, 13, TrialBudget(Quota(14, 15, 16.5), Usage(17, 18, 19.5), "by time", True))
RESULT = TrialResult(
    *(1, {"auc": 0.5}, "failed", 2, 3.5, 4.5, "cpu", "float32", 5, True, 6, 0.75, "conv", True, "Traceback", "auc"),
    *({"members": []}, "907"),
)


def convert_to_json(record):
    return json.loads(json.dumps(record, default=schema.encode_record))


def read_manifest(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def extend_stored_search(run_directory, **options):
    return ne.search(STORED_DIRECTORY / "format-1" / "rows.csv", out=run_directory, **SEARCH_OPTIONS | options)


@pytest.fixture
def format_1_run(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "format-1" / "search", tmp_path / "run")


def test_every_record_field_survives_a_round_trip():
    for record in (TRIAL, JOB, JOB.budget, JOB.budget.quota, JOB.budget.spent, RESULT):
        assert all(getattr(record, field.name) != field.default for field in dataclasses.fields(record))
    assert schema.decode_job(convert_to_json(JOB)) == JOB
    assert schema.decode_result(convert_to_json(RESULT), "auc") == RESULT


def test_stored_records_are_written_back_with_the_same_keys_and_values():
    lines = [line for path in STORED_DIRECTORY.rglob("journal.jsonl") for line in path.read_text().splitlines()]
    events = list(map(json.loads, lines))
    assert {event["event"] for event in events} >= {"asked", "done"}
    for event in events:
        assert event.keys() - {"event", "clock", "crc32"} <= schema.EVENT_KEYS[event["event"]]
        for stored in event.get("jobs", ()):
            assert convert_to_json(schema.decode_job(stored)) == stored
        for stored in event.get("results", ()):
            assert convert_to_json(schema.decode_result(stored, "error")).items() >= stored.items()


def test_undeclared_keys_and_records_are_rejected():
    with pytest.raises(ValueError, match="job_id"):
        schema.encode_event("told", 0, {"job_id": 0})
    with pytest.raises(ValueError, match="problem"):
        schema.encode_manifest({})
    with pytest.raises(TypeError, match="Clock"):
        convert_to_json(Clock())


def test_loss_is_the_primary_objective_whatever_the_metric_order(format_1_run, tmp_path):
    manifest = RunDirectory(format_1_run).read_manifest()
    manifest["goal"]["lead"] = "log_loss"
    with RunWriter(tmp_path / "new", Clock()) as writer:
        writer.create_run(manifest, {})
        writer.append_event("asked", jobs=[JOB])
        writer.append_event("done", job=JOB.id, results=[TrialResult(JOB.id, {"error": 0.25, "log_loss": 0.5})])
    for state in (writer.state, RunDirectory(tmp_path / "new").read_journal()):
        assert [completed.loss for completed in state.completed_trials] == [0.5]


@pytest.mark.parametrize(
    ("name", "problem", "pixel_type"),
    [
        ("format-1/search", "supervised", "legacy"),
        ("format-1/gan", "gan", "legacy"),
        ("format-1/minimize", "function", None),
        ("format-1-methods/finished/evolve", "module", None),
    ],
)
def test_migration_infers_problem_and_fills_defaults(name, problem, pixel_type):
    stored = read_manifest(STORED_DIRECTORY / name)
    manifest = upgrade_manifest(stored, Path(name))
    assert (manifest["format"], manifest["problem"]) == (2, problem)
    assert manifest["settings"]["data"]["pixel_type"] == pixel_type
    assert ("sources" in manifest, "leaks" in manifest) == (pixel_type is not None, problem == "supervised")
    assert stored == read_manifest(STORED_DIRECTORY / name)
    assert upgrade_manifest(copy.deepcopy(manifest), Path(name)) == manifest


@pytest.mark.parametrize(
    ("method", "expected_key"),
    [("pso", "l2_penalty"), ("openai-es", "weight_decay"), ("low-rank-es", "weight_decay"), ("pgpe", "weight_decay")],
)
def test_migration_renames_only_the_scoring_weight_decay(format_1_run, method, expected_key):
    def create_stages(key):
        return [
            {"kind": "network", "weight_decay": 0.1},
            {"kind": "search", "genes": {"weight_decay": [0.1]}, "trainer": ["auto", {"method": method, key: 0.2}]},
            {"kind": "evolve", "method": method, key: 0.3},
        ]

    stored = read_manifest(format_1_run)
    stored["settings"]["stage"] = create_stages("weight_decay")
    assert upgrade_manifest(stored, format_1_run)["settings"]["stage"] == create_stages(expected_key)


def test_only_an_accepted_resume_rewrites_the_manifest(format_1_run):
    original_tree, original_journal = read_tree(format_1_run), (format_1_run / "journal.jsonl").read_bytes()
    ne.load(format_1_run).front()
    assert read_tree(format_1_run) == original_tree
    with pytest.raises(ne.InputError, match="different run"):
        extend_stored_search(format_1_run, evaluations=6, seed=7)
    assert read_manifest(format_1_run)["format"] == 1
    for evaluation_count in (6, 7):  # The second launch reads the rewritten manifest.
        assert extend_stored_search(format_1_run, evaluations=evaluation_count).evaluations == evaluation_count
        assert read_manifest(format_1_run).items() >= {"format": 2, "problem": "supervised"}.items()
    assert (format_1_run / "journal.jsonl").read_bytes().startswith(original_journal)


def test_newer_format_is_rejected_without_modifying_the_run(format_1_run):
    (format_1_run / "run.json").write_text(json.dumps({"format": schema.RUN_FORMAT + 1}))
    original_tree = read_tree(format_1_run)
    with pytest.raises(ne.InputError, match="from a newer neuroevo"), RunWriter(format_1_run, Clock()):
        pass
    assert read_tree(format_1_run) == original_tree


def test_log_file_belongs_to_the_run(format_1_run, tmp_path):
    assert is_run_entry(format_1_run / LOG_FILE)
    (output_directory := tmp_path / "new").mkdir()
    (output_directory / LOG_FILE).touch()
    RunDirectory(output_directory).validate_output_directory()
    (output_directory / "notes.txt").touch()
    with pytest.raises(ne.InputError, match="holds other files"):
        RunDirectory(output_directory).validate_output_directory()
