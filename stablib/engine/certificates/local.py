"""The local certificates. Each opens a proof, lets `tuning` work on it, and reads what it holds."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stablib.engine.certificates.core import semidefinite
from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.ball import BallProof
from stablib.engine.certificates.core.cases import CaseProof
from stablib.engine.certificates.core.cube import Crown, CubeProof
from stablib.engine.certificates.core.guard import untouched
from stablib.engine.certificates.tuning import branching, cube, lines
from stablib.engine.certificates.tuning.semidefinite import Round, Tuner
from stablib.engine.certificates.tuning.work import work


def in_balls(proof: BallProof, tune: Callable[[BallProof], None], *given: Tensor) -> None:
    """Let tuning make its trials. `given` holds whatever else it is handed."""
    with untouched(proof.points, proof.first, given):
        tune(proof)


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


def retuned(bounds: Crown, radius: float, steps: int) -> Crown:
    """Bound the same cubes again, through lines that were tuned for their gaps."""
    with untouched(bounds):
        choices = cube.LineChoices(bounds.points, tuned=lines.tuned_slopes(bounds, steps))
        return Crown.within(bounds.points, torch.full_like(bounds.low[:, 0], radius), choices)


def proven_by_cases(
    bounds: Crown, leads: Tensor, most_cases: int
) -> tuple[Tensor, list[branching.Left]]:
    """Say for each point whether no rival can gain its lead, from at most so many cases.

    Also returns the cases that were left open, which prove nothing.
    """
    proof = CaseProof.of(bounds, leads)
    with untouched(bounds):
        left = branching.branch(proof, most_cases) if most_cases else []
    return proof.proven, left


def proven_by_relaxing(
    bounds: Crown, leads: Tensor, effort: Round, budget: float
) -> tuple[Tensor, Tensor]:
    """Say the same from the semidefinite bound, where it takes at most `budget` work.

    Also returns the largest share of a lead that a rival seems able to gain, which proves nothing.
    """
    points, rises = bounds.points, bounds.rises()
    relaxation = semidefinite.Relaxation(points, bounds.regions, (bounds.low, bounds.high))
    reached = torch.zeros_like(leads).masked_fill_(rises < leads, math.inf)
    counts = {i: leads.new_tensor(region.index.shape[1]) for i, region in bounds.regions.items()}
    tuner = Tuner(torch.zeros_like(leads[:, 0]), rises / leads, effort)
    if work(points.graph, points.shapes, counts) <= budget:
        with untouched(bounds, leads):
            *_, reached = reached, *semidefinite.tightened(relaxation, leads, reached, tuner)
    return reached.isinf().all(1), tuner.shares.amax(1)
