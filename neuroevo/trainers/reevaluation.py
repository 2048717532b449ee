"""Unbiased results from a user's score, which may be noisy.

The minimum of many noisy evaluations underestimates the expected score of the candidate that produced it. A few
repeated evaluations detect noise. Finalists are then compared on new evaluations, and the reported score is the mean
of further evaluations that influenced no selection.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neuroevo.kernels.scoring.population import split_range
from neuroevo.kernels.state_dict import StateDict
from neuroevo.trainers.budget import BudgetTracker

_FIRST_PROBE_EVALUATION_COUNT = 16  # One evaluation is repeated at this count, and one at each doubling of it.
_CONFIRMATION_FRACTION, _MAX_CONFIRMATION_COUNT = 0.02, 4
_REEVALUATION_FRACTION, _MIN_REEVALUATION_COUNT, _MAX_REEVALUATION_COUNT = 0.2, 20, 600
_SELECTION_FRACTION = 0.5  # Of the re-evaluations. The remainder estimates the reported score.
_FINALISTS_PER_GENERATION, _RECENT_FINALIST_COUNT = 4, 12
_BATCH_SIZE = 32


@dataclass
class NoiseStatus:
    """What the trials of one lineage know about the score's noise."""

    is_noisy: bool = False
    fine_tuner_count: int = 0  #: The number of fine-tuning stages that share the re-evaluations.
    evaluations_per_fine_tuner: int = 1  #: The evaluations reserved for each of them, for each lineage.


@dataclass(frozen=True)
class Estimate[Candidate]:
    """A candidate and its scores from repeated evaluations."""

    candidate: Candidate
    scores: Sequence[float]  #: Non-finite scores are excluded.

    def get_metrics(self) -> dict[str, float]:
        """Return the mean score as `error`, and its `standard_error` if there are several scores."""
        count = len(self.scores)
        metrics = {"error": statistics.mean(self.scores) if count else math.inf}
        return metrics | ({"standard_error": statistics.stdev(self.scores) / math.sqrt(count)} if count > 1 else {})


