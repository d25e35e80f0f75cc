"""What every measurement starts with: a private copy of the caller's model, and how to read it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stablib.engine.network.fast_layers import tuned_for_gradients
from stablib.engine.network.graph import Graph, relu_mlp, two_sided
from stablib.engine.network.inputs import BATCH_VALUES, JOIN, Box, batches, checked_inputs
from stablib.engine.network.isolation import frozen_copy, has_float64
from stablib.engine.network.layers import Dense
from stablib.engine.network.outputs import (
    Logits,
    far_and_near,
    scores_in,
    starts_with_features,
    threshold_from,
)
from stablib.engine.network.tracing import HeadWatcher, UnsupportedModel, read_graph, unbranched

Scores = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Classifier:
    """A model in evaluation mode, with one score per class."""

    model: nn.Module
    dtype: torch.dtype
    has_head: bool  # ends in a softmax or sigmoid
    classes: int
    batch_noise: float  # relative change in the scores between one sample alone and in a batch
    cut: float = 0.0  # a single score above this is class 1. It is taken before any sigmoid.
    free: Tensor | None = None  # the features that may move, flat, if some may not

    def scores(self, x: Tensor) -> Tensor:
        """Scores before any final softmax or sigmoid; (0, z - cut) for a single output z."""
        return self._run(x)[0]

    def scores_and_labels(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model. The labels come from its own output, rounding and ties included."""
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
            threshold = 1 / (1 + math.exp(-self.cut)) if self.has_head else self.cut
            return F.pad(scores - self.cut, (1, 0)), F.pad(output, (1, 0), value=threshold)
        return scores, output

    def graph(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Graph:
        """Read the model for a proof. It is refused unless every batch size reads the same."""
        graph, probe = self._read(x, dtype, watchful=True), _probe(x).to(dtype)
        *values, expected = graph.values(probe)
        # The reader holds every value of the batch, which for a deep network is many.
        held = sum(value[0].numel() for value in (*values, expected))
        for size in (1, 2, max(8, min(4096, BATCH_VALUES // x[0].numel(), 2**26 // held))):
            try:
                other = read_graph(self.model, _probe(x, size).to(self.dtype), dtype, watchful=True)
            except UnsupportedModel:
                if size > 1:  # a squeeze may take the batch axis of a lone sample
                    raise
                continue
            if not torch.equal(other(probe), expected):
                raise UnsupportedModel(
                    f"the model computes another function on a batch of {size} than on one of 3"
                )
        return replace(graph, tuning=torch.promote_types(self.dtype, torch.float32))

    def chain(self, x: Tensor, dtype: torch.dtype = torch.float64) -> Graph:
        return unbranched(self.graph(x, dtype))

    def sided(self, chain: Graph) -> Graph:
        """Return the graph whose outputs are `scores`."""
        last = Dense(chain.last.weight, chain.last.bias - self.cut)
        return two_sided(chain.ending_in(last) if self.cut else chain)

    def _read(self, x: Tensor, dtype: torch.dtype, watchful: bool = False) -> Graph:
        probe = _probe(x)
        chain = read_graph(self.model, probe.to(self.dtype), dtype, watchful)
        expected, scores = self.scores(probe), self.sided(chain)(probe.to(dtype))
        tolerance = max(1e-3, 16 * torch.finfo(self.dtype).eps, 16 * self.batch_noise)
        if scores.shape != expected.shape or not (
            (scores - expected).abs().max() <= tolerance * (1 + expected.abs().max())
        ):
            raise UnsupportedModel("the layers that were read do not reproduce the model's scores")
        return chain

    def fast_scores(self, x: Tensor, with_branches: bool = False) -> Scores:
        """Return the quickest differentiable form of `scores` for inputs like x."""
        try:
            graph = self._read(x, x.dtype)
            return tuned_for_gradients(self.sided(graph if with_branches else unbranched(graph)))
        except UnsupportedModel:
            return self.scores


def prepare(
    model: nn.Module, x: Any, box: Box = None, threshold: float | None = None, labelled: bool = True
) -> tuple[Classifier, Tensor]:
    """Check x, and return it on the model's device with a private copy of the model.

    Without `labelled`, only the scores will be used, so a single output needs no threshold.
    """
    model = frozen_copy(model)
    has_embedding = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
    x = checked_inputs(x, box, has_embedding)
    like = next((t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()), x)
    x = x.to(
        like.device if has_float64(like.device) else "cpu",
        torch.promote_types(like.dtype, torch.float32),
    )
    probe = _probe(x).to(like.dtype)
    with HeadWatcher() as watcher:
        try:
            whole = model(probe.clone())
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError) as error:
            shape = "Give x the shape that the model expects, with samples along the first axis."
            raise ValueError(
                f"the model fails on a batch of samples of shape {tuple(x.shape[1:])}: {error}. "
                + (JOIN if isinstance(error, TypeError) else shape)
            ) from error
    output = scores_in(whole)
    if not isinstance(output, Tensor) or output.ndim > 2 or output.shape[:1] != probe.shape[:1]:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the model must return scores of shape (N, classes) or (N,), but for N = {len(probe)} "
            f"it returns {got}. Wrap it in a module that returns the scores."
        )
    if output is not whole:
        if starts_with_features(model, probe):
            raise ValueError(
                "the model returns a tuple, and a later member is made from the first, so either "
                "may hold the scores. Wrap it in a module that returns the scores."
            )
        model = Logits(model)
    classifier = Classifier(model, like.dtype, watcher.ends(output), max(2, output[0].numel()), 0)
    classifier = replace(classifier, batch_noise=_batch_noise(classifier, _probe(x)))
    if output[0].numel() == 1 and labelled:
        return replace(classifier, cut=_cut(classifier, x, threshold)), x
    if threshold:
        raise ValueError(f"threshold is for one output, and the model has {classifier.classes}")
    return classifier, x


def _cut(classifier: Classifier, x: Tensor, threshold: float | None) -> float:
    if threshold is not None:
        low, high = (0, 1) if classifier.has_head else (-math.inf, math.inf)
        if not low < threshold < high:
            raise ValueError(f"threshold must lie between {low} and {high}, not at {threshold}")
        return math.log(threshold / (1 - threshold)) if classifier.has_head else threshold
    if classifier.has_head:
        return 0.0
    outputs = classifier.scores_and_labels(x[:256])[0][:, 1]
    if outputs.min() < -1e-6 and outputs.max() > 0:
        return 0.0
    with suppress(RuntimeError, ValueError, AssertionError):  # a model may refuse far inputs
        tried = torch.cat([far_and_near(x), _across_the_middle(classifier, _probe(x, 8))])
        outputs = torch.cat([outputs, classifier.scores_and_labels(tried)[0][:, 1]])
    with suppress(UnsupportedModel):  # a ReLU MLP that leaves [0, 1] gives scores of any size
        if relu_mlp(classifier._read(x, x.dtype)) and ((outputs - 0.5).abs() > 0.501).any():
            return 0.0
    return threshold_from(outputs)


@torch.enable_grad()
def _across_the_middle(classifier: Classifier, x: Tensor) -> Tensor:
    """Newton's steps towards outputs of -1 and 2, which a probability never reaches."""
    aims, path = x.new_tensor([-1, 2]).repeat(len(x) // 2), [x]
    for _ in range(6):
        z = path[-1].detach().requires_grad_()
        outputs = classifier.scores(z)[:, 1]
        if not outputs.requires_grad:
            break
        slope = torch.autograd.grad(outputs.sum(), z, materialize_grads=True)[0].flatten(1)
        step = ((aims - outputs) / slope.square().sum(1))[:, None] * slope
        path.append((z + step.nan_to_num(0, 0, 0).view(z.shape)).detach())
    return torch.cat(path)


def margins(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the score of each label less the best other score."""
    return scores.gather(1, labels[:, None])[:, 0] - rival_scores(scores, labels).amax(1)


def rival_scores(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.scatter(1, labels[:, None], -math.inf)


def _probe(x: Tensor, size: int = 3) -> Tensor:
    """Take three rows, so that the batch axis cannot be mistaken for a squeezed one."""
    return x[torch.arange(size, device=x.device) % len(x)]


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


def percentile(values: Tensor, k: float) -> float:
    return float(np.percentile(values.cpu().numpy(), k))
