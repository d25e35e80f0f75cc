"""Which local certificates a call can afford, and what to tell its caller."""

import math
import time
from dataclasses import dataclass
from datetime import timedelta

from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.tuning.ball import RELAXED_PASSES, ball_work
from stablib.engine.certificates.tuning.work import (
    PER_SECOND,
    POINT_BUDGET,
    cost_per_point,
    cube_work,
)
from stablib.engine.network.graph import relu_mlp
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.progress import say

LOCAL_BUDGET = 1e10  # a ReLU MLP within it, for one row and pass, is never cut short
_MLP_PASSES = 8  # that such an MLP is allowed: four trials, and their tuning
GPU_BUDGETS = 20  # times a CPU's
CUBE_TRIALS = 3  # full ones that a search in l-infinity costs, since few neurons are undecided
_HEADROOM = 1.2  # over the least work, which proves next to nothing
_NEARLY_ALL = 0.9 * POINT_BUDGET  # with this much, no caller is told of a cut
_TIMED_SIDE = 320  # enough for nearly full speed, in a millisecond or two
_REMEDY = "pass fewer rows, or method='local'"
_MEMORY = "more memory than it may take: 4 GB on a CPU, or what a GPU has free"
_FALLBACK = "only the far looser global bound was used, as the local one needs"


@dataclass(frozen=True)
class LocalPlan:
    ball: float | None  # the work on each row's l2 ball; None if it is left out
    crown: bool
    note: str | None  # where a cheaper bound stands in for the best, and why
    light_tuning: bool = False


@dataclass(frozen=True)
class Costs:
    """Estimates of the work on one row."""

    least: float  # that proves anything in a ball
    usual: float  # of a full trial there
    crown: float  # of one pass in a cube
    in_full: float  # what a small MLP is allowed, however many rows there are
    speed: float  # work for each second

    @staticmethod
    def of(sample: Points, is_timed: bool = False) -> "Costs":
        least, usual = ball_work(sample)
        dense, in_full = relu_mlp(sample.graph), 0.0
        if dense and cost_per_point(dense) <= LOCAL_BUDGET:
            in_full = max(_MLP_PASSES * cost_per_point(dense), 2 * usual)
        speed = PER_SECOND * (GPU_BUDGETS if sample.labels.is_cuda else 1)
        speed = _measured_speed(sample.values[0]) if is_timed else speed
        return Costs(least, usual, cube_work(sample), in_full, speed)

    def plan(self, rows: int, norm: str, seconds: float | None, is_timed: bool) -> LocalPlan:
        """Share the seconds among the rows. With None, the caller wants a bound at any cost.

        In l-infinity both bounds are tried: the cube inside the l2 ball is often the larger on a
        deep network that was trained without attacks, and CROWN's on the others.
        """
        budget = share = self.speed * (seconds or 0) / rows
        if not is_timed:
            most = POINT_BUDGET * self.speed / PER_SECOND
            budget = max(most if seconds is None else min(most, share), self.in_full)
        else:  # the widest brackets get a full bound, since a starved one is worth little
            needed = max(self.usual, CUBE_TRIALS * self.crown if norm == "linf" else 0)
            budget = max(share, min(2 * self.least, needed, share * rows))

        by_crown = norm == "linf" and CUBE_TRIALS * self.crown <= (
            share * rows if is_timed else budget
        )
        ball = budget - CUBE_TRIALS * self.crown if by_crown and not is_timed else budget
        if seconds is None:
            if self.least == math.inf and not by_crown:
                raise UnsupportedModel(f"the local certificate needs {_MEMORY}; use method='auto'")
            ball = max(ball, _HEADROOM * self.least)
        in_a_ball = _HEADROOM * self.least <= ball < math.inf

        note = None
        if norm == "linf" and in_a_ball and not by_crown:
            note = "CROWN would take too long, so the cubes lie inside l2 balls"
        elif seconds is not None and not by_crown and not (is_timed and in_a_ball):
            note = self._shortfall(rows, ball, "allow more seconds" if is_timed else _REMEDY)
        if note and not is_timed:
            say(note)
        return LocalPlan(ball if in_a_ball else None, by_crown, note)

    def can_relax(self, seconds: float) -> bool:
        """Say whether a semidefinite trial on one row fits into that time."""
        return RELAXED_PASSES * self.usual < seconds * self.speed

    def _shortfall(self, rows: int, allowed: float, remedy: str) -> str | None:
        if self.least == math.inf:
            return f"{_FALLBACK} {_MEMORY}"
        if _HEADROOM * self.least > allowed:
            least = timedelta(seconds=math.ceil(rows * self.least / self.speed))
            return f"{_FALLBACK} at least {least} for {rows} rows; {remedy}"
        if allowed < min(self.usual, _NEARLY_ALL * self.speed / PER_SECOND):
            return f"the local bound was cut short to fit {rows} rows; {remedy}"
        return None


def _measured_speed(like: Tensor) -> float:
    """Time a product of matrices. A limit in seconds is kept on this machine, as busy as it is."""
    side, rates = _TIMED_SIDE * (8 if like.is_cuda else 1), []
    matrix = like.new_ones(side, side)
    for _ in range(3):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        rates.append(side**3 / (time.perf_counter() - started))
    return max(rates)
