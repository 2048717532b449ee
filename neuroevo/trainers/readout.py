"""The design matrix and the calibration of a linear readout that is fitted by least squares."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from neuroevo.data.task import SupervisedTask
from neuroevo.kernels.device_data import DeviceData
from neuroevo.kernels.ridge import BlockSource
from neuroevo.kernels.scoring.population import split_range

_BLOCK_ELEMENT_COUNT = 2**23
_MAX_CACHED_ELEMENT_COUNT = 2**26  #: 256 MiB in float32.
_CALIBRATION_ROW_COUNT = 512


class ReadoutModule(Protocol):
    """A module whose output is a linear function of fixed features."""

    readout: nn.Linear

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return the readout's inputs, one row per example."""


def create_design_blocks(
    module: ReadoutModule, task: SupervisedTask, inputs: DeviceData, targets: Tensor
) -> BlockSource:
    """Return a function that yields the training rows' float64 features and targets, in blocks.

    The features are cached between calls if they fit in 256 MiB.
    """
    feature_count, cache = module.readout.in_features, dict[int, Tensor]()

    def iterate_blocks() -> Iterator[tuple[Tensor, Tensor]]:
        block_size = max(feature_count, 256, _BLOCK_ELEMENT_COUNT // max(feature_count, inputs.raw_values[0].numel()))
        for rows in split_range(task.row_count, block_size):
            features = cache[rows.start] if rows.start in cache else module.compute_features(inputs.get_batch(rows))
            if task.row_count * feature_count <= _MAX_CACHED_ELEMENT_COUNT:
                cache[rows.start] = features
            y = nn.functional.one_hot(targets[rows], task.class_count) if task.class_count else targets[rows]
            yield features.double(), y.double().view(len(y), -1)

    return iterate_blocks


def calibrate_readout(module: ReadoutModule, task: SupervisedTask, validation_inputs: DeviceData) -> None:
    """Scale a classifier's readout by the factor with the lowest validation cross-entropy (temperature scaling).

    Least squares gives scores between about 0 and 1. The factor makes them logits, and changes no prediction.
    """
    if not task.class_count:
        return
    device = module.readout.weight.device
    targets = torch.as_tensor(task.splits["val"].y, device=device)
    rows = torch.randperm(len(targets), device=device)[:_CALIBRATION_ROW_COUNT]
    scores = module.readout(module.compute_features(validation_inputs.get_batch(rows)))
    factors = 2 ** torch.arange(0, 5.1, 0.25, device=device)
    losses = [nn.functional.cross_entropy(factor * scores, targets[rows], ignore_index=-1) for factor in factors]
    module.readout.weight.mul_(factors[torch.stack(losses).argmin()])
