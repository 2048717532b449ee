"""The genetic algorithm on weights (Holland 1975). Selection uses DEAP; crossover and mutation are batched in torch."""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from neuroevo.core import operators as selection
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import draw_seed
from neuroevo.kernels.state_dict import StateKey
from neuroevo.optimizers import operators as variation
from neuroevo.optimizers.base import DEFAULT_MUTATION_STD, ArchiveOptimizer, OptimizerConfig, compute_inverse_fitness

_MAX_MATING_RETRIES = 20


class GeneticAlgorithmConfig(OptimizerConfig):
    """The settings of `GeneticAlgorithm`."""

    scheme: Literal["generational", "steady-state", "elitist"] = "elitist"
    elites: int = Field(default=1, ge=1)
    selection: Literal["tournament", "roulette", "rank", "best"] = "tournament"
    tournament_size: int = Field(default=3, ge=1)
    parents: int = Field(default=20, ge=1)  #: The truncation size of selection = "best".
    crossover: variation.Crossover = "uniform"
    crossover_rate: float = Field(default=0.9, ge=0, le=1)
    genes: Literal["weights", "filters"] = "weights"  #: The unit that crossover exchanges.
    mating_threshold: float = Field(default=0, ge=0)  #: A fraction of the search box's width; 0 lets all pairs mate.
    mutation: Literal["gaussian", "single-gene", "uniform", "boundary", "reverse"] = "gaussian"
    mutation_rate: float = Field(default=1, ge=0, le=1)  #: The probability per gene, or per bit.
    sigma: float = Field(default=DEFAULT_MUTATION_STD, gt=0)
    bits: int | None = Field(default=None, ge=1, le=22)  #: Bits per weight of binary coding, whose mutation flips bits.
    remove_dead_below: float | None = Field(default=None, ge=0)  #: Zeroes smaller weights, and then dead neurons.
    seed_chains: bool = False  #: Whether to record each individual as its mutation seeds (Such et al. 2017).

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        mutation_settings = (self.mutation, self.mutation_rate, self.bits, self.remove_dead_below)
        if self.seed_chains and not (mutation_settings == ("gaussian", 1, None, None) and self.crossover == "none"):
            raise InputError(
                "seed_chains requires crossover = 'none', mutation = 'gaussian' and mutation_rate = 1, "
                "without bits or remove_dead_below."
            )
        if self.bits and self.mutation != "gaussian":
            raise InputError(f"bits selects bit-flip mutation, so it cannot be used with mutation = {self.mutation!r}.")
        return self


