"""Magnitude pruning, and the trainer that scores a network without training it. Importing this loads no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest


class ScoringTrainer:
    """A trainer that takes no steps."""

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Score the request's module, after pruning it if `request.sparsity` is set."""
        from neuroevo.trainers.evaluator import TrainingOutput

        [module], output = request.modules, TrainingOutput("float32")
        if request.sparsity:
            _prune_connections(module, request.sparsity)
        output.evaluate_checkpoint(evaluator, module)
        request.budget_tracker.evaluation_count += evaluator.has_score_function
        return [output]


def _prune_connections(module: nn.Module, sparsity: float) -> None:
    """Zero the fraction `sparsity` of connections with the lowest magnitude relative to their layer's RMS."""
    import torch

    matrices = [parameter.data for parameter in module.parameters() if parameter.ndim > 1]
    magnitudes = torch.cat(
        [(matrix.abs() / matrix.square().mean().sqrt()).nan_to_num(0).flatten() for matrix in matrices]
    )
    is_retained = magnitudes.argsort(stable=True).argsort() >= round(sparsity * len(magnitudes))
    for matrix, mask in zip(matrices, is_retained.split([matrix.numel() for matrix in matrices]), strict=True):
        matrix.mul_(mask.view(matrix.shape))
