"""The steps of the search for the boundary, and the nearest points that they have found."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stablib.engine.attacks.descent import Search
from stablib.engine.attacks.efforts import EFFORTS, GENERAL_DEFAULT, ROUGH, check_effort
from stablib.engine.attacks.projection import NORMS, check_norm, distances, nearest_of
from stablib.engine.attacks.queries import LEAST_QUERIES, QUERIES, nearest_by_labels, starting_pool
from stablib.engine.network.classifier import Classifier
from stablib.engine.network.gradients import (
    MANY_FEATURES,
    Gradients,
    gradient_doubts,
    gradients_for,
    plain_gradients,
)
from stablib.engine.network.inputs import batch_size, checked_box, checked_inputs, clipped, flat_box
from stablib.engine.network.oracle import Oracle
from stablib.engine.network.setup import STRETCHES, Setup
from stablib.engine.schedule import Step

DOUBTFUL = 0.03  # a thorough search that comes this much nearer casts doubt on the rest
FEW_FEATURES = 512  # up to here, labels often lead nearer to a step than its surrogate does
# A check takes some twenty times a row's search, so these keep it near a tenth of a large call.
_LEAST_CHECKED, _MOST_CHECKED, _ROWS_FOR_A_CHECK = 2, 8, 250
_ROUGH_QUERIES = 200
# With so few features, starts often end at different boundaries, and further ones cost little.
_TINY, _TINY_RESTARTS = 32, 5
_UNCONVERGED = "the search has not converged, so try effort='high'"


class Witnesses:
    """The upper side of a bracket. Its points are flat, and in the coordinates of `searched`."""

    def __init__(
        self,
        setup: Setup,
        norm: str,
        effort: str,
        *,
        seed: int = 0,
        max_queries: int | None = None,
        starts: Any = None,
    ) -> None:
        check_norm(norm)
        check_effort(effort)
        is_module = isinstance(setup.model, Classifier)
        if max_queries is not None and (is_module or max_queries < LEAST_QUERIES):
            raise ValueError(
                f"max_queries must be at least {LEAST_QUERIES} for each row, and is for a function "
                "of NumPy batches. The cost of a module is set by effort."
            )
        if setup.table and starts is not None:  # only the numbers that may move are of use
            starts = setup.with_rest(starts)
        starts = setup.x[:0] if starts is None else checked_inputs(starts, None).to(setup.x)
        if starts.shape[1:] != setup.x.shape[1:]:
            raise ValueError(f"starts must have samples of x's shape, {tuple(setup.x.shape[1:])}")
        searched = setup.searched
        self.setup, self.norm, self.effort, self.max_queries = setup, norm, effort, max_queries
        self.model = searched.network if searched.network and not max_queries else searched.model
        self.x, self.box = searched.x.flatten(1), flat_box(searched.box, searched.x)
        self.starts = setup.in_units(clipped(starts, checked_box(setup.box, setup.x))).flatten(1)
        self.generator = torch.Generator(self.x.device).manual_seed(seed)
        self.rows = torch.arange(len(self.x), device=self.x.device)
        self.points = torch.full_like(self.x, math.nan)
        self.distance = torch.full_like(self.x[:, 0], math.inf)
        self.is_suspect = torch.zeros_like(self.distance, dtype=torch.bool)
        self.is_searched = False  # every row, at the given effort
        self.checked, self.nearer, self.doubts = 0, math.nan, list[str]()

    def steps(self, recheck: bool = True) -> Iterator[Step]:
        """Search at the given effort, and check a few rows if there is a sign of trouble."""
        if self.x.shape[1] >= MANY_FEATURES and not self.max_queries:  # so Ctrl-C finds something
            yield self._step("the rough search", self.rows, "rough")
        yield from self._searched(recheck)

    def timed_steps(self) -> Iterator[Step]:
        """Do the same, after cheaper searches that give every row a witness soon."""
        if not self.max_queries:
            yield self._step("the rough search", self.rows, "rough")
            if self.effort != "low":
                yield self._step("the search at low effort", self.rows, "low")
        yield from self._searched(recheck=True)

    def spare_steps(self) -> Iterator[Step]:
        if not self.max_queries:
            for effort in list(EFFORTS)[list(EFFORTS).index(self.effort) + 1 :]:
                yield self._step(f"the search at {effort} effort", self.rows, effort)
            self.doubts = [doubt for doubt in self.doubts if doubt != _UNCONVERGED]

    def _searched(self, recheck: bool) -> Iterator[Step]:
        yield self._step("the search", self.rows, self.effort)
        self.is_searched = True
        suspects = self.rows[self.is_suspect]
        if self.max_queries or self.effort == "high" or not (recheck and len(suspects)):
            return
        count = min(len(suspects), _MOST_CHECKED, _LEAST_CHECKED + len(self.x) // _ROWS_FOR_A_CHECK)
        checked = suspects[(2 * self.rows[:count] + 1) * len(suspects) // (2 * count)]
        before = self.distance[checked]
        yield self._step("the check at high effort", checked, "high")
        ratios = self.distance[checked] / before
        self.checked, self.nearer = count, float(1 - ratios.nan_to_num(1).mean())
        if self.nearer > DOUBTFUL:
            self.doubts.append(_UNCONVERGED)

    def keep(self, rows: Tensor, points: Tensor) -> None:
        """Keep each point that is nearer than its row's best."""
        distance = distances(points, self.x[rows], self.norm)
        is_nearer = distance < self.distance[rows]
        self.points[rows[is_nearer]] = points[is_nearer]
        self.distance[rows[is_nearer]] = distance[is_nearer]

    def found(self) -> tuple[Tensor, Tensor]:
        """Return the distances, and the points as the caller's model takes them."""
        setup, points = self.setup, self.points.view(self.setup.x.shape)
        if setup.table and setup.table.has_gaps and isinstance(self.model, Classifier):
            points = setup.across_gaps(points, NORMS[self.norm][0])
        if self.model is not setup.model:
            points = setup.confirmed(points)
        moves = points - setup.x
        if setup.units is not None:  # in float64, or rounding could undercut an exact certificate
            moves = (points.double() - setup.x.double()) / setup.units.where(setup.units > 0, 1)
        dtype = setup.model.dtype if isinstance(setup.model, Classifier) else points.dtype
        return distances(moves.flatten(1), moves.new_zeros(()), self.norm), points.to(dtype)

    def _step(self, name: str, rows: Tensor, effort: str) -> Step:
        def work(part: Tensor) -> Tensor:
            if isinstance(self.model, Oracle):
                return self._by_labels(part, effort)
            return self._by_gradients(self.model, part, effort)

        restarts = EFFORTS.get(effort, ROUGH).restarts
        values = 2**15 if isinstance(self.model, Oracle) else 2**20 // (1 + restarts // 3)
        size = batch_size(self.x, values)
        return Step(name, rows, size, work, self.keep, generator=self.generator)

    @functools.cached_property
    def _gradients(self) -> Gradients:
        assert isinstance(self.model, Classifier)
        x = self.setup.searched.x
        gradients = gradients_for(self.model, x)
        self.doubts[:0] = gradient_doubts(gradients, x)
        return gradients

    def _by_gradients(self, model: Classifier, rows: Tensor, effort: str) -> Tensor:
        shape, plan = self.setup.x.shape[1:], EFFORTS.get(effort, ROUGH)
        # Looking for masked gradients takes longer than a rough search.
        gradients = plain_gradients(model, shape) if effort == "rough" else self._gradients
        if effort == "default" and not gradients.is_shallow_mlp:
            # Through many layers the blur adds up and can mislead, so add a sharper start.
            plan = replace(GENERAL_DEFAULT, restarts=int(gradients.is_deep))
        if effort == "default" and shape.numel() <= _TINY:
            plan = replace(plan, restarts=_TINY_RESTARTS)
        search = Search(model, gradients, self.box, plan, self.generator, shape, self.norm)
        x, others = self.x[rows], torch.cat([self.starts[:256], self.x[:512]])
        for progress in search.improving(x, others):
            points, is_suspect = progress
            self.keep(rows, points)
        self.is_suspect[rows] = is_suspect | bool(gradients.steps) | gradients.masked
        if gradients.masked or (gradients.steps and x.shape[1] <= FEW_FEATURES):
            parts = rows.split(batch_size(x, 2**15))
            blind = torch.cat([self._by_labels(part, effort) for part in parts])
            return nearest_of(torch.stack([points, blind], 1), x, self.norm)
        return points

    def _labelled(self, points: Tensor) -> Tensor:
        return self.model.labels(points.view(-1, *self.setup.x.shape[1:]))

    @functools.cached_property
    def _pool(self) -> tuple[Tensor, tuple[Tensor, Tensor], int | None]:
        """Each row's label, the points to start from, and the queries that a cap leaves a row."""
        labels, cap, count = self._labelled(self.x), self.max_queries, len(self.x)
        starts = self.starts[: cap and cap * count // 4]
        pool = starting_pool(self._labelled, self.x, labels, starts, self.box)
        if cap is None or not isinstance(self.model, Oracle):
            return labels, pool, None
        # Some are kept back, for the labels of x and its witness in the result.
        kept = 3 if self.model is self.setup.model else 4 + len(STRETCHES)
        return labels, pool, cap - math.ceil(sum(self.model.calls) / count) - kept

    def _by_labels(self, rows: Tensor, effort: str) -> Tensor:
        labels, pool, left = self._pool
        self.is_suspect[rows] = True  # labels give no sign either way
        return nearest_by_labels(
            self._labelled,
            self.x[rows],
            labels[rows],
            pool,
            box=self.box,
            norm=self.norm,
            queries=left or QUERIES.get(effort, _ROUGH_QUERIES),
            generator=self.generator,
            free=self.model.free,
            snapped=self.setup.snapped,
        )
