"""The encoding, task and evaluator of a user's module."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import SupportsFloat

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from neuroevo.core.evaluation import Checkpoint, WorkerPool
from neuroevo.core.records import Genome, Job
from neuroevo.kernels.layout import concatenate_parameters, get_trainable_parameters
from neuroevo.kernels.losses import CLASSIFICATION_LOSSES, Loss
from neuroevo.kernels.module_state import (
    copy_module,
    disable_cudnn_if_recurrent,
    find_tensor_attributes,
    is_dense_tensor,
    move_module,
)
from neuroevo.kernels.objective import Examples, FlatObjective, IsolatedObjective, RowDependence
from neuroevo.kernels.scoring.population import Population, split_range
from neuroevo.kernels.scoring.scorers import Scorer, create_scorer
from neuroevo.kernels.state_dict import STATE_PREFIX
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.failures import call_user_score, is_candidate_failure
from neuroevo.problems.training_evaluator import TrainingEvaluator
from neuroevo.trainers.evaluator import TrainingOutput, TrainingRequest, is_dynamic_module
from neuroevo.trainers.reevaluation import NoiseStatus

Score = Callable[[nn.Module], SupportsFloat]
type ScoringTask = Callable[[ModuleEvaluator], list[float]]
_TASKS_PER_WORKER = 4  # In each generation, to balance the load if scoring times vary.
_MAX_VALUES_PER_TASK = 2**23
_SCORE_KEY = f"{STATE_PREFIX}score"
_NOISE_KEY = f"{STATE_PREFIX}calls_per_tuner"  # Stored with the weights of each trial whose score is known to be noisy.


class FixedModuleEncoding:
    """An encoding of one network. The user's module is only ever copied."""

    def __init__(self, module: nn.Module) -> None:
        is_on_gpu = any(parameter.is_cuda for parameter in module.parameters())
        attributes = find_tensor_attributes(module) if is_on_gpu else {}
        #: Tensors that a module on a GPU keeps on the CPU, such as sequence lengths, are never moved.
        self._cpu_attributes = {key for key, tensors in attributes.items() if all(tensor.is_cpu for tensor in tensors)}
        self.module = move_module(copy_module(module), torch.device("cpu"))
        self.module.zero_grad()
        self.module.register_state_dict_post_hook(_remove_unserializable_entries)

    def cost(self, genome: Genome) -> dict[str, int]:
        """Return the number of trainable parameters. FLOPs are not counted for a user's module."""
        return {"params": sum(parameter.numel() for parameter in get_trainable_parameters(self.module)), "flops": 0}

    def describe(self, genome: Genome) -> str:
        """Return the module's class name."""
        return type(self.module).__name__

    def build_module(self, genome: Genome) -> nn.Module:
        """Return a copy of the user's module, on the CPU and with its initial weights."""
        return copy_module(self.module)

    def move_to_device(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Return `module` on `device`, except for the tensor attributes that the user keeps on the CPU."""
        return move_module(module, device, self._cpu_attributes)

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Load all of `weights` into `child`, which has the parent's structure."""
        child.load_state_dict(weights, strict=False)


def _remove_unserializable_entries(module: nn.Module, state: dict[str, object], *_: object) -> None:
    """Remove sparse buffers and extra state: they are not evolved, and safetensors stores only dense tensors."""
    for name in [name for name, value in state.items() if not is_dense_tensor(value)]:
        del state[name]


def move_loss(loss: Loss, device: torch.device) -> Loss:
    """Return a loss whose tensors, such as class weights, are on `device`. Only a module's tensors can be moved."""
    return move_module(copy_module(loss), device) if isinstance(loss, nn.Module) else loss


@dataclass(frozen=True)
class ModuleTask:
    """The data, loss and score function of `ne.evolve`, as a `TaskInfo`."""

    data: tuple[Tensor, Tensor] | None
    loss: Loss
    score: Score | None
    output_count: int = 1
    row_dependence: RowDependence = "independent"
    #: Whether the module can be differentiated one row at a time, as Levenberg-Marquardt requires.
    has_row_gradients: bool = True
    tuner_count: int = 0

    @property
    def row_count(self) -> int:
        return len(self.data[0]) if self.data else 0

    @property
    def population_batch_size(self) -> int:
        return self.row_count

    @property
    def loss_names(self) -> tuple[str, ...]:
        return CLASSIFICATION_LOSSES if self.loss == "cross-entropy" else (str(self.loss),)


class ModuleEvaluator(TrainingEvaluator):
    """Scores a user's module by their score function, or else by the loss on all the data. No rows are held out."""

    has_validation_split = False
    noise_status: NoiseStatus  #: Of the current job.
    start_score: float | None  #: Of the weights that the current job starts from, if it was stored.

    def __init__(self, task: ModuleTask, encoding: FixedModuleEncoding, context: WorkerContext) -> None:
        super().__init__(encoding, context)
        self._task, self._encoding, self._loss = task, encoding, move_loss(task.loss, self.device)
        self.has_score_function, self.validation_row_count = task.score is not None, task.row_count
        self.default_dtype = torch.get_default_dtype()  # The user's code creates tensors of its own.
        self._examples: Examples | None = None
        self._scratch_objective: FlatObjective | None = None
        if task.data:
            x, y = (tensor.to(self.device) for tensor in task.data)
            # Copies, since a module may modify its input in place.
            self._examples = Examples(len(x), lambda rows: (x[rows].clone(), y[rows].clone()))

    def create_objective(self, request: TrainingRequest, loss: str | None = None) -> FlatObjective:
        return self._create_objective(request.modules[0], loss)

    def train_modules(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float
    ) -> tuple[TrainingRequest, list[TrainingOutput]]:
        """Train the module, and carry a user's score and its noise status from one checkpoint to the next."""
        self.noise_status = status = NoiseStatus(fine_tuner_count=self._task.tuner_count)
        checkpoint = next(iter(checkpoints.values()), None) if self._task.score else None
        stored = safetensors.torch.load(checkpoint.weights) if checkpoint else {}
        self.start_score = float(stored[_SCORE_KEY]) if _SCORE_KEY in stored else None
        if _NOISE_KEY in stored:
            status.is_noisy, status.evaluations_per_fine_tuner = True, int(stored[_NOISE_KEY])
        with disable_cudnn_if_recurrent(self._encoding.module):
            request, outputs = super().train_modules(job, checkpoints, deadline)
        for output in outputs if self._task.score else ():
            output.state[_SCORE_KEY] = torch.tensor(output.loss, dtype=torch.float64)
            if status.is_noisy:
                output.state[_NOISE_KEY] = torch.tensor(status.evaluations_per_fine_tuner)
        return request, outputs

    def compute_metrics(self, module: nn.Module, split: str) -> dict[str, float]:
        weights = concatenate_parameters(get_trainable_parameters(module))
        if is_dynamic_module(module):  # Its structure may have changed since the scratch copy was made.
            (scratch_module := self._get_scratch_objective().module).load_state_dict(module.state_dict())
            self._scratch_objective = self._create_objective(scratch_module)
        if self._task.score:
            return {"error": self._score_weights(weights)}
        return {"error": self._get_scratch_objective().compute_loss(weights)}

    def create_scorer(
        self, objective: FlatObjective, rows: Tensor | None, dtype: torch.dtype, deadline: float
    ) -> Scorer:
        if pool := self.context.worker_pool:
            return partial(self._score_population_on_workers, pool, rows, dtype, deadline)
        if self._task.score:
            return partial(self._score_population_serially, deadline)
        return create_scorer(objective, rows, dtype)

    def score_state_dicts(self, state_dicts: Sequence[Mapping[str, Tensor]], deadline: float) -> list[float]:
        if pool := self.context.worker_pool:

            def create_task(chunk: slice) -> ScoringTask:
                return partial(ModuleEvaluator.score_state_dicts, state_dicts=state_dicts[chunk], deadline=math.inf)

            return self._score_on_workers(pool, len(state_dicts), create_task, deadline)
        module = self._get_scratch_objective().module

        def score_individual(index: int) -> float:
            module.load_state_dict(state_dicts[index], strict=False)
            return self._call_score(module)

        return self._score_serially(len(state_dicts), score_individual, deadline)

    def score_chunk(self, population: np.ndarray, row_indices: np.ndarray | None, dtype: torch.dtype) -> list[float]:
        """On a worker, return the loss of each weight vector in `population`."""
        rows = None if row_indices is None else torch.tensor(row_indices, device=self.device)
        scorer = self.create_scorer(self._get_scratch_objective(), rows, dtype, math.inf)
        with torch.no_grad(), disable_cudnn_if_recurrent(self._encoding.module):
            return scorer(torch.tensor(population, device=self.device)).tolist()

    def _create_objective(self, module: nn.Module, loss: str | None = None) -> FlatObjective:
        module = self._encoding.move_to_device(module, self.device)
        return IsolatedObjective(module, self._examples, loss or self._loss, self._task.row_dependence)

    def _get_scratch_objective(self) -> FlatObjective:
        """Return the objective on a copy of the module, so that scoring has no side effects on the saved one."""
        if self._scratch_objective is None:
            self._scratch_objective = self._create_objective(self._encoding.build_module({}))
        return self._scratch_objective

    def _score_weights(self, weights: Tensor) -> float:
        (objective := self._get_scratch_objective()).load_weights(weights)
        return self._call_score(objective.module)

    def _call_score(self, module: nn.Module) -> float:
        assert self._task.score
        with torch.no_grad():
            return call_user_score(self._task.score, module)

    def _score_population_serially(self, deadline: float, population: Population) -> Tensor:
        scores = self._score_serially(
            len(population), lambda index: self._score_weights(population[index : index + 1][0]), deadline
        )
        return torch.tensor(scores, dtype=torch.float64, device=self.device)

    def _score_population_on_workers(
        self, pool: WorkerPool, rows: Tensor | None, dtype: torch.dtype, deadline: float, population: Population
    ) -> Tensor:
        row_indices = None if rows is None else rows.cpu().numpy()

        def create_task(chunk: slice) -> ScoringTask:
            weights = population[chunk].cpu().numpy()
            return partial(ModuleEvaluator.score_chunk, population=weights, row_indices=row_indices, dtype=dtype)

        scores = self._score_on_workers(pool, len(population), create_task, deadline)
        return torch.tensor(scores, dtype=torch.float64, device=self.device)

    def _score_serially(
        self, population_size: int, score_individual: Callable[[int], float], deadline: float
    ) -> list[float]:
        """Return scores in order, stopping at `deadline`. An individual whose score raises gets infinity."""
        scores: list[float] = []
        while len(scores) < population_size and not (scores and time.monotonic() >= deadline):
            try:
                scores.append(score_individual(len(scores)))
            except Exception as error:
                if not is_candidate_failure(error):
                    raise
                self.last_error = error
                scores.append(math.inf)
        return scores

    def _score_on_workers(
        self, pool: WorkerPool, population_size: int, create_task: Callable[[slice], ScoringTask], deadline: float
    ) -> list[float]:
        """Score chunks of the population in rounds, and check `deadline` between rounds."""
        task_count = pool.worker_count * (_TASKS_PER_WORKER if self._task.score else 1)
        max_chunk_size = _MAX_VALUES_PER_TASK // self._encoding.cost({})["params"]
        chunks = split_range(population_size, min(math.ceil(population_size / task_count), max_chunk_size))
        scores: list[float] = []
        for round_chunks in (chunks[indices] for indices in split_range(len(chunks), task_count)):
            if scores and time.monotonic() >= deadline:
                break
            for chunk, values in zip(round_chunks, pool.map_tasks(list(map(create_task, round_chunks))), strict=True):
                scores += values or [math.inf] * (chunk.stop - chunk.start)  # None: it timed out or killed its workers.
        return scores
