"""The backward bound over an l2 ball, where a layer's neurons cannot all move far at once.

The ellipsoid proves Σ μ t² ≤ τ r² for a layer, with any μ ≥ 0 and τ an eigenvalue. So what
`backward` leaves at that layer is at most τ r² + Σ max (c·y - b·t - μ t²), and each maximum has a
closed form. A neuron that is undecided, but not near its bend, then costs nothing. The idea is
SDP-CROWN's, with the local ellipsoid in place of its global ball.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.certificates.backward import Points, descend
from stablib.certificates.multipliers import signs, top_eigenvalue
from stablib.certificates.sectors import Region

# For each layer, the slopes b / c, and ln(μ / λ): one for all neurons, or over STRIDE for each.
Knobs = dict[int, tuple[Tensor, Tensor]]
RATE, STRIDE = 0.1, 3


@dataclass(frozen=True)
class Rise:
    """Each objective rises by at most `square` r² + `slope` r + `offset` within a radius r."""

    square: Tensor
    slope: Tensor
    offset: Tensor

    def at(self, radius: Tensor) -> Tensor:
        return (self.square * radius + self.slope) * radius + self.offset

    def reaching(self, gaps: Tensor) -> Tensor:
        left = gaps - self.offset
        root = 2 * left / (self.slope + (self.slope**2 + 4 * self.square * left).sqrt())
        return root.where(left > 0, 0).nan_to_num(0, torch.inf)


def rise(
    points: Points,
    regions: dict[int, Region],
    value: int,
    rows: Tensor,
    aim: Tensor,
    knobs: Knobs,
    proven: bool = True,
) -> Rise:
    """Of rows over that value. Knobs that are missing are filled in, to suit the radii `aim`."""
    squares, offsets, zero, aim = [], [], 0 * aim, aim[:, :, None]
    tiny = torch.finfo(aim.dtype).tiny

    def relax(i: int, c: Tensor) -> Tensor:
        region = regions[i]
        assert region.weights is not None
        own, weights = region.undecided(c), region.weights[:, None]
        overlap = region.overlap if value == points.output else None
        stride = 1 if overlap is None else STRIDE
        if i not in knobs:
            freedom = (region.spread[:, None] / weights.sqrt()).nan_to_num(0, 0, 0)
            scale = (own * freedom).norm(dim=2, keepdim=True) / (2 * aim) + tiny
            typical = (own.maximum(-0.3 * own) / (4 * scale * weights)).nan_to_num(0)
            scale = scale if overlap is None else scale.expand_as(own)
            # On the chord itself two maxima tie, and rounding would pick the way to descend.
            knobs[i] = region.chord(typical) * (1 - 1e-7), scale.log() / stride
        b, scale = own * knobs[i][0], (stride * knobs[i][1]).exp()
        with torch.no_grad():  # at a maximum, moving it changes nothing to first order
            t, y = region.wedges.worst(own, b, scale * weights)
        offsets.append((own * y - (b + scale * weights * t) * t).sum(2))
        squares.append(scale[:, :, 0] if overlap is None else _top(overlap, scale.sqrt(), proven))
        return region.onwards(c, b)

    g = points.carried_back(value, rows, relax)
    if points.room is None:
        return Rise(sum(squares, zero), g.norm(dim=2), sum(offsets, zero))
    with torch.no_grad():  # the same bound on the input, with a τ at which u about fills the ball
        low, high = (limit[:, None] for limit in points.room)
        tau = g.norm(dim=2, keepdim=True) / (2 * aim) + tiny
        for _ in range(2):
            tau = tau * (g / (2 * tau)).clamp_(low, high).norm(dim=2, keepdim=True) / aim + tiny
        u = (g / (2 * tau)).clamp_(low, high)
    return Rise(sum(squares, tau[:, :, 0]), zero, sum(offsets, ((g - tau * u) * u).sum(2)))


def tuned_radii(
    points: Points, regions: dict[int, Region], rows: Tensor, gaps: Tensor, aim: Tensor, steps: int
) -> Tensor:
    """Where the bounds on rows over the scores reach these gaps."""
    rough, knobs, at = points.rough, Knobs(), aim.to(points.graph.tuning)
    lighter = {i: region.rows(slice(None), at.dtype) for i, region in regions.items()}

    def loss() -> Tensor:
        nonlocal at
        risen = rise(rough, lighter, rough.output, rows.to(at), at, knobs, proven=False).at(at)
        at = (at * (gaps / risen.detach()) ** 0.7).fmin(2 * aim).to(at)
        return risen.log().sum()

    loss()
    for _ in descend(loss, [knob for pair in knobs.values() for knob in pair], steps, RATE):
        for i, (slopes, _) in knobs.items():
            slopes.clamp_(*regions[i].layer.slopes)
    knobs = {i: (slopes.to(aim), scale.to(aim)) for i, (slopes, scale) in knobs.items()}
    return rise(points, regions, points.output, rows, at.to(aim), knobs).reaching(gaps)


def _top(overlap: Tensor, root: Tensor, proven: bool) -> Tensor:
    """τ for each objective: the top eigenvalue of diag(root) · overlap · diag(root)."""
    if proven:
        scaled = (each[:, :, None] * overlap * each[:, None] for each in root.unbind(1))
        return torch.cat([top_eigenvalue(matrices) for matrices in scaled], 1)

    def times(probes: Tensor) -> Tensor:
        product = (probes * root[:, :, None]).flatten(1, 2) @ overlap
        return product.view(probes.shape) * root[:, :, None]

    with torch.no_grad():  # a few steps of power iteration give a smooth stand-in
        probes = signs(root, 8, root.shape[2]).expand(*root.shape[:2], -1, -1)
        for _ in range(8):
            probes = F.normalize(times(probes), dim=(2, 3), eps=1e-30)  # type: ignore[arg-type]
    return (probes * times(probes)).sum((2, 3))
