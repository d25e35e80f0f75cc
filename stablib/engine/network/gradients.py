"""Score gaps and their input gradients, on flat rows: by autograd, or by hand for a ReLU MLP.

A `softness` holds a number for each row, and asks for the blurred slopes of `surrogates`.
"""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from stablib.engine.network.classifier import Classifier, Scores, rival_scores
from stablib.engine.network.fast_layers import product_with
from stablib.engine.network.graph import Chain, relu_mlp
from stablib.engine.network.inputs import batches, held
from stablib.engine.network.layers import RELU, Activation, Dense
from stablib.engine.network.surrogates import FAINTEST, Surrogates, blur
from stablib.engine.schedule import check_time

MANY_FEATURES = 2**15  # from here on, a single pass takes a noticeable time
_SHORT_LINE = 0.01
_TRIED_ROWS = 200
SHALLOW = 4  # layers of activations
# Shares of a gap's change that its gradient does not explain. Ordinary networks leave about 0.02.
_STEPS_MATTER, _MASKED = 0.15, 0.3


@dataclass(frozen=True)
class AutogradGradients:
    is_shallow_mlp: ClassVar[bool] = False

    function: Scores
    shape: torch.Size
    steps: tuple[str, ...] = ()  # the operations that mask the true gradient, and get surrogates
    masked: bool = False  # even so, the gradient does not tell how the scores change
    free: Tensor | None = None  # the features that may move; the others get no gradient

    @property
    def is_deep(self) -> bool:
        if not isinstance(self.function, Chain) or self.function.sources:
            return False  # a skip connection keeps the blur from adding up
        return sum(isinstance(layer, Activation) for layer in self.function.layers) > SHALLOW

    def scores(self, x: Tensor, softness: Tensor | None = None) -> Tensor:
        if not x.requires_grad:
            return torch.cat([self.function(x[i].view(-1, *self.shape)) for i in batches(x)])
        if softness is None and not self.steps:
            return self.function(x.view(-1, *self.shape))
        with Surrogates(softness, bool(self.steps)):
            return self.function(x.view(-1, *self.shape))

    def gap(
        self, x: Tensor, labels: Tensor, targets: Tensor, softness: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Score of the label less score of the target, and its gradient."""
        gap, gradient = x.new_empty(len(x)), torch.empty_like(x)
        for i in batches(x, 2**18):
            gap[i], (gradient[i],) = self._gaps(x, labels, targets[:, None], softness, i)
        return gap, gradient

    def linear_distances(
        self, x: Tensor, labels: Tensor, classes: Tensor, softness: Tensor | None = None, q: int = 2
    ) -> Tensor:
        """Return the distance to each of `classes`, (rows, rivals), were the model linear.

        q is the dual exponent: 2 for distances in l2, and 1 for those in l-infinity.
        """
        lengths = x.new_empty(classes.shape)
        for i in batches(x, 2**18):
            gradients = self._gaps(x, labels, classes, softness, i)[1]
            lengths[i] = torch.stack([gradient.norm(q, dim=1) for gradient in gradients], 1)
        scores = self.scores(x)
        return _quotient(scores.gather(1, labels[:, None]) - scores.gather(1, classes), lengths)

    @torch.enable_grad()
    def _gaps(
        self, x: Tensor, labels: Tensor, classes: Tensor, softness: Tensor | None, i: slice
    ) -> tuple[Tensor, list[Tensor]]:
        """Return for rows i the first class's gap and every class's gradient, from one pass."""
        z = x[i].detach().requires_grad_()
        scores = self.scores(z, None if softness is None else softness[i])
        gaps = [score_gap(lambda _: scores, labels[i], targets, z) for targets in classes[i].T]
        if not scores.requires_grad:
            return gaps[0], [torch.zeros_like(z)] * len(gaps)
        gradients = (
            torch.autograd.grad(gap.sum(), z, retain_graph=True, materialize_grads=True)[0]
            for gap in gaps
        )
        return gaps[0].detach(), [held(each.nan_to_num(0, 0, 0), self.free) for each in gradients]


@dataclass(frozen=True)
class MLPGradients:
    """The same three methods with no graph to record."""

    steps: ClassVar[tuple[str, ...]] = ()
    masked: ClassVar[bool] = False

    hidden: list[Dense]
    last: Dense
    free: Tensor | None = None

    @property
    def is_shallow_mlp(self) -> bool:
        return not self.is_deep

    @property
    def is_deep(self) -> bool:
        return len(self.hidden) > SHALLOW

    def scores(self, x: Tensor) -> Tensor:
        return self._forward(x, None)[0]

    def gap(
        self, x: Tensor, labels: Tensor, targets: Tensor, softness: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        scores, slopes = self._forward(x, softness)
        gradient = self.last.weight[labels] - self.last.weight[targets]
        for (_, backward), slope in zip(self._products[::-1], slopes[::-1], strict=True):
            gradient = backward(gradient.mul_(slope))
        return score_gap(lambda _: scores, labels, targets, x), held(gradient, self.free)

    def linear_distances(
        self, x: Tensor, labels: Tensor, classes: Tensor, softness: Tensor | None = None, q: int = 2
    ) -> Tensor:
        scores, slopes = self._forward(x, softness)
        rows = self.last.weight[labels, None] - self.last.weight[classes]
        for depth, slope in reversed(list(enumerate(slopes))):
            rows.mul_(slope[:, None])
            if depth == 0 and q == 2 and self._gram is not None:
                lengths = self._gram(rows).mul_(rows).sum(2).clamp_(min=0).sqrt_()
                break
            rows = self._products[depth][1](rows)
        else:
            lengths = held(rows, self.free).norm(q, dim=2)
        return _quotient(scores.gather(1, labels[:, None]) - scores.gather(1, classes), lengths)

    @functools.cached_property
    def _gram(self) -> Scores | None:
        """With it, a gradient's length needs no product with the wide first layer."""
        weight = self.hidden[0].weight
        wide = len(weight) < weight.shape[1]
        return product_with(self._products[0][0](held(weight, self.free))) if wide else None

    @functools.cached_property
    def _products(self) -> list[tuple[Scores, Scores]]:
        """Each hidden layer's weight, applied forwards and backwards."""
        return [(product_with(a.weight), product_with(a.weight.T)) for a in self.hidden]

    def _forward(self, x: Tensor, softness: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        check_time()
        slopes = []
        for layer, (forward, _) in zip(self.hidden, self._products, strict=True):
            x = (z := forward(x).add_(layer.bias)).relu()
            slopes.append(torch.sign(x, out=z) if softness is None else _blurred_slope(z, softness))
        return self.last(x), slopes


Gradients = AutogradGradients | MLPGradients


def plain_gradients(classifier: Classifier, shape: torch.Size) -> Gradients:
    """Follow the model as it stands, with no time spent on reading or testing it."""
    return AutogradGradients(classifier.scores, shape, free=classifier.free)


def gradients_for(classifier: Classifier, x: Tensor) -> Gradients:
    scores = classifier.fast_scores(x, with_branches=True)
    exact = AutogradGradients(scores, x.shape[1:], free=classifier.free)
    if isinstance(scores, Chain) and (dense := relu_mlp(scores)):
        return MLPGradients(dense[:-1], dense[-1], classifier.free)
    if isinstance(scores, Chain) and all(
        layer == RELU for layer in scores.layers if isinstance(layer, Activation)
    ):
        return exact  # a steep sigmoid masks as a step does, but a ReLU cannot
    surrogates, rows = Surrogates(None, steps=True), x[:64].flatten(1)
    with suppress(RuntimeError), torch.enable_grad(), surrogates:
        scores(x[:2].clone().requires_grad_())
    unexplained = _unexplained(exact, rows)
    stepped = replace(exact, steps=tuple(surrogates.seen))
    if stepped.steps and unexplained > _STEPS_MATTER and _unexplained(stepped, rows) < math.inf:
        return stepped
    if unexplained == math.inf:
        return replace(exact, function=lambda z: scores(z.detach()), masked=True)
    return replace(exact, masked=unexplained > _MASKED)


def gradient_doubts(gradients: Gradients, x: Tensor) -> list[str]:
    """Say why an attack that follows these gradients may fall short on the rows x."""
    if gradients.steps:
        steps = ", ".join(f"`{name}`" for name in gradients.steps)
        return [f"the gradient is masked by {steps}, so the attack followed a smooth surrogate"]
    if gradients.masked:
        return ["the gradient is masked or vanishes, so the attack also searched by labels alone"]
    share, count = vanishing_share(gradients, x), min(len(x), _TRIED_ROWS)
    return [f"the gradient vanishes on {share:.1%} of the first {count} samples"] if share else []


def vanishing_share(gradients: Gradients, x: Tensor) -> float:
    """Return the share of the first rows on which the lead over the best rival has no gradient."""
    x = x[:_TRIED_ROWS].flatten(1)
    scores = gradients.scores(x)
    labels = scores.argmax(1)
    gradient = gradients.gap(x, labels, rival_scores(scores, labels).argmax(1))[1]
    return float((~gradient.any(1)).float().mean())


def _unexplained(gradients: AutogradGradients, x: Tensor, points: int = 24) -> float:
    """Return the share of a gap's change along a few lines that its gradient misses.

    Infinite if the gradient cannot be computed.
    """
    gradients = replace(gradients, free=None)
    x = x.repeat(4, 1)[: max(4, len(x))]
    scores = gradients.scores(x)
    labels, start = scores.argmax(1), x[: 4 if x.shape[1] < MANY_FEATURES else 1]
    targets = rival_scores(scores, labels).argmax(1)
    # Towards a row of another class, where there is one, since the gap then changes most.
    other = (labels[: len(start), None] != labels).int().argmax(1)
    lone = (labels[other] == labels[: len(start)])[:, None]
    noise = torch.empty_like(start).normal_(generator=torch.Generator(x.device).manual_seed(0))
    line = torch.where(lone, noise * x.abs().mean().clamp(min=1e-3), x[other] - start)
    # A large model bends too often along the whole line for so few points to follow.
    line *= 1 if x.shape[1] < MANY_FEATURES else _SHORT_LINE
    along = torch.linspace(0, 1, points, dtype=x.dtype, device=x.device)
    path = (start + along[:, None, None] * line).flatten(0, 1)
    pair = (classes[: len(start)].repeat(points) for classes in (labels, targets))
    try:
        gaps, slopes = gradients.gap(path, *pair)
    except RuntimeError:  # an operation without a derivative, or a detour through NumPy
        return math.inf
    gaps, slopes = gaps.view(points, -1), (slopes.view(points, *line.shape) * line).sum(2)
    if not slopes.any():
        return 1.0
    missed = gaps[-1] - gaps[0] - torch.trapezoid(slopes, along, dim=0)
    return float(missed.abs().nansum() / (gaps.amax(0) - gaps.amin(0)).nansum())


def _blurred_slope(z: Tensor, softness: Tensor) -> Tensor:
    slope = z.div_(blur(z, softness)).clamp_(min=FAINTEST).sigmoid_()
    # A descent on smooth slopes amplifies rounding. On stairs, float64 repeats on every CPU.
    return slope.mul_(32).round_().div_(32) if z.dtype == torch.float64 else slope


def _quotient(gap: Tensor, length: Tensor) -> Tensor:
    return (gap.clamp(min=0) / length).nan_to_num_(nan=math.inf, posinf=math.inf)


def input_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return one value per row of x, and its gradient with respect to that row."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        values = function(x)
        if not values.requires_grad:
            raise ValueError(
                "no gradient flows from the model's scores to its input. "
                "Remove any detach(), no_grad() or integer step from its forward method."
            )
        (gradient,) = torch.autograd.grad(values.sum(), x, materialize_grads=True)
    return values.detach(), gradient


def score_gap(scores: Scores, labels: Tensor, targets: Tensor, x: Tensor) -> Tensor:
    """Return each label's score less its target's, which is negative once that has overtaken."""
    pair = scores(x).gather(1, torch.stack([labels, targets], 1))
    return pair[:, 0] - pair[:, 1]
