"""Runs jobs that train networks: builds the modules, calls the stage's trainer, and serializes the results."""

import math
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import safetensors.torch
import torch
from torch import Tensor, nn

from neuroevo.core.errors import DeviceError
from neuroevo.core.evaluation import Checkpoint, TestScores, TrialOutcome
from neuroevo.core.records import Genome, Job, Quota, Trial, TrialBudget, TrialResult
from neuroevo.core.seeds import create_rng, draw_seed
from neuroevo.kernels import hardware
from neuroevo.kernels.cuda_graphs import release_graph_memory
from neuroevo.kernels.default_dtype import use_default_dtype
from neuroevo.kernels.pointwise_conv import subsample_pointwise_convolutions
from neuroevo.kernels.state_dict import filter_weights, unflatten_state
from neuroevo.problems.base import WorkerContext
from neuroevo.problems.failures import is_candidate_failure
from neuroevo.trainers.budget import BudgetTracker
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest

_MAX_MICROBATCH_COUNT = 16


class ModuleBuilder(Protocol):
    """The part of an encoding that a worker uses."""

    def build_module(self, genome: Genome) -> nn.Module:
        """Return a new network, with weights drawn from torch's generator."""

    def inherit_weights(self, child: nn.Module, genome: Genome, parent: Genome, weights: Mapping[str, Tensor]) -> None:
        """Copy into `child` those of the parent's `weights` that fit."""


