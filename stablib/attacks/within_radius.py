"""Attacks within a fixed radius: PGD, and a stronger search for the robust error."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stablib.network.classifier import (
    Box,
    Scores,
    batches,
    checked_labels,
    isolated,
    prepare,
    rival_scores,
)
from stablib.network.gradients import input_gradient, score_gap

Loss = Callable[[Scores, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Threat:
    """The set in which an attacker may move a point: a norm ball, cut by a box."""

    epsilon: float
    norm: str = "linf"
    box: Box = (0, 1)

    def __post_init__(self) -> None:
        if self.norm not in ("linf", "l2"):
            raise ValueError(f"norm must be 'linf' or 'l2', not {self.norm!r}")
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon must be a finite number, at least 0, not {self.epsilon}")

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that pulls points back into the set around x. It may overwrite them."""
        low, high = self.box or (-math.inf, math.inf)
        if self.norm == "linf":
            floor, ceiling = (x - self.epsilon).clamp_(min=low), (x + self.epsilon).clamp_(max=high)
            return lambda points: points.clamp_(floor, ceiling)

        def project(points: Tensor) -> Tensor:
            delta = points.clamp_(low, high) - x
            shrink = (self.epsilon / _lengths(delta)).clamp_(max=1)
            return torch.addcmul(x, delta, shrink).clamp_(low, high)

        return project

    def steepest(self, gradient: Tensor) -> Tensor:
        """The direction of unit norm that gains most."""
        return gradient.sign() if self.norm == "linf" else gradient / _lengths(gradient)

    def random_points(self, x: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        if self.norm == "linf":
            return x + noise.uniform_(-self.epsilon, self.epsilon, generator=generator)
        return x + self.epsilon * self.steepest(noise.normal_(generator=generator))


@isolated
def pgd(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    epsilon: float,
    step_size: float,
    steps: int,
    norm: str = "linf",
    box: Box = (0, 1),
    random_start: bool = True,
    seed: int = 0,
    compiled: bool = False,
) -> Tensor:
    """Projected gradient ascent on the cross-entropy (Madry et al.), in evaluation mode.

    Args:
        epsilon: the radius of the ball around each row of x, in `norm` ("linf" or "l2").
        box: the range of valid inputs, or None for no limits.
        compiled: run the steps through `torch.compile`, with graph capture on CUDA.

    Returns:
        The last iterate for each row, with the shape, type and device of x.
    """
    threat = Threat(epsilon, norm, box)
    if steps < 0 or not 0 <= step_size < math.inf:
        raise ValueError(f"steps and step_size must be at least 0, not {steps} and {step_size}")
    classifier, inputs = prepare(model, x, box)
    labels = checked_labels(y, inputs, classifier.classes)
    scores = classifier.fast_scores(inputs)
    generator = torch.Generator(inputs.device).manual_seed(seed) if random_start else None
    points = torch.cat(
        [
            ascend(scores, inputs[i], labels[i], threat, step_size, steps, generator, compiled)
            for i in batches(inputs)
        ]
    )
    return points.to(x) if isinstance(x, Tensor) else points


def ascend(
    scores: Scores,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    step_size: float,
    steps: int,
    generator: torch.Generator | None,
    compiled: bool = False,
) -> Tensor:
    """The loop of `pgd`, without checks. It never waits for the device."""
    loss = _compiled_loss(x.is_cuda) if compiled else log_odds_against
    project = threat.projection(x)
    points = project(threat.random_points(x, generator) if generator else x.clone())
    for _ in range(steps):
        gradient = input_gradient(lambda z: loss(scores, z, y), points)[1]
        points = project(points.add_(threat.steepest(gradient), alpha=step_size))
    return points


def log_odds_against(scores: Scores, x: Tensor, y: Tensor) -> Tensor:
    """A rising function of the cross-entropy, so it has the same gradient directions.

    Unlike the cross-entropy it does not underflow to a zero gradient on confident points.
    """
    logits = scores(x).to(x.dtype)
    return rival_scores(logits, y).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]


@functools.cache
def _compiled_loss(capture_graph: bool) -> Loss:
    return torch.compile(log_odds_against, mode="reduce-overhead" if capture_graph else None)


@isolated
def robust_error(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    epsilon: float,
    norm: str = "linf",
    box: Box = (0, 1),
    steps: int = 30,
    targets: int = 9,
    restarts: int = 2,
    seed: int = 0,
) -> float:
    """The share of rows that are misclassified, or that an attack of radius epsilon makes so.

    Each of the `targets` best rival classes is attacked in turn, on the plain difference of two
    scores, so the scale of the scores plays no part. Every error counted was confirmed on the
    model, which makes the result a lower bound on the true robust error.
    """
    threat = Threat(epsilon, norm, box)
    if min(steps, targets, restarts) < 1:
        raise ValueError("steps, targets and restarts must each be at least 1")
    classifier, x = prepare(model, x, box)
    y = checked_labels(y, x, classifier.classes)
    scores, generator = classifier.fast_scores(x), torch.Generator(x.device).manual_seed(seed)
    clean_scores, predicted = classifier.scores_and_labels(x)
    rivals = rival_scores(clean_scores, y).topk(min(targets, classifier.classes - 1)).indices
    broken = predicted != y
    for target in rivals.T:
        clean_gap = score_gap(lambda _: clean_scores, y, target, x)
        hopeful = ~broken
        for restart in range(restarts):
            standing = (hopeful & ~broken).nonzero()[:, 0]
            for part in batches(x[standing]) if len(standing) else ():
                i = standing[part]
                start = threat.random_points(x[i], generator) if restart else x[i]
                gap = functools.partial(score_gap, scores, y[i], target[i])
                points, lowest = _descend(gap, x[i], start, threat, steps)
                broken[i] = classifier.labels(points) != y[i]
                # A new start is worth its cost where this one came close, or never got going.
                hopeful[i] = (lowest < 0.3 * clean_gap[i]) | (lowest > 0.99 * clean_gap[i])
    return int(broken.sum()) / len(x)


def _descend(
    gap: Callable[[Tensor], Tensor], x: Tensor, start: Tensor, threat: Threat, steps: int
) -> tuple[Tensor, Tensor]:
    """The best point seen and its gap, with steps that shrink from the ball's width to nothing."""
    project = threat.projection(x)
    points = best = project(start.clone())
    lowest = x.new_full((len(x),), math.inf)
    for step in range(steps + 1):
        value, gradient = input_gradient(gap, points)
        best = torch.where(_per_row(value < lowest, x), points, best)
        lowest = torch.minimum(lowest, value)
        size = 2 * threat.epsilon * (1 - step / steps) ** 2
        points = project(points.add_(threat.steepest(gradient), alpha=-size))
    return best, lowest


def _lengths(x: Tensor) -> Tensor:
    return _per_row(x.flatten(1).norm(dim=1).clamp_(min=torch.finfo(x.dtype).tiny), x)


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
