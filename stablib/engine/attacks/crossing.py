"""Points beyond the boundary that the model itself confirms, whatever way led to them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.engine.attacks.efforts import Effort
from stablib.engine.attacks.projection import NORMS, distances, nearest_of, pull_needed, pulled
from stablib.engine.network.classifier import Classifier, margins
from stablib.engine.network.gradients import Gradients
from stablib.engine.network.inputs import Box, batches, clipped, held

CROSSING_STEPS = 12  # each aims two or three times as far as the last
SPARE = 1.5  # times the clearance, so that a point which lands a little short still has it
_BISECTIONS = 16  # about as many as float32 can resolve on a long line
_SCATTER_RADII = (1, 0.3, 0.1, 0.03)  # shares of the best distance, for each round of random points
_LEAST_SCATTER = 0.3  # share of that radius at which they begin
_CLEARLY_NEARER = 0.99  # less is not worth a further descent


@dataclass(frozen=True)
class Crossing:
    """All points here are flat rows, and a row of NaN stands for no point."""

    classifier: Classifier
    gradients: Gradients
    box: Box
    effort: Effort
    generator: torch.Generator
    shape: torch.Size
    norm: str

    def _cross(self, x: Tensor, labels: Tensor, points: Tensor, targets: Tensor) -> Tensor:
        """Carry each point just across the boundary, and have the model itself confirm it."""
        best = torch.full_like(x, math.nan)
        gap, gradient = self.gradients.gap(points, labels, targets)
        clearance = self._clearance(points, gradient, labels)
        rows = torch.arange(len(x), device=x.device)
        for attempt in range(CROSSING_STEPS):
            # Aim past the boundary by a little, and by more after each miss.
            beyond = SPARE * clearance[rows] * 3**attempt + 0.1 * gap.abs() * 2**attempt
            aim, normal, direction = self._normalised(gap + beyond, gradient)
            pull = pull_needed(
                points, points, aim, normal, box=self.box, guess=aim, direction=direction
            )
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
        """Return a score gap that rounding cannot undo, in whatever batch the point is put."""
        eps = torch.finfo(points.dtype).eps
        size = self.gradients.scores(points).gather(1, labels[:, None])[:, 0].abs()
        sums = (gradient * points).abs_().sum(1)
        if self.classifier.has_head:  # probabilities are rounded near a half
            sums += 0.5
        least = max(eps**2, torch.finfo(self.classifier.dtype).tiny) * gradient.norm(dim=1)
        return 4 * (eps * (sums + size) + self.classifier.batch_noise * size) + least

    def _is_across(self, points: Tensor, labels: Tensor, clearance: Tensor) -> Tensor:
        scores, predicted = self._ask_model(points)
        return (predicted != labels) & (margins(scores, labels) <= -clearance)

    def _scattered(self, x: Tensor, labels: Tensor, best: Tensor) -> Tensor:
        """Try random points around each row, then around its best point, in case that is on a spur.

        Returns those that are clearly nearer than `best`.
        """
        ways = self._noise(x.new_empty(self.effort.scatter, x.shape[1]))
        ways /= self._distances(ways, 0 * ways)[:, None]
        ways *= torch.linspace(_LEAST_SCATTER, 1, len(ways)).to(x)[:, None]
        before, centres, best = self._distances(best, x), x, best.clone()
        for share in _SCATTER_RADII:
            radius = share * before.nan_to_num(posinf=0)
            for i in batches(x, per_row=ways.numel()):
                points = clipped(centres[i, None] + radius[i, None, None] * ways, self.box)
                found = self._nearest_across(x[i], labels[i], self._rounded(points))
                best[i] = nearest_of(torch.stack([best[i], found], 1), x[i], self.norm)
            centres = best.where(best.isfinite(), x)
        return best.where((self._distances(best, x) < _CLEARLY_NEARER * before)[:, None], math.nan)

    def _nearest_across(self, x: Tensor, labels: Tensor, points: Tensor) -> Tensor:
        """Pick from each row's points, (rows, points, features), one that clearly differs."""
        scores, predicted = self._ask_model(points.flatten(0, 1))
        is_clear = margins(scores, predicted) > 1e-3 * scores.abs().amax(1)
        is_across = is_clear.view(len(x), -1) & (predicted.view(len(x), -1) != labels[:, None])
        return nearest_of(points.where(is_across[:, :, None], math.nan), x, self.norm)

    def _any_other_label(self, x: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
        """Find the nearest of the batch and of random points, near and far, with another label."""
        spread = batch.abs().max().clamp(min=1e-3) * torch.logspace(-2, 3, 64, device=x.device)
        centres = x[torch.arange(64, device=x.device) % len(x)]
        noise = spread[:, None].to(x) * self._noise(centres)
        pool = clipped(torch.cat([batch[:512], centres + noise, centres - noise]), self.box)
        pool, free = self._rounded(pool), self.classifier.free
        if free is not None:  # each row then has a pool of its own
            parts = batches(x, per_row=pool.numel())
            pools = ((i, pool.where(free, x[i, None])) for i in parts)
            return torch.cat([self._nearest_across(x[i], labels[i], own) for i, own in pools])
        scores, predicted = self._ask_model(pool)
        clear = margins(scores, predicted) > 1e-3 * scores.abs().amax(1)
        unusable = (predicted == labels[:, None]) | ~clear
        length, index = torch.cdist(x, pool).masked_fill_(unusable, math.inf).min(1)
        return pool[index].masked_fill_(length.isinf()[:, None], math.nan)

    def _bisect(self, x: Tensor, labels: Tensor, far: Tensor) -> Tensor:
        targets = self._ask_model(far)[1]
        gradient = self.gradients.gap(far, labels, targets)[1]
        near, clearance = x, self._clearance(far, gradient, labels)
        for _ in range(_BISECTIONS):
            middle = self._rounded((near + far) / 2)
            across = self._is_across(middle, labels, clearance)[:, None]
            near, far = torch.where(across, near, middle), torch.where(across, middle, far)
        return far

    def _ask_model(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier.scores_and_labels(points.view(-1, *self.shape))

    def _rounded(self, points: Tensor) -> Tensor:
        """Round them as a half-precision model will."""
        return points.to(self.classifier.dtype).to(points.dtype)

    def _noise(self, like: Tensor) -> Tensor:
        return held(torch.empty_like(like).normal_(generator=self.generator), self.classifier.free)

    def _distances(self, points: Tensor, x: Tensor) -> Tensor:
        return distances(points, x, self.norm)

    def _normalised(self, gap: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Scale a linear function to a normal of length 1 or 0. In l-infinity, add its signs."""
        scale = gradient.norm(NORMS[self.norm][1], 1, keepdim=True).reciprocal_().nan_to_num_(0, 0)
        return (
            gap[:, None] * scale,
            gradient * scale,
            None if self.norm == "l2" else gradient.sign(),
        )
