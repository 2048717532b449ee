"""The ask/tell interface of the optimizers, and base classes for those with an explicit population or an archive.

A host value is a Python number or other CPU state, which a captured CUDA graph cannot read again on replay.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from neuroevo.core.schema import Schema
from neuroevo.kernels import threads
from neuroevo.kernels.layout import ParameterLayout
from neuroevo.kernels.random import RandomSource
from neuroevo.kernels.scoring.population import Population, split_range
from neuroevo.kernels.state_dict import Stateful, StateKey

if TYPE_CHECKING:
    from neuroevo.kernels.triton_updates import FusedUpdate

DEFAULT_MUTATION_STD = 0.001**0.5  #: From Kashyap et al. 2025.
#: The maximum number of tensor elements in a chunk of population rows, by device type.
_MAX_CHUNK_ELEMENTS = {"cpu": 2**16, "cuda": 2**25}


class OptimizerConfig(Schema):
    """The settings that every optimizer has. The search box is centered on the initial point."""

    population: int | None = Field(default=None, ge=1, le=100_000)  #: None: the optimizer's default.
    #: The half-width of the initial population around the initial point. None: the RMS of that point.
    spread: float | None = Field(default=None, gt=0)
    radius: float | None = Field(default=None, gt=0)  #: The half-width of the search box. None: max(4 * spread, 2).

    @property
    def max_weight_count(self) -> int | None:
        """The largest dimension that the optimizer's memory and time allow; None if there is no limit."""
        return None

    @property
    def needs_gradients(self) -> bool:
        """Whether the caller must set the optimizer's `compute_gradients`."""
        return False


