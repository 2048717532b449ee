"""The default trainer of neuroevo's networks: SOAP, then Levenberg-Marquardt where that converges faster."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from neuroevo.core.records import Genome, Quota, TrialBudget
from neuroevo.trainers.budget import BudgetTracker
from neuroevo.trainers.factory import make_trainer
from neuroevo.trainers.gradient import SoapTrainer

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingOutput, TrainingRequest

#: The limit on rows times weights squared. Above it, SOAP gains more in the time of one Levenberg-Marquardt step.
_MAX_LEVENBERG_MARQUARDT_COST = 2e8
_SOAP_STEPS_PER_LEVENBERG_MARQUARDT_STEP = 30  # The approximate ratio of their durations.


class AutoTrainer(SoapTrainer):
    """Trains with SOAP, and ends the final training of a small regression MLP with Levenberg-Marquardt."""

    def train(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> list[TrainingOutput]:
        """Train with SOAP. If a network is then refined, SOAP gets half of the time and the better result is kept."""
        refined_indices = [
            index for index, genome in enumerate(request.genomes) if request.is_final and self._is_refinable(genome)
        ]
        if not refined_indices:
            return super().train(evaluator, request)
        tracker = request.budget_tracker
        soap_tracker = tracker.create_child(2)
        outputs = super().train(evaluator, replace(request, budget_tracker=soap_tracker))
        tracker.step_count = soap_tracker.step_count
        refiner = make_trainer("levenberg-marquardt", {}, self.encoding, self.task, "train")
        soap_step_count = tracker.trial_budget.quota.steps
        step_count = soap_step_count and math.ceil(soap_step_count / _SOAP_STEPS_PER_LEVENBERG_MARQUARDT_STEP)
        for completed_count, index in enumerate(refined_indices):
            module, now = request.modules[index], time.monotonic()
            if (weights := outputs[index].weights) is not None and now < tracker.deadline:
                module.load_state_dict(weights)
                deadline = now + (tracker.deadline - now) / (len(refined_indices) - completed_count)
                refiner_tracker = BudgetTracker(TrialBudget(Quota(step_count)), deadline)
                subrequest = replace(
                    request, modules=[module], genomes=[request.genomes[index]], budget_tracker=refiner_tracker
                )
                refined_outputs = refiner.train(evaluator, subrequest)
                outputs[index] = min(outputs[index], *refined_outputs, key=lambda output: output.loss)
        return outputs

    def _is_refinable(self, genome: Genome) -> bool:
        """Return whether the network is a regression MLP that is small enough for Levenberg-Marquardt."""
        weight_count = self.encoding.cost(genome)["params"]
        step_cost = weight_count**2 * max(self.row_count, weight_count)
        return not self.task.class_count and self.is_packable(genome) and step_cost <= _MAX_LEVENBERG_MARQUARDT_COST
