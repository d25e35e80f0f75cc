"""The search for a nearby point with another label, by following gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stablib.attacks.projection import (
    NORMS,
    distances,
    nearest_of,
    pull_needed,
    pulled,
)
from stablib.network.classifier import Classifier, margins, rival_scores
from stablib.network.gradients import Gradients
from stablib.network.inputs import Box, clipped

Start = tuple[float, float]  # the softness to begin with, and the spread of the starting point


@dataclass(frozen=True)
class Effort:
    # Each stage keeps the most promising rival classes of each sample, those within `slack` of
    # the best and `rivals` at most, and takes `steps` with them: (rivals, slack, steps).
    stages: tuple[tuple[int, float, int], ...]
    shortlist: int  # with more classes than this, the rest are ruled out by a cheap estimate
    restarts: int = 0  # taken from STARTS, for every row
    retries: tuple[float, ...] = (1, 4)  # the spread of each further start, for unsettled rows
    softness: float = 0.5  # of the first descent's first step
    optional: tuple[Start, ...] = ()  # tried on some rows, and on the rest if they paid there
    walk: int = 0  # further steps, where a step or the l-infinity ball makes projections jitter


FADING = 0.04  # the softness falls to this share over most of a descent, and then to 0
STARTS: tuple[Start, ...] = (
    *((0.3, 2), (0.15, 6), (0, 2), (1, 2), (0, 0), (0.3, 0)),
    *((0, 6), (0.5, 6), (0.15, 0), (0, 1), (0.15, 2), (0, 4)),
)
STRAIGHT = 0.25  # with distances this near their linear estimates, no optional start is tried
WORTHWHILE = 0.01  # the mean gain for which an optional start is made on every row
GROWTH = 2.0
STEADY = 0.8
CROSSING_STEPS = 12
PATIENT = Effort(((7, math.inf, 4), (3, 0.3, 9), (1, 0, 14)), shortlist=16)
EFFORTS = {
    "low": Effort(((1, 0, 6),), shortlist=12, retries=(), walk=20),
    "default": Effort(
        ((4, 0.3, 3), (2, 0.05, 3), (1, 0, 7)), 16, softness=0.15, optional=STARTS[:3], walk=120
    ),
    "high": Effort(((9, math.inf, 4), (3, 0.15, 9), (1, 0, 19)), 64, len(STARTS), walk=400),
}
# Other models bend more between a sample and the boundary than a shallow MLP does.
GENERAL_DEFAULT = replace(
    EFFORTS["default"],
    softness=0.5,
    optional=STARTS[:2],
    stages=((6, 1.0, 4), (3, 0.2, 8), (1, 0, 18)),
)


@dataclass(frozen=True)
class _Descent:
    points: Tensor  # close to the boundary, on either side
    targets: Tensor
    steadiness: Tensor  # the cosine between the last gradient and the average one


@dataclass(frozen=True)
class Search:
    """All points here are flat rows, and a row of NaN stands for no point."""

    classifier: Classifier
    gradients: Gradients
    box: Box
    effort: Effort
    generator: torch.Generator
    shape: torch.Size
    norm: str

    def nearest(self, x: Tensor, others: Tensor) -> Tensor:
        """`others` are rows to start from, where gradients lead nowhere."""
        scores, labels = self._ask_model(x)
        classes = self._shortlist(x, scores, labels)
        softness = x.new_full((len(x),), self.effort.softness)
        reach = self._linear_distances(x, labels, classes, softness)
        descent = self._descend(x, x, labels, classes, reach, softness)
        best, guess = self._cross(x, labels, descent), reach.amin(1)
        # A descent that ended away from the boundary, or still turning, gets more patience.
        arrived = self._distances(best, descent.points) < 0.03 * self._distances(best, x)
        unsettled = ~arrived | (descent.steadiness < STEADY)
        patient = replace(self, effort=PATIENT)

        def again(search: Search, rows: Tensor, starts: Sequence[Start]) -> Tensor:
            """Improves `best`, and returns the gain of each start, as a share of the distance."""
            i = rows.nonzero()[:, 0]
            if len(i) == 0 or not starts:
                return x.new_zeros(len(starts))
            before = self._distances(best[i], x[i])
            radius = torch.minimum(before, 2 * guess[i]).nan_to_num_(posinf=0)
            found = search._restart(x[i], labels[i], classes[i], radius, starts)
            best[i] = nearest_of(torch.cat([best[i, None], found], 1), x[i], self.norm)
            ratios = self._distances(found, x[i, None]) / before[:, None]
            return (1 - ratios.nan_to_num(1, 1)).clamp(min=0).mean(0)

        every = torch.ones_like(unsettled)
        again(self, every, [STARTS[k % len(STARTS)] for k in range(self.effort.restarts)])
        bend = (self._distances(best, x) / guess).log().abs().nan_to_num(1, 1).mean()
        stride = max(1, len(x) // (10 if self.gradients.is_shallow_mlp else 5))
        pilot = (torch.arange(len(x), device=x.device) % stride == 0) & (bend > STRAIGHT)
        gains = again(patient, pilot, self.effort.optional).tolist()
        least = 0 if max(gains, default=0) > 3 * WORTHWHILE else WORTHWHILE  # few rows judge poorly
        paying = [s for s, gain in zip(self.effort.optional, gains, strict=True) if gain >= least]
        again(patient, ~pilot, paying)
        if not self.gradients.steps:  # with steps nothing settles, and the walk takes over
            again(patient, unsettled, [(0, spread) for spread in self.effort.retries])
        lost = best[:, 0].isnan().nonzero()[:, 0]
        if len(lost):
            best[lost] = self._rescue(x[lost], labels[lost], others)
        found = best[:, 0].isfinite().nonzero()[:, 0]
        if len(found) and (self.gradients.steps or self.norm == "linf"):
            best[found] = self._walk(x[found], labels[found], best[found])
        return best

    def _restart(
        self, x: Tensor, labels: Tensor, classes: Tensor, radius: Tensor, starts: Sequence[Start]
    ) -> Tensor:
        """A descent for each row and each start, all at once. Spreads are multiples of `radius`."""
        softness, spread = x.new_tensor(starts).repeat(len(x), 1).T
        shape = len(x), len(starts), -1
        x, labels, classes, radius = (
            t.repeat_interleave(len(starts), 0) for t in (x, labels, classes, radius)
        )
        size = spread * radius / x.shape[1] ** (0.5 if self.norm == "l2" else 0)
        start = clipped(x + size[:, None] * self._noise(x), self.box)
        # Rank the classes as this start sees them, but begin with a pull of the known size.
        reach = self._linear_distances(start, labels, classes, softness)
        reach = (reach / reach.amin(1, keepdim=True)).nan_to_num(1, 1).sqrt() * radius[:, None]
        found = self._descend(x, start, labels, classes, reach, softness)
        return self._cross(x, labels, found).view(shape)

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
        self,
        x: Tensor,
        start: Tensor,
        labels: Tensor,
        classes: Tensor,
        reach: Tensor,
        softness: Tensor,
    ) -> _Descent:
        """Linearise a score gap at the current point, and project x onto its zero set; repeat.

        The slopes start blurred, so that inactive neurons have a say, and sharpen until they are
        exact. The normals are averaged over the steps, so that the point settles on a ReLU kink
        instead of hopping across it, and the pull may only change by a factor `GROWTH` a step, so
        that a flat stretch does not fling it away. `reach` holds a first guess of the distance to
        each of the `classes`.
        """
        owner = torch.arange(len(x), device=x.device).repeat_interleave(classes.shape[1])
        pull = reach.amin(1, keepdim=True).nan_to_num_(posinf=0)[owner] / GROWTH
        targets, reach = classes.flatten(), reach.flatten()
        points, average, step = start, x, 0
        blurred = int(0.75 * sum(steps for *_, steps in self.effort.stages)) * bool(softness.any())
        for rivals, slack, steps in self.effort.stages:
            keep = _most_promising(owner, reach, rivals, slack)
            owner, targets, pull = owner[keep], targets[keep], pull[keep]
            origin, label, soft = x[owner], labels[owner], softness[owner]
            memory = 0.3 * soft.sign()[:, None]  # a normal from blurrier slopes must fade sooner
            points, average = (points[keep], average[keep]) if step else (start[owner], x)
            for _ in range(steps):
                if step < blurred:
                    fading = FADING ** (step / blurred)
                    gap, gradient = self.gradients.gap(points, label, targets, fading * soft)
                    weight = memory.clamp(min=2 / (step + 3))
                else:
                    gap, gradient = self.gradients.gap(points, label, targets)
                    weight = (memory * 6 / (step - blurred + 5)).clamp(min=2 / (step + 3))
                average = average.lerp_(gradient, weight) if step else gradient
                gap, normal, direction = self._normalised(gap, average)
                needed = pull_needed(origin, points, gap, normal, self.box, pull, direction)
                pull = needed.clamp(pull / GROWTH, pull * GROWTH)
                points = pulled(origin, pull, normal if direction is None else direction, self.box)
                step += 1
            reach = self._distances(points, origin) * (needed / pull).sqrt()[:, 0]
            reach = reach.nan_to_num_(math.inf, math.inf).masked_fill_(~normal.any(1), math.inf)
        return _Descent(points, targets, torch.cosine_similarity(average, gradient))

    def _walk(self, x: Tensor, labels: Tensor, best: Tensor) -> Tensor:
        """Short steps down the gap, in a ball that shrinks when across and grows when not.

        This is the rule of DDN and FMN (Rony et al.; Pintor et al.). It needs only the direction of
        the gradient and the sign of the gap, and keeps the nearest crossing that it meets.
        """
        targets, steps = self._ask_model(best)[1], self.effort.walk
        gradient = self.gradients.gap(best, labels, targets)[1]
        clearance = 1.5 * self._clearance(best, gradient, labels)
        points, found, least = best, best, self._distances(best, x)
        radius, momentum = least[:, None], torch.zeros_like(x)
        for step in range(steps):
            left = 1 - step / steps
            softness = least.new_full(least.shape, 0.15 * left**2) if left > 0.3 else None
            gap, gradient = self.gradients.gap(points, labels, targets, softness)
            across, distance = gap < -clearance, self._distances(points, x)
            found = torch.where((across & (distance < least))[:, None], points, found)
            least = torch.where(across, torch.minimum(least, distance), least)
            change = 1 + 0.03 * left**2 + 0.0005
            scale = torch.where(across, 1 / change, change)[:, None]
            radius, move, size = radius * scale, (points - x) * scale, 0.5 * left**2 + 0.005
            momentum.lerp_(gradient, 0.5)
            if self.norm == "linf":
                move = (move - size * radius * momentum.sign()).clamp_(-radius, radius)
            else:
                move = move - size * radius * torch.nn.functional.normalize(momentum, eps=1e-30)
                move = clipped(x + move, self.box) - x
                move = radius * torch.nn.functional.normalize(move, eps=1e-30)
            points = self._rounded(clipped(x + move, self.box))
        confirmed = self._is_across(found, labels, clearance / 1.5)
        if self.gradients.steps:  # clearance is no help where rounding decides a step
            confirmed &= torch.cat([self._ask_model(point[None])[1] for point in found]) != labels
        return torch.where(confirmed[:, None], found, best)

    def _cross(self, x: Tensor, labels: Tensor, descent: _Descent) -> Tensor:
        """Carry each point just across the boundary, and have the model itself confirm it."""
        best, points, targets = torch.full_like(x, math.nan), descent.points, descent.targets
        gap, gradient = self.gradients.gap(points, labels, targets)
        clearance = self._clearance(points, gradient, labels)
        rows = torch.arange(len(x), device=x.device)
        for attempt in range(CROSSING_STEPS):
            # Aim past the boundary by a little, and by more after each miss.
            beyond = 1.5 * clearance[rows] * 3**attempt + 0.1 * gap.abs() * 2**attempt
            aim, normal, direction = self._normalised(gap + beyond, gradient)
            pull = pull_needed(points, points, aim, normal, self.box, aim, direction)
            pull = torch.minimum(pull, 8 * aim.abs())
            way = normal if direction is None else direction
            points = self._rounded(pulled(points, pull, way, self.box))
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
            reach = self._distances(best, x)[:, None]
            found = self._descend(x, best, labels, targets, reach, x.new_zeros(len(x)))
            best = nearest_of(torch.stack([best, self._cross(x, labels, found)], 1), x, self.norm)
        far[rows] = self._bisect(x, labels, best)
        return far

    def _any_other_label(self, x: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
        """The nearest of the batch and of random points, near and far, with another label."""
        spread = batch.abs().max().clamp(min=1e-3) * torch.logspace(-2, 3, 64, device=x.device)
        centres = x[torch.arange(64, device=x.device) % len(x)]
        noise = spread[:, None].to(x) * self._noise(centres)
        pool = clipped(torch.cat([batch[:512], centres + noise, centres - noise]), self.box)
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

    def _distances(self, points: Tensor, x: Tensor) -> Tensor:
        return distances(points, x, self.norm)

    def _linear_distances(
        self, x: Tensor, labels: Tensor, classes: Tensor, softness: Tensor
    ) -> Tensor:
        return self.gradients.linear_distances(x, labels, classes, softness, NORMS[self.norm][1])

    def _normalised(self, gap: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The same linear function with a normal of length 1 or 0, and any other way to move."""
        scale = gradient.norm(NORMS[self.norm][1], 1, keepdim=True).reciprocal_().nan_to_num_(0, 0)
        return (
            gap[:, None] * scale,
            gradient * scale,
            None if self.norm == "l2" else gradient.sign(),
        )


def _most_promising(owner: Tensor, reach: Tensor, rivals: int, slack: float) -> Tensor:
    """Indices of the candidates to keep, grouped by owner. Every owner keeps its best."""
    order = reach.argsort(stable=True)
    order = order[owner[order].argsort(stable=True)]
    first = torch.searchsorted(owner[order], owner[order])
    rank = torch.arange(len(order), device=order.device) - first
    close = ~(reach[order] > reach[order][first] * (1 + slack))
    return order[(rank == 0) | ((rank < rivals) & close)]
