"""The evolution of teachers: wide networks that each train for a whole schedule, to be averaged in an ensemble."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numpy.random import Generator

from neuroevo.core.interfaces import JobPlanner, TeacherSpace
from neuroevo.core.records import CompletedTrial, Genome, Job, Quota, Trial, TrialBudget, get_genome_key
from neuroevo.core.seeds import create_rng
from neuroevo.stages.feasibility import MAX_PARAMETER_COUNT, FeasibilityFilter
from neuroevo.stages.time_budget import TimeBudget

_RETAINED_COUNT = 24  # The best teachers, among which the ensemble is selected.
_INITIAL_EPOCH_COUNT = 40
# In multiples of `initial_steps`: the range of a first teacher's steps without a time budget, and those that its width
# must allow within its time.
_MIN_STEP_MULTIPLE, _MAX_UNTIMED_STEP_MULTIPLE, _REQUIRED_STEP_MULTIPLE = 1.5, 5, 6
_WIDTH_PER_ROOT_ROW, _MAX_UNTIMED_WIDTH = 1.6, 128
# A first teacher and a later one get at most these fractions of all workers' time for teachers.
_INITIAL_SLOT_FRACTION, _SLOT_FRACTION = 1 / 16, 1 / 8
_MAX_SLOT_FRACTION = 0.4  # Of the phase's duration, however many workers there are.
_MIN_SLOT_SECONDS = 1.2  # A short run trains fewer teachers instead of weaker ones.
_MIN_FOLD_SECONDS = 0.5
_PARENT_RANK_PROBABILITY, _CROSSOVER_PROBABILITY, _MAX_ATTEMPT_COUNT = 0.4, 0.25, 50
# The phase ends at 70% of its time if the later half of the teachers lowered the loss by less than the first fraction,
# and takes a third more if by more than the second.
_STALLED_GAIN, _RAPID_GAIN, _MIN_STALLED_COUNT = 0.003, 0.08, 14


@dataclass(frozen=True)
class TeacherOptions:
    """The budget of the teachers."""

    seed: int
    initial_steps: int  #: Of a search candidate's first trial.
    row_count: int
    time_fraction: float  #: Of the stage's time.
    max_count: int | None  #: The candidates of an evaluation budget that are teachers.
    fold_count: int  #: The folds on which a teacher is cross-validated, if there is time.
    batch_size: int  #: The number of teachers that train concurrently in one job.
    inherit_weights: bool
    ignores_limits: bool  #: Whether teachers and their ensemble may violate the constraints on costs.


class TeacherSearch:
    """Proposes the encoding's teachers, then mutants of the best. They are ranked by their smooth loss."""

    def __init__(
        self,
        space: TeacherSpace,
        trainer: JobPlanner,
        options: TeacherOptions,
        feasibility_filter: FeasibilityFilter,
        time_budget: TimeBudget | None,
    ) -> None:
        self._space, self._trainer, self.options = space, trainer, options
        self._filter, self._time_budget = feasibility_filter, time_budget
        ladders = space.get_teacher_genomes()
        #: The feasible scales of each first teacher.
        self.ladders = [feasible for ladder in ladders if (feasible := list(filter(self._is_feasible, ladder)))]
        self.submitted_count = 0
        self.best_teachers: list[CompletedTrial] = []  #: Best first.
        self._loss_history: list[float] = []  #: After each result, the lowest loss.

    def record_submission(self, job: Job) -> None:
        """Count the teachers of `job`, and keep the search from proposing their genomes."""
        self.submitted_count += len(job.trials)
        self._filter.seen_keys.update(get_genome_key(trial.genome) for trial in job.trials)

    def record_results(self, completed_trials: Sequence[CompletedTrial]) -> None:
        """Update the ranking."""
        for completed in completed_trials:
            ranking = sorted([*self.best_teachers, completed], key=lambda teacher: teacher.smooth_loss)
            self.best_teachers = ranking[:_RETAINED_COUNT]
            self._loss_history.append(ranking[0].smooth_loss)

    def create_jobs(self, trial_ids: Iterator[int], first_id: int, clock: float) -> list[Job]:
        """Return the next job, or none if the teachers' budget is spent."""
        options, deadline = self.options, self._compute_deadline()
        count = min(
            options.batch_size, (math.inf if options.max_count is None else options.max_count) - self.submitted_count
        )
        fold_count, is_initial = self._get_fold_count(), self.submitted_count < len(self.ladders)
        seconds = self._compute_slot_seconds(_INITIAL_SLOT_FRACTION if is_initial else _SLOT_FRACTION) / (
            1 + fold_count
        )
        min_seconds = self._compute_slot_seconds(_INITIAL_SLOT_FRACTION) / 2
        if count <= 0 or (deadline is not None and deadline - clock < min_seconds):
            return []
        rng = create_rng(options.seed, "teacher", first_id)
        step_count, parent = self._get_initial_step_count(), None
        if is_initial:
            ladders = self.ladders[self.submitted_count :][: int(count)]
            genomes = [self._select_scale(ladder, step_count, seconds) for ladder in ladders]
        else:
            if parent := self._select_parent(rng):
                factors = (0.8, 1.25, 2) if parent.result.is_overfit else (1.5, 2.5)
                step_count = max(math.ceil(parent.result.steps * rng.choice(factors)), options.initial_steps)
                if self._time_budget is None:
                    step_count = min(step_count, 2 * _MAX_UNTIMED_STEP_MULTIPLE * options.initial_steps)
            genomes = self._create_offspring(parent, int(count), step_count, seconds, rng)
        trials = tuple(self._create_trial(next(trial_ids), genome, parent) for genome in genomes)
        if not trials:
            return []
        budget = TrialBudget(Quota(step_count, seconds=seconds if self._time_budget else None))
        step_seconds = self._trainer.estimate_step_seconds(genomes) * (1 + fold_count)
        return [Job(trials, step_count, step_seconds, deadline, budget=budget)]

    def _is_feasible(self, genome: Genome) -> bool:
        if self.options.ignores_limits:
            return self._space.cost(genome)["params"] <= MAX_PARAMETER_COUNT
        return self._filter.is_feasible(genome)

    def _compute_phase_seconds(self, time_budget: TimeBudget) -> float:
        return self.options.time_fraction * (time_budget.compute_training_end(()) - time_budget.start_time)

    def _compute_deadline(self) -> float | None:
        """Return the end of the teachers' time, which depends on how fast they are improving."""
        if (time_budget := self._time_budget) is None:
            return None
        history, factor = self._loss_history, 1.0
        if len(history) > len(self.ladders):
            gain = 1 - history[-1] / (history[max(len(history) // 2, len(self.ladders) - 1)] or 1)
            is_stalled = gain < _STALLED_GAIN and len(history) >= _MIN_STALLED_COUNT
            factor = 0.7 if is_stalled else 4 / 3 if gain > _RAPID_GAIN else 1
        deadline = time_budget.start_time + factor * self._compute_phase_seconds(time_budget)
        return min(deadline, time_budget.search_end)

    def _compute_slot_seconds(self, fraction: float) -> float:
        """Return the time limit of one trial."""
        if (time_budget := self._time_budget) is None:
            return math.inf
        phase_seconds = self._compute_phase_seconds(time_budget)
        seconds = max(fraction * time_budget.worker_count * phase_seconds, _MIN_SLOT_SECONDS)
        return min(seconds, _MAX_SLOT_FRACTION * phase_seconds, time_budget.max_job_seconds)

    def _get_fold_count(self) -> int:
        fold_count = self.options.fold_count
        fit_seconds = self._compute_slot_seconds(_INITIAL_SLOT_FRACTION) / (1 + fold_count)
        return fold_count if fit_seconds >= _MIN_FOLD_SECONDS else 0

    def _get_initial_step_count(self) -> int:
        initial_steps, batch_size = self.options.initial_steps, self.ladders[0][0]["batch"]
        step_count = max(_INITIAL_EPOCH_COUNT * self.options.row_count / batch_size, _MIN_STEP_MULTIPLE * initial_steps)
        return math.ceil(min(step_count, math.inf if self._time_budget else _MAX_UNTIMED_STEP_MULTIPLE * initial_steps))

    def _can_afford(self, genome: Genome, step_count: float, seconds: float) -> bool:
        if (time_budget := self._time_budget) is None:
            return True
        step_count = min(step_count, _REQUIRED_STEP_MULTIPLE * self.options.initial_steps)
        return time_budget.estimate_duration(self._trainer.estimate_step_seconds([genome]), int(step_count)) <= seconds

    def _select_scale(self, ladder: Sequence[Genome], step_count: int, seconds: float) -> Genome:
        """Return the widest network that suits the number of rows and can train for long enough."""
        max_width = _WIDTH_PER_ROOT_ROW * math.sqrt(self.options.row_count)
        max_width = max_width if self._time_budget else min(max_width, _MAX_UNTIMED_WIDTH)
        suitable = (
            genome
            for genome in reversed(ladder)
            if all(layer.get("width", 0) <= max_width for layer in genome["layers"])
            and self._can_afford(genome, step_count, seconds)
        )
        return next(suitable, ladder[0])

    def _select_parent(self, rng: Generator) -> CompletedTrial | None:
        rank = rng.geometric(_PARENT_RANK_PROBABILITY) - 1
        return self.best_teachers[rank % len(self.best_teachers)] if self.best_teachers else None

    def _create_offspring(
        self, parent: CompletedTrial | None, count: int, step_count: int, seconds: float, rng: Generator
    ) -> list[Genome]:
        """Return up to `count` new genomes. Before any result, they are mutants of the first teachers."""
        offspring: dict[str, Genome] = {}
        for _ in range(_MAX_ATTEMPT_COUNT * count):
            if parent:
                base = genome = parent.trial.genome
                if rng.random() < _CROSSOVER_PROBABILITY and (mate := self._select_parent(rng)):
                    genome = {**self._space.cross(genome, mate.trial.genome, rng), "layers": genome["layers"]}
            else:
                base = genome = self._select_scale(self.ladders[rng.integers(len(self.ladders))], step_count, seconds)
            genome = self._space.mutate_teacher(genome, parent.result if parent else None, rng)
            genome = self._space.convert_to_teacher(genome)
            is_no_slower = self._trainer.estimate_step_seconds([genome]) <= self._trainer.estimate_step_seconds([base])
            if (
                (key := get_genome_key(genome)) not in self._filter.seen_keys
                and self._is_feasible(genome)
                and (is_no_slower or self._can_afford(genome, step_count, seconds))
            ):
                offspring[key] = genome
            if len(offspring) == count:
                break
        return list(offspring.values())

    def _create_trial(self, trial_id: int, genome: Genome, parent: CompletedTrial | None) -> Trial:
        """Return a trial that inherits weights only if its parent has not overfit. New weights add diversity."""
        inherits = (
            parent and self.options.inherit_weights and not self._get_fold_count() and not parent.result.is_overfit
        )
        return Trial(
            id=trial_id,
            candidate_id=trial_id,
            genome=genome,
            architecture=self._space.describe(genome),
            cost=self._space.cost(genome),
            purpose="teacher",
            warm_start_id=parent.id if parent and inherits else None,
            parents=(parent.id,) if parent else (),
            fold_count=self._get_fold_count(),
        )
