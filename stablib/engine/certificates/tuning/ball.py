"""Which l2 radii to try: from the forecast's, towards the one that proves exactly itself."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.tuning.forecast import Forecast
from stablib.engine.certificates.tuning.semidefinite import Round, Tuner
from stablib.engine.certificates.tuning.trial import Trial
from stablib.engine.certificates.tuning.work import PER_SECOND, POINT_BUDGET, work

SEARCH_STEPS = 4  # trials at most; most points take two
SEARCH_BUDGET = 6 * PER_SECOND  # after which only a trial that missed by half is repeated
QUICK = 0.1 * PER_SECOND  # thorough tuning would take many times as long as a pass this cheap
THOROUGH = 0.5 * PER_SECOND  # about what it takes

# Tuning proves more than the forecast, so the first trial starts above it.
_LIGHT_START, _THOROUGH_START, _START_IN_A_BOX = 1.06, 1.15, 1.25
# Another trial is made where it promises this many times the radius so far.
_LIGHT_GAIN, _THOROUGH_GAIN, _GAIN_WHEN_SPENT = 1.25, 1.12, 2
# A trial that is too large costs little on a shallow network, and everything on a deep one. So
# beyond this many activations it starts lower, by a half after so many more.
_SHALLOW, _HALVING_DEPTH = 6, 30
# As the trial grows, the proven radius falls as a power of it, which rises with each activation.
_POWER, _POWER_PER_LAYER = 1.3, 0.1
_MOST_CHANGE = 100  # in that ratio, since a failed trial proves 0
_BLIND_START = 3  # times the global radius, where the forecast fails
_CHANCE = 2  # times the first trial's radius, beyond which a given one is not tried
# The semidefinite bound proves about this many times as much, for the work of so many trials.
_RELAXED_START, RELAXED_PASSES = 1.9, 2.5
_RELAXED_FORECAST, _RELAXED_IN_A_BOX = 1.45, 1.3  # the same from the forecast, and more in a box
_BEYOND_LINEAR = 2  # times the linear model's distance, which no trial passes
_RELAXED_POWER, _RELAXED_MARGIN = 0.8, 1.04  # lead from what one trial proved to the next
_TINY_TRIAL, _FULL_TRIAL = 1e-3, 1.1  # times the forecast's radius, to estimate the work
_SPARE_SHARE, _SPARE_NEURONS = 1.2, 50  # undecided neurons allowed beyond the forecast's


@dataclass(frozen=True)
class _Plan:
    forecast: Forecast
    start: Tensor  # the radius of the first trial
    ceiling: Tensor  # the largest that the budget allows
    allowed: dict[int, Tensor] | None  # undecided neurons, where the budget sets a limit
    is_thorough: bool

    def attempt(
        self, proof: BallProof, rows: Tensor, radius: Tensor, effort: Round | None = None
    ) -> tuple[Tensor, Tensor]:
        gradients = {i: each[rows].to(radius) for i, each in self.forecast.gradients.items()}
        allowed = self.allowed and {i: count[rows] for i, count in self.allowed.items()}
        trial = Trial(proof.points.taken(rows), radius, gradients, allowed, self.is_thorough)
        if effort is None:
            return proof.attempt(rows, radius, trial)

        def relaxer(held: Tensor, reached: Tensor) -> Tuner:
            return Tuner(held, held[:, None] / reached, effort)

        return proof.attempt(rows, radius, trial, relaxer)


def search(proof: BallProof, known: Tensor, budget: float, light_tuning: bool) -> None:
    """Make trials on the proof, for at most about `budget` work on each point."""
    plan, depth = _plan(proof.points, known, budget, light_tuning), len(proof.points.slopes)
    radius, rows = plan.start.clone(), torch.arange(len(known), device=known.device)
    spent = float(plan.forecast.cost(radius).max())
    for _ in range(SEARCH_STEPS):
        held, reached = plan.attempt(proof, rows, radius[rows])
        ratio = (reached / held).nan_to_num(0).clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
        following = held.fmin(radius[rows]) * ratio ** (1 / (_POWER + _POWER_PER_LAYER * depth))
        radius[rows] = following.minimum(plan.ceiling[rows])
        spent += float(plan.forecast.cost(radius)[rows].max())
        if spent > SEARCH_BUDGET:
            gain: float = _GAIN_WHEN_SPENT
        else:
            gain = _THOROUGH_GAIN if plan.is_thorough else _LIGHT_GAIN
        rows = rows[radius[rows] > gain * proof.radius[rows]]
        if len(rows) == 0 or spent > budget:
            break


def try_radius(proof: BallProof, known: Tensor, radius: Tensor, effort: Round | None) -> None:
    """Make one trial at this radius, on the points where the forecast gives it a chance."""
    plan = _plan(proof.points, known, POINT_BUDGET, light_tuning=effort is not None)
    chance = _CHANCE * (_RELAXED_START if effort else 1) * plan.start
    rows = (chance.minimum(plan.ceiling) >= radius).nonzero()[:, 0]
    if len(rows):
        plan.attempt(proof, rows, radius[rows], effort)


def relax(proof: BallProof, known: Tensor, aims: Tensor, effort: Round) -> Tensor:
    """Make one trial with the semidefinite bound. Returns the radii to aim at in the next.

    Where an aim is NaN, it is made up from the radius that is known.
    """
    plan = _plan(proof.points, known, math.inf, light_tuning=True)
    start = (_RELAXED_START * known).fmax(_RELAXED_FORECAST * plan.start)
    aims = aims.where(~aims.isnan(), start * (_RELAXED_IN_A_BOX if proof.points.room else 1))
    farthest = _BEYOND_LINEAR * plan.forecast.linear.to(aims).fmax(known)
    aims = aims.minimum(farthest)
    rows = (aims > known).nonzero()[:, 0]
    if len(rows):
        held, reached = plan.attempt(proof, rows, aims[rows], effort)
        # A trial that is a little too large costs far less than one that is too small.
        following = held * (reached / held).clamp(1 / _MOST_CHANGE, 2) ** _RELAXED_POWER
        aims[rows] = _RELAXED_MARGIN * following.fmin(aims[rows] * 2).fmax(known[rows])
    return aims


def _plan(points: Points, known: Tensor, budget: float, light_tuning: bool) -> _Plan:
    forecast = Forecast.of(points.for_tuning)
    all_undecided = {i: known.new_tensor(points.shapes[i].numel()) for i in points.slopes}
    most = float(work(points.graph, points.shapes, all_undecided))
    ceiling, allowed = torch.full_like(known, math.inf), None
    if most > budget:
        ceiling = forecast.affordable(budget).to(known).fmax(known)
        counts = forecast.at(ceiling)[1]
        allowed = {i: _SPARE_SHARE * count + _SPARE_NEURONS for i, count in counts.items()}

    caution = 1 + max(0, len(points.slopes) - _SHALLOW) / _HALVING_DEPTH
    start = forecast.provable().to(known) / caution
    start = start.where(start.isfinite() & (start > 0), _BLIND_START * known).minimum(ceiling)

    in_a_box = points.room is not None
    is_thorough = not light_tuning and (most > QUICK or in_a_box)
    is_thorough = is_thorough and 2 * (float(forecast.cost(start).max()) + THOROUGH) < budget
    if is_thorough:
        start *= _START_IN_A_BOX if in_a_box else _THOROUGH_START
    elif allowed is None:
        start *= _LIGHT_START
    return _Plan(forecast, start, ceiling, allowed, is_thorough)


def ball_work(points: Points) -> tuple[float, float]:
    """Estimate for one such point the least work that proves anything, and that of a full trial."""
    none_undecided = {i: points.values[0].new_zeros(()) for i in points.slopes}
    if work(points.graph, points.shapes, none_undecided).isinf():
        return math.inf, math.inf
    forecast = Forecast.of(points.for_tuning)
    provable = forecast.provable()
    tiny, full = provable * _TINY_TRIAL, provable * _FULL_TRIAL
    return float(forecast.cost(tiny).mean()), float(forecast.cost(full).mean())
