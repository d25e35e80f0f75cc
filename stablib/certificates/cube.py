"""The local certificate in l-infinity: CROWN (Zhang et al.), with a range for every neuron.

Interval arithmetic gives each layer's ranges first. Those that meet a bend are then narrowed by
carrying the neuron back to the input, through a line above and one below each earlier activation.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.certificates.backward import Points
from stablib.certificates.forecast import per_row
from stablib.certificates.sectors import Region, Wedges, derivative
from stablib.network.layers import Activation, Conv, Dense, on_sizes, without_bias

SEARCH_STEPS = 8
Lines = tuple[Tensor, Tensor, Tensor, Tensor]  # slope and offset: their mean, and half difference


@dataclass(frozen=True)
class Cube:
    """What holds while each feature moves by an amount between `low` and `high`."""

    points: Points
    low: Tensor
    high: Tensor
    regions: dict[int, Region]
    lines: dict[int, Lines]

    @staticmethod
    def of(points: Points, radius: Tensor, budget: float = math.inf) -> "Cube":
        """Once `budget` work on a point is spent, the later layers keep their intervals."""
        high = radius[:, None].expand_as(points.values[0])
        low, high = (-high, high) if points.room is None else _clipped(high, *points.room)
        cube, ranges = Cube(points, low, high, {}, {}), [(low, high)]
        costs, mixed = row_costs(points), 0
        for i, (layer, sources) in enumerate(points.graph.nodes, 1):
            if isinstance(layer, Activation):
                (s,), z = sources, points.values[sources[0]]
                spread = Wedges.of(layer, z, *ranges[s]).sector()[1]
                cost = 2 * costs[s] * (count := int((spread != 0).sum(1).max()))
                if count and (cube.regions or mixed > 1) and cost <= budget:
                    ranges[s] = cube._narrowed(s, spread.topk(count).indices, *ranges[s])
                    budget -= cost
                cube.regions[i] = Region.of(layer, z, *ranges[s])
                cube.lines[i] = _lines(cube.regions[i])
                ranges.append(Wedges.of(layer, z, *ranges[s]).extremes())
            else:
                mixed += isinstance(layer, Dense | Conv)
                ends = [[end.reshape(-1, *points.shapes[s]) for end in ranges[s]] for s in sources]
                middle = without_bias(layer)(*((a + b) / 2 for a, b in ends)).reshape(len(low), -1)
                half = on_sizes(layer, *((b - a) / 2 for a, b in ends)).reshape(len(low), -1)
                ranges.append(((middle - half).clamp(max=0), (middle + half).clamp(min=0)))
        return cube

    def rise(self, value: int, rows: Tensor) -> Tensor:
        """How far rows over that value can rise."""
        offsets = []

        def relax(i: int, c: Tensor) -> Tensor:
            (slope, tilt, offset, lift), size = self.lines[i], c.abs()
            offsets.append((c @ offset[:, :, None] + size @ lift[:, :, None])[:, :, 0])
            return size.mul_(tilt[:, None]).addcmul_(c, slope[:, None])

        g = self.points.carried_back(value, rows, relax)
        return sum(offsets, greatest(g, self.low, self.high))

    def rises(self) -> Tensor:
        """How far each rival can gain on the label."""
        places = torch.arange(self.points.gaps.shape[1], device=self.low.device)
        parts = (self.points.rivals(part.expand(len(self.low), -1)) for part in places.split(64))
        return torch.cat([self.rise(self.points.output, rows) for rows in parts], 1)

    def _narrowed(
        self, value: int, index: Tensor, low: Tensor, high: Tensor
    ) -> tuple[Tensor, Tensor]:
        low, high = low.clone(), high.clone()
        widest = max(shape.numel() for shape in self.points.shapes[: value + 1])
        for part in index.split(max(4, 2 ** (24 if low.is_cuda else 17) // (len(low) * widest)), 1):
            rows = low.new_zeros(*part.shape, low.shape[1]).scatter_(2, part[:, :, None], 1)
            up, down = self.rise(value, torch.cat([rows, -rows], 1)).clamp(min=0).chunk(2, 1)
            high.scatter_(1, part, up.minimum(high.gather(1, part)))
            low.scatter_(1, part, (-down).maximum(low.gather(1, part)))
        return low, high


def greatest(g: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Of g·u, for u between the limits."""
    return (g @ (high + low)[:, :, None] + g.abs() @ (high - low)[:, :, None])[:, :, 0] / 2


