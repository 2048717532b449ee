"""The federated trainer and its cost estimate. This module imports no torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from neuroevo.core.records import Genome
from neuroevo.methods.federated.config import FederatedConfig
from neuroevo.methods.federated.encoding import FederatedEncoding
from neuroevo.trainers.one_shot import (
    SECONDS_PER_ELEMENT,
    SECONDS_PER_FIT,
    SECONDS_PER_FLOP,
    OneShotTrainer,
)

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest


class FederatedTrainer(OneShotTrainer[FederatedConfig, FederatedEncoding]):
    """Trains a sparse network by federated averaging over simulated clients."""

    config_type, encoding_type = FederatedConfig, FederatedEncoding

    def fit_module(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
        """Run all communication rounds, or as many as the deadline allows."""
        from neuroevo.methods.federated.averaging import run_federated_averaging

        run_federated_averaging(self.settings, evaluator, request)

    def estimate_fit_seconds(self, genome: Genome) -> float:
        """Return the estimated duration of all local epochs of all rounds."""
        config, costs = self.settings, self.encoding.cost(genome)
        batch_count = math.ceil(self.task.row_count / config.clients / genome["batch"])
        update_seconds = batch_count * (
            SECONDS_PER_FIT / 5 + config.clients * costs["params"] * SECONDS_PER_ELEMENT / 2
        )
        epoch_seconds = update_seconds + 2 * SECONDS_PER_FLOP * self.task.row_count * costs["flops"]
        return config.rounds * config.local_epochs * epoch_seconds
