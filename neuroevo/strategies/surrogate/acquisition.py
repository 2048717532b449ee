"""The acquisition function: ranks untrained genomes by expected hypervolume improvement (EHVI) and training cost."""

from collections.abc import Sequence
from dataclasses import replace

import moocore
import numpy as np
from scipy.spatial.distance import cdist

from neuroevo.core.records import Proposal, get_genome_key
from neuroevo.core.strategy import ProposalRequest
from neuroevo.strategies.surrogate.hypervolume import QUADRATURE_NODES, compute_ehvi, compute_expectation
from neuroevo.strategies.surrogate.model import SurrogateModel

_REFERENCE_MARGIN = 0.15  # How far the reference point lies beyond each objective's range, as a fraction of it.
_COST_EXPONENT = 0.5  # The EHVI is divided by the candidate's step time to this power.
_OPTIMISTIC_NODE_INDEX = np.abs(QUADRATURE_NODES + 1).argmin()  # About one standard deviation below the mean.
_MEDIAN_NODE_INDEX = np.abs(QUADRATURE_NODES).argmin()


class EhviAcquisition:
    """Scores proposals by EHVI, weighted by step time and probability of feasibility, and selects a batch of them.

    Each pending or just-selected candidate is added to the front at an optimistic prediction (a fantasy observation),
    so that the next selection goes to another region.
    """

    def __init__(self, model: SurrogateModel, request: ProposalRequest, proposals: Sequence[Proposal]) -> None:
        self._model, self._request, goal = model, request, model.goal
        self._objective_names = (goal.primary, *goal.secondary)
        self._proposals: list[Proposal] = []
        self._genome_keys: set[str] = set()
        self._chunks: list[tuple[np.ndarray, ...]] = []  #: The arrays of each call to `add_proposals`.
        self.add_proposals(proposals)
        observed_points = np.column_stack(self._scale_objectives(model.observed_values))
        is_feasible = np.ones(len(observed_points), dtype=bool)
        for constraint in goal.constraints:
            is_feasible &= constraint.compute_mask(model.observed_values[constraint.name])
        self._front = _filter_nondominated(observed_points[is_feasible])
        self._reference_point = self._compute_reference_point(observed_points)
        self._pending_inputs = np.empty((0, model.observed_inputs.shape[1]))
        if request.pending:
            predictions, self._pending_inputs = model.predict([trial.genome for trial in request.pending])
            self._add_fantasies(self._scale_objectives(predictions))

    def add_proposals(self, proposals: Sequence[Proposal]) -> None:
        """Predict and store the proposals whose genomes are new, each with its predicted loss."""
        new_proposals: dict[str, Proposal] = {}
        # The first of equal genomes is kept: offspring precede random samples, and only offspring inherit weights.
        for proposal in proposals:
            if (key := get_genome_key(proposal.genome)) not in self._genome_keys:
                new_proposals.setdefault(key, proposal)
        if not new_proposals:
            return
        self._genome_keys.update(new_proposals)
        genomes = [proposal.genome for proposal in new_proposals.values()]
        predictions, inputs = self._model.predict(genomes)
        weights = np.array([self._request.estimate_step_seconds(genome) for genome in genomes]) ** -_COST_EXPONENT
        for constraint in self._model.goal.constraints:
            values = predictions[constraint.name]
            # The second term ranks candidates with zero probability of feasibility by their distance from the bound.
            weights *= compute_expectation(constraint.compute_mask(values)) + 1e-12 / (
                1 + constraint.compute_excess(values)
            )
        losses = predictions[self._objective_names[0]][:, _MEDIAN_NODE_INDEX].tolist()
        for proposal, loss in zip(new_proposals.values(), losses, strict=True):
            self._proposals.append(replace(proposal, predicted_loss=float(f"{loss:.6g}")))
        self._chunks.append((inputs, weights, *self._scale_objectives(predictions)))
        self._inputs, self._weights, *self._predictions = map(np.concatenate, zip(*self._chunks, strict=True))

    def get_top_proposals(self, count: int) -> list[Proposal]:
        """Return the `count` proposals with the highest acquisition values, best first."""
        return [self._proposals[index] for index in np.argsort(-self._compute_scores(), kind="stable")[:count]]

    def select_batch(self) -> list[Proposal]:
        """Greedily select up to `request.count` proposals, adding a fantasy observation after each."""
        indices: list[int] = []
        observed_distances = cdist(self._inputs, self._model.observed_inputs).min(axis=1)
        pending_distances = cdist(self._inputs, self._pending_inputs).min(axis=1, initial=np.inf)
        while len(indices) < min(self._request.count, len(self._proposals)):
            # Local penalization: a proposal nearer to a pending trial than to any observation adds little information.
            scores = self._compute_scores() * np.minimum(pending_distances / (observed_distances + 1e-12), 1)
            scores[indices] = -1
            indices.append(index := int(scores.argmax()))
            self._add_fantasies([values[[index]] for values in self._predictions])
            pending_distances = np.minimum(pending_distances, cdist(self._inputs, self._inputs[[index]])[:, 0])
        return [self._proposals[index] for index in indices]

    def _scale_objectives(self, values_by_name: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [self._model.scale_objective(name, values_by_name[name]) for name in self._objective_names]

    def _compute_scores(self) -> np.ndarray:
        """Return each proposal's acquisition value. Until an observation is feasible, that is its weight alone."""
        ehvi = compute_ehvi(self._front, self._reference_point, self._predictions) if len(self._front) else 1
        return self._weights * ehvi

    def _add_fantasies(self, predictions: Sequence[np.ndarray]) -> None:
        if len(self._front):
            columns = [values[:, min(_OPTIMISTIC_NODE_INDEX, values.shape[1] - 1)] for values in predictions]
            self._front = _filter_nondominated(np.concatenate([self._front, np.column_stack(columns)]))

    def _compute_reference_point(self, observed_points: np.ndarray) -> np.ndarray:
        """Return a point beyond the front and beyond every proposal's known costs.

        The costs are included because a candidate costlier than the whole front may have the lowest loss.
        """
        front = self._front if len(self._front) else observed_points
        max_known_costs = [values.max() if values.shape[1] == 1 else -np.inf for values in self._predictions]
        nadir = np.array([max(front[:, axis].max(), cost) for axis, cost in enumerate(max_known_costs)])
        ranges = nadir - front.min(axis=0)
        fallback_ranges = np.median(observed_points, axis=0) - observed_points.min(axis=0) + 1e-9
        return nadir + _REFERENCE_MARGIN * np.where(ranges > 0, ranges, fallback_ranges)


def _filter_nondominated(points: np.ndarray) -> np.ndarray:
    return moocore.filter_dominated(points) if points.shape[1] > 1 and len(points) else np.sort(points, axis=0)[:1]
