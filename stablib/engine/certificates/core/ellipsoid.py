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
from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn import functional as F

from stablib.engine.certificates.core import energy
from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.generators import (
    Blocks,
    Generators,
    joined,
    live_widths,
    lone,
    merged,
    merged_width,
    narrowest_layers,
    padded,
    through,
)
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.matrices import checked_factor, confirmed_top, gram_of
from stablib.engine.certificates.core.sectors import Region
from stablib.engine.network.layers import Activation
from stablib.engine.network.memory import most_values

_OVERDRAFT = 1.3  # times the memory allowed, at which a trial is given up; its size was forecast
_LEAST_SHARE, _LEAST_WEIGHT = 1e-12, 1e-100  # below these, underflow could distort λ
_ENDS_AT_ONCE = 64  # limits the memory in use


@dataclass(frozen=True)
class Proposal:
    """A choice of λ for one layer. It has two steps, since the second needs a costly eigenvalue."""

    relative: Tensor  # its shape, (points, undecided)
    share: Callable[[Tensor, Tensor], Tensor]  # of the largest valid λ, from V and that eigenvalue
    evenly: bool = False  # widen every generator by one factor, which is looser and far cheaper
    keep_overlap: bool = False  # keep VᵀV, with which `energy` can weigh each neuron by itself


class Proposer(Protocol):
    """Chooses the free parts of `propagate`, at each activation i."""

    def to_narrow(self, i: int, reach: Tensor, regions: dict[int, Region]) -> Tensor | None:
        """Return ends of ranges to narrow, (points, k): neurons' upper ends, then their lower."""

    def for_ends(self, count: int) -> energy.Proposer:
        """Choose the backward bound's multipliers for that many of those ends."""

    def radius(self, i: int, region: Region, radius: Tensor) -> Tensor:
        """Return a smaller radius to go on with; what was found so far holds for it too."""

    def multipliers(self, i: int, region: Region, blocks: Blocks, columns: Tensor) -> Proposal:
        """Choose λ, given all generators and the columns (points, generators, undecided)."""

    def top_eigenvalue(self, gram: Tensor) -> Tensor:
        """Guess it for each point's matrix."""


@dataclass(frozen=True)
class Multipliers:
    """A `Proposal` that has been checked."""

    weights: Tensor  # λ
    columns: Tensor  # V: the undecided neurons' columns, each times √λ
    factor: Tensor | None  # Cholesky's, of I - VᵀV if V is tall, and of I - VVᵀ otherwise
    top: Tensor  # a proven bound of at most 1 on the top eigenvalue of VᵀV, or else NaN


@dataclass(frozen=True)
class Enclosure:
    """What holds for moves in the box up to `radius`, which is NaN where a check failed."""

    radius: Tensor
    regions: dict[int, Region]  # by layer
    scores: Tensor  # their generators


@dataclass(frozen=True)
class Passage:
    """An activation's output changes by `slope` · t, and its neurons at `index` by `own` more."""

    slope: Tensor
    index: Tensor
    own: Tensor  # the sizes of their new generators
    checked: Multipliers  # which widen the old ones


def propagate(
    points: Points, first: Generators, radius: Tensor, proposer: Proposer
) -> Enclosure | None:
    """Find every layer's sectors and the scores' generators; None if they outgrow the memory."""
    trial, regions = radius, dict[int, Region]()
    widths = live_widths(points.graph, points.shapes)

    def at_activation(i: int, blocks: Blocks) -> Passage | None:
        nonlocal radius
        layer, (source,) = points.graph.nodes[i - 1]
        assert isinstance(layer, Activation)

        # How far each input of the activation can move gives its sector.
        reach = radius[:, None] * sum(block.square().sum(1) for block in blocks) ** 0.5
        radius = radius.where(reach.isfinite().all(1), torch.nan)
        limits = _limits(points, regions, i, reach, trial=trial, proposer=proposer)
        region = Region.of(layer, points.values[source], *limits)
        radius = radius.minimum(ask(proposer.radius, i, region, radius))
        generators = sum(block.shape[1] for block in blocks) + region.index.shape[1]
        if generators * widths[i] > _OVERDRAFT * most_values(radius):
            return None

        # The multipliers must leave an ellipsoid, or nothing is proven for that point.
        columns = columns_of(blocks, region.index)
        proposal = ask(proposer.multipliers, i, region, blocks, columns)
        checked = checked_multipliers(columns, proposal, proposer.top_eigenvalue)
        radius = radius.where(checked.top[:, 0] < 1, torch.nan)
        # Σ λ t² ≤ top · r², so the region gets λ / top.
        regions[i] = replace(region, weights=checked.weights / checked.top)
        if proposal.keep_overlap:
            overlap = gram_of(checked.columns) / checked.top[:, None]
            regions[i] = replace(regions[i], overlap=overlap)

        # The output follows the sector's middle, and each undecided neuron adds a generator.
        own = torch.where(region.spread > 0, region.spread / checked.weights.sqrt(), 0)
        return Passage(region.slope, region.index, own, checked)

    scores = pushed(points, first, at_activation)
    return None if scores is None else Enclosure(radius, regions, scores)


