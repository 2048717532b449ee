"""Dropout masks for a group of networks, each with its own probability."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor


class DropoutMasks:
    """Samples masks for `activations`, whose first axis is the network. Kept values are scaled up to keep the mean."""

    def __init__(self, probabilities: Sequence[float], activations: Tensor) -> None:
        self._shape, self._dtype, self._size = activations.shape, activations.dtype, activations[0].numel()
        self._keep = keep = torch.tensor([[1 - value] for value in probabilities], device=activations.device)
        if keep.is_cpu:
            self._table = ((torch.rand(len(keep), 2 * self._size) < keep) / keep).to(self._dtype)
            self._offset_rng = random.Random(int(torch.randint(2**62, ())))

    def sample_mask(self) -> Tensor:
        """Return a mask with the shape of the activations."""
        keep, size = self._keep, self._size
        if keep.is_cpu:  # Sampling a new mask costs more than the step, so take a random window of a table.
            return self._table.narrow(1, self._offset_rng.randrange(size), size).view(self._shape)
        is_kept = torch.rand(len(keep), size, device=keep.device) < keep
        return (is_kept * keep.reciprocal().to(self._dtype)).view(self._shape)
