"""One launch of a run: start the workers, read the data meanwhile, and drive the pipeline to the end of its budget."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from dask.system import CPU_COUNT

from neuroevo.core.budget import Clock
from neuroevo.core.errors import InputError
from neuroevo.engine.devices import find_gpu_fault_in_subprocess, get_visible_gpus
from neuroevo.engine.executor import Executor, InProcessExecutor, WorkerRequirements
from neuroevo.kernels.gpu_probe import find_gpu_fault
from neuroevo.pipeline.config import LaunchConfig, PipelineConfig
from neuroevo.pipeline.problem_loader import ProblemLoader
from neuroevo.pipeline.progress import ProgressDisplay
from neuroevo.pipeline.resume import restore_pixel_type
from neuroevo.pipeline.run_log import logger
from neuroevo.storage.locking import require_posix

if TYPE_CHECKING:
    from neuroevo.problems.base import Problem

_CORES_PER_GPU = 6  # With at least this many, a search on tabular data is faster on the CPU.


class _UnusableGpuError(Exception):
    """A GPU is visible, but a test kernel failed on it."""


def launch_pipeline(
    loader: ProblemLoader,
    output_directory: Path,
    config: PipelineConfig,
    launch_config: LaunchConfig,
    clock: Clock,
    quiet: bool,
    scratch_directory: Path,
) -> Problem:
    """Run the pipeline and return its problem.

    A dry run only reads `output_directory`, and uses `scratch_directory`.
    """
    require_posix()
    config = restore_pixel_type(config, loader.kind, output_directory)
    load_problem = cache(partial(loader.load_problem, config, output_directory))

    def launch_on_devices(gpus: list[str]) -> Problem:
        resolved_config = _resolve_devices(launch_config, gpus)
        seconds = launch_config.budget.seconds or math.inf
        requirements = WorkerRequirements(
            resolved_config.device, loader.preload_module, launch_config.worker_timeout, lambda: seconds - clock()
        )
        with (
            _open_executor(resolved_config, gpus, requirements) as start_executor,
            ProgressDisplay(clock, quiet) as progress,
        ):
            _validate_gpus(resolved_config, gpus)
            # Imported only now, so that the workers' own imports are already under way.
            from neuroevo.pipeline.dry_run import run_dry_run
            from neuroevo.pipeline.runner import Runner

            runner = Runner(config, resolved_config, load_problem(), start_executor, progress)
            for note in runner.problem.notes:
                logger.info(note)
            if launch_config.dry_run:
                print(run_dry_run(runner, output_directory, scratch_directory))
            else:
                runner.run(output_directory, clock)
        return runner.problem

    gpus = [] if launch_config.is_remote else get_visible_gpus(launch_config.device)
    if gpus and launch_config.device == "auto" and _is_faster_on_cpus(load_problem(), config, launch_config, len(gpus)):
        gpus = []
    try:
        return launch_on_devices(gpus)
    except _UnusableGpuError as error:
        if launch_config.device != "auto":
            raise InputError(f"--device {launch_config.device} was given, but the GPU is unusable: {error}") from None
        warnings.warn(f"Using the CPU, because the GPU is unusable: {error}", stacklevel=1)
    return launch_on_devices([])


def _is_faster_on_cpus(problem: Problem, config: PipelineConfig, launch_config: LaunchConfig, gpu_count: int) -> bool:
    """Return whether to skip the GPUs: a tabular search is bound by host work, and a GPU worker has only one core."""
    core_count = CPU_COUNT if launch_config.workers is None else max(launch_config.workers, 1)
    is_cpu_bound = problem.defaults.is_cpu_bound and config.stage[0].kind == "search"
    return is_cpu_bound and core_count >= _CORES_PER_GPU * gpu_count


def _resolve_devices(launch_config: LaunchConfig, gpus: list[str]) -> LaunchConfig:
    """Return the config with this host's worker count and device. A remote cluster's count is not known."""
    if launch_config.is_remote:
        return launch_config.model_copy(update={"workers": None})
    worker_count = (len(gpus) or CPU_COUNT) if launch_config.workers is None else launch_config.workers
    # A worker process sees only its own GPU, so only an in-process run needs the index.
    device = launch_config.device if ":" in launch_config.device and not worker_count else "cuda" if gpus else "cpu"
    return launch_config.model_copy(update={"workers": worker_count, "device": device})


def _validate_gpus(launch_config: LaunchConfig, gpus: list[str]) -> None:
    if not gpus:
        return
    fault = find_gpu_fault_in_subprocess(gpus[0]) if launch_config.workers else find_gpu_fault(launch_config.device)
    if fault:
        raise _UnusableGpuError(fault)


def _open_executor(
    launch_config: LaunchConfig, gpus: list[str], requirements: WorkerRequirements
) -> AbstractContextManager[Callable[[], Executor]]:
    """Return a context that starts or connects to the workers, and yields a function that waits for the executor."""
    if launch_config.is_remote:
        from neuroevo.engine.remote import open_client_executor, open_scheduler_executor
        from neuroevo.engine.security import resolve_address

        if launch_config.scheduler:
            return open_scheduler_executor(
                *resolve_address(launch_config.scheduler, launch_config.tls, launch_config.insecure), requirements
            )
        return open_client_executor(launch_config.client, requirements)
    if launch_config.workers:
        from neuroevo.engine.local_cluster import open_local_cluster

        return open_local_cluster(launch_config.workers, gpus, requirements)

    def start_in_process() -> Executor:
        import_module(requirements.preload)  # Otherwise the import time would count toward the first trial.
        return InProcessExecutor()

    return nullcontext(start_in_process)
