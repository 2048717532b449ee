"""A dry run: it times the first seconds of a run in a temporary directory, and extrapolates to the budget."""

from contextlib import suppress
from pathlib import Path

from neuroevo.core.budget import Budget, Clock
from neuroevo.pipeline.config import PipelineConfig
from neuroevo.pipeline.runner import Runner
from neuroevo.results.formatting import format_count, format_duration
from neuroevo.storage.run_directory import RunDirectory
from neuroevo.storage.run_state import RunState

# A dry run stops after _MIN_SECONDS if it has _MIN_TRIAL_COUNT results, and otherwise after _MAX_SECONDS.
_MIN_SECONDS, _MAX_SECONDS, _MIN_TRIAL_COUNT = 8, 60, 6
_ASHA_COST_FACTOR = 2.5  # A candidate's mean cost including its promotions, divided by that of its first trial.


class StopRun(Exception):
    """Raised by a progress callback to end the run early."""


def run_dry_run(runner: Runner, output_directory: Path, scratch_directory: Path) -> str:
    """Run briefly in `scratch_directory`, and return an estimate of what the budget allows.

    Raise InputError if the real run could not use `output_directory`, which is only read.
    """
    runner.validate_stored_run(directory := RunDirectory(output_directory))
    directory.validate_output_directory()
    budget = runner.launch_config.budget
    if runner.config.stage[0].kind in ("network", "gan"):  # Its jobs would be as long as the budget.
        short_config = runner.launch_config.model_copy(update={"time": _MIN_SECONDS})
        runner = Runner(runner.config, short_config, runner.problem, runner.start_executor, runner.progress)
    if teacher_fraction := runner.teacher_fraction:  # A teacher could outlast the dry run.
        stages = [runner.config.stage[0].model_copy(update={"teach": 0}), *runner.config.stage[1:]]
        config = runner.config.model_copy(update={"stage": stages})
        runner = Runner(config, runner.launch_config, runner.problem, runner.start_executor, runner.progress)
    with suppress(StopRun):
        runner.run(scratch_directory, Clock(), _stop_when_timed)
    state = RunDirectory(scratch_directory).read_journal()
    return _format_estimate(state, runner.config, budget, runner.concurrency.worker_count, teacher_fraction)


def _get_elapsed_seconds(state: RunState) -> float:
    """Return the time since the first job was submitted, which excludes start-up."""
    return state.clock - state.replay_events[0].clock


def _stop_when_timed(state: RunState) -> None:
    required_seconds = _MIN_SECONDS if len(state.completed_trials) >= _MIN_TRIAL_COUNT else _MAX_SECONDS
    if state.completed_trials and _get_elapsed_seconds(state) >= required_seconds:
        raise StopRun


def _measure_throughput(state: RunState, config: PipelineConfig, worker_count: int) -> tuple[str, int, float]:
    """Return the unit of work, the number of units that were timed, and the budget's seconds that they represent."""
    stage, results = config.stage[0], [result for results in state.results.values() for result in results]
    if stage.kind in ("search", "minimize"):
        durations = [result.seconds for result in results if state.trials[result.trial_id].purpose == "new"]
        seconds = sum(durations) / worker_count * (_ASHA_COST_FACTOR if getattr(stage, "stop_early", False) else 1)
        if len(durations) > 10 * worker_count:  # Fast candidates wait for the driver, which proposes them serially.
            seconds = max(seconds, _get_elapsed_seconds(state))
        search_fraction = config.get_budget_fractions()[0] * (1 - getattr(stage, "finish", 0))
        return "candidate", len(durations), seconds / search_fraction
    if state.evaluation_count:
        seconds = sum(result.seconds for result in results if result.evaluation_count)
        return "evaluation", state.evaluation_count, seconds
    return "step", sum(result.steps for result in results), sum(result.seconds for result in results)


def _format_estimate(
    state: RunState, config: PipelineConfig, budget: Budget, worker_count: int, teacher_fraction: float
) -> str:
    unit, unit_count, seconds = _measure_throughput(state, config, worker_count)
    seconds_per_unit = max(seconds, 1e-9) / max(unit_count, 1) / (1 - teacher_fraction)
    sentences = [f"The dry run timed {format_count(unit_count, unit)}."]
    if budget.seconds:
        expected_count = _round_to_two_digits(budget.seconds / seconds_per_unit)
        sentences.append(f"{format_duration(budget.seconds)} buys about {format_count(expected_count, unit)}.")
    if budget.evaluations:
        duration = format_duration(budget.evaluations * seconds_per_unit)
        sentences.append(f"{format_count(budget.evaluations, unit)} would take about {duration}.")
    if state.failures:
        sentences.append(f"{format_count(len(state.failures), 'trial')} failed: {state.failures[-1].failure}")
    return " ".join(sentences)


def _round_to_two_digits(number: float) -> int:
    return max(1, round(float(f"{number:.2g}")))
