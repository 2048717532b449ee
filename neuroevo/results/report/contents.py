"""The data that a report displays. report.js and the HTML template read its keys."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

import numpy as np

from neuroevo.core.records import CompletedTrial
from neuroevo.results.formatting import format_duration
from neuroevo.results.report.diagram import build_diagram
from neuroevo.results.run import Run
from neuroevo.results.selection import select_by_rule
from neuroevo.results.timeline import compute_hypervolumes
from neuroevo.storage.run_state import RunState

_MAX_PLOTTED_TRIALS = 2500
_MAX_SNAPSHOTS = 300
_MAX_ANCESTORS = 12
_MAX_FAILURE_REASONS = 30
_UTILIZATION_BIN_COUNT = 80

_Ancestor = TypedDict(
    "_Ancestor", {"id": int, "loss": float, "trials": int, "architecture": str, "crossed with": str}, total=False
)
_StageSummary = TypedDict(
    "_StageSummary",
    {"stage": str, "trials": int, "worker seconds": float, "best before": float | None, "best after": float | None},
    total=False,
)


def build_report_data(run: Run, diagnostics: Mapping[int, object]) -> dict[str, object]:
    """Return the JSON that the report embeds. `diagnostics` has, by trial id, those that the run does not store."""
    state, view, status, front = run.read_full_state(), run.view, run.status(), run.get_front_trials()
    trials_by_id = {completed.id: completed for completed in state.completed_trials}
    snapshots = _subsample_evenly(run.compute_front_snapshots(), _MAX_SNAPSHOTS)
    snapshots += [replace(last, seconds=state.clock) for last in snapshots[-1:]]
    failure_counts = Counter(str(result.failure) for result in state.failures).most_common(_MAX_FAILURE_REASONS)
    return {
        "name": run.path.name,
        "status": status | {"time": format_duration(status["seconds"])},
        "about": run.settings["description"],
        "objectives": run.objectives.objectives,
        "limits": list(map(str, run.objectives.constraints)),
        "warning": state.stage_summaries[-1].get("warning") if state.is_finished and state.stage_summaries else None,
        "standardized": bool(run.objectives.target_names),
        "logarithmic": run.objectives.log_scale,
        "axes": view.default_axes,
        "lead": run.objectives.primary,
        "order": run.front_columns,
        **view.describe_data(),
        "picks": {rule: select_by_rule(front, run.objectives, rule).id for rule in ("knee", "best")} if front else {},
        "models": [
            {
                "row": row,
                "ancestors": _list_ancestors(completed, trials_by_id),
                "command": view.format_usage_command(run.original_path, completed.id),
                "diagram": build_diagram(view, completed),
                "diagnosis": state.test_scores.get(completed.id, {}).get("diagnosis") or diagnostics.get(completed.id),
                "samples": view.preview_samples(completed),
            }
            for completed, row in zip(front, run.get_model_rows(front), strict=True)
        ],
        "trials": [
            {name: cell for name, cell in row.items() if isinstance(cell, int | float)}
            for row in run.get_model_rows(_subsample_evenly(state.completed_trials, _MAX_PLOTTED_TRIALS))
        ],
        "progress": {
            "seconds": [snapshot.seconds for snapshot in snapshots],
            "best": [snapshot.best_trial.loss for snapshot in snapshots],
            "hypervolume": compute_hypervolumes(run.objectives, [snapshot.front for snapshot in snapshots], None),
        },
        "stages": _summarize_stages(run, state),
        "failures": [{"trials": count, "reason": reason} for reason, count in failure_counts],
        "use": _compute_worker_utilization(state),
    }


def group_tracebacks(run: Run) -> dict[str, list[int]]:
    """Return the ids of the failed trials for each distinct traceback, in the order of first occurrence."""
    if not (failed_ids := {result.trial_id for result in run.read_full_state().failures}):
        return {}
    trial_ids, trials = defaultdict(list), run.trials()
    for row in trials[trials["id"].isin(failed_ids)].to_dict("records"):
        if isinstance(traceback := row.get("traceback"), str):  # pandas may turn None into NaN.
            trial_ids[traceback].append(row["id"])
    return dict(trial_ids)


def _subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def _list_ancestors(completed: CompletedTrial, trials_by_id: Mapping[int, CompletedTrial]) -> list[_Ancestor]:
    """Return the last trial of each architecture along the chain of first parents, newest first."""
    ancestors: list[_Ancestor] = []
    current: CompletedTrial | None = completed
    while current and len(ancestors) < _MAX_ANCESTORS:
        parent_ids = current.trial.parents
        if not ancestors or ancestors[-1]["architecture"] != current.architecture:
            ancestors.append(_Ancestor(id=current.id, loss=current.loss, trials=0, architecture=current.architecture))
        ancestors[-1]["trials"] += 1
        if len(parent_ids) > 1:
            ancestors[-1]["crossed with"] = str(parent_ids[1])
        current = trials_by_id.get(parent_ids[0]) if parent_ids else None
    return ancestors


def _summarize_stages(run: Run, state: RunState) -> list[_StageSummary]:
    """Return a row per phase of each stage. It is computed from the journal, so the run need not have finished."""
    summaries: dict[tuple[int, str], _StageSummary] = {}
    best_loss: float | None = None
    for job_id, results in state.results.items():
        job = state.jobs[job_id]
        stage, purpose = run.settings["stage"][job.stage_index], job.trials[0].purpose
        phase = (
            purpose if purpose in ("teacher", "ensemble", "finishing", "cross-validation") else stage.get("method", "")
        )
        label = f"{job.stage_index}: {stage['kind']} {phase}"
        summary = summaries.setdefault(
            (job.stage_index, phase), {"stage": label, "trials": 0, "worker seconds": 0, "best before": best_loss}
        )
        losses = [completed.loss for completed in job.get_completed_trials(results)]
        summary["best after"] = best_loss = min(losses if best_loss is None else [*losses, best_loss], default=None)
        summary["trials"] += len(results)
        summary["worker seconds"] += sum(result.seconds for result in results)
    return list(summaries.values())


def _compute_worker_utilization(state: RunState) -> dict[str, object]:
    """Return, for each time bin, its end, the mean number of busy workers, and the worker count at launch."""
    end_times = np.array(list(state.end_times.values()))
    durations = np.array([sum(result.seconds for result in results) for results in state.results.values()])
    edges = np.linspace(0, max(state.clock, 1e-3), _UTILIZATION_BIN_COUNT + 1)
    cumulative_busy_seconds = np.array([(edge - end_times + durations).clip(0, durations).sum() for edge in edges])
    launches = [(0, state.launches[0][1] if state.launches else 1), *state.launches]
    return {
        "seconds": edges[1:].tolist(),
        "busy": (np.diff(cumulative_busy_seconds) / edges[1]).tolist(),
        "workers": [[count or 1 for start, count in launches if start <= edge][-1] for edge in edges[1:]],
    }