class TrainingEvaluator(NetworkEvaluator):
    """The base class of each `Evaluator` whose candidates are torch modules."""

    default_dtype = torch.float32

    def __init__(self, builder: ModuleBuilder, context: WorkerContext) -> None:
        self._builder, self.context, self.device = builder, context, hardware.select_device(context.device)
        self.precision, self.has_several_lineages = context.precision, context.has_several_lineages

    def run_job(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float, microbatch_count: int = 1
    ) -> list[TrialOutcome]:
        """Train the job's trials together.

        After a candidate's failure they are retried separately, so that only the faulty one fails. A single trial that
        runs out of device memory is retried with more microbatches.
        """
        start_time, self.microbatch_count = time.monotonic(), microbatch_count
        try:
            with (
                hardware.apply_training_settings(self.device, self.context.thread_count),
                use_default_dtype(self.default_dtype),
            ):
                request, outputs = self.train_modules(job, checkpoints, deadline)
        except Exception as error:
            if hardware.is_device_fault(error):
                raise DeviceError(f"The GPU failed: {error}. The same command resumes the run.") from error
            if not is_candidate_failure(error):
                raise
            if is_out_of_memory := hardware.is_out_of_memory(error):
                release_graph_memory()
            if len(job.trials) == 1 and not (is_out_of_memory and microbatch_count < _MAX_MICROBATCH_COUNT):
                result = TrialResult(job.id, seconds=time.monotonic() - start_time, device=self.device.type)
                failure = f"{type(error).__name__}: {error}"
                return [(replace(result, failure=failure, traceback=traceback.format_exc()), None)]
        else:
            tracker, seconds = request.budget_tracker, (time.monotonic() - start_time) / len(outputs)
            result = TrialResult(
                job.id,
                steps=tracker.step_count,
                evaluation_count=tracker.evaluation_count,
                seconds=seconds,
                device=self.device.type,
            )
            triples = zip(job.trials, outputs, request.modules, strict=True)
            return [
                _serialize_output(replace(result, trial_id=trial.id), output, module)
                for trial, output, module in triples
            ]
        # The retry is outside the handler, whose traceback keeps the failed attempt's tensors alive.
        if len(job.trials) == 1:
            return self.run_job(job, checkpoints, deadline, 4 * microbatch_count)
        outcomes = []
        for index, trial in enumerate(job.trials):
            seconds = (deadline - time.monotonic()) / (len(job.trials) - index)
            outcomes += self.run_job(replace(job, trials=(trial,)), checkpoints, time.monotonic() + seconds)
        return outcomes

    def train_modules(
        self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float
    ) -> tuple[TrainingRequest, list[TrainingOutput]]:
        """Build the job's modules, and call its stage's trainer once."""
        request = self.create_request(job, checkpoints, deadline)
        return request, self.context.train_functions[job.stage_index](self, request)

    @use_default_dtype()
    def score_test_split(self, checkpoint: Checkpoint) -> TestScores:
        """Return the checkpoint's test scores, or none if device memory runs out even with microbatches."""
        for microbatch_count in (1, _MAX_MICROBATCH_COUNT):
            with (
                hardware.apply_training_settings(self.device, self.context.thread_count),
                suppress(torch.OutOfMemoryError),
            ):
                self.microbatch_count = microbatch_count
                return self.compute_test_scores(self.load_module(checkpoint))
        return {}

    def load_module(self, checkpoint: Checkpoint) -> nn.Module:
        """Return the checkpoint's network on the device."""
        module = self._build_module(checkpoint.genome)
        module.load_state_dict(filter_weights(safetensors.torch.load(checkpoint.weights)))
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_test_scores(self, module: nn.Module) -> TestScores:
        """Return the metrics on the test split, or none if one is not finite."""
        scores = self.compute_metrics(module, "test")
        return scores if all(map(math.isfinite, scores.values())) else {}

    def create_request(self, job: Job, checkpoints: Mapping[int, Checkpoint], deadline: float) -> TrainingRequest:
        """Build and warm-start the job's modules, and seed torch for their training."""
        parent_ids = {trial.warm_start_id for trial in job.trials if trial.warm_start_id is not None}
        tensors = {trial_id: safetensors.torch.load(checkpoints[trial_id].weights) for trial_id in parent_ids}

        def build_module(trial: Trial) -> nn.Module:
            self._seed_torch("weights", trial.id)
            module = self._build_module(trial.genome)
            if trial.warm_start_id is not None:
                weights = filter_weights(tensors[trial.warm_start_id])
                self._builder.inherit_weights(module, trial.genome, checkpoints[trial.warm_start_id].genome, weights)
            return module.to(self.device)

        modules, first_trial = list(map(build_module, job.trials)), job.trials[0]
        budget, state = job.budget or TrialBudget(Quota(job.steps)), None
        if budget.resumes and first_trial.warm_start_id is not None:
            state = unflatten_state(tensors[first_trial.warm_start_id], self.device)
        genomes, seed = [trial.genome for trial in job.trials], self._seed_torch("training", job.id)
        weight_edits = (first_trial.is_sparse, first_trial.sparsity, first_trial.alternative_index)
        is_final = first_trial.purpose in ("finishing", "train")
        return TrainingRequest(modules, genomes, BudgetTracker(budget, deadline), seed, state, *weight_edits, is_final)

    def _build_module(self, genome: Genome) -> nn.Module:
        return subsample_pointwise_convolutions(self._builder.build_module(genome))

    def _seed_torch(self, purpose: str, index: int) -> int:
        seed = draw_seed(create_rng(self.context.seed, purpose, index))
        hardware.seed_generators(self.device, seed)
        return seed


def _serialize_output(result: TrialResult, output: TrainingOutput, module: nn.Module) -> TrialOutcome:
    result = replace(result, scoring_seconds=output.scoring_seconds, precision=output.precision)
    result = result if output.step_count is None else replace(result, steps=output.step_count)
    if output.weights is None or not math.isfinite(output.loss + (output.cross_validation_loss or 0)):
        return replace(result, failure="Diverged: its error or score is not finite."), None
    # The state may hold one tensor under two names, which safetensors rejects.
    tensors = output.weights | {name: value.clone() for name, value in output.state.items()}
    tensors = {name: value.cpu().contiguous() for name, value in tensors.items()}
    parameters = [tensors[name] for name, _ in module.named_parameters()]
    squared_norm = sum(float(weights.double().nan_to_num(0, 0, 0).square().sum()) for weights in parameters)
    metrics = {
        **output.scores,
        "connections": sum(int(weights.count_nonzero()) for weights in parameters if weights.ndim > 1),
        "weight_norm": math.sqrt(squared_norm),
    }
    result = replace(
        result,
        metrics=metrics,
        paused=output.paused,
        supersedes=output.supersedes,
        alternative_count=output.alternative_count,
        cross_validation_loss=output.cross_validation_loss,
        architecture=output.architecture,
        genome=output.genome,
        column_importances=output.column_importances,
    )
    return result, safetensors.torch.save(tensors)
