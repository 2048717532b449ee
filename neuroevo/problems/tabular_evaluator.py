"""The evaluator for the tabular encoding: distillation, ensembles, and the feedback that aims mutations."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import safetensors.torch
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from neuroevo.core.evaluation import Checkpoint
from neuroevo.core.records import REPEATED_LOSS, SMOOTH_LOSS, TRAINING_LOSS, Genome, Job, TrialBudget
from neuroevo.core.seeds import create_rng
from neuroevo.data.augmentation import augment_rows
from neuroevo.data.table_profile import TableProfile, compute_level_statistics
from neuroevo.data.task import SupervisedTask
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.encodings.tabular.importances import encode_importances
from neuroevo.kernels.device_data import DeviceData, compute_outputs, iterate_balanced_batches, iterate_shuffled_batches
from neuroevo.kernels.ensemble import EnsembleModule
from neuroevo.kernels.state_dict import flatten_state, unflatten_state
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.diagnostics import compute_column_attributions
from neuroevo.problems.ensembles import EnsembleBuilder, EnsembleCandidate
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.budget import BudgetTracker
from neuroevo.trainers.evaluator import BatchSource, TrainingOutput, TrainingRequest

_SAMPLE_SIZE = 512  # Training rows on which a trial's training loss and importances are measured.
_MAX_SELECTION_VALUES = 100_000  # Validation rows times outputs, on which ensemble members are compared.
_TRANSFER_FLOPS = 4e10  # The cost of labeling a transfer set, unless its real rows alone cost more.
_MAX_SYNTHETIC_ROW_COUNT, _MAX_SYNTHETIC_VALUES, _MAX_SYNTHETIC_RATIO = 60_000, 2**24, 30
_REAL_ROW_COUNT_RANGE = (50_000, 100_000)  # Students of a larger table learn from a sample of it.
_MIN_REPORTED_REPEAT_ODDS = 1 / 4  # With fewer repeated rows, the validation error alone decides the front.
_OUT_OF_FOLD_KEY = "out_of_fold"


@dataclass(frozen=True)
class _TableBatches:
    """Rows with their targets, and with the corrections that make their target statistics out-of-fold."""

    x: Tensor
    corrections: Tensor
    targets: Tensor
    balanced_labels: Tensor | None  #: If set, each of these classes is sampled equally often.
    row_indices: Tensor | None = None  #: The rows of an epoch, if some occur more than once.

    def sample_batch_indices(self, batch_size: int) -> Iterator[Tensor]:
        if self.balanced_labels is not None:
            return iterate_balanced_batches(self.balanced_labels, batch_size)
        if (row_indices := self.row_indices) is None:
            return iterate_shuffled_batches(len(self.x), batch_size, self.x.device)
        return (row_indices[batch] for batch in iterate_shuffled_batches(len(row_indices), batch_size, self.x.device))

    def get_batch(self, indices: Tensor, augment: str) -> tuple[Tensor, Tensor]:
        rows = self.x.index_select(0, indices)
        if self.corrections.shape[1]:
            rows = torch.cat([rows, self.corrections.index_select(0, indices)], 1)
        return rows, self.targets.index_select(0, indices)


class TabularEvaluator(SupervisedEvaluator):
    """Trains tabular networks on the data's labels or a teacher's, and builds ensembles of trained ones."""

    def __init__(self, task: SupervisedTask, encoding: TabularEncoding, context: WorkerContext) -> None:
        super().__init__(task, encoding, context)
        self._encoding = encoding
        self._fold_evaluators: dict[tuple[int, int], TabularEvaluator] = {}  #: By fold index and fold count.
        self._sample_indices = create_rng(0, "sample").permutation(task.row_count)[:_SAMPLE_SIZE]
        encoding.sample_rows = task.splits["train"].x[self._sample_indices]
        self._sample = DeviceData(encoding.sample_rows, task.normalization, self.device)
        self._transfer_set: tuple[int, _TableBatches] | None = None  #: With the id of the teacher that labeled it.
        self._is_distilling = False

    def select_batch_source(self, genome: Genome) -> BatchSource:
        if self._is_distilling and self._transfer_set and genome["labels"] == "teacher":
            return self._transfer_set[1]
        return self._training_batches

    def compute_output_metrics(self, module: nn.Module, outputs: np.ndarray, split: str) -> dict[str, float]:
        """Add the smooth loss to the validation metrics, so that it selects checkpoints."""
        metrics = super().compute_output_metrics(module, outputs, split)
        if split == "val" and math.isfinite(metrics[self.primary_metric]):
            metrics[SMOOTH_LOSS] = self._compute_smooth_loss(outputs, split)
            if odds := self._repeated_rows[1]:
                indices = self._repeated_rows[0][:_SAMPLE_SIZE]
                inputs = DeviceData(self.task.splits["train"].x[indices], self.task.normalization, self.device)
                repeated_loss = self._compute_smooth_loss(compute_outputs(module, inputs), "train", indices)
                metrics |= {REPEATED_LOSS: repeated_loss} if odds >= _MIN_REPORTED_REPEAT_ODDS else {}
                metrics[SMOOTH_LOSS] = (metrics[SMOOTH_LOSS] + odds * repeated_loss) / (1 + odds)
        return metrics

    def fit_modules(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float, fold_outputs: np.ndarray | None
    ) -> tuple[TrainingRequest, list[TrainingOutput]]:
        """Build ensembles, or train networks. A teacher's `fold_outputs` only rank it and select ensembles."""
        if job.trials[0].purpose == "ensemble":
            return self._build_ensembles(job, checkpoints, deadline)
        teacher_id = next((teacher_id for trial in job.trials for teacher_id in trial.teacher_ids), None)
        self._is_distilling = teacher_id is not None
        if teacher_id is not None and (not self._transfer_set or self._transfer_set[0] != teacher_id):
            self._transfer_set = teacher_id, self._create_transfer_set(teacher_id, checkpoints[teacher_id])
        teacher_outputs = fold_outputs if job.trials[0].purpose == "teacher" else None
        request, outputs = super().fit_modules(
            job, checkpoints, deadline, fold_outputs if teacher_outputs is None else None
        )
        for index, (module, output) in enumerate(zip(request.modules, outputs, strict=True)):
            if output.weights is not None:
                module.load_state_dict(output.weights)
                self._add_feedback(module, output, None if teacher_outputs is None else teacher_outputs[index])
        return request, outputs

    def create_fold(
        self, job: Job, fold_task: SupervisedTask, fold: tuple[int, int]
    ) -> tuple[SupervisedEvaluator, Job]:
        """Return an evaluator whose thresholds and statistics come from the fold's training rows alone."""
        if fold not in self._fold_evaluators:
            encoding = self._encoding.replace_profile(TableProfile.fit(fold_task))
            self._fold_evaluators[fold] = TabularEvaluator(fold_task, encoding, self.context)
        evaluator = self._fold_evaluators[fold]
        trials = tuple(replace(trial, genome=evaluator._encoding.repair_inputs(trial.genome)) for trial in job.trials)
        return evaluator, replace(job, trials=trials)

    @cached_property
    def _repeated_rows(self) -> tuple[np.ndarray, float]:
        """The training rows that occur more than once, shuffled, and the odds that a new row is one of them.

        The validation split has no copy of a training row, so it alone would undervalue a model that fits them.
        """
        indices = create_rng(0, "repeats").permutation(self.task.find_repeated_rows())
        return indices, len(indices) / (self.task.row_count - len(indices))

    @cached_property
    def _training_batches(self) -> _TableBatches:
        corrections = [correction for _, correction in compute_level_statistics(self.task).values()]
        matrix = np.array(corrections, np.float32).reshape(len(corrections), self.task.row_count).T
        x, targets = self.get_inputs("train").raw_values, self.training_targets
        balanced_labels = targets if self.primary_metric == "balanced_error" else None
        return _TableBatches(x, x.new_tensor(np.ascontiguousarray(matrix)), targets, balanced_labels)

    def _create_transfer_set(self, teacher_id: int, checkpoint: Checkpoint) -> _TableBatches:
        """Return training rows and synthetic rows, labeled by the teacher. Half of an epoch's rows are real."""
        x, rng = self.task.splits["train"].x, create_rng(self.context.seed, "transfer", teacher_id)
        affordable_count = int(_TRANSFER_FLOPS / self._encoding.cost(checkpoint.genome)["flops"])
        real_indices = rng.permutation(len(x))[: np.clip(affordable_count, *_REAL_ROW_COUNT_RANGE)]
        max_count = min(_MAX_SYNTHETIC_ROW_COUNT, _MAX_SYNTHETIC_VALUES // x.shape[1], _MAX_SYNTHETIC_RATIO * len(x))
        source_indices = np.resize(real_indices, int(np.clip(affordable_count - len(real_indices), 0, max_count)))
        with threadpool_limits(1, "blas"):  # More threads would take the other workers' cores.
            synthetic = augment_rows(x, source_indices, self._encoding.profile, rng)
        rows = DeviceData(np.concatenate([x[real_indices], synthetic]), self.task.normalization, self.device)
        outputs = compute_outputs(self.load_module(checkpoint), rows, self.microbatch_count)
        row_indices = np.concatenate([np.arange(len(rows)), np.arange(len(synthetic) - len(real_indices))])
        row_indices[len(rows) :] %= len(real_indices)
        labels = self._training_batches.balanced_labels
        return _TableBatches(
            rows.raw_values,
            rows.raw_values.new_zeros(len(rows), self._training_batches.corrections.shape[1]),
            rows.raw_values.new_tensor(self.task.convert_to_vectors(outputs)),
            None if labels is None else labels[torch.tensor(np.concatenate([real_indices, source_indices]))],
            torch.tensor(row_indices, device=self.device),
        )

    def _compute_smooth_loss(self, outputs: np.ndarray, split: str, rows: np.ndarray | slice = slice(None)) -> float:
        loss_function = self.task.create_smooth_loss(self.primary_metric, self.task.splits[split].y[rows])
        return loss_function(self.task.convert_to_vectors(outputs))

    def _add_feedback(self, module: nn.Module, output: TrainingOutput, fold_outputs: np.ndarray | None) -> None:
        """Add the training loss and the column importances. Store out-of-fold outputs, and count their loss."""
        training_loss = self._compute_smooth_loss(compute_outputs(module, self._sample), "train", self._sample_indices)
        feedback = {TRAINING_LOSS: training_loss}
        if fold_outputs is not None:
            losses = output.scores[SMOOTH_LOSS], self._compute_smooth_loss(fold_outputs, "train")
            feedback[SMOOTH_LOSS] = float(np.average(losses, weights=(self.validation_row_count, self.task.row_count)))
            output.state = flatten_state({_OUT_OF_FOLD_KEY: torch.tensor(fold_outputs, dtype=torch.float32)})
        output.scores = {**output.scores, **feedback}
        output.loss = output.loss if math.isfinite(sum(feedback.values())) else math.nan
        attributions = compute_column_attributions(module, self._sample.get_batch(slice(_SAMPLE_SIZE // 2)), self.task)
        output.column_importances = None if attributions is None else encode_importances(attributions)

    def _build_ensembles(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float
    ) -> tuple[TrainingRequest, list[TrainingOutput]]:
        """Select and score one ensemble for each trial, from the models of its `teacher_ids`."""
        validation, training = self.task.splits["val"], self.task.splits["train"]
        stride = 1 + len(validation) * self.task.output_count // _MAX_SELECTION_VALUES
        repeated_indices = self._repeated_rows[0][: int(self._repeated_rows[1] * len(validation) / stride)]
        x, y = (
            np.concatenate([held_out[::stride], trained[repeated_indices]])
            for held_out, trained in ((validation.x, training.x), (validation.y, training.y))
        )
        inputs = DeviceData(x, self.task.normalization, self.device)
        candidates = [
            candidate
            for trial_id in job.trials[0].teacher_ids
            for candidate in self._load_candidates(checkpoints[trial_id], inputs)
        ]
        builder = EnsembleBuilder(
            candidates, self._encoding, self.task, self.context.metrics, y, len(y) - len(repeated_indices)
        )
        request, outputs = TrainingRequest([], [], BudgetTracker(TrialBudget(), deadline), seed=0), []
        for trial in job.trials:
            genome, module = builder.build_ensemble(trial.genome["limits"])
            outputs.append(output := TrainingOutput("float32", genome=genome))
            output.evaluate_checkpoint(self, module)
            output.scores = {**output.scores, **self._encoding.cost(genome)}
            output.architecture = self._encoding.describe(genome)
            request.modules.append(module)
        return request, outputs

    def _load_candidates(self, checkpoint: Checkpoint, inputs: DeviceData) -> Iterator[EnsembleCandidate]:
        """Yield the checkpoint's network, or each member of its ensemble, with its predictions for `inputs`."""
        module, convert = self.load_module(checkpoint), self.task.convert_to_vectors
        state = unflatten_state(safetensors.torch.load(checkpoint.weights), torch.device("cpu"))
        fold_predictions = convert(state[_OUT_OF_FOLD_KEY].numpy()) if state else None
        members: Iterable[tuple[Genome, nn.Module, float]] = [(checkpoint.genome, module, 0)]
        if isinstance(module, EnsembleModule):
            members = zip(checkpoint.genome["members"], module.members, module.fractions, strict=True)
        for genome, member, weight in members:
            predictions = convert(compute_outputs(member, inputs, self.microbatch_count))
            yield EnsembleCandidate(genome, member, predictions, fold_predictions, weight)
