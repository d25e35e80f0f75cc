"""Proposals for a proof by cases: tuned slopes, and neurons to split (α-β-CROWN, Wang et al.).

No choice of slopes beats the convex relaxation, and so neurons are split. A multiplier β ≥ 0 then
carries each case's condition back to the input.
"""

import torch
from torch import Tensor

from stablib.engine.certificates.core.cases import CaseProof
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.certificates.tuning.adam import adam
from stablib.engine.certificates.tuning.cube import slope_choices

STEPS, RATE = 12, 0.15  # of Adam. They are few, since each case starts from its parent's choices.
# A split is worth what the bound gives away at the neuron's bend. These two break ties: by the
# curve's distance from its chord there, and then by the sector's width.
_BY_CHORD, _BY_WIDTH = 0.05, 1e-9
# By layer, the slopes b / c and β: (2, cases, 1, undecided).
_Choices = dict[int, Tensor]


def branch(proof: CaseProof, most_cases: int) -> None:
    """Tune and split the proof's open cases, up to so many cases for each point."""
    used, choices = torch.zeros_like(proof.given_up, dtype=torch.long), _Choices()
    while len(proof.point):
        used += proof.point.bincount(minlength=len(used))
        gain, neuron = _tuned(proof, choices).max(1)
        left = proof.point[proof.is_open].bincount(minlength=len(used))
        give_up = (left > 0) & (used + 2 * left > most_cases)
        give_up[proof.point[proof.is_open & ~(gain > 0)]] = True
        sides = dict(proof.sides)
        parent = proof.split(neuron, give_up)
        for i, side in proof.sides.items():
            choices[i] = choices[i][:, parent]
            is_new = (side != sides[i][parent])[:, None]
            choices[i][0] = _slope_beyond(proof.regions[i], side).where(is_new, choices[i][0])


def _tuned(proof: CaseProof, choices: _Choices) -> Tensor:
    """Tune the choices. Returns what splitting each neuron promises, (cases, all undecided)."""
    latest: dict[int, tuple[Tensor, Tensor]] = {}

    def proposer(i: int, c: Tensor) -> Tensor:
        if i not in choices:
            upper, lower = slope_choices(proof.regions[i])
            choices[i] = torch.stack([upper.where(c > 0, lower), 0 * upper])
        (slope, beta), side = choices[i], proof.sides[i][:, None]
        size = c.detach().abs().amax(2, keepdim=True)  # so that one rate suits β and the slopes
        latest[i] = c, c * slope.where(side == 0, slope.detach()) + side * beta * size / 2
        return latest[i][1]

    proof.attempt(proposer)  # makes up the first choices
    for _ in adam(lambda: proof.attempt(proposer)[0].sum(), list(choices.values()), STEPS, RATE):
        for i, (slope, beta) in choices.items():
            slope.clamp_(*proof.regions[i].layer.slopes)
            beta.clamp_(min=0)
    terms, gains = proof.attempt(proposer)[1], []
    for i, region in proof.regions.items():
        (c, b), bend = latest[i], region.bend[:, None]
        at_bend = _change(region, bend)
        gain = terms[i] - (c * at_bend - b * bend)
        gain = gain + _BY_CHORD * c.abs() * (region.chord() * bend - at_bend).abs()
        gain = gain + _BY_WIDTH * c.abs() * region.spread[:, None]
        gains.append(gain[:, 0].where(proof.sides[i] == 0, 0).nan_to_num(0))
    return torch.cat(gains, 1)


def _slope_beyond(region: Region, side: Tensor) -> Tensor:
    """Return the mean slope on that side of each bend."""
    bend, far = region.bend[:, None], region.wedges.far[:, :, None]
    end = far.amax(0).where(side[:, None] > 0, far.amin(0))
    return (_change(region, end) - _change(region, bend)) / (end - bend)


def _change(region: Region, t: Tensor) -> Tensor:
    return region.layer(region.z[:, None] + t) - region.layer(region.z[:, None])
