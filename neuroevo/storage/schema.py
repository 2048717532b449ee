"""The stored keys of a run, and the conversion of records to and from JSON. docs/runs.md describes the format.

No key is derived from an attribute name, so renaming an attribute cannot change the format. The decoders index a key
that every journal has, and use `get` for one that was added later.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from neuroevo.core.budget import Budget
from neuroevo.core.records import Job, Quota, Trial, TrialBudget, TrialResult, Usage

type JsonObject = dict[str, Any]
type ProblemKind = Literal["supervised", "module", "function", "gan"]

RUN_FORMAT = 2
#: The keys of run.json that every kind of problem has. Each kind adds its own.
MANIFEST_KEYS = frozenset({"format", "problem", "versions", "settings", "parallel", "goal"})
#: The keys of each journal event, besides `event`, `clock` and `crc32`.
EVENT_KEYS = {
    "launched": frozenset({"budget", "workers", "device", "function"}),
    "asked": frozenset({"jobs"}),
    "done": frozenset({"job", "results", "weights_checksums"}),
    "told": frozenset({"job"}),
    "interrupted": frozenset[str](),
    "finished": frozenset({"test_scores", "stages"}),
}


class Totals(NamedTuple):
    """The counters of a run, which the last event of a snapshot restores."""

    completed_count: int
    failed_count: int
    trial_count: int
    evaluation_count: int
    busy_seconds: float
    has_gap: bool
    weights_checksums: list[tuple[int, int]]


class Snapshot(NamedTuple):
    """The content of recap.json: a few events that replace the journal's first `line_count` lines for a reader."""

    byte_offset: int
    line_count: int
    events: list[JsonObject]
    tail_checksum: int  #: Of the journal's last bytes before `byte_offset`.


def encode_manifest(fields: Mapping[str, object]) -> JsonObject:
    """Return the content of a new run.json. Raise ValueError if `fields` lacks one of MANIFEST_KEYS."""
    manifest = {"format": RUN_FORMAT, **fields}
    if missing_keys := MANIFEST_KEYS - manifest.keys():
        raise ValueError(f"the manifest lacks the keys {sorted(missing_keys)}")
    return manifest


def encode_event(kind: str, clock: float, fields: Mapping[str, object]) -> JsonObject:
    """Return a journal event. Raise ValueError if `fields` has a key that EVENT_KEYS does not declare."""
    if undeclared_keys := fields.keys() - EVENT_KEYS[kind]:
        raise ValueError(f"the {kind!r} event does not declare the keys {sorted(undeclared_keys)}")
    return {"event": kind, "clock": clock, **fields}


def encode_record(record: object) -> JsonObject:
    """Return the stored form of a Budget, Job or TrialResult. It serves as the `default` of `json.dumps`."""
    if (encoder := _ENCODERS.get(type(record))) is None:
        raise TypeError(f"{type(record).__name__} has no stored form")
    return encoder(record)


def encode_snapshot(snapshot: Snapshot) -> JsonObject:
    """Return the content of recap.json."""
    return {
        "offset": snapshot.byte_offset,
        "lines": snapshot.line_count,
        "events": snapshot.events,
        "tail_checksum": snapshot.tail_checksum,
    }


def decode_snapshot(stored: JsonObject) -> Snapshot:
    """Invert `encode_snapshot`."""
    return Snapshot(stored["offset"], stored["lines"], stored["events"], stored["tail_checksum"])


def encode_totals(totals: Totals, clock: float) -> JsonObject:
    """Return the `totals` event, which occurs only in a snapshot."""
    return {
        "event": "totals",
        "clock": clock,
        "completed": totals.completed_count,
        "failed": totals.failed_count,
        "ended": totals.trial_count,
        "calls": totals.evaluation_count,
        "busy_seconds": totals.busy_seconds,
        "has_gap": totals.has_gap,
        "weights_checksums": totals.weights_checksums,
    }


def decode_totals(stored: Mapping[str, Any]) -> Totals:
    """Invert `encode_totals`."""
    return Totals(
        completed_count=stored["completed"],
        failed_count=stored["failed"],
        trial_count=stored["ended"],
        evaluation_count=stored["calls"],
        busy_seconds=stored["busy_seconds"],
        has_gap=stored["has_gap"],
        weights_checksums=stored["weights_checksums"],
    )


def _encode_budget(budget: Budget) -> JsonObject:
    return {"seconds": budget.seconds, "evaluations": budget.evaluations, "generations": budget.generations}


def decode_budget(stored: JsonObject) -> Budget:
    """Return the `budget` of a `launched` event. An absent limit is None."""
    return Budget(
        seconds=stored.get("seconds"), evaluations=stored.get("evaluations"), generations=stored.get("generations")
    )