class Optimizer[ConfigT: OptimizerConfig](Stateful, ABC):
    """A minimizer of a loss over vectors.

    A subclass implements `ask`, `_initialize_state` and `_update_state`, and annotates with a `StateKey` each attribute
    that a resume needs.
    """

    config_type: ClassVar[type[OptimizerConfig]] = OptimizerConfig
    default_population_size = 25
    min_population_size = 1

    random_source: Annotated[RandomSource, StateKey("noise")]
    dimension: Annotated[int, StateKey("size")]
    population_size: Annotated[int, StateKey("count")]
    initial_point: Annotated[Tensor, StateKey("start")]
    spread: Annotated[float, StateKey("spread")]
    radius: Annotated[float, StateKey("radius")]
    lower_bounds: Annotated[Tensor, StateKey("low")]
    upper_bounds: Annotated[Tensor, StateKey("high")]
    generation: Annotated[int, StateKey("generation")]
    phase: Annotated[int, StateKey("phase")]  #: The ask/tell step within a generation; 0 between generations.
    progress: Annotated[float, StateKey("progress")]  #: The spent fraction of the budget, set by the caller.

    # Only an `ArchiveOptimizer` assigns these two.
    archive: Tensor
    archive_losses: Tensor

    def __init__(
        self, config: ConfigT, initial_point: Tensor, seed: int, layout: ParameterLayout | None = None
    ) -> None:
        self.config, self.random_source = config, RandomSource(seed, initial_point)
        self.layout = layout or ParameterLayout(((len(initial_point),),))
        self.dimension = len(initial_point)
        self.population_size = max(config.population or self._get_default_population_size(), self.min_population_size)
        self.initial_point = initial_point.clone()
        self.spread = config.spread or float(initial_point.square().mean().sqrt()) or 0.5
        self.radius = config.radius or max(4 * self.spread, 2)
        self.lower_bounds, self.upper_bounds = initial_point - self.radius, initial_point + self.radius
        self.generation = self.phase = 0
        self.progress = 0.0
        #: Returns the loss gradient at each row. The caller sets it if `config.needs_gradients`.
        self.compute_gradients: Callable[[Tensor], Tensor] = torch.zeros_like
        self._population_chunks = self._split_rows(self.population_size)
        self._initialize_state()

    @abstractmethod
    def ask(self) -> Population:
        """Return the individuals to evaluate, one per row. They stay the same until `tell`."""

    def tell(self, losses: Tensor) -> None:
        """Update the state from one loss per individual. A non-finite loss ranks last.

        `losses` may be float64 while the weights are float32; they are compared in their own precision.
        """
        self._update_state(replace_nan_with_inf(losses))
        self.generation += self.phase == 0

    @property
    def is_capturable(self) -> bool:
        """Whether a generation can be captured as a CUDA graph.

        It must be one `ask` and one update, which read no host values except those of `get_scheduled_values`.
        """
        return False

    def get_scheduled_values(self) -> tuple[float, ...]:
        """Return the host values that the next update needs, such as a learning rate."""
        return ()

    def update_in_place(self, losses: Tensor, *scheduled_values: Tensor | float) -> None:
        """Update as `tell` does, leaving each state tensor at its address and `generation` unchanged."""
        previous_values = {attribute: getattr(self, attribute, None) for attribute in self.state_keys}
        self._update_state(losses, *scheduled_values)
        for attribute, buffer in previous_values.items():
            if isinstance(buffer, Tensor) and (value := getattr(self, attribute)) is not buffer:
                setattr(self, attribute, buffer.copy_(value))

    def create_fused_update(self, best_weights: Tensor, best_loss: float) -> "FusedUpdate | None":
        """Return Triton kernels that replace `update_in_place` on CUDA, or None if the settings have none.

        The state tensors move into the kernels' padded buffers, where `ask` and `tell` can still use them.
        """
        return None

    def get_archive_weights(self) -> Tensor:
        """Return the archive as weight vectors, for the caller to rescore. Only an `ArchiveOptimizer` has one."""
        return self.archive

    def get_recommendation(self) -> Tensor | None:
        """Return an unevaluated estimate of the optimum, such as a distribution's mean, or None if there is none."""
        return None

    def select_front_rows(self) -> list[int]:
        """Return the archive rows that a multi-objective optimizer passes on to the next stage."""
        return []

    def _get_default_population_size(self) -> int:
        return self.default_population_size

    @abstractmethod
    def _initialize_state(self) -> None:
        """Create the state, and prepare the first `ask`."""

    @abstractmethod
    def _update_state(self, losses: Tensor) -> None:
        """Update the state from losses that are finite or +inf, and prepare the next `ask`."""

    def _split_rows(self, row_count: int) -> list[slice]:
        """Return chunks of rows that keep an operator's temporaries small enough for the cache."""
        return split_range(row_count, _MAX_CHUNK_ELEMENTS.get(self.initial_point.device.type, 2**16) // self.dimension)


class PopulationOptimizer[ConfigT: OptimizerConfig](Optimizer[ConfigT]):
    """An optimizer that holds its next individuals as one matrix, `population`."""

    population: Annotated[Tensor, StateKey("members")]

    def ask(self) -> Tensor:
        return self.population

    def _sample_uniform(self, row_count: int, half_width: float) -> Tensor:
        """Return points that are uniform within `half_width` of the initial point."""
        uniform = self.random_source.draw_uniform(row_count, self.dimension)
        return uniform.mul_(2 * half_width).add_(self.initial_point - half_width)

    def _sample_initial_population(self, row_count: int) -> Tensor:
        """Return a random population that includes the initial point, so that trained weights are never lost."""
        population = self._sample_uniform(row_count, min(self.spread, self.radius))
        population[0] = self.initial_point
        return population

    def _build_population(self, row_count: int, create_rows: Callable[[slice], Tensor]) -> Tensor:
        """Return `row_count` individuals, clamped to the search box. `create_rows` returns those of one chunk."""
        population = self.initial_point.new_empty(row_count, self.dimension)
        for rows in self._split_rows(row_count):
            torch.clamp(create_rows(rows), self.lower_bounds, self.upper_bounds, out=population[rows])
        return population


class ArchiveOptimizer[ConfigT: OptimizerConfig](PopulationOptimizer[ConfigT]):
    """An optimizer with an archive of evaluated individuals, such as parents or personal bests.

    The caller rescores the archive when the objective changes, as it does with each new minibatch.
    """

    archive: Annotated[Tensor, StateKey("kept")]
    archive_losses: Annotated[Tensor, StateKey("kept_losses")]

    def __init__(
        self, config: ConfigT, initial_point: Tensor, seed: int, layout: ParameterLayout | None = None
    ) -> None:
        self.archive, self.archive_losses = initial_point.new_empty(0, len(initial_point)), initial_point.new_empty(0)
        super().__init__(config, initial_point, seed, layout)

    def tell(self, losses: Tensor) -> None:
        if self.archive_losses.dtype != losses.dtype:
            self.archive_losses = self.archive_losses.to(losses.dtype)
        super().tell(losses)

    def _copy_population_to_archive(self) -> None:
        """Archive the unevaluated population, with infinite losses."""
        self.archive = self.population.clone()
        self.archive_losses = self.initial_point.new_full((self.population_size,), torch.inf)

    def _archive_accepted(self, is_accepted: Tensor, losses: Tensor) -> None:
        """Copy each accepted individual to the same row of the archive."""
        if len(self._population_chunks) == 1:
            torch.where(is_accepted.unsqueeze(1), self.population, self.archive, out=self.archive)
        else:
            rows = is_accepted.nonzero()[:, 0].tolist()
            threads.run_in_parallel(rows, lambda row: self.archive[row].copy_(self.population[row]))
        self.archive_losses = torch.where(is_accepted, losses, self.archive_losses)

    def _archive_best(self, losses: Tensor, archive_size: int) -> None:
        """Keep the best `archive_size` of the archive and the population, unordered. The older wins a tie."""
        if not len(self.archive):
            self.archive = self.population[:1].repeat(archive_size, 1)
            self.archive_losses = losses.new_full((archive_size,), torch.inf)
        self._archive_survivors(torch.cat([self.archive_losses, losses]).argsort(stable=True)[:archive_size], losses)

    def _archive_survivors(self, survivors: Tensor | list[int], losses: Tensor) -> None:
        """Replace the archive with the rows at `survivors`, in any order.

        `survivors` indexes the concatenation of the archive and the population, and has one entry per archive row.
        """
        size = len(self.archive)
        is_survivor = torch.zeros(size + len(losses), dtype=torch.bool, device=losses.device)
        is_survivor[survivors] = True
        self._replace_archive_rows((~is_survivor[:size]).nonzero()[:, 0], is_survivor[size:].nonzero()[:, 0], losses)

    def _replace_archive_rows(self, archive_rows: Tensor, population_rows: Tensor, losses: Tensor) -> None:
        for chunk in self._split_rows(len(archive_rows)):
            self.archive[archive_rows[chunk]] = self.population[population_rows[chunk]]
        self.archive_losses[archive_rows] = losses[population_rows]

    def _get_best_archived(self) -> Tensor:
        index = self.archive_losses.argmin(0, keepdim=True)
        # On a GPU, int() would synchronize with the host.
        return self.archive[int(index)] if index.is_cpu else self.archive.index_select(0, index)[0]


def replace_nan_with_inf(losses: Tensor) -> Tensor:
    """Return `losses` with NaN and -inf replaced by +inf, so that they rank last."""
    return losses.nan_to_num(torch.inf, torch.inf, torch.inf)


def compute_inverse_fitness(losses: Tensor) -> Tensor:
    """Return 1 / loss, in float64. If a loss is negative, all are first shifted so that the best equals their range."""
    finite_losses = losses[losses.isfinite()].double()
    if not len(finite_losses):
        return torch.ones_like(losses, dtype=torch.float64)
    shift = finite_losses.max() - 2 * finite_losses.min() if finite_losses.min() < 0 else 0
    return 1 / (losses.double() + shift + 1e-12)
