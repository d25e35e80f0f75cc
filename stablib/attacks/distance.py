"""An upper bound on the distance to the decision boundary, witnessed by a point beyond it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from stablib.attacks.projection import lengths, pull_needed, pulled
from stablib.network.classifier import (
    Box,
    Classifier,
    batches,
    isolated,
    margins,
    prepare,
    rival_scores,
)
from stablib.network.gradients import Gradients, gradients_for


@dataclass(frozen=True)
class BoundaryDistance:
    """Per row: the l2 `distance` to `points`, which has another label where `found` is true.

    Where nothing was found the distance is infinite and the point is NaN.
    """

    distance: Tensor
    points: Tensor
    found: Tensor


@dataclass(frozen=True)
class Effort:
    # Each stage keeps the most promising rival classes of each sample, those within `slack` of
    # the best and `rivals` at most, and takes `steps` with them: (rivals, slack, steps).
    stages: tuple[tuple[int, float, int], ...]
    shortlist: int  # with more classes than this, the rest are ruled out by a cheap estimate
    restarts: int = 0
    retries: tuple[float, ...] = (1, 4)  # the spread of each further start, for unsettled rows


GROWTH = 2.0
STEADY = 0.8
PATIENT = Effort(((5, math.inf, 5), (2, 0.2, 10), (1, 0, 20)), shortlist=16)
CROSSING_STEPS = 12
EFFORTS = {
    "low": Effort(((1, 0, 5),), shortlist=12, retries=()),
    "default": Effort(((4, 0.5, 2), (2, 0.1, 3), (1, 0, 7)), shortlist=16),
    "high": Effort(((9, math.inf, 4), (3, 0.15, 10), (1, 0, 20)), shortlist=64, restarts=20),
}
# Other models bend more between a sample and the boundary than a shallow MLP does.
GENERAL_DEFAULT = Effort(((6, 1.0, 4), (3, 0.2, 8), (1, 0, 20)), shortlist=16)


@isolated
def boundary_distance(
    model: nn.Module, x: Tensor, *, box: Box = None, effort: str = "default", seed: int = 0
) -> BoundaryDistance:
    """Search for the nearest point to each row of x that the model labels differently.

    Args:
        model: any differentiable classifier. A single output is read by its sign.
        box: (low, high) to keep the points inside a box; None allows all of space.
        effort: "low", "default" or "high".

    Returns:
        Distances, points (in the model's float type) and a mask of successes, on x's device.
    """
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    classifier, inputs = prepare(model, x, box)
    gradients = gradients_for(classifier, inputs)
    plan = (
        GENERAL_DEFAULT if effort == "default" and not gradients.is_shallow_mlp else EFFORTS[effort]
    )
    generator = torch.Generator(inputs.device).manual_seed(seed)
    search = _Search(classifier, gradients, box, plan, generator, inputs.shape[1:])
    points = inputs.new_empty(len(inputs), inputs[0].numel())
    for rows in batches(inputs, 2**20):
        points[rows] = search.nearest(inputs[rows].flatten(1))
    distance = _distances(points, inputs.flatten(1))
    device = x.device if isinstance(x, Tensor) else "cpu"
    points = points.view(inputs.shape).to(device, classifier.dtype)
    return BoundaryDistance(distance.to(device), points, distance.isfinite().to(device))


@dataclass(frozen=True)
class _Descent:
    points: Tensor  # close to the boundary, on either side
    targets: Tensor
    steadiness: Tensor  # the cosine between the last gradient and the average one


@dataclass(frozen=True)
class _Search:
    """All points here are flat rows, and a row of NaN stands for no point."""

    classifier: Classifier
    gradients: Gradients
    box: Box
    effort: Effort
    generator: torch.Generator
    shape: torch.Size

    def nearest(self, x: Tensor) -> Tensor:
        scores, labels = self._ask_model(x)
        classes = self._shortlist(x, scores, labels)
        reach = self.gradients.linear_distances(x, labels, classes)
        descent = self._descend(x, x, labels, classes, reach)
        best = self._cross(x, labels, descent)
        for attempt in range(self.effort.restarts):
            best = self._restart(x, labels, classes, best, spread=2 ** (attempt % 4))
        # A descent that ended away from the boundary, or still turning, gets more patience.
        arrived = _distances(best, descent.points) < 0.03 * _distances(best, x)
        rows = (~arrived | (descent.steadiness < STEADY)).nonzero()[:, 0]
        for spread in self.effort.retries if len(rows) else ():
            patient = replace(self, effort=PATIENT)
            best[rows] = patient._restart(x[rows], labels[rows], classes[rows], best[rows], spread)
        lost = best[:, 0].isnan().nonzero()[:, 0]
        if len(lost):
            best[lost] = self._rescue(x[lost], labels[lost], x)
        return best

    def _restart(
        self, x: Tensor, labels: Tensor, classes: Tensor, best: Tensor, spread: float
    ) -> Tensor:
        """Descend again from a random start, `spread` times as far off as the best point."""
        reach = self.gradients.linear_distances(x, labels, classes).amin(1)
        radius = torch.minimum(_distances(best, x), 2 * reach).nan_to_num_(posinf=0)[:, None]
        start = self._clip(x + spread * radius * self._noise(x) / math.sqrt(x.shape[1]))
        found = self._descend(x, start, labels, classes, radius.expand(classes.shape))
        return _nearer(x, best, self._cross(x, labels, found))

    def _shortlist(self, x: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """The rival classes worth a gradient each. A low score alone does not rule one out."""
        count = min(self.effort.shortlist, scores.shape[1] - 1)
        gaps = scores.gather(1, labels[:, None]) - rival_scores(scores, labels)
        if count < scores.shape[1] - 1:
            # The changes under random nudges estimate the lengths of all gradients at once.
            size, change = 0.01 * x.abs().mean().clamp(min=1e-3), torch.zeros_like(scores)
            for _ in range(32):
                moved = self.gradients.scores(x + size * self._noise(x)) - scores
                change += (moved - moved.gather(1, labels[:, None])) ** 2
            gaps = gaps / change.sqrt().clamp(min=1e-12)
        return gaps.topk(count, largest=False).indices

    def _descend(
        self, x: Tensor, start: Tensor, labels: Tensor, classes: Tensor, reach: Tensor
    ) -> _Descent:
        """Linearise a score gap at the current point, and project x onto its zero set; repeat.

        The normals are averaged over the steps, so that the point settles on a ReLU kink instead
        of hopping across it, and the pull may only change by a factor `GROWTH` a step, so that a
        flat stretch does not fling it away. `reach` holds a first guess of the distance to each
        of the `classes`.
        """
        owner = torch.arange(len(x), device=x.device).repeat_interleave(classes.shape[1])
        pull = reach.amin(1, keepdim=True).nan_to_num_(posinf=0)[owner] / GROWTH
        targets, reach = classes.flatten(), reach.flatten()
        points, average, step = start, x, 0
        for rivals, slack, steps in self.effort.stages:
            keep = _most_promising(owner, reach, rivals, slack)
            owner, targets, pull = owner[keep], targets[keep], pull[keep]
            origin, label = x[owner], labels[owner]
            points, average = (points[keep], average[keep]) if step else (start[owner], x)
            for _ in range(steps):
                gap, gradient = self.gradients.gap(points, label, targets)
                average = average.lerp_(gradient, 2 / (step + 3)) if step else gradient
                gap, normal = _normalised(gap, average)
                needed = pull_needed(origin, points, gap, normal, self.box, pull)
                pull = needed.clamp(pull / GROWTH, pull * GROWTH)
                points, step = pulled(origin, pull, normal, self.box), step + 1
            reach = _distances(points, origin) * (needed / pull).sqrt()[:, 0]
            reach = reach.nan_to_num_(math.inf, math.inf).masked_fill_(~normal.any(1), math.inf)
        return _Descent(points, targets, torch.cosine_similarity(average, gradient))

    def _cross(self, x: Tensor, labels: Tensor, descent: _Descent) -> Tensor:
        """Carry each point just across the boundary, and have the model itself confirm it."""
        best, points, targets = torch.full_like(x, math.nan), descent.points, descent.targets
        gap, gradient = self.gradients.gap(points, labels, targets)
        clearance = self._clearance(points, gradient, labels)
        rows = torch.arange(len(x), device=x.device)
        for attempt in range(CROSSING_STEPS):
            # Aim past the boundary by a little, and by more after each miss.
            beyond = 1.5 * clearance[rows] * 3**attempt + 0.1 * gap.abs() * 2**attempt
            aim, normal = _normalised(gap + beyond, gradient)
            pull = pull_needed(points, points, aim, normal, self.box, aim)
            pull = torch.minimum(pull, 8 * aim.abs())
            points = self._rounded(pulled(points, pull, normal, self.box))
            crossed = self._is_across(points, labels[rows], clearance[rows])
            best[rows[crossed]] = points[crossed]
            going = ~crossed & points.sum(1).isfinite()
            rows, points = rows[going], points[going]
            if len(rows) == 0:
                break
            gap, gradient = self.gradients.gap(points, labels[rows], targets[rows])
        return best

    def _clearance(self, points: Tensor, gradient: Tensor, labels: Tensor) -> Tensor:
        """A score gap that rounding cannot undo, whatever batch the point is later put in."""
        eps = torch.finfo(points.dtype).eps
        size = self.gradients.scores(points).gather(1, labels[:, None])[:, 0].abs()
        sums = (gradient * points).abs_().sum(1) + 0.5 * self.classifier.has_head
        least = max(eps**2, torch.finfo(self.classifier.dtype).tiny) * gradient.norm(dim=1)
        return 4 * (eps * (sums + size) + self.classifier.batch_noise * size) + least

    def _is_across(self, points: Tensor, labels: Tensor, clearance: Tensor) -> Tensor:
        scores, predicted = self._ask_model(points)
        return (predicted != labels) & (margins(scores, labels) <= -clearance)

    def _rescue(self, x: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
        """Where gradients lead nowhere, start from any point with another label and walk back."""
        far = self._any_other_label(x, labels, batch)
        rows = far[:, 0].isfinite().nonzero()[:, 0]
        if len(rows) == 0:
            return far
        x, labels, best = x[rows], labels[rows], far[rows]
        for _ in range(3):
            best = self._bisect(x, labels, best)
            targets = self._ask_model(best)[1][:, None]
            found = self._descend(x, best, labels, targets, _distances(best, x)[:, None])
            best = _nearer(x, best, self._cross(x, labels, found))
        far[rows] = self._bisect(x, labels, best)
        return far

    def _any_other_label(self, x: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
        """The nearest of the batch and of random points, near and far, with another label."""
        spread = batch.abs().max().clamp(min=1e-3) * torch.logspace(-2, 3, 64, device=x.device)
        centres = x[torch.arange(64, device=x.device) % len(x)]
        noise = spread[:, None].to(x) * self._noise(centres)
        pool = self._clip(torch.cat([batch[:512], centres + noise, centres - noise]))
        pool = self._rounded(pool)
        scores, predicted = self._ask_model(pool)
        clear = margins(scores, predicted) > 1e-3 * scores.abs().amax(1)
        unusable = (predicted == labels[:, None]) | ~clear
        length, index = torch.cdist(x, pool).masked_fill_(unusable, math.inf).min(1)
        return pool[index].masked_fill_(length.isinf()[:, None], math.nan)

    def _bisect(self, x: Tensor, labels: Tensor, far: Tensor) -> Tensor:
        targets = self._ask_model(far)[1]
        gradient = self.gradients.gap(far, labels, targets)[1]
        near, clearance = x, self._clearance(far, gradient, labels)
        for _ in range(16):
            middle = self._rounded((near + far) / 2)
            across = self._is_across(middle, labels, clearance)[:, None]
            near, far = torch.where(across, near, middle), torch.where(across, middle, far)
        return far

    def _ask_model(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier.scores_and_labels(points.view(-1, *self.shape))

    def _rounded(self, points: Tensor) -> Tensor:
        """As a half-precision model will see them."""
        return points.to(self.classifier.dtype).to(points.dtype)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).normal_(generator=self.generator)

    def _clip(self, points: Tensor) -> Tensor:
        return points.clamp(*self.box) if self.box else points


def _most_promising(owner: Tensor, reach: Tensor, rivals: int, slack: float) -> Tensor:
    """Indices of the candidates to keep, grouped by owner. Every owner keeps its best."""
    order = reach.argsort(stable=True)
    order = order[owner[order].argsort(stable=True)]
    first = torch.searchsorted(owner[order], owner[order])
    rank = torch.arange(len(order), device=order.device) - first
    close = ~(reach[order] > reach[order][first] * (1 + slack))
    return order[(rank == 0) | ((rank < rivals) & close)]


def _normalised(gap: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The same linear function with a normal of length 1; all zeros where the gradient is."""
    scale = lengths(gradient).reciprocal_().nan_to_num_(0, 0)
    return gap[:, None] * scale, gradient * scale


def _distances(points: Tensor, x: Tensor) -> Tensor:
    return (points - x).norm(dim=1).nan_to_num_(nan=math.inf, posinf=math.inf)


def _nearer(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where((_distances(b, x) < _distances(a, x))[:, None], b, a)
