"""The search for a point within a radius that the model gets wrong."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stablib.engine.attacks.distance import witnesses
from stablib.engine.attacks.threat import Threat
from stablib.engine.network.classifier import margins, rival_scores
from stablib.engine.network.gradients import Gradients, gradient_doubts, gradients_for, score_gap
from stablib.engine.network.inputs import batch_size
from stablib.engine.network.setup import Setup
from stablib.engine.schedule import Step

SOFTNESSES = (0.3, 0, 0.1, 1)  # with which the starts begin, in turn
_CLOSE, _STUCK = 0.3, 0.99  # shares of the clean gap that a start has left
_SHARP = 0.3  # the last share of a descent, which follows the true slopes
_FINALISTS = 10  # of a proof's open cases, which get the long descent
_SOFTEST, _SHARPEST = 1.0, 0.02  # the range of the softnesses that those cases begin with


class Effort(NamedTuple):
    steps: int = 30
    targets: int = 9
    restarts: int = 2
    seed: int = 0


class _Descent(NamedTuple):
    steps: int
    stride: float = 2  # of the first step, in radii
    momentum: float = 0  # which lets a point slide along a kink


# A case's corner is already near a local minimum, so its steps are short.
_FROM_A_CASE, _FINISH = _Descent(40, stride=0.3), _Descent(200, stride=0.2, momentum=0.7)


class Attack:
    """Each row's least margin so far, and the point that has it: flat, and as in `searched`."""

    def __init__(self, setup: Setup, y: Tensor, threat: Threat, effort: Effort) -> None:
        self.searched, self.y, self.effort = setup.searched, y, effort
        self.classifier, self.x = self.searched.classifier, self.searched.x.flatten(1)
        self.threat = threat.on(self.searched)
        self.generator = torch.Generator(self.x.device).manual_seed(effort.seed)
        self.scores, predicted = self.classifier.scores_and_labels(self.searched.x)
        self.least, self.points = _signed_margins(self.scores, predicted, y), self.x.clone()
        self.doubts: list[str] = []
        self.is_finished = False

    def steps(self) -> Iterator[Step]:
        count = min(self.effort.targets, self.classifier.classes - 1)
        for k, target in enumerate(rival_scores(self.scores, self.y).topk(count).indices.T, 1):
            yield self._step(f"the attack on rival {k}", functools.partial(self._on_rival, target))
        if self._gradients.masked:
            yield self._step("the search by labels", self._by_labels)
        self.is_finished = True
        if (self.least > 0).any() and self.threat.epsilon:
            self.doubts = gradient_doubts(self._gradients, self.searched.x[self.least > 0])

    def from_cases(self, row: int, moves: Tensor, targets: Tensor) -> None:
        """Start from the worst corners of the cases that a proof left open (Zhang et al., 2022)."""
        rows = targets.new_full(targets.shape, row)
        shares = torch.rand(len(rows), generator=self.generator, device=self.x.device).to(self.x)
        start, softness = self.x[rows] + moves.to(self.x), _SOFTEST * _SHARPEST**shares
        points, lowest = self._descend(rows, targets, start, softness, _FROM_A_CASE)
        best = lowest.argsort()[:_FINALISTS]
        if lowest[best[0]] > 0:
            softness = softness.new_full(best.shape, _SHARPEST)
            points, lowest = self._descend(
                rows[best], targets[best], points[best], softness, _FINISH
            )
        self._offer(rows[:1], points[lowest.argmin()][None])

    def state(self, rows: Tensor) -> Tensor:
        """Return what a stored measurement resumes from."""
        return torch.cat([self.least[rows, None], self.points[rows]], 1)

    def restore(self, rows: Tensor, state: Tensor) -> None:
        self.least[rows], self.points[rows] = state[:, 0].to(self.least), state[:, 1:].to(self.x)

    @functools.cached_property
    def _gradients(self) -> Gradients:
        return gradients_for(self.classifier, self.searched.x)

    def _step(self, name: str, work: Callable[[Tensor], None]) -> Step:
        def worked(rows: Tensor) -> Tensor:
            work(rows)
            return self.state(rows)

        rows = (self.least > 0).nonzero()[:, 0]
        return Step(name, rows, batch_size(self.x), worked, self.restore, self.generator)

    def _offer(self, rows: Tensor, points: Tensor) -> None:
        """Have the model score these points, and keep each that lowers its row's margin."""
        found = self.classifier.scores_and_labels(points.view(-1, *self.searched.x.shape[1:]))
        margin = _signed_margins(*found, self.y[rows])
        is_lower = margin < self.least[rows]
        self.least[rows[is_lower]], self.points[rows[is_lower]] = margin[is_lower], points[is_lower]

    def _on_rival(self, target: Tensor, rows: Tensor) -> None:
        clean_gap = score_gap(lambda _: self.scores, self.y, target, self.x)
        for restart in range(2 * self.effort.restarts):
            if len(rows) == 0:
                break
            x, softness = self.x[rows], SOFTNESSES[restart % len(SOFTNESSES)]
            start = self.threat.random_points(x, self.generator) if restart else x
            points, lowest = self._descend(
                rows, target[rows], start, softness, _Descent(self.effort.steps)
            )
            self._offer(rows, points)
            # A new start is worth its cost where this one came close, or never got going.
            is_worth_it = lowest < _CLOSE / (restart + 1) * clean_gap[rows]
            if restart == 0:
                is_worth_it |= lowest > _STUCK * clean_gap[rows]
            rows = rows[(self.least[rows] > 0) & is_worth_it]

    def _by_labels(self, rows: Tensor) -> None:
        x, box, norm = self.searched.x, self.searched.box, self.threat.norm
        found = witnesses(
            self.classifier, x[rows], box, norm, "low", seed=self.effort.seed, starts=x
        )
        is_near = found.distance <= self.threat.epsilon
        self.least[rows[is_near]] = 0
        self.points[rows[is_near]] = found.points.flatten(1)[is_near].to(self.x)

    def _descend(
        self, rows: Tensor, targets: Tensor, start: Tensor, softness: Tensor | float, plan: _Descent
    ) -> tuple[Tensor, Tensor]:
        """Return the best point seen and its gap. The steps and the blur shrink to nothing."""
        threat, labels, is_soft = self.threat, self.y[rows], torch.is_tensor(softness) or softness
        project = threat.projection(self.x[rows])
        points = best = project(start.clone())
        lowest, direction = points.new_full((len(rows),), math.inf), torch.zeros_like(points)
        for step in range(plan.steps + 1):
            left = 1 - step / plan.steps
            is_blurred = is_soft and left > _SHARP
            blur = torch.ones_like(lowest) * (softness * left**2) if is_blurred else None
            value, gradient = self._gradients.gap(points, labels, targets, blur)
            best = torch.where((value < lowest)[:, None], points, best)
            lowest = torch.minimum(lowest, value)
            direction = gradient.add_(direction, alpha=plan.momentum) if plan.momentum else gradient
            size = plan.stride * threat.epsilon * left**2
            points = project(points.add(threat.steepest(direction), alpha=-size))
        return best, lowest


def _signed_margins(scores: Tensor, predicted: Tensor, y: Tensor) -> Tensor:
    """The model's own label decides the sign, since ties and rounding may disagree with it."""
    found = margins(scores, y).nan_to_num()
    return found.clamp(min=torch.finfo(found.dtype).tiny).where(predicted == y, found.clamp(max=0))
