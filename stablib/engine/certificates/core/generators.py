"""The generators G of `ellipsoid`, and what linear layers do to them. Nothing here is chosen."""

import torch
from torch import Tensor
from torch.linalg import cholesky_ex

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.matrices import gram_of
from stablib.engine.network.graph import Graph
from stablib.engine.network.inputs import batches
from stablib.engine.network.layers import Activation, Conv, Layer, without_bias
from stablib.engine.schedule import check_time

# A value's G, cut into blocks of rows that are small enough for the allocator to reuse. Their axes
# are point, generator and neuron. It has none for the generators that came after it.
Blocks = list[Tensor]
Generators = dict[int, Blocks]  # of each value that is still needed
BLOCK_VALUES = 2**21  # 16 MB
MERGED_WIDTH = 1024  # beyond it, merging generators costs more than it saves
_MERGED_FROM = 1.5  # generators for each dimension; with fewer there is little to save
_LEAST_BLOCK = 64  # rows, or products lose speed
_CONV_VALUES = 2**14  # given to a float64 convolution at once


def first_generators(point: Points) -> Generators:
    """Return those of the values ahead of the first activation, which all points share."""
    return merged(feature_generators(point, torch.ones_like(point.values[0][:1])))


def feature_generators(points: Points, sizes: Tensor) -> Generators:
    """Do the same with one generator for each feature, of these sizes (points, features)."""
    graph, shapes, size = points.graph, points.shapes, sizes.shape[1]
    before = next(points.activations())[0] - 1
    if (width := live_widths(graph, shapes)[before]) == shapes[before].numel() < size:
        rows = points.carried_back(before, sizes.new_ones(1, width).diag_embed(), lambda _, c: c)
        return {before: [rows.mT * sizes[:, :, None]]}
    every = torch.arange(size, device=sizes.device).expand_as(sizes)
    live = {0: lone(sizes, every, size, shapes)}
    for i, layer, sources, spent in graph.walk():
        if isinstance(layer, Activation):
            break
        live[i] = through(layer, live, sources, spent, shapes)
    return live


def through(
    layer: Layer,
    live: Generators,
    sources: tuple[int, ...],
    spent: set[int],
    shapes: list[torch.Size],
) -> Blocks:
    """Return the blocks after a linear layer. Spent values leave `live`, block by block."""
    layer, result = without_bias(layer), []
    for k in range(max(len(live[s]) for s in sources)):
        check_time()
        given = {s: live[s][k] for s in sources if k < len(live[s])}
        batch = max(block.shape[:2] for block in given.values())
        zero = next(iter(given.values())).new_zeros(())
        inputs = [
            given.get(s, zero).expand(*batch, shapes[s].numel()).reshape(-1, *shapes[s])
            for s in sources
        ]
        if isinstance(layer, Conv) and zero.is_cpu and zero.dtype == torch.float64:
            # Its scratch space is many times the input, and should stay in the cache.
            output = torch.cat([layer(inputs[0][i]) for i in batches(inputs[0], _CONV_VALUES)])
        else:
            output = layer(*inputs)
        result.append(output.reshape(*batch, -1))
        for s in spent & given.keys():
            live[s][k] = zero
    for s in spent:
        del live[s]
    return result


def lone(sizes: Tensor, index: Tensor, width: int, shapes: list[torch.Size]) -> Blocks:
    """Return generators that each move one neuron, from sizes and indices (points, count)."""
    rows = max(_LEAST_BLOCK, BLOCK_VALUES // (len(sizes) * max(shape.numel() for shape in shapes)))
    return [
        part.new_zeros(*part.shape, width).scatter_(2, places[:, :, None], part[:, :, None])
        for part, places in zip(sizes.split(rows, 1), index.split(rows, 1), strict=True)
    ]


def merged_width(graph: Graph) -> int:
    """Return the widest layer at which merging pays. A CNN's next layer is seldom as costly."""
    return MERGED_WIDTH * (1 if any(isinstance(layer, Conv) for layer in graph.layers) else 2)


def merged(live: Generators, widest: int = MERGED_WIDTH) -> Generators:
    """Return an ellipsoid just around this one, with no more generators than dimensions."""
    (value, blocks), *others = live.items()
    count, width = sum(block.shape[1] for block in blocks), blocks[0].shape[2]
    if others or count <= _MERGED_FROM * width or width > widest:
        return live
    gram = gram_of(joined(blocks, max(map(len, blocks))))
    diagonal = gram.diagonal(dim1=1, dim2=2)
    fixed = diagonal == 0
    # A little room for rounding, so that a flat ellipsoid has a factor too.
    diagonal.mul_(1 + 8 * width * torch.finfo(gram.dtype).eps).add_(fixed)
    factor, failed = cholesky_ex(gram.mT)
    return {value: [factor.mT.mul_(torch.where(failed[:, None] == 0, ~fixed, torch.nan)[:, None])]}


def padded(blocks: Blocks, sizes: list[int]) -> Blocks:
    return blocks + [blocks[0].new_zeros(1, n, blocks[0].shape[2]) for n in sizes[len(blocks) :]]


def joined(blocks: Blocks, points: int) -> Tensor:
    return torch.cat([block.expand(points, -1, -1) for block in blocks], 1)


def live_widths(graph: Graph, shapes: list[torch.Size]) -> list[int]:
    """Count, after each layer, the neurons in the values that are still needed."""
    widths = [shapes[0].numel()]
    for i, _, _, spent in graph.walk():
        widths.append(widths[-1] + shapes[i].numel() - sum(shapes[s].numel() for s in spent))
    return widths


def narrowest_layers(graph: Graph, shapes: list[torch.Size]) -> set[int]:
    """Find, from each activation up to the next, the layer after which fewest neurons are live."""
    widths, runs = live_widths(graph, shapes), list[list[int]]()
    for i, layer in enumerate(graph.layers, 1):
        if isinstance(layer, Activation):
            runs.append([])
        if runs:
            runs[-1].append(i)
    return {min(run, key=widths.__getitem__) for run in runs}
