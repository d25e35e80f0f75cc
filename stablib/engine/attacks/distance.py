"""An upper bound on the distance to the decision boundary, witnessed by a point beyond it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from stablib.engine.attacks.witnesses import Witnesses
from stablib.engine.network.classifier import Classifier
from stablib.engine.network.inputs import Box, box_in_words
from stablib.engine.network.isolation import isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.schedule import Schedule, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees

_NAMED_FEATURES = 3  # in a summary


@dataclass(frozen=True)
class BoundaryDistance:
    """Per row: the `distance` to `points`, which has another label where `found` is true.

    Where nothing was found the distance is infinite and the point is NaN.

    Attributes:
        checked: how many rows were searched again at high effort.
        nearer: the mean share of their distance that this took off; NaN if none were.
        doubts: reasons to think that the distances are too large.
        cut_short: what `seconds` or Ctrl-C left undone; None if nothing.
        is_unfinished: some row did not get the search at the effort that was asked for.
        moves: for rows of features, a table of each one's change, in its own units.
        units: what `scale` gave each feature; None where every unit is 1.
        box: the limits within which the search stayed; None for all of space.
        held: the columns that stayed still unasked, each with the reason.
        whole: the columns that moved by whole numbers only.
        witnesses: for a DataFrame, the points that were found, as rows with its index and columns.
    """

    distance: Tensor
    points: Tensor
    found: Tensor
    checked: int = 0
    nearer: float = math.nan
    doubts: tuple[str, ...] = ()
    cut_short: str | None = None
    is_unfinished: bool = False
    moves: pd.DataFrame | None = None
    units: Tensor | None = None
    box: Box = None
    held: dict[Any, str] = field(default_factory=dict)
    whole: tuple[Any, ...] = ()
    witnesses: pd.DataFrame | None = None

    @property
    def features(self) -> pd.Series:
        """Each feature's mean share of a squared move, counted in `units`; the largest first."""
        if self.moves is None:
            raise ValueError("only rows of features have a table of moves; use .points")
        units = 1 if self.units is None else self.units.where(self.units > 0, 1).cpu().numpy()
        squares = (self.moves / units) ** 2
        return squares.div(squares.sum(axis=1), axis=0).mean().sort_values(ascending=False)

    @property
    def remarks(self) -> str:
        """The features that moved, the check and the doubts, as the end of a sentence."""
        parts = []
        is_named = self.moves is not None and not isinstance(self.moves.columns, pd.RangeIndex)
        if is_named and self.found.any():
            most = self.features.head(_NAMED_FEATURES).items()
            parts.append("moved most: " + ", ".join(f"{k} ({share:.0%})" for k, share in most))
        if self.held:
            parts.append("held still: " + ", ".join(f"{k} ({v})" for k, v in self.held.items()))
        if self.whole:
            parts.append("in whole numbers: " + ", ".join(map(str, self.whole)))
        if self.checked:
            parts.append(f"high effort came {self.nearer:.1%} nearer on {self.checked} of them")
        parts += [f"doubt: {each}" for each in self.doubts]
        parts += [f"cut short: {self.cut_short}"] if self.cut_short else []
        return "".join(f"; {part}" for part in parts)

    def __repr__(self) -> str:
        found, mean = int(self.found.sum()), float(self.distance[self.found].mean())
        bound = f"Mean distance ≤ {mean:.4g}" if found else "A boundary point was found"
        where = box_in_words(self.box)
        return f"{bound} on {found} of {len(self.found)} samples, {where}{self.remarks}"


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
    seconds: float | None = None,
    scale: Any = None,
) -> BoundaryDistance:
    """Search for the nearest point to each row of x that the model labels differently.

    Args:
        model: a module, an estimator, or a function from a NumPy batch to scores or labels.
        x: a tensor, an array, a DataFrame, a Dataset or a DataLoader.
        box: (low, high), as numbers or for each feature; None allows all of space.
        effort: "low", "default" or "high".
        norm: "l2" or "linf".
        threshold: a single output above it is class 1. By default 0, or ½ for a probability.
        max_queries: for a function, the most samples that it is given for each row of x.
        starts: further samples for a search without gradients to start from, besides x's own.
        seconds: the time to take. Every row first gets a rough answer, and spare time goes
            beyond `effort`. Without it the result repeats exactly.
        scale: the features' units, so that a move d has the length of d / scale: numbers that fit
            a sample, a dict by column name, or "std". A feature whose unit is 0 stays where it is,
            as text, categories, truth values, dummies and missing values do unasked.
            It must be given where the features' spreads differ over tenfold, pixels aside.

    Returns:
        Distances, points (in the model's float type) and a mask of successes, on x's device.
    """
    with scheduled(seconds, keeps_partial=True) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        found = None
        if has_trees(setup) and max_queries is None:
            with suppress(UnsupportedModel):  # then they are searched as any function is
                exact = solved(setup, norm, schedule, effort)
                found = result_of(setup, exact.upper, exact.points, schedule, exact.is_finished)
        if found is None:
            upper = Witnesses(
                setup, norm, effort, seed=seed, max_queries=max_queries, starts=starts
            )
            search(upper, schedule)
            found = searched_result(upper, *upper.found(), schedule)
    device = x.device if isinstance(x, Tensor) else "cpu"
    tensors = {name: getattr(found, name).to(device) for name in ("distance", "points", "found")}
    return replace(found, **tensors)


