"""Latency noise does not put one architecture on a front twice."""

from itertools import permutations

import pytest

from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import CompletedTrial, Trial, TrialResult

COLUMNS = ("error", "latency", "connections")
ROWS = [("small", 0.3, 1.0, 5), ("small", 0.2, 1.2, 9), ("large", 0.1, 3.0, 50), ("slow", 0.35, 1.1, 50)]


@pytest.mark.parametrize(("objective_count", "expected_ids"), [(2, [1, 2]), (3, [0, 1, 2])])
def test_front_ignores_latency_within_an_architecture(objective_count, expected_ids):
    objectives = ObjectiveSet(COLUMNS[:objective_count])
    trials = [
        CompletedTrial(
            Trial(index, index, {}, architecture, {}), TrialResult(index, dict(zip(COLUMNS, values, strict=True)))
        )
        for index, (architecture, *values) in enumerate(ROWS)
    ]
    assert [completed.id for completed in objectives.compute_front(trials)] == expected_ids
    for ordering in permutations(trials):
        archive = ParetoArchive(objectives)
        for completed in ordering:
            archive.add_trials([completed])
        assert [completed.id for completed in archive.front] == expected_ids
