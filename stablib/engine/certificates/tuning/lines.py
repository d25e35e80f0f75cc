"""Proposals for the slopes of CROWN's lines, above and below each activation."""

import math

import torch
from torch import Tensor

from stablib.engine.certificates.core.cube import Crown, line_height, lines_of
from stablib.engine.certificates.core.curves import derivative
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.certificates.tuning.adam import adam
from stablib.engine.network.layers import Activation

_SAMPLES, _HULL_ROUNDS = 41, 4  # points of a curve, and the rounds that find their hull
_RATE = 0.5  # Adam's. A turn of 1 tilts a line by the room that the two lines leave
_SPARE = 0.05  # of a gap, which tuning leaves for what lies between those points


def slope_choices(region: Region) -> tuple[Tensor, Tensor]:
    """Choose the line above and the one below that leave the least room."""
    low, high = region.wedges.limits
    if not region.layer.is_piecewise_linear:
        upper, lower = _hull_slopes(*_sampled(region.layer, region.z, low, high))
        return upper[:, None], lower[:, None]
    middle = (low + high) / 2
    tangent = derivative(region.layer, region.z + middle)[:, None]
    slopes = torch.cat([region.chord(), tangent], 1)
    chosen = []
    for sign in (1, -1):
        heights = line_height(region, sign, slopes) + sign * slopes * middle[:, None]
        chosen.append(slopes[:, :1].where(heights[:, :1] <= heights[:, 1:], tangent))
    return chosen[0], chosen[1]


def tuned_slopes(bounds: Crown, steps: int) -> dict[int, Tensor]:
    """Tune every line for the gaps, through the later ranges too (α-CROWN, Xu et al.).

    Returns by layer the slopes above and below, (2, points, neurons).
    """
    points = bounds.points.for_tuning
    empty = Crown(points, bounds.low.to(points.gaps), bounds.high.to(points.gaps), {}, {})
    turns = {i: points.gaps.new_zeros(2, *z.shape) for i, z in points.slopes.items()}
    best, least = dict[int, Tensor](), torch.full_like(points.gaps[:, 0], math.inf)

    def loss() -> Tensor:
        rises, slopes = _imitated(empty, turns)
        shares = (rises / points.gaps).detach().amax(1)
        for i, found in slopes.items():
            best[i] = found.where((shares < least)[:, None], best.get(i, found)).detach()
        least.copy_(least.fmin(shares))
        return rises.maximum((1 - _SPARE) * points.gaps).sum()

    for _ in adam(loss, list(turns.values()), steps, _RATE):
        if (least < 1 - _SPARE).all():
            break
    return best


def _imitated(crown: Crown, turns: dict[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
    """Do as `Crown.within` does, on sampled curves and with a gradient. This proves nothing."""
    slopes = {}
    for i, layer, s in crown.points.activations():
        z = crown.points.values[s]
        each = torch.eye(z.shape[1], device=z.device).to(z)
        up, down = crown.rise(s, torch.cat([each, -each]).expand(len(z), -1, -1)).chunk(2, 1)
        t, y = _sampled(layer, z, -down, up)
        with torch.no_grad():
            upper, lower = first = _hull_slopes(t, y)
            room = (y - upper * t).amax(0) + (lower * t - y).amax(0)
            unit = ((room + (upper - lower) * (up - down) / 2) / (up + down)).nan_to_num(0, 0, 0)
        upper, lower = slopes[i] = first + unit * turns[i]
        crown.lines[i] = lines_of(upper, lower, (y - upper * t).amax(0), (lower * t - y).amax(0))
    return crown.rises(), slopes


def _sampled(layer: Activation, z: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return moves t and the output's changes, on a first axis. They crowd where curves turn."""
    shares = torch.linspace(0, 1, _SAMPLES, device=z.device).to(z).view(-1, 1, 1)
    inputs = (z + low).asinh().lerp((z + high).asinh(), shares).sinh()
    return inputs - z, layer(inputs) - layer(z)


def _hull_slopes(t: Tensor, y: Tensor) -> Tensor:
    """Return the slopes of the upper and the lower hull of these points, halfway along t.

    Each round joins the points that stand out farthest from the last line, one in either half.
    """
    is_left, chord = 2 * t < t[0] + t[-1], (y[-1] - y[0]) / (t[-1] - t[0])
    t, y, is_left = (part.movedim(0, -1).contiguous() for part in (t, y, is_left))
    halves = [torch.zeros_like(t).masked_fill_(out, math.inf) for out in (is_left, ~is_left)]
    found = []
    for sign in (1, -1):
        slope = chord[..., None]
        for _ in range(_HULL_ROUNDS):
            excess = sign * y.addcmul(slope, t, value=-1)
            ends = torch.stack([(excess - half).argmax(-1) for half in halves], -1)
            slope = y.gather(-1, ends).diff() / t.gather(-1, ends).diff()
        found.append(slope[..., 0].nan_to_num(0, 0, 0))
    return torch.stack(found)
