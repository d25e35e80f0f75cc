"""Score gaps and their input gradients, on flat rows: by autograd, or by hand for a ReLU MLP."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stablib.network.classifier import Classifier, Scores, batches
from stablib.network.layers import Chain, Dense, relu_mlp


@dataclass(frozen=True)
class AutogradGradients:
    is_shallow_mlp: ClassVar[bool] = False

    function: Scores
    shape: torch.Size

    def scores(self, x: Tensor) -> Tensor:
        return torch.cat([self.function(x[i].view(-1, *self.shape)) for i in batches(x)])

    def gap(self, x: Tensor, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Score of the label less score of the target, and its gradient."""
        gap, gradient = x.new_empty(len(x)), torch.empty_like(x)
        for i in batches(x, 2**18):
            function = functools.partial(score_gap, self.scores, labels[i], targets[i])
            gap[i], gradient[i] = input_gradient(function, x[i])
        return gap, gradient.nan_to_num_(0, 0, 0)

    def linear_distances(self, x: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
        """For each column of classes, the distance to its boundary if the model were linear."""
        pairs = (self.gap(x, labels, targets) for targets in classes.T)
        return torch.stack([_quotient(gap, gradient.norm(dim=1)) for gap, gradient in pairs], 1)


@dataclass(frozen=True)
class MLPGradients:
    """The same three methods with no graph to record, and one forward pass for all classes."""

    hidden: list[Dense]
    last: Dense

    @property
    def is_shallow_mlp(self) -> bool:
        return len(self.hidden) <= 4

    def scores(self, x: Tensor) -> Tensor:
        return self._forward(x)[0]

    def gap(self, x: Tensor, labels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores, activations = self._forward(x)
        gradient = self.last.weight[labels] - self.last.weight[targets]
        for layer, active in zip(self.hidden[::-1], activations[::-1], strict=True):
            gradient = gradient.mul_(active.sign_()) @ layer.weight
        return score_gap(lambda _: scores, labels, targets, x), gradient

    def linear_distances(self, x: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
        scores, activations = self._forward(x)
        rows = self.last.weight[labels, None] - self.last.weight[classes]
        for layer, active in zip(self.hidden[::-1], activations[::-1], strict=True):
            rows.mul_(active.sign_()[:, None])
            if layer is self.hidden[0] and self._gram is not None:
                lengths = (rows @ self._gram).mul_(rows).sum(2).clamp_(min=0).sqrt_()
                break
            rows = rows @ layer.weight
        else:
            lengths = rows.norm(dim=2)
        return _quotient(scores.gather(1, labels[:, None]) - scores.gather(1, classes), lengths)

    @functools.cached_property
    def _gram(self) -> Tensor | None:
        """With it, a gradient's length needs no product with the wide first layer."""
        weight = self.hidden[0].weight
        return weight @ weight.T if len(weight) < weight.shape[1] else None

    def _forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        activations = []
        for layer in self.hidden:
            x = layer(x).relu_()
            activations.append(x)
        return self.last(x), activations


Gradients = AutogradGradients | MLPGradients


def gradients_for(classifier: Classifier, x: Tensor) -> Gradients:
    scores = classifier.fast_scores(x)
    if isinstance(scores, Chain) and (dense := relu_mlp(scores)):
        return MLPGradients(dense[:-1], dense[-1])
    return AutogradGradients(scores, x.shape[1:])


def _quotient(gap: Tensor, length: Tensor) -> Tensor:
    return (gap.clamp(min=0) / length).nan_to_num_(nan=math.inf, posinf=math.inf)


def input_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """One value per row of x, and its gradient with respect to that row."""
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
    """The score of each label less that of its target: negative once the target has overtaken."""
    pair = scores(x).gather(1, torch.stack([labels, targets], 1))
    return pair[:, 0] - pair[:, 1]
