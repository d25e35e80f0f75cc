"""The local certificate in l2.

At a trial radius r, the ellipsoid and the backward bound show how far the gaps last if no move is
longer than r. So every trial proves the smaller of the two, and no choice of r can make it unsound.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stablib.engine.certificates.core import ellipsoid, energy, semidefinite
from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.generators import Generators
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.sectors import Region


class Proposer(ellipsoid.Proposer, Protocol):
    """Chooses everything in one trial."""

    @property
    def rivals(self) -> int:
        """How many of the nearest rivals get the backward bound."""

    def for_gaps(
        self, regions: dict[int, Region], rows: Tensor, gaps: Tensor, reached: Tensor
    ) -> energy.Proposer:
        """Choose multipliers for these rivals, which the ellipsoid alone holds off to `reached`."""


@dataclass(frozen=True)
class BallProof:
    """A batch of points, with the largest radius that any trial has proven for each."""

    points: Points
    first: Generators
    _radius: Tensor

    @staticmethod
    def of(points: Points, first: Generators) -> "BallProof":
        return BallProof(points, first, torch.zeros_like(points.gaps[:, 0]))

    @property
    def radius(self) -> Tensor:
        return self._radius.clone()

    def attempt(
        self,
        rows: Tensor,
        radius: Tensor,
        proposer: Proposer,
        relaxer: Callable[[Tensor, Tensor], semidefinite.Proposer] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Try a radius on these rows of the batch, and keep what it proves.

        Given `relaxer`, the semidefinite bound follows. It is handed the radius and each rival's.
        Returns the radius that the bounds hold for, and the one at which they reach a gap.
        """
        points = self.points.taken(rows)
        found = ellipsoid.propagate(points, self.first, radius.clone(), proposer)
        if found is None:
            return radius, 0 * radius
        reached = (points.gaps / points.differences(found.scores).norm(dim=1)).nan_to_num(0)
        plain, nearest = reached.topk(min(proposer.rivals, reached.shape[1]), largest=False)
        rivals, gaps = points.rivals(nearest), points.gaps.gather(1, nearest)
        multipliers = ask(proposer.for_gaps, found.regions, rivals, gaps, plain)
        rise = energy.rise_of(points, found.regions, points.output, rivals, multipliers)
        bounds: Iterable[Tensor] = [reached.scatter(1, nearest, plain.fmax(rise.reaching(gaps)))]
        if relaxer:
            (reached,), edge = bounds, found.radius[:, None]
            room = points.room and (points.room[0].maximum(-edge), points.room[1].minimum(edge))
            relaxation = semidefinite.Relaxation(points, found.regions, room)
            tuner = ask(relaxer, found.radius, reached)
            later = semidefinite.tightened(relaxation, points.gaps, reached, tuner)
            bounds = itertools.chain(bounds, later)
        for reached in bounds:
            self._radius[rows] = self._radius[rows].fmax(found.radius.minimum(reached.amin(1)))
        return found.radius, reached.amin(1)