class Reevaluator[Candidate]:
    """Reserves part of a stage's budget for re-evaluation, and spends it.

    `evaluate_candidates(candidates, deadline)` returns the scores of at least the first candidate.
    """

    def __init__(
        self,
        status: NoiseStatus,
        tracker: BudgetTracker,
        evaluate_candidates: Callable[[list[Candidate], float], list[float]],
        initial_candidate: Candidate,
        state: StateDict | None = None,
    ) -> None:
        self.status, self._tracker, self._evaluate_candidates = status, tracker, evaluate_candidates
        state = state or {"start": initial_candidate, "lowest": [], "recent": [], "probe_count": 0}
        self._initial_candidate: Candidate = state["start"]
        self._lowest_scoring: list[tuple[float, Candidate]] = state["lowest"]
        self._recent_finalists: list[Candidate] = state["recent"]
        self._probe_count: int = state["probe_count"]

    def state_dict(self) -> StateDict:
        """Return the state that a resumed trial passes to the constructor."""
        return {
            "start": self._initial_candidate,
            "lowest": self._lowest_scoring,
            "recent": self._recent_finalists,
            "probe_count": self._probe_count,
        }

    @property
    def remaining_search_evaluation_count(self) -> float:
        """The number of evaluations that the search may still use, excluding the reserved ones."""
        quota = self._tracker.trial_budget.quota.evaluation_count
        return math.inf if quota is None else self._tracker.remaining_evaluation_count - self._get_reserved_count(quota)

    @property
    def search_deadline(self) -> float:
        """The time at which the search must stop for the reserved evaluations to finish before the deadline."""
        tracker, spent = self._tracker, self._tracker.trial_budget.spent
        if tracker.deadline == math.inf:
            return math.inf
        total_seconds = spent.seconds + tracker.deadline - tracker.start_time
        seconds, count = (
            (time.monotonic() - tracker.start_time, tracker.evaluation_count)
            if tracker.evaluation_count
            else (spent.seconds, spent.evaluation_count)
        )
        if not count or seconds <= 0:
            fraction = _REEVALUATION_FRACTION if self.status.is_noisy else _CONFIRMATION_FRACTION
            return tracker.deadline - fraction * total_seconds
        return tracker.deadline - self._get_reserved_count(total_seconds * count / seconds) * seconds / count

    def is_search_finished(self) -> bool:
        """Return whether only the reserved evaluations or time remain."""
        return self.remaining_search_evaluation_count < 1 or time.monotonic() >= self.search_deadline

    def record_generation(self, scores: Sequence[float], get_candidate: Callable[[int], Candidate]) -> None:
        """Probe for noise if that is due, and retain the finalists of a noisy score."""
        evaluation_count = self._tracker.trial_budget.spent.evaluation_count + self._tracker.evaluation_count
        due_count = (evaluation_count // _FIRST_PROBE_EVALUATION_COUNT).bit_length()
        if not self.status.is_noisy and self._probe_count >= due_count:
            return
        ranking = sorted((i for i, score in enumerate(scores) if math.isfinite(score)), key=scores.__getitem__)
        while ranking and not self.status.is_noisy and self._probe_count < due_count and not self.is_search_finished():
            # The best and the median individual alternate, because either may be at a constant bound of the score.
            index = ranking[self._probe_count % 2 * (len(ranking) // 2)]
            [repeated_scores] = self._sample_scores([get_candidate(index)], 1, self._tracker.deadline)
            self._probe_count += 1
            self.status.is_noisy = any(math.isfinite(score) and score != scores[index] for score in repeated_scores)
        if self.status.is_noisy:
            top_candidates = [(scores[index], get_candidate(index)) for index in ranking[:_FINALISTS_PER_GENERATION]]
            lowest_scoring = sorted([*top_candidates, *self._lowest_scoring], key=lambda pair: pair[0])
            self._lowest_scoring = lowest_scoring[:_FINALISTS_PER_GENERATION]
            recent_finalists = [*(candidate for _, candidate in top_candidates), *self._recent_finalists]
            self._recent_finalists = recent_finalists[:_RECENT_FINALIST_COUNT]

    def _estimate_checkpoint(self, candidate: Candidate) -> Estimate[Candidate]:
        """Return a low-cost estimate for a trial that pauses. The stage's final estimate supersedes it."""
        count = min(max(1, int(_CONFIRMATION_FRACTION * self._tracker.evaluation_count)), _MIN_REEVALUATION_COUNT)
        return self._estimate_scores([candidate], count)[0]

    def finish_trial(
        self,
        best: Candidate,
        best_score: float,
        is_paused: bool,
        center: Candidate | None = None,
        alternatives: Sequence[Candidate] = (),
    ) -> list[Estimate[Candidate]]:
        """Return estimates for the selected candidate and for each alternative; none if the score is deterministic."""
        finalists = [best] if center is None else [best, center]
        if not is_paused:
            return self._finish_search(finalists, best_score, alternatives)
        estimates = [self._estimate_checkpoint(finalists[-1])] if self.status.is_noisy else []
        return [estimate for estimate in estimates if estimate.scores]  # A failed trial would end the stage.

    def _finish_search(
        self, finalists: list[Candidate], best_score: float, alternatives: Sequence[Candidate]
    ) -> list[Estimate[Candidate]]:
        tracker, status, best = self._tracker, self.status, finalists[0]
        evaluation_count = tracker.trial_budget.spent.evaluation_count + tracker.evaluation_count
        confirmation = Estimate(best, [])
        if not status.is_noisy:
            if math.isfinite(best_score):
                count = self._get_reserved_count(tracker.trial_budget.quota.evaluation_count or evaluation_count)
                [confirmation] = self._estimate_scores([best], min(count, tracker.remaining_evaluation_count))
            status.is_noisy = any(score != best_score for score in confirmation.scores)
            if not status.is_noisy:
                return []
        stage_count = 1 + status.fine_tuner_count
        total_count = int(
            min(
                self._get_reserved_count(evaluation_count / (1 - _REEVALUATION_FRACTION)),
                tracker.remaining_evaluation_count,
            )
        )
        if self.remaining_search_evaluation_count < 1:
            total_count = int(tracker.remaining_evaluation_count)
        # The pipeline reserves one further evaluation for each fine-tuner, whether or not the score is noisy.
        status.evaluations_per_fine_tuner = 1 + total_count // stage_count // (1 + len(alternatives))
        count = total_count - total_count // stage_count * status.fine_tuner_count
        if confirmation.scores and (count <= len(confirmation.scores) or time.monotonic() >= tracker.deadline):
            return [confirmation]
        finalists = [
            *finalists,
            self._initial_candidate,
            *self._recent_finalists,
            *(candidate for _, candidate in self._lowest_scoring),
        ]
        return self._select_and_estimate(finalists, count, alternatives)

    def finish_fine_tuning(self, tuned: Candidate) -> Estimate[Candidate]:
        """Return the estimate for the better of `tuned` and the stage's initial candidate."""
        return self._select_and_estimate([self._initial_candidate, tuned], self.status.evaluations_per_fine_tuner)[0]

    def _get_reserved_count(self, evaluation_count: float) -> int:
        """Return how many of `evaluation_count` evaluations are reserved for re-evaluation."""
        if self.status.is_noisy:
            count = min(
                max(_REEVALUATION_FRACTION * evaluation_count, _MIN_REEVALUATION_COUNT), _MAX_REEVALUATION_COUNT
            )
        else:
            count = min(_CONFIRMATION_FRACTION * evaluation_count, _MAX_CONFIRMATION_COUNT)
        return int(min(math.ceil(count), evaluation_count / 2))

    def _select_and_estimate(
        self, finalists: Sequence[Candidate], count: int, alternatives: Sequence[Candidate] = ()
    ) -> list[Estimate[Candidate]]:
        selection_count, initial_evaluation_count = int(_SELECTION_FRACTION * count), self._tracker.evaluation_count
        now = time.monotonic()
        selected = self._select_finalist(
            finalists, selection_count, now + _SELECTION_FRACTION * (self._tracker.deadline - now)
        )
        return self._estimate_scores(
            [selected, *alternatives], max(1, count - (self._tracker.evaluation_count - initial_evaluation_count))
        )

    def _select_finalist(self, finalists: Sequence[Candidate], count: int, deadline: float) -> Candidate:
        """Select by successive halving within `count` evaluations. The last `finalists` are omitted if necessary."""
        entries = [(finalist, list[float]()) for finalist in {id(item): item for item in finalists}.values()]
        while len(entries) > 1 and len(entries) * (len(entries) - 1).bit_length() > count:
            entries.pop()
        for remaining_round_count in range((len(entries) - 1).bit_length(), 0, -1):
            if (now := time.monotonic()) >= deadline:
                break
            round_count = count // remaining_round_count // len(entries) * len(entries)
            samples = self._sample_scores(
                [candidate for candidate, _ in entries], round_count, now + (deadline - now) / remaining_round_count
            )
            for (_, scores), new_scores in zip(entries, samples, strict=True):
                scores += new_scores
            count -= sum(map(len, samples))
            entries = sorted(entries, key=lambda entry: _get_rank_key(entry[1]))[: math.ceil(len(entries) / 2)]
        return entries[0][0]

    def _estimate_scores(self, candidates: Sequence[Candidate], count: float) -> list[Estimate[Candidate]]:
        samples = self._sample_scores(candidates, int(count), self._tracker.deadline)
        return [
            Estimate(candidate, list(filter(math.isfinite, scores)))
            for candidate, scores in zip(candidates, samples, strict=True)
        ]

    def _sample_scores(self, candidates: Sequence[Candidate], count: int, deadline: float) -> list[list[float]]:
        """Evaluate `candidates` in round-robin order, `count` times in total or until `deadline`."""
        scores: list[float] = []
        for batch in split_range(count, _BATCH_SIZE):
            if len(scores) < batch.start or (scores and time.monotonic() >= deadline):
                break
            scores += self._evaluate_candidates(
                [candidates[i % len(candidates)] for i in range(batch.start, batch.stop)], deadline
            )
        self._tracker.evaluation_count += len(scores)
        return [scores[index :: len(candidates)] for index in range(len(candidates))]


def _get_rank_key(scores: Sequence[float]) -> tuple[float, float]:
    """Return the fraction of failed evaluations, and the mean of the others."""
    finite = list(filter(math.isfinite, scores))
    return (1 - len(finite) / len(scores), statistics.fmean(finite)) if finite else (1, math.inf)
