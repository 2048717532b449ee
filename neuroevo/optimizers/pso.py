"""Particle swarm optimization (Kennedy & Eberhart 1995; Shi & Eberhart 1998; Clerc & Kennedy 2002)."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.kernels import threads
from neuroevo.kernels.state_dict import StateKey
from neuroevo.optimizers.base import ArchiveOptimizer, OptimizerConfig

if TYPE_CHECKING:
    from neuroevo.kernels.triton_updates import FusedUpdate

_MAX_INERTIA, _MIN_INERTIA = 0.9, 0.4
_MAX_BINARY_VELOCITY = 4.0


class ParticleSwarmConfig(OptimizerConfig):
    """The settings of `ParticleSwarm`."""

    inertia: float | Literal["decay", "adaptive", "constriction"] = 0.7298
    c1: float = Field(default=1.49618, ge=0)  #: The cognitive coefficient, of the personal best.
    c2: float = Field(default=1.49618, ge=0)  #: The social coefficient, of the global or neighborhood best.
    speed_limit: float = Field(default=0.2, gt=0)  #: The maximum velocity, as a fraction of the search box's width.
    neighbours: int | None = Field(default=None, ge=1)  #: The radius of a ring topology. None: the global best.
    fuzzy: bool = False  #: Whether to use a rank-weighted mean of the neighbors instead of the best one.
    binary: bool = False  #: Whether a position is a bit mask over the initial weights.
    #: A particle within this distance of a better one is resampled. A fraction of the search box's diagonal.
    regeneration: float = Field(default=0, ge=0)
    #: After this many steps without improvement, a particle's inertia is multiplied by `boost` for one step.
    boost_after: int | None = Field(default=None, ge=1)
    boost: float = Field(default=2, ge=1)
    descent_rate: float = Field(default=0, ge=0)  #: The learning rate of the gradient term in PSO-SGD.

    @model_validator(mode="after")
    def _validate_constriction(self) -> Self:
        if self.inertia == "constriction" and self.c1 + self.c2 <= 4:
            raise InputError(f"inertia = 'constriction' requires c1 + c2 > 4; got {self.c1 + self.c2:g}.")
        return self

    @property
    def needs_gradients(self) -> bool:
        return self.descent_rate > 0


def compute_constriction(phi: float) -> float:
    """Return Clerc and Kennedy's constriction coefficient for phi = c1 + c2."""
    return 2 / abs(2 - phi - math.sqrt(phi**2 - 4 * phi))


