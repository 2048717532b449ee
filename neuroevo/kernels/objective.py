"""A module's loss on its training examples, as a function of one flat weight vector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from neuroevo.kernels.layout import ParameterLayout, concatenate_parameters, get_trainable_parameters, trace_dense_stack
from neuroevo.kernels.losses import Loss, compute_loss, flatten_examples
from neuroevo.kernels.module_state import ModuleSnapshot

RowSelection = Tensor | slice
#: Whether a module's output for a row is independent of the other rows, depends on them, or requires all rows.
RowDependence = Literal["independent", "dependent", "all-required"]
_CHUNK_ELEMENTS = 2**18  # Input elements per forward pass.


@dataclass(frozen=True)
class Examples:
    """Random access to a training set."""

    row_count: int
    get_batch: Callable[[RowSelection], tuple[Tensor, Tensor]]  #: Returns the inputs and targets of the given rows.


class FlatObjective:
    """The loss, gradient and Hessian of a module with respect to a flat weight vector.

    The module is put in evaluation mode, so buffers stay constant and dropout is off. Its trainable parameters become
    views of `weights`. If `sparse`, connection weights that are zero at construction stay zero.
    """

    def __init__(self, module: nn.Module, examples: Examples | None, loss: Loss, sparse: bool = False) -> None:
        self.module, self.loss = module.eval(), loss
        self.examples = examples or Examples(0, lambda _: (torch.empty(0), torch.empty(0)))
        self.parameters = get_trainable_parameters(module)
        self.weights = concatenate_parameters(self.parameters)
        self.untraced_layout = layout = ParameterLayout(tuple(tuple(parameter.shape) for parameter in self.parameters))
        for parameter, view in zip(self.parameters, layout.split_parameters(self.weights), strict=True):
            parameter.data = view
        self.mask = (self.weights != 0) | ~layout.get_connection_mask(self.weights.device) if sparse else None

    @cached_property
    def layout(self) -> ParameterLayout:
        """The parameter layout, including the `DenseStack` if there is one. The first access traces the module."""
        return ParameterLayout(self.untraced_layout.shapes, trace_dense_stack(self.module))

    def apply_mask(self, vectors: Tensor) -> Tensor:
        """Return `vectors` with the pruned weights set to zero."""
        return vectors if self.mask is None else vectors * self.mask

    def load_weights(self, weights: Tensor) -> None:
        """Copy the masked `weights` into the module's parameters."""
        self.weights.copy_(self.apply_mask(weights))

    def iterate_chunks(
        self, rows: Tensor | None = None, max_row_count: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield the inputs and targets of `rows` (default: all) in chunks, each with its fraction of those rows.

        A user's loss function need not be a mean over rows, so it gets a single chunk.
        """
        row_count = self.examples.row_count if rows is None else len(rows)
        size = min(self._chunk_row_count, max_row_count or row_count) if isinstance(self.loss, str) else row_count
        for start in range(0, row_count, max(1, size)):
            chunk = slice(start, min(start + size, row_count))
            yield *self.examples.get_batch(chunk if rows is None else rows[chunk]), (chunk.stop - start) / row_count

    @cached_property
    def _chunk_row_count(self) -> int:
        return min(16_384, max(64, _CHUNK_ELEMENTS // self.examples.get_batch(slice(1))[0].numel()))

    @torch.no_grad()
    def compute_loss(self, weights: Tensor, rows: Tensor | None = None) -> float:
        """Return the loss at `weights` on `rows` (default: all)."""
        self.load_weights(weights)
        chunks = self.iterate_chunks(rows)
        return sum(fraction * float(compute_loss(self.loss, self.module(x), y)) for x, y, fraction in chunks)

    @torch.enable_grad()
    def compute_loss_and_gradient(self, weights: Tensor, rows: Tensor | None = None) -> tuple[float, Tensor]:
        """Return the loss and its masked gradient at `weights` on `rows` (default: all)."""
        self.load_weights(weights)
        total_loss, gradient = 0.0, torch.zeros_like(weights)
        for x, y, fraction in self.iterate_chunks(rows):
            loss = compute_loss(self.loss, self.module(x), y)
            total_loss += fraction * loss.item()
            gradient.add_(self._compute_flat_gradient(loss), alpha=fraction)
        return total_loss, self.apply_mask(gradient)

    @torch.enable_grad()
    def compute_hessian(self, weights: Tensor) -> Tensor:
        """Return the exact Hessian of the loss on all rows. The rows and columns of pruned weights are zero."""
        self.load_weights(weights)
        identity = torch.eye(len(weights), dtype=weights.dtype, device=weights.device)
        hessian = torch.zeros_like(identity)
        for x, y, fraction in self.iterate_chunks(max_row_count=max(1, _CHUNK_ELEMENTS // len(weights))):
            gradient = self._compute_flat_gradient(compute_loss(self.loss, self.module(x), y), create_graph=True)
            blocks = torch.autograd.grad(gradient, self.parameters, identity, is_grads_batched=True, allow_unused=True)
            for columns, block in zip(self.untraced_layout.split_parameters(hessian), blocks, strict=True):
                if block is not None:
                    columns.add_(block, alpha=fraction)
        return self.apply_mask(self.apply_mask(hessian).T)

    def compute_residuals(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return predictions minus targets, with shape (example, output). A classifier predicts probabilities."""
        outputs, y = flatten_examples(outputs), flatten_examples(y)
        if self.loss == "cross-entropy":
            return outputs.softmax(1) - torch.zeros_like(outputs).scatter_(1, y, 1)
        return (outputs.sigmoid() if self.loss == "bce" else outputs) - y

    def _compute_flat_gradient(self, loss: Tensor, create_graph: bool = False) -> Tensor:
        gradients = torch.autograd.grad(loss, self.parameters, create_graph=create_graph, materialize_grads=True)
        return torch.cat([gradient.reshape(-1) for gradient in gradients])


class IsolatedObjective(FlatObjective):
    """A `FlatObjective` for a user's module, which may be stateful: no evaluation affects a later one."""

    def __init__(self, module: nn.Module, examples: Examples | None, loss: Loss, row_dependence: RowDependence) -> None:
        super().__init__(module, examples, loss)
        self._row_dependence, self._snapshot = row_dependence, ModuleSnapshot(module)
        self._views = self.untraced_layout.split_parameters(self.weights)

    def load_weights(self, weights: Tensor) -> None:
        """Restore the module's initial state, then copy `weights` into its parameters."""
        self._snapshot.restore_module()
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.data = view  # The user's code may have assigned to `.data`.
        super().load_weights(weights)

    def iterate_chunks(
        self, rows: Tensor | None = None, max_row_count: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield a single chunk if the module's output for a row depends on the other rows."""
        if self._row_dependence == "independent":
            yield from super().iterate_chunks(rows, max_row_count)
        else:
            selection = slice(None) if rows is None or self._row_dependence == "all-required" else rows
            yield *self.examples.get_batch(selection), 1.0
