"""The state of a run, accumulated from the events of its journal."""

from collections.abc import Mapping, Set
from typing import Any, Literal, NamedTuple

from neuroevo.core.budget import Budget
from neuroevo.core.records import DEFAULT_METRIC, CompletedTrial, Job, Trial, TrialResult
from neuroevo.storage import schema
from neuroevo.storage.schema import JsonObject, Totals


class ReplayEvent(NamedTuple):
    """One call that the planner received, which a resumed launch repeats to restore the planner's state."""

    kind: Literal["asked", "told", "reopened"]
    clock: float
    job: Job | None = None  #: None if `kind` is "reopened".


class RunState:
    """The trials, results and totals of a run. `apply` updates them with one event."""

    def __init__(self) -> None:
        self.primary_metric = DEFAULT_METRIC  #: From the manifest. Every decoded result receives it.
        self.trials: dict[int, Trial] = {}
        self.jobs: dict[int, Job] = {}
        self.results: dict[int, list[TrialResult]] = {}  #: By job id. Empty if the deadline passed before it started.
        self.end_times: dict[int, float] = {}  #: By job id, on the run's clock.
        self.completed_trials: list[CompletedTrial] = []
        self.failures: list[TrialResult] = []
        self.replay_events: list[ReplayEvent] = []  #: In journal order.
        self.completed_count = self.failed_count = 0  #: Candidates, by the outcome of their first trial.
        self.trial_count = 0  #: Trials that have a result.
        self.evaluation_count = 0  #: Evaluations of the objective.
        self.clock = self.busy_seconds = 0.0
        self.stage_summaries: list[JsonObject] = []  #: A summary of each stage, once the run has finished.
        self.budget = Budget()
        self.is_finished, self._finish_time = False, 0.0
        self.test_scores: dict[int, JsonObject] = {}  #: By trial id.
        self.function_fingerprint: str | None = None  #: The name and hash of a user's function, at the last launch.
        self.launches: list[tuple[float, int]] = []  #: The start time and the worker count of each launch.
        self.weights_checksums: dict[int, int] = {}  #: By trial id. Version 0.1.0 recorded none.
        self.has_gap = False  #: Whether an event was skipped because the event that it refers to is missing.

    def apply_event(self, event: Mapping[str, Any]) -> None:
        """Update the state with one decoded event of a journal or a snapshot."""
        self.clock = event["clock"]
        match event["event"]:
            case "launched":
                self.launches.append((self.clock, event.get("workers", 0)))
                self.function_fingerprint = event.get("function")
                if self.is_finished:
                    self.replay_events.append(ReplayEvent("reopened", self._finish_time))
                self.budget, self.is_finished, self.test_scores = schema.decode_budget(event["budget"]), False, {}
            case "asked":
                for job in map(schema.decode_job, event["jobs"]):
                    self.jobs[job.id] = job
                    for trial in job.trials:
                        self.trials[trial.id] = trial
                    self.replay_events.append(ReplayEvent("asked", self.clock, job))
            case "done" if event["job"] not in self.jobs:
                self.has_gap = True
            case "told" if event["job"] not in self.results:
                self.has_gap = True
            case "done":
                self.weights_checksums.update(event.get("weights_checksums", ()))
                results = [schema.decode_result(stored, self.primary_metric) for stored in event["results"]]
                self.results[event["job"]], self.end_times[event["job"]] = results, self.clock
                for result in results:
                    trial = self.trials[result.trial_id] = result.update_trial(self.trials[result.trial_id])
                    self._record_result(trial, result)
            case "told":
                self.replay_events.append(ReplayEvent("told", self.clock, self.jobs[event["job"]]))
            case "totals":
                self._restore_totals(schema.decode_totals(event))
            case "finished":
                self.is_finished = bool(self.launches)  # Without a `launched` line, the budget is unknown.
                self._finish_time, self.stage_summaries = self.clock, event["stages"]
                self.test_scores = {int(trial_id): scores for trial_id, scores in event["test_scores"].items()}
            case kind if kind != "interrupted":
                raise ValueError(f"unknown event {kind!r}")

    def create_snapshot_events(self, trial_ids: Set[int]) -> list[JsonObject]:
        """Return events that restore the totals, and the full records of `trial_ids` and of the last failure."""
        trial_ids = trial_ids | {failure.trial_id for failure in self.failures[-1:]}
        jobs = {job.id: job for job in self.jobs.values() if any(trial.id in trial_ids for trial in job.trials)}
        included_ids = (trial.id for job in jobs.values() for trial in job.trials)
        checksums = self.weights_checksums
        totals = Totals(
            completed_count=self.completed_count,
            failed_count=self.failed_count,
            trial_count=self.trial_count,
            evaluation_count=self.evaluation_count,
            busy_seconds=self.busy_seconds,
            has_gap=self.has_gap,
            weights_checksums=[(trial_id, checksums[trial_id]) for trial_id in included_ids if trial_id in checksums],
        )
        return [
            schema.encode_event("launched", 0, {"budget": self.budget}),
            schema.encode_event("asked", 0, {"jobs": list(jobs.values())}),
            *(
                schema.encode_event("done", self.end_times[job_id], {"job": job_id, "results": results})
                for job_id, results in self.results.items()
                if job_id in jobs
            ),
            schema.encode_totals(totals, self.clock),
        ]

    def _restore_totals(self, totals: Totals) -> None:
        self.completed_count, self.failed_count, self.trial_count = (
            totals.completed_count,
            totals.failed_count,
            totals.trial_count,
        )
        self.evaluation_count, self.busy_seconds, self.has_gap = (
            totals.evaluation_count,
            totals.busy_seconds,
            totals.has_gap,
        )
        self.weights_checksums.update(totals.weights_checksums)

    def _record_result(self, trial: Trial, result: TrialResult) -> None:
        self.trial_count += 1
        self.busy_seconds += result.seconds
        self.evaluation_count += result.evaluation_count
        if result.failure is None:
            self.completed_trials.append(CompletedTrial(trial, result))
            self.completed_count += trial.is_new_candidate
        else:
            self.failures.append(result)
            self.failed_count += trial.is_new_candidate
