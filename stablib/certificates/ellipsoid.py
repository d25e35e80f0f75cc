"""Push an ellipsoid through a network, to learn how far each neuron can move.

Let the input move by at most r. The change of every value is kept as Gᵀu for some ‖u‖ ≤ r, where G
starts as the identity. A linear layer acts on the rows of G, its generators, as on a batch.

At an activation, a neuron's input changes by t, at most r times the length of its column. That
gives its sector: the output changes by a·t + w with |w| ≤ s|t|. Let V hold the undecided columns,
each times √λ. Adding λ (w²/s² - t²) ≤ 0 for each of them to ‖u‖² ≤ r² gives

    uᵀ(I - VVᵀ)u + Σ λ w²/s² ≤ r²,

which is an ellipsoid again for any λ ≥ 0 that leaves I - VVᵀ positive definite. So every G is
widened by (I - VVᵀ)^(-1/2), and each undecided neuron gains a generator s/√λ. This is the ECLipsE
recursion with each neuron's own sector in place of [0, 1].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from stablib.certificates.backward import Points
from stablib.certificates.forecast import (
    MERGED_WIDTH,
    MOST_VALUES,
    live_widths,
    narrowest_layers,
    widens_evenly,
)
from stablib.certificates.multipliers import Multipliers, gram_of, is_tall, multipliers
from stablib.certificates.sectors import Region
from stablib.network.inputs import batches
from stablib.network.layers import Activation, Conv, Layer, without_bias

# A value's G, cut into blocks of rows that are small enough for the allocator to reuse. Their axes
# are point, generator and neuron. It has none for the generators that came after it.
Blocks = list[Tensor]
Generators = dict[int, Blocks]  # of each value that is still needed
# From an activation's number, its reach and the regions ahead of it, to its input's limits.
Refine = Callable[[int, Tensor, dict[int, Region]], tuple[Tensor, Tensor]]
OVERLAPS = 1100  # the most undecided neurons whose VᵀV is kept
BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class Enclosure:
    """What holds for all moves up to `radius`, which is NaN for a point where a check failed."""

    radius: Tensor
    regions: dict[int, Region]  # by layer
    scores: Tensor  # their generators


def first_generators(point: Points) -> Generators:
    """Those of the values ahead of the first activation, which are the same for every point."""
    graph, shapes, like = point.graph, point.shapes, point.values[0]
    ones, before = like.new_ones(1, size := shapes[0].numel()), next(point.activations())[0] - 1
    if (width := live_widths(graph, shapes)[before]) == shapes[before].numel() < size:
        rows = point.carried_back(before, like.new_ones(1, width).diag_embed(), lambda _, c: c)
        return _merged({before: [rows.mT]})
    live = {0: _lone(ones, torch.arange(size, device=like.device)[None], size, shapes)}
    for i, layer, sources, spent in graph.walk():
        if isinstance(layer, Activation):
            break
        live[i] = _through(layer, live, sources, spent, shapes)
    return _merged(live)


def enclose(
    points: Points,
    first: Generators,
    radius: Tensor,
    gradients: dict[int, Tensor],
    allowed: dict[int, Tensor] | None = None,
    refine: Refine | None = None,
    overlaps: bool = False,
) -> Enclosure | None:
    """The sectors of every layer and the generators of the scores; None if they outgrow memory.

    Args:
        gradients: rows over each activation's output, which the multipliers should keep short.
        allowed: undecided neurons for each layer. While there have been more, the radius shrinks,
            and what was proven for the larger radius still holds.
    """
    graph, shapes = points.graph, points.shapes
    widths, narrowest = live_widths(graph, shapes), narrowest_layers(graph, shapes)
    live = {s: list(blocks) for s, blocks in first.items()}
    regions: dict[int, Region] = {}
    planned = used = torch.ones_like(radius)
    for i, layer, sources, spent in list(graph.walk())[max(first) :]:
        if isinstance(layer, Activation):
            live, (s,) = _merged(live), sources
            sizes = [block.shape[1] for block in max(live.values(), key=len)]
            old = _padded(live.pop(s) if s in spent else live[s], sizes)
            length = sum(block.square().sum(1) for block in old) ** 0.5
            reach = radius[:, None] * length
            radius = radius.where(reach.isfinite().all(1), torch.nan)
            low, high = refine(i, reach, regions) if refine else (-reach, reach)
            region = Region.of(layer, points.values[s], low, high)
            if allowed:
                planned, used = planned + allowed[i], used + (region.spread > 0).sum(1)
                radius = radius * (planned / used).clamp(0.9, 1)
            if (sum(sizes) + region.index.shape[1]) * widths[i] > 1.3 * MOST_VALUES:
                return None
            width = widths[min(j for j in narrowest if j >= i)]
            evenly = widens_evenly(sum(sizes), region.index.shape[1], width)
            chosen = _chosen(region, old, gradients[i], evenly)
            regions[i] = replace(region, weights=chosen.weights / chosen.top)
            if overlaps and 1 < region.index.shape[1] <= OVERLAPS:
                overlap = gram_of(chosen.columns) / chosen.top[:, None]
                regions[i] = replace(regions[i], overlap=overlap)
            radius = radius.where(chosen.top[:, 0] < 1, torch.nan)
            own = torch.where(region.spread > 0, region.spread / chosen.weights.sqrt(), 0)
            live[i] = [old.pop(0) * region.slope[:, None] for _ in sizes]
            live[i] += _lone(own, region.index, shapes[i].numel(), shapes)
        else:
            live[i] = _through(layer, live, sources, spent, shapes)
        if i in narrowest:  # widening acts on the other axis, so it can wait for this layer
            for s in live:
                live[s] = _padded(live[s], sizes)
                _widen(live[s], chosen, sizes)
    return Enclosure(radius, regions, _joined(live[points.output], len(radius)))


def _chosen(region: Region, blocks: Blocks, rows: Tensor, evenly: bool) -> Multipliers:
    index, size = region.index[:, None], rows.square().sum(1).sqrt()
    columns = [
        b.expand(len(rows), -1, -1).gather(2, index.expand(-1, b.shape[1], -1)) for b in blocks
    ]
    onwards = rows * region.slope[:, None]
    probes = torch.cat([onwards @ block.mT for block in blocks], 2)
    # A neuron without a gradient here may still gain one nearby.
    influence = size / size.mean(1, keepdim=True).clamp(min=torch.finfo(size.dtype).tiny) + 1
    cost, noise = (region.spread * t.gather(1, region.index) for t in (influence, size))
    return multipliers(torch.cat(columns, 1), cost, probes, noise, evenly)


def _widen(blocks: Blocks, chosen: Multipliers, sizes: list[int]) -> None:
    """Multiply the first blocks, of these sizes, by a square root of (I - VVᵀ)⁻¹, in place."""
    v, factor = chosen.columns, chosen.factor
    if factor is None:
        for k in range(len(sizes)):
            blocks[k] = blocks[k] * (1 - chosen.top[:, None]).rsqrt()
        return
    if not is_tall(*v.shape[1:]):
        old = _joined(blocks[: len(sizes)], len(v))
        blocks[: len(sizes)] = solve_triangular(factor, old, upper=False).split(sizes, 1)
        return
    # Andrews's square root of Woodbury's identity: I + V L⁻ᵀ (L + I)⁻¹ Vᵀ, transposed.
    parts, inner = v.split(sizes, 1), v.new_zeros(len(v), v.shape[2], blocks[0].shape[2])
    for part, block in zip(parts, blocks, strict=False):
        inner.baddbmm_(part.mT, block.expand(len(v), -1, -1))
    shifted = factor + torch.eye(v.shape[2], dtype=v.dtype, device=v.device)
    inner = solve_triangular(shifted.mT, solve_triangular(factor, inner, upper=False), upper=True)
    for k, part in enumerate(parts):
        blocks[k] = torch.baddbmm(blocks[k], part, inner)


def _through(
    layer: Layer,
    live: Generators,
    sources: tuple[int, ...],
    spent: set[int],
    shapes: list[torch.Size],
) -> Blocks:
    """The blocks after a linear layer. Spent values leave `live`, and are freed block by block."""
    layer, result = without_bias(layer), []
    for k in range(max(len(live[s]) for s in sources)):
        given = {s: live[s][k] for s in sources if k < len(live[s])}
        batch = max(block.shape[:2] for block in given.values())
        zero = next(iter(given.values())).new_zeros(())
        inputs = [
            given.get(s, zero).expand(*batch, shapes[s].numel()).reshape(-1, *shapes[s])
            for s in sources
        ]
        if isinstance(layer, Conv) and zero.is_cpu and zero.dtype == torch.float64:
            # Its scratch space is many times the input, and should stay in the cache.
            output = torch.cat([layer(inputs[0][i]) for i in batches(inputs[0], 2**14)])
        else:
            output = layer(*inputs)
        result.append(output.reshape(*batch, -1))
        for s in spent & given.keys():
            live[s][k] = zero
    for s in spent:
        del live[s]
    return result


def _lone(sizes: Tensor, index: Tensor, width: int, shapes: list[torch.Size]) -> Blocks:
    """Generators that each move one neuron."""
    rows = max(64, BLOCK_VALUES // (len(sizes) * max(shape.numel() for shape in shapes)))
    return [
        part.new_zeros(*part.shape, width).scatter_(2, places[:, :, None], part[:, :, None])
        for part, places in zip(sizes.split(rows, 1), index.split(rows, 1), strict=True)
    ]


def _merged(live: Generators) -> Generators:
    """An ellipsoid just around this one, with no more generators than it has dimensions."""
    (value, blocks), *others = live.items()
    count, width = sum(block.shape[1] for block in blocks), blocks[0].shape[2]
    if others or not 1.5 * width < count or width > MERGED_WIDTH:
        return live
    gram = gram_of(_joined(blocks, max(map(len, blocks))))
    diagonal = gram.diagonal(dim1=1, dim2=2)
    fixed = diagonal == 0
    diagonal.mul_(1 + 8 * width * torch.finfo(gram.dtype).eps).add_(fixed)
    factor, failed = cholesky_ex(gram.mT)
    return {value: [factor.mT.mul_(torch.where(failed[:, None] == 0, ~fixed, torch.nan)[:, None])]}


def _padded(blocks: Blocks, sizes: list[int]) -> Blocks:
    return blocks + [blocks[0].new_zeros(1, n, blocks[0].shape[2]) for n in sizes[len(blocks) :]]


def _joined(blocks: Blocks, points: int) -> Tensor:
    return torch.cat([block.expand(points, -1, -1) for block in blocks], 1)
