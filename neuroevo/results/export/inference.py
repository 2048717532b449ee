"""A network wrapped in its preprocessing and output decoding. Both export formats contain this code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class InferenceModule(nn.Module):
    """Maps raw inputs to class probabilities, or to values in the targets' units.

    The inputs are pixels, or a float64 per column: a number, a date's days since 1970, or a category's code.
    `preprocessing` is the content of preprocessing.json.
    """

    # For a table, these buffers have one entry per input feature. Images have `mean` and `deviation`, per channel.
    column: Tensor  # The index of the source column.
    kind: Tensor  # 0: scaled number, 1: missing-value indicator, 2: category indicator, 3: periodic date feature.
    na_values: Tensor  # Optional: a row of the numbers that mean missing.
    low: Tensor
    high: Tensor
    median: Tensor
    tail: Tensor  # The scale of the asinh transform, or 0 for none.
    mean: Tensor
    deviation: Tensor
    level: Tensor  # The category code that gives +1.
    opposite: Tensor  # The category code that gives -1.
    frequency: Tensor
    phase: Tensor
    # The standard deviation and the mean of each regression target.
    units: Tensor
    origins: Tensor

    def __init__(self, preprocessing: dict[str, Any], network: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.on_table, self.classifies = network, "columns" in preprocessing, "labels" in preprocessing
        buffers = preprocessing["inputs"] | {name: preprocessing.get(name, 0) for name in ("units", "origins")}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        outputs = self.network(self.preprocess_rows(raw) if self.on_table else self.preprocess_images(raw)).double()
        return outputs.softmax(1) if self.classifies else outputs * self.units + self.origins

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Normalize images of shape (count, height, width[, channels]), and move the channels first."""
        images = images[..., None] if images.ndim == 3 else images
        return ((images.float() - self.mean.float()) / self.deviation.float()).permute(0, 3, 1, 2).contiguous()

    def preprocess_rows(self, rows: Tensor) -> Tensor:
        """Compute the network's input features from raw rows of shape (count, columns)."""
        values = rows.index_select(1, self.column.long())
        is_present = values.abs() < torch.inf
        if hasattr(self, "na_values"):
            is_present = is_present & ((values[..., None] == self.na_values).double().sum(2) == 0)
        centered = torch.where(is_present, values.maximum(self.low).minimum(self.high) - self.median, 0.0)
        magnitude = centered.abs() / torch.where(self.tail > 0, self.tail, 1.0)
        # ONNX Runtime has no float64 Asinh.
        asinh = centered.sign() * (magnitude + (magnitude * magnitude + 1).sqrt()).log()
        features = (torch.where(self.tail > 0, asinh, centered) - self.mean) / self.deviation
        indicator = (values == self.level).double() - (values == self.opposite).double()
        periodic = torch.where(is_present, (values * self.frequency + self.phase).sin(), 0.0)
        for kind, alternative in enumerate((1 - is_present.double(), indicator, periodic), 1):
            features = torch.where(self.kind == kind, alternative, features)
        return features.float()
