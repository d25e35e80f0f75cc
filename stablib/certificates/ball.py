"""The local certificate in l2.

At a trial radius r, the ellipsoid and the backward bound show how far the gaps last if no move is
longer than r. So every trial proves the smaller of the two, and no choice of r can make it unsound.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.certificates.backward import RIVALS, Points
from stablib.certificates.ellipsoid import Generators, Refine, enclose, first_generators
from stablib.certificates.energy import rise, tuned_radii
from stablib.certificates.forecast import PER_SECOND, Forecast, live_widths, work
from stablib.certificates.sectors import Region, Wedges
from stablib.network.graph import Graph, lowered
from stablib.network.inputs import Box, batches
from stablib.network.layers import RELU, Activation, Dense
from stablib.resuming import in_parts

POINT_BUDGET = 50 * PER_SECOND
SEARCH_STEPS, SEARCH_BUDGET = (
    4,
    6 * PER_SECOND,
)  # after which only a trial that missed by half is repeated
QUICK = 0.1 * PER_SECOND  # thorough tuning would take many times as long as a pass this cheap
THOROUGH = 0.5 * PER_SECOND  # about what it takes
REFINING = 5e5  # objectives × undecided neurons ahead of them


def ball_radius(
    graph: Graph,
    x: Tensor,
    labels: Tensor,
    box: Box,
    known: Tensor,
    budget: float = POINT_BUDGET,
    enough: Tensor | None = None,
    brisk: bool = False,
) -> Tensor:
    """Radii for the rows of x, from at most about `budget` work on each.

    The graph is `lowered`, and `known` holds positive radii. Given `enough`, only it is tried.
    `brisk` leaves out the thorough tuning that larger networks would get.
    """
    first = first_generators(lone := Points.of(graph, x[:1], labels[:1]))
    generators = sum(block.shape[1] for block in max(first.values(), key=len))
    size = generators * max(live_widths(graph, lone.shapes)[max(first) :])

    def searched(i: slice) -> Tensor:
        needed = None if enough is None else enough[i]
        points = Points.of(graph, x[i], labels[i], box)
        return _searched(points, first, known[i], budget, needed, brisk)

    return in_parts("certifying", batches(x, 2**20, size), searched, x)


def ball_work(points: Points) -> tuple[float, float]:
    """For one such point: the least work that proves anything, and the work that proves most."""
    nothing = {i: points.values[0].new_zeros(()) for i in points.slopes}
    if work(points.graph, points.shapes, nothing).isinf():
        return math.inf, math.inf
    forecast = Forecast.of(points.rough)
    least, usual = (forecast.cost(forecast.provable() * share).mean() for share in (1e-3, 1.1))
    return float(least), float(usual)


def search_work(usual: float, brisk: bool) -> float:
    """Of a whole search, given that of one pass. Most take two trials, and each is tuned."""
    return 2 * (usual + THOROUGH * (usual > QUICK and not brisk))


def _searched(
    points: Points,
    first: Generators,
    known: Tensor,
    budget: float,
    enough: Tensor | None,
    brisk: bool,
) -> Tensor:
    """From the forecast's radius towards the one that proves exactly itself."""
    forecast, ceiling, allowed = Forecast.of(points.rough), torch.full_like(known, math.inf), None
    everything = {i: known.new_tensor(points.shapes[i].numel()) for i in points.slopes}
    if (most := work(points.graph, points.shapes, everything)) > budget:
        ceiling = forecast.affordable(budget).to(known).fmax(known)
        allowed = {i: 1.2 * count + 50 for i, count in forecast.at(ceiling)[1].items()}
    # A trial that is too large costs little on a shallow network, and everything on a deep one.
    radius = forecast.provable().to(known) / (1 + max(0, len(everything) - 6) / 30)
    radius = radius.where(radius.isfinite() & (radius > 0), 3 * known).minimum(ceiling)
    thorough = not brisk and bool(
        (most > QUICK or points.room) and 2 * (forecast.cost(radius).max() + THOROUGH) < budget
    )
    radius *= (1.25 if points.room else 1.15) if thorough else 1.06 if allowed is None else 1
    best, spent, rows = torch.zeros_like(known), 0.0, torch.arange(len(known), device=known.device)
    if enough is not None:
        rows = rows[(2 * radius).minimum(ceiling) >= enough]
        radius = enough.clone()
    for step in range(SEARCH_STEPS if enough is None else 1):
        spent += float(forecast.cost(radius)[rows].max()) if len(rows) else 0
        if step:
            rows = rows[
                radius[rows]
                > best[rows] * (2 if spent > SEARCH_BUDGET else 1.12 if thorough else 1.25)
            ]
        if len(rows) == 0 or (step and spent > budget):
            break
        part = points.mapped(lambda values: values[rows])  # noqa: B023
        gradients = {i: each[rows].to(known) for i, each in forecast.gradients.items()}
        limits = allowed and {i: count[rows] for i, count in allowed.items()}
        held, proven = _trial(part, first, radius[rows], gradients, limits, thorough)
        best[rows] = best[rows].fmax(held.minimum(proven))
        # The deeper the network, the faster the proven radius falls as the trial grows.
        change = (proven / held).nan_to_num(0).clamp(0.01, 100) ** (
            1 / (1.3 + len(everything) / 10)
        )
        radius[rows] = (held.fmin(radius[rows]) * change).minimum(ceiling[rows])
    return best


