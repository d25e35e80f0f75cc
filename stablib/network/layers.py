"""A network as a plain chain of layers. `tracing.read_chain` makes one from a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Conv:
    """A 2-D convolution with zero padding."""

    weight: Tensor
    bias: Tensor
    stride: Shape
    padding: Shape | str
    dilation: Shape
    groups: int
    out_shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        padding: Any = self.padding
        return F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


@dataclass(frozen=True, eq=False)
class Scale:
    """x * weight + bias, broadcast over `shape`: BatchNorm or input normalisation."""

    weight: Tensor
    bias: Tensor
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.weight + self.bias


class Slopes(NamedTuple):
    lowest: float
    highest: float


# Each activation with the range of its slopes, given its extra arguments.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Slopes]]] = {
    "relu": (F.relu, lambda: Slopes(0, 1)),
    "relu6": (F.relu6, lambda: Slopes(0, 1)),
    "hardtanh": (F.hardtanh, lambda low, high: Slopes(0, 1)),
    "leaky_relu": (F.leaky_relu, lambda leak: Slopes(min(leak, 1), max(leak, 1))),
    "elu": (F.elu, lambda alpha: Slopes(min(alpha, 0), max(alpha, 1))),
    "tanh": (torch.tanh, lambda: Slopes(0, 1)),
    "sigmoid": (torch.sigmoid, lambda: Slopes(0, 0.25)),
    "gelu": (lambda x, form: F.gelu(x, approximate=form), lambda form: Slopes(-0.13, 1.13)),
    "silu": (F.silu, lambda: Slopes(-0.1, 1.1)),
}


@dataclass(frozen=True)
class Activation:
    name: str
    arguments: tuple[Any, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name][0](x, *self.arguments)

    @property
    def slopes(self) -> Slopes:
        return ACTIVATIONS[self.name][1](*self.arguments)


@dataclass(frozen=True)
class Pool:
    """A pooling function of `torch.nn.functional`, by name."""

    name: str
    arguments: tuple[Any, ...]
    in_shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return getattr(F, self.name)(x, *self.arguments)


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


Affine = Dense | Conv | Scale
Layer = Affine | Activation | Pool | Reshape
RELU = Activation("relu")


@dataclass(frozen=True)
class Chain:
    """Layers from inputs to scores. The last is always `Dense`.

    `head` names a final softmax, log_softmax or sigmoid. It is left out of the layers, because it
    changes no label and would only flatten the gradients.
    """

    layers: tuple[Layer, ...]
    head: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    @property
    def last(self) -> Dense:
        assert isinstance(self.layers[-1], Dense)
        return self.layers[-1]

    def to(self, dtype: torch.dtype) -> "Chain":
        layers = [
            replace(layer, weight=layer.weight.to(dtype), bias=layer.bias.to(dtype))
            if isinstance(layer, Affine)
            else layer
            for layer in self.layers
        ]
        return replace(self, layers=tuple(layers))


def two_sided(chain: Chain) -> Chain:
    """Turn a single score z into the pair (0, z), so that argmax reads its sign."""
    if len(chain.last.bias) > 1:
        return chain
    last = Dense(F.pad(chain.last.weight, (0, 0, 1, 0)), F.pad(chain.last.bias, (1, 0)))
    return replace(chain, layers=(*chain.layers[:-1], last))


def relu_mlp(chain: Chain) -> list[Dense] | None:
    """The dense layers, if the chain is (flatten,) Dense, ReLU, ..., Dense; otherwise None."""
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
