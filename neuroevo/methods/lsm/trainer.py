"""The trainer of liquid state machines and its cost estimate. Importing this module imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neuroevo.core.records import Genome
from neuroevo.core.schema import Schema
from neuroevo.methods.lsm.encoding import LsmEncoding
from neuroevo.trainers.one_shot import (
    SECONDS_PER_ELEMENT,
    OneShotTrainer,
    estimate_ridge_seconds,
)

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest

_RIDGE_PENALTY = 1.0


class LsmTrainer(OneShotTrainer[Schema, LsmEncoding]):
    """Fits a liquid state machine's readout by ridge regression. It has no settings."""

    config_type, encoding_type = Schema, LsmEncoding

    def fit_module(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
        """Fit and calibrate the readout. The liquids keep their initial weights."""
        import torch

        from neuroevo.kernels.ridge import solve_ridge
        from neuroevo.methods.lsm.module import LsmModule
        from neuroevo.problems.supervised_evaluator import SupervisedEvaluator
        from neuroevo.trainers.readout import calibrate_readout, create_design_blocks

        [module] = request.modules
        assert isinstance(module, LsmModule) and isinstance(evaluator, SupervisedEvaluator)
        with torch.no_grad():
            blocks = create_design_blocks(
                module, evaluator.task, evaluator.get_inputs("train"), evaluator.training_targets
            )
            module.readout.weight.copy_(solve_ridge(blocks, _RIDGE_PENALTY).T)
            calibrate_readout(module, evaluator.task, evaluator.get_inputs("val"))

    def estimate_fit_seconds(self, genome: Genome) -> float:
        """Return the estimated duration of the regression and of the simulation, at a firing rate of 10%."""
        unit_count = genome["neurons"] + self.encoding.channel_count
        event_count = self.encoding.cost(genome)["flops"] / 10 + genome["steps"] * unit_count
        simulation_seconds = SECONDS_PER_ELEMENT * self.task.row_count * event_count
        return estimate_ridge_seconds(self.task.row_count, genome["neurons"]) + simulation_seconds
