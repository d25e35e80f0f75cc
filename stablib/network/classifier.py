"""What every measurement starts with: checked inputs and a private copy of the caller's model."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stablib.network.fast_layers import tuned_for_gradients
from stablib.network.layers import Chain, two_sided
from stablib.network.tracing import HeadWatcher, UnsupportedModel, read_chain

Box = tuple[float, float] | None
Scores = Callable[[Tensor], Tensor]
P = ParamSpec("P")
T = TypeVar("T")

BATCH_VALUES = 2**19  # input values per batch on a CPU, where small batches stay in the cache


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU convolves with 10-bit mantissas by default, and a witness may hold only in those."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    with ExitStack() as restore:

        def switch(holder: Any, name: str, value: Any) -> None:
            restore.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        # PyTorch has two sets of switches, and reading the older raises once the two disagree.
        # So the older are used for as long as the caller has kept them in step.
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                cpu = backends.mkldnn.matmul
                switch(cpu, "fp32_precision", cpu.fp32_precision)
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                switch(cudnn, "allow_tf32", False)
        for operation in (matmul, cudnn.conv, cudnn.rnn):
            if operation.fp32_precision == "tf32":
                switch(operation, "fp32_precision", "ieee")
        yield


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """Run without gradients, autocast or TF32, whatever mode the caller is in."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False), torch.no_grad(), without_tf32(), ExitStack() as stack:
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            return function(*args, **kwargs)

    return wrapper


@dataclass(frozen=True)
class Classifier:
    """A model in evaluation mode, with one score per class."""

    model: nn.Module
    dtype: torch.dtype
    has_head: bool  # ends in a softmax or sigmoid
    classes: int
    batch_noise: float  # relative change in the scores between one sample alone and in a batch

    def scores(self, x: Tensor) -> Tensor:
        """Scores before any final softmax or sigmoid; (0, z) for a single output z."""
        return self._run(x)[0]

    def scores_and_labels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The labels come from the model's own output, rounding and ties included."""
        scores, outputs = zip(*(self._run(x[rows]) for rows in batches(x)), strict=True)
        return torch.cat(scores), torch.cat(outputs).argmax(1)

    def labels(self, x: Tensor) -> Tensor:
        return self.scores_and_labels(x)[1]

    def _run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inputs = x.to(self.dtype, copy=True)  # a copy, since a model may write into its input
        if self.has_head:
            with HeadWatcher() as watcher:
                output = self.model(inputs)
            assert watcher.scores is not None
            scores = watcher.scores
        else:
            scores = output = self.model(inputs)
        scores, output = scores.reshape(len(x), -1).to(x.dtype), output.reshape(len(x), -1)
        if scores.shape[1] == 1:
            return F.pad(scores, (1, 0)), F.pad(output, (1, 0), value=0.5 * self.has_head)
        return scores, output

    def chain(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Chain:
        """The model as a chain, refused unless it reproduces the scores on the first rows of x."""
        probe = _probe(x)
        chain = read_chain(self.model, probe.to(self.dtype), dtype)
        expected, scores = self.scores(probe), two_sided(chain)(probe.to(dtype))
        tolerance = max(1e-3, 16 * torch.finfo(self.dtype).eps, 16 * self.batch_noise)
        if scores.shape != expected.shape or not (
            (scores - expected).abs().max() <= tolerance * (1 + expected.abs().max())
        ):
            raise UnsupportedModel("the layers that were read do not reproduce the model's scores")
        return chain

    def fast_scores(self, x: Tensor) -> Scores:
        """The quickest differentiable form of `scores` for inputs like x."""
        try:
            return tuned_for_gradients(two_sided(self.chain(x, x.dtype)))
        except UnsupportedModel:
            return self.scores


def prepare(model: nn.Module, x: Any, box: Box = None) -> tuple[Classifier, Tensor]:
    """Check x, and return it on the model's device with a private copy of the model."""
    model = frozen_copy(model)
    x = checked_inputs(x, box)
    like = next((t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()), x)
    x = x.to(like.device, torch.promote_types(like.dtype, torch.float32))
    probe = _probe(x)
    with HeadWatcher() as watcher:
        try:
            output = model(probe.to(like.dtype, copy=True))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise ValueError(
                f"the model fails on a batch of samples of shape {tuple(x.shape[1:])}: {error}. "
                "Give x the shape that the model expects, with samples along the first axis."
            ) from error
    if not isinstance(output, Tensor) or output.ndim > 2 or output.shape[:1] != probe.shape[:1]:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the model must return scores of shape (N, classes) or (N,), but for N = {len(probe)} "
            f"it returns {got}. Wrap it in a module that returns the scores."
        )
    fields = model, like.dtype, output is watcher.output, max(2, output[0].numel())
    return Classifier(*fields, _batch_noise(Classifier(*fields, 0.0), probe)), x


