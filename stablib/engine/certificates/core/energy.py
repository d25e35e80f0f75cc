"""The backward bound over an l2 ball, where a layer's neurons cannot all move far at once.

The ellipsoid proves Σ μ t² ≤ τ r² for a layer, with any μ ≥ 0 and τ an eigenvalue. So what
`backward` leaves at that layer is at most τ r² + Σ max (c·y - b·t - μ t²), and each maximum has a
closed form. A neuron that is undecided, but not near its bend, then costs nothing. The idea is
SDP-CROWN's, with the local ellipsoid in place of its global ball.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.matrices import confirmed_top
from stablib.engine.certificates.core.sectors import Region


class Proposer(Protocol):
    """Chooses the multipliers of `rise_of`. The axes are point, objective and undecided neuron."""

    def at_layer(self, i: int, region: Region, c: Tensor) -> tuple[Tensor, Tensor]:
        """Return b, and μ over the region's `weights`: for each neuron, or one for all."""

    def at_input(self, g: Tensor, room: tuple[Tensor, Tensor]) -> Tensor:
        """Return the multiplier ν of ‖u‖² ≤ r² for each objective g·u, (points, objectives, 1)."""

    def top_eigenvalue(self, gram: Tensor) -> Tensor:
        """Guess it for each point's matrix."""


@dataclass(frozen=True)
class Rise:
    """Each objective rises by at most `square` r² + `slope` r + `offset` within a radius r.

    That holds inside the box, up to the radius for which the regions were found. The axes are
    point and objective.
    """

    square: Tensor
    slope: Tensor
    offset: Tensor

    def at(self, radius: Tensor) -> Tensor:
        return (self.square * radius + self.slope) * radius + self.offset

    def reaching(self, gaps: Tensor) -> Tensor:
        """Return the radius at which the bound meets each gap, or 0 if it starts above."""
        left = gaps - self.offset
        root = 2 * left / (self.slope + (self.slope**2 + 4 * self.square * left).sqrt())
        return root.where(left > 0, 0).nan_to_num(0, torch.inf)


def rise_of(
    points: Points,
    regions: dict[int, Region],
    value: int,
    rows: Tensor,
    proposer: Proposer,
    *,
    unchecked_top: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Rise:
    """Bound how far `rows` (points, objectives, neurons) over one value of the graph can rise.

    Tuning passes `unchecked_top`, a smooth stand-in for τ. The result is then no bound.
    """
    squares, offsets, zero = [], [], rows.new_zeros(rows.shape[:2])

    def relax(i: int, c: Tensor) -> Tensor:
        region = regions[i]
        assert region.weights is not None
        own = region.undecided(c)
        b, scale = ask(proposer.at_layer, i, region, own)
        b, scale = region.moderated(own, b), scale.clamp(min=0).abs()  # -0 would flip a quotient
        penalty = scale * region.weights[:, None]
        with torch.no_grad():  # at a maximum, moving it changes nothing to first order
            t, y = region.wedges.worst(own, b, penalty)
        offsets.append((own * y - (b + penalty * t) * t).sum(2))
        if region.overlap is None or scale.shape[2] == 1:
            squares.append(scale.amax(2))  # since Σ λ t² ≤ r²
        elif unchecked_top:
            squares.append(unchecked_top(region.overlap, scale.sqrt()))
        else:
            squares.append(_top(region.overlap, scale.sqrt(), proposer))
        return region.onwards(c, b)

    g = points.carried_back(value, rows, relax)
    if points.room is None:
        return Rise(sum(squares, zero), g.norm(dim=2), sum(offsets, zero))
    # In a box, g·u is at most ν r² + max (g·u - ν u²), feature by feature.
    with torch.no_grad():
        low, high = (limit[:, None] for limit in points.room)
        nu = ask(proposer.at_input, g, (low, high)).amax(2, keepdim=True)
        nu = nu.clamp(min=torch.finfo(g.dtype).tiny)
        u = (g / (2 * nu)).clamp_(low, high)
    return Rise(sum(squares, nu[:, :, 0]), zero, sum(offsets, ((g - nu * u) * u).sum(2)))


def _top(overlap: Tensor, roots: Tensor, proposer: Proposer) -> Tensor:
    """Return τ for each objective: the top eigenvalue of diag(root) · overlap · diag(root)."""
    scaled = (root[:, :, None] * overlap * root[:, None] for root in roots.unbind(1))
    return torch.cat([confirmed_top(g, ask(proposer.top_eigenvalue, g)) for g in scaled], 1)
