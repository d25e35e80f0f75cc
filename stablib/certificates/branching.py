"""Deciding what CROWN leaves open: tuned slopes, and then cases (α- and β-CROWN, Wang et al.).

No choice of slopes beats the convex relaxation. So a neuron is split at its bend, which makes it
linear in each case, and a multiplier β ≥ 0 carries the case's condition back to the input.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.certificates.backward import descend
from stablib.certificates.cube import Cube, greatest, slope_choices
from stablib.certificates.sectors import Region

STEPS, RATE = 12, 0.15


@dataclass(frozen=True)
class Cases:
    """Each is a point, a rival, and a side of the bend for some neurons."""

    point: Tensor
    rows: Tensor  # the rival's score less the label's
    lead: Tensor  # which that must not reach
    knobs: dict[int, Tensor]  # by layer: slope, β and side (-1, 0 or 1) for each undecided neuron

    def taken(self, i: Tensor) -> "Cases":
        knobs = {layer: values[:, i] for layer, values in self.knobs.items()}
        return Cases(self.point[i], self.rows[i], self.lead[i], knobs)


def proven(cube: Cube, leads: Tensor, most_cases: int) -> Tensor:
    """Whether no rival can gain as much as its lead, from at most so many cases for each point."""
    point, place = (~(cube.rises() < leads)).nonzero(as_tuple=True)
    rows = cube.points.mapped(lambda values: values[point]).rivals(place[:, None])
    cases, used = Cases(point, rows, leads[point, place], {}), torch.zeros_like(leads[:, 0])
    failed = torch.zeros_like(used, dtype=torch.bool)
    while len(cases.point):
        used += cases.point.bincount(minlength=len(used))
        rise, gains = _tuned(cube, cases)
        is_open = ~(rise < cases.lead)
        gain, neuron = torch.cat(list(gains.values()), 1).max(1)
        left = cases.point[is_open].bincount(minlength=len(used))
        failed |= (left > 0) & (used + 2 * left > most_cases)
        failed[cases.point[is_open & ~(gain > 0)]] = True
        kept = (is_open & ~failed[cases.point]).nonzero()[:, 0]
        cases = _split(cube, cases.taken(kept.repeat(2)), neuron[kept].repeat(2))
    return ~failed


def _tuned(cube: Cube, cases: Cases) -> tuple[Tensor, dict[int, Tensor]]:
    """Each case's least bound, and what splitting each neuron promises. The knobs are tuned."""
    points, low, high = cube.points, cube.low[cases.point], cube.high[cases.point]
    regions = {i: region.rows(cases.point) for i, region in cube.regions.items()}
    bends = {i: _bend(region)[:, None] for i, region in regions.items()}
    best, terms = torch.full_like(cases.lead, torch.inf), {}

    def relax(i: int, c: Tensor) -> Tensor:
        region, own = regions[i], regions[i].undecided(c)
        if i not in cases.knobs:
            upper, lower = slope_choices(region)
            cases.knobs[i] = torch.stack([upper.where(own > 0, lower), 0 * upper, 0 * upper])
        slope, beta, side = cases.knobs[i]
        side, size = side.detach(), own.detach().abs().amax(2, keepdim=True)
        b = own * slope.where(side == 0, slope.detach()) + side * beta * size / 2
        with torch.no_grad():
            middle = (region.wedges.near + region.wedges.far) / 2
            t, y = region.wedges.worst(own, b, None, ~(side[:, 0] * (middle - bends[i][:, 0]) < 0))
        terms[i] = own, b, own * y - b * t
        return region.onwards(c, b)

    def bound() -> Tensor:
        nonlocal best
        g = points.carried_back(points.output, cases.rows, relax)
        total = sum((term[2].sum(2) for term in terms.values()), greatest(g, low, high))[:, 0]
        best = best.fmin(total.detach())
        return total.sum()

    bound()
    for _ in descend(bound, list(cases.knobs.values()), STEPS, RATE):
        for i, (slope, beta, _) in cases.knobs.items():
            slope.clamp_(*regions[i].layer.slopes)
            beta.clamp_(min=0)
    bound()
    gains = {}
    for i in cases.knobs:  # the bound's distance from the curve at the bend, and else its width
        (own, b, term), region, bend = terms[i], regions[i], bends[i]
        at_bend = own * _change(region, bend) - b * bend
        gain = (
            term
            - at_bend
            + 0.05 * own.abs() * (region.chord() * bend - _change(region, bend)).abs()
        )
        gain = gain + 1e-9 * own.abs() * region.spread[:, None]
        gains[i] = gain.where(cases.knobs[i][2] == 0, 0).nan_to_num(0)[:, 0]
    return best, gains


def _split(cube: Cube, cases: Cases, neuron: Tensor) -> Cases:
    """The first half of the cases go below the neuron's bend, and the second half above it."""
    side = cases.lead.new_tensor([-1, 1]).repeat_interleave(len(neuron) // 2)[:, None, None]
    for i, knobs in cases.knobs.items():
        region = cube.regions[i].rows(cases.point)
        bend, far = _bend(region)[:, None], region.wedges.far[:, :, None]
        end = far.amax(0).where(side > 0, far.amin(0))
        slope = (_change(region, end) - _change(region, bend)) / (end - bend)
        chosen = neuron[:, None, None] == torch.arange(knobs.shape[3], device=neuron.device)
        knobs[0], knobs[2] = slope.where(chosen, knobs[0]), side.where(chosen, knobs[2])
        neuron = neuron - knobs.shape[3]
    return cases


def _bend(region: Region) -> Tensor:
    """The move t to each neuron's nearest bend, or NaN if its range has none."""
    moves = region.z.new_tensor(region.layer.bends).view(-1, 1, 1) - region.z
    inside = (region.wedges.far.amin(0) < moves) & (moves < region.wedges.far.amax(0))
    moves = moves.where(inside, torch.inf)
    return moves.gather(0, moves.abs().argmin(0, keepdim=True))[0].where(inside.any(0), torch.nan)


def _change(region: Region, t: Tensor) -> Tensor:
    return region.layer(region.z[:, None] + t) - region.layer(region.z[:, None])
