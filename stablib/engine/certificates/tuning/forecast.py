"""What the ellipsoid will prove at a trial radius, and at what cost. Guesses, which steer only."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.sectors import Wedges
from stablib.engine.certificates.tuning.multipliers import signs
from stablib.engine.certificates.tuning.work import EXACT_WIDTH, work
from stablib.engine.network.layers import without_bias

RIVALS = 9  # the nearest ones, which get the finer bounds. With ten classes that is all.
# How much undecided neurons widen the ellipsoid, when it is widened exactly and when evenly; and
# the power of their number by which they cancel. Fitted on MLPs, small CNNs, a VGG and a ResNet.
GROWTH, EVEN_GROWTH, _CANCELLING = 0.8, 1.5, 0.35
_PROBES = 16  # random moves of the input, which estimate a gradient's length to about a fifth
_LEAST_WEIGHT = 1e-6  # of a far rival
_LOG_SPAN, _HALVINGS = 4, 8  # bisection looks from e⁻⁸ of the linear distance up to it, to 2%


@dataclass(frozen=True)
class Forecast:
    """The network's linearisation at each point.

    Attributes:
        gradients: of the nearest gaps over each activation's output, (points, rivals, neurons).
            The nearer a rival, the more its row weighs.
        lengths: of the gradient of each activation's input, (points, neurons).
        linear: the distance to the boundary, were the model linear, (points,).
        slope: the length of all `gradients` at the input, (points,).
    """

    points: Points
    gradients: dict[int, Tensor]
    lengths: dict[int, Tensor]
    linear: Tensor
    slope: Tensor

    @staticmethod
    def of(points: Points) -> "Forecast":
        gaps, nearest = points.gaps.topk(min(RIVALS, points.gaps.shape[1]), largest=False)
        weights = (gaps.amin(1, keepdim=True) / gaps).nan_to_num(1).square()
        weights, gradients = weights.clamp(min=_LEAST_WEIGHT), {}

        def chain_rule(i: int, c: Tensor) -> Tensor:
            gradients[i] = c * weights[:, :, None]
            return c * points.slopes[i][:, None]

        slopes = points.carried_back(points.output, points.rivals(nearest), chain_rule).norm(dim=2)
        linear, slope = (gaps / slopes).amin(1), (slopes * weights).norm(dim=1)
        return Forecast(points, gradients, _gradient_lengths(points), linear, slope)

    def at(self, radius: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """Guess the radius that a trial would prove, and each layer's undecided neurons."""
        radius = radius.to(self.linear)
        growth, counts = torch.ones_like(radius), {}
        for i, layer, source in self.points.activations():
            reach = (growth * radius)[:, None] * self.lengths[i]
            spread = Wedges.of(layer, self.points.values[source], -reach, reach).sector()[1]
            counts[i] = (spread > 0).sum(1)
            influence = self.gradients[i].square().sum(1).sqrt()
            added = (influence * spread * self.lengths[i]).sum(1) / self.slope
            rate = EVEN_GROWTH if reach.shape[1] > EXACT_WIDTH else GROWTH
            growth *= 1 + rate * (added / counts[i].to(added) ** _CANCELLING).nan_to_num(0)
        return self.linear / growth, counts

    def provable(self) -> Tensor:
        """Guess the largest radius whose trial proves all of it."""
        return self._largest(lambda radius: self.at(radius)[0] >= radius)

    def cost(self, radius: Tensor) -> Tensor:
        """Guess the work of a trial."""
        return work(self.points.graph, self.points.shapes, self.at(radius)[1])

    def affordable(self, budget: float) -> Tensor:
        """Guess the largest radius whose trial stays within the budget."""
        return self._largest(lambda radius: self.cost(radius) <= budget)

    def _largest(self, is_fine: Callable[[Tensor], Tensor]) -> Tensor:
        """Bisect, in logarithms."""
        radius = self.linear * math.exp(-_LOG_SPAN)
        for k in range(1, _HALVINGS + 1):
            step = _LOG_SPAN / 2**k
            radius = radius * torch.where(is_fine(radius), step, -step).to(radius).exp()
        return radius


def _gradient_lengths(points: Points) -> dict[int, Tensor]:
    """Send random moves forwards. A neuron's mean square response is its gradient's square."""
    count = len(points.labels)
    probes = [signs(points.gaps, 1, _PROBES, points.shapes[0].numel()).expand(count, -1, -1)]
    for i, (layer, sources) in enumerate(points.graph.nodes, 1):
        if i in points.slopes:
            probes.append(probes[sources[0]] * points.slopes[i][:, None])
        else:
            inputs = (probes[s].reshape(-1, *points.shapes[s]) for s in sources)
            probes.append(without_bias(layer)(*inputs).reshape(count, _PROBES, -1))
    return {i: probes[s].square().mean(1).sqrt() for i, _, s in points.activations()}
