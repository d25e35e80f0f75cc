"""Steps towards the nearest point of a halfspace, optionally within a box."""

import torch
from torch import Tensor

from stablib.network.classifier import Box


def pull_needed(
    x: Tensor, anchor: Tensor, gap: Tensor, normal: Tensor, box: Box, guess: Tensor
) -> Tensor:
    """Row by row, the λ that puts z = clip(x - λ normal) on gap + normal · (z - anchor) = 0.

    That z is the nearest such point to x. The normals have length 1 or 0. Without a box λ is
    exact; with one it is a Newton step from `guess`, on a piecewise linear function.
    """
    if box is None:
        return gap + (x - anchor).mul_(normal).sum(1, keepdim=True)
    unclipped = torch.addcmul(x, guess, normal, value=-1)
    points = unclipped.clamp(*box)
    free = torch.eq(unclipped, points, out=unclipped).mul_(normal)
    residual = gap + points.sub_(anchor).mul_(normal).sum(1, keepdim=True)
    return guess + residual / lengths(free).square_().clamp_(min=1e-4)


def pulled(x: Tensor, pull: Tensor, normal: Tensor, box: Box) -> Tensor:
    points = torch.addcmul(x, pull, normal, value=-1)
    return points.clamp_(*box) if box else points


def lengths(rows: Tensor) -> Tensor:
    return rows.norm(dim=1, keepdim=True)
