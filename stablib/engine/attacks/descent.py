"""The search for a nearby point with another label, by following gradients."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stablib.engine.attacks.crossing import SPARE, Crossing
from stablib.engine.attacks.efforts import BROAD, PATIENT, STARTS, Start
from stablib.engine.attacks.projection import (
    NORMS,
    nearest_of,
    pull_needed,
    pulled,
)
from stablib.engine.network.classifier import rival_scores
from stablib.engine.network.inputs import clipped

# A descent.
FADING, _BLURRED = 0.04, 0.75  # the softness falls to the first share over the second of the steps
_FORGETTING = 0.3  # the least weight of a new normal, since one from blurrier slopes must fade
# Further starts.
STRAIGHT = 0.25  # with distances this near their linear estimates, no optional start is tried
WORTHWHILE = 0.01  # the mean gain for which an optional start is made on every row
_CLEAR_GAIN = 3 * WORTHWHILE  # with this from any, all are made, since few rows judge poorly
_MLP_PILOTS, _OTHER_PILOTS = 10, 5  # rows on which they are tried; an MLP's are cheaper
_ARRIVED = 0.03  # a descent that ends farther from the boundary than this share has not settled
STEADY = 0.8  # nor has one whose last gradient has a lower cosine with the average
_SUSPICIOUS, _FEW_SUSPECTS = 0.1, 0.05  # a later start's gain, and a share of rows with such gains
_MANY_UNSETTLED = 0.25  # share of the rows; a few are usual after so short a descent
_SCATTERED_FEATURES = 12  # with more, a random point seldom lands in a small region
# A walk. These shares of the radius fall with the square of the steps left, from bold to fine.
_STRIDE, _LEAST_STRIDE = 0.5, 0.005  # of a step
_RESIZING, _LEAST_RESIZING = 0.03, 0.0005  # of the ball
_WALK_SOFTNESS, _SHARP = 0.15, 0.3  # the last share of a walk follows the true slopes


@dataclass(frozen=True)
class _Rows:
    """Samples under search, with their labels and shortlists (rows, classes)."""

    x: Tensor
    labels: Tensor
    classes: Tensor
    guess: Tensor  # of the distance, were the model linear


@dataclass(frozen=True)
class _Descent:
    points: Tensor  # close to the boundary, on either side
    targets: Tensor
    steadiness: Tensor  # the cosine between the last gradient and the average one


@dataclass(frozen=True)
class Search(Crossing):
    """The descents, and the order in which they are tried."""

    def improving(self, x: Tensor, others: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each row's nearest point as it improves, and which rows show a sign of trouble.

        `others` are rows to start from, where gradients lead nowhere.
        """
        scores, labels = self._ask_model(x)
        classes = self._shortlist(x, scores, labels)
        softness = x.new_full((len(x),), self.effort.softness)
        reach = self._linear_distances(x, labels, classes, softness)
        descent = self._descend(x, x, labels, classes, reach=reach, softness=softness)
        best = self._cross(x, labels, descent.points, descent.targets)
        has_arrived = self._distances(best, descent.points) < _ARRIVED * self._distances(best, x)
        is_unsettled = ~has_arrived | (descent.steadiness < STEADY)
        yield best, is_unsettled

        rows, patient = _Rows(x, labels, classes, reach.amin(1)), replace(self, effort=PATIENT)
        first = self._distances(best, x)
        restarts = [STARTS[k % len(STARTS)] for k in range(self.effort.restarts)]
        self._improve(best, rows, torch.ones_like(is_unsettled), restarts)
        curious = replace(self, effort=BROAD) if self.gradients.is_shallow_mlp else patient
        curious._try_optional(best, rows, self.effort.optional)
        yield best, is_unsettled
        if not self.gradients.steps:  # with steps nothing settles, and the walk takes over
            patient._improve(best, rows, is_unsettled, [(0, s) for s in self.effort.retries])

        lost = best[:, 0].isnan().nonzero()[:, 0]
        if len(lost):
            far = self._any_other_label(x[lost], labels[lost], others)
            best[lost] = self._walked_back(x[lost], labels[lost], far)
        if self.effort.scatter and x.shape[1] <= _SCATTERED_FEATURES:
            found = self._walked_back(x, labels, self._scattered(x, labels, best))
            best = nearest_of(torch.stack([best, found], 1), x, self.norm)
        # Where later starts did much better than the first, yet others might do better again.
        is_suspect = ~(self._distances(best, x) > (1 - _SUSPICIOUS) * first)
        is_suspect &= is_suspect.float().mean() > _FEW_SUSPECTS
        if not self.effort.retries:  # so there were no later starts to tell
            is_suspect |= is_unsettled & (is_unsettled.float().mean() > _MANY_UNSETTLED)
        yield best, is_suspect
        found = best[:, 0].isfinite().nonzero()[:, 0]
        if len(found) and self.effort.walk and (self.gradients.steps or self.norm == "linf"):
            best[found] = self._walk(x[found], labels[found], best[found])
            yield best, is_suspect

    def _try_optional(self, best: Tensor, rows: _Rows, starts: Sequence[Start]) -> None:
        """Try these starts on a few pilot rows, and on the others if they paid there."""
        bend = (self._distances(best, rows.x) / rows.guess).log().abs().nan_to_num(1, 1).mean()
        pilots = _MLP_PILOTS if self.gradients.is_shallow_mlp else _OTHER_PILOTS
        is_pilot = torch.arange(len(best), device=best.device) % max(1, len(best) // pilots) == 0
        is_pilot &= bend > STRAIGHT
        gains = self._improve(best, rows, is_pilot, starts).tolist()
        if max(gains, default=0) <= _CLEAR_GAIN:
            starts = [
                start for start, gain in zip(starts, gains, strict=True) if gain >= WORTHWHILE
            ]
        self._improve(best, rows, ~is_pilot, starts)

    def _improve(self, best: Tensor, rows: _Rows, mask: Tensor, starts: Sequence[Start]) -> Tensor:
        """Improve `best` on the masked rows. Returns the mean share that each start took off."""
        i = mask.nonzero()[:, 0]
        if len(i) == 0 or not starts:
            return best.new_zeros(len(starts))
        x = rows.x[i]
        before = self._distances(best[i], x)
        radius = torch.minimum(before, 2 * rows.guess[i]).nan_to_num_(posinf=0)
        found = self._restart(x, rows.labels[i], rows.classes[i], radius, starts)
        best[i] = nearest_of(torch.cat([best[i, None], found], 1), x, self.norm)
        ratios = self._distances(found, x[:, None]) / before[:, None]
        return (1 - ratios.nan_to_num(1, 1)).clamp(min=0).mean(0)

    def _restart(
        self, x: Tensor, labels: Tensor, classes: Tensor, radius: Tensor, starts: Sequence[Start]
    ) -> Tensor:
        """Descend from each start at once, to (rows, starts, features). Spreads scale `radius`."""
        softness, spread = x.new_tensor(starts).repeat(len(x), 1).T
        shape = len(x), len(starts), -1
        x, labels, classes, radius = (
            t.repeat_interleave(len(starts), 0) for t in (x, labels, classes, radius)
        )
        size = spread * radius
        if self.norm == "l2":
            size = size / x.shape[1] ** 0.5
        start = clipped(x + size[:, None] * self._noise(x), self.box)
        # Rank the classes as this start sees them, but begin with a pull of the known size.
        reach = self._linear_distances(start, labels, classes, softness)
        reach = (reach / reach.amin(1, keepdim=True)).nan_to_num(1, 1).sqrt() * radius[:, None]
        found = self._descend(x, start, labels, classes, reach=reach, softness=softness)
        return self._cross(x, labels, found.points, found.targets).view(shape)

    def _shortlist(self, x: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        """Pick the rival classes worth a gradient each. A low score alone does not rule one out."""
        count = min(self.effort.shortlist, scores.shape[1] - 1)
        gaps = scores.gather(1, labels[:, None]) - rival_scores(scores, labels)
        if count < scores.shape[1] - 1 and self.effort.nudges:
            # The changes under random nudges estimate the lengths of all gradients at once.
            size, change = 0.01 * x.abs().mean().clamp(min=1e-3), torch.zeros_like(scores)
            for _ in range(self.effort.nudges):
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
        *,
        reach: Tensor,
        softness: Tensor,
    ) -> _Descent:
        """Linearise a score gap at the current point, and project x onto its zero set; repeat.

        The slopes start blurred, so that inactive neurons have a say, and sharpen until they are
        exact. The normals are averaged over the steps, so that the point settles on a ReLU kink
        instead of hopping across it. `reach` holds a first guess of the distance to each of the
        `classes`; both are (rows, rivals).
        """
        growth = self.effort.growth
        owner = torch.arange(len(x), device=x.device).repeat_interleave(classes.shape[1])
        pull = reach.amin(1, keepdim=True).nan_to_num_(posinf=0)[owner] / growth
        targets, reach = classes.flatten(), reach.flatten()
        points, average, step = start, x, 0
        total = sum(steps for *_, steps in self.effort.stages)
        blurred = int(_BLURRED * total) if softness.any() else 0
        for rivals, slack, steps in self.effort.stages:
            keep = _most_promising(owner, reach, rivals, slack)
            owner, targets, pull = owner[keep], targets[keep], pull[keep]
            origin, label, soft = x[owner], labels[owner], softness[owner]
            memory = _FORGETTING * soft.sign()[:, None]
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
                needed = pull_needed(
                    origin, points, gap, normal, box=self.box, guess=pull, direction=direction
                )
                pull = needed.clamp(pull / growth, pull * growth)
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
        clearance = SPARE * self._clearance(best, gradient, labels)
        points, found, least = best, best, self._distances(best, x)
        radius, momentum = least[:, None], torch.zeros_like(x)
        for step in range(steps):
            left = 1 - step / steps
            softness = (
                least.new_full(least.shape, _WALK_SOFTNESS * left**2) if left > _SHARP else None
            )
            gap, gradient = self.gradients.gap(points, labels, targets, softness)
            across, distance = gap < -clearance, self._distances(points, x)
            found = torch.where((across & (distance < least))[:, None], points, found)
            least = torch.where(across, torch.minimum(least, distance), least)
            change = 1 + _RESIZING * left**2 + _LEAST_RESIZING
            scale = torch.where(across, 1 / change, change)[:, None]
            radius, move, size = (
                radius * scale,
                (points - x) * scale,
                _STRIDE * left**2 + _LEAST_STRIDE,
            )
            momentum.lerp_(gradient, 0.5)
            if self.norm == "linf":
                move = (move - size * radius * momentum.sign()).clamp_(-radius, radius)
            else:
                move = move - size * radius * torch.nn.functional.normalize(momentum, eps=1e-30)
                move = clipped(x + move, self.box) - x
                move = radius * torch.nn.functional.normalize(move, eps=1e-30)
            points = self._rounded(clipped(x + move, self.box))
        confirmed = self._is_across(found, labels, clearance / SPARE)
        if self.gradients.steps:  # clearance is no help where rounding decides a step
            confirmed &= torch.cat([self._ask_model(point[None])[1] for point in found]) != labels
        return torch.where(confirmed[:, None], found, best)

    def _walked_back(self, x: Tensor, labels: Tensor, far: Tensor) -> Tensor:
        """Start from points with another label, which gradients did not lead to, and come back."""
        rows = far[:, 0].isfinite().nonzero()[:, 0]
        if len(rows) == 0:
            return far
        x, labels, best = x[rows], labels[rows], far[rows]
        for _ in range(3):
            best = self._bisect(x, labels, best)
            targets = self._ask_model(best)[1][:, None]
            reach = self._distances(best, x)[:, None]
            found = self._descend(
                x, best, labels, targets, reach=reach, softness=x.new_zeros(len(x))
            )
            crossed = self._cross(x, labels, found.points, found.targets)
            best = nearest_of(torch.stack([best, crossed], 1), x, self.norm)
        far[rows] = self._bisect(x, labels, best)
        return far

    def _linear_distances(
        self, x: Tensor, labels: Tensor, classes: Tensor, softness: Tensor
    ) -> Tensor:
        return self.gradients.linear_distances(x, labels, classes, softness, NORMS[self.norm][1])


def _most_promising(owner: Tensor, reach: Tensor, rivals: int, slack: float) -> Tensor:
    """Return indices of the candidates to keep, grouped by owner. Every owner keeps its best."""
    order = reach.argsort(stable=True)
    order = order[owner[order].argsort(stable=True)]
    first = torch.searchsorted(owner[order], owner[order])
    rank = torch.arange(len(order), device=order.device) - first
    close = ~(reach[order] > reach[order][first] * (1 + slack))
    return order[(rank == 0) | ((rank < rivals) & close)]
