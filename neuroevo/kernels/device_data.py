"""Input data that stays on the device: batch sampling, image normalization and augmentation, and inference."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.data.task import ChannelNormalization
from neuroevo.kernels.hardware import disable_tf32

_INFERENCE_CHUNK_ELEMENTS = 2**17  # Input elements per chunk: few enough for the activations to stay in a CPU's cache.
_MAX_INFERENCE_ROW_COUNT = 2048


class DeviceData:
    """Tabular rows or images on a device. Images keep their dtype, and are normalized one batch at a time."""

    def __init__(self, x: np.ndarray, normalization: ChannelNormalization, device: torch.device) -> None:
        self.is_images = x.ndim == 4
        with warnings.catch_warnings(action="ignore"):  # Torch warns about read-only arrays; `x` is never written to.
            try:
                self.raw_values = torch.as_tensor(x, device=device)
            except torch.OutOfMemoryError:  # Callers retry that error with smaller batches, which cannot help here.
                raise MemoryError(
                    f"The data ({x.nbytes / 1e6:,.0f} MB) does not fit on {device}. Use --device cpu."
                ) from None
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
            for values in (normalization.mean, normalization.std)
        )

    def __len__(self) -> int:
        return len(self.raw_values)

    def get_batch(self, rows: Tensor | slice, augment: str = "none") -> Tensor:
        """Return the normalized inputs at `rows`. `augment` may contain "flip", "shift" or both."""
        batch = self.raw_values[rows] if isinstance(rows, slice) else self.raw_values.index_select(0, rows)
        return self._normalize_batch(_augment_images(batch, augment))

    def iterate_chunks(self, microbatch_count: int = 1) -> Iterator[Tensor]:
        """Return all normalized inputs in order, in chunks whose size is divided by `microbatch_count`."""
        element_count = _INFERENCE_CHUNK_ELEMENTS * (16 if self.raw_values.is_cuda else 1)
        row_count = min(_MAX_INFERENCE_ROW_COUNT, max(16, element_count // self.raw_values[0].numel()))
        return (self._normalize_batch(chunk) for chunk in self.raw_values.split(row_count // microbatch_count))

    def _normalize_batch(self, batch: Tensor) -> Tensor:
        if not self.is_images:
            return batch
        # With one channel, both memory formats count as contiguous. Only a copy gets the channels-last strides that
        # convolutions test for.
        normalized = torch.empty_like(batch, dtype=torch.float32, memory_format=torch.channels_last)
        return normalized.copy_(batch.float().sub(self._mean).div_(self._std))


def _augment_images(images: Tensor, augment: str) -> Tensor:
    """Flip the first half of the batch, and shift each of up to 8 groups of images by a random offset.

    The batch is in random order, so the transformation of each image is random.
    """
    if "flip" in augment:
        half = len(images) // 2
        images = torch.cat([images[:half].flip(3), images[half:]])
    if "shift" in augment:
        height, width = images.shape[2:]
        max_shift = -(-min(height, width) // 14)
        padded = nn.functional.pad(images.float(), (max_shift,) * 4, mode="replicate")
        indices, group_size = torch.arange(len(images), device=images.device), -(-len(images) // 8)
        corners = torch.randint(2 * max_shift + 1, (-(-len(images) // group_size), 2), device=images.device)
        top, left = corners[indices // group_size].unbind(1)
        images = padded.unfold(2, height, 1).unfold(3, width, 1)[indices, :, top, left]
    return images


def iterate_shuffled_batches(row_count: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Yield batches of row indices indefinitely. Each epoch is reshuffled, and drops its last incomplete batch."""
    while True:
        yield from torch.randperm(row_count, device=device)[: row_count - row_count % batch_size].view(-1, batch_size)


def iterate_balanced_batches(labels: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Yield batches of row indices indefinitely, sampling every class in `labels` with equal probability."""
    rows_by_class, class_sizes = labels.argsort(stable=True), labels.unique(return_counts=True)[1]
    class_starts = class_sizes.cumsum(0) - class_sizes
    while True:
        classes = torch.randint(len(class_sizes), (batch_size,), device=labels.device)
        offsets = torch.randint(2**62, (batch_size,), device=labels.device) % class_sizes[classes]
        yield rows_by_class[class_starts[classes] + offsets]


@torch.no_grad()
def compute_outputs(module: nn.Module, inputs: DeviceData, microbatch_count: int = 1) -> np.ndarray:
    """Return the module's outputs in evaluation mode and full float32. All metrics and predictions come from this."""
    was_training = module.training
    module.eval()
    with disable_tf32():
        outputs = torch.cat([module(chunk) for chunk in inputs.iterate_chunks(microbatch_count)])
    module.train(was_training)
    return outputs.cpu().numpy()
