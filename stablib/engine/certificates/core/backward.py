"""Bound a linear function of a network's values by carrying it back to the input, as CROWN does.

At an activation, c·y = b·t + (c·y - b·t) for any b. The first term goes on backwards, and the
second is bounded neuron by neuron. Every b gives a sound bound, so b can be tuned freely.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.engine.certificates.core.curves import derivative
from stablib.engine.network.graph import Graph
from stablib.engine.network.inputs import Box
from stablib.engine.network.layers import Activation, Units, transposed
from stablib.engine.schedule import check_time

Relax = Callable[[int, Tensor], Tensor]  # from a layer's number and c, to b


@dataclass(frozen=True)
class Points:
    """A batch on a `lowered` graph. Bounds are on changes from its values here."""

    graph: Graph
    shapes: list[torch.Size]  # of each value
    values: list[Tensor]  # flat
    labels: Tensor
    room: tuple[Tensor, Tensor] | None  # how far the box lets each feature fall and rise

    @staticmethod
    def of(graph: Graph, x: Tensor, labels: Tensor, box: Box = None, stray: float = 0) -> "Points":
        """Run the graph on x. The limits of the box are flat, and every gap gives up `stray`."""
        values = graph.values(x)
        flat = [value.reshape(len(x), -1) for value in values]
        flat[-1] = flat[-1] - stray * F.one_hot(labels, flat[-1].shape[1]).to(x)
        room = box and ((box[0] - flat[0]).clamp(max=0), (box[1] - flat[0]).clamp(min=0))
        if room and isinstance(first := graph.layers[0], Units):
            units = first.weight.flatten()
            room = (room[0] / units).where(units > 0, 0), (room[1] / units).where(units > 0, 0)
        return Points(graph, [value.shape[1:] for value in values], flat, labels, room)

    @property
    def output(self) -> int:
        return len(self.graph.layers)

    @functools.cached_property
    def gaps(self) -> Tensor:
        """The label's lead over each of its rivals, (points, classes - 1)."""
        return -self.differences(self.values[-1][:, None])[:, 0]

    def differences(self, scores: Tensor) -> Tensor:
        """Return each rival's entry less the label's, for scores (points, any, classes)."""
        places = torch.arange(scores.shape[2] - 1, device=scores.device)
        index = self._classes(places)[:, None].expand(-1, scores.shape[1], -1)
        own = self.labels[:, None, None].expand(-1, scores.shape[1], 1)
        return scores.gather(2, index) - scores.gather(2, own)

    def rivals(self, places: Tensor) -> Tensor:
        """Return rows (points, k, classes) that give the `differences` at places (points, k)."""
        scores = self.values[-1]
        rows = F.one_hot(self._classes(places), scores.shape[1])
        return (rows - F.one_hot(self.labels, scores.shape[1])[:, None]).to(scores)

    def _classes(self, places: Tensor) -> Tensor:
        return places + (places >= self.labels[:, None])

    def activations(self) -> Iterator[tuple[int, Activation, int]]:
        """Yield each activation's number, the layer, and the number of its input."""
        for i, (layer, sources) in enumerate(self.graph.nodes, 1):
            if isinstance(layer, Activation):
                yield i, layer, sources[0]

    @functools.cached_property
    def slopes(self) -> dict[int, Tensor]:
        return {i: derivative(layer, self.values[s]) for i, layer, s in self.activations()}

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Points":
        room = self.room and (change(self.room[0]), change(self.room[1]))
        values = [change(value) for value in self.values]
        return replace(self, values=values, labels=change(self.labels).long(), room=room)

    def taken(self, rows: Tensor) -> "Points":
        return self.mapped(lambda values: values[rows])

    @functools.cached_property
    def for_tuning(self) -> "Points":
        """The same points in a faster type, for choices that float64 will check."""
        dtype = self.graph.tuning
        return replace(self.mapped(lambda value: value.to(dtype)), graph=self.graph.to(dtype))

    def carried_back(self, value: int, rows: Tensor, relax: Relax) -> Tensor:
        """Turn rows (points, objectives, neurons) over that value into rows over the input."""
        pending, batch, nodes = {value: rows}, rows.shape[:2], self.graph.nodes
        for i in range(value, 0, -1):
            if i not in pending:
                continue
            check_time()
            (layer, sources), c = nodes[i - 1], pending.pop(i)
            if isinstance(layer, Activation):
                parts: Iterable[Tensor] = [relax(i, c)]
            else:
                shapes = [self.shapes[s] for s in sources]
                parts = transposed(layer, c.reshape(-1, *self.shapes[i]), shapes)
            for s, part in zip(sources, parts, strict=True):
                flat = part.reshape(*batch, -1)
                pending[s] = pending[s] + flat if s in pending else flat
        return pending[0]
