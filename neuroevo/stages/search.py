"""The search stage: trains a strategy's proposals, and promotes the promising ones to longer trials."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count

from neuroevo.core.budget import Concurrency
from neuroevo.core.interfaces import JobPlanner
from neuroevo.core.pareto_archive import ParetoArchive
from neuroevo.core.records import (
    CompletedTrial,
    Genome,
    Job,
    Proposal,
    Quota,
    Trial,
    TrialBudget,
    TrialResult,
    get_genome_key,
)
from neuroevo.core.seeds import create_rng
from neuroevo.core.strategy import ProposalRequest, Strategy
from neuroevo.stages.asha import RUNG_STEP_MULTIPLIER, AshaScheduler
from neuroevo.stages.cross_validation import CrossValidation, CrossValidationConfig
from neuroevo.stages.feasibility import FeasibilityFilter
from neuroevo.stages.final_training import FinalTraining
from neuroevo.stages.job_factory import JobFactory, create_continuations
from neuroevo.stages.rounds import RoundScheduler
from neuroevo.stages.time_budget import TimeBudget
from neuroevo.strategies.sampling import filter_proposals

# With many workers, candidates are proposed in larger batches, which amortize the cost of a call to the strategy.
_PENDING_BATCH_COUNT = 8
# With `truncate_steps`, the time must suffice for this many generations, and for this many steps per first trial.
_MIN_GENERATION_COUNT, _MIN_TRUNCATED_STEPS = 3, 60


@dataclass(frozen=True)
class SearchOptions:
    """The budget and feature flags of a `SearchStage`."""

    seed: int
    initial_steps: int  #: The training steps of a candidate's first trial.
    max_candidate_count: int | None
    concurrency: Concurrency
    inherit_weights: bool = True  #: Whether a child warm-starts from its first parent's checkpoint.
    use_final_training: bool = True  #: If false, the search ends without final training or cross-validation.
    use_asha: bool = True  #: If false, no candidate is promoted.
    use_packing: bool = True  #: Whether several trials may train together in one job.
    truncate_steps: bool = False  #: Whether first trials are shortened if the time budget requires it.
    use_challenger: bool = False  #: Whether final training includes a network much larger than any on the front.
    trains_networks: bool = True  #: If so, candidates have a size limit, and time is reserved for test scores.
    initial_genomes: Sequence[Genome] = ()  #: The user's candidates, which precede the strategy's.


class SearchStage:
    """A stage that explores a search space, and ends with final training or cross-validation.

    A candidate is a distinct genome. It has one first trial, and one more trial for each time it is trained further.
    """

    def __init__(
        self,
        strategy: Strategy,
        trainer: JobPlanner,
        options: SearchOptions,
        time_budget: TimeBudget | None,
        cross_validation_config: CrossValidationConfig | None = None,
        inputs: Sequence[CompletedTrial] = (),
    ) -> None:
        self.strategy, self.space, self.goal, self.trainer = strategy, strategy.space, strategy.goal, trainer
        self.options, self.time_budget = options, time_budget
        self.feasibility_filter = FeasibilityFilter(
            self.space, trainer, self.goal, options.seed, time_budget, limits_size=options.trains_networks
        )
        self._archive, self._asha = ParetoArchive(self.goal), AshaScheduler(self.goal)
        self._job_factory = JobFactory(trainer, options.use_packing)
        self._rounds = RoundScheduler(self._job_factory, time_budget)
        self._final_training = FinalTraining(
            self.goal,
            self._job_factory,
            self._rounds,
            options.use_challenger,
            use_near_feasible=options.use_final_training,
        )
        self.cross_validation: CrossValidation | None = None
        if cross_validation_config:
            self.cross_validation = CrossValidation(cross_validation_config, self.goal, self._job_factory, self._rounds)
        self._first_trials: list[Trial] = []  #: One per candidate, in order of submission.
        self._initial_genomes = deque(options.initial_genomes)
        self.suggestions: list[Proposal] = []  #: They precede the proposals of a strategy that accepts them.
        self.reserved_candidate_count = 0  #: The part of `max_candidate_count` that is spent outside this stage.
        self._best_by_candidate: dict[int, CompletedTrial] = {}
        self._pending_jobs: dict[int, Job] = {}
        self._missed_deadline = -math.inf  #: The last deadline that passed before a first trial could start.
        self.feasibility_filter.seen_keys.update(get_genome_key(completed.trial.genome) for completed in inputs)
        self._record_results(inputs)

    @property
    def front(self) -> list[CompletedTrial]:
        """The Pareto front over this stage's inputs and results."""
        return self._archive.front

    def ask(self, clock: float, first_id: int) -> list[Job]:
        """Return promotions and new candidates or, once the search has ended, a round of its final phase."""
        trial_ids = count(first_id)
        deadline = self.time_budget.search_end if self.time_budget else None
        is_out_of_time = deadline is not None and max(clock, self._missed_deadline) >= deadline
        # The search continues past its deadline until it has tried something, so that even a short run has a result.
        has_tried = self.front or self._pending_jobs or len(self._first_trials) > self.trainer.proposal_batch_size
        if not (is_out_of_time and has_tried):
            jobs = self._create_promotion_jobs(trial_ids, clock, deadline)
            jobs += self._create_candidate_jobs(trial_ids, first_id, clock, deadline)
            if jobs:
                return jobs
        return self._create_final_jobs(trial_ids, clock, is_out_of_time)

    def record_submission(self, job: Job) -> None:
        """Record that `job` was submitted."""
        self._pending_jobs[job.id] = job
        self._rounds.last_submitted_purpose = job.trials[0].purpose
        for trial in job.trials:
            self._asha.record_submission(trial)
            self._final_training.record_submission(trial)
            if self.cross_validation:
                self.cross_validation.record_submission(trial)
            if trial.purpose == "new":
                self._first_trials.append(trial)
                self.feasibility_filter.seen_keys.add(get_genome_key(trial.genome))

    def tell(self, job: Job, results: Sequence[TrialResult]) -> None:
        """Record a job's results. If `results` is empty, the job never ran, and its genomes may be proposed again."""
        del self._pending_jobs[job.id]
        if not results and job.trials[0].purpose == "new":
            self._first_trials = [trial for trial in self._first_trials if trial not in job.trials]
            self.feasibility_filter.seen_keys -= {get_genome_key(trial.genome) for trial in job.trials}
            self._missed_deadline = job.deadline or -math.inf
        if self.time_budget:
            self.time_budget.record_job_timing(job, results)
        completed_trials = job.get_completed_trials(results)
        improved_ids = self._record_results(completed_trials)
        if self.options.use_asha:
            self._asha.record_results(completed_trials, improved_ids)
        self._rounds.last_job_succeeded = bool(completed_trials)

    def extend_budget(self, clock: float) -> bool:
        """Restart the stage's time budget at `clock`, and return True: a search can always use a larger budget."""
        self._final_training.reset_submissions()
        if self.time_budget:
            self.time_budget.start_time = clock
            self.time_budget.max_search_end = math.inf
        return True

    def get_outputs(self) -> list[CompletedTrial]:
        """Return the front and the strategy's population, in order of trial id."""
        parent_ids = self.strategy.parents()
        population = (completed for completed in self._best_by_candidate.values() if completed.id in parent_ids)
        trials_by_id = {completed.id: completed for completed in (*population, *self.front)}
        return [trials_by_id[trial_id] for trial_id in sorted(trials_by_id)]

    def get_required_checkpoints(self) -> set[int]:
        """Return the ids of the trials whose checkpoints may still be output, inherited or trained further."""
        archived_ids = {completed.id for completed in self._archive.retained}
        finalist_ids = self._final_training.get_required_checkpoints()
        return archived_ids | finalist_ids | self.strategy.parents() | self._asha.get_promotable_ids()

    def _record_results(self, completed_trials: Sequence[CompletedTrial]) -> set[int]:
        """Update the strategy and the front, and return the ids of the trials that are their candidate's best."""
        improved_ids = set()
        for completed in filter(self._is_improvement, completed_trials):
            self._best_by_candidate[completed.trial.candidate_id] = completed
            self.strategy.tell(completed)
            improved_ids.add(completed.id)
            if self.cross_validation:
                self.cross_validation.record_result(completed)
        self._final_training.record_results(completed_trials, improved_ids)
        previous_front = self.front
        self._archive.add_trials(completed_trials)
        if self.time_budget and self.front is not previous_front and self.options.trains_networks:
            self.time_budget.max_search_end = self.time_budget.compute_training_end(self.front)
        return improved_ids

    def _is_improvement(self, completed: CompletedTrial) -> bool:
        best = self._best_by_candidate.get(completed.trial.candidate_id)
        return best is None or (completed.loss < best.loss and not completed.trial.fold_count)

    def _compute_proposal_count(self) -> int:
        """Return the size of the next proposal batch, which is zero or less once `max_candidate_count` is reached."""
        max_count = self.options.max_candidate_count
        batch_size = max(
            self.trainer.proposal_batch_size, self.options.concurrency.max_pending_jobs // _PENDING_BATCH_COUNT
        )
        used_count = len(self._first_trials) + self.reserved_candidate_count
        return batch_size if max_count is None else min(batch_size, max_count - used_count)

    def _create_request(self, first_id: int, clock: float) -> ProposalRequest:
        options, time_budget = self.options, self.time_budget
        progress = len(self._first_trials) / (options.max_candidate_count or math.inf)
        if time_budget:
            search_seconds = max(time_budget.search_end - time_budget.start_time, 1e-9)
            progress = max(progress, (clock - time_budget.start_time) / search_seconds)
        min_steps = options.initial_steps
        if options.truncate_steps:
            min_steps = min(min_steps, _MIN_TRUNCATED_STEPS)
        return ProposalRequest(
            count=self._compute_proposal_count(),
            is_admissible=partial(self.feasibility_filter.is_admissible, clock, min_steps),
            rng=create_rng(options.seed, "proposal", first_id),
            asked=self._first_trials,
            pending=[trial for job in self._pending_jobs.values() for trial in job.trials if trial.purpose == "new"],
            progress=min(progress, 1),
            estimate_step_seconds=lambda genome: self.trainer.estimate_step_seconds([genome]) or 1,
        )

    def _collect_proposals(self, request: ProposalRequest) -> list[Proposal]:
        """Return the user's remaining genomes, or else the strategy's proposals. The first batch is never empty."""
        while self._initial_genomes and get_genome_key(self._initial_genomes[0]) in self.feasibility_filter.seen_keys:
            self._initial_genomes.popleft()  # Otherwise every request would scan a long list from its start.
        predefined = chain(map(Proposal, self._initial_genomes), self.suggestions * self.strategy.accepts_suggestions)
        proposals = filter_proposals(predefined, request.count, request.is_admissible)
        proposals = proposals or filter_proposals(self.strategy.propose(request), request.count, request.is_admissible)
        if not proposals and not self._first_trials:
            return [Proposal(self.feasibility_filter.feasible_examples[0])]
        return proposals

    def _create_candidate_jobs(
        self, trial_ids: Iterator[int], first_id: int, clock: float, deadline: float | None
    ) -> list[Job]:
        if self._compute_proposal_count() <= 0:
            return []
        proposals, step_count = (
            self._collect_proposals(self._create_request(first_id, clock)),
            self.options.initial_steps,
        )
        packs = self._job_factory.group_genomes([proposal.genome for proposal in proposals])
        # The fastest go first; otherwise a short search might end before it has tried any small network.
        packs.sort(
            key=lambda pack: self.trainer.estimate_step_seconds([proposals[index].genome for index in pack]) / len(pack)
        )
        jobs = []
        for pack in packs:
            trials = [self._create_first_trial(next(trial_ids), proposals[index]) for index in pack]
            jobs.append(self._job_factory.create_job(trials, step_count, deadline))
        if self.options.truncate_steps and (time_budget := self.time_budget):
            trials_per_worker = _MIN_GENERATION_COUNT * self.strategy.population / time_budget.worker_count
            trial_seconds = max(time_budget.search_end - time_budget.start_time, 0) / trials_per_worker
            jobs = [
                replace(job, budget=TrialBudget(Quota(step_count, seconds=trial_seconds * len(job.trials))))
                for job in jobs
            ]
        return jobs

    def _create_first_trial(self, trial_id: int, proposal: Proposal) -> Trial:
        genome, parent_ids = proposal.genome, proposal.parents
        return Trial(
            id=trial_id,
            candidate_id=trial_id,
            genome=genome,
            architecture=self.space.describe(genome),
            cost=self.space.cost(genome),
            warm_start_id=parent_ids[0] if parent_ids and self.options.inherit_weights else None,
            parents=parent_ids,
            predicted_loss=proposal.predicted_loss,
        )

    def _create_promotion_jobs(self, trial_ids: Iterator[int], clock: float, deadline: float | None) -> list[Job]:
        jobs = []
        for promotable, max_count in self._asha.iterate_due_promotions(self.front):
            if promotable:
                rung = promotable[0].trial.rung + 1
                step_count = self.options.initial_steps * RUNG_STEP_MULTIPLIER**rung
                affordable = [completed for completed in promotable if self._can_afford(completed, step_count, clock)]
                for pack in self._job_factory.group_trials(affordable[:max_count]):
                    trials = create_continuations(pack, trial_ids, "promoted", rung)
                    jobs.append(self._job_factory.create_job(trials, step_count, deadline))
        return jobs

    def _can_afford(self, completed: CompletedTrial, step_count: int, clock: float) -> bool:
        """Return whether `step_count` more steps would end within `search_end` and `max_job_seconds`."""
        if (time_budget := self.time_budget) is None:
            return True
        seconds = time_budget.estimate_duration(self._job_factory.estimate_step_seconds([completed]), step_count)
        max_seconds = min(time_budget.max_job_seconds, time_budget.max_promotion_fraction * time_budget.deadline)
        return seconds <= min(time_budget.search_end - clock, max_seconds)

    def _create_final_jobs(self, trial_ids: Iterator[int], clock: float, is_out_of_time: bool) -> list[Job]:
        """Return a round of cross-validation or final training, once all pending jobs have ended."""
        if self._pending_jobs or not self.front or not self.options.use_final_training:
            return []
        front, best_trials, initial_steps = self.front, self._best_by_candidate.values(), self.options.initial_steps
        fill_remaining_time = is_out_of_time and self._compute_proposal_count() > 0
        if (validation := self.cross_validation) and validation.is_required(best_trials):
            return validation.create_jobs(front, best_trials, trial_ids, clock, initial_steps, fill_remaining_time)
        if self.time_budget and fill_remaining_time:
            checkpoint_ids = self.get_required_checkpoints()
            fallback_trials = (completed for completed in best_trials if completed.id in checkpoint_ids)
            return self._final_training.create_timed_jobs(front, fallback_trials, trial_ids, clock, self.time_budget)
        return self._final_training.create_fixed_step_jobs(front, trial_ids, initial_steps, self.time_budget)