def _encode_trial(trial: Trial) -> JsonObject:
    return {
        "id": trial.id,
        "candidate": trial.candidate_id,
        "genome": trial.genome,
        "architecture": trial.architecture,
        "cost": trial.cost,
        "purpose": trial.purpose,
        "rung": trial.rung,
        "start": trial.warm_start_id,
        "parents": trial.parents,
        "sparse": trial.is_sparse,
        "sparsity": trial.sparsity,
        "alternative": trial.alternative_index,
        "folds": trial.fold_count,
        "forecast": trial.predicted_loss,
        **({"teachers": trial.teacher_ids} if trial.teacher_ids else {}),
    }


def _decode_trial(stored: JsonObject) -> Trial:
    return Trial(
        id=stored["id"],
        candidate_id=stored["candidate"],
        genome=stored["genome"],
        architecture=stored["architecture"],
        cost=stored["cost"],
        purpose=stored["purpose"],
        rung=stored["rung"],
        warm_start_id=stored["start"],
        parents=tuple(stored["parents"]),
        is_sparse=stored["sparse"],
        sparsity=stored["sparsity"],
        alternative_index=stored["alternative"],
        fold_count=stored.get("folds", 0),
        predicted_loss=stored.get("forecast"),
        teacher_ids=tuple(stored.get("teachers", ())),
    )


def _encode_trial_budget(budget: TrialBudget) -> JsonObject:
    quota, spent = budget.quota, budget.spent
    return {
        "quota": {"steps": quota.steps, "calls": quota.evaluation_count, "seconds": quota.seconds},
        "spent": {"steps": spent.steps, "calls": spent.evaluation_count, "seconds": spent.seconds},
        "pause": budget.pause_after,
        "resumes": budget.resumes,
    }


def _decode_trial_budget(stored: JsonObject) -> TrialBudget:
    quota, spent = stored["quota"], stored["spent"]
    return TrialBudget(
        quota=Quota(steps=quota["steps"], evaluation_count=quota["calls"], seconds=quota["seconds"]),
        spent=Usage(steps=spent["steps"], evaluation_count=spent["calls"], seconds=spent["seconds"]),
        pause_after=stored["pause"],
        resumes=stored["resumes"],
    )


def _encode_job(job: Job) -> JsonObject:
    return {
        "trials": [_encode_trial(trial) for trial in job.trials],
        "steps": job.steps,
        "work": job.step_seconds,
        "until": job.deadline,
        "stage": job.stage_index,
        "leg": _encode_trial_budget(job.budget) if job.budget else None,
    }


def decode_job(stored: JsonObject) -> Job:
    """Return one of the `jobs` of an `asked` event."""
    return Job(
        trials=tuple(map(_decode_trial, stored["trials"])),
        steps=stored["steps"],
        step_seconds=stored["work"],
        deadline=stored["until"],
        stage_index=stored["stage"],
        budget=_decode_trial_budget(stored["leg"]) if stored["leg"] else None,
    )


def _encode_result(result: TrialResult) -> JsonObject:
    stored: JsonObject = {
        "trial": result.trial_id,
        "metrics": result.metrics,
        "failure": result.failure,
        "steps": result.steps,
        "seconds": result.seconds,
        "scoring_seconds": result.scoring_seconds,
        "device": result.device,
        "precision": result.precision,
        "calls": result.evaluation_count,
        "paused": result.paused,
        "alternatives": result.alternative_count,
        "cross_validated": result.cross_validation_loss,
        "architecture": result.architecture,
        "supersedes": result.supersedes,
    }
    optional = {"traceback": result.traceback, "genome": result.genome, "importances": result.column_importances}
    return stored | {key: value for key, value in optional.items() if value is not None}


def decode_result(stored: JsonObject, primary_metric: str) -> TrialResult:
    """Return one of the `results` of a `done` event. `primary_metric` is stored once, in the manifest."""
    return TrialResult(
        trial_id=stored["trial"],
        metrics=stored["metrics"],
        failure=stored["failure"],
        steps=stored["steps"],
        seconds=stored["seconds"],
        scoring_seconds=stored["scoring_seconds"],
        device=stored["device"],
        precision=stored["precision"],
        evaluation_count=stored["calls"],
        paused=stored["paused"],
        alternative_count=stored["alternatives"],
        cross_validation_loss=stored.get("cross_validated"),
        architecture=stored.get("architecture"),
        supersedes=stored.get("supersedes", False),
        traceback=stored.get("traceback"),
        primary_metric=primary_metric,
        genome=stored.get("genome"),
        column_importances=stored.get("importances"),
    )


_ENCODERS: dict[type, Callable[[Any], JsonObject]] = {
    Budget: _encode_budget,
    Job: _encode_job,
    TrialResult: _encode_result,
}
