"""A network as primitives and the wires between them. `tracing.read_graph` makes one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.engine.network.layers import (
    RELU,
    Activation,
    Affine,
    Conv,
    Dense,
    Layer,
    Pool,
    Reshape,
    Scale,
    Sum,
    Take,
    Units,
)
from stablib.engine.schedule import check_time

Node = tuple[Layer, tuple[int, ...]]  # a layer, and the numbers of the values that it takes


@dataclass(frozen=True)
class Graph:
    """Layers from inputs to scores. The last is always `Dense`, and takes the value before it.

    Value 0 is the input, and value i is the output of the i-th layer. `sources` has the values
    that each layer takes. It is empty for a chain, where each takes the one before.

    `head` names a final softmax, log_softmax or sigmoid. It is left out of the layers, because it
    changes no label and would only flatten the gradients.

    `tuning` is the type in which a proof makes the choices that float64 then checks. Tuning
    amplifies rounding, so a float64 model gets float64, and the same radii on every CPU.
    """

    layers: tuple[Layer, ...]
    head: str | None = None
    sources: tuple[tuple[int, ...], ...] = ()
    tuning: torch.dtype = torch.float32

    @staticmethod
    def of(nodes: Sequence[Node], head: str | None = None) -> "Graph":
        layers, sources = zip(*nodes, strict=True)
        is_chain = all(taken == (i,) for i, taken in enumerate(sources))
        return Graph(layers, head, () if is_chain else sources)

    @property
    def nodes(self) -> list[Node]:
        sources = self.sources or [(i,) for i in range(len(self.layers))]
        return list(zip(self.layers, sources, strict=True))

    def walk(self) -> Iterator[tuple[int, Layer, tuple[int, ...], set[int]]]:
        """Yield each layer's number, the layer, its sources, and those that no later one needs."""
        last_use = {s: i for i, (_, sources) in enumerate(self.nodes, 1) for s in sources}
        for i, (layer, sources) in enumerate(self.nodes, 1):
            yield i, layer, sources, {s for s in sources if last_use[s] == i}

    def values(self, x: Tensor) -> list[Tensor]:
        values = [x]
        for layer, sources in self.nodes:
            check_time()
            values.append(layer(*(values[s] for s in sources)))
        return values

    def __call__(self, x: Tensor) -> Tensor:
        if self.sources:
            return self.values(x)[-1]
        for layer in self.layers:
            x = layer(x)  # type: ignore[call-arg]
        return x

    @property
    def last(self) -> Dense:
        assert isinstance(self.layers[-1], Dense)
        return self.layers[-1]

    def ending_in(self, last: Dense) -> "Graph":
        return replace(self, layers=(*self.layers[:-1], last))

    def starting_with(self, first: Layer) -> "Graph":
        nodes = [(first, (0,)), *((a, tuple(s + 1 for s in taken)) for a, taken in self.nodes)]
        if not isinstance(first, Units):  # which is no part of the function, so must not be folded
            nodes = simplified(nodes, len(nodes))
        return replace(Graph.of(nodes, self.head), tuning=self.tuning)

    def to(self, dtype: torch.dtype) -> "Graph":
        layers = [
            replace(layer, weight=layer.weight.to(dtype), bias=layer.bias.to(dtype))
            if isinstance(layer, Affine | Take)
            else layer
            for layer in self.layers
        ]
        return replace(self, layers=tuple(layers))


Chain = Graph  # one without `sources`


def two_sided(chain: Graph) -> Graph:
    """Turn a single score z into the pair (0, z), so that argmax reads its sign."""
    if len(chain.last.bias) > 1:
        return chain
    weight, bias = chain.last.weight, chain.last.bias
    return chain.ending_in(Dense(F.pad(weight, (0, 0, 1, 0)), F.pad(bias, (1, 0))))


def relu_mlp(chain: Graph) -> list[Dense] | None:
    """Return the dense layers of a chain (flatten,) Dense, ReLU, ..., Dense; otherwise None."""
    dense: list[Dense] = []
    activated = True
    for layer in chain.layers:
        if isinstance(layer, Dense):
            dense.append(layer if activated else compose(dense.pop(), layer))
            activated = False
        elif layer == RELU and dense:
            activated = True
        elif not isinstance(layer, Reshape):
            return None
    return dense


def compose(first: Dense, second: Dense) -> Dense:
    return Dense(second.weight @ first.weight, second(first.bias))