def search(upper: Witnesses, schedule: Schedule) -> None:
    if schedule.seconds is None:
        schedule.run(upper.steps())
    else:
        schedule.run_to_deadline(upper.timed_steps(), upper.spare_steps(), upper.distance.clone)


def result_of(
    setup: Setup, distance: Tensor, points: Tensor, schedule: Schedule, is_finished: bool
) -> BoundaryDistance:
    table, is_found, moves, rows = setup.table, distance.isfinite(), None, None
    own = slice(table.width if table else None)
    if setup.x.ndim == 2:
        moves = pd.DataFrame((points - setup.x)[:, own].cpu().numpy(), columns=setup.columns)
    if table:
        rows = table.decoded(table.numbered(points[:, own].double())[is_found].cpu().numpy())
    elif setup.columns:
        rows = pd.DataFrame(points[is_found].to(setup.x).cpu().numpy(), columns=setup.columns)
    if rows is not None and setup.index is not None:
        rows.index = setup.index[is_found.cpu().numpy()]
    return BoundaryDistance(
        distance,
        setup.shown(points),
        is_found,
        cut_short=schedule.cut_short,
        is_unfinished=not is_finished,
        moves=moves,
        units=None if setup.units is None else setup.units[own],
        box=setup.given_box,
        held=table.held if table else {},
        whole=tuple(table.rows.columns[table.is_whole.numpy()]) if table else (),
        witnesses=rows,
    )


def searched_result(
    upper: Witnesses, distance: Tensor, points: Tensor, schedule: Schedule
) -> BoundaryDistance:
    found = result_of(upper.setup, distance, points, schedule, upper.is_searched)
    return replace(found, checked=upper.checked, nearer=upper.nearer, doubts=tuple(upper.doubts))


def witnesses(
    model: Classifier,
    x: Tensor,
    box: Box,
    norm: str,
    effort: str,
    *,
    seed: int = 0,
    starts: Any = None,
    recheck: bool = True,
) -> BoundaryDistance:
    """Do the work of `boundary_distance`, for a model and rows that have been checked.

    Without `recheck`, no row is searched again at high effort.
    """
    upper = Witnesses(
        Setup(model, x, box, model, given_box=box), norm, effort, seed=seed, starts=starts
    )
    with scheduled() as schedule:
        schedule.run(upper.steps(recheck))
        return searched_result(upper, *upper.found(), schedule)
