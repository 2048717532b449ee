"""Detects a run whose time budget ended before any network was trained."""

from collections.abc import Mapping

from neuroevo.storage.run_state import RunState

#: The step counts from which a network counts as trained.
MIN_GRADIENT_STEPS, MIN_OTHER_STEPS = 30, 2


def check_training(state: RunState, min_step_counts: Mapping[int, int]) -> str | None:
    """Return a message if the time budget ran out before any network had its stage's `min_step_counts`."""
    if not state.budget.seconds or state.clock < state.budget.seconds / 2:
        return None
    step_counts: dict[int | None, int] = {}  # By trial, including the steps of inherited weights.
    for job_id, results in state.results.items():
        job = state.jobs[job_id]
        required_steps = min_step_counts.get(job.stage_index, MIN_OTHER_STEPS)
        required_steps = min(required_steps, (job.budget.quota.steps if job.budget else job.steps) or required_steps)
        for completed in job.get_completed_trials(results):
            step_counts[completed.id] = step_counts.get(completed.trial.warm_start_id, 0) + completed.result.steps
            if step_counts[completed.id] >= required_steps:
                return None
    return (
        f"The front is untrained: --time {state.budget.seconds:g}s ran out after "
        f"{max(step_counts.values(), default=0)} training steps. Run again with a larger --time."
    )
