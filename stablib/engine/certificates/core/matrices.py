"""Bounds on eigenvalues. A guess costs little, and Cholesky's factorisation confirms it."""

import torch
from torch import Tensor

from stablib.engine.schedule import check_time

_SLACKS = (1.02, 1.15, 2)  # tried in turn, since a guess by iteration lies a little too low
_LEAST_PIVOT = 1e-3  # a precaution: near a singular matrix, rounding decides if a factor exists
_HALVED_FROM = 200  # columns; with fewer, one product is faster than three
_MOST_MATRICES = 4096  # in one decomposition, since cuSOLVER refuses a batch of over about 32,000


def top_eigenvalues(matrices: Tensor) -> Tensor:
    """Return the largest eigenvalue of each Hermitian matrix in a batch of any shape."""
    parts = matrices.reshape(-1, *matrices.shape[-2:]).split(_MOST_MATRICES)
    tops = torch.cat([torch.linalg.eigvalsh(part)[:, -1] for part in parts])
    return tops.view(matrices.shape[:-2])


def gram_of(columns: Tensor) -> Tensor:
    """Return VᵀV for a batch of matrices V. By halves, its symmetry saves nearly half the work."""
    if columns.shape[2] < _HALVED_FROM:
        return columns.mT @ columns
    check_time()
    a, b = columns.chunk(2, 2)
    across = b.mT @ a
    return torch.cat([torch.cat([gram_of(a), across.mT], 2), torch.cat([across, gram_of(b)], 2)], 1)


def checked_factor(gram: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return Cholesky's factor of I - scale · gram, and whether it exists, for a positive scale.

    `gram` is (points, k, k). `scale` and the mask are (points, 1).
    """
    matrix = gram * -scale[:, None]
    matrix.diagonal(dim1=1, dim2=2).add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix.mT)  # the same, in the order that LAPACK wants
    is_regular = (factor.diagonal(dim1=1, dim2=2) > _LEAST_PIVOT).all(1)
    return factor, ((failed == 0) & is_regular)[:, None] & (scale > 0)


def confirmed_top(gram: Tensor, guess: Tensor) -> Tensor:
    """Return an upper bound near `guess` on each top eigenvalue, (points, 1), or else NaN."""
    top = torch.full_like(guess, torch.nan)
    for slack in _SLACKS:
        if top.isnan().any():
            holds = checked_factor(gram, 1 / (slack * guess))[1]
            top = top.fmin((slack * guess).where(holds, torch.nan))
    return top
