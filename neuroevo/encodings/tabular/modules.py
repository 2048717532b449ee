"""The torch modules of a tabular network: its input layer, and the network that contains it."""

import torch
from torch import Tensor, nn

from neuroevo.data.table_profile import LogTransform
from neuroevo.encodings.tabular.input_genes import PERIODIC, TARGET
from neuroevo.encodings.tabular.input_plan import InputPlan, Term
from neuroevo.kernels.terms import Terms
from neuroevo.kernels.training.batched_inputs import InputSpec

_EMBEDDING_STD = 0.3
_MIN_LOG_ARGUMENT = 1e-2  # A teacher may predict a value below the transform's origin.


class InputLayer(nn.Module):
    """Computes a network's features from the preprocessed inputs of a table. It stores knots and table entries."""

    sources: Tensor
    starts: Tensor
    ends: Tensor
    factors: Tensor
    shifts: Tensor
    lower_bounds: Tensor
    upper_bounds: Tensor

    def __init__(self, plan: InputPlan) -> None:
        super().__init__()
        self.keys, self.scales, self.table_sizes = plan.keys, plan.scales, plan.table_sizes
        self._correction_inputs = plan.correction_inputs
        self._table_start = len(plan.keys) - len(plan.table_sizes)
        self._sine_start = sum(key.kind < PERIODIC for key in plan.keys)
        self.knots = nn.Parameter(torch.tensor(plan.knots), requires_grad=False)
        entries = torch.tensor(plan.trainable_entries)
        entries = entries.where(entries.isfinite(), _EMBEDDING_STD * torch.randn_like(entries))
        self.entries = nn.Parameter(entries, requires_grad=bool(plan.trainable_entries))
        self.statistics = nn.Parameter(torch.tensor(plan.frozen_entries), requires_grad=False)
        names = ("sources", "starts", "ends", "factors", "shifts", "lower_bounds", "upper_bounds")
        for name, value_type, values in zip(
            names, Term.__annotations__.values(), zip(*plan.terms, strict=True), strict=True
        ):
            dtype = torch.int64 if value_type is int else torch.float32
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(self.knots) and not self.table_sizes:
            return inputs.index_select(1, self.sources)
        values = self._create_terms().compute_values(inputs.T.contiguous())
        parts = [values[: self._sine_start]] if self._sine_start else []
        if self._sine_start < self._table_start:
            parts.append(values[self._sine_start : self._table_start].sin())
        if self.table_sizes:
            entries = torch.cat([entries for entries in (self.entries, self.statistics) if len(entries)])
            products = values[self._table_start :] * entries[:, None]
            parts += [table.sum(0, keepdim=True) for table in products.split(self.table_sizes)]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).T

    def create_spec(self, dropout: float) -> InputSpec:
        """Return the layer as `BatchedInputs` takes it, with the corrections that make statistics out-of-fold."""
        terms, table_keys = self._create_terms(), self.keys[self._table_start :]
        sources = terms.sources.new_tensor([self._correction_inputs.get(key.column, 0) for key in table_keys])
        slopes = terms.slopes.new_tensor([key.kind == TARGET for key in table_keys])
        corrections = Terms(sources, 0 * slopes, slopes, slopes - torch.inf, slopes + torch.inf)
        feature_indices = torch.arange(len(self.keys), device=sources.device)
        return InputSpec(
            terms=Terms.concatenate_parts([terms.select_range(0, self._table_start), corrections]),
            sine_indices=feature_indices[self._sine_start : self._table_start],
            table_terms=terms.select_range(self._table_start),
            table_indices=feature_indices[self._table_start :].repeat_interleave(sources.new_tensor(self.table_sizes)),
            trainable_entries=self.entries,
            frozen_entries=self.statistics,
            scales=slopes.new_tensor(self.scales),
            dropout=dropout,
        )

    def _create_terms(self) -> Terms:
        knots = torch.cat([self.factors.new_zeros(1), self.knots]) if len(self.knots) else self.factors.new_zeros(1)
        starts, ends = knots.index_select(0, self.starts), knots.index_select(0, self.ends)
        slopes = self.factors / (ends - starts + (self.starts == self.ends))
        return Terms(self.sources, starts - self.shifts / slopes, slopes, self.lower_bounds, self.upper_bounds)


class TabularNetwork(nn.Module):
    """An input layer, then an MLP. With a `log_transform`, the MLP predicts the transformed target."""

    def __init__(
        self, inputs: InputLayer, body: nn.Sequential, classifies: bool, log_transform: LogTransform | None
    ) -> None:
        super().__init__()
        self.inputs, self.body, self.classifies, self.log_transform = inputs, body, classifies, log_transform
        #: The Jacobian kernel has a fast path for networks whose trainable parameters are all in `nn.Linear` modules.
        self.dense_only = not inputs.entries.requires_grad
        with torch.no_grad():  # The default initialization applies to the scaled features that training sees.
            next(body.parameters()).mul_(torch.tensor(inputs.scales))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.body(self.inputs(inputs))
        if transform := self.log_transform:
            return (outputs.clamp(max=transform.maximum) * transform.std + transform.mean).exp() + transform.origin
        return outputs

    def transform_targets(self, targets: Tensor) -> Tensor:
        """Return the outputs of `body` that give `targets`."""
        if transform := self.log_transform:
            return ((targets - transform.origin).clamp(min=_MIN_LOG_ARGUMENT).log() - transform.mean) / transform.std
        return targets