def _trial(
    points: Points,
    first: Generators,
    radius: Tensor,
    gradients: dict[int, Tensor],
    allowed: dict[int, Tensor] | None,
    thorough: bool,
) -> tuple[Tensor, Tensor]:
    """The radius that the bounds hold for, and the one at which they reach the nearest gap."""
    refine = _within_the_box(points, radius) if points.room and thorough else None
    found = enclose(points, first, radius, gradients, allowed, refine, overlaps=thorough)
    if found is None:
        return radius, 0 * radius
    radii = points.gaps / points.differences(found.scores).norm(dim=1)
    plain, nearest = radii.nan_to_num(0).topk(
        min(RIVALS if thorough else 5, radii.shape[1]), largest=False
    )
    rows, gaps = points.rivals(nearest), points.gaps.gather(1, nearest)
    aim = (1.3 * plain).fmin(2 * radius[:, None])
    tuned = tuned_radii(points, found.regions, rows, gaps, aim, 40 if thorough else 6)
    return found.radius, radii.scatter(1, nearest, plain.fmax(tuned)).amin(1)


def _within_the_box(points: Points, radius: Tensor) -> Refine:
    """The ellipsoid knows no box, so the backward bound narrows each reach that meets a bend."""

    def refine(i: int, reach: Tensor, regions: dict[int, Region]) -> tuple[Tensor, Tensor]:
        (layer, (value,)), limits = points.graph.nodes[i - 1], torch.cat([reach, reach], 1)
        assert isinstance(layer, Activation)
        z, width = points.values[value], reach.shape[1]
        sides = (0 * reach, reach), (-reach, 0 * reach)
        bent = torch.cat([Wedges.of(layer, z, *side).sector()[1] for side in sides], 1)
        count = int((bent > 0).sum(1).max())
        if 0 < count * (1 + sum(region.index.shape[1] for region in regions.values())) < REFINING:
            for index in bent.topk(count).indices.split(64, 1):
                rows = F.one_hot(index % width, width).to(z)
                rows, aim = (
                    rows.where(index[:, :, None] < width, -rows),
                    radius[:, None].expand_as(index),
                )
                risen = rise(points, regions, value, rows, aim, {}).at(aim).clamp(min=0)
                limits.scatter_(1, index, risen.fmin(limits.gather(1, index)))
        return -limits[:, width:], limits[:, :width]

    return refine


def local_radius(layers: Sequence[Dense], x: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """`ball_radius` for dense layers with ReLU between them."""
    graph = Graph(tuple(part for layer in layers for part in (layer, RELU))[:-1])
    return ball_radius(
        lowered(graph.to(torch.float64)), x.double(), labels, None, known.double()
    ).to(known)


def cost_per_point(layers: Sequence[Dense]) -> float:
    """Roughly the multiplications of one pass through them."""
    return sum(layer.weight.numel() * sum(layer.weight.shape) for layer in layers[1:])
