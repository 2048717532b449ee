"""The module that averages several networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class EnsembleModule(nn.Module):
    """Averages its members' outputs. For classification, it returns the logarithm of their mean probabilities.

    `weights` are the members' relative weights; by default they are equal.
    """

    def __init__(self, members: Sequence[nn.Module], classifies: bool, weights: Sequence[float] = ()) -> None:
        super().__init__()
        self.members, self.classifies = nn.ModuleList(members), classifies
        self.fractions = [weight / sum(weights) for weight in weights] or [1 / len(members)] * len(members)

    def forward(self, inputs: Tensor) -> Tensor:
        pairs = [(member(inputs), fraction) for member, fraction in zip(self.members, self.fractions, strict=True)]
        if self.classifies:
            return torch.stack([logits.log_softmax(1) + math.log(fraction) for logits, fraction in pairs]).logsumexp(0)
        return torch.stack([values * fraction for values, fraction in pairs]).sum(0)
