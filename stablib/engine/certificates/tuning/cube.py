"""Proposals for CROWN: the ranges to narrow, and the radii to try."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.cube import CubeProof
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.certificates.tuning.lines import slope_choices
from stablib.engine.certificates.tuning.work import row_costs
from stablib.engine.network.layers import Activation, Conv, Dense

# The search works in logarithms, of the radius and of the share of a gap that the bound takes.
SEARCH_STEPS = 8
_START = math.log(1.5)  # above the radius that is known, since less would not repay a trial
_CLOSE = 0.01  # to the gap, or to a radius that failed, for the search to end
_HOPELESS = 0.2  # below the known radius
_LEAST_EXCESS, _MOST_EXCESS = -3, 9  # beyond these a trial says little about the next
_LEAST_RATE, _MOST_RATE = 0.5, 20  # a linear model has 1, and a deep one far more
_LONGEST_STEP = 3
# The second trial is exact for a linear model. Later ones aim short, so as to count.
_FIRST_MARGIN, _LATER_MARGIN = 1e-7, 3e-3


@dataclass
class LineChoices:
    """A proposer for `Crown.within`. Once `budget` is spent, later layers keep their intervals."""

    points: Points
    budget: float = math.inf
    tuned: dict[int, Tensor] = field(default_factory=dict)  # from `tuned_slopes`

    def to_narrow(self, i: int, value: int, spread: Tensor) -> Tensor | None:
        earlier = self.points.graph.layers[: i - 1]
        is_first = not any(isinstance(layer, Activation) for layer in earlier)
        if is_first and sum(isinstance(layer, Dense | Conv) for layer in earlier) <= 1:
            return None  # the intervals are exact
        count = int((spread != 0).sum(1).max())
        cost = 2 * count * row_costs(self.points)[value]
        if count == 0 or cost > self.budget:
            return None
        self.budget -= cost
        return spread.topk(count).indices

    def slopes(self, i: int, region: Region) -> tuple[Tensor, Tensor]:
        if i not in self.tuned:
            return slope_choices(region)
        upper, lower = (region.undecided(each[:, None]).to(region.z) for each in self.tuned[i])
        return upper, lower


def search(proof: CubeProof) -> None:
    """Make trials on the proof, by secant steps towards the radius at which a gap closes."""
    known = proof.radius.log()
    at, failed = known + _START, torch.full_like(known, math.inf)
    excess, moved = torch.zeros_like(known), torch.full_like(known, math.nan)
    rows = torch.arange(len(known), device=known.device)
    for step in range(SEARCH_STEPS):
        share = proof.attempt(rows, at[rows].exp(), LineChoices(proof.points)).clamp(min=0)
        latest = share.log().nan_to_num(_MOST_EXCESS).clamp(_LEAST_EXCESS, _MOST_EXCESS)
        before, excess = excess, excess.index_put((rows,), latest)
        proven, failed = proof.radius.log(), at.where(excess >= 0, failed)
        rate = ((excess - before) / moved).nan_to_num(1).clamp(_LEAST_RATE, _MOST_RATE)
        following = at - (excess + (_LATER_MARGIN if step else _FIRST_MARGIN)) / rate
        is_close = ((excess < 0) & (excess > -_CLOSE)) | (failed - proven < _CLOSE)
        rows = rows[~(is_close | (following < known - _HOPELESS))[rows]]
        if len(rows) == 0:
            break
        is_between = (proven < following) & (following < failed)
        wanted = following.where(is_between, (proven + failed) / 2) - at
        moved = torch.zeros_like(at).index_put_((rows,), wanted[rows].clamp(max=_LONGEST_STEP))
        at = at + moved
