"""The input encodings of a group of MLPs that train together, computed for all of them at once.

Training sees features that are centered and scaled, which conditions the first layer and lets dropout replace a
feature by its mean. The module's first layer absorbs that change of coordinates, so it adds no parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from neuroevo.kernels.terms import Terms
from neuroevo.kernels.training.dropout import DropoutMasks


@dataclass(frozen=True)
class InputSpec:
    """The features of one network. Each is one of `terms`, or its sine, plus any of the weighted `table_terms`."""

    terms: Terms  #: One per feature.
    sine_indices: Tensor  #: The features that are the sine of their term.
    table_terms: Terms
    table_indices: Tensor  #: The feature that each table term is added to.
    trainable_entries: Tensor  #: The weights of the first table terms. `update_tables` writes to it.
    frozen_entries: Tensor  #: The weights of the others.
    scales: Tensor  #: The factor of each feature during training.
    dropout: float


class BatchedInputs:
    """Computes features of shape (network, feature, example), padded with zeros. An extra last feature is always 1."""

    def __init__(self, specs: Sequence[InputSpec], sample_rows: Tensor, batch_size: int) -> None:
        """`sample_rows` are inputs from which the features' means are estimated."""
        self._specs, self.feature_count = specs, max(len(spec.scales) for spec in specs)
        stride = self.feature_count + 1
        padded_terms = (_pad_terms(spec.terms, stride) for spec in specs)
        terms = Terms.concatenate_parts([*padded_terms, *(spec.table_terms for spec in specs)])
        # Only the inputs that some network uses are transposed.
        self._used_inputs, sources = terms.sources.unique(return_inverse=True)
        self._terms = terms._replace(sources=sources)
        self._sine_indices = torch.cat([spec.sine_indices + index * stride for index, spec in enumerate(specs)])
        self._table_indices = torch.cat([spec.table_indices + index * stride for index, spec in enumerate(specs)])
        self._entry_counts = [len(entries) for spec in specs for entries in _get_entries(spec)]
        #: The weights of all table terms. The caller may replace it by a view of its optimizer's weights.
        self.entries = torch.cat([entries.detach() for spec in specs for entries in _get_entries(spec)])
        self.has_trainable_entries = any(self._entry_counts[::2])
        self._scales = torch.stack(
            [torch.cat([spec.scales, spec.scales.new_ones(stride - len(spec.scales))]) for spec in specs]
        )[:, :, None]
        self._means = self._compute_unscaled_features(sample_rows).mean(2, keepdim=True)
        self._means[:, -1] = 0
        self._dropout = None
        if any(spec.dropout for spec in specs):
            template = sample_rows.new_empty(()).expand(len(specs), self.feature_count, batch_size)
            self._dropout = DropoutMasks([spec.dropout for spec in specs], template)

    def expand_learning_rates(self, rates: Sequence[float]) -> Tensor:
        """Return the learning rate of each of `entries`, given each network's."""
        pairs = zip((value for rate in rates for value in (rate, 0)), self._entry_counts, strict=True)
        return torch.cat([self.entries.new_full((count,), rate) for rate, count in pairs])

    def convert_to_training_weights(self, weights: Tensor) -> Tensor:
        """Return the first layers, of shape (network, unit, feature), that act on the centered and scaled features."""
        return torch.cat(
            [weights[:, :, :-1] / self._scales.mT[:, :, :-1], weights[:, :, -1:] + weights @ self._means], 2
        )

    def convert_to_module_weights(self, weights: Tensor) -> Tensor:
        """Invert `convert_to_training_weights`."""
        weights = weights * self._scales.mT
        return torch.cat([weights[:, :, :-1], weights[:, :, -1:] - weights @ self._means], 2)

    def update_tables(self) -> None:
        """Copy `entries` to the networks."""
        for spec, entries in zip(self._specs, self.entries.split(self._entry_counts)[::2], strict=True):
            spec.trainable_entries.copy_(entries)

    def compute_features(self, rows: Tensor) -> Tensor:
        """Return the training features of a batch of shape (example, input)."""
        features = self._compute_unscaled_features(rows).sub_(self._means).mul_(self._scales)
        if self._dropout:
            self._dropout_mask = self._dropout.sample_mask()
            features[:, :-1].mul_(self._dropout_mask)
        return features

    def compute_entry_gradients(self, feature_gradients: Tensor) -> Tensor:
        """Return the gradients of `entries` for the last batch. It overwrites `feature_gradients`."""
        if self._dropout:
            feature_gradients[:, :-1].mul_(self._dropout_mask)
        gradients = feature_gradients.mul_(self._scales).flatten(0, 1).index_select(0, self._table_indices)
        return gradients.mul_(self._table_values).sum(1)

    def _compute_unscaled_features(self, rows: Tensor) -> Tensor:
        values = self._terms.compute_values(rows.T.index_select(0, self._used_inputs))
        features, self._table_values = values.tensor_split([len(self._specs) * (self.feature_count + 1)])
        if len(self._sine_indices):
            features.index_copy_(0, self._sine_indices, features.index_select(0, self._sine_indices).sin_())
        if len(self._table_indices):
            features.index_add_(0, self._table_indices, self._table_values * self.entries[:, None])
        return features.view(len(self._specs), self.feature_count + 1, -1)


def _get_entries(spec: InputSpec) -> tuple[Tensor, Tensor]:
    return spec.trainable_entries, spec.frozen_entries


def _pad_terms(terms: Terms, length: int) -> Terms:
    """Append functions that are constant 0, and a last one that is constant 1."""
    zeros = terms.slopes.new_zeros(length - len(terms.slopes))
    constants = torch.cat([zeros[1:], zeros[:1] + 1])
    return Terms.concatenate_parts([terms, Terms(zeros.long(), zeros, zeros, constants, constants)])
