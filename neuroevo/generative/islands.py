"""Population-based training of GAN generators. An island is one generator, trained by one job per round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from neuroevo.core.budget import Concurrency
from neuroevo.core.objectives import ObjectiveSet
from neuroevo.core.operators import select_by_rank_and_crowding
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import CompletedTrial, Genome, Job, Quota, Trial, TrialBudget, TrialResult, Usage
from neuroevo.core.seeds import create_rng
from neuroevo.generative.encoding import GeneratorEncoding
from neuroevo.stages.time_budget import TimeBudget, allocate_time_slots

_ROUND_COUNT, _MIN_ROUND_SECONDS, _MAX_ROUND_SECONDS = 12, 3.0, 90.0
_MIN_TRAINING_TO_SCORING_RATIO = 12
_FRONT_PARENT_RATE = 0.2  # The probability that a parent is drawn from the Pareto front instead of the survivors.
_CROSSOVER_RATE = 0.15


@dataclass
class IslandStage:
    """Trains islands independently in rounds. After each, offspring of the better half replace the worse half."""

    space: GeneratorEncoding
    objectives: ObjectiveSet
    seed: int
    island_count: int | None  #: None derives it from the worker count.
    round_steps: int  #: Training iterations per round, if `max_evaluations` is set.
    max_evaluations: int | None
    concurrency: Concurrency
    time_budget: TimeBudget | None
    _current_round: list[CompletedTrial] = field(default_factory=list)
    _previous_round: list[CompletedTrial] = field(default_factory=list)
    _submitted_count: int = 0
    _pending_count: int = 0

    def __post_init__(self) -> None:
        self._archive = ParetoArchive(self.objectives)

    def ask(self, clock: float, first_id: int) -> list[Job]:
        """Return one job for each island of the next round, or none while jobs are pending or the budget is spent.

        `clock` is the run's elapsed time in seconds. The new trials have consecutive IDs from `first_id`.
        """
        # Image generators train too slowly for two islands to share a worker.
        min_island_count = 1 if self.time_budget and self.space.is_convolutional else 2
        island_count = self.island_count or max(
            min_island_count,
            self.concurrency.worker_count if self.time_budget else self.concurrency.max_pending_jobs // 2,
        )
        trial_count = int(min(island_count, (self.max_evaluations or math.inf) - self._submitted_count))
        population = self._current_round or self._previous_round
        if self._pending_count or trial_count <= 0 or (self._submitted_count and not population):
            return []
        rng, initial_genomes = create_rng(self.seed, "islands", first_id), self.space.get_initial_genomes()
        initial_proposals = [(initial_genomes[index % len(initial_genomes)], ()) for index in range(trial_count)]
        proposals = self._propose_offspring(population, trial_count, rng) if population else initial_proposals
        trials = [
            self._create_trial(first_id + index, genome, parents) for index, (genome, parents) in enumerate(proposals)
        ]
        steps = None if self.max_evaluations is None else self.round_steps
        # The "fitted" latent distribution is a Gaussian mixture fitted to the data. Its generators are first scored
        # untrained, because adversarial training can make them worse.
        if not population and initial_genomes[0]["latent"] == "fitted":
            steps = 0
        total_steps = self.max_evaluations and self.round_steps * math.ceil(self.max_evaluations / island_count)
        completed_steps = self.round_steps * (self._submitted_count // island_count)
        if (time_budget := self.time_budget) is None:
            budget = TrialBudget(Quota(total_steps), Usage(completed_steps), steps, resumes=bool(population))
            return [Job((trial,), steps, step_seconds=0, budget=budget) for trial in trials]
        end_time = time_budget.compute_training_end(self._archive.front)
        if population and end_time - clock < _MIN_ROUND_SECONDS / 2:
            return []
        round_seconds = max((end_time - time_budget.start_time) / _ROUND_COUNT, _MIN_ROUND_SECONDS)
        round_seconds = min(round_seconds, _MAX_ROUND_SECONDS, time_budget.max_job_seconds)
        scoring_seconds = max((individual.result.scoring_seconds for individual in population), default=0)
        round_seconds = max(round_seconds, _MIN_TRAINING_TO_SCORING_RATIO * scoring_seconds)
        round_deadline = clock + (end_time - clock) / max(1, round((end_time - clock) / round_seconds))
        budget = TrialBudget(
            Quota(total_steps, seconds=max(end_time - time_budget.start_time, 1e-3)),
            Usage(completed_steps, seconds=clock - time_budget.start_time),
            steps,
            resumes=bool(population),
        )
        slots = allocate_time_slots([1] * trial_count, time_budget.worker_count, clock, round_deadline)
        return [
            Job((trials[index],), steps, step_seconds=0, deadline=deadline, budget=budget) for index, deadline in slots
        ]

    def record_submission(self, job: Job) -> None:
        """Count `job` as pending. The first job of a round starts a new population."""
        if not self._pending_count:
            self._previous_round, self._current_round = self._current_round or self._previous_round, []
        self._pending_count, self._submitted_count = self._pending_count + 1, self._submitted_count + 1

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Add the successful trials of `job` to the current round and to the Pareto archive."""
        self._pending_count -= 1
        self._current_round += job.get_completed_trials(results)
        self._archive.add_trials(job.get_completed_trials(results))

    def extend_budget(self, clock: float) -> bool:
        """Return True: the stage can always continue with a larger budget."""
        return True

    def get_required_checkpoints(self) -> set[int]:
        """Return the IDs of the trials that a later round may warm-start from or that the archive retains."""
        return {individual.id for individual in (*self._current_round, *self._previous_round, *self._archive.retained)}

    def get_outputs(self) -> list[CompletedTrial]:
        """Return the Pareto front of generators."""
        return self._archive.front

    def _propose_offspring(
        self, population: list[CompletedTrial], count: int, rng: Generator
    ) -> list[tuple[Genome, tuple[int, ...]]]:
        """Return `count` genomes with their parent IDs.

        The island with the lowest error always survives; NSGA-II selects the other survivors.
        """
        best = min(population, key=lambda individual: individual.loss)
        points = self.objectives.get_scaled_points(population)
        rank_keys = select_by_rank_and_crowding(points, np.zeros(len(population)), len(population), rng)
        ranked = [
            population[index] for index in sorted(rank_keys, key=rank_keys.__getitem__) if population[index] is not best
        ]
        survivors, front = [best, *ranked][: math.ceil(count / 2)], self._archive.front
        proposals: list[tuple[Genome, tuple[int, ...]]] = [
            (individual.trial.genome, (individual.id,)) for individual in survivors
        ]
        while len(proposals) < count:
            first, second = (survivors[index] for index in rng.integers(len(survivors), size=2))
            if self.objectives.secondary and rng.random() < _FRONT_PARENT_RATE:
                first = front[rng.integers(len(front))]
                proposals.append((self.space.mutate_layers(first.trial.genome, rng), (first.id,)))
            elif first is not second and rng.random() < _CROSSOVER_RATE:
                child = self.space.cross(first.trial.genome, second.trial.genome, rng)
                proposals.append((child, (first.id, second.id)))
            else:
                proposals.append((self.space.mutate(first.trial.genome, rng), (first.id,)))
        return proposals

    def _create_trial(self, trial_id: int, genome: Genome, parent_ids: tuple[int, ...]) -> Trial:
        fields = (genome, self.space.describe(genome), self.space.cost(genome))
        return Trial(
            trial_id, trial_id, *fields, warm_start_id=parent_ids[0] if parent_ids else None, parents=parent_ids
        )
