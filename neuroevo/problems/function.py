"""The problem of `ne.minimize`: a user's function of a dictionary of genes. Nothing here imports torch."""

import math
import statistics
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import SupportsFloat, cast

from neuroevo.core.errors import InputError
from neuroevo.core.evaluation import Checkpoint, Evaluator, TestScores, TrialOutcome
from neuroevo.core.hashing import compute_fingerprint
from neuroevo.core.records import Genome, Job, TrialResult
from neuroevo.encodings.gene_space import GeneSpace
from neuroevo.problems.base import ExecutionDefaults, LayerConfigs, Manifest, Problem, ProblemInputs, WorkerContext
from neuroevo.trainers.base import BaseTrainer

_DAEMON_ADVICE = ". Use `neuroevo worker`, or give the loader num_workers=0."


class FunctionProblem(Problem):
    """The function and the gene space of a minimize stage."""

    kind = "function"
    # Each call counts toward the budget, so with one worker each proposal waits for all earlier results.
    defaults = ExecutionDefaults(parallel_reduction=1)

    def __init__(self, inputs: ProblemInputs) -> None:
        if inputs.source is not None or inputs.test_source is not None or inputs.data_config.model_fields_set:
            raise InputError("A minimize stage takes no data: its function reads what it needs.")
        self._function, cost = inputs.first_stage["function"], inputs.first_stage["cost"]
        if not callable(self._function) or not (cost is None or callable(cost)):
            raise InputError(
                "`function` and `cost` must be functions; in a pipeline file, name them as 'module:function'."
            )
        self._space = GeneSpace(inputs.first_stage["space"], cost)
        self.genome_decoder = self._space.get_arguments
        self._manifest = {
            "space": self._space.serialize_genes(),
            "function": compute_fingerprint(self._function, bound=False),
        }

    @property
    def space(self) -> GeneSpace:
        return self._space

    def build_manifest(self) -> Manifest:
        return self._manifest

    def get_identity(self, manifest: Manifest, settings: Mapping[str, object]) -> dict[str, object]:
        genes = {f"the gene {name!r}": gene for name, gene in manifest["space"].items()}
        return {**settings, **genes, **manifest["goal"], "parallel": manifest["parallel"]}

    def create_evaluator(self, context: WorkerContext) -> Evaluator:
        return FunctionEvaluator(self._function, self._space, context.required_metric_names)

    def create_genome(self, layers: LayerConfigs, genes: Mapping[str, object]) -> Genome:
        return self._space.parse_genome(genes)


class FunctionJobPlanner(BaseTrainer):
    """Plans one call of the function per job. Its duration is not estimated."""

    def estimate_step_seconds(self, genomes: Sequence[Genome]) -> float:
        return 0.0


class FunctionEvaluator:
    """Calls the user's function. `metric_names` lists what it must return, the loss first."""

    def __init__(self, function: Callable[[Genome], object], space: GeneSpace, metric_names: Sequence[str]) -> None:
        self._function, self._space, self._metric_names = function, space, metric_names
        self._durations: deque[float] = deque(maxlen=9)

    def run_job(self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float) -> list[TrialOutcome]:
        """Call the function once, unless it would probably end after `deadline`: it cannot be stopped early."""
        start_time = time.monotonic()
        if self._durations and statistics.median(self._durations) > deadline - start_time:
            return []
        arguments, failure, traceback_text = self._space.get_arguments(job.trials[0].genome), None, None
        try:
            metrics = self._parse_metrics(self._function(arguments))
            self._durations.append(time.monotonic() - start_time)
        except (Exception, SystemExit) as error:
            metrics, failure, traceback_text = {}, f"{type(error).__name__}: {error}", traceback.format_exc()
            failure += _DAEMON_ADVICE if "daemonic process" in failure else ""
        return [
            (
                TrialResult(job.id, metrics, failure, seconds=time.monotonic() - start_time, traceback=traceback_text),
                None,
            )
        ]

    def score_test_split(self, checkpoint: Checkpoint) -> TestScores:
        """Return no scores, because a function has no test split."""
        return {}

    def _parse_metrics(self, returned: object) -> dict[str, float]:
        values = returned if isinstance(returned, Mapping) else {self._metric_names[0]: returned}
        metrics = {}
        for name in self._metric_names:
            if values.get(name) is None:
                raise ValueError(f"the function returned {returned!r:.200}, which has no {name!r}.")
            metrics[name] = float(cast(SupportsFloat, values[name]))
            if not math.isfinite(metrics[name]):
                raise ValueError(f"the function returned {metrics[name]} for {name!r}.")
        scalars = {str(name): _convert_scalar(value) for name, value in values.items()}
        return metrics | {name: value for name, value in scalars.items() if math.isfinite(value)}


def _convert_scalar(value: object) -> float:
    """Return a number, or the element of a one-element tensor or array, as a float. Return NaN for other values."""
    try:
        scalar = value.item() if hasattr(value, "item") else value
        return float(scalar) if isinstance(scalar, SupportsFloat) else math.nan
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return math.nan
