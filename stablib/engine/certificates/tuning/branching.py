"""Proposals for a proof by cases: tuned slopes, and neurons to split (α-β-CROWN, Wang et al.).

No choice of slopes beats the convex relaxation, and so neurons are split. A multiplier β ≥ 0 then
carries each case's condition back to the input.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stablib.engine.certificates.core.cases import CaseProof
from stablib.engine.certificates.core.cube import line_height
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.certificates.tuning.adam import adam
from stablib.engine.certificates.tuning.lines import slope_choices

STEPS, RATE = 12, 0.15  # of Adam. They are few, since each case starts from its parent's choices.
_MOST_LEFT = 512  # open cases of a point that are handed on
_ROOMS = 4  # a ReLU's range of slopes is so many times its triangle's height over its width
# A split is worth what the bound gives away at the neuron's bend. These two break ties: by the
# curve's distance from its chord there, and then by the sector's width.
_BY_CHORD, _BY_WIDTH = 0.05, 1e-9
# By layer, the slopes b / c and β: (2, cases, 1, undecided).
_Choices = dict[int, Tensor]


class Left(NamedTuple):
    """The cases of one point that stayed open."""

    point: int
    moves: Tensor  # to the corner of the cube at which each bound is worst
    rivals: Tensor


def branch(proof: CaseProof, most_cases: int) -> list[Left]:
    """Tune and split the proof's open cases, up to so many cases for each point."""
    unproven, crown = [], proof.crown
    used, choices = torch.zeros_like(proof.given_up, dtype=torch.long), _Choices()
    while len(proof.point):
        used += proof.point.bincount(minlength=len(used))
        gains, g = _tuned(proof, choices)
        gain, neuron = gains.max(1)
        left = proof.point[proof.is_open].bincount(minlength=len(used))
        give_up = (left > 0) & (used + 2 * left > most_cases)
        give_up[proof.point[proof.is_open & ~(gain > 0)]] = True
        for point in give_up.nonzero()[:, 0].tolist():
            own = (proof.is_open & (proof.point == point)).nonzero()[:_MOST_LEFT, 0]
            moves = crown.high[point].where(g[own] > 0, crown.low[point])
            unproven.append(Left(point, moves, proof.rows[own, 0].argmax(1)))
        sides = dict(proof.sides)
        parent = proof.split(neuron, give_up)
        for i, side in proof.sides.items():
            choices[i] = choices[i][:, parent]
            is_new = (side != sides[i][parent])[:, None]
            slope = _slope_beyond(proof.regions[i], side) / _unit(proof.regions[i])
            choices[i][0] = slope.where(is_new, choices[i][0])
    return unproven


def _tuned(proof: CaseProof, choices: _Choices) -> tuple[Tensor, Tensor]:
    """Tune the choices. Returns what each split promises, and the bounds' slopes over the input."""
    latest: dict[int, tuple[Tensor, Tensor]] = {}
    units = {i: _unit(region) for i, region in proof.regions.items()}

    def proposer(i: int, c: Tensor) -> Tensor:
        if i not in choices:
            upper, lower = slope_choices(proof.regions[i])
            choices[i] = torch.stack([upper.where(c > 0, lower) / units[i], 0 * upper])
        (slope, beta), side = choices[i] * units[i], proof.sides[i][:, None]
        size = c.detach().abs().amax(2, keepdim=True)  # so that one rate suits β and the slopes
        latest[i] = c, c * slope.where(side == 0, slope.detach()) + side * beta * size / 2
        return latest[i][1]

    proof.attempt(proposer)  # makes up the first choices
    for _ in adam(lambda: proof.attempt(proposer)[0].sum(), list(choices.values()), STEPS, RATE):
        for i, (slope, beta) in choices.items():
            slope.clamp_(*(limit / units[i] for limit in proof.regions[i].layer.slopes))
            beta.clamp_(min=0)
    (_, terms, g), gains = proof.attempt(proposer), []
    for i, region in proof.regions.items():
        (c, b), bend = latest[i], region.bend[:, None]
        at_bend = _change(region, bend)
        gain = terms[i] - (c * at_bend - b * bend)
        gain = gain + _BY_CHORD * c.abs() * (region.chord() * bend - at_bend).abs()
        gain = gain + _BY_WIDTH * c.abs() * region.spread[:, None]
        gains.append(gain[:, 0].where(proof.sides[i] == 0, 0).nan_to_num(0))
    return torch.cat(gains, 1), g


def _unit(region: Region) -> Tensor | float:
    """Return what the slopes are tuned in. A curve needs finer steps than a ReLU does."""
    if region.layer.is_piecewise_linear:
        return 1
    low, high = region.wedges.limits
    chord = region.chord()
    room = line_height(region, 1, chord) + line_height(region, -1, chord)
    return (_ROOMS * room / (high - low)[:, None]).nan_to_num(0, 0, 0).clamp(min=_BY_WIDTH)


def _slope_beyond(region: Region, side: Tensor) -> Tensor:
    """Return the mean slope on that side of each bend."""
    bend, (low, high) = region.bend[:, None], region.wedges.limits
    end = high.where(side > 0, low)[:, None]
    return (_change(region, end) - _change(region, bend)) / (end - bend)


def _change(region: Region, t: Tensor) -> Tensor:
    return region.layer(region.z[:, None] + t) - region.layer(region.z[:, None])
