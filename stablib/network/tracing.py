"""Read a model as a chain of layers, by watching the operations that it really runs.

Watching one call follows hooks, parametrisations, functional calls and exported graphs alike, which
neither the list of children nor a symbolic trace does. Each operation on the input's path must be a
known one applied to the latest value. Anything else, a branch on the data included, is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from stablib.network.layers import (
    Activation,
    Chain,
    Conv,
    Dense,
    Layer,
    Pool,
    Reshape,
    Scale,
    Shape,
    fold,
)


class UnsupportedModel(ValueError):
    """The model does something for which stablib knows no sound bound."""


HEADS = {"softmax", "log_softmax", "sigmoid"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
PICKS = {"getitem", "select"}  # as in x[:, 0], a reshape when there is one value a sample
COPIES = {"contiguous", "clone", "detach", "to", "float", "double", "type_as"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "alpha_dropout", "feature_dropout"}
ARITHMETIC = {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg"}
DIVISIONS = {"div", "truediv", "itruediv", "idiv", "true_divide"}
METADATA = {
    *("size", "shape", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "sym_size"),
    *("new_tensor", "new_zeros", "new_ones", "new_full"),
    *("is_cuda", "is_floating_point", "is_contiguous", "requires_grad", "assert_tensor_metadata"),
}
# The arguments after the input, in positional order, with their defaults.
SIGNATURES: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    "conv2d": {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "max_pool2d": {"kernel_size": 0, "stride": (), "padding": 0, "dilation": 1, "ceil_mode": False},
    "avg_pool2d": {
        "kernel_size": 0,
        "stride": (),
        "padding": 0,
        "ceil_mode": False,
        "count_include_pad": True,
        "divisor_override": None,
    },
    "adaptive_avg_pool2d": {"output_size": None},
    **{name: {} for name in ("relu", "relu6", "tanh", "sigmoid", "silu")},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
}


def read_chain(
    model: nn.Module, probe: Tensor, dtype: torch.dtype = torch.float64, watchful: bool = False
) -> Chain:
    """The folded chain, in `dtype`, that a model in evaluation mode applies to the batch `probe`.

    `watchful` also looks beneath Python, for TorchScript or an extension that reads the values.

    Raises:
        UnsupportedModel: naming the first operation that does not fit a chain.
    """
    with torch.no_grad():
        recorder = _Recorder(probe.clone(), dtype)
        with _Beneath(recorder) if watchful else nullcontext(), recorder:
            output = model(recorder.current)
        if recorder.refusal:
            raise UnsupportedModel(recorder.refusal)
        if output is not recorder.current or recorder.was_changed_unseen:
            raise UnsupportedModel(f"the operations inside {type(model).__name__} cannot be seen")
        layers, head = fold(recorder.layers), recorder.head
        while layers and isinstance(layers[-1], Reshape):
            layers.pop()
        if layers and layers[-1] == Activation("sigmoid") and not head:
            layers, head = layers[:-1], "sigmoid"
        if not layers or not isinstance(layers[-1], Dense):
            identity = torch.eye(output[0].numel(), dtype=dtype, device=probe.device)
            layers += [Reshape((len(identity),)), Dense(identity, identity[0] * 0)]
        return Chain(tuple(fold(layers)), head)


def operation_name(func: Callable[..., Any]) -> str:
    """One name for `F.relu`, `Tensor.relu_` and `aten.relu.default`, and for properties."""
    name = getattr(func, "__name__", repr(func))
    if name == "__get__":
        name = func.__self__.__name__  # type: ignore[attr-defined]
    return name.split(".")[0].strip("_")


class HeadWatcher(TorchFunctionMode):
    """Keeps the scores that enter the last softmax or sigmoid of any model, chain or not."""

    scores: Tensor | None = None
    output: Tensor | None = None
    version = 0

    def ends(self, output: Tensor) -> bool:
        """Whether this is the head's own output, not since changed in place."""
        return output is self.output and output._version == self.version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        source: Any = args[0] if args else NotImplemented
        scores = source.clone() if name in HEADS and args else None
        result = func(*args, **(kwargs or {}))
        if scores is not None:
            self.scores, self.output, self.version = scores, result, result._version
        elif source is self.output and (name in COPIES or _reshapes(name, source, result)):
            self.output = result
        return result


