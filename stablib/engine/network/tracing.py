"""Read a model as a graph of primitives, by watching the operations that it really runs.

Watching one call follows hooks, parametrisations, functional calls and exported graphs alike, which
neither the list of children nor a symbolic trace does. Each operation between the input and the
scores must have a rule. Anything else, a branch on the data included, is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from stablib.engine.network.graph import Graph, Node, simplified
from stablib.engine.network.layers import Activation, Dense, Reshape
from stablib.engine.network.rules import COPIES, PICKS, RESHAPES, Call, layers_for, tensors_in
from stablib.engine.network.rules import UnsupportedModel as UnsupportedModel
from stablib.engine.schedule import check_time

HEADS = {"softmax", "log_softmax", "sigmoid"}
METADATA = {
    *("size", "shape", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "sym_size"),
    *("new_tensor", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like"),
    *("is_cuda", "is_floating_point", "is_contiguous", "requires_grad", "assert_tensor_metadata"),
}


def read_graph(
    model: nn.Module, probe: Tensor, dtype: torch.dtype = torch.float64, watchful: bool = False
) -> Graph:
    """Read the folded graph, in `dtype`, that a model in evaluation mode applies to `probe`.

    `watchful` also looks beneath Python, for TorchScript or an extension that reads the values.

    Raises:
        UnsupportedModel: naming the first operation that has no rule.
    """
    check_time()
    with torch.no_grad():
        recorder = _Recorder(probe := probe.clone(), dtype)
        with _Beneath(recorder) if watchful else nullcontext(), recorder:
            output = model(probe)
        end = recorder.path.get(id(output))
        if refusal := recorder.refusal or (end and end.refusal):
            raise UnsupportedModel(refusal)
        if not end or end.version != output._version:
            raise UnsupportedModel(f"the operations inside {type(model).__name__} cannot be seen")
        nodes, head = simplified(recorder.nodes, end.number), end.head
        while nodes and isinstance(nodes[-1][0], Reshape):
            nodes.pop()
        if nodes and nodes[-1][0] == Activation("sigmoid") and not head:
            nodes, head = nodes[:-1], "sigmoid"
        if not nodes or not isinstance(nodes[-1][0], Dense):
            identity = torch.eye(output[0].numel(), dtype=dtype, device=probe.device)
            nodes.append((Reshape((len(identity),)), (len(nodes),)))
            nodes.append((Dense(identity, identity[0] * 0), (len(nodes),)))
        return Graph.of(simplified(nodes, len(nodes)), head)


def read_chain(
    model: nn.Module, probe: Tensor, dtype: torch.dtype = torch.float64, watchful: bool = False
) -> Graph:
    """Do as `read_graph` does, for what is defined on a plain sequence of layers only."""
    return unbranched(read_graph(model, probe, dtype, watchful))


def unbranched(graph: Graph) -> Graph:
    if graph.sources:
        raise UnsupportedModel(
            "the model has branches that meet in an `add` or a `cat`, as with a skip connection, "
            "and norm products are defined for a chain of layers"
        )
    return graph


def operation_name(func: Callable[..., Any]) -> str:
    """Return one name for `F.relu`, `Tensor.relu_` and `aten.relu.default`, and for properties."""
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
        """Say whether this is the head's own output, not since changed in place."""
        return output is self.output and output._version == self.version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        source: Any = args[0] if args else NotImplemented
        scores = source.clone() if name in HEADS and args else None
        with _counting_changes():
            result = func(*args, **(kwargs or {}))
        if scores is not None:
            self.scores, self.output, self.version = scores, result, result._version
        elif source is self.output and (name in COPIES or _reshapes(name, source, result)):
            self.output = result
        return result


class _Value(NamedTuple):
    """A tensor that depends on the input."""

    tensor: Tensor  # holding it keeps its id unique
    version: int  # a write through a view, TorchScript or an extension raises the tensor's own
    number: int = 0
    head: str | None = None
    refusal: str = ""  # why it is not understood, which matters only if the scores depend on it


