"""Builds an ensemble of trained tabular networks, within constraints on its costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import nn

from neuroevo.core.constraints import parse_constraints
from neuroevo.core.records import Genome
from neuroevo.core.seeds import create_rng
from neuroevo.data.task import SupervisedTask
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.kernels.ensemble import EnsembleModule
from neuroevo.problems.base import Metrics
from neuroevo.trainers.ensemble_selection import MemberFilter, perturb_member_weights, select_member_weights


class EnsembleCandidate(NamedTuple):
    """A trained network with its predictions: class probabilities, or standardized values."""

    genome: Genome
    module: nn.Module
    predictions: np.ndarray  #: For the selection rows.
    fold_predictions: np.ndarray | None  #: For the training rows, if the network was cross-validated.
    prior_weight: float  #: Its weight in an earlier ensemble.


@dataclass(frozen=True)
class EnsembleBuilder:
    """Selects ensembles by their predictions for the selection rows, whose first rows are from the validation split."""

    candidates: Sequence[EnsembleCandidate]
    encoding: TabularEncoding
    task: SupervisedTask
    metrics: Metrics
    selection_targets: np.ndarray
    validation_row_count: int

    def build_ensemble(self, limits: Sequence[str]) -> tuple[Genome, nn.Module]:
        """Return the genome and the module of an ensemble that meets `limits`, as some candidate must.

        An earlier ensemble that meets them is kept, since students would only repeat what it predicts.
        """
        is_allowed = self._create_member_filter(limits)
        weights = np.array([candidate.prior_weight for candidate in self.candidates], np.float32)
        has_prior = weights.any() and is_allowed(weights > 0)
        weights = self._undercut_single_networks(weights, is_allowed) if has_prior else self._select_weights(is_allowed)
        members = [candidate for candidate, weight in zip(self.candidates, weights, strict=True) if weight]
        fractions = [float(f"{weight:.6g}") for weight in weights[weights > 0] / weights.sum()]
        module = EnsembleModule([member.module for member in members], bool(self.task.class_count), fractions)
        return {"members": [member.genome for member in members], "weights": fractions}, module

    def _create_member_filter(self, limits: Sequence[str]) -> MemberFilter:
        constraints, genomes = parse_constraints(limits, None), [candidate.genome for candidate in self.candidates]
        costs = np.array([[cost["params"], cost["flops"]] for cost in map(self.encoding.cost, genomes)])
        is_column_used = np.array([self.encoding.get_levels(genome).any(axis=0) for genome in genomes])

        def is_allowed(members: np.ndarray) -> bool:
            params, flops = costs[members].sum(axis=0)
            cost = {"params": params, "flops": flops, "inputs": is_column_used[members].any(axis=0).sum()}
            return all(constraint.is_satisfied(cost) for constraint in constraints)

        return is_allowed

    def _select_weights(self, is_allowed: MemberFilter) -> np.ndarray:
        """Return the greedy selection. It also uses the training rows if every candidate has predicted them."""
        predictions, targets = np.stack([each.predictions for each in self.candidates]), self.selection_targets
        fold_predictions = [each.fold_predictions for each in self.candidates if each.fold_predictions is not None]
        if len(fold_predictions) == len(self.candidates):
            predictions = np.concatenate([predictions, np.stack(fold_predictions)], axis=1)
            targets = np.concatenate([targets, self.task.splits["train"].y])
        compute_loss = self.task.create_smooth_loss(next(iter(self.metrics)), targets)
        return select_member_weights(predictions, compute_loss, is_allowed)

    def _undercut_single_networks(self, weights: np.ndarray, is_allowed: MemberFilter) -> np.ndarray:
        """Return `weights`, or similar ones if only those give a lower validation loss than any single network's."""
        (metric_name, metric), row_count = next(iter(self.metrics.items())), self.validation_row_count
        predictions = np.stack([candidate.predictions[:row_count] for candidate in self.candidates])

        def compute_loss(vectors: np.ndarray) -> float:
            decoded = self.task.decode_vectors(vectors, self.selection_targets[:row_count], metric_name)
            return float(metric(*decoded, self.candidates[0].module))

        min_loss = min(map(compute_loss, predictions))
        if min_loss == 0 or compute_loss(np.tensordot(weights / weights.sum(), predictions, 1)) < min_loss:
            return weights
        perturbed = perturb_member_weights(weights, predictions, compute_loss, is_allowed, create_rng(0, "ensemble"))
        return weights if perturbed is None else perturbed
