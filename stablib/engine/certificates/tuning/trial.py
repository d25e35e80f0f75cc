"""Proposals for everything in one trial of the l2 certificate."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.ellipsoid import Proposal
from stablib.engine.certificates.core.generators import Blocks, live_widths, narrowest_layers
from stablib.engine.certificates.core.sectors import Region, Wedges
from stablib.engine.certificates.tuning.energy import Choices, tuned_choices
from stablib.engine.certificates.tuning.forecast import RIVALS
from stablib.engine.certificates.tuning.multipliers import lanczos, proposed
from stablib.engine.certificates.tuning.work import widens_evenly
from stablib.engine.network.layers import Activation

_LIGHT_RIVALS = 5  # the farther ones seldom decide the radius
_THOROUGH_STEPS, _LIGHT_STEPS = 40, 6  # of Adam. Light tuning costs about as much as the ellipsoid.
_TUNING_GAIN = 1.3  # what tuning is expected to add to the ellipsoid's own radius
OVERLAPS = 1100  # the most undecided neurons whose VᵀV is kept, since each step multiplies by it
REFINING = 5e5  # the most work on narrowing ranges, as ends × undecided neurons ahead of them
_MOST_SHRINKING = 0.9  # of the radius at one layer, so that one crowded layer does not end a trial


@dataclass
class Trial:
    """A proposer for `BallProof.attempt`.

    Attributes:
        aim: the trial's radius, (points,).
        gradients: rows over each activation's output, which the multipliers should keep short.
        allowed: undecided neurons for each layer. While there have been more, the radius shrinks.
        is_thorough: tune longer, and use the box and the overlaps.
    """

    points: Points
    aim: Tensor
    gradients: dict[int, Tensor]
    allowed: dict[int, Tensor] | None
    is_thorough: bool
    _planned: Tensor | int = 1
    _used: Tensor | int = 1

    @property
    def rivals(self) -> int:
        return RIVALS if self.is_thorough else _LIGHT_RIVALS

    def to_narrow(self, i: int, reach: Tensor, regions: dict[int, Region]) -> Tensor | None:
        """In a box, pick the ends that lie beyond a bend."""
        if not (self.points.room and self.is_thorough):
            return None
        layer, (value,) = self.points.graph.nodes[i - 1]
        assert isinstance(layer, Activation)
        z, sides = self.points.values[value], ((0 * reach, reach), (-reach, 0 * reach))
        bent = torch.cat([Wedges.of(layer, z, *side).sector()[1] for side in sides], 1)
        count = int((bent > 0).sum(1).max())
        ahead = sum(region.index.shape[1] for region in regions.values())
        return bent.topk(count).indices if 0 < count * (1 + ahead) < REFINING else None

    def for_ends(self, count: int) -> Choices:
        return Choices(self.aim[:, None].expand(-1, count))

    def radius(self, i: int, region: Region, radius: Tensor) -> Tensor:
        if not self.allowed:
            return radius
        self._planned = self._planned + self.allowed[i].to(radius)
        self._used = self._used + (region.spread > 0).sum(1)
        return radius * (self._planned / self._used).clamp(_MOST_SHRINKING, 1)

    def multipliers(self, i: int, region: Region, blocks: Blocks, columns: Tensor) -> Proposal:
        rows, (_, generators, undecided) = self.gradients[i], columns.shape
        onwards, size = rows * region.slope[:, None], rows.square().sum(1).sqrt()
        probes = torch.cat([onwards @ block.mT for block in blocks], 2)
        # A neuron without a gradient here may still gain one nearby.
        influence = size / size.mean(1, keepdim=True).clamp(min=torch.finfo(size.dtype).tiny) + 1
        cost, noise = (region.spread * t.gather(1, region.index) for t in (influence, size))
        evenly = widens_evenly(generators, undecided, self._width_when_widened(i))
        proposal = proposed(columns, cost, probes, noise, evenly)
        return replace(proposal, keep_overlap=self.is_thorough and 1 < undecided <= OVERLAPS)

    def top_eigenvalue(self, gram: Tensor) -> Tensor:
        return lanczos(gram)

    def for_gaps(
        self, regions: dict[int, Region], rows: Tensor, gaps: Tensor, reached: Tensor
    ) -> Choices:
        aim = (_TUNING_GAIN * reached).fmin(2 * self.aim[:, None])
        steps = _THOROUGH_STEPS if self.is_thorough else _LIGHT_STEPS
        return tuned_choices(self.points, regions, rows, gaps, aim=aim, steps=steps)

    def _width_when_widened(self, i: int) -> int:
        layout = self.points.graph, self.points.shapes
        return live_widths(*layout)[min(j for j in narrowest_layers(*layout) if j >= i)]
