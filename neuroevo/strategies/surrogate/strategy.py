"""The default strategy, `guided`: NSGA-II generates many offspring, and a surrogate model selects the few to train."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING, Literal

from pydantic import Field
from threadpoolctl import ThreadpoolController

from neuroevo.core.interfaces import SearchSpace
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.records import CompletedTrial, Proposal, Trial
from neuroevo.core.strategy import ProposalRequest
from neuroevo.strategies.genetic import Nsga2, VariationConfig
from neuroevo.strategies.sampling import filter_proposals, propose_space_filling_samples, sample_proposals

# `model` and `acquisition` load SciPy, so they are imported on first use, after the first jobs have been submitted.
if TYPE_CHECKING:
    from neuroevo.strategies.surrogate.model import Observation

_DEFAULT_OFFSPRING_COUNT, _MIN_OFFSPRING_PER_PROPOSAL = 200, 4
_MAX_INITIAL_DESIGN_SIZE, _MIN_RESULT_COUNT = 12, 4
_MAX_RESULT_COUNT, _MAX_FAILURE_COUNT = 256, 64  # These bound the surrogate's training set, and so a proposal's cost.
# Local search on the acquisition function: each round mutates this many of the highest-scoring offspring.
_LOCAL_SEARCH_ROUND_COUNT, _LOCAL_SEARCH_PARENT_COUNT = 2, 10
_INHERITED_STEP_FRACTION = 0.5  # The fraction of a parent's training steps that is credited to a warm-started child.


class SurrogateNsga2Config(VariationConfig):
    """The variation probabilities, regressor and offspring count of `SurrogateNsga2`."""

    surrogate: Literal["gaussian-process", "trees"] = "gaussian-process"
    offspring: int | None = Field(default=None, ge=1, le=10_000)  #: How many the surrogate scores per request.


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


class SurrogateNsga2(Nsga2):
    """NSGA-II whose offspring are preselected by their expected hypervolume improvement (EHVI)."""

    config_type = SurrogateNsga2Config
    max_objective_count = 10

    def __init__(self, space: SearchSpace, goal: ObjectiveSet, population: int, seed: int, **settings: object) -> None:
        super().__init__(space, goal, population, seed, **settings)
        self._offspring_count = self.settings.offspring or getattr(space, "offspring", _DEFAULT_OFFSPRING_COUNT)
        self._training_set: dict[int, CompletedTrial] = {}  #: By trial id, oldest first.
        self._observations: dict[int, Observation] = {}  #: Created on first use, so a replay skips most of them.
        self._cumulative_steps: dict[int, float] = {}  #: By trial id, for every trial passed to `tell`.

    @cached_property
    def _explores_globally(self) -> bool:
        """Whether to add random samples and local search to the offspring.

        That wastes trials in a space with good initial genomes, where the best candidates are near their offspring.
        """
        return not self.space.get_initial_genomes()

    def tell(self, completed: CompletedTrial) -> None:
        """Add a trial to the pool and the training set. A full training set drops its oldest trial outside the pool."""
        super().tell(completed)
        trial = completed.trial
        warm_start_steps = 0 if trial.warm_start_id is None else self._cumulative_steps.get(trial.warm_start_id, 0)
        credited_fraction = _INHERITED_STEP_FRACTION if trial.purpose == "new" else 1
        self._cumulative_steps[completed.id] = completed.result.steps + warm_start_steps * credited_fraction
        self._training_set[completed.id] = completed
        if len(self._training_set) > _MAX_RESULT_COUNT:
            parent_ids = self.parents()
            evictable_ids = (trial_id for trial_id in self._training_set if trial_id not in parent_ids)
            del self._training_set[next(evictable_ids, next(iter(self._training_set)))]

    def propose(self, request: ProposalRequest) -> Iterator[Proposal]:
        """Yield the initial design, or after it the surrogate's selection. NSGA-II's proposals are the fallback."""
        design_size = min(self.population, _MAX_INITIAL_DESIGN_SIZE) if self._explores_globally else self.population
        if len(request.asked) >= design_size and len(self._training_set) >= _MIN_RESULT_COUNT:
            yield from self._preselect_offspring(request)
        elif self._explores_globally:
            yield from propose_space_filling_samples(self.space, self.goal.secondary, request)
        yield from super().propose(request)

    def _create_observation(self, trial: Trial, completed: CompletedTrial | None) -> Observation:
        from neuroevo.strategies.surrogate.model import Observation

        metrics, step_count = (completed.result.metrics, self._cumulative_steps[completed.id]) if completed else ({}, 0)
        return Observation(self.space.features(trial.genome), trial.cost, metrics, step_count)

    def _collect_observations(self, request: ProposalRequest) -> list[Observation]:
        """Return the observations of the training set, followed by those of the recently failed candidates."""
        pending_ids = {trial.id for trial in request.pending}
        failed_trials = [
            trial
            for trial in request.asked[-_MAX_FAILURE_COUNT:]
            if trial.id not in self._cumulative_steps and trial.id not in pending_ids
        ]
        self._observations = {
            trial_id: self._observations.get(trial_id) or self._create_observation(completed.trial, completed)
            for trial_id, completed in self._training_set.items()
        }
        return [*self._observations.values(), *(self._create_observation(trial, None) for trial in failed_trials)]

    def _preselect_offspring(self, request: ProposalRequest) -> list[Proposal]:
        from neuroevo.strategies.surrogate.acquisition import EhviAcquisition
        from neuroevo.strategies.surrogate.model import SurrogateModel

        rng, observations = request.rng, self._collect_observations(request)
        offspring_count = max(self._offspring_count, _MIN_OFFSPRING_PER_PROPOSAL * request.count)
        offspring = islice(self._generate_offspring(offspring_count // 2 + 1, rng), 2 * offspring_count)
        proposals = filter_proposals(offspring, offspring_count, request.is_admissible)
        if self._explores_globally:
            sample_count = self._offspring_count // 2 + 1
            proposals += filter_proposals(sample_proposals(self.space, rng), sample_count, request.is_admissible)
        if not proposals:
            return []
        # More threads would take cores from the workers, and their rounding would make a seeded run irreproducible.
        with _get_threadpool_controller().limit(limits=1):
            model = SurrogateModel(self.space, self.goal, observations, self.settings.surrogate, rng)
            acquisition = EhviAcquisition(model, request, proposals)
            mutants_per_parent = self._offspring_count // (2 * _LOCAL_SEARCH_PARENT_COUNT)
            for _ in range(_LOCAL_SEARCH_ROUND_COUNT if self._explores_globally else 0):
                parents = acquisition.get_top_proposals(_LOCAL_SEARCH_PARENT_COUNT) * mutants_per_parent
                mutants = (Proposal(self.space.mutate(parent.genome, rng), parent.parents) for parent in parents)
                acquisition.add_proposals([mutant for mutant in mutants if request.is_admissible(mutant.genome)])
            return acquisition.select_batch()
