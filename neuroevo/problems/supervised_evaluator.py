"""The evaluator of a supervised problem: its data on the device, its metrics, and cross-validation."""

import math
import time
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.evaluation import Checkpoint, TestScores
from neuroevo.core.records import Job
from neuroevo.data.task import SupervisedTask
from neuroevo.kernels import hardware
from neuroevo.kernels.device_data import DeviceData, compute_outputs, iterate_balanced_batches, iterate_shuffled_batches
from neuroevo.kernels.objective import Examples, FlatObjective, RowSelection
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.diagnostics import compute_diagnostics, compute_error_interval
from neuroevo.problems.training_evaluator import ModuleBuilder, TrainingEvaluator
from neuroevo.trainers.evaluator import TrainingOutput, TrainingRequest


class SupervisedEvaluator(TrainingEvaluator):
    """Trains networks on a task's training split, and scores them on its held-out splits."""

    def __init__(self, task: SupervisedTask, builder: ModuleBuilder, context: WorkerContext) -> None:
        super().__init__(builder, context)
        self._task, self.validation_row_count, self.has_regression_targets = (
            task,
            len(task.splits["val"]),
            not task.class_count,
        )
        self.has_bfloat16 = hardware.has_bfloat16(self.device)
        self.primary_metric = next(iter(context.metrics))
        self._inputs: dict[str, DeviceData] = {}

    @property
    def task(self) -> SupervisedTask:
        return self._task

    def get_inputs(self, split: str) -> DeviceData:
        if split not in self._inputs:
            self._inputs[split] = DeviceData(self.task.splits[split].x, self.task.normalization, self.device)
        return self._inputs[split]

    @cached_property
    def training_targets(self) -> Tensor:
        """The training targets on the device."""
        dtype = torch.int64 if self.task.class_count else torch.float32
        return torch.tensor(self.task.splits["train"].y, dtype=dtype, device=self.device)

    def sample_batch_indices(self, batch_size: int) -> Iterator[Tensor]:
        """Yield row indices without end. If the loss weights all classes equally, each is drawn equally often."""
        batch_size = min(batch_size, self.task.row_count)
        if self.primary_metric == "balanced_error":
            return iterate_balanced_batches(self.training_targets, batch_size)
        return iterate_shuffled_batches(self.task.row_count, batch_size, self.device)

    def get_batch(self, indices: Tensor, augment: str) -> tuple[Tensor, Tensor]:
        return self.get_inputs("train").get_batch(indices, augment), self.training_targets.index_select(0, indices)

    def compute_metrics(self, module: nn.Module, split: str) -> dict[str, float]:
        return self.compute_output_metrics(
            module, compute_outputs(module, self.get_inputs(split), self.microbatch_count), split
        )

    def compute_test_scores(self, module: nn.Module) -> TestScores:
        """Return the test metrics with the error's 95% interval and the diagnostics; none if one is not finite."""
        outputs = compute_outputs(module, inputs := self.get_inputs("test"), self.microbatch_count)
        if not all(map(math.isfinite, (scores := self.compute_output_metrics(module, outputs, "test")).values())):
            return {}
        predictions = self.task.decode_outputs(outputs)
        diagnostics = compute_diagnostics(module, inputs, predictions, self.task, "test")
        predictions_and_targets = (
            (outputs, self.task.splits["test"].y)
            if self.task.target_names
            else (predictions, self.task.get_targets("test"))
        )
        return (
            scores
            | compute_error_interval(*predictions_and_targets, self.task.test_groups)
            | {"diagnosis": diagnostics}
        )

    def compute_output_metrics(self, module: nn.Module, outputs: np.ndarray, split: str) -> dict[str, float]:
        """Return the metrics of the module's `outputs` for all rows of `split`."""
        if not np.isfinite(outputs).all():
            return {self.primary_metric: math.nan}
        return self.task.compute_scores(self.context.metrics, outputs, split, module)

    def create_objective(self, request: TrainingRequest, loss: str | None = None) -> FlatObjective:
        def get_examples(rows: RowSelection) -> tuple[Tensor, Tensor]:
            return self.get_inputs("train").get_batch(rows), self.training_targets[rows]

        examples = Examples(self.task.row_count, get_examples)
        return FlatObjective(request.modules[0], examples, loss or self.task.loss_names[0], request.is_sparse)

    def train_modules(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float
    ) -> tuple[TrainingRequest, list[TrainingOutput]]:
        """Cross-validate first if the job asks for it, and measure latency afterwards if that is an objective."""
        fold_count = job.trials[0].fold_count
        fold_outputs = self.predict_out_of_fold(job, checkpoints, deadline, fold_count) if fold_count else None
        request, outputs = self.fit_modules(job, checkpoints, deadline, fold_outputs)
        for output, module in zip(outputs, request.modules, strict=True):
            if batch_size := self.context.latency_batch:
                batch = self.get_inputs("train").get_batch(
                    torch.arange(batch_size, device=self.device) % self.task.row_count
                )
                output.scores = {**output.scores, "latency": hardware.measure_latency(module, batch)}
        return request, outputs

    def fit_modules(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float, fold_outputs: np.ndarray | None
    ) -> tuple[TrainingRequest, list[TrainingOutput]]:
        """Train the job's networks on all training rows, and score their `fold_outputs` if there are any."""
        request, outputs = super().train_modules(job, checkpoints, deadline)
        if fold_outputs is not None:
            for output, module, predicted in zip(outputs, request.modules, fold_outputs, strict=True):
                metrics = self.compute_output_metrics(module, predicted, "train")
                output.cross_validation_loss = metrics[self.primary_metric]
        return request, outputs

    def create_fold(
        self, job: Job, fold_task: SupervisedTask, fold: tuple[int, int]
    ) -> tuple["SupervisedEvaluator", Job]:
        """Return the evaluator of one `fold`, given as its index and the fold count, and the job for it."""
        return SupervisedEvaluator(fold_task, self._builder, self.context), job

    def predict_out_of_fold(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float, fold_count: int
    ) -> np.ndarray:
        """Return each network's outputs for the training rows, each from weights that were not trained on that row.

        Each fold repeats the whole training procedure, with checkpoints selected on the validation split. The time of
        one fold is left for training on all rows. The outputs of a network that diverged are NaN.
        """
        fold_outputs = np.full((len(job.trials), self.task.row_count, self.task.output_count), np.nan)
        for fold_index in range(fold_count):
            fold_task, held_out_indices = self.task.create_fold(fold_index, fold_count)
            (evaluator, fold_job), now = self.create_fold(job, fold_task, (fold_index, fold_count)), time.monotonic()
            fold_deadline = now + (deadline - now) / (fold_count + 1 - fold_index)
            request = evaluator.create_request(fold_job, checkpoints, fold_deadline)
            for index, output in enumerate(self.context.train_functions[job.stage_index](evaluator, request)):
                if output.weights is not None:
                    (module := request.modules[index]).load_state_dict(output.weights)
                    fold_outputs[index, held_out_indices] = compute_outputs(module, evaluator.get_inputs("test"))
        return fold_outputs
