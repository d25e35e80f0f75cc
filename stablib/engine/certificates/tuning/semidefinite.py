"""Proposals for the semidefinite bound, by Adam, with no matrix ever formed.

Two things are followed as the multipliers change: the maximum of each objective's quadratic, and
some random probes, which power iteration draws towards the directions of least curvature. The
multipliers lower the first and keep the second curved. One pass through the network moves both.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.semidefinite import Multipliers, Relaxation, Square
from stablib.engine.certificates.tuning.adam import adam
from stablib.engine.certificates.tuning.multipliers import ritz_value, signs
from stablib.engine.network.layers import RELU

_TOGETHER = 32  # rivals at most, since each adds a row to every pass
_RATE, _BETAS = 0.3, (0.3, 0.95)  # of Adam, on the logarithms of κ
_SLOWER = 0.4  # the rate of the other parameters, as a share of that
_BOX_RATE = 0.03  # and of the box's multipliers beside a ball, which need be only slight
_PROBES, _PASSES = 8, 2  # passes for each step, or the probes would lag behind it
_NOISE = 0.03  # added to the probes' squared length in each pass, so they spread over the top
# The gain is the largest ratio of Σ μ t² to Σ κ w², and must stay under 1. The probes see a little
# less than the true one.
_SEEN_GAIN, _TRUE_GAIN = 0.93, 0.975
_CORRECTION, _LOOSENING = 1.2, 0.1  # how fast the gauge answers that gain, and the bound's slope
_PROBE_WEIGHTS = (0.05, 3.0)  # limits on their weight beside the objectives, which add up to 1
_SHARPNESS, _LEAST_WEIGHT = 1.0, 0.005  # of the weights that favour the worst rival
_TYPICAL = 0.1  # share of its range by which a neuron is first expected to move
_INSIDE = 0.999  # of its range that a pull may use, so that the product keeps a multiplier
_LANCZOS_STEPS, _SOLVING_STEPS, _MOMENTUM = 20, 40, 0.7  # the last is Nesterov's, for that gain


class Round(NamedTuple):
    """How hard one trial is tuned."""

    steps: int
    most_alone: int  # rivals of a point that may get multipliers of their own


ROUNDS = (Round(40, 0), Round(80, 1), Round(250, 3))


@dataclass
class Tuner:
    """A proposer for `tightened`. The nearest rivals go together, and then the worst go alone.

    Attributes:
        aim: the l2 radius of the trial, (points,). It is 0 for a cube.
        shares: of its gap that each rival may gain at the aim, as far as tuning can tell.
    """

    aim: Tensor
    shares: Tensor
    effort: Round
    _alone: list[Tensor] = field(default_factory=list)
    _chosen: tuple[Tensor, Tensor] | None = None

    def next_rivals(self, reached: Tensor) -> tuple[Tensor, Tensor] | None:
        is_open = reached <= self.aim[:, None]
        shares, wanted = self.shares.where(is_open, 0), is_open.any(1)
        if self._chosen is None:
            places = shares.topk(min(_TOGETHER, max(1, int(is_open.sum(1).max())))).indices
            self._alone += [places] * (places.shape[1] == 1)
        else:
            places = shares.argmax(1, keepdim=True)
            wanted &= len(self._alone) < self.effort.most_alone
            for earlier in self._alone:
                wanted &= (places != earlier)[:, 0]
            self._alone.append(places)
        index = wanted.nonzero()[:, 0]
        self._chosen = index, places[index]
        return self._chosen if len(index) else None

    def choose(self, relaxation: Relaxation, rows: Tensor) -> tuple[Multipliers, Tensor]:
        assert self._chosen
        (index, places), dtype = self._chosen, relaxation.points.graph.tuning
        regions = {i: r.rows(slice(None), dtype) for i, r in relaxation.regions.items()}
        room = relaxation.room and (relaxation.room[0].to(dtype), relaxation.room[1].to(dtype))
        fast = replace(relaxation, points=relaxation.points.for_tuning, regions=regions, room=room)
        descent = _Descent(fast, rows.to(dtype), self.aim[index].to(dtype).view(-1, 1, 1))
        for _ in adam(descent.loss, descent.parameters, self.effort.steps, _RATE, betas=_BETAS):
            descent.correct()
        multipliers, at, shares = descent.finish()
        self.shares[index[:, None], places] = shares.to(self.shares).nan_to_num(torch.inf)
        return multipliers, at


def is_relaxable(points: Points) -> bool:
    return all(layer == RELU for _, layer, _ in points.activations())


class _Descent:
    """The state of one tuning. Every tensor has the axes point, objective and coordinate.

    A neuron's *near* part is the one of P and N that is 0 at the point, and the other is *far*.
    Raising the *gauge* multiplies each layer's multipliers by more than the next one's, which
    lowers the gain by at least that factor.
    """

    def __init__(self, relaxation: Relaxation, rows: Tensor, aim: Tensor) -> None:
        self.relaxation, self.rows, self.aim, self.radius = relaxation, rows, aim, aim
        points, (z, top, bottom, undecided) = relaxation.points, relaxation.neurons
        self.near = bottom.where(z > 0, top).where(undecided, 1)
        self.far = top.where(z > 0, bottom).where(undecided, 1)
        found, sizes = {}, {}

        def chain_rule(i: int, c: Tensor) -> Tensor:
            found[i] = relaxation.regions[i].undecided(c)
            sizes[i] = c.square().mean(2, keepdim=True).amax(1, keepdim=True).sqrt()
            return c * relaxation.regions[i].slope[:, None]

        g = points.carried_back(points.output, rows, chain_rule).abs().amax(1, keepdim=True)
        layers = list(relaxation.regions)
        c = torch.cat([found[i] for i in layers], 2)
        self.unit = torch.cat([sizes[i].expand_as(found[i][:, :1]) for i in layers], 2) + 1e-20
        depths = [torch.full_like(found[i][:1, :1], len(layers) - k) for k, i in enumerate(layers)]
        self.depth = torch.cat([torch.full_like(g[:1], len(layers) + 1), *depths], 2)

        influence = c.abs().amax(1, keepdim=True) + self.unit
        self.log_kappa = (influence / (_TYPICAL * self.near)).log()
        self.pull = c.amax(1, keepdim=True) / (2 * _SLOWER * self.unit)
        self.bent = torch.zeros_like(z)
        self.floors = torch.stack([self.pull - c / (2 * _SLOWER * self.unit), 0 * c])
        self.is_cube = not aim.any()
        if self.is_cube:  # as for a linear model
            assert relaxation.room
            half = (relaxation.room[1] - relaxation.room[0])[:, None] / 2
            half = half.maximum(1e-3 * half.amax(2, keepdim=True))
            influence = g + g.mean(2, keepdim=True) / 4 + 1e-20
            self.box = (influence / (2 * half) / (influence * half).sum(2, keepdim=True)).log()
            self.log_ball = torch.zeros_like(aim)
        else:
            self.box, self.log_ball = torch.zeros_like(g), -(2 * aim**2).log() / _SLOWER
        self.parameters = [self.log_kappa, self.pull, self.bent, self.floors]
        self.parameters += [self.log_ball, self.box]

        self.count, self.weights = rows.shape[1], torch.ones_like(rows[:, :, :1]) / rows.shape[1]
        self.free = torch.cat([torch.ones_like(g), undecided], 2)
        self.generator = torch.Generator(z.device).manual_seed(0)
        self.at = rows.new_zeros(len(rows), self.count + _PROBES, self.free.shape[2])
        self.gain, self.slope = torch.ones_like(aim), torch.zeros_like(aim)
        for _ in range(4):  # the first guess may be far from concave
            self._regauge(self._true_gain(6).log() / 2 - torch.tensor(0.7).log() / 2, 1)

    def multipliers(self) -> Multipliers:
        """With no pull these give the neuron's sector. A pull offsets the objective's own slope."""
        z, kappa, unit = self.relaxation.neurons[0], self.log_kappa.exp(), _SLOWER * self.unit
        slope = (self.near + self.pull * unit / kappa) / (self.near + z.abs())
        product = kappa * slope.clamp(0, 1)
        near = kappa - product
        # Beyond this μ is negative, which the check cannot use, and `_ascended` would overshoot.
        far = (self.bent * unit / self.far).minimum((product**2 / (4 * near)).detach())
        above, below = far.where(z > 0, near), near.where(z > 0, far)
        positive, negative = (self.floors * unit).flip(0).where(z > 0, self.floors * unit)
        ball = (_SLOWER * self.log_ball).exp() * (not self.is_cube)
        box = self.box.exp() if self.is_cube else _BOX_RATE * ball.detach() * self.box
        return Multipliers(ball, box, product, above, below, positive, negative)

    def loss(self) -> Tensor:
        """Move the maxima and the probes on, and return the bound as they now see it."""
        m, count = self.multipliers(), self.count
        m = m._replace(**{k: _with_probes(getattr(m, k)) for k in ("positive", "negative")})
        rows, one = _with_probes(self.rows), _with_probes(torch.ones_like(self.rows[:1, :, :1]))
        fixed = Multipliers(*(each.detach() for each in m))
        square = self.relaxation.square(fixed)
        for _ in range(_PASSES):
            noise = torch.empty_like(self.at[:, count:]).normal_(generator=self.generator)
            probes = _unit(self.at[:, count:]) + _NOISE**0.5 * _unit(noise * self.free)
            at = torch.cat([self.at[:, :count], probes], 1)
            self.at, (u, t, y, scores) = self._ascended(fixed, square, at, count)
        image = self.at[:, count:]
        self.gain = _total(image.square()) / _total(image * probes)
        terms, ball = self.relaxation.terms(m, u, t, y, one), m.ball * self.radius**2
        values = terms.sum(2, keepdim=True) + (rows * scores).sum(2, keepdim=True) + ball * one
        with torch.no_grad():
            shares = values[:, :count]
            worst = shares.amax(1, keepdim=True).clamp(min=1e-3)
            self.weights = (self.weights.log() + _SHARPNESS * shares / worst).softmax(1)
            self.weights.clamp_(min=_LEAST_WEIGHT)
            self.radius = (self.radius * worst.clamp(0.5, 1.5) ** -0.1).fmin(self.aim)
            # The probes weigh so much that the loss is level along the gauge.
            slopes = (terms * self.depth).sum(2, keepdim=True) + self.depth.max() * ball * one
            self.slope = _total(slopes[:, :count] * self.weights)
            weight = (-self.slope / _total(slopes[:, count:])).nan_to_num(0).clamp(*_PROBE_WEIGHTS)
        return (values[:, :count] * self.weights).sum() + (values[:, count:] * weight).sum()

    def correct(self) -> None:
        """Put the parameters back in range after a step."""
        z, depth = self.relaxation.neurons[0], float(self.depth.max())
        per_pull = _SLOWER * self.unit / self.log_kappa.exp()
        self.pull.clamp_(-_INSIDE * self.near / per_pull, _INSIDE * z.abs() / per_pull)
        for each in (self.bent, self.floors, *([] if self.is_cube else [self.box])):
            each.clamp_(min=0)
        needed = _CORRECTION * (self.gain / _SEEN_GAIN).log()
        self._regauge(needed.fmax((-_LOOSENING * self.slope).clamp(max=0.5)), depth)

    def finish(self) -> tuple[Multipliers, Tensor, Tensor]:
        """Make the gain safe. Returns the multipliers, each maximum, and its share of the gap."""
        self._regauge((self._true_gain(_LANCZOS_STEPS) / _TRUE_GAIN).log().clamp(min=0), 1)
        m = self.multipliers()
        square = self.relaxation.square(m)
        at = ahead = self.at[:, : self.count].nan_to_num(0, 0, 0)
        for _ in range(_SOLVING_STEPS):
            before, (at, (*moves, scores)) = at, self._ascended(m, square, ahead, self.count)
            ahead = at + _MOMENTUM * (at - before)
        shares = self.relaxation.terms(m, *moves).sum(2) + (self.rows * scores).sum(2)
        return m, at, shares + (m.ball * self.aim**2)[:, 0]

    def _ascended(
        self, m: Multipliers, square: Square, at: Tensor, count: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Step to the maximum of the concave part alone. The first `count` rows are objectives.

        The others are probes, for which this is a step of power iteration.
        """
        rows = F.pad(self.rows[:, :count], (0, 0, 0, at.shape[1] - count))
        one = (torch.arange(at.shape[1], device=at.device) < count).to(at)[:, None]
        with torch.enable_grad():
            at = at.detach().requires_grad_()
            u, t, y, scores = self.relaxation.moves(square, at)
            total = self.relaxation.terms(m, u, t, y, one).sum() + (rows * scores).sum()
            (gradient,) = torch.autograd.grad(total, at)
        at = at.detach() + gradient / 2
        at[:, :count] = self.relaxation.within_room(square, at[:, :count])
        return at, [each.detach() for each in (u, t, y, scores)]

    def _true_gain(self, steps: int) -> Tensor:
        m = self.multipliers()
        m = m._replace(positive=m.positive[:, :1], negative=m.negative[:, :1])
        square, probe = self.relaxation.square(m), _unit(self.at[:, -1:])
        start = probe + _NOISE * _unit(signs(probe, probe.shape[2]) * self.free)
        gain = ritz_value(lambda v: self._ascended(m, square, v, 0)[0], start, steps)
        return gain[:, None].clamp(min=1e-6)

    def _regauge(self, change: Tensor, over: float) -> None:
        features, change = self.box.shape[2], change.nan_to_num(0) / over
        self.log_kappa += change * self.depth[:, :, features:]
        if self.is_cube:
            self.box += change * self.depth.max()
        else:
            self.log_ball += change * self.depth.max() / _SLOWER


def _with_probes(values: Tensor) -> Tensor:
    return F.pad(values, (0, 0, 0, _PROBES))


def _total(values: Tensor) -> Tensor:
    return values.sum((1, 2), keepdim=True)


def _unit(values: Tensor) -> Tensor:
    return values / _total(values.square()).sqrt().clamp(min=1e-30)