def pushed(
    points: Points, first: Generators, at_activation: Callable[[int, Blocks], Passage | None]
) -> Tensor | None:
    """Take the generators through the network to the scores, unless an activation gives up."""
    graph, shapes = points.graph, points.shapes
    narrowest = narrowest_layers(graph, shapes)
    live = {s: list(blocks) for s, blocks in first.items()}
    for i, layer, sources, spent in list(graph.walk())[max(first) :]:
        if isinstance(layer, Activation):
            live, (s,) = merged(live, merged_width(graph)), sources
            sizes = [block.shape[1] for block in max(live.values(), key=len)]
            blocks = padded(live.pop(s) if s in spent else live[s], sizes)
            if (passage := at_activation(i, blocks)) is None:
                return None
            live[i] = [blocks.pop(0) * passage.slope[:, None] for _ in sizes]
            live[i] += lone(passage.own, passage.index, shapes[i].numel(), shapes)
            checked = passage.checked
        else:
            live[i] = through(layer, live, sources, spent, shapes)
        if i in narrowest:  # widening acts on the other axis, so it can wait for this layer
            for s in live:
                live[s] = padded(live[s], sizes)
                _widen(live[s], checked, sizes)
    return joined(live[points.output], len(points.labels))


def checked_multipliers(
    columns: Tensor, proposal: Proposal, guess_top: Callable[[Tensor], Tensor]
) -> Multipliers:
    """Scale a proposal's λ, and check that I - VVᵀ is positive definite. Overwrites `columns`."""
    relative = proposal.relative.where(proposal.relative > _LEAST_WEIGHT, 0)
    v = columns.mul_(relative.sqrt()[:, None])
    gram = gram_of(v if is_tall(*v.shape[1:]) else v.mT)
    largest = confirmed_top(gram, ask(guess_top, gram))
    # With λ = relative · share / largest, the top eigenvalue of VᵀV is at most the share.
    share = ask(proposal.share, v, largest).view_as(largest)
    holds, factor = (share > _LEAST_SHARE) & (share < 1) & (largest > 0), None
    if not proposal.evenly:
        factor, exists = checked_factor(gram, share / largest)
        holds &= exists
    v.mul_((share / largest).sqrt()[:, None])
    return Multipliers(relative * share / largest, v, factor, top=share.where(holds, torch.nan))


def checked_as_given(columns: Tensor, weights: Tensor) -> Multipliers:
    """Do the same for a λ that must not be scaled. The bound on the eigenvalue is then 1."""
    v, one = columns.mul_(weights.sqrt()[:, None]), torch.ones_like(weights[:, :1])
    factor, exists = checked_factor(gram_of(v if is_tall(*v.shape[1:]) else v.mT), one)
    return Multipliers(weights, v, factor, top=one.where(exists, torch.nan))


def is_tall(generators: int, undecided: int) -> bool:
    """Say whether VᵀV is the cheaper matrix to work with, and not VVᵀ."""
    return 2 * undecided < generators


def _limits(
    points: Points,
    regions: dict[int, Region],
    i: int,
    reach: Tensor,
    *,
    trial: Tensor,
    proposer: Proposer,
) -> tuple[Tensor, Tensor]:
    """The ellipsoid knows no box, so the backward bound may narrow the ranges ±reach.

    The radius may have shrunk since `trial`. The bound grows with it, so its value there is safe.
    """
    ends = ask(proposer.to_narrow, i, reach, regions)
    if ends is None:
        return -reach, reach
    (value,), width = points.graph.nodes[i - 1][1], reach.shape[1]
    limits = torch.cat([reach, reach], 1)
    for index in ends.split(_ENDS_AT_ONCE, 1):
        rows = F.one_hot(index % width, width).to(reach)
        rows = rows.where(index[:, :, None] < width, -rows)
        rise = energy.rise_of(points, regions, value, rows, proposer.for_ends(index.shape[1]))
        limits.scatter_(
            1, index, rise.at(trial[:, None]).clamp(min=0).fmin(limits.gather(1, index))
        )
    return -limits[:, width:], limits[:, :width]


def columns_of(blocks: Blocks, index: Tensor) -> Tensor:
    every = (block.expand(len(index), -1, -1) for block in blocks)
    return torch.cat([b.gather(2, index[:, None].expand(-1, b.shape[1], -1)) for b in every], 1)


def _widen(blocks: Blocks, checked: Multipliers, sizes: list[int]) -> None:
    """Multiply the first blocks, of these sizes, by a square root of (I - VVᵀ)⁻¹, in place."""
    v, factor = checked.columns, checked.factor
    if factor is None:
        for k in range(len(sizes)):
            blocks[k] = blocks[k] * (1 - checked.top[:, None]).rsqrt()
        return
    if not is_tall(*v.shape[1:]):
        old = joined(blocks[: len(sizes)], len(v))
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
