"""Proofs at a fixed radius: margins from below, and so the robust error from above."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stablib.engine.attacks.threat import Threat
from stablib.engine.attacks.within_radius import ascend
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.lipschitz import CHEAPEST
from stablib.engine.certificates.local import crown, in_balls, proven_by_cases, proven_by_relaxing
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.radius import ROUNDING
from stablib.engine.certificates.tuning import ball, branching
from stablib.engine.certificates.tuning.budget import Costs
from stablib.engine.certificates.tuning.semidefinite import ROUNDS, Round
from stablib.engine.certificates.tuning.work import PER_SECOND, POINT_BUDGET, row_costs
from stablib.engine.network.classifier import prepare
from stablib.engine.network.inputs import BoxOrAuto, batch_size, gathered
from stablib.engine.network.isolation import isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.progress import say
from stablib.engine.resuming import in_parts
from stablib.engine.schedule import Schedule, Step, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees

# The work, and the number of cases, for each row that CROWN leaves undecided.
EFFORTS = {"low": (0, 0), "default": (0.7 * PER_SECOND, 256), "high": (20 * PER_SECOND, 4096)}
_TUNINGS = {"low": None, "default": ROUNDS[0], "high": ROUNDS[2]}  # of the semidefinite bound
_PASSES_A_STEP = 3  # of tuning: back to the input, and then the gradient of that
_RELAXED_CUBE = 5  # full trials in a ball, which the semidefinite bound costs on a cube
_ATTACK_STEPS = 15  # enough to break most rows that can be broken


@isolated
def certified_error(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    norm: str = "linf",
    box: BoxOrAuto = "auto",
    effort: str = "default",
    threshold: float | None = None,
    seconds: float | None = None,
    scale: Any = None,
) -> float:
    """Return the share of rows that are not proven correct throughout epsilon and the box.

    It is at least the true robust error, which `robust_error` bounds from below.

    Args:
        effort: in l-infinity, "low" is CROWN alone. On the rows that it leaves open, "default"
            and "high" go on to cases and, for ReLUs, to the semidefinite bound. In l2, only "high"
            has that bound.
        seconds: the time to take. Spare time goes beyond `effort`.
        box, threshold, scale: as in `robust_error`.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.

    Warns:
        CutShort: if `seconds` left some row with less than its `effort`.
    """
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    threat, (x, y) = Threat(epsilon, norm), gathered(x, y)
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        if has_trees(setup):
            labels, exact = setup.class_numbers(y), solved(setup, norm, schedule, effort, epsilon)
            is_safe = (exact.labels == labels) & (exact.lower > epsilon)
            schedule.warn_if_cut_short("the certified error may be far too high")
        else:
            is_safe = _Safety(setup, y, threat).proven(schedule, effort).is_safe
    return int((~is_safe).sum()) / len(is_safe)


class Proven(NamedTuple):
    """Masks of the rows."""

    is_safe: Tensor
    is_tried: Tensor  # it is settled, or a local proof has been through with it


@isolated
def safe_rows(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat,
    *,
    effort: str = "default",
    seconds: float | None = None,
    threshold: float | None = None,
    scale: Any = None,
) -> Proven:
    """Mark the rows that `certified_error` proves, and those that it reached at all."""
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, threat.box, threshold, scale)
        return _Safety(setup, y, threat).proven(schedule, effort)


class _Safety:
    """Which rows are proven safe, and which are still open: neither that, nor known to fail."""

    def __init__(self, setup: Setup, y: Any, threat: Threat) -> None:
        self.setup, self.threat, self.labels = setup, threat, setup.class_numbers(y)
        self.is_open = setup.classifier.labels(setup.x) == self.labels
        self.is_safe, self.is_tried = torch.zeros_like(self.is_open), torch.zeros_like(self.is_open)

    def proven(self, schedule: Schedule, effort: str) -> Proven:
        _ = self.proof  # a model is refused here, even if no row is open
        if schedule.seconds is None:
            schedule.run(self._steps([effort], relaxes_balls=effort == "high"))
        else:
            rows, after = self.is_open.nonzero()[:, 0], list(EFFORTS).index(effort) + 1
            self._keep(rows, self._is_far(CHEAPEST)[rows])
            steps = self._steps(list(EFFORTS)[:after], relaxes_balls=True)
            spare = self._local_steps(list(EFFORTS)[after:], relaxes_balls=True)
            schedule.run_to_deadline(steps, spare, self.is_open.double)
        schedule.warn_if_cut_short("the certified error may be far too high", stacklevel=5)
        return Proven(self.is_safe, self.is_tried | ~self.is_open)

    @functools.cached_property
    def proof(self) -> Proof:
        setup = self.setup
        return Proof.of(setup.classifier, setup.x, setup.box, self.labels, setup.units)

    def _is_far(self, method: str) -> Tensor:
        return (_global_margins(self.proof, self.threat, method) > 0) | (not self.threat.epsilon)

    def _steps(self, efforts: list[str], relaxes_balls: bool) -> Iterator[Step]:
        is_far = functools.cache(self._is_far)
        yield self._step("the global bound", lambda i: is_far("eclipse")[i], len(self.proof.x))
        rows, size = self.is_open.nonzero()[:, 0], batch_size(self.proof.x)
        yield Step("a short attack", rows, size, self._survives, self.is_open.__setitem__)
        yield from self._local_steps(efforts, relaxes_balls)

    def _local_steps(self, efforts: list[str], relaxes_balls: bool) -> Iterator[Step]:
        if not (efforts and self.is_open.any()):
            return
        costs = Costs.of(self.proof.points(self.is_open.nonzero()[:1, 0]))
        by_crown = self.threat.norm == "linf" and costs.crown <= POINT_BUDGET
        by_ball = costs.least <= POINT_BUDGET and not (by_crown and costs.can_relax)
        if by_ball and self.threat.norm == "linf" and not by_crown:
            say("CROWN would take too long, so the l2 ball around each cube is tried instead")
        if not (by_ball or by_crown):
            say("only the far looser global bound was used, as a local one would cost too much")
        for effort in efforts:
            tuning = _TUNINGS[effort] if costs.can_relax else None
            if by_crown:
                yield self._cube_step(effort, tuning)
            if by_ball and (effort != "low" or not by_crown):
                yield self._ball_step(tuning if relaxes_balls else None)

    def _step(self, name: str, work: Callable[[Tensor], Tensor], size: int) -> Step:
        return Step(name, self.is_open.nonzero()[:, 0], size, work, self._keep)

    def _keep(self, rows: Tensor, is_proven: Tensor) -> None:
        self.is_safe[rows[is_proven]], self.is_open[rows[is_proven]] = True, False

    def _survives(self, rows: Tensor) -> Tensor:
        """A short attack costs far less than a proof that must fail."""
        searched, y, size = self.setup.searched, self.labels[rows], self.threat.epsilon / 4
        x, threat = searched.x[rows], self.threat.on(searched, searched.x.shape[1:])
        points = ascend(self._scores, x, y, threat, step_size=size, steps=_ATTACK_STEPS)
        return searched.classifier.labels(points) == y

    @functools.cached_property
    def _scores(self) -> Callable[[Tensor], Tensor]:
        return self.setup.searched.classifier.fast_scores(self.setup.searched.x)

    def _cube_step(self, effort: str, tuning: Round | None) -> Step:
        def work(rows: Tensor) -> Tensor:
            points, (for_cases, most_cases) = self.proof.points(rows), EFFORTS[effort]
            bounds = crown(points, self.proof.x.new_full((len(rows),), self.threat.epsilon))
            each_case = _PASSES_A_STEP * branching.STEPS * row_costs(points)[-1]
            leads = points.gaps * (1 - ROUNDING)
            is_safe = proven_by_cases(bounds, leads, min(most_cases, int(for_cases / each_case)))
            self._keep(rows, is_safe)
            self.is_tried[rows] = True
            if tuning and not is_safe.all():
                for i in (~is_safe).nonzero()[:, 0].split(self.proof.ball_size):
                    is_safe[i] = proven_by_relaxing(
                        bounds.taken(i), leads[i], tuning, POINT_BUDGET
                    )[0]
            return is_safe

        return self._step(f"the cubes at {effort} effort", work, self.proof.backward_size)

    def _ball_step(self, effort: Round | None) -> Step:
        radius = self.threat.epsilon * self.proof.ball_around(self.threat.norm) / (1 - ROUNDING)

        def work(rows: Tensor) -> Tensor:
            proof = BallProof.of(self.proof.points(rows), self.proof.first)
            needed = self.proof.x.new_full((len(rows),), radius)
            known = ROUNDING * needed
            in_balls(proof, lambda opened: ball.try_radius(opened, known, needed, effort), needed)
            self.is_tried[rows] = True
            return proof.radius >= needed

        return self._step("the local bound", work, self.proof.ball_size)


@isolated
def certified_margins(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    box: BoxOrAuto = "auto",
    threshold: float | None = None,
    scale: Any = None,
) -> Tensor:
    """Bound from below each row's lead of class y, within epsilon in l-infinity.

    It is CROWN's. Where that would take over a minute a row, the later layers get intervals.
    The arguments are as in `robust_error`.
    """
    threat, (x, y) = Threat(epsilon, "linf"), gathered(x, y)
    setup = set_up(model, x, box, threshold, scale)
    proof = _Safety(setup, y, threat).proof

    def by_crown(i: Tensor) -> Tensor:
        points = proof.points(i)
        bounds = crown(points, proof.x.new_full((len(i),), epsilon), POINT_BUDGET)
        return _less(points.gaps, bounds.rises())

    parts = torch.arange(len(proof.x), device=proof.x.device).split(proof.backward_size)
    return _global_margins(proof, threat).fmax(in_parts("CROWN", parts, by_crown, setup.x))


@isolated
def affordable_rows(
    model: nn.Module, x: Any, norm: str, work: float, effort: str = "default"
) -> int:
    """Estimate how many undecided rows of x `certified_error` takes in that work; at least one."""
    classifier, x = prepare(model, x, labelled=False)
    costs = Costs.of(Proof.of(classifier, x[:1], None).points(slice(1)))
    by_crown = norm == "linf" and costs.crown <= POINT_BUDGET
    cost = costs.crown if by_crown else min(costs.usual, POINT_BUDGET)
    if by_crown and effort != "low":
        cost += EFFORTS[effort][0] + costs.can_relax * _RELAXED_CUBE * costs.usual
    return int(min(len(x), max(1, work * costs.budgets / cost)))


def _global_margins(proof: Proof, threat: Threat, method: str = "eclipse") -> Tensor:
    return _less(proof.gaps - proof.stray, threat.epsilon * proof.constants(method, threat.norm))


def _less(gaps: Tensor, rises: Tensor) -> Tensor:
    margins = gaps * (1 - ROUNDING * gaps.sign()) - rises * (1 + ROUNDING)
    return margins.amin(1).nan_to_num(-math.inf, math.inf, -math.inf)
