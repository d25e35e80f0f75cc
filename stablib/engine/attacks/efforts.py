"""How hard the search by gradients tries. The benchmark shows what each effort buys."""

import math
from dataclasses import dataclass, replace

Start = tuple[float, float]  # the softness to begin with, and the spread of the starting point


@dataclass(frozen=True)
class Effort:
    # Each stage keeps the most promising rival classes of each sample, those within `slack` of
    # the best and `rivals` at most, and takes `steps` with them: (rivals, slack, steps).
    stages: tuple[tuple[int, float, int], ...]
    shortlist: int  # with more classes than this, the rest are ruled out by a cheap estimate
    restarts: int = 0  # taken from STARTS, for every row
    retries: tuple[float, ...] = (1, 4)  # the spread of each further start, for unsettled rows
    softness: float = 0.5  # of the first descent's first step
    optional: tuple[Start, ...] = ()  # tried on some rows, and on the rest if they paid there
    walk: int = 0  # further steps, where a step or the l-infinity ball makes projections jitter
    scatter: int = 0  # random points around each row, where there are few enough features
    growth: float = 2  # of the pull in a step, at most, or a flat stretch would fling it away
    nudges: int = 32  # estimate the gradients' lengths to about an eighth, for the shortlist


STARTS: tuple[Start, ...] = (
    *((0.3, 2), (0.15, 6), (0, 2), (1, 2), (0, 0), (0.3, 0)),
    *((0, 6), (0.5, 6), (0.15, 0), (0, 1), (0.15, 2), (0, 4)),
)
# For a start that is made because the first descent fell short. A pull that doubles would carry it
# past the near boundaries of a network whose neurons are mostly inactive.
_GENTLE = 1.25
PATIENT = Effort(((7, math.inf, 4), (3, 0.3, 9), (1, 0, 14)), shortlist=16, growth=_GENTLE)
# The same for a shallow MLP that bends, whose passes are cheap enough to follow more rivals.
BROAD = replace(PATIENT, stages=((9, math.inf, 8), (4, 0.5, 9), (1, 0, 14)))
# For a first witness on every row, from a dozen passes.
ROUGH = Effort(((1, 0, 3),), shortlist=1, retries=(), softness=0, nudges=0)
EFFORTS = {
    "low": Effort(((1, 0, 6),), shortlist=12, retries=(), walk=20),
    "default": Effort(
        ((4, 0.22, 3), (2, 0.04, 2), (1, 0, 7)),
        shortlist=16,
        softness=0.2,
        optional=STARTS[:3],
        walk=120,
        scatter=256,
    ),
    "high": Effort(
        ((9, math.inf, 4), (3, 0.15, 9), (1, 0, 19)),
        64,
        len(STARTS),
        softness=0.2,
        walk=400,
        scatter=2048,
        growth=_GENTLE,
    ),
}
# Other models bend more between a sample and the boundary than a shallow MLP does.
GENERAL_DEFAULT = replace(
    EFFORTS["default"],
    softness=0.5,
    optional=STARTS[:2],
    stages=((6, 1.0, 4), (3, 0.2, 8), (1, 0, 18)),
)


def check_effort(effort: str) -> None:
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
