"""What the ellipsoid will prove at a trial radius, and at what cost. Guesses, which steer only."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stablib.certificates.backward import RIVALS, Points
from stablib.certificates.multipliers import signs
from stablib.certificates.sectors import Wedges
from stablib.network.graph import Graph
from stablib.network.layers import Activation, Conv, Dense, Layer, Reshape, Take, without_bias

# Work is counted in float64 multiplications, of which one core does about 2e10 a second.
PER_SECOND = 2e10
MOST_VALUES = 2e8  # held at once, which is 1.6 GB
MERGED_WIDTH = 1024  # beyond it, merging generators costs more than it saves
EXACT_WIDTH = 8192  # beyond it, so does the exact widening for a few undecided neurons
GROWTH, EVEN_GROWTH = 0.8, 1.5  # fitted on MLPs, small CNNs, a VGG and a ResNet


@dataclass(frozen=True)
class Forecast:
    points: Points
    gradients: dict[
        int, Tensor
    ]  # of the gaps, over each activation's output. Near ones weigh more.
    lengths: dict[int, Tensor]  # of the gradient of each activation's input
    linear: Tensor  # the distance to the boundary, were the model linear
    slope: Tensor  # the length of all `gradients` at the input

    @staticmethod
    def of(points: Points) -> "Forecast":
        gaps, nearest = points.gaps.topk(min(RIVALS, points.gaps.shape[1]), largest=False)
        gradients, slopes = {}, points.slopes
        weights = (gaps.amin(1, keepdim=True) / gaps).nan_to_num(1).square().clamp(min=1e-6)

        def exactly(i: int, c: Tensor) -> Tensor:
            gradients[i] = c * weights[:, :, None]
            return c * slopes[i][:, None]

        at_input = points.carried_back(points.output, points.rivals(nearest), exactly).norm(dim=2)
        probes = [signs(gaps, 1, 16, points.shapes[0].numel()).expand(len(gaps), -1, -1)]
        for i, (layer, sources) in enumerate(points.graph.nodes, 1):
            if i in slopes:
                probes.append(probes[sources[0]] * slopes[i][:, None])
            else:
                inputs = (probes[s].reshape(-1, *points.shapes[s]) for s in sources)
                probes.append(without_bias(layer)(*inputs).reshape(len(gaps), 16, -1))
        lengths = {i: probes[s].square().mean(1).sqrt() for i, _, s in points.activations()}
        linear = (gaps / at_input).amin(1)
        return Forecast(points, gradients, lengths, linear, (at_input * weights).norm(dim=1))

    def at(self, radius: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """The radius that would be proven, and each layer's number of undecided neurons."""
        radius = radius.to(self.linear)
        growth, counts = torch.ones_like(radius), {}
        for i, layer, source in self.points.activations():
            reach = (growth * radius)[:, None] * self.lengths[i]
            spread = Wedges.of(layer, self.points.values[source], -reach, reach).sector()[1]
            counts[i] = (spread > 0).sum(1)
            added = (self.gradients[i].square().sum(1).sqrt() * spread * self.lengths[i]).sum(1)
            rate = EVEN_GROWTH if reach.shape[1] > EXACT_WIDTH else GROWTH
            growth *= 1 + rate * (added / self.slope / counts[i].to(added) ** 0.35).nan_to_num(0)
        return self.linear / growth, counts

    def provable(self) -> Tensor:
        return self._largest(lambda radius: self.at(radius)[0] >= radius)

    def cost(self, radius: Tensor) -> Tensor:
        return work(self.points.graph, self.points.shapes, self.at(radius)[1])

    def affordable(self, budget: float) -> Tensor:
        return self._largest(lambda radius: self.cost(radius) <= budget)

    def _largest(self, is_fine: Callable[[Tensor], Tensor]) -> Tensor:
        radius = self.linear * math.exp(-4)
        for k in range(8):  # bisection, in logarithms
            radius = radius * torch.where(is_fine(radius), 2 / 2**k, -2 / 2**k).to(radius).exp()
        return radius


def widens_evenly(generators: Any, undecided: Any, width: int) -> Any:
    """Whether the exact widening would cost too much for what it saves."""
    return (4 * undecided < generators) & (width > EXACT_WIDTH)


def work(graph: Graph, shapes: list[torch.Size], counts: dict[int, Tensor]) -> Tensor:
    """Of one pass, for each point; infinite if it would not fit in memory."""
    n = graph.last.bias.new_tensor(shapes[0].numel(), dtype=torch.float32)
    total, widths, has_started = 0 * n, live_widths(graph, shapes), False
    narrowest = narrowest_layers(graph, shapes)
    for i, layer, _, _ in graph.walk():
        if isinstance(layer, Activation):
            total = total.where(n * widths[i] <= MOST_VALUES, math.inf)
            if widths[i] <= MERGED_WIDTH:
                total, n = total + has_started * n * widths[i] ** 2, n.clamp(max=widths[i])
            k, width, has_started = (
                counts[i].to(n),
                widths[min(j for j in narrowest if j >= i)],
                True,
            )
            side = k.minimum(n)
            exact = ~widens_evenly(n, k, width) * (2 * k).minimum(n / 2 + k / 4) * n * width
            total, n = total + n * k * (side / 2 + 300) + side**3 / 2 + exact, n + k
            total = total + 1e4 * shapes[i].numel()
        total = total + (has_started * n + 200) * per_row(layer, shapes[i])
        total = total.where(n * widths[i] * has_started <= MOST_VALUES, math.inf)
    return total


def live_widths(graph: Graph, shapes: list[torch.Size]) -> list[int]:
    """After each layer, the number of neurons in the values that are still needed."""
    widths = [shapes[0].numel()]
    for i, _, _, spent in graph.walk():
        widths.append(widths[-1] + shapes[i].numel() - sum(shapes[s].numel() for s in spent))
    return widths


def narrowest_layers(graph: Graph, shapes: list[torch.Size]) -> set[int]:
    """From each activation up to the next, the layer after which the fewest neurons are live."""
    widths, runs = live_widths(graph, shapes), list[list[int]]()
    for i, layer in enumerate(graph.layers, 1):
        runs += [[]] if isinstance(layer, Activation) else []
        runs[-1:] = [[*run, i] for run in runs[-1:]]
    return {min(run, key=widths.__getitem__) for run in runs}


def per_row(layer: Layer, shape: torch.Size) -> float:
    """Of one row through a layer. Moving a value costs as much as dozens of multiplications."""
    match layer:
        case Dense():
            return layer.weight.numel()
        case Conv():
            return shape.numel() * (2 * layer.weight[0].numel() + 40)
        case Take():
            return 150 * shape.numel()
    return 0 if isinstance(layer, Reshape) else 50 * shape.numel()