class ParticleSwarm(ArchiveOptimizer[ParticleSwarmConfig]):
    """A particle swarm. The population holds the positions, and the archive the personal bests."""

    config_type = ParticleSwarmConfig
    min_population_size = 2

    velocities: Annotated[Tensor, StateKey("velocity")]
    stall_counts: Annotated[Tensor, StateKey("stalled")]  #: Steps without improvement, counted for `boost_after`.

    def _initialize_state(self) -> None:
        self.population = self._sample_initial_population(self.population_size)
        if self.config.binary:
            bits = self.random_source.draw_uniform(self.population_size, self.dimension) < 0.5
            self.population = bits.to(self.initial_point.dtype)
            self.population[0] = 1
        self.velocities = torch.zeros_like(self.population)
        self._copy_population_to_archive()
        self.stall_counts = torch.zeros_like(self.archive_losses)

    def ask(self) -> Tensor:
        return self.population * self.initial_point if self.config.binary else self.population

    @property
    def is_capturable(self) -> bool:
        config = self.config
        needs_host = config.inertia in ("decay", "adaptive") or config.boost_after or config.regeneration
        return len(self._population_chunks) == 1 and not (needs_host or config.needs_gradients)

    def create_fused_update(self, best_weights: Tensor, best_loss: float) -> "FusedUpdate | None":
        from neuroevo.kernels.triton_updates import MAX_POPULATION_SIZE, SwarmUpdate, pad_columns

        config = self.config
        if config.binary or config.neighbours or self.population_size > MAX_POPULATION_SIZE:
            return None
        state = (self.population, self.velocities, self.archive, self.lower_bounds, self.upper_bounds)
        buffers = self.population, self.velocities, self.archive, _, _ = tuple(map(pad_columns, state))
        inertia = float(self.compute_inertia(self.archive_losses))
        constriction = inertia if config.inertia == "constriction" else 1.0
        coefficients = (inertia, constriction * config.c1, constriction * config.c2, self._max_velocity)
        counters = (self.random_source.seed, self.generation)
        return SwarmUpdate(best_weights, best_loss, *counters, self.archive_losses, (*buffers, *coefficients))

    @property
    def _max_velocity(self) -> float:
        return _MAX_BINARY_VELOCITY if self.config.binary else self.config.speed_limit * 2 * self.radius

    def get_archive_weights(self) -> Tensor:
        return self.archive * self.initial_point if self.config.binary else self.archive

    def compute_inertia(self, losses: Tensor) -> float | Tensor:
        """Return the inertia weight of the next step: one per particle if it is adaptive, otherwise one for all."""
        config, inertia_range = self.config, _MAX_INERTIA - _MIN_INERTIA
        if config.inertia == "decay":
            return _MAX_INERTIA - inertia_range * self.progress
        if config.inertia == "constriction":
            return compute_constriction(config.c1 + config.c2)
        if config.inertia == "adaptive":
            min_loss, mean_loss = losses.min(), losses[losses.isfinite()].mean()
            relative_losses = ((losses - min_loss) / (mean_loss - min_loss)).nan_to_num(0).clamp(0, 1)
            return _MIN_INERTIA + inertia_range * relative_losses
        return config.inertia

    def _update_state(self, losses: Tensor) -> None:
        config, is_improved = self.config, losses < self.archive_losses
        self._archive_accepted(is_improved, losses)
        inertia = self.compute_inertia(losses)
        constriction = float(inertia) if config.inertia == "constriction" else 1
        if config.boost_after:
            self.stall_counts = (self.stall_counts + 1) * ~is_improved
            is_boosted = self.stall_counts >= config.boost_after
            inertia = torch.ones_like(losses).masked_fill_(is_boosted, config.boost) * inertia
            self.stall_counts[is_boosted] = 0
        max_velocity = self._max_velocity
        global_best = None if config.neighbours else self._get_best_archived()
        gradients = self.compute_gradients(self.population).nan_to_num_(0, 0, 0) if config.descent_rate else None

        def move_particles(chunk: tuple[slice, Tensor]) -> None:
            rows, uniform = chunk
            positions, velocities, personal_bests = self.population[rows], self.velocities[rows], self.archive[rows]
            velocities.mul_(inertia[rows, None] if isinstance(inertia, Tensor) else inertia)
            velocities.addcmul_(uniform[0], personal_bests - positions, value=constriction * config.c1)
            social_bests = self._compute_neighborhood_bests(rows) if global_best is None else global_best
            velocities.addcmul_(uniform[1], social_bests - positions, value=constriction * config.c2)
            if gradients is not None:
                velocities.sub_(gradients[rows], alpha=config.descent_rate)
            velocities.clamp_(-max_velocity, max_velocity)
            if config.binary:
                positions.copy_(uniform[2] < velocities.sigmoid())
            else:
                positions.add_(velocities).clamp_(self.lower_bounds, self.upper_bounds)

        matrix_count = 3 if config.binary else 2
        chunks = [
            (rows, self.random_source.view_uniform(matrix_count, rows.stop - rows.start, self.dimension))
            for rows in self._population_chunks
        ]
        threads.run_in_parallel(chunks, move_particles)
        if config.regeneration:
            self._resample_crowded_particles()

    def _compute_neighborhood_bests(self, rows: slice) -> Tensor:
        size, device = self.population_size, self.archive.device
        radius = min(self.config.neighbours or 0, size // 2)
        indices = torch.arange(rows.start, rows.stop, device=device)[:, None]
        neighbors = ((indices + torch.arange(-radius, radius + 1, device=device)) % size).sort(dim=1).values
        ranked_neighbors = neighbors.gather(1, self.archive_losses[neighbors].argsort(dim=1, stable=True))
        if not self.config.fuzzy:
            return self.archive[ranked_neighbors[:, 0]]
        weights = 0.5 ** torch.arange(neighbors.shape[1], device=device).to(self.archive.dtype)
        return weights / weights.sum() @ self.archive[ranked_neighbors]

    def _resample_crowded_particles(self) -> None:
        """Resample each particle that is near a better one. Personal bests are kept, so the global best survives."""
        min_distance = self.config.regeneration * 2 * self.radius * self.dimension**0.5
        is_near = torch.cdist(self.population, self.population) < min_distance
        ranks = self.archive_losses.argsort(stable=True).argsort()
        if len(rows := (is_near & (ranks < ranks[:, None])).any(dim=1).nonzero()[:, 0]):
            self.population[rows] = self._sample_uniform(len(rows), min(self.spread, self.radius))
            self.velocities[rows] = 0
