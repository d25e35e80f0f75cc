"""Steps towards the nearest point of a halfspace, in l2 or l-infinity, optionally within a box."""

import math

import torch
from torch import Tensor

from stablib.engine.network.inputs import Box

NORMS = {"l2": (2, 2), "linf": (math.inf, 1)}  # the exponent, and its dual


def pull_needed(
    x: Tensor,
    anchor: Tensor,
    gap: Tensor,
    normal: Tensor,
    *,
    box: Box,
    guess: Tensor,
    direction: Tensor | None = None,
) -> Tensor:
    """Find each row's λ that puts z = clip(x - λ direction) on gap + normal · (z - anchor) = 0.

    That z is the nearest such point to x: in l2 if the direction is the normal, and in l-infinity
    if it is the normal's sign. normal · direction must be 1, or the normal 0. Without a box λ is
    exact; with one it is a Newton step from `guess`, on a piecewise linear function.
    """
    if box is None:
        return gap + (x - anchor).mul_(normal).sum(1, keepdim=True)
    unclipped = torch.addcmul(x, guess, normal if direction is None else direction, value=-1)
    points = unclipped.clamp(*box)
    free = torch.eq(unclipped, points, out=unclipped).mul_(normal)
    rate = lengths(free).square_() if direction is None else (free * direction).sum(1, keepdim=True)
    residual = gap + points.sub_(anchor).mul_(normal).sum(1, keepdim=True)
    return guess + residual / rate.clamp_(min=1e-4)


def pulled(x: Tensor, pull: Tensor, normal: Tensor, box: Box) -> Tensor:
    points = torch.addcmul(x, pull, normal, value=-1)
    return points.clamp_(*box) if box else points


def lengths(rows: Tensor) -> Tensor:
    return rows.norm(dim=1, keepdim=True)


def distances(points: Tensor, x: Tensor, norm: str) -> Tensor:
    """Measure along the last axis. A point of NaN stands for no point, and is infinitely far."""
    moves = points - x
    sizes = moves.norm(dim=-1) if norm == "l2" else moves.abs_().amax(-1)
    return sizes.nan_to_num_(nan=math.inf, posinf=math.inf)


def nearest_of(candidates: Tensor, x: Tensor, norm: str) -> Tensor:
    """Pick for each row of x the nearest of its candidates, (rows, candidates, features)."""
    index = distances(candidates, x[:, None], norm).argmin(1)
    return candidates[torch.arange(len(x), device=x.device), index]


def check_norm(norm: str) -> None:
    if norm not in NORMS:
        raise ValueError(f"norm must be 'linf' or 'l2', not {norm!r}")
