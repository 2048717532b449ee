"""Incremental, online and robust solvers for the output weights B of an extreme learning machine, in H B = Y.

H holds the hidden activations and Y the targets. Each solver returns B; `penalty` is the ridge coefficient.
"""

import torch
from torch import Tensor

from neuroevo.kernels.ridge import (
    BlockSource,
    RowWeightFunction,
    add_penalty,
    compute_moments,
    factorize_gram,
    solve_cholesky,
    solve_ridge,
)
from neuroevo.kernels.scoring.population import split_range

_UNITS_PER_UPDATE = 128
_DEFAULT_CHUNK_ROW_COUNT = 256


def solve_incremental(blocks: BlockSource, penalty: float, refit: bool) -> Tensor:
    """Solve for B by adding the hidden units in order.

    With `refit`, each addition updates all output weights. Without it, each unit fits only the residual of the earlier
    units, which amounts to forward substitution.
    """
    gram, cross_moment = compute_moments(blocks)
    if not refit:
        return torch.linalg.solve_triangular(add_penalty(gram, penalty), cross_moment, upper=False)
    gram, factor = add_penalty(gram, penalty), torch.zeros_like(gram)
    # Xu's block update, applied to the Cholesky factor, which is numerically more stable than the inverse.
    for new in split_range(len(gram), _UNITS_PER_UPDATE):
        old = slice(new.start)
        off_diagonal = torch.linalg.solve_triangular(factor[old, old], gram[new, old].T, upper=False).T
        factor[new, old] = off_diagonal
        factor[new, new] = torch.linalg.cholesky(gram[new, new] - off_diagonal @ off_diagonal.T)
    return solve_cholesky(cross_moment, factor)


def solve_online(
    blocks: BlockSource, penalty: float, forgetting_factor: float = 1, chunk_row_count: int = _DEFAULT_CHUNK_ROW_COUNT
) -> Tensor:
    """Solve for B by recursive least squares.

    Each chunk of rows multiplies the weight of the earlier chunks, and of the penalty, by `forgetting_factor`.
    """
    h, y = next(blocks())
    chunks = (pair for block in blocks() for pair in zip(*(m.split(chunk_row_count) for m in block), strict=True))
    identity, solution = torch.eye(h.shape[1], dtype=h.dtype, device=h.device), h.new_zeros(h.shape[1], y.shape[1])
    if forgetting_factor < 1:  # The inverse would diverge in directions that no row excites, so update the moments.
        gram, cross_moment = identity * penalty, solution
        for h, y in chunks:
            gram.addmm_(h.T, h, beta=forgetting_factor)
            cross_moment.addmm_(h.T, y, beta=forgetting_factor)
        return solve_cholesky(cross_moment, factorize_gram(gram, 0))
    inverse_gram = identity / penalty
    for h, y in chunks:
        projection = h @ inverse_gram
        factor = factorize_gram(projection @ h.T, 1)
        gain, residuals = (
            torch.linalg.solve_triangular(factor, matrix, upper=False) for matrix in (projection, y - h @ solution)
        )
        solution.addmm_(gain.T, residuals)
        inverse_gram.addmm_(gain.T, gain, alpha=-1)
    return solution


def solve_reweighted(blocks: BlockSource, penalty: float, iteration_count: int = 5) -> Tensor:
    """Solve for B by iteratively reweighted least squares with Huber weights."""
    solution = solve_ridge(blocks, penalty)
    for _ in range(iteration_count):
        solution = solve_ridge(blocks, penalty, create_huber_weight_function(blocks, solution))
    return solution


def create_huber_weight_function(blocks: BlockSource, solution: Tensor) -> RowWeightFunction:
    """Return the Huber weight function for the residuals of `solution`, whose scale is estimated by their median."""
    robust_std = torch.cat([(y - h @ solution).norm(dim=1) for h, y in blocks()]).median() / 0.6745
    return lambda h, y: (1.345 * robust_std / (y - h @ solution).norm(dim=1)).nan_to_num(1).clamp(max=1)


def solve_outlier_robust(blocks: BlockSource, penalty: float, iteration_count: int = 20) -> Tensor:
    """Minimize the sum of absolute residuals plus the ridge penalty, by an augmented Lagrangian (Zhang & Luo 2015)."""
    targets = [y for _, y in blocks()]
    mu = 2 / float(torch.cat(targets).abs().mean())
    gram, cross_moment = compute_moments(blocks)
    factor, multipliers = factorize_gram(gram, 2 * penalty / mu), [torch.zeros_like(y) for y in targets]
    for _ in range(iteration_count - 1):
        solution, cross_moment = solve_cholesky(cross_moment, factor), torch.zeros_like(cross_moment)
        for (h, y), multiplier in zip(blocks(), multipliers, strict=True):
            residuals = y - h @ solution
            outliers = torch.nn.functional.softshrink(residuals + multiplier / mu, 1 / mu)
            multiplier += mu * (residuals - outliers)
            cross_moment.addmm_(h.T, y - outliers + multiplier / mu)
    return solve_cholesky(cross_moment, factor)
