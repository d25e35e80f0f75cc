"""The multipliers λ of `ellipsoid`. Heuristics choose them, and Cholesky's factorisation checks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

SHARE = 0.7  # of the largest valid λ, at most. Any value below 1 is sound.
ROUNDS, PROBES = 3, 16


@dataclass(frozen=True)
class Multipliers:
    weights: Tensor  # λ
    columns: Tensor  # V: the undecided neurons' columns, each times √λ
    factor: Tensor | None  # Cholesky's, of I - VᵀV if V is tall, and of I - VVᵀ otherwise
    top: Tensor  # a proven bound on the top eigenvalue of VᵀV; NaN if the check failed


def multipliers(
    columns: Tensor, cost: Tensor, probes: Tensor, noise: Tensor, evenly: bool
) -> Multipliers:
    """λ for the columns, of which those with a `cost` are undecided. The columns are overwritten.

    A small λ leaves a neuron much freedom, which adds noise² / λ to the squared lengths of some
    `probes`, and a large one widens the old generators. The scale of λ balances the two. `evenly`
    plans for one factor on all generators, which is looser and far cheaper than the exact widening.
    """
    weights = _evened(columns, cost)
    v = columns.mul_(weights.sqrt()[:, None])
    gram = gram_of(v if is_tall(*v.shape[1:]) else v.mT)
    top = top_eigenvalue(gram)
    freedom = (noise.square() / weights).nan_to_num_(0, 0, 0).sum(1, keepdim=True)
    if evenly:
        share = 1 / (1 + (_squares(probes) / (freedom * top)).sqrt())
    else:
        widening = _squares(seen := probes @ v)
        share = top / (_squares(seen @ v.mT) / widening + (widening / freedom).sqrt())
    share = share.nan_to_num_(1e-6).clamp_(1e-6, SHARE)
    factor, sound = (None, top > 0) if evenly else _factor(gram, share / top)
    v.mul_((share / top).sqrt()[:, None])
    return Multipliers(weights * share / top, v, factor, share.where(sound, torch.nan))


def is_tall(generators: int, undecided: int) -> bool:
    return 2 * undecided < generators


def gram_of(columns: Tensor) -> Tensor:
    """columnsᵀ columns. By halves, its symmetry saves nearly half the work."""
    if columns.shape[2] < 200:
        return columns.mT @ columns
    a, b = columns.chunk(2, 2)
    across = b.mT @ a
    return torch.cat([torch.cat([gram_of(a), across.mT], 2), torch.cat([across, gram_of(b)], 2)], 1)


def signs(like: Tensor, *shape: int) -> Tensor:
    """Random ones, the same on every call and device."""
    bits = torch.randint(2, shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return (2 * bits - 1).to(like)


def _evened(v: Tensor, cost: Tensor) -> Tensor:
    """λ ∝ cost / length, with lengths that stress the directions in which the columns crowd."""

    def weights(squares: Tensor) -> Tensor:
        wish = torch.where(cost > 0, cost / squares.sqrt(), 0)
        return (wish / wish.amax(1, keepdim=True)).nan_to_num_(1).clamp_(min=1e-12) * (cost > 0)

    squares, seen = v.square().mean(1), signs(v, PROBES, v.shape[1]) @ v
    for _ in range(ROUNDS):
        probes = (seen * weights(squares)[:, None]) @ v.mT
        seen = probes / _squares(probes).sqrt()[:, None] @ v
        squares = squares.lerp(seen.square().sum(1), 0.2)
    return weights(squares)


def _squares(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2))[:, None]


def _factor(gram: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Cholesky's factor of I - scale · gram, and whether it exists and is far from singular."""
    matrix = gram * -scale[:, None]
    matrix.diagonal(dim1=1, dim2=2).add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix.mT)  # the same, in the order that LAPACK wants
    return factor, ((failed == 0) & (factor.diagonal(dim1=1, dim2=2) > 1e-3).all(1))[:, None]


def top_eigenvalue(matrices: Tensor) -> Tensor:
    """An upper bound that Cholesky's factorisation has confirmed, or else NaN."""
    estimate = _lanczos(matrices)
    top = torch.full_like(estimate, torch.nan)
    for slack in (1.02, 1.15, 2):
        if top.isnan().any():
            holds = _factor(matrices, 1 / (slack * estimate))[1]
            top = top.fmin((slack * estimate).where(holds, torch.nan))
    return top


def _lanczos(matrices: Tensor, steps: int = 14) -> Tensor:
    """An estimate of the top eigenvalue, which lies a little below it."""
    scale = matrices.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    scale = scale.clamp(min=torch.finfo(scale.dtype).tiny ** 0.5)
    if matrices.shape[1] > 2 * steps:
        basis, images = matrices[:, :0], [signs(matrices, 1, matrices.shape[1]) @ matrices / scale]
        for _ in range(steps):
            new = images[-1]
            for _ in range(2):
                new = F.normalize(new - new @ basis.mT @ basis, dim=2)
            basis = torch.cat([basis, new], 1)
            images.append(new @ matrices / scale)
        small = torch.cat(images[1:], 1) @ basis.mT
    else:
        small = matrices / scale
    return scale[:, 0] * torch.linalg.eigvalsh(small.nan_to_num_(0, 0, 0))[:, -1:].clamp(min=1)
