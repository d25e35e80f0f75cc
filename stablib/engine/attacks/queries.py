"""The search for a nearby point with another label, from labels alone.

It begins at other rows of the data, and bisects its way back to the boundary. Two moves then bring
the point nearer. *Pruning* undoes the change in a few features, which suits trees. *Turning*
estimates the boundary's normal from random probes, and follows a semicircle towards it, as CGBA
does (Reza et al.), which suits smooth boundaries. Whichever has lately gained more gets the
queries, and the worse half of the starts is dropped in each round.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from stablib.engine.attacks.projection import distances, nearest_of
from stablib.engine.network.inputs import Box, batches, clipped, held
from stablib.engine.network.outputs import far_and_near

Labels = Callable[[Tensor], Tensor]  # from flat rows to class numbers

QUERIES = {"low": 2_000, "default": 20_000, "high": 80_000}  # for each row
LEAST_QUERIES, MOST_STARTS, MOST_PROBES = 100, 32, 256
PROBE = 0.2  # a probe's distance from the point, as a share of the point's from x
_FOR_SQUARING = 60  # queries kept back in each round, for `_square`
_STRETCHES = (1, 3, -3, 30)
_MOST_IDLE = 6  # moves in a row without a gain, which gives each kind three tries


class _Spent(Exception):
    pass


def starting_pool(
    labelled: Labels, x: Tensor, labels: Tensor, starts: Tensor, box: Box
) -> tuple[Tensor, Tensor]:
    """Return the rows and starts with their labels, and random points if they have few classes."""
    points = torch.cat([x, starts])
    labels = torch.cat([labels, labelled(starts)]) if len(starts) else labels
    if len(points) < MOST_STARTS or len(labels.unique()) == 1:
        far = clipped(far_and_near(x, min(32, 12 * len(x))), box)
        return torch.cat([points, far]), torch.cat([labels, labelled(far)])
    return points, labels


def nearest_by_labels(
    labelled: Labels,
    x: Tensor,
    labels: Tensor,
    pool: tuple[Tensor, Tensor],
    *,
    box: Box,
    norm: str,
    queries: int,
    generator: torch.Generator,
    free: Tensor | None = None,
    snapped: Callable[[Tensor], Tensor] = Tensor.clone,
) -> Tensor:
    """Find a point with another label, or NaN, for each flat row of x, in `queries` a row.

    `pool` holds points to start from, and their labels. Only `free` features move, and only
    to the values that `snapped` rounds to.
    """
    lengths = torch.cdist(x, pool[0]).masked_fill_(labels[:, None] == pool[1], math.inf)
    # The nearest row of every class comes early, since the nearest boundary may be any class's.
    nearest = torch.full_like(lengths, math.inf)[:, :1].repeat(1, int(pool[1].max()) + 1)
    nearest.scatter_reduce_(1, pool[1].expand_as(lengths), lengths, "amin")
    priority = torch.where(lengths == nearest[:, pool[1]], lengths / 2, lengths)
    count = min(MOST_STARTS, max(1, queries // 40), len(pool[0]))
    order, index = priority.topk(count, largest=False)
    starts = pool[0][torch.where(order.isfinite(), index, index[:, :1])]
    best, rows = torch.full_like(x, math.nan), order[:, 0].isfinite()
    if rows.any():
        first = nearest_of(starts[rows], x[rows], norm)
        first = first if free is None else first * math.nan  # it would move the others too
        search = _Search(labelled, x[rows], labels[rows], box, norm, generator, first, queries - 1)
        search.free, search.snapped = free, snapped
        best[rows] = search.run(starts[rows] - x[rows, None])
    return best


@dataclass
class _Search:
    """A `moves` tensor holds changes to x that alter the label: by row, by start and by feature."""

    labelled: Labels
    x: Tensor
    labels: Tensor
    box: Box
    norm: str
    generator: torch.Generator
    best: Tensor  # the nearest point with another label that any query has met
    left: int  # queries for each row
    free: Tensor | None = None
    snapped: Callable[[Tensor], Tensor] = Tensor.clone

    def run(self, moves: Tensor) -> Tensor:
        with suppress(_Spent):
            moves = moves if self.free is None else self._freed(moves)
            moves = self._by_length(self._shortened(moves, 7))[:, : 1 + self.left // 400]
            for rounds in range(math.ceil(math.log2(moves.shape[1])) + 1, 0, -1):
                moves = self._improved(moves, until=self.left - self.left // rounds)
                moves = self._by_length(torch.cat([moves, self._along_axes(moves, rounds)], 1))
                moves = moves[:, : math.ceil((moves.shape[1] - 1) / 2)]
                if self.norm == "linf":
                    self._square(moves[:, :1])
        # A point on the very edge might fall back under the rounding of another batch.
        edge = self.best
        beyond = clipped(self.x + 1.0001 * (edge - self.x).nan_to_num(0), self.box)
        across = self.labelled(beyond) != self.labels
        return torch.where(across[:, None], beyond, edge)

    def _freed(self, moves: Tensor) -> Tensor:
        """Without the features that are held, a start may have to go farther, or the other way."""
        kept = torch.full_like(moves, math.nan)
        for stretch in _STRETCHES:
            trial, across = self._ask(moves * stretch)
            kept = trial.where(across & kept.isnan(), kept)
        return kept.where(~kept.isnan(), (self.best - self.x)[:, None]).nan_to_num(0)

    def _improved(self, moves: Tensor, until: int) -> Tensor:
        rates = {self._pruned: math.inf, self._turned: math.inf}  # of gain, for each query
        idle = 0
        if self.norm == "linf":
            until += _FOR_SQUARING
        while self.left > until and idle < _MOST_IDLE:
            move, before, left = max(rates, key=lambda m: rates[m]), moves.norm(dim=2), self.left
            moves = move(moves)
            gain = float((1 - moves.norm(dim=2) / before).nan_to_num(0).mean())
            rates = {other: rate * 1.5 + 1e-12 for other, rate in rates.items()}  # a second chance
            rates[move], idle = gain / (left - self.left), idle + 1 if gain < 1e-4 else 0
        return moves

    def _pruned(self, moves: Tensor) -> Tensor:
        """Shrink a few features' changes, and sometimes spend part of the saving on another."""
        tries = max(2, MOST_STARTS // moves.shape[1])
        for _ in range(10):
            now = moves[:, :, None].expand(-1, -1, tries, -1)
            each = now[..., :1]
            keys = now.abs().sqrt() / -self._uniform(now).log()
            count = (now != 0).sum(3, keepdim=True)
            chosen = keys >= keys.amax(3, keepdim=True) / count ** self._uniform(each)
            trial = now * (1 - chosen * (10 ** (-4 * self._uniform(each) + 1.5)).clamp(max=1))
            saving = (now.square() - trial.square()).sum(3, keepdim=True).sqrt()
            spent = saving * (2 * self._uniform(each) - 1) * (self._uniform(each) < 0.3)
            feature = (self._uniform(each) * now.shape[3]).long().clamp(max=now.shape[3] - 1)
            trial, across = self._ask(trial.scatter_add(3, feature, spent))
            options = torch.cat([now[:, :, :1], torch.where(across, trial, now)], 2)
            moves = options.take_along_dim(options.norm(dim=3, keepdim=True).argmin(2, True), 2)
            moves = moves[:, :, 0]
        return moves

    def _turned(self, moves: Tensor) -> Tensor:
        moves = self._shortened(moves, 8, least=0.8)
        radius, outward = moves.norm(dim=2, keepdim=True), normalize(moves, dim=2, eps=1e-30)
        count = min(MOST_PROBES, max(8, moves.shape[2] // 2), self.left // (4 * moves.shape[1]) + 2)
        tangent = torch.zeros_like(moves)
        for part in torch.arange(count, device="cpu").split(max(2, 128 // moves.shape[1])):
            noise = moves[:, :, None].repeat(1, 1, len(part), 1).normal_(generator=self.generator)
            noise = normalize(_across(noise, outward[:, :, None]), dim=3)
            probes, across = self._ask(moves[:, :, None] + PROBE * radius[:, :, None] * noise)
            vote = across.to(moves)
            tangent += ((vote - vote.mean(2, keepdim=True)) * (probes - moves[:, :, None])).sum(2)
        tangent = normalize(_across(tangent, outward), dim=2, eps=1e-30)

        # By Thales' theorem, this semicircle meets a flat boundary at its nearest point.
        def on_the_arc(share: Tensor) -> Tensor:
            angle = share.square() * 1.2
            return radius * angle.cos() * (angle.cos() * outward + angle.sin() * tangent)

        return self._bisected(on_the_arc, moves, 7)

    def _along_axes(self, moves: Tensor, turn: int) -> Tensor:
        """Find the best change to one feature, if that is affordable and beats the best yet."""
        best = self._by_length(moves)[:, :1]
        features = moves.shape[2]
        if 2 * features > self.left // 16:
            return best
        axes = torch.eye(features, dtype=moves.dtype, device=moves.device)
        size = best.norm(dim=2, keepdim=True) / (1, 1, 4)[turn % 3]  # or it may jump a thin leaf
        trial, across = self._ask(size * torch.cat([axes, -axes]))
        first = (across * (1 + self._uniform(trial[..., :1]))).topk(min(4, features), 1).indices
        found = torch.where(across, trial, best).take_along_dim(first, 1)
        return self._by_length(self._shortened(found, 10))[:, :1]

    def _square(self, moves: Tensor) -> None:
        """The nearest point in l2 lies along the normal, and that in l-infinity along its sign."""
        size = moves.abs().amax(2, keepdim=True)
        sharpness = moves.new_tensor([2, 4, 10, 100])[:, None]
        self._shortened((moves * sharpness).clamp(-size, size), 10)

    def _shortened(self, moves: Tensor, steps: int, least: float = 0.0) -> Tensor:
        return self._bisected(lambda share: moves * (1 - share * (1 - least)), moves, steps)

    def _bisected(self, path: Callable[[Tensor], Tensor], moves: Tensor, steps: int) -> Tensor:
        """Find the last point with another label on a path from `moves`, at 0, to 1."""
        done = torch.zeros_like(moves[..., :1])
        for step in range(1, steps + 1):
            trial, across = self._ask(path(done + 0.5**step))
            done, moves = done + across * 0.5**step, torch.where(across, trial, moves)
        return moves

    def _ask(self, moves: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moves as the box allows them, and whether each changes the label."""
        x = self.x[:, None]
        points = clipped(x + held(moves.flatten(1, -2)[:, : self.left], self.free), self.box)
        points = self.snapped(points)
        if points.shape[1] == 0:
            raise _Spent
        self.left -= points.shape[1]
        flat = points.flatten(0, 1)
        labels = torch.cat([self.labelled(flat[i]) for i in batches(flat, 2**22)])
        across = labels.view(points.shape[:2]) != self.labels[:, None]
        length, index = distances(points, x, self.norm).masked_fill_(~across, math.inf).min(1)
        nearer = (length < distances(self.best, self.x, self.norm))[:, None]
        found = points.take_along_dim(index[:, None, None], 1)[:, 0]
        self.best = torch.where(nearer, found, self.best)
        if points.numel() < moves.numel():
            raise _Spent
        return (points - x).view(moves.shape), across.view(*moves.shape[:-1], 1)

    def _by_length(self, moves: Tensor) -> Tensor:
        """Shortest first, but a near copy of a shorter move gives way to one that differs."""
        lengths, ways = moves.norm(dim=2), normalize(moves, dim=2, eps=1e-30)
        copies = ((ways @ ways.mT > 0.9) & (lengths[:, :, None] > lengths[:, None])).any(2)
        return moves.take_along_dim((lengths * (1 + copies)).argsort(dim=1)[:, :, None], 1)

    def _uniform(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).uniform_(generator=self.generator)


def _across(vectors: Tensor, unit: Tensor) -> Tensor:
    """Return the part of each vector at right angles to `unit`."""
    return vectors - (vectors * unit).sum(-1, keepdim=True) * unit
