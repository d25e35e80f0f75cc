"""One rule for each PyTorch operation that stablib can bound: the primitives that it amounts to."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from stablib.engine.network.activations import KINDS
from stablib.engine.network.layers import (
    RELU,
    Activation,
    Conv,
    Dense,
    Layer,
    Pool,
    Reshape,
    Scale,
    Shape,
    Sum,
    Take,
    per_axis,
)


class UnsupportedModel(ValueError):
    """The model does something for which stablib knows no sound bound."""


UNKNOWN = "has no known Lipschitz bound"
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
PICKS = {"getitem", "select"}  # as in x[:, 0], a reshape when there is one value a sample
MOVES = {
    *("slice", "narrow", "index", "index_select", "split", "split_with_sizes", "chunk", "unbind"),
    *("cat", "concat", "concatenate", "stack", "pad", "constant_pad_nd", "expand", "repeat"),
    *("permute", "transpose", "movedim", "mT", "flip", "roll", "pixel_shuffle", "pixel_unshuffle"),
}
COPIES = {"contiguous", "clone", "detach", "to", "cpu", "cuda", "float", "double", "type_as"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout"}
ARITHMETIC = {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg"}
DIVISIONS = {"div", "truediv", "itruediv", "idiv", "true_divide"}
# Keywords that change no value. The recorder sees the shape and the type of each result itself.
_HARMLESS = ("inplace", "keepdims", "return_indices", "_stacklevel")
_WINDOW = {"kernel_size": 0, "stride": (), "padding": 0}
_SPATIAL: dict[str, dict[str, Any]] = {
    "conv": {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "max_pool": _WINDOW | {"dilation": 1, "ceil_mode": False},
    "avg_pool": _WINDOW | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None},
    "adaptive_avg_pool": {"output_size": None},
    "adaptive_max_pool": {"output_size": None},
}
# The arguments after the input, in positional order, with their defaults.
SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    **{f"{name}{axes}d": dict(rest) for name, rest in _SPATIAL.items() for axes in (1, 2, 3)},
    **{name: kind.arguments for name, kind in KINDS.items()},
}
del SIGNATURES["avg_pool1d"]["divisor_override"]


@dataclass(frozen=True)
class Call:
    """An operation that a model ran. `inputs` are its arguments that depend on the sample."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    shape: Shape  # of a sample of the first input, before the call
    result: Tensor
    part: int  # the result's place, where the operation returns several
    dtype: torch.dtype  # for the weights

    @property
    def out_shape(self) -> Shape:
        return tuple(self.result.shape[1:])

    def given(self, **defaults: Any) -> list[Any]:
        """Return the arguments after the first, which must be the only input.

        Any argument that has no default here is refused, since it may change the function.
        """
        self.require_one_input()
        surplus = [f"argument {k + 1}" for k in range(len(defaults) + 1, len(self.args))]
        surplus += [f"`{name}`" for name in self.kwargs if name not in {*defaults, *_HARMLESS}]
        if surplus:
            raise UnsupportedModel(f"is not understood with its {', '.join(surplus)}")
        values = defaults | dict(zip(defaults, self.args[1:], strict=False)) | self.kwargs
        return [values[key] for key in defaults]

    def require_one_input(self) -> None:
        if len(self.inputs) > 1 or not self.args or self.args[0] is not self.inputs[0]:
            raise UnsupportedModel(UNKNOWN)

    def on(self, *stand_ins: Tensor) -> Tensor:
        """Return the result for other inputs, in their order."""
        others, ids = iter(stand_ins), {id(x) for x in self.inputs}
        given = self.args, self.kwargs
        args, kwargs = tree_map_only(Tensor, lambda t: next(others) if id(t) in ids else t, given)
        return list(tensors_in(self.function(*args, **kwargs)))[self.part]

    def weights(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = weight.detach().to(self.dtype)
        return weight, weight.new_zeros(len(weight)) if bias is None else bias.detach().to(weight)


def layers_for(call: Call) -> list[Layer]:
    """Return its layers. The first takes the call's inputs, and each other the one before."""
    if call.name not in RULES:
        raise UnsupportedModel(UNKNOWN)
    return RULES[call.name](call)


def _copy(call: Call) -> list[Layer]:
    flag = "training" if "training" in call.kwargs else "train"  # as Python and ATen call it
    if call.name in DROPOUTS and call.given(p=0, **{flag: True})[1]:
        raise UnsupportedModel("draws at random")
    return []


def _reshape(call: Call) -> list[Layer]:
    call.require_one_input()  # the other arguments give a shape, which the result shows
    return [Reshape(call.out_shape)] if call.out_shape != call.shape else []


def _move(call: Call) -> list[Layer]:
    """Run the operation on numbered values, and then on doubled ones to tell the constants."""
    sizes, batch, device = [x[0].numel() for x in call.inputs], len(call.result), call.result.device
    numbers = torch.arange(1, batch * sum(sizes) + 1, dtype=torch.float64, device=device)
    parts = numbers.view(batch, -1).split(sizes, 1)
    numbered = [part.reshape(x.shape) for part, x in zip(parts, call.inputs, strict=True)]
    once, twice = call.on(*numbered), call.on(*(2 * part for part in numbered))
    copied = once != twice
    shift = sum(sizes) * torch.arange(batch, device=device).view(-1, *[1] * len(call.out_shape))
    index, bias = torch.where(copied, once - 1 - shift, 0).long(), torch.where(copied, 0, once)
    alike = all((t == t[:1]).all() for t in (copied, index, bias))
    if not (alike and bias.isfinite().all() and 0 <= index.min() <= index.max() < sum(sizes)):
        raise UnsupportedModel("does not treat each sample by itself")
    if len(sizes) == 1 and torch.equal(once.flatten(), numbers) and copied.all():
        return [Reshape(call.out_shape)] if call.out_shape != call.shape else []
    return [Take(copied[0].to(call.dtype), bias[0].to(call.dtype), index[0], tuple(sizes))]


def _arithmetic(call: Call) -> list[Layer]:
    """Arithmetic with a constant is affine, so its values at 0 and 1 say everything."""
    operands = call.args[:1] if call.name in DIVISIONS else call.args[:2]
    if not all(any(x is operand for operand in operands) for x in call.inputs):
        raise UnsupportedModel(UNKNOWN)
    if len(call.inputs) > 1:
        if call.name not in ("add", "iadd", "sub", "isub") or len(call.args) != 2:
            raise UnsupportedModel(UNKNOWN)
        if call.kwargs.keys() - {"alpha"}:
            raise UnsupportedModel(UNKNOWN)
        if call.args[0].shape != call.args[1].shape:
            raise UnsupportedModel("joins branches of different shapes; `expand` the smaller")
        return [Sum(call.kwargs.get("alpha", 1) * (-1 if "sub" in call.name else 1))]
    sizes = [t.shape for t in tensors_in([call.args, call.kwargs]) if t is not call.inputs[0]]
    size = torch.broadcast_shapes((1,) * (len(call.shape) + 1), *sizes)
    if call.out_shape != call.shape or size[0] != 1 or call.kwargs.get("rounding_mode"):
        raise UnsupportedModel("is not a fixed rescaling of each feature")
    shift, one = (call.on(call.result.new_full(size, v, dtype=call.dtype))[0] for v in (0, 1))
    return [Scale(one - shift, shift, call.shape)]


def _batch_norm(call: Call) -> list[Layer]:
    statistics, affine = dict.fromkeys(("running_mean", "running_var")), {"weight": 1, "bias": 0}
    tensors = statistics | affine if call.function is F.batch_norm else affine | statistics
    settings = {"training": False, "momentum": 0, "eps": 1e-5, "cudnn_enabled": False}
    order = {**dict.fromkeys(tensors), **settings}
    given = dict(zip(order, call.given(**order), strict=True))
    if given["training"]:
        raise UnsupportedModel("uses the statistics of the batch")

    def channels(name: str) -> Any:
        if given[name] is None:
            return affine[name]
        return given[name].detach().to(call.dtype).view(-1, *[1] * (len(call.shape) - 1))

    gain = channels("weight") / (channels("running_var") + given["eps"]).sqrt()
    return [Scale(gain, channels("bias") - gain * channels("running_mean"), call.shape)]


def _dense(call: Call) -> list[Layer]:
    is_product = call.name != "linear"
    if call.name == "addmm":
        bias, *others = call.args
        (weight,) = replace(call, args=tuple(others)).given(mat2=None)
    elif is_product:
        (weight,), bias = call.given(**{"mat2" if call.name == "mm" else "other": None}), None
    else:
        weight, bias = _listed(call)
    if bias is not None and bias.shape != call.out_shape[-1:]:
        if bias.shape[:-1].numel() > 1:
            raise UnsupportedModel("does not treat each sample by itself")
        bias = bias.reshape(-1).expand(call.out_shape[-1])
    if not call.shape or weight.ndim != 2:
        raise UnsupportedModel("needs a batch axis, and one matrix of weights")
    weight, bias = call.weights(weight.T if is_product else weight, bias)
    (outputs, inputs), places = weight.shape, math.prod(call.shape[:-1])
    if len(call.shape) == 1:
        return [Dense(weight, bias)]
    if places == 1:
        return [Reshape((inputs,)), Dense(weight, bias), Reshape(call.out_shape)]
    # One matrix at every place is a convolution that strides from one place to the next.
    conv = Conv(weight[:, None], bias, (inputs,), (0,), (1,), 1, (outputs, places))
    order, one = torch.arange(outputs * places, device=bias.device), bias.new_ones(())
    back = Take(one, 0 * one, order.view(outputs, places).T.reshape(call.out_shape), (len(order),))
    return [Reshape((1, places * inputs)), conv, back]


def _spatial(call: Call) -> list[Layer]:
    values, axes = _listed(call), int(call.name[-2])
    if len(call.shape) != axes + 1:
        raise UnsupportedModel(f"needs inputs with a batch axis, channels and {axes} more")
    if call.name.startswith("conv"):
        weight, bias, stride, padding, dilation, groups = values
        padding = padding if isinstance(padding, str) else per_axis(padding, axes)
        weight, bias = call.weights(weight, bias)
        stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
        return [Conv(weight, bias, stride, padding, dilation, groups, call.out_shape)]
    if not call.name.startswith("adaptive_max"):
        return [Pool(call.name, tuple(values), call.shape)]
    sides = zip(call.shape[1:], call.out_shape[1:], strict=True)
    size, rest = zip(*(divmod(a, b) for a, b in sides), strict=True)
    if any(rest):
        raise UnsupportedModel("has windows of unequal size")
    return [Pool(f"max_pool{axes}d", (size, size, 0, 1, False), call.shape)]


def _reduction(call: Call) -> list[Layer]:
    """Read it as pooling, after the axes to be reduced have been moved to the end."""
    named = {"axis" if "axis" in call.kwargs else "dim": None}
    dim, rank = call.given(**named, keepdim=False, dtype=None)[0], len(call.shape) + 1
    axes = sorted(a % rank - 1 for a in per_axis(dim or (), 1))
    if not axes or axes[0] < 0:
        raise UnsupportedModel("does not treat each sample by itself")
    count, one = math.prod(call.shape[a] for a in axes), call.result.new_ones((), dtype=call.dtype)
    places = torch.arange(math.prod(call.shape), device=one.device).view(call.shape)
    index = places.movedim(axes, list(range(-len(axes), 0))).reshape(-1, count)
    shape, in_order = tuple(index.shape), torch.equal(index.flatten(), places.flatten())
    layers: list[Layer] = [
        Reshape(shape) if in_order else Take(one, 0 * one, index, (index.numel(),))
    ]
    if call.name == "amax":
        layers.append(Pool("max_pool1d", (count, count, 0, 1, False), shape))
    else:
        layers.append(Pool("adaptive_avg_pool1d", (1,), shape))
    total = [Scale(count * one, 0 * one, call.out_shape)] if call.name == "sum" else []
    return [*layers, Reshape(call.out_shape), *total]


def _clamp(call: Call) -> list[Layer]:
    if call.name == "clamp_max":
        low, (high,) = None, call.given(max=None)
    else:
        low, high = call.given(min=None, max=None)
    if any(isinstance(limit, Tensor) and limit.numel() > 1 for limit in (low, high)):
        raise UnsupportedModel("has a limit for each feature, where one for all is understood")
    limits = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not limits[0] < limits[1]:
        raise UnsupportedModel("has limits that leave no room")
    return [RELU if limits == (0, math.inf) else Activation("hardtanh", limits)]


def _activation(call: Call) -> list[Layer]:
    if call.name == "abs":
        call.given()
        return [Activation("leaky_relu", (-1.0,))]
    return [Activation(call.name, tuple(_listed(call)))]


def _listed(call: Call) -> list[Any]:
    return call.given(**SIGNATURES[call.name])


RULES: dict[str, Callable[[Call], list[Layer]]] = {
    **{f"{name}{axes}d": _spatial for name in _SPATIAL for axes in (1, 2, 3)},
    **dict.fromkeys((*KINDS, "abs"), _activation),
    **dict.fromkeys(COPIES | DROPOUTS, _copy),
    **dict.fromkeys(RESHAPES | {"view_as", "reshape_as"}, _reshape),
    **dict.fromkeys(PICKS | MOVES, _move),
    **dict.fromkeys(ARITHMETIC | DIVISIONS, _arithmetic),
    **dict.fromkeys(("linear", "matmul", "mm", "addmm"), _dense),
    **dict.fromkeys(("mean", "sum", "amax"), _reduction),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), _clamp),
    "batch_norm": _batch_norm,
}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in([value.start, value.stop, value.step])
