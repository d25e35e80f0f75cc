"""Which local certificates a call can afford, and what to tell its caller."""

import math
from dataclasses import dataclass
from datetime import timedelta

from stablib.certificates.core.backward import Points
from stablib.certificates.tuning.ball import ball_work, search_work
from stablib.certificates.tuning.work import PER_SECOND, POINT_BUDGET, cost_per_point, cube_work
from stablib.network.graph import Graph, relu_mlp
from stablib.network.tracing import UnsupportedModel
from stablib.progress import say

AUTO_BUDGET = 600 * PER_SECOND  # for all rows together
LOCAL_BUDGET = 1e10  # a ReLU MLP within it, for one row and pass, is never cut short
_MLP_PASSES = 8  # that such an MLP is allowed: four trials, and their tuning
GPU_BUDGETS = 20  # times a CPU's
CUBE_TRIALS = 3  # full ones that a search in l-infinity costs, since few neurons are undecided
_HEADROOM = 1.2  # over the least work, which proves next to nothing
_NEARLY_ALL = 0.9 * POINT_BUDGET  # with this much, no caller is told of a cut
_WORTH_SAYING = 10 * PER_SECOND
_REMEDY = "pass fewer rows, or method='local'"
_FALLBACK = "only the far looser global bound was used, as the local one needs"


@dataclass(frozen=True)
class LocalPlan:
    light_tuning: bool
    ball: float | None  # the work on each row's l2 ball; None if it is left out
    crown: bool
    note: str | None  # where a cheaper bound stands in for the best, and why


def plan_local(
    graph: Graph, sample: Points, rows: int, *, norm: str, is_auto: bool, light_tuning: bool
) -> LocalPlan:
    """Plan for so many rows like the sample, and announce the plan if it is slow or cut short.

    In l-infinity both bounds are tried: the cube inside the l2 ball is often the larger on a deep
    network that was trained without attacks, and CROWN's on the others.
    """
    speed = GPU_BUDGETS if sample.labels.is_cuda else 1
    least, usual = ball_work(sample)
    budget = speed * (min(POINT_BUDGET, AUTO_BUDGET / rows) if is_auto else POINT_BUDGET)
    dense = relu_mlp(graph)
    if dense and cost_per_point(dense) <= LOCAL_BUDGET:
        budget = max(budget, _MLP_PASSES * cost_per_point(dense), 2 * usual)

    crown_work = CUBE_TRIALS * cube_work(sample)
    by_crown = norm == "linf" and crown_work <= budget
    if not by_crown:
        crown_work = 0
    ball = budget - crown_work
    if not is_auto:  # the caller asked for it, whatever it costs
        if least == math.inf and not by_crown:
            raise UnsupportedModel("the local certificate would take over 4 GB; use method='auto'")
        ball = max(ball, _HEADROOM * least)
    in_a_ball = _HEADROOM * least <= ball < math.inf

    note = None
    if norm == "linf" and in_a_ball and not by_crown:
        note = "CROWN would take too long, so the cubes lie inside l2 balls"
    elif is_auto and not by_crown:
        note = _shortfall(rows, least / speed, usual / speed, ball / speed)
    if note:
        say(note)
    each_row = crown_work + (min(search_work(usual, light_tuning), ball) if in_a_ball else 0)
    if (total := rows * each_row / speed) > _WORTH_SAYING:
        say(f"certifying {rows} rows, which should take about {_time(total)}")
    return LocalPlan(light_tuning, ball if in_a_ball else None, by_crown, note)


def _shortfall(rows: int, least: float, usual: float, allowed: float) -> str | None:
    if least == math.inf:
        return f"{_FALLBACK} over 4 GB"
    if _HEADROOM * least > allowed:
        return f"{_FALLBACK} at least {_time(rows * least)} for {rows} rows; {_REMEDY}"
    if allowed < min(usual, _NEARLY_ALL):
        return f"the local bound was cut short to fit {rows} rows; {_REMEDY}"
    return None


def _time(work: float) -> timedelta:
    return timedelta(seconds=round(work / PER_SECOND))
