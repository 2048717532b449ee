"""Proposals that need no results: random samples, and initial designs that cover a search space."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.random import Generator

from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.records import Genome, Proposal, get_genome_key
from neuroevo.core.strategy import ProposalRequest, Strategy

_MAX_SAMPLE_COUNT = 2000  # If this many samples are all rejected, the space counts as exhausted.
# Each point of a space-filling design draws this many samples, and compares this many of them by distance.
_DESIGN_SAMPLE_COUNT, _DESIGN_WINDOW_SIZE = 80, 8
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def filter_proposals(
    proposals: Iterable[Proposal], count: int, is_admissible: Callable[[Genome], bool]
) -> list[Proposal]:
    """Return the first `count` admissible proposals with distinct genomes, consuming no more than necessary."""
    proposals_by_key: dict[str, Proposal] = {}
    for proposal in proposals:
        if is_admissible(proposal.genome):
            proposals_by_key.setdefault(get_genome_key(proposal.genome), proposal)
            if len(proposals_by_key) == count:
                break
    return list(proposals_by_key.values())


def sample_proposals(space: SearchSpace, rng: Generator) -> Iterator[Proposal]:
    """Lazily draw a bounded number of independent random genomes."""
    return (Proposal(space.sample(rng)) for _ in range(_MAX_SAMPLE_COUNT))


def propose_initial_genomes(space: SearchSpace, request: ProposalRequest) -> Iterator[Proposal]:
    """Yield the space's admissible initial genomes, in an order in which every prefix spans the range of sizes.

    The order is a farthest-point traversal of the log parameter count, continuing from the earlier candidates.
    """
    genomes, earlier_trials = list(filter(request.is_admissible, space.get_initial_genomes())), request.asked
    if not genomes:
        return
    log_sizes = np.log([space.cost(genome)["params"] for genome in genomes])
    # The smallest goes first, because it quickly gives a result and a measurement of the machine's speed.
    min_distances = np.abs(log_sizes - log_sizes.max() - 1)
    if earlier_trials:
        earlier_log_sizes = [math.log(trial.cost["params"]) for trial in earlier_trials]
        min_distances = np.abs(log_sizes[:, None] - earlier_log_sizes).min(axis=1)
    for iteration in range(len(genomes)):
        is_first_candidate = not earlier_trials and not iteration
        # The jitter breaks ties between genomes of nearly the same size.
        index = int(np.argmax(min_distances + request.rng.uniform(0, 0.1, len(min_distances))))
        yield Proposal(genomes[index])
        distances = np.abs(log_sizes - log_sizes[index])
        min_distances = distances if is_first_candidate else np.minimum(min_distances, distances)
        min_distances[index] = -np.inf


def propose_space_filling_samples(
    space: SearchSpace, cost_names: Sequence[str], request: ProposalRequest
) -> Iterator[Proposal]:
    """Yield random genomes that are far apart in feature space (a maximin design).

    They also span the range of the first of `cost_names` that is known without training. Their quantiles of that cost
    follow a golden-ratio sequence, skewed toward the high end.
    """
    design_points = [space.features(trial.genome) for trial in request.asked[-_DESIGN_SAMPLE_COUNT:]]
    proposed_keys: set[str] = set()
    for candidate_index in range(len(request.asked), len(request.asked) + request.count):
        samples = filter_proposals(sample_proposals(space, request.rng), _DESIGN_SAMPLE_COUNT, request.is_admissible)
        if all(get_genome_key(proposal.genome) in proposed_keys for proposal in samples):  # The space is exhausted.
            return
        if cost_name := next((name for name in cost_names if name in space.cost(samples[0].genome)), None):
            samples.sort(key=lambda proposal: space.cost(proposal.genome)[cost_name])
            quantile = ((candidate_index + 1) * _INVERSE_GOLDEN_RATIO % 1) ** 0.7
            samples = samples[int(quantile * max(len(samples) - _DESIGN_WINDOW_SIZE + 1, 0)) :]
        window = [(space.features(proposal.genome), proposal) for proposal in islice(samples, _DESIGN_WINDOW_SIZE)]
        features, farthest = max(
            window, key=lambda pair: min((math.dist(pair[0], point) for point in design_points), default=0)
        )
        design_points.append(features)
        proposed_keys.add(get_genome_key(farthest.genome))
        yield farthest


class RandomSearch(Strategy):
    """The baseline strategy: independent random samples."""

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        """Yield random genomes, then the initial genomes in case no sample satisfies a tight constraint."""
        yield from sample_proposals(self.space, request.rng)
        yield from propose_initial_genomes(self.space, request)
