"""The gradient training loop: learning-rate warmup, linear decay to zero, and each network's best checkpoint."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import torch
from torch import nn

from neuroevo.core.interfaces import Encoding
from neuroevo.core.records import Genome
from neuroevo.encodings.layers.blocks import ResidualBlock
from neuroevo.encodings.tabular.modules import TabularNetwork
from neuroevo.kernels.cuda_graphs import EagerRunner, GraphRunner
from neuroevo.kernels.training.autograd import AutogradModel
from neuroevo.kernels.training.batched_mlp import BatchedMlp, MlpSpec
from neuroevo.trainers.evaluator import BatchSource, NetworkEvaluator, TrainingOutput, TrainingRequest

_WARMUP_FRACTION = 0.05
_HUBER_RESIDUAL = 0.5  # In standard deviations of the target.
_CHECKPOINT_COUNT = 12
_BLOCK_STEP_COUNT = 4  # Steps that a group queues before the loop switches to the next group.
_MIN_TRAINING_ROWS_PER_VALIDATION_ROW = 8  # Between checkpoints, so that validation takes a few percent of the time.
_VALIDATION_ROW_COST = 0.5  # The cost of a validation row relative to a training row.
_MIN_BFLOAT16_WIDTH, _MIN_BFLOAT16_CHANNEL_COUNT = 48, 16  # From these sizes up, bfloat16 is faster.


class GradientPlanner(Protocol):
    """The part of a gradient trainer that the loop uses. `AdamWTrainer` implements it."""

    encoding: Encoding
    max_precondition_dim: int

    @property
    def can_capture(self) -> bool:
        """Whether steps may run as a CUDA graph."""

    def split_job(self, genomes: Sequence[Genome]) -> list[list[int]]:
        """Return the indices of each pack or single module in one job."""

    def is_packable(self, genome: Genome) -> bool:
        """Return whether `BatchedMlp` can train the network."""

    def get_training_genes(self, genome: Genome) -> Genome:
        """Return `genome`, with defaults for the training hyperparameters that it lacks."""

    def get_batch_size(self, genome: Genome) -> int:
        """Return the number of rows in a batch."""


def run_gradient_training(
    trainer: GradientPlanner, evaluator: NetworkEvaluator, request: TrainingRequest
) -> list[TrainingOutput]:
    """Train each pack or single module of a job. On CUDA they run concurrently, each on its own stream."""
    use_graphs = evaluator.device.type == "cuda" and trainer.can_capture and evaluator.microbatch_count == 1
    outputs: dict[int, TrainingOutput] = {}
    loops = []
    with ExitStack() as stack:
        for stream_index, indices in enumerate(trainer.split_job(request.genomes)):
            modules, genomes = [request.modules[i] for i in indices], [request.genomes[i] for i in indices]
            group = _TrainingGroup(trainer, evaluator, replace(request, modules=modules, genomes=genomes))
            outputs |= zip(indices, group.outputs, strict=True)
            runner = GraphRunner(evaluator.device, stream_index) if use_graphs else EagerRunner()
            stack.callback(runner.close)
            loops.append((runner, group.iterate_blocks(runner)))
        while loops:
            loops = [(runner, blocks) for runner, blocks in loops if _advance_loop(runner, blocks)]
    request.budget_tracker.step_count = max(output.step_count or 0 for output in outputs.values())
    return [outputs[index] for index in range(len(outputs))]


def _advance_loop(runner: EagerRunner, blocks: Iterator[bool]) -> bool:
    """Queue one block of steps if the runner has capacity. Return whether the loop has more."""
    if not runner.is_ready():
        return True
    with runner.select_stream():
        return next(blocks, False)


class _TrainingGroup:
    """Networks that share their batches and one optimizer: a pack of MLPs, or one module."""

    def __init__(self, trainer: GradientPlanner, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
        self._evaluator, self._request, self._start_time = evaluator, request, time.monotonic()
        self._batch_size = min(trainer.get_batch_size(request.genomes[0]), evaluator.task.row_count)
        self._augment = trainer.get_training_genes(request.genomes[0])["augment"]
        dtype = _select_dtype(trainer, evaluator, request.genomes)
        self._batches: BatchSource = evaluator
        sample_rows = None
        if isinstance(request.modules[0], TabularNetwork):
            self._batches = evaluator.select_batch_source(request.genomes[0])
            sample_rows = self._batches.get_batch(next(self._batches.sample_batch_indices(self._batch_size)), "none")[0]
        self._model = _create_model(trainer, request, self._batch_size, dtype, evaluator.microbatch_count, sample_rows)
        if request.is_sparse:
            for learning_rates, weights in zip(
                self._model.optimizer.learning_rates, self._model.optimizer.weights, strict=True
            ):
                learning_rates.mul_(weights != 0)
        self.outputs = [TrainingOutput(precision=str(dtype).removeprefix("torch.")) for _ in request.modules]

    def iterate_blocks(self, runner: EagerRunner) -> Iterator[bool]:
        """Train to the step quota or the deadline, and yield True after each block of steps."""
        tracker, batch_size = self._request.budget_tracker, self._batch_size
        validation_row_count = len(self._evaluator.task.splits["val"])
        step_count = (tracker.trial_budget.quota.steps or math.inf) - tracker.trial_budget.spent.steps
        start_time, progress, last_checkpoint_index, last_checkpoint_step = self._start_time, 0.0, 0, 0
        validation_cost_in_steps = _VALIDATION_ROW_COST * validation_row_count / batch_size
        for step, indices in enumerate(self._batches.sample_batch_indices(batch_size), start=1):
            runner.run_function(self._compute_gradients, indices)
            self._model.optimizer.step(
                min((progress + 1 / max(step, step_count)) / _WARMUP_FRACTION, 1) * (1 - progress), runner
            )
            if step % _BLOCK_STEP_COUNT == 0:
                runner.end_block()
                yield True
            if step <= runner.warmup_step_count:
                start_time = time.monotonic()
            # The first steps are slow, so they are excluded from the estimate of the final validation's duration.
            elapsed_seconds = time.monotonic() - start_time
            available_seconds = (
                tracker.deadline
                - start_time
                - elapsed_seconds * validation_cost_in_steps / max(step, validation_cost_in_steps)
            )
            progress = max(step / step_count, elapsed_seconds / max(available_seconds, 1e-9))
            if progress >= 1:
                break
            checkpoint_index = int(progress * _CHECKPOINT_COUNT)
            if (
                checkpoint_index > last_checkpoint_index
                and (step - last_checkpoint_step) * batch_size
                >= _MIN_TRAINING_ROWS_PER_VALIDATION_ROW * validation_row_count
            ):
                self._evaluate_checkpoints(step)
                last_checkpoint_index, last_checkpoint_step = checkpoint_index, step
        self._evaluate_checkpoints(step)

    def _compute_gradients(self, indices: torch.Tensor) -> None:
        self._model.compute_gradients(
            *self._batches.get_batch(indices, self._augment), absolute=self._evaluator.primary_metric == "mae"
        )

    def _evaluate_checkpoints(self, step: int) -> None:
        self._model.update_modules()
        for output, module in zip(self.outputs, self._request.modules, strict=True):
            output.evaluate_checkpoint(self._evaluator, module)
            output.step_count = step


def _select_dtype(trainer: GradientPlanner, evaluator: NetworkEvaluator, genomes: list[Genome]) -> torch.dtype:
    """Return the training dtype.

    bfloat16 is faster only for wide layers, and its 8 significant bits would limit the accuracy of a regression.
    """
    specs = [spec for genome in genomes for spec in trainer.encoding.get_layer_specs(genome)]
    is_narrow = any(min(spec.kernel, spec.stride) > 1 and min(spec.input_shape[1:]) <= spec.stride for spec in specs)
    if is_narrow and evaluator.device.type == "cpu":
        return torch.float32  # oneDNN's bfloat16 gradient is incorrect for a feature map narrower than the stride.
    if evaluator.precision != "auto":
        return getattr(torch, evaluator.precision)
    is_wide = any(
        min(spec.input_shape[0], spec.output_shape[0])
        >= (_MIN_BFLOAT16_CHANNEL_COUNT if len(spec.output_shape) == 3 else _MIN_BFLOAT16_WIDTH)
        for spec in specs
    )
    return torch.bfloat16 if evaluator.has_bfloat16 and is_wide and evaluator.task.class_count else torch.float32


def _create_model(
    trainer: GradientPlanner,
    request: TrainingRequest,
    batch_size: int,
    dtype: torch.dtype,
    microbatch_count: int,
    sample_rows: torch.Tensor | None,
) -> BatchedMlp | AutogradModel:
    pairs = list(zip(request.modules, request.genomes, strict=True))
    if trainer.is_packable(request.genomes[0]):
        specs = [create_mlp_spec(*pair) for pair in pairs]
        return BatchedMlp(specs, batch_size, trainer.max_precondition_dim, dtype, sample_rows)
    [(module, genome)] = pairs
    genes = trainer.get_training_genes(genome)
    hyperparameters = (genes["rate"], genes["weight_decay"], genes["smoothing"])
    return AutogradModel(module, *hyperparameters, trainer.max_precondition_dim, dtype, microbatch_count)


def create_mlp_spec(module: nn.Module, genome: Genome) -> MlpSpec:
    """Return the layers and the training hyperparameters of `module`, as `BatchedMlp` takes them."""
    if isinstance(module, TabularNetwork):
        return replace(
            create_mlp_spec(module.body, genome),
            inputs=module.inputs.create_spec(genome["input_dropout"]),
            classifies=module.classifies,
            max_residual=_HUBER_RESIDUAL if genome["loss"] == "huber" else math.inf,
            transform_targets=module.transform_targets if module.log_transform else None,
        )
    return MlpSpec(
        layers=[layer for layer in module.modules() if isinstance(layer, nn.Linear)],
        skips=[isinstance(block, ResidualBlock) for block in module.children()],
        **{name: genome[name] for name in ("activation", "dropout", "smoothing", "rate", "weight_decay")},
    )
