"""Released helpers that nothing calls any more. `moved.py` hands them out, with a warning."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stablib.certificates import local
from stablib.certificates.core import ellipsoid
from stablib.certificates.core.backward import Points
from stablib.certificates.core.ball import BallProof
from stablib.certificates.core.cube import Crown
from stablib.certificates.core.energy import Rise, rise_of
from stablib.certificates.core.generators import Blocks, Generators, first_generators
from stablib.certificates.core.matrices import confirmed_top
from stablib.certificates.core.sectors import Region
from stablib.certificates.tuning import ball
from stablib.certificates.tuning.adam import adam
from stablib.certificates.tuning.energy import Choices, smooth_top, tuned_choices
from stablib.certificates.tuning.multipliers import lanczos, proposed
from stablib.certificates.tuning.trial import OVERLAPS, Trial
from stablib.certificates.tuning.work import PER_SECOND, POINT_BUDGET
from stablib.moved import formerly
from stablib.network.activations import KINDS
from stablib.network.graph import Graph, lowered
from stablib.network.inputs import Box
from stablib.network.layers import RELU, Dense
from stablib.network.oracle import prepare_function
from stablib.network.setup import set_up
from stablib.schedule import ALLOWANCE

ADVICE = {
    **dict.fromkeys(("ACTIVATIONS", "BENDS"), "use stablib.network.activations.KINDS"),
    **dict.fromkeys(("Cases", "Cube", "proven"), "use stablib.certified_error"),
    **dict.fromkeys(("Knobs", "rise", "tuned_radii"), "use stablib.certificates.core.energy"),
    **dict.fromkeys(("Refine", "enclose"), "use stablib.certificates.core.ellipsoid.propagate"),
    **dict.fromkeys(("AUTO_BUDGET", "search_work"), "pass seconds to the measurement"),
    "Lines": "a table is now read as a DataFrame",
    "Part": "use stablib.compare",
    "ball_radius": "use stablib.certified_radius",
    "examined": "use stablib.network.setup.set_up",
    "consult": "it is now called prepare_function",
    "descend": "it is now stablib.certificates.tuning.adam.adam",
    "local_radius": "use stablib.certified_radius",
    "multipliers": "use stablib.certificates.core.ellipsoid.checked_multipliers",
    "top_eigenvalue": "use stablib.certificates.core.matrices.confirmed_top",
}

AUTO_BUDGET = ALLOWANCE * PER_SECOND
ACTIVATIONS = {name: (kind.function, kind.slopes) for name, kind in KINDS.items()}
BENDS = {name: KINDS[name].bends for name in ("relu6", "hardtanh", "gelu", "silu")}
Lines = list[tuple[int, list[str]]]
Part = tuple[Any, Any]
Knobs = dict[int, tuple[Tensor, Tensor]]
Refine = Callable[[int, Tensor, dict[int, Region]], tuple[Tensor, Tensor]]
consult = prepare_function


@dataclass(frozen=True)
class Cases:
    point: Tensor
    rows: Tensor
    lead: Tensor
    knobs: dict[int, Tensor]

    def taken(self, i: Tensor) -> "Cases":
        knobs = {layer: values[:, i] for layer, values in self.knobs.items()}
        return Cases(self.point[i], self.rows[i], self.lead[i], knobs)


class Cube(Crown):
    @staticmethod
    def of(points: Points, radius: Tensor, budget: float = math.inf) -> "Cube":
        return Cube(**vars(local.crown(points, radius, budget)))


def proven(cube: Crown, leads: Tensor, most_cases: int) -> Tensor:
    return local.proven_by_cases(cube, leads, max(1, most_cases))


def descend(
    loss: Callable[[], Tensor], knobs: list[Tensor], steps: int, rate: float
) -> Iterator[None]:
    return adam(loss, knobs, steps, rate)


def examined(model: Any, x: Any, box: Box, threshold: float | None) -> tuple[Any, Tensor]:
    setup = set_up(model, x, box, threshold, scale=1)
    return setup.model, setup.x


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
    first, radii = first_generators(Points.of(graph, x[:1], labels[:1])), []
    for i in torch.arange(len(x), device=x.device).split(1):
        proof = BallProof.of(Points.of(graph, x[i], labels[i], box, stray), first)
        if enough is None:
            ball.search(proof, known[i], budget, light_tuning)
        else:
            ball.try_radius(proof, known[i], budget, light_tuning, enough[i])
        radii.append(proof.radius)
    return torch.cat(radii)


@formerly(brisk="light_tuning")
def search_work(usual: float, light_tuning: bool) -> float:
    return 2 * (usual + ball.THOROUGH * (usual > ball.QUICK and not light_tuning))


def local_radius(layers: Sequence[Dense], x: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    chain = Graph(tuple(part for layer in layers for part in (layer, RELU))[:-1])
    graph = lowered(chain.to(torch.float64))
    return ball_radius(graph, x.double(), labels, None, known.double()).to(known)


def top_eigenvalue(matrices: Tensor) -> Tensor:
    return confirmed_top(matrices, lanczos(matrices))


def multipliers(
    columns: Tensor, cost: Tensor, probes: Tensor, noise: Tensor, evenly: bool
) -> ellipsoid.Multipliers:
    proposal = proposed(columns, cost, probes, noise, evenly)
    return ellipsoid.checked_multipliers(columns, proposal, lanczos)


def enclose(
    points: Points,
    first: Generators,
    radius: Tensor,
    gradients: dict[int, Tensor],
    allowed: dict[int, Tensor] | None = None,
    refine: Refine | None = None,
    overlaps: bool = False,
) -> ellipsoid.Enclosure | None:
    """The core takes no limits on trust, so any `refine` only asks for its own narrowing."""

    class AsReleased(Trial):
        def to_narrow(self, i: int, reach: Tensor, regions: dict[int, Region]) -> Tensor | None:
            return super().to_narrow(i, reach, regions) if refine else None

        def multipliers(
            self, i: int, region: Region, blocks: Blocks, columns: Tensor
        ) -> ellipsoid.Proposal:
            keeps = overlaps and 1 < region.index.shape[1] <= OVERLAPS
            return replace(super().multipliers(i, region, blocks, columns), keep_overlap=keeps)

    trial = AsReleased(points, radius, gradients, allowed, is_thorough=True)
    return ellipsoid.propagate(points, first, radius, trial)


def rise(
    points: Points,
    regions: dict[int, Region],
    value: int,
    rows: Tensor,
    aim: Tensor,
    knobs: Knobs,
    proven: bool = True,
) -> Rise:
    choices = Choices(aim, value == points.output, knobs)
    top = None if proven else smooth_top
    return rise_of(points, regions, value, rows, choices, unchecked_top=top)


def tuned_radii(
    points: Points, regions: dict[int, Region], rows: Tensor, gaps: Tensor, aim: Tensor, steps: int
) -> Tensor:
    choices = tuned_choices(points, regions, rows, gaps, aim=aim, steps=steps)
    return rise_of(points, regions, points.output, rows, choices).reaching(gaps)
