"""The ELM trainer: its checks and cost estimate. This module imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neuroevo.core.records import Genome
from neuroevo.methods.elm.config import ElmConfig
from neuroevo.methods.elm.encoding import ElmEncoding
from neuroevo.trainers.one_shot import (
    SECONDS_PER_FIT,
    SECONDS_PER_FLOP,
    OneShotTrainer,
    estimate_ridge_seconds,
)

if TYPE_CHECKING:
    from neuroevo.trainers.evaluator import NetworkEvaluator, TrainingRequest


class ElmTrainer(OneShotTrainer[ElmConfig, ElmEncoding]):
    """Fits the readout of an extreme learning machine by least squares."""

    config_type, encoding_type = ElmConfig, ElmEncoding

    def check_genome(self, genome: Genome) -> str | None:
        """Return an error message if the weighted rule is used for regression."""
        if self.settings.rule == "weighted" and not self.task.class_count:
            return "elm-weighted balances classes, and this is a regression target."
        return None

    def fit_module(self, evaluator: NetworkEvaluator, request: TrainingRequest) -> None:
        """Fit the readout, after searching the hidden weights if the settings name an optimizer."""
        from neuroevo.methods.elm.fitting import fit_elm

        fit_elm(self.settings, evaluator, request)

    def estimate_fit_seconds(self, genome: Genome) -> float:
        """Return the estimated duration of one solve, plus one for each candidate of the inner search."""
        rule, row_count, unit_count = self.settings.rule, self.task.row_count, genome["units"]
        if rule in ("incremental", "online", "outlier-robust"):  # These have no dual form.
            row_count = max(row_count, unit_count)
        pass_count = {"online": 5, "reweighted": 7, "outlier-robust": 1 + 3000 / unit_count}.get(rule, 1)
        feature_seconds = 2 * SECONDS_PER_FLOP * row_count * self.encoding.cost(genome)["flops"]
        solve_seconds = estimate_ridge_seconds(row_count, unit_count, pass_count) + feature_seconds
        return (1 + self.settings.evaluation_count) * (solve_seconds + SECONDS_PER_FIT / 10)
