"""Proposals for the multipliers λ of the ellipsoid, and guesses of eigenvalues."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.engine.certificates.core.ellipsoid import Proposal
from stablib.engine.certificates.core.matrices import top_eigenvalues

SHARE = 0.7  # of the largest valid λ, at most: nearer to 1, the widening grows without limit
_LEAST_SHARE, _LEAST_WEIGHT = 1e-6, 1e-12  # at 0, a neuron's own generator would be infinite
ROUNDS, PROBES = 3, 16  # of power iteration in `_evened`, which needs only rough directions
_STRESS = 0.2  # how far each round moves the lengths towards the crowded directions
_LANCZOS_STEPS = 14  # enough to come within the 2% that the check allows at first


def proposed(
    columns: Tensor, cost: Tensor, probes: Tensor, noise: Tensor, evenly: bool
) -> Proposal:
    """Propose λ for columns (points, generators, k), of which those with a `cost` are undecided.

    A small λ leaves a neuron much freedom, which adds noise² / λ to the squared lengths of some
    `probes` (points, rows, generators), and a large one widens the old generators. The scale of λ
    balances the two. `cost` and `noise` are (points, k).
    """
    relative = _evened(columns, cost)
    freedom = (noise.square() / relative).nan_to_num_(0, 0, 0).sum(1, keepdim=True)

    def share(v: Tensor, top: Tensor) -> Tensor:
        if evenly:
            best = 1 / (1 + (_squares(probes) / (freedom * top)).sqrt())
        else:
            seen = probes @ v
            widening = _squares(seen)
            best = top / (_squares(seen @ v.mT) / widening + (widening / freedom).sqrt())
        return best.nan_to_num_(_LEAST_SHARE).clamp_(_LEAST_SHARE, SHARE)

    return Proposal(relative, share, evenly)


def signs(like: Tensor, *shape: int) -> Tensor:
    """Return random signs, the same on every call and device."""
    bits = torch.randint(2, shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return (2 * bits - 1).to(like)


def _evened(v: Tensor, cost: Tensor) -> Tensor:
    """Return λ ∝ cost / length, with lengths that stress the directions where columns crowd."""

    def weights(squares: Tensor) -> Tensor:
        wish = torch.where(cost > 0, cost / squares.sqrt(), 0)
        return (wish / wish.amax(1, keepdim=True)).nan_to_num_(1).clamp_(min=_LEAST_WEIGHT) * (
            cost > 0
        )

    squares, seen = v.square().mean(1), signs(v, PROBES, v.shape[1]) @ v
    for _ in range(ROUNDS):
        probes = (seen * weights(squares)[:, None]) @ v.mT
        seen = probes / _squares(probes).sqrt()[:, None] @ v
        squares = squares.lerp(seen.square().sum(1), _STRESS)
    return weights(squares)


def _squares(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2))[:, None]


def lanczos(matrices: Tensor) -> Tensor:
    """Estimate the top eigenvalues of (points, k, k) matrices, from a little below."""
    scale = matrices.diagonal(dim1=1, dim2=2).amax(1)[:, None, None]
    scale = scale.clamp(min=torch.finfo(scale.dtype).tiny ** 0.5)
    if matrices.shape[1] > 2 * _LANCZOS_STEPS:
        start = signs(matrices, 1, matrices.shape[1]) @ matrices / scale
        top = ritz_value(lambda vector: vector @ matrices / scale, start, _LANCZOS_STEPS)
    else:
        top = top_eigenvalues((matrices / scale).nan_to_num_(0, 0, 0))[:, None]
    return scale[:, 0] * top.clamp(min=1)


def ritz_value(times: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    """Run Lanczos's method on symmetric maps, from `start` (points, 1, k), to (points, 1)."""
    basis, images = start[:, :0], [start]
    for _ in range(steps):
        new = images[-1]
        for _ in range(2):  # once leaves too much rounding
            new = F.normalize(new - new @ basis.mT @ basis, dim=2)
        basis = torch.cat([basis, new], 1)
        images.append(times(new))
    small = torch.cat(images[1:], 1) @ basis.mT
    return top_eigenvalues(small.nan_to_num_(0, 0, 0))[:, None]
