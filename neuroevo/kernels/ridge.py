"""Ridge regression for a linear readout: solves H B = Y for B, given features H and targets Y.

Rows are read in blocks, so memory is independent of the row count.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from neuroevo.kernels.scoring.population import split_range

#: Each call starts a new pass over the rows, which yields blocks (H, Y) in float64.
BlockSource = Callable[[], Iterator[tuple[Tensor, Tensor]]]
#: Maps a block (H, Y) to one weight per row.
RowWeightFunction = Callable[[Tensor, Tensor], Tensor]
_GRAM_PANEL_SIZE = 128
_MIN_RELATIVE_PENALTY = 1e-14  # As a fraction of the Gram matrix's trace. Cholesky factorization may fail below it.


def solve_ridge(blocks: BlockSource, penalty: float, compute_row_weights: RowWeightFunction | None = None) -> Tensor:
    """Return the B that minimizes the weighted squared error plus `penalty` times the squared norm of B.

    With `penalty` 0 this is the pseudo-inverse solution.
    """

    def iterate_weighted_blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for h, y in blocks():
            if compute_row_weights is None:
                yield h, y
            else:
                scales = compute_row_weights(h, y).sqrt()[:, None]
                yield h * scales, y * scales

    (h, y), *later_blocks = islice(iterate_weighted_blocks(), 2)
    if not later_blocks and len(h) < h.shape[1]:  # With fewer rows than features, the dual system is smaller.
        return h.T @ solve_cholesky(y, factorize_gram(h @ h.T, penalty))
    gram, cross_moment = compute_moments(iterate_weighted_blocks)
    return solve_cholesky(cross_moment, factorize_gram(gram, penalty))


def compute_moments(blocks: BlockSource) -> tuple[Tensor, Tensor]:
    """Return the Gram matrix H'H and the cross moment H'Y. Only H'H's lower triangle is valid, to halve the work."""
    gram = cross_moment = torch.empty(0)
    for h, y in blocks():
        if not len(gram):
            gram, cross_moment = h.new_zeros(h.shape[1], h.shape[1]), h.new_zeros(h.shape[1], y.shape[1])
        for panel in split_range(len(gram), _GRAM_PANEL_SIZE):
            gram[panel, : panel.stop].addmm_(h[:, panel].T, h[:, : panel.stop])
        cross_moment.addmm_(h.T, y)
    return gram, cross_moment


def add_penalty(gram: Tensor, penalty: float) -> Tensor:
    """Add `penalty` to the diagonal of `gram` in place, raised if necessary to keep it positive definite."""
    gram.diagonal().add_(max(penalty, _MIN_RELATIVE_PENALTY * float(gram.trace()), 1e-300))
    return gram


def factorize_gram(gram: Tensor, penalty: float) -> Tensor:
    """Return the lower Cholesky factor of `gram`, after adding `penalty` to its diagonal in place."""
    return torch.linalg.cholesky(add_penalty(gram, penalty))


def solve_cholesky(right_hand_side: Tensor, factor: Tensor) -> Tensor:
    """Solve a linear system given its lower Cholesky `factor`, which `torch.cholesky_solve` would copy."""
    intermediate = torch.linalg.solve_triangular(factor, right_hand_side, upper=False)
    return torch.linalg.solve_triangular(factor.T, intermediate, upper=True)
