"""An upper bound on the distance to the decision boundary, witnessed by a point beyond it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stablib.attacks.descent import Search
from stablib.attacks.efforts import EFFORTS, GENERAL_DEFAULT
from stablib.attacks.projection import check_norm, distances, nearest_of
from stablib.attacks.queries import LEAST_QUERIES, QUERIES, Labels, nearest_by_labels, starting_pool
from stablib.moved import formerly
from stablib.network.classifier import Classifier, prepare
from stablib.network.gradients import Gradients, gradient_doubts, gradients_for
from stablib.network.inputs import Box, batches, checked_inputs, flat_box
from stablib.network.isolation import isolated
from stablib.network.oracle import Oracle, prepare_function
from stablib.resuming import in_parts

DOUBTFUL = 0.03  # a thorough search that comes this much nearer casts doubt on the rest
FEW_FEATURES = 512  # up to here, labels often lead nearer to a step than its surrogate does
# A check takes some twenty times a row's search, so these keep it near a tenth of a large call.
_LEAST_CHECKED, _MOST_CHECKED, _ROWS_FOR_A_CHECK = 2, 8, 250
Searcher = Callable[[Tensor, str], Tensor]  # from row numbers and an effort, to flat points


@dataclass(frozen=True)
class BoundaryDistance:
    """Per row: the `distance` to `points`, which has another label where `found` is true.

    Where nothing was found the distance is infinite and the point is NaN.

    Attributes:
        checked: how many rows were searched again at high effort.
        nearer: the mean share of their distance that this took off; NaN if none were.
        doubts: reasons to think that the distances are too large.
    """

    distance: Tensor
    points: Tensor
    found: Tensor
    checked: int = 0
    nearer: float = math.nan
    doubts: tuple[str, ...] = ()

    @property
    def remarks(self) -> str:
        """The check and the doubts, as the end of a sentence."""
        doubts = "".join(f"; doubt: {each}" for each in self.doubts)
        if not self.checked:
            return doubts
        return f"; high effort came {self.nearer:.1%} nearer on {self.checked} of them{doubts}"

    def __repr__(self) -> str:
        found, mean = int(self.found.sum()), float(self.distance[self.found].mean())
        bound = f"Mean distance ≤ {mean:.4g}" if found else "A boundary point was found"
        return f"{bound} on {found} of {len(self.found)} samples{self.remarks}"


@isolated
def boundary_distance(
    model: nn.Module | Callable[..., Any],
    x: Any,
    *,
    box: Box = None,
    effort: str = "default",
    seed: int = 0,
    norm: str = "l2",
    threshold: float | None = None,
    max_queries: int | None = None,
    starts: Any = None,
) -> BoundaryDistance:
    """Search for the nearest point to each row of x that the model labels differently.

    Args:
        model: a module, or a function from a NumPy batch to scores or labels.
        x: a tensor, an array, a Dataset or a DataLoader.
        box: (low, high), as numbers or for each feature; None allows all of space.
        effort: "low", "default" or "high".
        norm: "l2" or "linf".
        threshold: a single output above it is class 1. By default 0, or ½ for a probability.
        max_queries: for a function, the most samples that it is given for each row of x.
        starts: further samples for a search without gradients to start from, besides x's own.

    Returns:
        Distances, points (in the model's float type) and a mask of successes, on x's device.
    """
    subject, rows = examined(model, x, box, threshold)
    found = witnesses(
        subject, rows, box, norm, effort, seed=seed, max_queries=max_queries, starts=starts
    )
    device = x.device if isinstance(x, Tensor) else "cpu"
    tensors = {name: getattr(found, name).to(device) for name in ("distance", "points", "found")}
    return BoundaryDistance(**vars(found) | tensors)


def examined(
    model: Any, x: Any, box: Box, threshold: float | None
) -> tuple[Classifier | Oracle, Tensor]:
    if isinstance(model, nn.Module):
        return prepare(model, x, box, threshold)
    return prepare_function(model, x, box, threshold)


@formerly(positional=True)
def witnesses(
    model: Classifier | Oracle,
    x: Tensor,
    box: Box,
    norm: str,
    effort: str,
    *,
    seed: int = 0,
    max_queries: int | None = None,
    starts: Any = None,
    recheck: bool = True,
) -> BoundaryDistance:
    """Do the work of `boundary_distance`, for a model and rows that have been checked.

    Without `recheck`, no row is searched again at high effort.
    """
    check_norm(norm)
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    if max_queries is not None and (isinstance(model, Classifier) or max_queries < LEAST_QUERIES):
        raise ValueError(
            f"max_queries must be at least {LEAST_QUERIES} for each row, and is for a function of "
            "NumPy batches. The cost of a module is set by effort."
        )
    starts = x[:0] if starts is None else checked_inputs(starts, box).to(x)
    if starts.shape[1:] != x.shape[1:]:
        raise ValueError(f"starts must have samples of x's shape, {tuple(x.shape[1:])}")
    task = _Task(x.flatten(1), starts.flatten(1), flat_box(box, x), norm, _seeded(x, seed))
    if isinstance(model, Oracle):
        search, doubts = task.by_labels(model.labels, max_queries, model.calls), []
    else:
        gradients = gradients_for(model, x)
        search, doubts = (
            task.by_gradients(model, gradients, x.shape[1:]),
            gradient_doubts(gradients, x),
        )
    rows = torch.arange(len(x), device=x.device)
    points, checked, nearer = search(rows, effort), rows[:0], math.nan
    if recheck and effort != "high" and max_queries is None:
        count = min(len(x), _MOST_CHECKED, _LEAST_CHECKED + len(x) // _ROWS_FOR_A_CHECK)
        checked = rows[(2 * rows[:count] + 1) * len(x) // (2 * count)]
        before, own = points[checked], task.x[checked]
        points[checked] = nearest_of(torch.stack([before, search(checked, "high")], 1), own, norm)
        ratios = distances(points[checked], own, norm) / distances(before, own, norm)
        nearer = float(1 - ratios.nan_to_num(1).mean())
    if nearer > DOUBTFUL:
        doubts.append("the search has not converged, so try effort='high'")
    distance = distances(points, task.x, norm)
    points = points.view(x.shape).to(model.dtype if isinstance(model, Classifier) else x.dtype)
    return BoundaryDistance(distance, points, distance.isfinite(), len(checked), nearer, (*doubts,))


@dataclass(frozen=True)
class _Task:
    x: Tensor
    starts: Tensor
    box: Box
    norm: str
    generator: torch.Generator

    def by_gradients(self, model: Classifier, gradients: Gradients, shape: torch.Size) -> Searcher:
        def labelled(points: Tensor) -> Tensor:
            return model.labels(points.view(-1, *shape))

        others = torch.cat([self.starts[:256], self.x[:512]])
        misleading = gradients.masked or (gradients.steps and self.x.shape[1] <= FEW_FEATURES)
        blind = self.by_labels(labelled, None, []) if misleading else None

        def search(rows: Tensor, effort: str) -> Tensor:
            plan = EFFORTS[effort]
            if effort == "default" and not gradients.is_shallow_mlp:
                # Through many layers the blur adds up and can mislead, so add a sharper start.
                plan = replace(GENERAL_DEFAULT, restarts=int(gradients.is_deep))
            each = Search(model, gradients, self.box, plan, self.generator, shape, self.norm)
            x = self.x[rows]
            parts = batches(x, 2**20 // (1 + plan.restarts // 3))
            points = in_parts(
                "searching", parts, lambda i: each.nearest(x[i], others), x, self.generator
            )
            if blind:
                return nearest_of(torch.stack([points, blind(rows, effort)], 1), x, self.norm)
            return points

        return search

    def by_labels(self, labelled: Labels, cap: int | None, calls: list[int]) -> Searcher:
        """Make a search by labels. `calls` holds the sizes of the batches that count so far."""
        labels = labelled(self.x)
        starts = self.starts[: cap and cap * len(self.x) // 4]
        pool = starting_pool(labelled, self.x, labels, starts, self.box)
        # Two are kept back for measure_stability, which asks for the labels of x and its witness.
        left = cap and cap - math.ceil(sum(calls) / len(self.x)) - 2

        def search(rows: Tensor, effort: str) -> Tensor:
            x, own, queries = self.x[rows], labels[rows], left or QUERIES[effort]
            setting: dict[str, Any] = {"box": self.box, "norm": self.norm, "queries": queries}

            def nearest(i: slice) -> Tensor:
                return nearest_by_labels(
                    labelled, x[i], own[i], pool, generator=self.generator, **setting
                )

            return in_parts("searching by labels", batches(x, 2**15), nearest, x, self.generator)

        return search


def _seeded(x: Tensor, seed: int) -> torch.Generator:
    return torch.Generator(x.device).manual_seed(seed)
