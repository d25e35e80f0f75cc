"""The greatest value of g(t) = c·f(t) - b·t over a range, for a curved activation f.

Between two bends g is convex or concave. If convex, it is greatest at an end. If concave, it lies
below its tangent at any point τ. So the larger of those two bounds holds, whichever is the case. A
table gives the τ at which that tangent is level, and an error there only weakens the bound.
"""

import functools
import math
from itertools import pairwise

import torch
from torch import Tensor

from stablib.engine.network.gradients import input_gradient
from stablib.engine.network.layers import Activation

_ENTRIES, _REACH = 4096, 20.0  # of a table. Beyond that input every curve is as good as straight


@torch.no_grad()
def summit(
    layer: Activation, low: Tensor, high: Tensor, c: Tensor, b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return an input t from `low` to `high`, and how much more than g(t) g can reach there."""
    knots = [low, *(low.clamp(min=bend).minimum(high) for bend in layer.bends), high]
    best, top = low, c * layer(low) - b * low
    bound = top
    for (left, right), table in zip(pairwise(knots), _tables(layer), strict=True):
        touch = _looked_up(*table, b / c).to(c).clamp(left.nextafter(right), right.nextafter(left))
        value, slope = input_gradient(layer, touch)
        rate = c * slope - b
        beyond = torch.maximum(rate * (left - touch), rate * (right - touch))
        at_touch, at_end = c * value - b * touch, c * layer(right) - b * right
        bound = bound.maximum(at_touch + beyond).maximum(at_end)
        for t, height in ((touch, at_touch), (right, at_end)):
            best, top = t.where(height > top, best), top.maximum(height)
    return best, bound - top


def derivative(layer: Activation, z: Tensor) -> Tensor:
    return input_gradient(layer, z)[1]


@functools.cache
def _tables(layer: Activation) -> list[tuple[Tensor, Tensor]]:
    """For each piece between the bends, its slopes in rising order, and where it has them."""
    tables = []
    for ends in pairwise([-_REACH, *layer.bends, _REACH]):
        first, last = map(math.asinh, ends)
        steps = torch.linspace(first, last, _ENTRIES, dtype=torch.float64, device="cpu")
        slopes, order = derivative(layer, inputs := steps[1:-1].sinh()).sort()
        tables.append((slopes, inputs[order]))
    return tables


def _looked_up(slopes: Tensor, inputs: Tensor, wanted: Tensor) -> Tensor:
    """Interpolate. A slope beyond the table's leads to an end of the piece."""
    wanted = wanted.double().nan_to_num(0).contiguous()
    slopes, inputs = slopes.to(wanted.device), inputs.to(wanted.device)
    k = torch.searchsorted(slopes, wanted).clamp_(1, len(slopes) - 1)
    share = (wanted - slopes[k - 1]) / (slopes[k] - slopes[k - 1])
    return inputs[k - 1].lerp(inputs[k], share.nan_to_num_(0).clamp_(0, 1))
