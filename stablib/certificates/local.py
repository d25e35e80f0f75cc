"""The local certificates. Each opens a proof, lets `tuning` work on it, and reads what it holds."""

import math

from torch import Tensor

from stablib.certificates.core.backward import Points
from stablib.certificates.core.ball import BallProof
from stablib.certificates.core.cases import CaseProof
from stablib.certificates.core.cube import Crown, CubeProof
from stablib.certificates.core.generators import first_generators, live_widths
from stablib.certificates.core.guard import untouched
from stablib.certificates.tuning import ball, branching, cube
from stablib.certificates.tuning.work import POINT_BUDGET
from stablib.moved import formerly
from stablib.network.graph import Graph
from stablib.network.inputs import Box, batches
from stablib.resuming import in_parts

_BATCH_VALUES = 2**20  # of generators; small networks gain from batches, and large ones do not


@formerly(positional=True, brisk="light_tuning")
def ball_radius(
    graph: Graph,
    x: Tensor,
    labels: Tensor,
    box: Box,
    known: Tensor,
    *,
    budget: float = POINT_BUDGET,
    enough: Tensor | None = None,
    light_tuning: bool = False,
    stray: float = 0,
) -> Tensor:
    """Prove an l2 radius for each row of x, from at most about `budget` work on each.

    The graph is `lowered`, and `known` holds positive radii, which only steer the search. Given
    `enough`, only those radii are tried. `light_tuning` leaves out what larger networks would get
    besides. Every gap first gives up `stray`.
    """
    one = Points.of(graph, x[:1], labels[:1])
    first = first_generators(one)
    generators = sum(block.shape[1] for block in max(first.values(), key=len))
    size = generators * max(live_widths(graph, one.shapes)[max(first) :])

    def proven(i: slice) -> Tensor:
        proof = BallProof.of(Points.of(graph, x[i], labels[i], box, stray), first)
        with untouched(proof.points, first, known, enough):
            if enough is None:
                ball.search(proof, known[i], budget, light_tuning)
            else:
                ball.try_radius(proof, known[i], budget, light_tuning, enough[i])
        return proof.radius

    return in_parts("certifying", batches(x, _BATCH_VALUES, size), proven, x)


def cube_radius(points: Points, known: Tensor) -> Tensor:
    """Prove an l-infinity radius for each point, at least the `known` one, which is trusted."""
    proof = CubeProof(points, known.clone())
    with untouched(points):
        cube.search(proof)
    return proof.radius


def crown(points: Points, radius: Tensor, budget: float = math.inf) -> Crown:
    """Bound the network on a cube of one radius for each point."""
    with untouched(points):
        return Crown.within(points, radius, cube.LineChoices(points, budget))


def proven_by_cases(bounds: Crown, leads: Tensor, most_cases: int) -> Tensor:
    """Say for each point whether no rival can gain its lead, from at most so many cases."""
    proof = CaseProof.of(bounds, leads)
    if most_cases:
        with untouched(bounds):
            branching.branch(proof, most_cases)
    return proof.proven
