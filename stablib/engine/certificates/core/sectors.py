"""What an activation can do while each neuron's input z moves by t within known limits.

The range of t is cut at 0 and at the activation's bends, and a curved one at some further knots. On
each piece the curve is convex or concave, so it lies between its chord and the tangent at either
end. That makes a wedge from each end, and the two meet where the tangents cross. Any other knots,
or another place to meet, would be sound too.
"""

import functools
import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from stablib.engine.certificates.core.curves import derivative, summit
from stablib.engine.network.layers import Activation

_MOST_RATIO = 1e5  # of b to c. It leaves float64 eleven digits, of which a certificate claims nine.
_PARTS = 8  # of a curved activation's range
_NEAREST = 1e-12  # share of a range, within which a secant is noise, and the slope stands in for it
_LONGEST = 1e4  # piece that gets a wedge from its far end, or rounding there could matter near 0


@dataclass(frozen=True)
class Wedges:
    """For t from `near` to `far`, the output changes by `start` + slope × (t - near).

    The slope lies between `lowest` and `highest`. The axes are piece, point and neuron.
    """

    near: Tensor
    far: Tensor
    start: Tensor
    lowest: Tensor
    highest: Tensor

    @staticmethod
    def of(layer: Activation, z: Tensor, low: Tensor, high: Tensor) -> "Wedges":
        """Cut the moves from `low` ≤ 0 to `high` ≥ 0 of the inputs z, all (points, neurons)."""
        if layer.is_piecewise_linear:
            bends = z.new_tensor([-math.inf, *layer.bends, math.inf]).view(-1, 1, 1)
            above, below = bends.clamp(z, z + high), bends.flip(0).clamp(z + low, z)
            near, far = torch.cat([above[:-1], below[:-1]]), torch.cat([above[1:], below[1:]])
            slope = derivative(layer, (near + far) / 2)
            return Wedges(near - z, far - z, layer(near) - layer(z), slope, slope)
        knots = _knots(layer, z, z + low, z + high)
        is_above = knots[:-1] >= z
        near, far = knots[:-1].where(is_above, knots[1:]), knots[1:].where(is_above, knots[:-1])
        ends = torch.stack([near, far])
        values, tangents = layer(ends), derivative(layer, ends.nextafter(ends.flip(0)))
        chord = ((values[1] - values[0]) / (far - near)).nan_to_num_(0)
        chord = chord.clamp(*tangents.aminmax(dim=0))  # a short one is noisy
        share = ((tangents[1] - chord) / (tangents[1] - tangents[0])).nan_to_num_(1)
        meeting = near.lerp(far, share.clamp_(0.001, 1)).where((far - near).abs() < _LONGEST, far)
        parts = ends - z, (meeting - z).expand_as(ends), values - layer(z)
        slopes = tangents.minimum(chord), tangents.maximum(chord)
        return Wedges(*(part.flatten(0, 1) for part in (*parts, *slopes)))

    @functools.cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest t, (points, neurons)."""
        return self.near.minimum(self.far).amin(0), self.near.maximum(self.far).amax(0)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.near, self.far, self.start, self.lowest, self.highest

    def corners(self) -> tuple[Tensor, Tensor]:
        """Return the t and the output's change at each wedge's three corners, on a first axis."""
        length = self.far - self.near
        ends = (torch.addcmul(self.start, slope, length) for slope in (self.lowest, self.highest))
        return torch.cat([self.near, self.far, self.far]), torch.cat([self.start, *ends])

    def sector(self) -> tuple[Tensor, Tensor]:
        """Return (a, s) such that the output changes by a·t + w, with |w| ≤ s|t|.

        Along an edge of a wedge the secant from 0 is monotone, so its extremes lie at corners. A
        secant is a mean of slopes, which keeps a noisy one in check.
        """
        is_real = (self.far != self.near) | (self.far == self.near).all(0)
        least = self.lowest.where(is_real, math.inf).amin(0)
        most = self.highest.where(is_real, -math.inf).amax(0)
        t, y = self.corners()
        is_beyond = (self.near != 0).repeat(3, 1, 1) & (t.abs() > _NEAREST * t.abs().amax(0))
        secants = (y / t).where(is_beyond, torch.cat([self.lowest, self.lowest, self.highest]))
        is_real = is_real.repeat(3, 1, 1)
        lowest = secants.where(is_real, math.inf).amin(0).clamp(least, most)
        highest = secants.where(is_real, -math.inf).amax(0).clamp(least, most)
        return (highest + lowest) / 2, (highest - lowest) / 2

    def extremes(self) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest change of the output."""
        changes = self.corners()[1]
        return changes.amin(0).clamp(max=0), changes.amax(0).clamp(min=0)

    def worst(
        self, c: Tensor, b: Tensor, penalty: Tensor | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the t, and the output's change y, that make c·y - b·t - penalty·t² greatest.

        The axes of c and b are point, objective and neuron. `allowed` marks the pieces to try.
        """
        near, far, start, lowest, highest = (part[:, :, None] for part in self.parts)
        is_linear = self.lowest is self.highest
        slope = lowest if is_linear else highest.where(c * (far - near) > 0, lowest)
        pull = c * slope - b
        if penalty is None:
            t = far.where(pull * (far - near) > 0, near)
        else:
            t = (pull / (2 * penalty)).nan_to_num_(0).clamp_(near.minimum(far), near.maximum(far))
        y = torch.addcmul(start, slope, t - near)
        value = c * y - (b if penalty is None else torch.addcmul(b, penalty, t)) * t
        if allowed is not None:
            value.masked_fill_(~allowed[:, :, None], -math.inf)
        best, piece = value.max(0, keepdim=True)
        return t.gather(0, piece)[0], y.gather(0, piece).where(~best.isnan(), math.nan)[0]


@dataclass(frozen=True)
class Region:
    """One layer of activations around each point. Only its undecided neurons are not linear."""

    layer: Activation
    slope: Tensor  # a of every neuron's sector
    index: Tensor  # the undecided neurons, and others to give every point the same number
    spread: Tensor  # s of their sectors
    z: Tensor  # their inputs
    wedges: Wedges
    weights: Tensor | None = None  # if it is known that Σ weight · t² ≤ r² over them
    overlap: Tensor | None = None  # and then, if it was kept, VᵀV for these weights

    @staticmethod
    def of(layer: Activation, z: Tensor, low: Tensor, high: Tensor) -> "Region":
        """Find the sectors for moves from `low` to `high` of the inputs z, (points, neurons)."""
        slope, spread = Wedges.of(layer, z, low, high).sector()
        count = max(1, int((spread != 0).sum(1).max()))
        spread, index = spread.topk(count, sorted=False)
        z, low, high = (part.gather(1, index) for part in (z, low, high))
        return Region(layer, slope, index, spread, z, Wedges.of(layer, z, low, high))

    @functools.cached_property
    def bend(self) -> Tensor:
        """The move t at which to split each undecided neuron: its nearest bend.

        In a range without one it is halfway along a curve, and NaN on a straight line.
        """
        moves = self.z.new_tensor(self.layer.bends).view(-1, 1, 1) - self.z
        low, high = self.wedges.limits
        inside = (low < moves) & (moves < high)
        moves = moves.where(inside, torch.inf)
        nearest = moves.gather(0, moves.abs().argmin(0, keepdim=True))[0]
        otherwise = torch.nan if self.layer.is_piecewise_linear else (low + high) / 2
        return nearest.where(inside.any(0), otherwise)

    def excess(self, c: Tensor, b: Tensor, sides: Tensor | None = None) -> Tensor:
        """Bound c·y - b·t for each undecided neuron. c and b are (points, objectives, undecided).

        `sides` keeps a neuron below its `bend` with -1, and above it with 1. At a maximum, moving
        it changes nothing to first order, so no gradient goes through the search for it.
        """
        if self.layer.is_piecewise_linear:
            with torch.no_grad():
                middle = (self.wedges.near + self.wedges.far) / 2
                allowed = None if sides is None else ~(sides * (middle - self.bend) < 0)
                t, y = self.wedges.worst(c, b, allowed=allowed)
            return c * y - b * t
        low, high = self.wedges.limits
        if sides is not None:
            low, high = self.bend.where(sides > 0, low), self.bend.where(sides < 0, high)
        z = self.z[:, None]
        at, beyond = summit(self.layer, z + low[:, None], z + high[:, None], c, b)
        return c * (self.layer(at) - self.layer(z)) - b * (at - z) + beyond

    def chord(self, half: Tensor | float = math.inf) -> Tensor:
        """Return the mean slopes over |t| ≤ half, (points, objectives, undecided)."""
        z, low, high = (part[:, None] for part in (self.z, *self.wedges.limits))
        low, high = low.clamp(min=-half), high.clamp(max=half)
        slopes = (self.layer(z + high) - self.layer(z + low)) / (high - low)
        return slopes.clamp(*self.layer.slopes).where(high > low, derivative(self.layer, z))

    def undecided(self, c: Tensor) -> Tensor:
        """Pick the undecided neurons from c, (points, objectives, neurons)."""
        return c.gather(2, self.index[:, None].expand(-1, c.shape[1], -1))

    def moderated(self, c: Tensor, b: Tensor) -> Tensor:
        """Give a proposed b the shape of c, and a size at which it cannot drown c in rounding."""
        most = _MOST_RATIO * c.detach().abs().amax(2, keepdim=True)
        return b.expand_as(c).clamp(-most, most)

    def onwards(self, c: Tensor, b: Tensor) -> Tensor:
        """Return the coefficients of every neuron's input, given those of the undecided."""
        return (c * self.slope[:, None]).scatter_(2, self.index[:, None].expand_as(b), b)

    def rows(self, points: Tensor | slice, dtype: torch.dtype | None = None) -> "Region":
        """Return the region of some of the points, in another type if one is given."""
        given = {item.name: getattr(self, item.name) for item in fields(self)}
        parts: dict[str, Any] = {k: v[points] for k, v in given.items() if isinstance(v, Tensor)}
        parts = {k: v.to(dtype) if v.is_floating_point() else v for k, v in parts.items()}
        wedges = Wedges(*(part[:, points].to(dtype) for part in self.wedges.parts))
        if self.wedges.lowest is self.wedges.highest:
            wedges = replace(wedges, highest=wedges.lowest)
        return replace(self, **parts, wedges=wedges)


def _knots(layer: Activation, z: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return rising cuts of the inputs' range. They crowd around 0, where the curves turn most."""
    cuts = [low, z, high, *(low.clamp(min=bend).minimum(high) for bend in layer.bends)]
    shares = torch.arange(1, _PARTS, device=z.device).to(z).view(-1, 1, 1) / _PARTS
    cuts += low.asinh().lerp(high.asinh(), shares).sinh().clamp(low, high)
    return torch.stack(cuts).sort(0).values
