"""Summaries of a run's stages, and the warnings for stages that produced nothing."""

import math
import warnings
from collections import defaultdict
from typing import TypedDict

from neuroevo.core.errors import NoCandidateError
from neuroevo.pipeline.config import PipelineConfig
from neuroevo.results.formatting import format_count
from neuroevo.stages.sequence import StageSequence
from neuroevo.storage.run_state import RunState


class StageSummary(TypedDict):
    """One row of `Run.stages`. The keys are stored in the journal."""

    stage: int
    kind: str
    method: str | None
    models_in: int
    models_out: int
    models: list[int]
    too_large: int
    error_before: float | None
    error_after: float | None


def summarize_stage(config: PipelineConfig, stages: StageSequence, index: int) -> StageSummary:
    """Return the model counts and best losses of a started stage's inputs and outputs."""
    stage_config, stage = config.stage[index], stages.started_stages[index]
    inputs, outputs = stages.stage_inputs[index], stage.get_outputs()
    return {
        "stage": index,
        "kind": stage_config.kind,
        "method": getattr(stage_config, "method", None),
        "models_in": len(inputs),
        "models_out": len(outputs),
        "models": [completed.id for completed in outputs],
        "too_large": len(getattr(stage, "unsupported_inputs", ())),
        "error_before": min((completed.loss for completed in inputs), default=None),
        "error_after": min((completed.loss for completed in outputs), default=None),
    }


def format_stage_summary(summary: StageSummary) -> str:
    """Return the line that is logged when a stage ends."""
    name = " ".join(filter(None, (summary["kind"], summary["method"])))
    errors = [f"{error:.4g}" for error in (summary["error_before"], summary["error_after"]) if error is not None]
    best = f", best error {' -> '.join(errors)}" if summary["models_out"] else ""
    skipped = (
        f"; {summary['too_large']} too large for the method passed through unchanged" if summary["too_large"] else ""
    )
    return f"Stage {summary['stage']}, {name}: {format_count(summary['models_out'], 'model')}{best}{skipped}."


def report_failed_stages(config: PipelineConfig, stages: StageSequence, state: RunState) -> None:
    """Warn of each stage whose trials all failed, since it passes its inputs on as if they were its result.

    Raise NoCandidateError instead if no stage trained anything.
    """
    failures_by_stage: defaultdict[int, list[str | None]] = defaultdict(list)
    for job_id, results in state.results.items():
        failures_by_stage[state.jobs[job_id].stage_index] += [result.failure for result in results]
    for index, inputs in enumerate(stages.stage_inputs[1:] if state.completed_trials else ()):
        if not inputs and stages.stage_inputs[index]:
            warnings.warn(f"Stage {index} output no model, so the later stages had no input.", stacklevel=1)
    successful_kinds = {config.stage[index].kind for index, failures in failures_by_stage.items() if None in failures}
    for index, failures in failures_by_stage.items():
        if failures and all(failures):
            message = f"Every trial of the {config.stage[index].kind} stage failed. {failures[-1]}"
            if successful_kinds <= {"network"}:
                raise NoCandidateError(message)
            warnings.warn(message, stacklevel=1)


def compute_forecast_tau(state: RunState, stage_index: int) -> float | None:
    """Return Kendall's tau between a surrogate's predictions and the losses that were measured afterwards."""
    completed_trials = [
        completed
        for job_id, results in state.results.items()
        if state.jobs[job_id].stage_index == stage_index
        for completed in state.jobs[job_id].get_completed_trials(results)
    ]
    pairs = [
        (completed.trial.predicted_loss, completed.loss)
        for completed in completed_trials
        if completed.trial.predicted_loss is not None
    ]
    if len(pairs) < 2:
        return None
    from scipy.stats import kendalltau

    tau = float(kendalltau(*zip(*pairs, strict=True)).statistic)
    return round(tau, 3) if math.isfinite(tau) else None
