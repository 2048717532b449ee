"""Builds a pipeline's stages and trainers from its config. Every invalid setting is rejected here, before any job."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Literal, assert_never, cast

from neuroevo.core.budget import Concurrency
from neuroevo.core.constraints import parse_constraints
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.interfaces import Stage
from neuroevo.core.objectives import NETWORK_PROPERTIES, ObjectiveSet, list_quantity_names
from neuroevo.core.records import CompletedTrial, Genome, Trial
from neuroevo.core.seeds import create_rng
from neuroevo.data.metrics import error
from neuroevo.encodings.chain_config import TRAINING_DEFAULTS
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.generative.islands import IslandStage
from neuroevo.generative.problem import IslandTrainer
from neuroevo.pipeline import config as schemas
from neuroevo.pipeline.config import LaunchConfig, PipelineConfig
from neuroevo.pipeline.quality import MIN_GRADIENT_STEPS, MIN_OTHER_STEPS
from neuroevo.pipeline.search_setup import (
    add_teachers,
    create_function_objectives,
    make_infeasible_space_error,
    resolve_strategy,
    validate_encoding_costs,
)
from neuroevo.problems.base import Metrics, Problem, WorkerContext, get_test_cost_ratio
from neuroevo.problems.function import FunctionJobPlanner
from neuroevo.results.selection import select_by_rule
from neuroevo.stages.feasibility import MAX_PARAMETER_COUNT
from neuroevo.stages.final_training import select_finalists
from neuroevo.stages.refinement import MapStage, RefinementOptions, RefinementStage, create_continuation
from neuroevo.stages.search import SearchOptions, SearchStage
from neuroevo.stages.sequence import StageFactory
from neuroevo.stages.time_budget import TimeBudget
from neuroevo.trainers.factory import SequentialTrainer
from neuroevo.trainers.gradient import AdamWTrainer
from neuroevo.trainers.interfaces import Trainer, TrainFunction
from neuroevo.trainers.pruning import ScoringTrainer

if TYPE_CHECKING:
    from neuroevo.generative.encoding import GeneratorEncoding

_TABLE_INITIAL_STEPS, _IMAGE_INITIAL_STEPS = 300, 120
_CUDNN_PLANNING_SECONDS = 0.4  # cuDNN selects kernels for each new shape of a network.
_TABULAR_PROMOTION_FRACTION = 1 / 500  # In a short search of input genes, more candidates gain more than promotions.
_TIMEOUT_MARGIN = 0.8  # The fraction of --trial-timeout that a job is planned to take at most.

type SearchFactory = Callable[[list[CompletedTrial], float, int], SearchStage]


class PipelineBuilder:
    """Turns each stage's config into a `StageFactory`, and collects the objectives and the workers' settings."""

    def __init__(self, config: PipelineConfig, launch_config: LaunchConfig, problem: Problem) -> None:
        self._config, self._launch_config, self._problem = config, launch_config, problem
        self._budget = launch_config.budget
        self.stage_factories: list[StageFactory] = []
        self.concurrency = Concurrency()
        self.goal = ObjectiveSet(("error", "params"))
        self.min_step_counts: dict[int, int] = {}  #: By stage index: the steps that make a network trained.
        self._train_functions: dict[int, TrainFunction] = {}
        self._metrics: Metrics = {"error": error}
        self._required_metric_names: Sequence[str] = ()
        self._latency_batch: int | None = None
        self._has_several_lineages = False
        self._fixed_genome: Genome | None = None  #: The only architecture, while it is known in advance.
        for index, stage in enumerate(config.stage):
            with _prefix_errors(f"stage.{index}: " if len(config.stage) > 1 and problem.has_user_pipeline else ""):
                self.stage_factories.append(self._build_stage(index, stage))
        self.goal = problem.complete_objectives(self.goal)

    def create_worker_context(self) -> WorkerContext:
        """Return the settings that each worker's evaluator receives."""
        threads, is_timed_in_process = self._problem.defaults.threads, self._launch_config.workers == 0
        is_timed_in_process &= bool(self._budget.seconds)
        return WorkerContext(
            self._train_functions,
            self._config.seed,
            self._launch_config.device,
            precision=next((stage.precision for stage in self._config.stage if stage.kind == "search"), "auto"),
            thread_count=None if threads == "all" or (threads == "all if timed" and is_timed_in_process) else 1,
            metrics=self._metrics,
            required_metric_names=self._required_metric_names,
            latency_batch=self._latency_batch,
            has_several_lineages=self._has_several_lineages,
        )

    def _build_stage(self, index: int, stage: schemas.StageConfig) -> StageFactory:
        match stage:
            case schemas.SearchConfig():
                return self._build_search(index, stage)
            case schemas.MinimizeConfig():
                return self._build_minimize(index, stage)
            case schemas.GanStageConfig():
                return self._build_gan(index, stage)
            case schemas.NetworkConfig():
                return self._build_network(index, stage)
            case schemas.SelectConfig():
                return self._build_select(stage)
            case schemas.PruneConfig():
                return self._build_prune(index, stage)
            case schemas.EvolveConfig():
                trainer = self._create_refinement_trainer(index, stage)
                step_count = stage.generations or self._budget.generations
                return partial(self._create_refinement_stage, index, "evolve", trainer, step_count)
            case schemas.TrainConfig():
                trainer = self._create_refinement_trainer(index, stage)
                return partial(self._create_refinement_stage, index, "train", trainer, stage.steps)
        assert_never(stage)

    def _build_search(self, index: int, stage: schemas.SearchConfig) -> StageFactory:
        problem, seed, self._fixed_genome = self._problem, self._config.seed, None
        strategy_class, create_strategy = resolve_strategy(stage)
        default_objectives = [problem.default_metric, "params"][: 1 if strategy_class.max_objective_count == 1 else 2]
        goal = ObjectiveSet.parse(stage.objectives or default_objectives, stage.limit)
        search_indices = [i for i, other in enumerate(self._config.stage) if other.kind == "search"]
        if index != search_indices[0] and goal.primary != self.goal.primary:
            raise InputError(
                f"Every search stage must have the same primary objective; got {self.goal.primary} and {goal.primary}."
            )
        self.goal = goal
        self._metrics = problem.resolve_metrics(
            (*goal.required_names, *self._metrics, *strategy_class.required_metrics)
        )
        self._latency_batch = stage.latency_batch if "latency" in goal.required_names else self._latency_batch
        trainers = [problem.create_trainer(*schemas.split_method_settings(entry), "search") for entry in stage.trainer]
        if len(trainers) == 1 and isinstance(trainers[0], AdamWTrainer) and self._launch_config.device != "auto":
            trainers[0].plan_for_device(self._launch_config.device.partition(":")[0])
        self._register_trainer(index, trainer := trainers[0] if len(trainers) == 1 else SequentialTrainer(trainers))
        evaluation_count, is_iterative = self._budget.evaluations, not trainer.is_one_shot
        options = SearchOptions(
            seed,
            self._get_initial_steps(stage) if is_iterative else 1,
            evaluation_count and max(1, round(evaluation_count * self._get_fraction(index, search_indices))),
            self.concurrency,
            inherit_weights=is_iterative and stage.inherit,
            use_asha=is_iterative and stage.stop_early,
            use_final_training=is_iterative and stage.finish > 0,
            truncate_steps=is_iterative and bool(stage.epochs),
            use_challenger=is_iterative and (problem.has_images or isinstance(problem.space, TabularEncoding)),
            use_packing=stage.pack,
            initial_genomes=(),
        )
        validate_encoding_costs(problem.space, goal)
        if stage.teach and not (isinstance(problem.space, TabularEncoding) and isinstance(trainer, AdamWTrainer)):
            raise InputError("`teach` needs the tabular encoding, and the trainer auto, soap or adamw.")
        cross_validation = None
        if stage.folds and not index:
            cross_validation = problem.create_cross_validation_config(stage.folds, goal, stage.population)

        def create_stage(inputs: list[CompletedTrial], clock: float, _: int) -> SearchStage:
            time_budget = self._create_time_budget(index, clock, stage.finish * options.use_final_training)
            strategy = create_strategy(problem.space, goal, seed)
            return SearchStage(strategy, trainer, options, time_budget, cross_validation, inputs)

        self._validate_search(create_stage, "network of this encoding")
        return lambda *arguments: add_teachers(create_stage(*arguments), stage.teach, problem)

    def _build_minimize(self, index: int, stage: schemas.MinimizeConfig) -> StageFactory:
        space, seed = self._problem.space, self._config.seed
        strategy_class, create_strategy = resolve_strategy(stage)
        costs = space.cost(space.sample(create_rng(seed, "examples")))
        self.goal = goal = create_function_objectives(stage, costs, strategy_class.max_objective_count == 1)
        self._required_metric_names = [name for name in goal.required_names if name not in costs]
        initial_genes = [stage.start] if isinstance(stage.start, Mapping) else stage.start
        initial_genomes = [self._problem.create_genome((), genes) for genes in initial_genes]
        for genome in initial_genomes:
            if goal.compute_violation(space.cost(genome)):
                raise InputError(f"The `start` candidate {space.describe(genome)} is beyond the limits.")
        options = SearchOptions(
            seed,
            1,
            self._budget.evaluations,
            self.concurrency,
            inherit_weights=False,
            use_final_training=False,
            use_asha=False,
            initial_genomes=initial_genomes,
            trains_networks=False,
        )

        def create_stage(_: list[CompletedTrial], clock: float, __: int) -> SearchStage:
            time_budget = self._create_time_budget(index, clock)
            return SearchStage(create_strategy(space, goal, seed), FunctionJobPlanner(), options, time_budget)

        return self._validate_search(create_stage, "candidate")

    def _build_gan(self, index: int, stage: schemas.GanStageConfig) -> StageFactory:
        self.goal = goal = replace(
            ObjectiveSet.parse(stage.objectives), reported_metrics=self._problem.reported_metrics
        )
        self._train_functions[index], self.min_step_counts[index] = IslandTrainer(stage).train, MIN_GRADIENT_STEPS
        encoding = cast("GeneratorEncoding", self._problem.space)
        arguments = (encoding, goal, self._config.seed, stage.islands, stage.effort, self._budget.evaluations)
        return lambda _, clock, __: IslandStage(*arguments, self.concurrency, self._create_time_budget(index, clock))

    def _build_network(self, index: int, stage: schemas.NetworkConfig) -> StageFactory:
        space, layers = self._problem.space, stage.get_layers(self._problem.has_images)
        self._fixed_genome = genome = self._problem.create_genome(layers, stage.model_extra or {})
        if (parameter_count := space.cost(genome)["params"]) > MAX_PARAMETER_COUNT:
            raise InputError(f"The network has {parameter_count:,} parameters; the limit is {MAX_PARAMETER_COUNT:,}.")
        self._train_functions[index] = ScoringTrainer().train
        trial = Trial(0, 0, genome, space.describe(genome), space.cost(genome))
        return lambda *_: MapStage([trial] * stage.count)

    def _build_select(self, stage: schemas.SelectConfig) -> StageFactory:
        known_names = [name for name in list_quantity_names() if name in self._metrics or name in NETWORK_PROPERTIES]
        constraints, goal = parse_constraints(stage.where, known_names), self.goal

        def create_stage(inputs: list[CompletedTrial], *_: object) -> Stage:
            front = goal.compute_front(
                model for model in inputs if all(constraint.is_satisfied(model.values) for constraint in constraints)
            )
            if isinstance(stage.keep, int):
                return MapStage([], select_finalists(front, goal, stage.keep))
            return MapStage(
                [], front if stage.keep == "front" or not front else [select_by_rule(front, goal, stage.keep)]
            )

        return create_stage

    def _build_prune(self, index: int, stage: schemas.PruneConfig) -> StageFactory:
        self._train_functions[index] = ScoringTrainer().train
        self._add_objective("connections")

        def create_stage(inputs: list[CompletedTrial], *_: object) -> Stage:
            connection_counts = {model.id: model.values["connections"] for model in inputs}
            trials = [
                create_continuation(model, "prune", is_sparse=True, sparsity=sparsity)
                for model in inputs
                for sparsity in stage.sparsity
            ]
            return MapStage(
                trials, inputs, lambda pruned: pruned.values["connections"] < connection_counts[pruned.trial.parents[0]]
            )

        return create_stage

    def _validate_search(self, create_stage: SearchFactory, candidate_noun: str) -> StageFactory:
        """Return `create_stage`, or raise InputError if its search finds no genome that meets the constraints."""
        search = create_stage([], 0, 0)
        if not search.feasibility_filter.feasible_examples and not search.options.initial_genomes:
            raise make_infeasible_space_error(search.space, search.goal, self._config.seed, candidate_noun)
        return create_stage

    def _get_initial_steps(self, stage: schemas.SearchConfig) -> int:
        if stage.effort or not stage.epochs:
            return stage.effort or (_IMAGE_INITIAL_STEPS if self._problem.has_images else _TABLE_INITIAL_STEPS)
        genome = {**TRAINING_DEFAULTS, **self._problem.space.sample(create_rng(0, "batch"))}
        return math.ceil(stage.epochs * max(self._problem.training_row_count / genome["batch"], 1))

    def _register_trainer(self, index: int, trainer: Trainer) -> None:
        self._train_functions[index] = trainer.train
        min_step_count = MIN_GRADIENT_STEPS if isinstance(trainer, AdamWTrainer) else MIN_OTHER_STEPS
        self.min_step_counts[index] = 0 if trainer.is_one_shot else min_step_count
        self._has_several_lineages |= bool(_get_second_objective(trainer))

    def _create_refinement_trainer(self, index: int, stage: schemas.EvolveConfig | schemas.TrainConfig) -> Trainer:
        for name in stage.model_extra or ():  # The method cannot suggest a misspelled setting of its stage.
            if get_close_matches(name, type(stage).model_fields, cutoff=0.85):
                raise make_unknown_name_error("setting", name, type(stage).model_fields)
        trainer = self._problem.create_trainer(stage.method, stage.model_extra or {}, stage.kind)
        if self._fixed_genome is not None and (reason := trainer.check_genome(self._fixed_genome)):
            raise InputError(reason)
        self._register_trainer(index, trainer)
        if objective := _get_second_objective(trainer):
            self._add_objective(objective)
        return trainer

    def _create_refinement_stage(
        self,
        index: int,
        purpose: Literal["evolve", "train"],
        trainer: Trainer,
        step_count: int | None,
        inputs: list[CompletedTrial],
        clock: float,
        spent_evaluation_count: int,
    ) -> Stage:
        kinds, evaluation_count = [stage.kind for stage in self._config.stage], None
        if self._budget.evaluations and purpose == "evolve" and "search" not in kinds:
            evolve_indices = [i for i in range(index, len(kinds)) if kinds[i] == "evolve"]
            reserved_count = self._problem.calls_per_fine_tuner * kinds[index:].count("train")
            available_count = self._budget.evaluations - spent_evaluation_count - reserved_count
            evaluation_count = int(available_count * self._get_fraction(index, evolve_indices))
        is_reproducible = self._budget.seconds is None and bool(self._problem.split_indices)
        options = RefinementOptions(step_count, evaluation_count, is_reproducible)
        return RefinementStage(inputs, purpose, trainer, options, self._create_time_budget(index, clock))

    def _add_objective(self, objective: str) -> None:
        self.goal = replace(self.goal, objectives=tuple(dict.fromkeys((*self.goal.objectives, objective))))

    def _get_fraction(self, index: int, stage_indices: Sequence[int]) -> float:
        """Return one stage's fraction of the budget that the stages at `stage_indices` have together."""
        fractions = self._config.get_budget_fractions()
        return fractions[index] / sum(fractions[other] for other in stage_indices)

    def _create_time_budget(self, index: int, clock: float, final_training_fraction: float = 0) -> TimeBudget | None:
        """Return the stage's fraction of the remaining time, if limited. Unspent time goes to the later stages."""
        if self._budget.seconds is None:
            return None
        uses_cudnn = self._problem.has_images and self._launch_config.device.startswith("cuda")
        return TimeBudget(
            start_time=clock,
            deadline=self._budget.seconds,
            time_fraction=self._get_fraction(index, range(index, len(self._config.stage))),
            final_training_fraction=final_training_fraction,
            concurrency=self.concurrency,
            max_job_seconds=_TIMEOUT_MARGIN * self._launch_config.trial_timeout,
            max_promotion_fraction=_TABULAR_PROMOTION_FRACTION
            if isinstance(self._problem.space, TabularEncoding)
            else 1,
            test_rows_per_val_row=get_test_cost_ratio(self._problem),
            test_setup_seconds=_CUDNN_PLANNING_SECONDS if uses_cudnn else 0,
        )


def _get_second_objective(trainer: Trainer) -> str | None:
    """Return what a multi-objective weight optimizer minimizes besides the loss, or None for other trainers."""
    return getattr(getattr(trainer, "settings", None), "objective", None)


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except InputError as cause:
        raise InputError(f"{prefix}{cause}") from None
