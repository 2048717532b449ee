"""Runs a pipeline on a problem in a run directory, from the manifest to the final test scores."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from neuroevo.core import signals
from neuroevo.core.budget import Clock
from neuroevo.core.errors import InputError, NoCandidateError
from neuroevo.engine.executor import Executor, InProcessExecutor
from neuroevo.engine.jobs import ExecutorPool, JobRunner
from neuroevo.engine.loop import Loop
from neuroevo.pipeline import stage_reports
from neuroevo.pipeline.builder import PipelineBuilder
from neuroevo.pipeline.config import LaunchConfig, PipelineConfig
from neuroevo.pipeline.progress import ProgressDisplay
from neuroevo.pipeline.quality import check_training
from neuroevo.pipeline.resume import build_manifest, validate_same_run
from neuroevo.pipeline.run_log import log_to_file, logger
from neuroevo.problems.base import Problem
from neuroevo.results.formatting import format_count, format_duration
from neuroevo.results.views import create_view
from neuroevo.stages.distillation import DistillationStage
from neuroevo.stages.sequence import StageSequence
from neuroevo.storage.run_directory import RunDirectory, RunWriter
from neuroevo.storage.run_state import RunState

_SMALL_CLUSTER_SIZE = 8  # Up to this many workers, the default `parallel` is two jobs per worker; above it, three.
# Under a time budget: the default limit on jobs that wait for a worker, and the workers per job that always waits.
_MAX_QUEUED_JOBS, _WORKERS_PER_SPARE_JOB = 8, 4


class Runner:
    """One launch of a run. The constructor validates every setting, and touches no file."""

    def __init__(
        self,
        config: PipelineConfig,
        launch_config: LaunchConfig,
        problem: Problem,
        start_executor: Callable[[], Executor],
        progress: ProgressDisplay,
    ) -> None:
        self.config, self.launch_config, self.problem, self.progress = config, launch_config, problem, progress
        self.start_executor = start_executor
        builder = PipelineBuilder(config, launch_config, problem)
        self.goal, self.concurrency, self._min_step_counts = builder.goal, builder.concurrency, builder.min_step_counts
        self._stages = StageSequence(builder.stage_factories, builder.goal)
        self._context = builder.create_worker_context()
        self._logged_stage_count = self._logged_failure_count = 0

    @property
    def teacher_fraction(self) -> float:
        """The fraction of the first stage's time that goes to teachers."""
        stage = self._stages.started_stages[0]
        return stage.teacher_fraction if isinstance(stage, DistillationStage) else 0

    def run(self, path: Path, clock: Clock, on_progress: Callable[[RunState], None] = lambda _: None) -> None:
        """Start or resume the run in the directory `path`, and return when its budget is spent."""
        budget, device = self.launch_config.budget, self.launch_config.device
        with (
            RunWriter(path, clock) as directory,
            nullcontext() if self.launch_config.workers == 0 else signals.defer_first_signal(),
        ):
            parallel, state = self.validate_stored_run(directory) or self._create_run(directory), directory.state
            if state.is_finished and not budget.exceeds_budget(state.budget):
                logger.info("This run has finished. A larger budget reopens it.")
                self._report_quality(state)
                return
            logger.info(description := self._describe_launch(len(state.completed_trials)))
            fingerprint = self.problem.build_manifest().get("function")
            directory.append_event(
                "launched", budget=budget, workers=self._worker_count, device=device, function=fingerprint
            )
            try:
                self._run_jobs(directory, parallel, on_progress, [*self.problem.notes, description])
            except KeyboardInterrupt:
                with suppress(OSError):
                    directory.append_event("interrupted")
                raise

    def validate_stored_run(self, directory: RunDirectory) -> int | None:
        """Raise InputError if `directory` holds another run. If it holds this one, return its `parallel`."""
        if not directory.has_manifest:
            return None
        stored = directory.read_manifest()
        parallel = self.launch_config.parallel or stored["parallel"]
        current = build_manifest(self.config, self.problem, self.goal, parallel)
        validate_same_run(self.problem, stored, current)
        state = directory.read_journal()
        is_edited = (state.function_fingerprint or stored.get("function")) != current.get("function")
        if is_edited and state.completed_trials and not self.launch_config.same_results:
            raise InputError(
                "The function's code has changed since this run's results. Use a new --out; or if it still gives "
                "the same results, resume with same_results=True, or --set same_results=true."
            )
        return parallel

    def _create_run(self, directory: RunWriter) -> int:
        """Write the manifest and the splits of a new run, and return its `parallel`."""
        defaults = self.problem.defaults
        slot_count = 1 if defaults.runs_on_driver else self._worker_count or 1
        # Results are told in order, and the more workers, the longer the slowest trial keeps the others waiting.
        default_parallel = slot_count * (2 if slot_count <= _SMALL_CLUSTER_SIZE else 3) - defaults.parallel_reduction
        parallel = self.launch_config.parallel or default_parallel
        directory.create_run(build_manifest(self.config, self.problem, self.goal, parallel), self.problem.split_indices)
        return parallel

    @cached_property
    def _worker_executor(self) -> Executor:
        (executor := self.start_executor()).start_evaluators(partial(self.problem.create_evaluator, self._context))
        return executor

    @property
    def _worker_count(self) -> int:
        """The number of workers. For a local cluster, it is known without waiting for them to start."""
        worker_count = self.launch_config.workers
        return self._worker_executor.worker_count if worker_count is None else worker_count

    def _create_job_executor(self) -> Executor:
        """Return the workers' executor, or one on the driver whose evaluator uses the workers as a pool."""
        if not self.problem.defaults.runs_on_driver or self.launch_config.workers == 0:
            return self._worker_executor
        pool = ExecutorPool(self._worker_executor, self.launch_config.trial_timeout)
        context = replace(self._context, device="cpu", worker_pool=pool)
        (executor := InProcessExecutor()).start_evaluators(partial(self.problem.create_evaluator, context))
        return executor

    def _run_jobs(
        self, directory: RunWriter, parallel: int, on_progress: Callable[[RunState], None], earlier_messages: list[str]
    ) -> None:
        state, launch_config = directory.state, self.launch_config
        executor, in_order = self._create_job_executor(), not launch_config.budget.seconds
        view, self._logged_failure_count = create_view(directory), len(state.failures)

        def update_concurrency() -> None:
            self.concurrency.worker_count = worker_count = max(executor.worker_count, 1)
            spare_count = math.ceil(worker_count / _WORKERS_PER_SPARE_JOB) * (launch_config.workers != 0)
            # Under a time budget results are told as they arrive, so a long queue would only make proposals stale.
            requested = launch_config.parallel or min(parallel, worker_count + _MAX_QUEUED_JOBS)
            self.concurrency.max_pending_jobs = parallel if in_order else max(requested, worker_count + spare_count)

        def report_progress() -> None:
            update_concurrency()
            self._log_failures(state)
            self._log_ended_stages(len(self._stages.started_stages) - 1)
            self.progress.update_front(state, view, self._stages.front)
            on_progress(state)

        update_concurrency()
        trial_timeout = None if self.problem.defaults.runs_on_driver else launch_config.trial_timeout
        job_runner = JobRunner(executor, directory, trial_timeout)
        loop = Loop(self._stages, directory, job_runner, self.concurrency, in_order)
        # The log is opened after the loop has verified the journal, so that a refused launch changes no file.
        with log_to_file(directory.path, earlier_messages):
            try:
                loop.run_until_done(report_progress)
            finally:
                self._log_failures(state)
            self._finish_run(directory, job_runner)

    def _finish_run(self, directory: RunWriter, job_runner: JobRunner) -> None:
        state, stage_count = directory.state, len(self._stages.started_stages)
        front = self.goal.compute_front(directory.list_usable_trials())  # As a reader of the run computes it.
        stage_reports.report_failed_stages(self.config, self._stages, state)
        self._log_ended_stages(stage_count)
        ids_largest_first = [model.id for model in reversed(front)]
        test_scores = job_runner.score_test_split(ids_largest_first) if "test" in self.problem.split_indices else {}
        summaries: list[dict[str, object]] = [
            {
                **stage_reports.summarize_stage(self.config, self._stages, index),
                "forecast_tau": stage_reports.compute_forecast_tau(state, index),
            }
            for index in range(stage_count)
        ]
        if warning := self._check_training(state) or (
            front and self.problem.check_front(front, test_scores, self.goal)
        ):
            summaries[-1]["warning"] = warning
        directory.append_event("finished", test_scores=test_scores, stages=summaries)
        totals = format_count(state.completed_count, "candidate") + (
            f", {state.evaluation_count:,} evaluations." if state.evaluation_count else "."
        )
        if state.failures:
            totals += f" {format_count(len(state.failures), 'trial')} failed: {state.failures[-1].failure}"
        logger.info("Finished in %s: %s", format_duration(state.clock), totals)
        self._report_quality(state)
        if summary := self.problem.summarize_front(front, test_scores):
            logger.info(summary)

    def _check_training(self, state: RunState) -> str | None:
        return check_training(state, self._min_step_counts) if self.problem.requires_training else None

    def _report_quality(self, state: RunState) -> None:
        """Raise NoCandidateError if a finished run is untrained, and repeat its stored warning if it has one."""
        if self.launch_config.dry_run:
            return
        if message := self._check_training(state):
            raise NoCandidateError(message)
        if state.stage_summaries and (warning := state.stage_summaries[-1].get("warning")):
            warnings.warn(warning, stacklevel=1)

    def _log_failures(self, state: RunState) -> None:
        for result in state.failures[self._logged_failure_count :]:
            logger.debug("Trial %d failed: %s", result.trial_id, result.traceback or result.failure)
        self._logged_failure_count = len(state.failures)

    def _log_ended_stages(self, ended_count: int) -> None:
        for index in range(self._logged_stage_count, ended_count) if len(self.config.stage) > 1 else ():
            summary = stage_reports.summarize_stage(self.config, self._stages, index)
            logger.info(stage_reports.format_stage_summary(summary))
        self._logged_stage_count = ended_count

    def _describe_launch(self, trial_count: int) -> str:
        budget, worker_count, device = self.launch_config.budget, self._worker_count, self.launch_config.device
        limits = [format_duration(budget.seconds)] if budget.seconds else []
        limits += [format_count(budget.evaluations, "evaluation")] if budget.evaluations else []
        limits += [format_count(budget.generations, "generation")] if budget.generations else []
        workers = format_count(worker_count, f"{device} worker".removeprefix("auto "))
        names = [
            f"{stage.kind} " * hasattr(stage, "strategy") + getattr(stage, "method", stage.kind)
            for stage in self.config.stage
        ]
        return (
            f"{f'Resuming after {trial_count:,} trials' if trial_count else 'Running'}: {' > '.join(names)}, "
            f"minimizing {' and '.join(self.goal.objectives)}, within {' or '.join(limits)}, "
            f"on {workers if worker_count else f'{device}, in process'}."
        )
