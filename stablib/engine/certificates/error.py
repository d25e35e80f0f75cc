"""Proofs at a fixed radius: margins from below, and so the robust error from above."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stablib.engine.attacks.breaking import Attack
from stablib.engine.attacks.efforts import check_effort
from stablib.engine.attacks.threat import Threat
from stablib.engine.attacks.within_radius import ascend
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.core.cube import Crown
from stablib.engine.certificates.lipschitz import CHEAPEST
from stablib.engine.certificates.local import (
    crown,
    in_balls,
    proven_by_cases,
    proven_by_relaxing,
    retuned,
)
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.radius import ROUNDING
from stablib.engine.certificates.tuning import ball, branching
from stablib.engine.certificates.tuning.budget import Costs
from stablib.engine.certificates.tuning.semidefinite import ROUNDS, Round
from stablib.engine.certificates.tuning.work import PER_SECOND, POINT_BUDGET, row_costs
from stablib.engine.network.inputs import BoxOrAuto, batch_size, gathered
from stablib.engine.network.isolation import isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.progress import say
from stablib.engine.resuming import in_parts
from stablib.engine.schedule import Step, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees


class _Effort(NamedTuple):
    """What a row gets that CROWN leaves undecided."""

    turns: int  # steps in tuning the lines around curved activations
    work: float  # on cases
    cases: int  # at most
    tuning: Round | None  # of the semidefinite bound


EFFORTS = {
    "low": _Effort(0, 0, 0, None),
    "default": _Effort(30, 0.7 * PER_SECOND, 256, ROUNDS[0]),
    "high": _Effort(100, 20 * PER_SECOND, 4096, ROUNDS[2]),
}
_MOST_RETUNED = 0.2 * PER_SECOND  # CROWN's work on a batch whose gradient still fits in memory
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
    check_effort(effort)
    threat, (x, y) = Threat(epsilon, norm), gathered(x, y)
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        labels = setup.class_numbers(y)
        if has_trees(setup):
            exact = solved(setup, norm, schedule, effort, epsilon)
            is_safe = (exact.labels == labels) & (exact.lower > epsilon)
        else:
            safety = Safety(setup, labels, threat, setup.classifier.labels(setup.x) == labels)
            steps, spare = safety.steps(effort, is_timed=seconds is not None)
            schedule.take(steps, spare, lambda: safety.is_open.double())
            is_safe = safety.is_safe
    schedule.warn_if_cut_short("the certified error may be far too high")
    return int((~is_safe).sum()) / len(is_safe)


class Safety:
    """Which rows are proven safe, and which are still open: neither that, nor known to fail.

    An `attack` is handed the cases that stay open. No step takes more work than the `allowance`.
    """

    def __init__(
        self,
        setup: Setup,
        labels: Tensor,
        threat: Threat,
        is_right: Tensor,
        attack: Attack | None = None,
        allowance: float = math.inf,
    ) -> None:
        self.setup, self.labels, self.threat = setup, labels, threat
        self.attack, self.allowance, self._stands = attack, allowance, is_right
        self.is_safe, self.is_tried, self.is_left_out = is_right.new_zeros(3, len(is_right))

    @property
    def is_open(self) -> Tensor:
        return self._stands & ~self.is_safe & (self.attack.least > 0 if self.attack else True)

    def steps(self, effort: str, is_timed: bool) -> tuple[Iterator[Step], Iterator[Step]]:
        """Return the steps of that effort, and the spare ones. A model may be refused here."""
        setup, names = self.setup, list(EFFORTS)
        self.proof = Proof.of(setup.classifier, setup.x, setup.box, self.labels, setup.units)
        if not is_timed:
            is_shared = self.allowance < math.inf and self.threat.norm == "linf"
            efforts = list(dict.fromkeys(["low", effort] if is_shared else [effort]))
            return self._steps(efforts, relaxes_balls=effort == "high"), iter(())
        self.allowance, after = math.inf, names.index(effort) + 1
        self.is_safe |= self.is_open & self._is_far(CHEAPEST)  # no deadline stops this
        return self._steps(names[:after], True), self._local_steps(names[after:], True)

    def _is_far(self, method: str) -> Tensor:
        return (_global_margins(self.proof, self.threat, method) > 0) | (not self.threat.epsilon)

    def _steps(self, efforts: list[str], relaxes_balls: bool) -> Iterator[Step]:
        is_far = functools.cache(self._is_far)
        yield self._step("the global bound", lambda i: is_far("eclipse")[i], len(self.proof.x))
        if not self.attack:
            rows, size = self.is_open.nonzero()[:, 0], batch_size(self.proof.x)
            yield Step("a short attack", rows, size, self._survives, self._stands.__setitem__)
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
            tuning = EFFORTS[effort].tuning if costs.can_relax else None
            if by_crown:
                yield self._cube_step(effort, costs)
            if by_crown and tuning:
                yield self._relaxed_step(tuning, costs)
            if by_ball and (effort != "low" or not by_crown):
                yield self._ball_step(tuning if relaxes_balls else None, costs)

    def _step(
        self, name: str, work: Callable[[Tensor], Tensor], size: int, cost: float = 0
    ) -> Step:
        """Take the open rows, or as many as the allowance covers at that cost, evenly spread."""
        rows, attack = (self.is_open & ~self.is_left_out).nonzero()[:, 0], self.attack
        if len(rows) * cost > self.allowance:
            places = torch.linspace(0, len(rows) - 1, max(1, int(self.allowance / cost)))
            taken = rows[places.round().long().to(rows.device)]
            self.is_left_out[rows[~torch.isin(rows, taken)]], rows = True, taken

        def worked(rows: Tensor) -> Tensor:
            is_proven = work(rows)[:, None]
            return torch.cat([is_proven, attack.state(rows)], 1) if attack else is_proven

        def keep(rows: Tensor, state: Tensor) -> None:
            self.is_safe[rows[state[:, 0] != 0]] = True
            self.is_tried[rows] |= cost > 0
            if attack:
                attack.restore(rows, state[:, 1:])

        return Step(name, rows, size, worked, keep, attack.generator if attack else None)

    def _survives(self, rows: Tensor) -> Tensor:
        """A short attack costs far less than a proof that must fail."""
        searched, y, size = self.setup.searched, self.labels[rows], self.threat.epsilon / 4
        x, threat = searched.x[rows], self.threat.on(searched, searched.x.shape[1:])
        points = ascend(self._scores, x, y, threat, step_size=size, steps=_ATTACK_STEPS)
        return searched.classifier.labels(points) == y

    @functools.cached_property
    def _scores(self) -> Callable[[Tensor], Tensor]:
        return self.setup.searched.classifier.fast_scores(self.setup.searched.x)

    def _cubes(self, rows: Tensor) -> tuple[Crown, Tensor]:
        """Return CROWN's bounds on these rows, and the leads that no rival must gain."""
        points = self.proof.points(rows)
        radius = self.proof.x.new_full((len(rows),), self.threat.epsilon)
        return crown(points, radius), points.gaps * (1 - ROUNDING)

    def _cube_step(self, name: str, costs: Costs) -> Step:
        effort = EFFORTS[name]
        # ReLUs gain more from the semidefinite bound.
        turns = 0 if costs.can_relax or costs.crown > _MOST_RETUNED else effort.turns

        def work(rows: Tensor) -> Tensor:
            bounds, leads = self._cubes(rows)
            is_safe = (bounds.rises() < leads).all(1)
            if is_safe.all() or not effort.work:
                return is_safe
            each_case = _PASSES_A_STEP * branching.STEPS * row_costs(bounds.points)[-1]
            most_cases = min(effort.cases, int(effort.work / each_case))
            size = int(_MOST_RETUNED / costs.crown) if turns else len(rows)
            for i in (~is_safe).nonzero()[:, 0].split(size):
                part = bounds.taken(i)
                part = retuned(part, self.threat.epsilon, turns) if turns else part
                is_safe[i], left = proven_by_cases(part, leads[i], most_cases)
                self.is_safe[rows[is_safe]] = True  # in case a deadline stops what follows
                if self.attack:
                    for point, moves, rivals in left:
                        self.attack.from_cases(int(rows[i[point]]), moves, rivals)
            return is_safe

        cost = (costs.crown * (1 + _PASSES_A_STEP / 2 * turns) + effort.work) / costs.budgets
        return self._step(f"the cubes at {name} effort", work, self.proof.backward_size, cost)

    def _relaxed_step(self, tuning: Round, costs: Costs) -> Step:
        def work(rows: Tensor) -> Tensor:
            return proven_by_relaxing(*self._cubes(rows), tuning, POINT_BUDGET)[0]

        cost = (costs.crown + _RELAXED_CUBE * min(costs.usual, POINT_BUDGET)) / costs.budgets
        size = min(self.proof.ball_size, self.proof.backward_size)
        return self._step(f"the semidefinite bound ({tuning.steps} steps)", work, size, cost)

    def _ball_step(self, effort: Round | None, costs: Costs) -> Step:
        radius = self.threat.epsilon * self.proof.ball_around(self.threat.norm) / (1 - ROUNDING)

        def work(rows: Tensor) -> Tensor:
            proof = BallProof.of(self.proof.points(rows), self.proof.first)
            needed = self.proof.x.new_full((len(rows),), radius)
            known = ROUNDING * needed
            in_balls(proof, lambda opened: ball.try_radius(opened, known, needed, effort), needed)
            return proof.radius >= needed

        cost = min(costs.usual, POINT_BUDGET) / costs.budgets
        return self._step("the local bound", work, self.proof.ball_size, cost)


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
    labels = setup.class_numbers(y)
    proof = Proof.of(setup.classifier, setup.x, setup.box, labels, setup.units)

    def by_crown(i: Tensor) -> Tensor:
        points = proof.points(i)
        bounds = crown(points, proof.x.new_full((len(i),), epsilon), POINT_BUDGET)
        return _less(points.gaps, bounds.rises())

    parts = torch.arange(len(proof.x), device=proof.x.device).split(proof.backward_size)
    return _global_margins(proof, threat).fmax(in_parts("CROWN", parts, by_crown, setup.x))


def _global_margins(proof: Proof, threat: Threat, method: str = "eclipse") -> Tensor:
    return _less(proof.gaps - proof.stray, threat.epsilon * proof.constants(method, threat.norm))


def _less(gaps: Tensor, rises: Tensor) -> Tensor:
    margins = gaps * (1 - ROUNDING * gaps.sign()) - rises * (1 + ROUNDING)
    return margins.amin(1).nan_to_num(-math.inf, math.inf, -math.inf)
