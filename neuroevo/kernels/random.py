"""Seeded random numbers for whole populations."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from neuroevo.kernels.state_dict import StateDict, Stateful, validate_state_keys

# Larger matrices come from a noise table: on a CPU, generating them would cost as much as scoring the population.
_MAX_GENERATED_VALUE_COUNT = 2**15
_TABLE_SIZE_UNIT = 2**20

type _Sampler = Callable[..., Tensor]  # torch.rand or torch.randn.


class RandomSource(Stateful):
    """A NumPy and a torch generator with one seed. Values have the dtype and the device of `template`.

    On a CPU, large matrices are read at random offsets of a noise table that is generated once (Salimans et al. 2017,
    section 2.1).
    """

    def __init__(self, seed: int, template: Tensor) -> None:
        self.seed, self._tensor_options = seed, {"dtype": template.dtype, "device": template.device}
        self.rng = np.random.default_rng(seed)  #: For draws on the host.
        self.generator = torch.Generator(template.device).manual_seed(seed)
        self._tables: dict[tuple[_Sampler, int], Tensor] = {}

    def draw_uniform(self, row_count: int, column_count: int) -> Tensor:
        """Return a matrix of values that are uniform in [0, 1)."""
        return self._draw_matrix(torch.rand, row_count, column_count)

    def draw_normal(self, row_count: int, column_count: int) -> Tensor:
        """Return a matrix of standard normal values."""
        return self._draw_matrix(torch.randn, row_count, column_count)

    def view_uniform(self, matrix_count: int, row_count: int, column_count: int) -> Tensor:
        """Return a stack of uniform matrices. It may be a view of the noise table, so it must not be modified."""
        shape = (matrix_count, row_count, column_count)
        if self.generator.device.type == "cuda":  # A CUDA graph would freeze an offset that the host drew.
            return self.draw_uniform(matrix_count * row_count, column_count).view(shape)
        value_count = matrix_count * row_count * column_count
        table = self._get_table(torch.rand, value_count)
        offset = int(self.rng.random() * (table.shape[0] - value_count))
        return table.as_strided(shape, (row_count * column_count, column_count, 1), offset)

    def draw_integers(self, stop: int, *shape: int) -> Tensor:
        """Return integers that are uniform in [0, stop)."""
        return torch.randint(stop, shape, generator=self.generator, device=self.generator.device)

    def state_dict(self) -> StateDict:
        """Return the seed, from which the noise tables are regenerated, and the states of both generators."""
        return {"seed": self.seed, "host": self.rng.bit_generator.state, "device": self.generator.get_state()}

    def load_state_dict(self, state: StateDict) -> None:
        """Continue the stored sequences. Raise ValueError if `state` has an unknown key or lacks one."""
        validate_state_keys(self, state, ("seed", "host", "device"))
        self.seed, self.rng.bit_generator.state, self._tables = state["seed"], state["host"], {}
        # CPU and CUDA generators have incompatible states. A run that changes device type starts a new sequence.
        if state["device"].shape == self.generator.get_state().shape:
            self.generator.set_state(state["device"].cpu())

    def _draw_matrix(self, sampler: _Sampler, row_count: int, column_count: int) -> Tensor:
        if row_count * column_count <= _MAX_GENERATED_VALUE_COUNT or self.generator.device.type == "cuda":
            return sampler(row_count, column_count, generator=self.generator, **self._tensor_options)
        windows = self._get_table(sampler, column_count).unfold(0, column_count, 1)
        return windows.index_select(0, self.draw_integers(len(windows), row_count))

    def _get_table(self, sampler: _Sampler, window_size: int) -> Tensor:
        size = _TABLE_SIZE_UNIT * (1 + round(window_size / _TABLE_SIZE_UNIT + 0.25))
        if (sampler, size) not in self._tables:
            generator = torch.Generator(self.generator.device).manual_seed(self.seed + 1 + (sampler is torch.rand))
            self._tables[sampler, size] = sampler(size, generator=generator, **self._tensor_options)
        return self._tables[sampler, size]
