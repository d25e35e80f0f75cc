"""The local certificate in l-infinity: CROWN (Zhang et al.), with a range for every neuron.

Interval arithmetic gives each layer's ranges first. Those that meet a bend are then narrowed by
carrying the neuron back to the input, through a line above and one below each earlier activation.
The lines may have any slopes, since each is then moved until it clears the curve.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.sectors import Region, Wedges
from stablib.engine.network.layers import Activation, Layer, on_sizes, without_bias

Lines = tuple[Tensor, Tensor, Tensor, Tensor]  # slope and offset: their mean, and half difference
_Range = tuple[Tensor, Tensor]  # how far each neuron of a value can fall and rise
_RIVALS_AT_ONCE = 64  # these two only limit the memory in use
_CPU_VALUES, _GPU_VALUES = 2**17, 2**24
_OUTWARD = 1 + 1e-13  # on a range's width, or a far end could swallow a near one in rounding


class Proposer(Protocol):
    """Chooses the free parts of a `Crown`."""

    def to_narrow(self, i: int, value: int, spread: Tensor) -> Tensor | None:
        """Return the inputs of activation i to narrow, (points, k), given their sectors' widths."""

    def slopes(self, i: int, region: Region) -> tuple[Tensor, Tensor]:
        """Return those of the line above and the line below, (points, 1, undecided)."""


@dataclass(frozen=True)
class Crown:
    """What holds while each feature moves by an amount between `low` and `high`."""

    points: Points
    low: Tensor
    high: Tensor
    regions: dict[int, Region]
    lines: dict[int, Lines]

    @staticmethod
    def within(points: Points, radius: Tensor, proposer: Proposer) -> "Crown":
        """Find the ranges and lines for a cube of one radius for each point, cut by the box."""
        high = radius[:, None].expand_as(points.values[0])
        low = -high
        if points.room is not None:
            low, high = low.maximum(points.room[0]), high.minimum(points.room[1])
        crown, ranges = Crown(points, low, high, {}, {}), [(low, high)]
        for i, (layer, sources) in enumerate(points.graph.nodes, 1):
            if not isinstance(layer, Activation):
                shapes = [points.shapes[s] for s in sources]
                ranges.append(_intervals(layer, [ranges[s] for s in sources], shapes))
                continue
            (s,), z = sources, points.values[sources[0]]
            index = ask(proposer.to_narrow, i, s, Wedges.of(layer, z, *ranges[s]).sector()[1])
            if index is not None:
                ranges[s] = crown._narrowed(s, index, *ranges[s])
            region = crown.regions[i] = Region.of(layer, z, *ranges[s])
            crown.lines[i] = _lines(region, *ask(proposer.slopes, i, region))
            ranges.append(Wedges.of(layer, z, *ranges[s]).extremes())
        return crown

    def taken(self, rows: Tensor) -> "Crown":
        regions = {i: region.rows(rows) for i, region in self.regions.items()}
        lines = {i: (a[rows], b[rows], c[rows], d[rows]) for i, (a, b, c, d) in self.lines.items()}
        return Crown(self.points.taken(rows), self.low[rows], self.high[rows], regions, lines)

    def rise(self, value: int, rows: Tensor) -> Tensor:
        """Bound how far `rows` (points, objectives, neurons) over that value can rise."""
        offsets = []

        def relax(i: int, c: Tensor) -> Tensor:
            """A positive coefficient takes the line above, and a negative one the line below."""
            (slope, tilt, offset, lift), size = self.lines[i], c.abs()
            offsets.append((c @ offset[:, :, None] + size @ lift[:, :, None])[:, :, 0])
            return (c * slope[:, None]).addcmul_(size, tilt[:, None])

        g = self.points.carried_back(value, rows, relax)
        return sum(offsets, greatest(g, self.low, self.high))

    def rises(self) -> Tensor:
        """Bound how far each rival can gain on the label, (points, rivals)."""
        places = torch.arange(self.points.gaps.shape[1], device=self.low.device)
        parts = places.expand(len(self.low), -1).split(_RIVALS_AT_ONCE, 1)
        return torch.cat([self.rise(self.points.output, self.points.rivals(p)) for p in parts], 1)

    def _narrowed(self, value: int, index: Tensor, low: Tensor, high: Tensor) -> _Range:
        low, high = low.clone(), high.clone()
        widest = max(shape.numel() for shape in self.points.shapes[: value + 1])
        at_once = (_GPU_VALUES if low.is_cuda else _CPU_VALUES) // (len(low) * widest)
        for part in index.split(max(4, at_once), 1):
            rows = low.new_zeros(*part.shape, low.shape[1]).scatter_(2, part[:, :, None], 1)
            up, down = self.rise(value, torch.cat([rows, -rows], 1)).clamp(min=0).chunk(2, 1)
            high.scatter_(1, part, up.fmin(high.gather(1, part)))
            low.scatter_(1, part, (-down).fmax(low.gather(1, part)))
        return low, high


@dataclass(frozen=True)
class CubeProof:
    """A batch of points, with the largest radius that has been proven for each."""

    points: Points
    _radius: Tensor

    @property
    def radius(self) -> Tensor:
        return self._radius.clone()

    def attempt(self, rows: Tensor, radius: Tensor, proposer: Proposer) -> Tensor:
        """Try a radius on these rows. Returns the largest share of a gap that a rival may gain."""
        points, radius = self.points.taken(rows), radius.clone()
        rises = Crown.within(points, radius, proposer).rises()
        holds = (rises < points.gaps).all(1)
        self._radius[rows] = self._radius[rows].fmax(radius.where(holds, 0))
        return (rises / points.gaps).amax(1)


def greatest(g: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the maximum of g·u, (points, objectives), for u between the limits."""
    middle, half = (high + low) / 2, (high - low) / 2 * _OUTWARD
    return (g @ middle[:, :, None] + g.abs() @ half[:, :, None])[:, :, 0]


def line_height(region: Region, sign: int, slopes: Tensor) -> Tensor:
    """Return how far a line must move up (sign 1) or down (sign -1) to clear the curve."""
    return region.excess(torch.full_like(slopes, sign), sign * slopes)


def lines_of(upper: Tensor, lower: Tensor, above: Tensor, below: Tensor) -> Lines:
    """Take the two slopes, and how far one line lies above the point and the other below."""
    return (upper + lower) / 2, (upper - lower) / 2, (above - below) / 2, (above + below) / 2


def _lines(region: Region, upper: Tensor, lower: Tensor) -> Lines:
    upper, lower = (each.clamp(*region.layer.slopes) for each in (upper, lower))
    own = lines_of(upper, lower, line_height(region, 1, upper), line_height(region, -1, lower))
    zero = torch.zeros_like(region.slope)
    slope, tilt, offset, lift = (
        decided.scatter(1, region.index, undecided[:, 0])
        for decided, undecided in zip((region.slope, zero, zero, zero), own, strict=True)
    )
    return slope, tilt, offset, lift


def _intervals(layer: Layer, ranges: list[_Range], shapes: list[torch.Size]) -> _Range:
    """Take ranges through a linear layer. Each keeps 0, the point itself."""
    count = len(ranges[0][0])
    ends = [[e.reshape(-1, *shape) for e in r] for r, shape in zip(ranges, shapes, strict=True)]
    middle = without_bias(layer)(*((a + b) / 2 for a, b in ends)).reshape(count, -1)
    half = on_sizes(layer, *((b - a) / 2 for a, b in ends)).reshape(count, -1) * _OUTWARD
    return (middle - half).clamp(max=0), (middle + half).clamp(min=0)
