"""Smoother slopes for the backward pass of any model. The forward pass stays the true one.

A dead ReLU, a step and a rounding all have slope 0, which hides the boundary behind them. Each is
given the slope of a blurred copy of itself. The blur's width is a share, the *softness*, of the
size of that layer's inputs, so it needs no knowledge of their scale.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stablib.engine.network.activations import KINDS
from stablib.engine.network.tracing import operation_name

BENDS = {*KINDS, "softplus", "hardsigmoid", "hardswish", "clamp", "clip", "clamp_min", "prelu"}
COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1}
COMPARISONS |= {"lt": -1, "le": -1, "less": -1, "less_equal": -1}
JUMPS = {"sign": 2, "sgn": 2, "heaviside": 1}  # with their heights
ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix"}
DIVISIONS = {"floordiv", "ifloordiv", "floor_divide", "div", "divide"}
CASTS = {"to", "type", "type_as", "long", "int", "short", "byte", "char"}
CASTS |= {"float", "double", "half", "bfloat16"}
SURROGATED = BENDS | set(JUMPS) | ROUNDINGS | DIVISIONS | CASTS
LOGIC: dict[str, Any] = {
    "invert": lambda a: 1 - a,
    "and": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
    "masked_fill": lambda a, condition, b: condition * b + (1 - condition) * a,
}
FAINTEST = -15  # logit of a blurred slope. Smaller ones multiply to denormals, which are slow.
LEAST_SOFTNESS = 0.02  # of a step, which has no exact slope to return to


def blur(z: Tensor, softness: Tensor) -> Tensor:
    """Return the width of the blur for each sample of z, given one softness for each."""
    if z.ndim < 2 or len(z) != len(softness):
        width = softness.mean() * z.square().mean().sqrt()
    else:
        size = torch.linalg.vector_norm(z, dim=tuple(range(1, z.ndim)), keepdim=True)
        width = size * softness.view(size.shape) / z[0].numel() ** 0.5
    return width.to(z.dtype).clamp_(min=torch.finfo(z.dtype).tiny)


def through_steps(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)` with one fixed blur, for an attack that has no schedule."""
    with Surrogates(x.new_full((len(x),), 0.2), steps=True):
        return function(x)


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, z: Tensor, value: Tensor, slope: Any) -> Tensor:
        context.slope = slope
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


class Surrogates(TorchFunctionMode):
    """With `softness` (one a sample), blurs activations. With `steps`, steps and roundings too."""

    def __init__(self, softness: Tensor | None, steps: bool) -> None:
        super().__init__()
        self.softness, self.steps = softness, steps
        self.seen: dict[str, None] = {}  # the steps and roundings that were met
        # Booleans and integers carry no gradient, so each has a twin in floats that does.
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if self.steps and name in COMPARISONS:
            left, right = (self._twin(side) for side in (*args, *kwargs.values())[:2])
            if any(getattr(side, "requires_grad", False) for side in (left, right)):
                lead = COMPARISONS[name] * (left - right)  # ahead of any change in place
                return self._compared(name, func(*args, **kwargs), lead)
        if any(id(a) in self.twins for a in args):
            return self._with_twins(name, func, args, kwargs)
        z = args[0] if args else None
        if not (name in SURROGATED and isinstance(z, Tensor) and z.requires_grad):
            return func(*args, **kwargs)

        def plain(at: Tensor) -> Tensor:
            return func(at, *args[1:], **kwargs)

        slope = self._slope(name, z.detach(), plain, args, kwargs)
        if slope is None:
            return plain(z)
        value = plain(own := z.detach().clone())
        result = _WithSlope.apply(z, value.to(z.dtype), slope)
        if not value.is_floating_point():
            self.twins[id(value)] = value, result
            return value
        return z.copy_(result) if value is own else result

    def _slope(self, name: str, z: Tensor, plain: Any, args: Any, kwargs: Any) -> Any:
        """Return the slope to put in place of this operation's own; None to keep that."""
        if name in BENDS:
            if self.softness is None:
                return None
            width = blur(z, self.softness)
            if name == "relu":
                return (z / width).clamp_(min=FAINTEST).sigmoid_()
            width = 2 * width + 1e-3 * z.abs()
            return (plain(z + width) - plain(z - width)) / (2 * width)
        if not self.steps:
            return None
        if name in JUMPS:
            slope: Any = JUMPS[name] * self._bump(z)
        elif name in DIVISIONS:
            rounds = "floor" in name or kwargs.get("rounding_mode")
            slope = 1 / torch.as_tensor(args[1], device=z.device).detach() if rounds else None
        elif name in CASTS:
            cast = plain(z)
            slope = 1 if isinstance(cast, Tensor) and not cast.is_floating_point() else None
        else:
            slope = 1
        self.seen |= {} if slope is None else {name: None}
        return slope

    def _bump(self, z: Tensor) -> Tensor:
        """Return the slope of a blurred step of height 1 at 0."""
        softness = z.new_zeros(z.shape[:1]) if self.softness is None else self.softness
        width = blur(z, softness.clamp(min=LEAST_SOFTNESS))
        return (z / width).sigmoid_() * (-z / width).sigmoid_() / width

    def _compared(self, name: str, result: Tensor, lead: Tensor) -> Tensor:
        twin = _WithSlope.apply(
            lead, result.detach().to(lead.dtype, copy=True), self._bump(lead.detach())
        )
        self.seen[name] = None
        if result.is_floating_point():  # compared in place
            return result.copy_(twin)
        self.twins[id(result)] = result, twin
        return result

    def _twin(self, value: Any) -> Any:
        return self.twins[id(value)][1] if id(value) in self.twins else value

    def _with_twins(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Return the true result, with the gradient of the same operation on the twins."""
        floats = [self._twin(a) for a in args]
        first = args[0].clone() if isinstance(args[0], Tensor) else args[0]
        result = func(first, *args[1:], **kwargs)
        try:
            if name in CASTS:
                twin = floats[0]
            elif logic := LOGIC.get(name.removeprefix("logical_").replace("not", "invert")):
                twin = logic(*(a * 1.0 for a in floats))
            else:
                twin = self.__torch_function__(func, (), [floats[0] * 1, *floats[1:]], kwargs)
        except (RuntimeError, TypeError, IndexError):  # an index, say, which has no slope
            twin = None
        if not (isinstance(twin, Tensor) and twin.requires_grad and twin.isfinite().all()):
            return func(*args, **kwargs)
        if result is first and name not in CASTS and result.is_floating_point():
            return args[0].copy_(_WithSlope.apply(twin, result, 1))
        if result.is_floating_point():
            return _WithSlope.apply(twin.to(result.dtype), result, 1)
        result = func(*args, **kwargs)
        self.twins[id(result)] = result, _WithSlope.apply(twin, result.to(twin.dtype), 1)
        return result
