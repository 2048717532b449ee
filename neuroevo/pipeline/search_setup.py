"""Resolves and validates the strategy and the objectives of a search or minimize stage."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from neuroevo.core.builtins import REGISTRY
from neuroevo.core.constraints import parse_constraints
from neuroevo.core.errors import InputError, make_unknown_name_error
from neuroevo.core.interfaces import SearchSpace, Stage
from neuroevo.core.objectives import NETWORK_PROPERTIES, ObjectiveSet
from neuroevo.core.registry import resolve_entry
from neuroevo.core.seeds import create_rng
from neuroevo.core.strategy import Strategy
from neuroevo.encodings.tabular.encoding import TabularEncoding
from neuroevo.pipeline.config import MinimizeConfig, SearchConfig, split_method_settings
from neuroevo.problems.base import Problem
from neuroevo.stages.distillation import DistillationStage
from neuroevo.stages.search import SearchStage
from neuroevo.stages.teachers import TeacherOptions, TeacherSearch
from neuroevo.trainers.gradient import AdamWTrainer

_DEFAULT_TEACHER_FRACTION = 0.4
_TEACHER_COST_RATIO = 3  # Under an evaluation budget, the teachers' fraction of the candidates is this much smaller.
_MIN_TEACHER_COUNT = 3
_COMMON_PROPERTIES = ("params", "flops", "connections", "weight_norm", "latency")  # Known for every encoding.


def resolve_strategy(
    stage: SearchConfig | MinimizeConfig,
) -> tuple[type[Strategy], Callable[[SearchSpace, ObjectiveSet, int], Strategy]]:
    """Return the class of the stage's strategy, and a factory that takes a space, the objectives and a seed."""
    name, settings = split_method_settings(stage.strategy)
    if name in REGISTRY["strategy"]:
        strategy_class = resolve_entry("strategy", name)
        constructor = partial(strategy_class, **{**REGISTRY["strategy"][name].preset, **settings})
    elif name in REGISTRY["optimizer"]:
        from neuroevo.optimizers.strategy import OptimizerStrategy

        preset = {key: value for key, value in REGISTRY["optimizer"][name].preset.items() if key != "population"}
        strategy_class, constructor = (
            OptimizerStrategy,
            partial(OptimizerStrategy, resolve_entry("optimizer", name), **preset | settings),
        )
    else:
        raise make_unknown_name_error("strategy", name, REGISTRY["strategy"] | REGISTRY["optimizer"])
    for key in settings.keys() & {"population", "seed", "space", "goal"}:
        raise InputError(f"{key!r} is not a setting of the strategy. Put it beside `strategy`, not within it.")

    def create_strategy(space: SearchSpace, goal: ObjectiveSet, seed: int) -> Strategy:
        if len(goal.objectives) > (max_count := strategy_class.max_objective_count):
            supported = f"{goal.primary} alone" if max_count == 1 else f"{max_count} objectives at most"
            raise InputError(
                f"The strategy {name!r} minimises {supported}. Use nsga2, or turn the others into a --limit."
            )
        return constructor(space, goal, stage.population, seed)

    return strategy_class, create_strategy


def add_teachers(search: SearchStage, fraction: float | None, problem: Problem) -> Stage:
    """Return `search` with teachers that get `fraction` of its budget, or `search` itself if it can have none."""
    space, trainer, options, time_budget = search.space, search.trainer, search.options, search.time_budget
    if fraction == 0 or not (isinstance(space, TabularEncoding) and isinstance(trainer, AdamWTrainer)):
        return search
    is_requested, fraction = fraction is not None, fraction or _DEFAULT_TEACHER_FRACTION
    max_count = options.max_candidate_count and int(options.max_candidate_count * fraction / _TEACHER_COST_RATIO)
    teacher_options = TeacherOptions(
        seed=options.seed,
        initial_steps=options.initial_steps,
        row_count=problem.training_row_count,
        time_fraction=fraction,
        max_count=0 if max_count is not None and max_count < _MIN_TEACHER_COUNT else max_count,
        fold_count=problem.teacher_fold_count,
        batch_size=math.ceil(trainer.costs.module_proposal_count / 2),
        inherit_weights=options.inherit_weights,
        ignores_limits=is_requested,
    )
    teachers = TeacherSearch(space, trainer, teacher_options, search.feasibility_filter, time_budget)
    return DistillationStage(search, teachers, space) if teachers.ladders else search


def create_function_objectives(
    stage: MinimizeConfig, costs: Mapping[str, float], is_single_objective: bool
) -> ObjectiveSet:
    """Return a minimize stage's objectives. By default they include the names in `costs`, from its `cost` function."""
    objectives = tuple(dict.fromkeys(stage.objectives or ("error", *(() if is_single_objective else costs))))
    if not (measured_names := [name for name in objectives if name not in costs]):
        raise InputError(
            "`cost` gives every objective, so the function would have nothing to add. Name its result too."
        )
    return ObjectiveSet(objectives, parse_constraints(stage.limit, None), measured_names[0], log_scale=False)


def validate_encoding_costs(space: SearchSpace, goal: ObjectiveSet) -> None:
    """Raise InputError if `goal` needs a cost that only other encodings list in their `cost_names`."""
    for name in goal.required_names:
        if name in NETWORK_PROPERTIES and name not in (*_COMMON_PROPERTIES, *getattr(space, "cost_names", ())):
            raise InputError(f"This pipeline's encoding has no quantity {name!r}.")


def make_infeasible_space_error(space: SearchSpace, goal: ObjectiveSet, seed: int, candidate_noun: str) -> InputError:
    """Return the error for a space in which no genome meets the constraints, with the nearest one's costs."""
    rng = create_rng(seed, "nearest")
    costs = [space.cost(genome) for genome in (*space.get_initial_genomes(), *(space.sample(rng) for _ in range(500)))]
    nearest = min(costs, key=lambda cost: (goal.compute_violation(cost), cost.get("params", 0)))
    limits = " and ".join(map(str, goal.constraints)) or "the limits on size"
    sizes = " and ".join(f"{value:,} {name}" for name, value in nearest.items())
    return InputError(f"No {candidate_noun} meets {limits}. The nearest found has {sizes}.")
