"""Fitting a probabilistic neural network on a worker."""

import torch
from torch import Tensor

from neuroevo.kernels.losses import compute_loss
from neuroevo.methods.pnn.module import PnnModule
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest
from neuroevo.trainers.inner_search import run_inner_search
from neuroevo.trainers.one_shot import InnerSearchConfig

_MAX_SIGMA_COUNT = 100  #: With more inputs than this, only a common factor of all sigmas is tuned.
_LOG_SIGMA_SPREAD = 0.5


@torch.no_grad()
def fit_pnn(
    config: InnerSearchConfig, evaluator: NetworkEvaluator, request: TrainingRequest, max_tuning_row_count: int
) -> None:
    """Store a stratified sample of the training rows. With an optimizer, minimize the leave-one-out loss over sigma."""
    [module], device = request.modules, evaluator.device
    assert isinstance(module, PnnModule) and isinstance(evaluator, SupervisedEvaluator)
    permutation = torch.randperm(evaluator.task.row_count, device=device)
    inputs, stored_count = evaluator.get_inputs("train"), len(module.rows)
    sorted_rows = permutation[
        evaluator.training_targets.view(len(permutation), -1)[permutation, 0].argsort(stable=True)
    ]
    # Even steps through the rows sorted by target preserve the class proportions.
    ranks = (torch.arange(stored_count, device=device).double() + 0.5) * len(permutation) / stored_count
    stored_rows = sorted_rows[ranks.long()]
    module.rows.copy_(inputs.get_batch(stored_rows).flatten(1))
    module.answers.copy_(evaluator.training_targets[stored_rows].view(stored_count, -1))
    if not config.optimizer:
        return
    tuning_rows, stored_indices = permutation[:max_tuning_row_count], torch.full_like(permutation, -1)
    stored_indices[stored_rows] = torch.arange(stored_count, device=device)
    x, y, initial_log_sigma = (
        inputs.get_batch(tuning_rows),
        evaluator.training_targets[tuning_rows],
        module.log_sigma.clone(),
    )

    def apply_offsets(offsets: Tensor) -> None:
        """Shift log sigma by `offsets`: the first applies to all inputs, and any others to one input each."""
        module.log_sigma.copy_(initial_log_sigma + offsets[0] + (offsets[1:] if len(offsets) > 1 else 0))

    def compute_leave_one_out_loss(offsets: Tensor) -> float:
        apply_offsets(offsets)
        return float(compute_loss(evaluator.task.loss_names[0], module(x, stored_indices[tuning_rows]), y))

    input_count = len(initial_log_sigma)
    zero_offsets = initial_log_sigma.new_zeros(1 + input_count * (input_count <= _MAX_SIGMA_COUNT))
    apply_offsets(run_inner_search(compute_leave_one_out_loss, zero_offsets, _LOG_SIGMA_SPREAD, config, request))
