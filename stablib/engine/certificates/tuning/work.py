"""What a certificate costs, in float64 multiplications. No clock is read, so results repeat."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.generators import live_widths, merged_width, narrowest_layers
from stablib.engine.network.graph import Graph
from stablib.engine.network.layers import Activation, Conv, Dense, Layer, Reshape, Take
from stablib.engine.network.memory import most_values

PER_SECOND = 2e10  # on one core
POINT_BUDGET = 50 * PER_SECOND  # the most that one point gets
EXACT_WIDTH = 8192  # beyond it, exact widening for a few undecided neurons costs more than it saves

# What moving a value costs, as so many multiplications.
_COPY, _GATHER, _UNFOLD = 50, 150, 40
_SECTOR = 1e4  # for each neuron, in the many small passes that find its sector
_CHOOSING = 300  # for each entry of V, in the passes that choose λ
_BACKWARD_ROWS = 200  # through each layer, to tune the backward bound
_FINAL_ROWS = 20  # of CROWN's, for the rivals


def widens_evenly(generators: Any, undecided: Any, width: int) -> Any:
    """Say whether the exact widening would cost too much for what it saves."""
    return (4 * undecided < generators) & (width > EXACT_WIDTH)


def work(graph: Graph, shapes: list[torch.Size], counts: dict[int, Tensor]) -> Tensor:
    """Estimate one pass of the ellipsoid, given each layer's undecided neurons for each point.

    It is infinite if the pass would not fit in memory.
    """
    widths, narrowest = live_widths(graph, shapes), narrowest_layers(graph, shapes)
    generators = graph.last.bias.new_tensor(shapes[0].numel(), dtype=torch.float32)
    total, most = 0 * generators, most_values(generators)
    is_own = False  # ahead of the first activation, all points share their generators
    for i, layer, _, _ in graph.walk():
        if isinstance(layer, Activation):
            total = total.where(generators * widths[i] <= most, math.inf)
            if widths[i] <= merged_width(graph):
                if is_own:
                    total = total + generators * widths[i] ** 2
                generators = generators.clamp(max=widths[i])
            undecided = counts[i].to(generators)
            width = widths[min(j for j in narrowest if j >= i)]
            total = total + _widening(generators, undecided, width) + _SECTOR * shapes[i].numel()
            generators, is_own = generators + undecided, True
        rows = generators + _BACKWARD_ROWS if is_own else _BACKWARD_ROWS
        total = total + rows * per_row(layer, shapes[i])
        if is_own:
            total = total.where(generators * widths[i] <= most, math.inf)
    return total


def _widening(generators: Tensor, undecided: Tensor, width: int) -> Tensor:
    side = undecided.minimum(generators)
    gram_and_factor = generators * undecided * (side / 2 + _CHOOSING) + side**3 / 2
    solving = (2 * undecided).minimum(generators / 2 + undecided / 4) * generators * width
    return gram_and_factor + solving.masked_fill(widens_evenly(generators, undecided, width), 0)


def per_row(layer: Layer, shape: torch.Size) -> float:
    """Estimate one row's passage through a layer with that shape of output."""
    match layer:
        case Dense():
            return layer.weight.numel()
        case Conv():
            return shape.numel() * (2 * layer.weight[0].numel() + _UNFOLD)
        case Take():
            return _GATHER * shape.numel()
        case Reshape():
            return 0
    return _COPY * shape.numel()


def row_costs(points: Points) -> list[float]:
    """Estimate, for each value, the carrying of one row from it back to the input."""
    costs = [float(_COPY * points.shapes[0].numel())]
    for layer, shape in zip(points.graph.layers, points.shapes[1:], strict=True):
        costs.append(costs[-1] + per_row(layer, shape))
    return costs


def cube_work(points: Points) -> float:
    """Estimate CROWN for one point, if both ends of every neuron have to be narrowed."""
    costs, later = row_costs(points), list(points.activations())[1:]
    narrowing = sum(2 * costs[s] * points.shapes[s].numel() for _, _, s in later)
    return narrowing + _FINAL_ROWS * costs[-1]


def cost_per_point(layers: Sequence[Dense]) -> float:
    """Estimate roughly one pass of the ellipsoid through dense layers."""
    return sum(layer.weight.numel() * sum(layer.weight.shape) for layer in layers[1:])
