"""The trainer that runs a Kalman filter."""

import torch
from torch import Tensor, nn

from neuroevo.methods.kalman.uncertainty import compute_output_variances
from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
from neuroevo.trainers.evaluator import NetworkEvaluator
from neuroevo.trainers.fine_tuning import FineTuningTrainer
from neuroevo.trainers.local.base import LocalOptimizer

_MAX_NOISE_ROW_COUNT = 2000


class KalmanTrainer(FineTuningTrainer):
    """A `FineTuningTrainer` that stores, with a regression's weights, the posterior that `Model.deviations` uses."""

    def _compute_extra_state(
        self, optimizer: LocalOptimizer, evaluator: NetworkEvaluator, module: nn.Module
    ) -> dict[str, Tensor]:
        """Return centered samples of the weights, and each target's noise variance.

        The filter's R is only a guess, so the noise is the part of the validation MSE that the weights do not explain.
        """
        if not isinstance(evaluator, SupervisedEvaluator) or evaluator.task.class_count:
            return {}
        weight_offsets = optimizer.sample_posterior_offsets()
        assert weight_offsets is not None
        inputs = evaluator.get_inputs("val")
        rows = slice(None, None, 1 + len(inputs) // _MAX_NOISE_ROW_COUNT)
        x, y = inputs.get_batch(rows), torch.as_tensor(evaluator.task.splits["val"].y[rows].copy())
        mse = (module(x).detach().cpu() - y.view(len(y), -1)).square().mean(0)
        noise_variance = (mse - compute_output_variances(module, weight_offsets, x).mean(0).cpu()).maximum(mse / 4)
        return {"offsets": weight_offsets.float(), "noise": noise_variance}
