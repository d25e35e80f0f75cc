"""The semidefinite bound for ReLUs (Raghunathan et al.), which weighs all layers at once.

Write an undecided neuron's input as P - N, where P is its output. Within its range [-L, U],

    P N = 0,    P (U - P) ≥ 0,    N (L - N) ≥ 0,    P ≥ 0,    N ≥ 0.

Add these to the objective, each times a multiplier, and do the same with the limits on the move u.
On the network that only raises it. Now let every P vary freely. The sum is a quadratic, so
if it is concave its maximum is a bound, and the value and gradient at any one point limit that.

Completing the square in P leaves μ t² - κ w² as a neuron's quadratic part, where its input moves by
t and its output by a·t + w. So the sum is concave if Σ μ t² < Σ κ u² + Σ κ w², with a κ for each
feature too. `ellipsoid` checks just such an inequality, a layer at a time.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stablib.engine.certificates.core import ellipsoid
from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.energy import Rise
from stablib.engine.certificates.core.generators import Blocks, feature_generators
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.network.layers import RELU, without_bias
from stablib.engine.schedule import check_time

MARGIN = 0.005  # by which that inequality must hold. It is the least curvature of the sum.
_ROUNDING = 1e-12  # of the size of each term, so that large multipliers cannot hide an error


class Multipliers(NamedTuple):
    """None is negative. The axes are point, objective, and undecided neuron or feature.

    Only the last two differ between objectives, so one check of concavity serves them all.
    """

    ball: Tensor  # of ‖u‖² ≤ r², (points, 1, 1)
    box: Tensor  # of (u - low)(high - u) ≥ 0
    product: Tensor  # of P N = 0
    above: Tensor  # of P (U - P) ≥ 0
    below: Tensor  # of N (L - N) ≥ 0
    positive: Tensor  # of P ≥ 0
    negative: Tensor  # of N ≥ 0


class Square(NamedTuple):
    """The completed square. `scale` is 1 / √κ, for the features and then the neurons."""

    slope: Tensor  # a
    gain: Tensor  # μ, or more
    scale: Tensor


@dataclass(frozen=True)
class Relaxation:
    """The network around some points, with the undecided neurons of all layers in one row.

    The regions hold for moves u within `room`, if there is one, and within some ball.
    """

    points: Points
    regions: dict[int, Region]
    room: tuple[Tensor, Tensor] | None

    @functools.cached_property
    def neurons(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each one's input, U, L, and whether it really is undecided: all (points, 1, neurons)."""
        assert all(region.layer == RELU for region in self.regions.values())
        layers = [
            (r.z, r.z + r.wedges.limits[1], -r.z - r.wedges.limits[0], r.spread != 0)
            for r in self.regions.values()
        ]
        z, top, bottom, undecided = (torch.cat(t, 1)[:, None] for t in zip(*layers, strict=True))
        return z, top.clamp(min=0), bottom.clamp(min=0), undecided

    def taken(self, rows: Tensor) -> "Relaxation":
        regions = {i: region.rows(rows) for i, region in self.regions.items()}
        room = self.room and (self.room[0][rows], self.room[1][rows])
        return replace(self, points=self.points.taken(rows), regions=regions, room=room)

    def by_layer(self, values: Tensor) -> dict[int, Tensor]:
        sizes = [region.index.shape[1] for region in self.regions.values()]
        return dict(zip(self.regions, values.split(sizes, -1), strict=True))

    def square(self, m: Multipliers) -> Square:
        undecided, kappa = self.neurons[3], m.product + m.above + m.below
        fixed = torch.cat([r.slope.gather(1, r.index) for r in self.regions.values()], 1)
        slope = ((m.product / 2 + m.below) / kappa).where(undecided, fixed[:, None])
        gain = (kappa * slope**2 - m.below).clamp(min=0) + _ROUNDING * kappa
        scale = torch.cat([(m.ball + m.box).rsqrt(), kappa.rsqrt().where(undecided, 0)], 2)
        return Square(slope, gain.where(undecided, 0), scale)

    def within_room(self, square: Square, at: Tensor) -> Tensor:
        """Return the nearest `at` whose u lies within the room."""
        if not self.room:
            return at
        features = self.room[0].shape[1]
        low, high = (limit[:, None] / square.scale[:, :, :features] for limit in self.room)
        return torch.cat([at[:, :, :features].clamp(low, high), at[:, :, features:]], 2)

    def moves(self, square: Square, at: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return u, and the changes of the neurons' inputs, their outputs, and the scores.

        `at` holds u and then w, each times √κ: (points, objectives, features + neurons).
        """
        shapes, features = self.points.shapes, self.points.shapes[0].numel()
        u, w = (at * square.scale).tensor_split([features], 2)
        slopes, own = self.by_layer(square.slope), self.by_layer(w)
        values, inputs, outputs = [u], [], []
        for i, (layer, sources) in enumerate(self.points.graph.nodes, 1):
            check_time()
            if region := self.regions.get(i):
                inputs.append(region.undecided(values[sources[0]]))
                outputs.append(torch.addcmul(own[i], slopes[i], inputs[-1]))
                values.append(region.onwards(values[sources[0]], outputs[-1]))
            else:
                given = (values[s].reshape(-1, *shapes[s]) for s in sources)
                values.append(without_bias(layer)(*given).reshape(*at.shape[:2], -1))
        return u, torch.cat(inputs, 2), torch.cat(outputs, 2), values[-1]

    def terms(
        self, m: Multipliers, u: Tensor, t: Tensor, y: Tensor, one: Tensor | float = 1.0
    ) -> Tensor:
        """Return what each feature and neuron adds to the objective, but for the ball's r².

        Where `one` is 0, only the quadratic part is left. Tuning uses that.
        """
        z, top, bottom, undecided = self.neurons
        p, n = one * z.relu() + y, one * (-z).relu() + y - t
        by_neuron = p * (m.above * (one * top - p) + one * m.positive - m.product * n)
        by_neuron = by_neuron + n * (m.below * (one * bottom - n) + one * m.negative)
        by_feature = -m.ball * u**2
        if self.room:
            low, high = (one * limit[:, None] for limit in self.room)
            by_feature = by_feature + m.box * (u - low) * (high - u)
        return torch.cat([by_feature, by_neuron * undecided], 2)


class Proposer(Protocol):
    def next_rivals(self, reached: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return some points and, for each, the places of rivals to bound together; or None."""

    def choose(self, relaxation: Relaxation, rows: Tensor) -> tuple[Multipliers, Tensor]:
        """Return multipliers for these objectives, and an `at` near the maximum of each."""


def tightened(
    relaxation: Relaxation, leads: Tensor, reached: Tensor, proposer: Proposer
) -> Iterator[Tensor]:
    """Raise, again and again, the l2 radii up to which no rival can gain its lead.

    Both are (points, rivals). A radius is infinite where the room alone is enough.
    """
    while chosen := ask(proposer.next_rivals, reached):
        index, places = (each.clone() for each in chosen)
        part = relaxation.taken(index)
        gaps = leads[index[:, None], places]
        rows = part.points.rivals(places) / gaps[:, :, None]
        rise = rise_of(part, rows, *ask(proposer.choose, part, rows), useful=1)
        found = rise.reaching(torch.ones_like(gaps)).where(gaps > 0, 0)
        entries = index[:, None], places
        reached = reached.index_put(entries, found.fmax(reached[entries]))
        yield reached


def rise_of(
    relaxation: Relaxation,
    rows: Tensor,
    proposal: Multipliers,
    at: Tensor,
    *,
    useful: float = math.inf,
) -> Rise:
    """Bound how far `rows` (points, objectives, classes) over the scores can rise.

    If no bound could be under `useful`, the costly check is spared and all are infinite.
    """
    m = Multipliers(*(each.to(rows).clamp(min=0).abs() for each in proposal))
    if not relaxation.room:
        m = m._replace(box=torch.zeros_like(m.box))
    square = relaxation.square(m)
    if m.ball.shape != (len(rows), 1, 1) or square.scale.shape != (len(rows), 1, at.shape[2]):
        raise RuntimeError("the quadratic multipliers must be the same for every objective")
    with torch.enable_grad():
        at = at.to(rows).expand(*rows.shape[:2], -1).clone().requires_grad_()
        u, t, y, scores = relaxation.moves(square, at)
        value = (rows * scores).sum(2) + relaxation.terms(m, u, t, y).sum(2)
        (gradient,) = torch.autograd.grad(value.sum(), at)
    with torch.no_grad():
        step = relaxation.within_room(square, at + gradient / (2 * MARGIN)) - at
        highest = value + ((gradient - MARGIN * step) * step).sum(2)
        highest += _ROUNDING * _size_of_terms(relaxation, m, u, t.abs() + y.abs())
    holds = highest.isfinite() & (highest < useful)
    if holds.any():
        holds &= _is_concave(relaxation, square)[:, None]
    return Rise(m.ball[:, 0], torch.zeros_like(highest), highest.where(holds, torch.inf))


def _size_of_terms(relaxation: Relaxation, m: Multipliers, u: Tensor, moved: Tensor) -> Tensor:
    z, top, bottom, undecided = relaxation.neurons
    span = (z.abs() + top + bottom + moved) * undecided
    by_neuron = ((m.product + m.above + m.below) * span + m.positive + m.negative) * span
    room = (relaxation.room[1] - relaxation.room[0])[:, None] if relaxation.room else 0
    return by_neuron.sum(2) + ((m.ball + m.box) * (u.abs() + room) ** 2).sum(2)


def _is_concave(relaxation: Relaxation, square: Square) -> Tensor:
    """Say for each point whether Σ μ t² ≤ (1 - MARGIN) (Σ κ u² + Σ κ w²), whatever u and w."""
    points, features = relaxation.points, relaxation.points.shapes[0].numel()
    of_features, of_neurons = square.scale[:, 0].tensor_split([features], 1)
    slopes, own = relaxation.by_layer(square.slope[:, 0]), relaxation.by_layer(of_neurons)
    gains = relaxation.by_layer(square.gain[:, 0] / (1 - MARGIN))
    holds = square.scale.isfinite().all(2)[:, 0]

    def at_activation(i: int, blocks: Blocks) -> ellipsoid.Passage:
        nonlocal holds
        region = relaxation.regions[i]
        checked = ellipsoid.checked_as_given(ellipsoid.columns_of(blocks, region.index), gains[i])
        holds = holds & ~checked.top[:, 0].isnan()
        slope = region.slope.scatter(1, region.index, slopes[i])
        return ellipsoid.Passage(slope, region.index, own[i], checked)

    scores = ellipsoid.pushed(points, feature_generators(points, of_features), at_activation)
    return holds & (scores is not None)
