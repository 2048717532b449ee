"""Fitting an extreme learning machine on a worker."""

import torch
from torch import Tensor, nn

from neuroevo.kernels.device_data import compute_outputs
from neuroevo.kernels.ridge import BlockSource, solve_ridge
from neuroevo.methods.elm import least_squares
from neuroevo.methods.elm.config import ElmConfig
from neuroevo.methods.elm.module import ElmModule
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest
from neuroevo.trainers.inner_search import run_inner_search
from neuroevo.trainers.readout import calibrate_readout, create_design_blocks


@torch.no_grad()
def fit_elm(config: ElmConfig, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
    """Fit the request's module in place. The centers of "similarity" units start as random training rows."""
    [module] = request.modules
    assert isinstance(module, ElmModule) and isinstance(evaluator, SupervisedEvaluator)
    hidden_parameters, penalty = list(module.hidden.parameters()), 1 / request.genomes[0]["C"]
    if module.activation == "similarity":
        rows = torch.randperm(evaluator.task.row_count, device=evaluator.device)
        center_rows = rows[torch.arange(len(module.hidden.weight), device=evaluator.device) % len(rows)]
        module.hidden.weight.copy_(evaluator.get_inputs("train").get_batch(center_rows).flatten(1))

    def fit_readout(hidden_vector: Tensor) -> None:
        nn.utils.vector_to_parameters(hidden_vector.clone(), hidden_parameters)
        blocks = create_design_blocks(module, evaluator.task, evaluator.get_inputs("train"), evaluator.training_targets)
        module.readout.weight.copy_(_solve_readout(config, blocks, penalty, evaluator).T)

    def compute_validation_loss(hidden_vector: Tensor) -> float:
        fit_readout(hidden_vector)
        return evaluator.compute_output_metrics(module, compute_outputs(module, evaluator.get_inputs("val")), "val")[
            evaluator.primary_metric
        ]

    hidden_vector = nn.utils.parameters_to_vector(hidden_parameters)
    if config.optimizer:
        hidden_vector = run_inner_search(compute_validation_loss, hidden_vector, None, config, request)
    fit_readout(hidden_vector)
    calibrate_readout(module, evaluator.task, evaluator.get_inputs("val"))


def _solve_readout(config: ElmConfig, blocks: BlockSource, penalty: float, evaluator: SupervisedEvaluator) -> Tensor:
    match config.rule:
        case "incremental":
            return least_squares.solve_incremental(blocks, penalty, config.refit)
        case "online":
            return least_squares.solve_online(blocks, penalty, config.forgetting, config.chunk)
        case "weighted":  # The row weights have a mean of 1, so that C means the same as for the other rules.
            class_sizes = evaluator.training_targets.bincount(minlength=evaluator.task.class_count).double()
            return solve_ridge(blocks, penalty, lambda _, y: class_sizes.mean() / (y @ class_sizes))
        case "reweighted":
            return least_squares.solve_reweighted(blocks, penalty)
        case "outlier-robust":
            return least_squares.solve_outlier_robust(blocks, penalty)
    return solve_ridge(blocks, penalty * (config.rule == "ridge"))
