"""The primitives that a model is read as. `graph.Graph` wires them together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn import grad

from stablib.engine.network.activations import Activation

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Conv:
    """A convolution with zero padding, in one to three dimensions."""

    weight: Tensor
    bias: Tensor
    stride: Shape
    padding: Shape | str
    dilation: Shape
    groups: int
    out_shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        convolve = getattr(F, f"conv{len(self.stride)}d")
        geometry = self.stride, self.padding, self.dilation, self.groups
        return convolve(x, self.weight, self.bias, *geometry)


@dataclass(frozen=True, eq=False)
class Scale:
    """x * weight + bias, broadcast over `shape`: BatchNorm or input normalisation."""

    weight: Tensor
    bias: Tensor
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.weight + self.bias


@dataclass(frozen=True, eq=False)
class Units(Scale):
    """Leaves a value as it is, and multiplies a change of it by `weight`.

    As a graph's first layer it makes every bound one on moves in those units.
    """

    def __call__(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True, eq=False)
class Take:
    """Values moved about, as in slicing, padding, permuting or joining.

    `index` points into the inputs, flattened and joined. A constant has weight 0, and a copy 1.
    """

    weight: Tensor
    bias: Tensor
    index: Tensor
    sizes: Shape  # the number of values in each input

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = [x.reshape(len(x), -1) for x in inputs]
        joined = rows[0] if len(rows) == 1 else torch.cat(rows, 1)
        taken = joined.gather(1, self.index.flatten().expand(len(joined), -1))
        return torch.addcmul(self.bias, taken.view(-1, *self.index.shape), self.weight)


@dataclass(frozen=True)
class Sum:
    """a + weight * b, where two branches meet."""

    weight: float = 1.0

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.add(a, b, alpha=self.weight)


@dataclass(frozen=True)
class Pool:
    """A pooling function of `torch.nn.functional`, by name."""

    name: str
    arguments: tuple[Any, ...]
    in_shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return getattr(F, self.name)(x, *self.arguments)

    @property
    def is_max(self) -> bool:
        return self.name.startswith("max_pool")

    def windows(self) -> Tensor:
        """Return the flat places that each output of max pooling compares, along a first axis."""
        size, stride, padding, dilation, _ = self.arguments
        places = torch.arange(math.prod(self.in_shape), device="cpu").view(self.in_shape)
        outputs = self(places[None].double()).shape[2:]
        geometry = (per_axis(v, len(outputs)) for v in (size, stride or size, padding, dilation))
        for count, length, k, s, p, d in zip(outputs, self.in_shape[1:], *geometry, strict=True):
            steps = torch.arange(max(count, k), device="cpu")
            at = steps[:count, None] * s - p + steps[:k] * d
            inside = (at >= 0) & (at < length)  # padding never wins, so a real value stands in
            at = torch.where(inside, at, at.gather(1, inside.int().argmax(1, keepdim=True)))
            places = places.movedim(1, -1)[..., at]
        axes = range(1, places.ndim, 2)
        return places.permute(*(a + 1 for a in axes), 0, *axes).flatten(0, len(outputs) - 1)


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


Affine = Dense | Conv | Scale
Layer = Affine | Take | Sum | Activation | Pool | Reshape
RELU = Activation("relu")


def per_axis(value: Any, axes: int = 2) -> Shape:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


def without_bias(layer: Layer) -> Layer:
    """Return what a layer other than an activation or a maximum does to a difference of inputs."""
    if isinstance(layer, Units):
        return Scale(layer.weight, layer.bias * 0, layer.shape)
    return replace(layer, bias=layer.bias * 0) if isinstance(layer, Affine | Take) else layer


def on_sizes(layer: Layer, *sizes: Tensor) -> Tensor:
    """Return how far such a layer's outputs can move, if each input moves by at most its size."""
    linear: Any = without_bias(layer)
    if isinstance(linear, Affine | Sum):
        linear = replace(linear, weight=abs(linear.weight))  # type: ignore[arg-type]
    return linear(*sizes).abs()  # an average's divisor may be negative


def transposed(layer: Layer, rows: Tensor, shapes: Sequence[Shape]) -> Sequence[Tensor]:
    """Linear functions of such a layer's output, as functions of its inputs of these shapes."""
    match layer:
        case Dense():
            return [rows @ layer.weight]
        case Conv() if not isinstance(layer.padding, str):
            backward = getattr(grad, f"conv{len(layer.stride)}d_input")
            geometry = layer.stride, layer.padding, layer.dilation, layer.groups
            return [backward((len(rows), *shapes[0]), layer.weight, rows, *geometry)]
        case Scale():
            return [rows * layer.weight]
        case Sum():
            return [rows, rows if layer.weight == 1 else rows * layer.weight]
        case Reshape():
            return [rows.reshape(len(rows), *shapes[0])]
    with torch.enable_grad():
        inputs = [rows.new_zeros(len(rows), *shape, requires_grad=True) for shape in shapes]
        output = layer(*inputs)
    return torch.autograd.grad(output, inputs, rows, create_graph=rows.requires_grad)