class _Recorder(TorchFunctionMode):
    def __init__(self, probe: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.current, self.dtype, self.device = probe, dtype, probe.device
        self.path = {id(probe): probe}  # holding the tensors keeps their ids unique
        self.layers: list[Layer] = []
        self.head: str | None = None
        self.refusal, self.version, self.is_watching = "", probe._version, False

    @property
    def was_changed_unseen(self) -> bool:
        """TorchScript and extensions can write into a tensor without passing through here."""
        return self.current._version != self.version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outer, self.is_watching = self.is_watching, True
        try:
            return self._record(func, args, kwargs or {})
        finally:
            self.is_watching = outer

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = operation_name(func)
        inputs = [t for t in _tensors([args, list(kwargs.values())]) if id(t) in self.path]
        lends_type = name in ("to", "type_as") and inputs and args[0] is not inputs[0]
        if self.refusal or not inputs or name in METADATA or lends_type:
            return func(*args, **kwargs)
        before, unseen = tuple(self.current.shape), self.was_changed_unseen
        result = func(*args, **kwargs)
        try:
            if unseen:
                raise UnsupportedModel("follows a change in place that cannot be seen")
            if len(inputs) > 1 or inputs[0] is not self.current:
                raise UnsupportedModel("branches the graph, as a skip connection does")
            if not isinstance(result, Tensor) or result.dtype != self.current.dtype:
                raise UnsupportedModel("reads or converts the values on the input's path")
            if result.shape[:1] != before[:1] or "out" in kwargs:
                raise UnsupportedModel("does not treat each sample by itself")
            self.layers += self._layers(func, args, kwargs, before[1:], result)
            self.current = self.path[id(result)] = result
            self.version = result._version
        except UnsupportedModel as problem:  # not raised here: the model's code might catch it
            self.refusal = f"the operation `{name}` in {_running_module()} {problem}"
        return result

    def _layers(
        self, func: Any, args: Any, kwargs: Any, shape: Shape, result: Tensor
    ) -> list[Layer]:
        name, x, out_shape = operation_name(func), self.current, tuple(result.shape[1:])

        reshapes = _reshapes(name, x, result)

        def given(**defaults: Any) -> list[Any]:
            values = defaults | dict(zip(defaults, args[1:], strict=False)) | kwargs
            return [values[key] for key in defaults]

        if name in COPIES and args[0] is x:
            return []
        if self.head and not reshapes:
            raise UnsupportedModel(f"follows a {self.head}, which is understood only at the end")
        operands = args[:2] if name in ARITHMETIC else args[:1] if name in DIVISIONS else ()
        if any(operand is x for operand in operands):
            return [self._scale(func, args, kwargs, shape, out_shape)]
        if not args or args[0] is not x:
            raise UnsupportedModel("has no known Lipschitz bound")
        if reshapes:
            return [Reshape(out_shape)] if out_shape != shape else []
        if name in DROPOUTS and not kwargs.get("training", given(p=0, train=True)[1]):
            return []
        if name in HEADS - {"sigmoid"} and len(shape) == 1 and given(dim=None)[0] in (1, -1, None):
            self.head = name
            return []
        if name == "batch_norm":
            statistics = {"running_mean": None, "running_var": None}
            affine = {"weight": None, "bias": None}
            tensors = statistics | affine if func is F.batch_norm else affine | statistics
            order = {**tensors, "training": False, "momentum": 0, "eps": 1e-5}
            return [self._batch_norm(shape, **dict(zip(order, given(**order), strict=True)))]
        if name == "mean" and len(shape) == 3 and given(dim=None)[0] in ([2, 3], (2, 3)):
            return [Pool("adaptive_avg_pool2d", (1,), shape), Reshape(out_shape)]
        if name in SIGNATURES:
            return [self._standard(name, given(**SIGNATURES[name]), shape, out_shape)]
        raise UnsupportedModel("has no known Lipschitz bound")

    def _standard(self, name: str, values: list[Any], shape: Shape, out_shape: Shape) -> Layer:
        if name == "linear":
            if len(shape) != 1 or values[0].ndim != 2:
                raise UnsupportedModel("acts on inputs that are not flat")
            return Dense(*self._weights(*values))
        if not name.endswith("2d"):
            return Activation(name, tuple(values))
        if len(shape) != 3:
            raise UnsupportedModel("needs inputs of shape (N, C, H, W)")
        if name != "conv2d":
            return Pool(name, tuple(values), shape)
        weight, bias, stride, padding, dilation, groups = values
        padding = padding if isinstance(padding, str) else pair(padding)
        weight, bias = self._weights(weight, bias)
        return Conv(weight, bias, pair(stride), padding, pair(dilation), groups, out_shape)

    def _weights(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = weight.detach().to(self.dtype)
        return weight, weight.new_zeros(len(weight)) if bias is None else bias.detach().to(weight)

    def _batch_norm(self, shape: Shape, training: bool, eps: float, **given: Any) -> Scale:
        if training:
            raise UnsupportedModel("uses the statistics of the batch")

        def channels(name: str, default: float = 0.0) -> Any:
            if given[name] is None:
                return default
            return given[name].detach().to(self.dtype).view(-1, *[1] * (len(shape) - 1))

        gain = channels("weight", 1.0) / (channels("running_var") + eps).sqrt()
        return Scale(gain, channels("bias") - gain * channels("running_mean"), shape)

    def _scale(self, func: Any, args: Any, kwargs: Any, shape: Shape, out_shape: Shape) -> Scale:
        """Arithmetic with a constant is affine, so its values at 0 and 1 say everything."""
        sizes = [t.shape for t in _tensors(args) if t is not self.current]
        size = torch.broadcast_shapes((1,) * (len(shape) + 1), *sizes)
        if out_shape != shape or size[0] != 1 or kwargs.get("rounding_mode"):
            raise UnsupportedModel("is not a fixed rescaling of each feature")

        def at(value: float) -> Tensor:
            filled = torch.full(size, value, dtype=self.dtype, device=self.device)
            return func(*(filled if a is self.current else a for a in args), **kwargs)[0]

        shift = at(0.0)
        return Scale(at(1.0) - shift, shift, shape)


class _Beneath(TorchDispatchMode):
    """Sees the operations that bypass the recorder. A branch may hang on what they read."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self.recorder, operation_name(func)
        reads = any(id(t) in recorder.path for t in _tensors(args)) or name == "local_scalar_dense"
        if reads and not recorder.is_watching and not recorder.refusal:
            recorder.refusal = (
                f"the operation `{name}` in {_running_module()} runs in TorchScript or an "
                "extension, where its effect cannot be seen"
            )
        return func(*args, **(kwargs or {}))


def _reshapes(name: str, before: Any, after: Any) -> bool:
    if name in PICKS:
        return before.numel() == len(before) == after.numel() and after.ndim > 0
    return name in RESHAPES


def pair(value: Any) -> Shape:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * 2 if len(values) == 1 else values


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _running_module() -> str:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return type(frame.f_locals["self"]).__name__ if frame else "the model"