def frozen_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    # deepcopy refuses tensors with a history, such as the weight that weight_norm leaves behind
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    model = copy.deepcopy(model, memo)
    with suppress(NotImplementedError):  # an exported graph has its mode built in
        model.eval()
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has a backward pass in training mode only
            module.train().dropout = 0.0
            module.flatten_parameters()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(False)
        if not parameter.sum().isfinite() and not parameter.isfinite().all():
            raise ValueError(f"the weight {name} holds NaN or infinity; did training diverge?")
    return model


def checked_inputs(x: Any, box: Box) -> Tensor:
    x = x.detach() if isinstance(x, Tensor) else torch.tensor(x, device="cpu")
    if x.ndim < 2 or x.numel() == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, so it is empty or has no rows of features. "
            "Pass at least one sample, with samples along the first axis."
        )
    if not x.is_floating_point():
        raise ValueError(f"x holds {x.dtype}. Convert it to floats, scaled as in training.")
    low, high = (float(value) for value in x.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        row = int((~x.flatten(1).isfinite().all(1)).nonzero()[0])
        raise ValueError(f"row {row} of x holds NaN or infinity. Drop or repair that row.")
    if box is not None:
        if len(box) != 2 or not box[0] < box[1]:
            raise ValueError(f"box must be (low, high) with low < high, or None, not {box}")
        if x.min() < box[0] or x.max() > box[1]:  # compared in x's own precision
            raise ValueError(
                f"x ranges over [{low:g}, {high:g}], outside the box [{box[0]:g}, {box[1]:g}]. "
                "Rescale x, or pass the box that it lives in (box=None for no limits)."
            )
    return x.clone() if x.is_inference() else x


def checked_labels(y: Any, x: Tensor, classes: int) -> Tensor:
    y = y.detach() if isinstance(y, Tensor) else torch.tensor(y, device=x.device)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"y has shape {tuple(y.shape)}; pass one class index per row: ({len(x)},)")
    labels = y.to(x.device, torch.long, copy=True).flatten()
    if classes == 2 and labels.min() == -1 and labels.abs().eq(1).all():
        return labels.clamp(min=0)
    if labels.ne(y.flatten().to(x.device)).any() or labels.min() < 0 or labels.max() >= classes:
        raise ValueError(
            f"y ranges over [{float(y.min()):g}, {float(y.max()):g}], but the model has {classes} "
            f"classes. Use whole numbers from 0 to {classes - 1}."
        )
    return labels


def batches(x: Tensor, values: int = BATCH_VALUES, per_row: int = 0) -> Iterator[slice]:
    """Nearly equal slices of the rows of x, each of bounded size.

    `per_row` is the number of values that a row takes up, where that is not its own size.
    """
    most = min(4096, max(1, values * (8 if x.is_cuda else 1) // (per_row or x[0].numel())))
    size = math.ceil(len(x) / math.ceil(len(x) / most))
    return (slice(start, start + size) for start in range(0, len(x), size))


def margins(scores: Tensor, labels: Tensor) -> Tensor:
    """The score of each label less the best other score."""
    return scores.gather(1, labels[:, None])[:, 0] - rival_scores(scores, labels).amax(1)


def rival_scores(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.scatter(1, labels[:, None], -math.inf)


def _probe(x: Tensor) -> Tensor:
    """Three rows, so that the batch axis cannot be mistaken for one that was squeezed away."""
    return x[torch.arange(3, device=x.device) % len(x)]


def _batch_noise(classifier: Classifier, probe: Tensor) -> float:
    together = classifier.scores(probe)
    if not together.isfinite().all():
        raise ValueError("the model returns NaN or infinity on x; check its weights and x's scale")
    alone = torch.cat([classifier.scores(row[None]) for row in probe[:2]])
    change, size = float((together[:2] - alone).abs().max()), float(together.abs().max())
    if change > max(0.01, 16 * torch.finfo(classifier.dtype).eps) * size + 1e-5:
        raise ValueError(
            "the model scores a sample differently alone and in a batch, even in evaluation mode. "
            "Turn off its randomness and its batch statistics (export it after calling .eval())."
        )
    return min(change / size, 0.01) if size else 0.0
