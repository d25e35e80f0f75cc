"""The activation functions that certificates understand. To add one, add its row to `KINDS`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Slopes(NamedTuple):
    lowest: float
    highest: float


@dataclass(frozen=True)
class Kind:
    """A continuous function of each neuron. The tests check every row's facts numerically.

    Attributes:
        function: takes the input, and then the arguments. Its autograd derivative is trusted to
            float64's precision, which that of `F.hardsigmoid`, for one, does not have.
        slopes: gives limits on its slope everywhere, from the arguments.
        bends: gives its kinks and inflections, rising. Between them it must be convex or concave.
        arguments: PyTorch's names for them, in its order and with its defaults.
        is_piecewise_linear: it is straight between the bends.
    """

    function: Callable[..., Tensor]
    slopes: Callable[..., Slopes]
    bends: Callable[..., Sequence[float]] = lambda *_: (0,)
    arguments: dict[str, Any] = field(default_factory=dict)
    is_piecewise_linear: bool = False


_GELU_BEND = {"none": 2**0.5, "tanh": 1.418504008791}
_SILU_BEND = 2.399357280515

# By PyTorch's name for the operation.
KINDS = {
    "relu": Kind(F.relu, lambda: Slopes(0, 1), is_piecewise_linear=True),
    "relu6": Kind(F.relu6, lambda: Slopes(0, 1), lambda: (0, 6), is_piecewise_linear=True),
    "hardtanh": Kind(
        F.hardtanh,
        slopes=lambda low, high: Slopes(0, 1),
        bends=lambda low, high: [limit for limit in (low, high) if math.isfinite(limit)],
        arguments={"min_val": -1.0, "max_val": 1.0},
        is_piecewise_linear=True,
    ),
    "leaky_relu": Kind(
        F.leaky_relu,
        slopes=lambda leak: Slopes(min(leak, 1), max(leak, 1)),
        arguments={"negative_slope": 0.01},
        is_piecewise_linear=True,
    ),
    "elu": Kind(F.elu, lambda a: Slopes(min(a, 0), max(a, 1)), arguments={"alpha": 1.0}),
    "tanh": Kind(torch.tanh, lambda: Slopes(0, 1)),
    "sigmoid": Kind(torch.sigmoid, lambda: Slopes(0, 0.25)),
    "gelu": Kind(
        lambda x, form: F.gelu(x, approximate=form),
        slopes=lambda form: Slopes(-0.13, 1.13),
        bends=lambda form: (-_GELU_BEND[form], _GELU_BEND[form]),
        arguments={"approximate": "none"},
    ),
    "silu": Kind(F.silu, lambda: Slopes(-0.1, 1.1), lambda: (-_SILU_BEND, _SILU_BEND)),
}


@dataclass(frozen=True)
class Activation:
    """A layer of one of the `KINDS`."""

    name: str
    arguments: tuple[Any, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        return KINDS[self.name].function(x, *self.arguments)

    @property
    def slopes(self) -> Slopes:
        return KINDS[self.name].slopes(*self.arguments)

    @property
    def bends(self) -> Sequence[float]:
        return KINDS[self.name].bends(*self.arguments)

    @property
    def is_piecewise_linear(self) -> bool:
        return KINDS[self.name].is_piecewise_linear