def lowered(graph: Graph) -> Graph:
    """Return the same function from linear layers and at least one activation, and no max pooling.

    That becomes ReLUs, by max(a, b) = b + ReLU(a - b).
    """
    nodes: list[Node] = []
    renamed, one = [0], graph.last.bias.new_ones(())

    def add(layer: Layer, *sources: int) -> int:
        nodes.append((layer, sources))
        return len(nodes)

    def take(index: Tensor, source: int, size: int) -> int:
        return add(Take(one, 0 * one, index.to(one.device), (size,)), source)

    for layer, sources in _pooled_first(graph):
        if isinstance(layer, Pool) and layer.is_max:
            places, latest, size = layer.windows(), renamed[sources[0]], math.prod(layer.in_shape)
            while True:  # a knockout tournament. With an odd number, the middle one plays twice.
                half = (len(places) + 1) // 2
                a, b = take(places[:half], latest, size), take(places[-half:], latest, size)
                latest = add(Sum(), b, add(RELU, add(Sum(-1), a, b)))
                size = places[:half].numel()
                places = torch.arange(size, device="cpu").view_as(places[:half])
                if half == 1:
                    break
            renamed.append(add(Reshape(tuple(places.shape[1:])), latest))
        else:
            renamed.append(add(layer, *(renamed[s] for s in sources)))
    if not any(isinstance(layer, Activation) for layer, _ in nodes):
        same = Dense(torch.ones_like(graph.last.bias).diag(), 0 * graph.last.bias)
        add(same, add(Activation("leaky_relu", (1.0,)), len(nodes)))
    return replace(Graph.of(nodes, graph.head), tuning=graph.tuning)


def _pooled_first(graph: Graph) -> list[Node]:
    """A maximum commutes with a rising activation, and ahead of a ReLU it has no ties at 0."""
    nodes = graph.nodes
    for i, layer, sources, spent in graph.walk():
        before, taken = nodes[i - 2]
        rises = isinstance(before, Activation) and before.slopes.lowest >= 0
        if isinstance(layer, Pool) and layer.is_max and rises and i > 1 and spent == {i - 1}:
            nodes[i - 2 : i] = (layer, taken), (before, sources)
    return nodes


def simplified(nodes: Sequence[Node], output: int) -> list[Node]:
    """Return the nodes that the output depends on, with each unbranched run of them folded."""
    needed, uses = {output}, Counter[int]()
    for i in range(output, 0, -1):
        if i in needed:
            needed.update(nodes[i - 1][1])
            uses.update(nodes[i - 1][1])
    runs: dict[int, tuple[list[Layer], tuple[int, ...]]] = {}  # by the value that each ends in
    for i in sorted(needed - {0}):
        layer, sources = nodes[i - 1]
        continues = len(sources) == 1 and sources[0] in runs and uses[sources[0]] == 1
        layers, sources = runs.pop(sources[0]) if continues else ([], sources)
        runs[i] = [*layers, layer], sources
    result: list[Node] = []
    renamed = {0: 0}
    for end, (layers, sources) in runs.items():
        sources = tuple(renamed[s] for s in sources)
        for layer in fold(layers):
            result.append((layer, sources))
            sources = (len(result),)
        renamed[end] = len(result)
    return result


def fold(layers: Sequence[Layer]) -> list[Layer]:
    """Merge each `Scale` into a neighbouring affine layer wherever the function stays the same."""
    folded: list[Layer] = []
    for layer in layers:
        folded.append(layer)
        while len(folded) > 1 and (merged := _merge(folded[-2], folded[-1])):
            folded[-2:] = merged
    return folded


def _merge(first: Layer, second: Layer) -> list[Layer] | None:
    match first, second:
        case Scale() as a, Scale() as b:
            return [Scale(a.weight * b.weight, b(a.bias), b.shape)]
        case (Dense() | Conv()) as a, Scale() as b if _per_channel(b):
            gain, shift = b.weight.flatten(), b.bias.flatten()
            weight = a.weight * gain.view(-1, *[1] * (a.weight.ndim - 1))
            return [replace(a, weight=weight, bias=a.bias * gain + shift)]
        case Scale() as a, Dense() as b:
            return [Dense(b.weight * a.weight, b(a.bias.expand(a.shape)))]
        case Scale() as a, Reshape() as b:  # move it on, towards a dense layer that absorbs it
            gain, shift = (t.expand(a.shape).reshape(b.shape) for t in (a.weight, a.bias))
            return [b, Scale(gain, shift, b.shape)]
    return None


def _per_channel(scale: Scale) -> bool:
    return all(size == 1 for t in (scale.weight, scale.bias) for size in t.shape[1:])
