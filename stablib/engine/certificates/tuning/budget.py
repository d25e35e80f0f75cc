"""Which local certificates a call can afford, and what to tell its caller. All counts are work."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.tuning.ball import ball_work
from stablib.engine.certificates.tuning.semidefinite import is_relaxable
from stablib.engine.certificates.tuning.work import (
    PER_SECOND,
    POINT_BUDGET,
    cost_per_point,
    cube_work,
)
from stablib.engine.network.graph import relu_mlp
from stablib.engine.network.tracing import UnsupportedModel

ALLOWANCE = 600 * PER_SECOND  # for all the rows of a call
LOCAL_BUDGET = 1e10  # a ReLU MLP within it, for one row and pass, is never cut short
_MLP_PASSES = 8  # that such an MLP is allowed: four trials, and their tuning
GPU_BUDGETS = 20  # times a CPU's
CUBE_TRIALS = 3  # full ones that a search in l-infinity costs, since few neurons are undecided
HEADROOM = 1.2  # over the least work, which proves next to nothing
_NEARLY_ALL = 0.9  # of what one row may get. With this much, no caller is told of a cut.
_REMEDY = "pass fewer rows, or method='local'"
_MEMORY = "more memory than it may take: 4 GB on a CPU, or what a GPU has free"
_FALLBACK = "only the far looser global bound was used, as the local one needs"
OUT_OF_MEMORY = f"{_FALLBACK} {_MEMORY}"

_ALLOWANCE = ContextVar("allowance", default=ALLOWANCE)


@contextmanager
def allowing(work: float) -> Iterator[None]:
    """Within this block, "auto" shares this much work among its rows, in place of `ALLOWANCE`."""
    token = _ALLOWANCE.set(work)
    try:
        yield
    finally:
        _ALLOWANCE.reset(token)


def allowance() -> float:
    return _ALLOWANCE.get()


@dataclass(frozen=True)
class LocalPlan:
    ball: float | None  # the work on each row's l2 ball; None if it is left out
    crown: bool
    note: str | None  # where a cheaper bound stands in for the best, and why


@dataclass(frozen=True)
class Costs:
    """Estimates of the work on one row."""

    least: float  # that proves anything in a ball; infinite if that does not fit in memory
    usual: float  # of a full trial there
    crown: float  # of one pass in a cube
    in_full: float  # what a small MLP is allowed, however many rows there are
    budgets: int  # how many times a CPU's budgets this device gets
    can_relax: bool  # the semidefinite bound applies

    @staticmethod
    def of(sample: Points) -> "Costs":
        least, usual = ball_work(sample)
        dense, in_full = relu_mlp(sample.graph), 0.0
        if dense and cost_per_point(dense) <= LOCAL_BUDGET:
            in_full = max(_MLP_PASSES * cost_per_point(dense), 2 * usual)
        budgets = GPU_BUDGETS if sample.labels.is_cuda else 1
        return Costs(least, usual, cube_work(sample), in_full, budgets, is_relaxable(sample))

    @property
    def most(self) -> float:
        """The work that one row may get."""
        return self.budgets * POINT_BUDGET

    def plan(self, rows: int, norm: str, at_any_cost: bool) -> LocalPlan:
        """Share the allowance among the rows, unless the caller wants the bound at any cost.

        In l-infinity both bounds are tried: the cube inside the l2 ball is often the larger on a
        deep network that was trained without attacks, and CROWN's on the others.
        """
        share = math.inf if at_any_cost else self.budgets * _ALLOWANCE.get() / rows
        budget = max(min(self.most, share), self.in_full)
        by_crown = norm == "linf" and CUBE_TRIALS * self.crown <= budget
        ball = budget - CUBE_TRIALS * self.crown if by_crown else budget
        if at_any_cost:
            if self.least == math.inf and not by_crown:
                raise UnsupportedModel(f"the local certificate needs {_MEMORY}; use method='auto'")
            ball = max(ball, HEADROOM * self.least)
        in_a_ball = HEADROOM * self.least <= ball < math.inf

        note = None
        if norm == "linf" and in_a_ball and not by_crown:
            note = "CROWN would take too long, so the cubes lie inside l2 balls"
        elif not (at_any_cost or by_crown):
            note = self._shortfall(rows, ball)
        return LocalPlan(ball if in_a_ball else None, by_crown, note)

    def _shortfall(self, rows: int, allowed: float) -> str | None:
        if self.least == math.inf:
            return OUT_OF_MEMORY
        if HEADROOM * self.least > allowed:
            times = HEADROOM * self.least / allowed
            return f"{_FALLBACK} {times:,.1f} times the work allowed for {rows} rows; {_REMEDY}"
        if allowed < min(self.usual, _NEARLY_ALL * self.most):
            return f"the local bound was cut short to fit {rows} rows; {_REMEDY}"
        return None
