"""AdamW (Loshchilov & Hutter 2019) and SOAP (Vyas et al. 2024, arXiv:2409.11321) over stacks of matrices.

SOAP is Adam in the eigenbases of moving averages of G G' and G' G, for each layer's gradient G. This implementation
departs from the paper in two ways, to suit short runs: the bases start as the identity instead of an
eigendecomposition, and are refreshed often at first; and the averages include only every few gradients.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from neuroevo.kernels.adam import Adam
from neuroevo.kernels.cuda_graphs import EagerRunner

BETAS = (0.9, 0.99)
EPSILON = 1e-8
_STATISTICS_INTERVAL = 4
_STATISTICS_DECAY = 0.95
_REFRESH_INTERVAL = 40
_EARLY_REFRESH_STEPS = (1, 4, 8, 16, 28)
_EIGENVALUE_SHIFT = 1e-5
_CUDA_ALIGNMENT = 64  # Elements.
_EAGER_RUNNER = EagerRunner()


def get_aligned_size(element_count: int, device: torch.device) -> int:
    """Return a tensor's padded size in a shared buffer. cuDNN faults on a parameter not aligned to 16 bytes."""
    return element_count if device.type == "cpu" else -(-element_count // _CUDA_ALIGNMENT) * _CUDA_ALIGNMENT


class SoapOptimizer:
    """SOAP over the weights of several networks in one buffer, with a learning rate and a weight decay per weight.

    Each shape is (networks, outputs, inputs). Dimensions of up to `max_precondition_dim` are preconditioned; 0 gives
    plain AdamW. `weights`, `gradients`, `learning_rates` and `weight_decays` hold one view per shape, which the
    caller fills.
    """

    adam = Adam(1 - BETAS[0], 1 - BETAS[1])

    def __init__(self, shapes: Sequence[tuple[int, int, int]], max_precondition_dim: int, device: torch.device) -> None:
        self._shapes = shapes
        self._sizes = [get_aligned_size(math.prod(shape), device) for shape in shapes]
        buffers = torch.zeros(8, sum(self._sizes), device=device).unbind()
        self._weights, self._gradients, self._learning_rates, self._weight_decays = buffers[:4]
        self._first_moment, self._second_moment, self._rotated, self._update = buffers[4:]
        self.weights, self.gradients, self.learning_rates, self.weight_decays = (
            self._split_buffer(buffer) for buffer in buffers[:4]
        )
        layers = zip(*map(self._split_buffer, (self._gradients, *buffers[4:])), strict=True)
        self._bases = [_Eigenbasis(max_precondition_dim, *views) for views in layers] if max_precondition_dim else []
        self._step_count = 0

    def _split_buffer(self, buffer: Tensor) -> list[Tensor]:
        pairs = zip(buffer.split(self._sizes), self._shapes, strict=True)
        return [chunk[: math.prod(shape)].view(shape) for chunk, shape in pairs]

    def step(self, scale: float, runner: EagerRunner = _EAGER_RUNNER) -> None:
        """Update `weights` from `gradients`, at `scale` times each weight's learning rate."""
        step = self._step_count = self._step_count + 1
        if any(basis.statistics for basis in self._bases):
            if step % _STATISTICS_INTERVAL == 0 or step < _REFRESH_INTERVAL:
                runner.run_function(self._accumulate_statistics)
            if step % _REFRESH_INTERVAL == 0 or step in _EARLY_REFRESH_STEPS:
                runner.run_function(self._refresh_bases)
        first_bias, root_bias = self.adam.compute_bias_corrections(step)
        runner.run_function(
            self._update_weights, EPSILON * root_bias, first_bias / root_bias, -scale * root_bias / first_bias
        )

    def _accumulate_statistics(self) -> None:
        for basis in self._bases:
            basis.accumulate_statistics()

    def _refresh_bases(self) -> None:
        for basis in self._bases:
            basis.refresh_eigenvectors()

    def _update_weights(self, epsilon: Tensor | float, decay_scale: Tensor | float, step_scale: Tensor | float) -> None:
        for basis in self._bases:
            basis.rotate_gradient()
        gradient, direction = (self._rotated, self._rotated) if self._bases else (self._gradients, self._update)
        self.adam.update_moments(self._first_moment, self._second_moment, gradient)
        self.adam.compute_direction(self._first_moment, self._second_moment, epsilon, out=direction)
        for basis in self._bases:
            basis.unrotate_direction()
        _add_product(self._update, self._weights, self._weight_decays, decay_scale)
        _add_product(self._weights, self._update, self._learning_rates, step_scale)


class _Eigenbasis:
    """The left and right eigenbases of one stack. A dimension of size 1, or above `max_precondition_dim`, has none."""

    def __init__(
        self,
        max_precondition_dim: int,
        gradient: Tensor,
        first_moment: Tensor,
        second_moment: Tensor,
        rotated: Tensor,
        update: Tensor,
    ) -> None:
        self.gradient, self.rotated, self.update = gradient, rotated, update
        self.first_moment, self.second_moment = first_moment, second_moment
        self.statistics = {
            axis: gradient.new_zeros(len(gradient), size, size)
            for axis, size in enumerate(gradient.shape)
            if axis and 1 < size <= max_precondition_dim
        }
        # Column-major, as QR returns them.
        self.eigenvectors = {
            axis: torch.diag_embed(torch.ones_like(statistics[:, 0])).mT for axis, statistics in self.statistics.items()
        }
        left, right = self.eigenvectors.get(1), self.eigenvectors.get(2)
        self._rotation = (None if left is None else left.mT, right)
        self._inverse_rotation = (left, None if right is None else right.mT)

    def accumulate_statistics(self) -> None:
        for axis, statistics in self.statistics.items():
            gradient = self.gradient if axis == 1 else self.gradient.mT
            statistics.baddbmm_(gradient, gradient.mT, beta=_STATISTICS_DECAY)

    def rotate_gradient(self) -> None:
        _multiply_both_sides(self.gradient, *self._rotation, out=self.rotated)

    def unrotate_direction(self) -> None:
        _multiply_both_sides(self.rotated, *self._inverse_rotation, out=self.update)

    def refresh_eigenvectors(self) -> None:
        """Run one step of orthogonal iteration. Unlike eigh, it does not raise when a network diverges."""
        if not self.eigenvectors:
            return
        second_moment = self.second_moment
        _multiply_both_sides(self.first_moment, *self._inverse_rotation, out=self.update)
        for axis, vectors in self.eigenvectors.items():
            product = self.statistics[axis] @ vectors
            eigenvalues, order = (vectors * product).sum(1).sort(dim=1, descending=True, stable=True)
            second_moment.copy_(second_moment.gather(axis, order.unsqueeze(3 - axis).expand_as(second_moment)))
            if vectors.is_cuda:
                # A multiple of the identity changes no eigenvector, and gives rank-deficient statistics full rank.
                trace = eigenvalues.sum(1).view(-1, 1, 1).clamp_min(1e-30)
                product.div_(trace).add_(vectors, alpha=_EIGENVALUE_SHIFT)
            product = product.gather(2, order[:, None].expand_as(product))
            vectors.copy_(orthonormalize_by_cholesky(product) if vectors.is_cuda else torch.linalg.qr(product).Q)
        _multiply_both_sides(self.update, *self._rotation, out=self.first_moment)


def orthonormalize_by_cholesky(matrices: Tensor) -> Tensor:
    """Return Q of each full-rank matrix's QR decomposition. CUDA's QR handles one matrix at a time; this is batched."""
    matrices = matrices.double()  # The Gram matrix has the square of the condition number.
    factors = torch.linalg.cholesky_ex(matrices.mT @ matrices).L
    return torch.linalg.solve_triangular(factors, matrices.mT, upper=False).mT


def _add_product(total: Tensor, first: Tensor, second: Tensor, scale: Tensor | float) -> None:
    if isinstance(scale, Tensor):
        total.addcmul_(first, second * scale)
    else:
        total.addcmul_(first, second, value=scale)


def _multiply_both_sides(middle: Tensor, left: Tensor | None, right: Tensor | None, out: Tensor) -> None:
    """Write left @ middle @ right to `out`. None stands for the identity."""
    if right is not None:
        torch.bmm(middle if left is None else torch.bmm(left, middle), right, out=out)
    elif left is not None:
        torch.bmm(left, middle, out=out)
    else:
        out.copy_(middle)