class GeneticAlgorithm(ArchiveOptimizer[GeneticAlgorithmConfig]):
    """A genetic algorithm with configurable operators. The archive holds the parents, the population the offspring."""

    config_type = GeneticAlgorithmConfig
    default_population_size = 50
    min_population_size = 2

    seed_chains: Annotated[list[list[int]], StateKey("chains")]  #: Empty unless `config.seed_chains`.
    archive_seed_chains: Annotated[list[list[int]], StateKey("kept_chains")]
    # Only reverse mutation assigns these, from the second generation on.
    offspring: Annotated[Tensor, StateKey("brood", is_optional=True)]
    offspring_losses: Annotated[Tensor, StateKey("brood_losses", is_optional=True)]
    mutation_steps: Annotated[Tensor, StateKey("steps", is_optional=True)]
    pending_rows: Annotated[Tensor, StateKey("trying", is_optional=True)]

    def _initialize_state(self) -> None:
        config, size = self.config, self.population_size
        if config.remove_dead_below is not None and self.layout.stack is None:
            raise InputError("remove_dead_below requires a network that is a plain stack of dense layers.")
        #: The gene of each weight; None if every weight is a gene.
        self._gene_indices = (
            self.layout.get_unit_indices(self.initial_point.device) if config.genes == "filters" else None
        )
        self.population = self._sample_initial_population(size)
        self.seed_chains = []
        if config.seed_chains:
            self.seed_chains = [[]] + [[draw_seed(self.random_source.rng)] for _ in range(size - 1)]
            self.population = torch.stack([self.decode_seed_chain(chain) for chain in self.seed_chains])
        if config.bits:  # Without flips, this rounds to the binary grid.
            self.population = self._build_population(size, lambda rows: self._flip_bits(self.population[rows], 0))
        self.archive_seed_chains = list(self.seed_chains)

    def decode_seed_chain(self, chain: list[int]) -> Tensor:
        """Return the initial point plus the mutation of each seed in `chain`."""
        individual = self.initial_point
        for seed in chain:
            individual = individual + self._generate_seeded_mutation(seed)
        return individual

    def _generate_seeded_mutation(self, seed: int) -> Tensor:
        generator = torch.Generator(self.initial_point.device).manual_seed(seed)
        return torch.empty_like(self.initial_point).normal_(0, self.config.sigma, generator=generator)

    def _update_state(self, losses: Tensor) -> None:
        if self.generation == 0:
            self.archive, self.archive_losses = self.population, losses
        elif self.config.mutation != "reverse":
            self._replace_worst_parents(losses)
        elif self._advance_reverse_mutation(losses):
            self._replace_worst_parents(self.offspring_losses)
        else:
            return
        size = self.population_size
        elite_count = min(self.config.elites, size - 1)
        offspring_counts = {"generational": size, "steady-state": min(2, size - 1), "elitist": size - elite_count}
        self._create_offspring(offspring_counts[self.config.scheme])

    def _replace_worst_parents(self, losses: Tensor) -> None:
        """Replace as many of the worst parents as there are offspring. The schemes differ only in that number."""
        worst_rows = self.archive_losses.argsort(stable=True)[-len(losses) :]
        self._replace_archive_rows(worst_rows, torch.arange(len(losses), device=losses.device), losses)
        for row, chain in zip(worst_rows.tolist(), self.seed_chains, strict=False):
            self.archive_seed_chains[row] = chain

    def _select_parents(self, parent_count: int) -> Tensor:
        config, rng, losses = self.config, self.random_source.rng, self.archive_losses
        if config.selection == "tournament":
            rows = selection.select_by_tournament(losses[:, None].tolist(), parent_count, config.tournament_size, rng)
        elif config.selection == "best":
            rows = rng.choice(selection.select_best(losses[:, None].tolist(), config.parents), parent_count).tolist()
        else:
            rank_fitness = self.population_size - losses.argsort(stable=True).argsort()
            fitness = rank_fitness if config.selection == "rank" else compute_inverse_fitness(losses)
            rows = selection.select_by_roulette(fitness.tolist(), parent_count, rng)
        return torch.tensor(rows, device=losses.device)

    def _create_offspring(self, offspring_count: int) -> None:
        if self.config.seed_chains:
            parent_rows, rng = self._select_parents(offspring_count), self.random_source.rng
            self.seed_chains = [[*self.archive_seed_chains[row], draw_seed(rng)] for row in parent_rows.tolist()]
            self.population = self.archive[parent_rows]
            for child, chain in zip(self.population, self.seed_chains, strict=True):
                child += self._generate_seeded_mutation(chain[-1])
            return
        pair_rows, is_crossed = self._select_pairs((offspring_count + 1) // 2)
        children = self.initial_point.new_empty(len(pair_rows), 2, self.dimension)
        for chunk in self._split_rows(len(pair_rows)):
            pairs = self.archive[pair_rows[chunk]]
            if is_crossed[chunk].any():
                self._cross_pairs(pairs, is_crossed[chunk])
            children[chunk] = self._repair_children(self._mutate_children(pairs.flatten(0, 1))).view_as(pairs)
        self.population = children.flatten(0, 1)[:offspring_count]

    def _select_pairs(self, pair_count: int) -> tuple[Tensor, Tensor]:
        """Return the archive rows of each pair of parents, and a mask of the pairs that undergo crossover."""
        config, pair_rows = self.config, self._select_parents(2 * pair_count).view(pair_count, 2)
        crossover_rate = 0 if config.crossover == "none" else config.crossover_rate
        is_crossed = self.random_source.draw_uniform(1, pair_count)[0] < crossover_rate
        rejected = is_crossed.nonzero()[:, 0] if config.mating_threshold else is_crossed[:0].long()
        for attempt in range(_MAX_MATING_RETRIES + 1):
            if not len(rejected):
                break
            if attempt:
                pair_rows[rejected] = self._select_parents(2 * len(rejected)).view(-1, 2)
            threshold = config.mating_threshold * 2 * self.radius
            pairs = (self.archive[pair_rows[rejected[chunk]].T] for chunk in self._split_rows(len(rejected)))
            rejected = rejected[~torch.cat([variation.can_mate(first, second, threshold) for first, second in pairs])]
        is_crossed[rejected] = False
        return pair_rows, is_crossed

    def _cross_pairs(self, pairs: Tensor, is_crossed: Tensor) -> None:
        """Replace the (pair, 2, weight) parents by their children, in place."""
        gene_count = self.dimension if self._gene_indices is None else int(self._gene_indices[-1]) + 1
        fractions = variation.draw_crossover_fractions(
            self.config.crossover, len(pairs), gene_count, self.random_source
        )
        fractions = fractions * is_crossed[:, None]
        if self._gene_indices is not None:
            fractions = fractions[:, self._gene_indices]
        first, second = pairs.unbind(1)
        first[:], second[:] = torch.lerp(first, second, fractions), torch.lerp(second, first, fractions)

    def _draw_mutation_steps(self, row_count: int) -> Tensor:
        steps = self.random_source.draw_normal(row_count, self.dimension).mul_(self.config.sigma)
        return steps if self.config.mutation_rate == 1 else steps.mul_(self._draw_mutation_mask(row_count))

    def _draw_mutation_mask(self, row_count: int) -> Tensor:
        return self.random_source.draw_uniform(row_count, self.dimension) < self.config.mutation_rate

    def _mutate_children(self, children: Tensor) -> Tensor:
        config, row_count = self.config, len(children)
        if config.bits:
            return self._flip_bits(children, config.mutation_rate)
        match config.mutation:
            case "gaussian":
                return children.add_(self._draw_mutation_steps(row_count))
            case "single-gene":
                steps = config.sigma * self.random_source.draw_normal(row_count, 1)
                return children.scatter_add_(1, self.random_source.draw_integers(self.dimension, row_count, 1), steps)
            case "uniform" | "boundary":
                fractions = self.random_source.draw_uniform(row_count, self.dimension)
                fractions = fractions if config.mutation == "uniform" else fractions.round()
                resampled = torch.lerp(self.lower_bounds, self.upper_bounds, fractions)
                return torch.where(self._draw_mutation_mask(row_count), resampled, children)
        return children  # Reverse mutation follows the children's evaluation.

    def _flip_bits(self, individuals: Tensor, probability: float) -> Tensor:
        assert self.config.bits
        coding = (self.lower_bounds, self.upper_bounds, self.config.bits)
        codes = variation.encode_binary(individuals, *coding)
        return variation.decode_binary(
            variation.flip_bits(codes, self.config.bits, probability, self.random_source), *coding
        )

    def _repair_children(self, children: Tensor) -> Tensor:
        """Clamp `children` to the search box, and apply `remove_dead_below`, in place."""
        children.clamp_(self.lower_bounds, self.upper_bounds)
        if (threshold := self.config.remove_dead_below) is not None:
            variation.remove_dead_neurons(children.mul_(children.abs() > threshold), self.layout)
        return children

    def _advance_reverse_mutation(self, losses: Tensor) -> bool:
        """Process one phase of reverse mutation, and return whether the offspring are final.

        Phase 0 evaluates each child x, phase 1 x + step, and phase 2 x - step wherever x + step was no better than x.
        """
        if self.phase == 0:
            self.offspring, self.offspring_losses = self.population, losses
            self.mutation_steps = self._draw_mutation_steps(len(losses))
            self.pending_rows = self.mutation_steps.any(dim=1).nonzero()[:, 0]
        else:
            is_accepted = (losses < self.offspring_losses[self.pending_rows]) | (self.phase == 2)
            accepted_rows, accepted_indices = self.pending_rows[is_accepted], is_accepted.nonzero()[:, 0]
            for row, index in zip(accepted_rows.tolist(), accepted_indices.tolist(), strict=True):
                self.offspring[row], self.offspring_losses[row] = self.population[index], losses[index]
            self.pending_rows = self.pending_rows[~is_accepted]
        self.phase = self.phase + 1 if len(self.pending_rows) else 0
        if self.phase == 0:
            self.population = self.offspring
            return True

        def apply_steps(chunk: slice) -> Tensor:
            rows, sign = self.pending_rows[chunk], 1 if self.phase == 1 else -1
            return self._repair_children(self.offspring[rows].add_(self.mutation_steps[rows], alpha=sign))

        self.population = self._build_population(len(self.pending_rows), apply_steps)
        return False
