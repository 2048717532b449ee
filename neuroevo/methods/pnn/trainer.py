"""The PNN trainer and its cost estimate. This module imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neuroevo.core.records import Genome
from neuroevo.methods.pnn.encoding import PnnEncoding
from neuroevo.trainers.one_shot import (
    SECONDS_PER_ELEMENT,
    SECONDS_PER_FIT,
    SECONDS_PER_FLOP,
    InnerSearchConfig,
    OneShotTrainer,
)

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest

_MAX_TUNING_ROW_COUNT = 512


class PnnTrainer(OneShotTrainer[InnerSearchConfig, PnnEncoding]):
    """Stores training rows in a probabilistic neural network, and optionally tunes its kernel widths."""

    config_type, encoding_type = InnerSearchConfig, PnnEncoding

    def fit_module(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
        """Store the rows, then tune the kernel widths if the settings name an optimizer."""
        from neuroevo.methods.pnn.fitting import fit_pnn

        fit_pnn(self.settings, evaluator, request, _MAX_TUNING_ROW_COUNT)

    def estimate_fit_seconds(self, genome: Genome) -> float:
        """Return the estimated duration of the queries for validation and for the inner search."""
        evaluation_count = self.settings.evaluation_count
        query_count = len(self.task.splits["val"]) + evaluation_count * min(_MAX_TUNING_ROW_COUNT, self.task.row_count)
        query_seconds = (
            self.encoding.count_stored_rows(genome) * SECONDS_PER_ELEMENT
            + self.encoding.cost(genome)["flops"] * SECONDS_PER_FLOP
        )
        return query_count * query_seconds + evaluation_count * SECONDS_PER_FIT / 10
