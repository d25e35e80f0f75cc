"""A proof by cases, for what CROWN leaves open.

A neuron is split at its bend, which makes a ReLU linear in each half. The two cases cover all that
the one before covered, whichever neuron it is. A point is proven once none of its cases is open.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.engine.certificates.core.cube import Crown, greatest
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.sectors import Region

# From a layer's number and c, to b. The axes are case, one objective, and undecided neuron.
Proposer = Callable[[int, Tensor], Tensor]


@dataclass
class CaseProof:
    """The open cases. Each is a point, a rival, and a side of the bend for some neurons."""

    crown: Crown
    given_up: Tensor  # for each point
    point: Tensor  # this and the rest are for each case
    rows: Tensor  # the rival's score less the label's
    lead: Tensor  # which that must not reach
    rise: Tensor  # the least bound on it so far
    sides: dict[int, Tensor]  # by layer and undecided neuron: -1 below the bend, 1 above, 0 free
    regions: dict[int, Region]

    @staticmethod
    def of(crown: Crown, leads: Tensor) -> "CaseProof":
        """Open a case for each rival that CROWN lets gain its lead, (points, rivals)."""
        point, place = (~(crown.rises() < leads)).nonzero(as_tuple=True)
        lead, regions = leads[point, place], {i: r.rows(point) for i, r in crown.regions.items()}
        return CaseProof(
            crown=crown,
            given_up=torch.zeros_like(leads[:, 0], dtype=torch.bool),
            point=point,
            rows=crown.points.taken(point).rivals(place[:, None]),
            lead=lead,
            rise=torch.full_like(lead, torch.inf),
            sides={i: torch.zeros_like(region.z) for i, region in regions.items()},
            regions=regions,
        )

    @property
    def is_open(self) -> Tensor:
        return ~(self.rise < self.lead)

    @property
    def proven(self) -> Tensor:
        """Whether no rival of each point can gain as much as its lead."""
        return (~self.given_up).index_fill(0, self.point[self.is_open], False)

    def attempt(self, proposer: Proposer) -> tuple[Tensor, dict[int, Tensor], Tensor]:
        """Bound every case, and keep the bound if it is better.

        Also returns each neuron's term of that bound, and its slopes over the input.
        """
        points, terms = self.crown.points, {}

        def relax(i: int, c: Tensor) -> Tensor:
            region = self.regions[i]
            own = region.undecided(c)
            b = region.moderated(own, ask(proposer, i, own))
            terms[i] = region.excess(own, b, self.sides[i])
            return region.onwards(c, b)

        g = points.carried_back(points.output, self.rows, relax)
        at_input = greatest(g, self.crown.low[self.point], self.crown.high[self.point])
        total = sum((term.sum(2) for term in terms.values()), at_input)[:, 0]
        self.rise = self.rise.fmin(total.detach().where(total.isfinite(), torch.inf))
        return total, terms, g[:, 0]

    def split(self, neuron: Tensor, give_up: Tensor) -> Tensor:
        """Give up on some points, and halve each open case of the others at one neuron's bend.

        `neuron` counts through the undecided ones of all layers. Returns each new case's parent.
        """
        self.given_up |= give_up
        halved = (self.is_open & ~self.given_up[self.point]).nonzero()[:, 0]
        parent = halved.repeat(2)
        self.point, self.rows, self.lead = self.point[parent], self.rows[parent], self.lead[parent]
        self.rise = torch.full_like(self.lead, torch.inf)
        self.regions = {i: region.rows(parent) for i, region in self.regions.items()}
        side = self.lead.new_tensor([-1, 1]).repeat_interleave(len(halved))[:, None]
        neuron = neuron[parent, None]
        for i, sides in self.sides.items():
            is_chosen = neuron == torch.arange(sides.shape[1], device=neuron.device)
            self.sides[i] = side.where(is_chosen, sides[parent])
            neuron = neuron - sides.shape[1]
        return parent
