"""What an activation can do while each neuron's input z moves by t within known limits.

The range of t is cut at 0 and at the activation's bends. On each piece the curve is convex or
concave, so it lies in the wedge between its chord and its tangent at the end nearer to 0.
"""

import functools
import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from stablib.engine.network.gradients import input_gradient
from stablib.engine.network.layers import Activation

_MOST_RATIO = 1e5  # of b to c. It leaves float64 eleven digits, of which a certificate claims nine.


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
        bends = z.new_tensor([-math.inf, *layer.bends, math.inf]).view(-1, 1, 1)
        above, below = bends.clamp(z, z + high), bends.flip(0).clamp(z + low, z)
        near, far = torch.cat([above[:-1], below[:-1]]), torch.cat([above[1:], below[1:]])
        if layer.is_piecewise_linear:
            lowest = highest = derivative(layer, (near + far) / 2)
        else:
            first, last = (derivative(layer, a.nextafter(b)) for a, b in ((near, far), (far, near)))
            chord = ((layer(far) - layer(near)) / (far - near)).nan_to_num_(0)
            chord = chord.clamp(first.minimum(last), first.maximum(last))  # a short one is noisy
            lowest, highest = first.minimum(chord), first.maximum(chord)
        return Wedges(near - z, far - z, layer(near) - layer(z), lowest, highest)

    def sector(self) -> tuple[Tensor, Tensor]:
        """Return (a, s) such that the output changes by a·t + w, with |w| ≤ s|t|.

        Along an edge of a wedge the secant from 0 is monotone, so its extremes lie at the ends.
        A piece's near end is the far end of the one before, or 0, where the secant is the slope.
        """
        length = self.far - self.near
        slopes = torch.stack([self.lowest, self.highest])
        secants = torch.where(self.near == 0, slopes, (self.start + slopes * length) / self.far)
        real = (length != 0) | (length == 0).all(0)
        lowest = torch.where(real, secants, math.inf).amin((0, 1))
        highest = torch.where(real, secants, -math.inf).amax((0, 1))
        return (highest + lowest) / 2, (highest - lowest) / 2

    def extremes(self) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest change of the output."""
        ends = self.start + torch.stack([self.lowest, self.highest]) * (self.far - self.near)
        return ends.amin((0, 1)).clamp(max=0), ends.amax((0, 1)).clamp(min=0)

    def worst(
        self, c: Tensor, b: Tensor, penalty: Tensor | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the t, and the output's change y, that make c·y - b·t - penalty·t² greatest.

        The axes of c and b are point, objective and neuron. `allowed` marks the pieces to try.
        """
        near, far, start, lowest, highest = (part[:, :, None] for part in vars(self).values())
        is_linear = self.lowest is self.highest
        slope = lowest if is_linear else highest.where(c * far > 0, lowest)
        pull = c * slope - b
        if penalty is None:
            t = far.where(pull * far > 0, near)
        else:
            t = (pull / (2 * penalty)).nan_to_num_(0).clamp_(near.minimum(far), near.maximum(far))
        y = torch.addcmul(start, slope, t - near)
        value = c * y - (b if penalty is None else torch.addcmul(b, penalty, t)) * t
        if allowed is not None:
            value.masked_fill_(~allowed[:, :, None], -math.inf)
        best, best_t, best_y = value[0], t[0], y[0]
        for piece in range(1, len(value)):
            better = value[piece] > best
            best = best.maximum(value[piece])
            best_t, best_y = t[piece].where(better, best_t), y[piece].where(better, best_y)
        return best_t, best_y.where(~best.isnan(), math.nan)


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
        """The move t to each undecided neuron's nearest bend, or NaN if its range has none."""
        moves = self.z.new_tensor(self.layer.bends).view(-1, 1, 1) - self.z
        inside = (self.wedges.far.amin(0) < moves) & (moves < self.wedges.far.amax(0))
        moves = moves.where(inside, torch.inf)
        nearest = moves.gather(0, moves.abs().argmin(0, keepdim=True))[0]
        return nearest.where(inside.any(0), torch.nan)

    def chord(self, half: Tensor | float = math.inf) -> Tensor:
        """Return the mean slopes over |t| ≤ half, (points, objectives, undecided)."""
        z, far = self.z[:, None], self.wedges.far[:, :, None]
        low, high = far.amin(0).clamp(min=-half), far.amax(0).clamp(max=half)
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
        wedges = Wedges(*(part[:, points].to(dtype) for part in vars(self.wedges).values()))
        if self.wedges.lowest is self.wedges.highest:
            wedges = replace(wedges, highest=wedges.lowest)
        return replace(self, **parts, wedges=wedges)


def derivative(layer: Activation, z: Tensor) -> Tensor:
    return input_gradient(layer, z)[1]