def cube_radius(points: Points, known: Tensor) -> Tensor:
    """Secant steps in logarithms. Only a radius at which the bound was below every gap counts."""
    at, rate = known.log() + math.log(1.5), torch.ones_like(known)
    below, above = known.log(), torch.full_like(known, math.inf)
    excess, rows = torch.zeros_like(known), torch.arange(len(known), device=known.device)
    moved = torch.full_like(known, math.nan)
    for step in range(SEARCH_STEPS):
        part = points.mapped(lambda values: values[rows])  # noqa: B023
        ratio = (Cube.of(part, at[rows].exp()).rises() / part.gaps).amax(1).clamp(min=0)
        before, excess = excess, excess.index_put((rows,), ratio.log().nan_to_num(9).clamp(-3, 9))
        holds = torch.zeros_like(known, dtype=torch.bool).index_put_((rows,), ratio < 1)
        below, above = at.where(holds, below), at.where(excess >= 0, above)
        rate = ((excess - before) / moved).nan_to_num(1).clamp(0.5, 20)
        # The second trial is exact for a linear model. Later ones aim short, so as to count.
        following = at - (excess + (3e-3 if step else 1e-7)) / rate
        is_done = (
            (holds & (excess > -0.01)) | (above - below < 0.01) | (following < known.log() - 0.2)
        )
        following = following.where((below < following) & (following < above), (below + above) / 2)
        rows = rows[~is_done[rows]]
        moved = torch.zeros_like(at).index_put_((rows,), (following - at)[rows].clamp(max=3))
        at = at + moved
        if len(rows) == 0:
            break
    return below.exp()


def cube_work(points: Points) -> float:
    """Of one `Cube` for one point, if every neuron has to be narrowed."""
    costs, layers = row_costs(points), list(points.activations())
    return sum(2 * costs[s] * points.shapes[s].numel() for _, _, s in layers[1:]) + 20 * costs[-1]


def row_costs(points: Points) -> list[float]:
    costs = [50.0 * points.shapes[0].numel()]
    for layer, shape in zip(points.graph.layers, points.shapes[1:], strict=True):
        costs.append(costs[-1] + per_row(layer, shape))
    return costs


def _clipped(radius: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    return low.maximum(-radius), high.minimum(radius)


def slope_choices(region: Region) -> tuple[Tensor, Tensor]:
    """For the line above and the one below: the chord or the middle's tangent, if closer."""
    middle = (region.wedges.far.amin(0) + region.wedges.far.amax(0)) / 2
    tangent = derivative(region.layer, region.z + middle)[:, None]
    slopes = torch.cat([region.chord(), tangent], 1)
    chosen = []
    for sign in (1, -1):
        heights = _offsets(region, sign, slopes) + sign * slopes * middle[:, None]
        chosen.append(slopes[:, :1].where(heights[:, :1] <= heights[:, 1:], tangent))
    return chosen[0], chosen[1]


def _offsets(region: Region, sign: int, slopes: Tensor) -> Tensor:
    t, y = region.wedges.worst(torch.full_like(slopes, sign), sign * slopes)
    return sign * (y - slopes * t)


def _lines(region: Region) -> Lines:
    upper, lower = slope_choices(region)
    above, below = _offsets(region, 1, upper), _offsets(region, -1, lower)
    zero = torch.zeros_like(region.slope)
    halves = upper + lower, upper - lower, above - below, above + below
    a, b, c, d = (
        base.scatter(1, region.index, half[:, 0] / 2)
        for base, half in zip((region.slope, zero, zero, zero), halves, strict=True)
    )
    return a, b, c, d