class _Recorder(TorchFunctionMode):
    def __init__(self, probe: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.path = {id(probe): _Value(probe, probe._version)}
        self.nodes: list[Node] = []
        self.dtype, self.refusal, self.is_watching = dtype, "", False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outer, self.is_watching = self.is_watching, True
        try:
            with _counting_changes():
                return self._record(func, args, kwargs or {})
        finally:
            self.is_watching = outer

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, given = operation_name(func), list(tensors_in([args, kwargs]))
        inputs = [t for t in given if id(t) in self.path]
        values = [self.path[id(t)] for t in inputs]
        # The shape of a value that is not understood may depend on the data.
        inherited = next((value.refusal for value in values if value.refusal), "")
        if name in ("to", "type_as", "view_as", "reshape_as") and not inherited:
            inputs = [t for t in inputs[:1] if t is args[0]]  # the other lends a type or a shape
        describes = name in METADATA and len(inputs) == 1 and inputs[0] is given[0]
        if self.refusal or not inputs or (describes and not inherited):
            return func(*args, **kwargs)
        shape, versions = tuple(inputs[0].shape), [t._version for t in given]
        unseen = any(value.version != value.tensor._version for value in values)
        result = func(*args, **kwargs)
        written = [t for t, version in zip(given, versions, strict=True) if t._version != version]
        outputs = list(tensors_in(result))
        try:
            if inherited or unseen:
                raise UnsupportedModel("follows a change in place that cannot be seen")
            if not outputs or any(t.dtype != inputs[0].dtype for t in outputs):
                raise UnsupportedModel("reads or converts the values on the input's path")
            if any(t.shape[:1] != shape[:1] for t in (*inputs, *outputs)):
                raise UnsupportedModel("does not treat each sample by itself")
            if "out" in kwargs or any(t is not inputs[0] for t in written):
                raise UnsupportedModel("writes into another tensor")
            for part, output in enumerate(outputs):
                self._add(
                    Call(name, func, args, kwargs, inputs, shape[1:], output, part, self.dtype)
                )
        except UnsupportedModel as problem:  # not raised here: the model's code might catch it
            refusal = inherited or f"the operation `{name}` in {_running_module()} {problem}"
            self.path |= {id(t): _Value(t, t._version, refusal=refusal) for t in outputs}
            if written or not isinstance(result, Tensor):  # it may reach the scores another way
                self.refusal = refusal
        return result

    def _add(self, call: Call) -> None:
        values = [self.path[id(t)] for t in call.inputs]
        sources, head = (
            tuple(v.number for v in values),
            next((v.head for v in values if v.head), None),
        )
        if head and not (call.name in COPIES or _reshapes(call.name, call.inputs[0], call.result)):
            raise UnsupportedModel(f"follows a {head}, which is understood only at the end")
        is_head = call.name in HEADS - {"sigmoid"} and len(call.shape) == 1
        if is_head and call.given(dim=None, dtype=None)[0] in (1, -1, None):
            head = call.name
        else:
            for layer in layers_for(call):
                self.nodes.append((layer, sources))
                sources = (len(self.nodes),)
        self.path[id(call.result)] = _Value(call.result, call.result._version, sources[0], head)


class _Beneath(TorchDispatchMode):
    """Sees the operations that bypass the recorder. A branch may hang on what they read."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and skipping Dynamo would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self.recorder, operation_name(func)
        reads = (
            any(id(t) in recorder.path for t in tensors_in(args)) or name == "local_scalar_dense"
        )
        if reads and not recorder.is_watching and not recorder.refusal:
            recorder.refusal = (
                f"the operation `{name}` in {_running_module()} runs in TorchScript or an "
                "extension, where its effect cannot be seen"
            )
        return func(*args, **(kwargs or {}))


@contextmanager
def _counting_changes() -> Iterator[None]:
    """Turn a model's own inference mode into `no_grad`, under which tensors keep their versions."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def _reshapes(name: str, before: Any, after: Any) -> bool:
    if name in PICKS:
        return before.numel() == len(before) == after.numel() and after.ndim > 0
    return name in RESHAPES


def _running_module() -> str:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return type(frame.f_locals["self"]).__name__ if frame else "the model"
