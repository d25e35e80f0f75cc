"""A call's model, rows, box and units, checked against each other."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stablib.engine.network.classifier import Classifier, prepare
from stablib.engine.network.columns import Table, table_of
from stablib.engine.network.estimators import network_of
from stablib.engine.network.inputs import (
    Box,
    BoxOrAuto,
    assumed_box,
    checked_box,
    checked_inputs,
    checked_labels,
    clipped,
    gathered,
)
from stablib.engine.network.oracle import Oracle, prepare_function
from stablib.engine.network.units import InUnits, checked_units

# A witness from other coordinates, or from a copy, is taken this far until the model agrees.
STRETCHES = (1, 1 + 1e-9, 1 + 1e-5, 1 + 1e-2)
_LEANS = (-0.499, 0, 0.499)  # which round a move towards the row, to the nearest, and away
_DOUBLINGS, _HALVINGS = 12, 36  # of a move, in search of the boundary along it


@dataclass(frozen=True)
class Setup:
    """What is measured.

    Attributes:
        model: the caller's own, which has the last word on every label.
        network: the same, or a copy of an estimator, where its inside can be read.
        units: float64, in the shape of a sample; None for the features' own.
        columns: the names of a DataFrame's features.
        table: the caller's rows, if some columns are not continuous. For a function, x, the box
            and the units then have further values after the columns, which never move.
        given_box: the box without those.
        index: of a DataFrame's rows.
    """

    model: Classifier | Oracle
    x: Tensor
    box: Box
    network: Classifier | None = None
    units: Tensor | None = None
    columns: tuple[Any, ...] | None = None
    table: Table | None = None
    given_box: Box = None
    index: pd.Index | None = None

    @property
    def classifier(self) -> Classifier:
        if self.network is None:
            raise TypeError(
                "the model must be a torch.nn.Module, or one of scikit-learn's linear models or "
                "MLPs. Trees also have radii and robust errors. Only boundary_distance, "
                "measure_stability and measure_robustness take other functions."
            )
        return self.network

    def class_numbers(self, y: Any) -> Tensor:
        """Return the true labels as places among the network's scores."""
        if isinstance(self.model, Oracle) and self.model.names is not None and y is not None:
            names, y = self.model.names.tolist(), self.model.true_labels(self.x, y).tolist()
            if unknown := [label for label in dict.fromkeys(y) if label not in names]:
                raise ValueError(
                    f"y holds {unknown[:10]}, but the estimator's classes are {names}. Pass labels "
                    "as it was fitted on them, and leave out the rows of classes that it never saw."
                )
            return checked_labels([names.index(label) for label in y], self.x, len(names))
        return checked_labels(y, self.x, self.classifier.classes)

    def predictions(self, x: Tensor) -> np.ndarray:
        """Return the caller's model's labels, as it names them."""
        if isinstance(self.model, Classifier):
            return self.model.labels(x).cpu().numpy()
        return self.model.predictions(x)

    def true_labels(self, y: Any) -> np.ndarray:
        """Check y, and return it in the terms of `predictions`."""
        if isinstance(self.model, Classifier):
            return self.class_numbers(y).cpu().numpy()
        return self.model.true_labels(self.x, y)

    @functools.cached_property
    def _divisors(self) -> Tensor:
        assert self.units is not None
        dtype = self.network.dtype if self.network else self.x.dtype
        return self.units.where(self.units > 0, 1).to(dtype)

    def in_units(self, values: Tensor) -> Tensor:
        return values if self.units is None else values / self._divisors

    @functools.cached_property
    def witness_box(self) -> Box:
        """The box, less what no row of the table could be. No certificate may rest on it."""
        if not (self.table and self.table.is_whole.any()):
            return self.box
        far = torch.full_like(self.x[0], math.inf)
        (low, high), own = (clipped(end, self.box) for end in (-far, far)), slice(self.table.width)
        least, most, is_whole = (
            t.to(far.device) for t in (*self.table.limits(), self.table.is_whole)
        )
        low[own] = low[own].maximum(least).ceil().where(is_whole, low[own])
        high[own] = high[own].minimum(most).floor().where(is_whole, high[own])
        return low, high

    @functools.cached_property
    def searched(self) -> "Setup":
        """The same in coordinates where every unit is 1, which is what an attack is given."""
        if self.units is None:
            return self
        units, free = self._divisors, None if self.units.all() else (self.units > 0).flatten()
        network = self.network and replace(
            self.network, model=InUnits(self.network.model, units), free=free
        )
        model: Any = network
        if isinstance(self.model, Oracle):
            model = replace(self.model, units=units, free=free)
        zero, box = self.x.new_zeros(()), self.witness_box
        box = box and (self.in_units(zero + box[0]), self.in_units(zero + box[1]))
        return Setup(model, self.in_units(self.x), box, network)

    def moved_as(self, points: Tensor, stretch: float = 1) -> Tensor:
        """Turn points of `searched` into the caller's coordinates. Unmoved features stay exact."""
        moves = (points - self.searched.x) * (1 if self.units is None else self._divisors)
        return self._possible(self.x + stretch * moves)

    def _possible(self, points: Tensor) -> Tensor:
        """Return the nearest point to each that its row could become."""
        points = clipped(points, self.witness_box)
        if self.table is None:
            return points
        own, is_missing = slice(self.table.width), self.table.is_missing.to(points.device)
        points = self.table.snapped(points)
        points[:, own] = self.x[:, own].where(is_missing, points[:, own])
        return points

    def snapped(self, points: Tensor) -> Tensor:
        """Round points of `searched` to values that the columns can hold."""
        if self.table is None:
            return points
        return self.table.snapped(points * self._divisors) / self._divisors

    def across_gaps(self, points: Tensor, norm: float) -> Tensor:
        """Turn the network's witnesses in `searched` into possible rows, as near as it can."""
        assert self.table
        labels, moves = self.classifier.labels(self.x), (points - self.searched.x).nan_to_num(0)
        moves, is_whole = moves * self._divisors, torch.zeros_like(self.x[0], dtype=torch.bool)
        is_whole[: self.table.width] = self.table.is_whole

        def first_across(start: Tensor, step: Tensor) -> Tensor:
            def is_across(share: Tensor) -> Tensor:
                tried = self._possible(start + share * step)
                return (self.classifier.labels(tried) != labels)[:, None]

            share = _least_share(is_across, torch.ones_like(self.x[:, :1]))
            return self._possible(start + share * step)

        found = []
        for lean in _LEANS:
            start = self.x + lean * moves.sign() * is_whole
            found.append(first_across(start, moves))
            # With the whole numbers settled, the other columns make up the difference.
            for rounded in (found[-1].where(found[-1].isfinite(), self.x), start + moves):
                found.append(first_across(rounded.where(is_whole, self.x), moves * ~is_whole))
        options = self.in_units(torch.stack(found))
        lengths = (options - self.searched.x).norm(norm, dim=2).nan_to_num(math.inf)
        return options[lengths.argmin(0), torch.arange(len(self.x))]

    def with_rest(self, rows: Any) -> Tensor:
        """Return other rows of the table in the form of x, with the first row's fixed values."""
        assert self.table
        own = pd.DataFrame(rows).iloc[:, ~self.table.is_held.numpy()]
        values = torch.tensor(own.to_numpy(float, na_value=math.nan)).to(self.x)
        points, free = self.x[:1].repeat(len(own), 1), (~self.table.is_held).nonzero()[:, 0]
        points[:, free] = values.where(~values.isnan(), points[:, free])
        return points

    def shown(self, points: Tensor) -> Tensor:
        """Return points in the caller's columns alone, with NaN where the rows have no number."""
        if self.table is None:
            return points
        return points[:, : self.table.width] + 0 * self.table.values.to(points)

    def confirmed(self, points: Tensor) -> Tensor:
        """Do the same for witnesses, and have the caller's model confirm each, or else give NaN."""
        best, labels = torch.full_like(points, torch.nan), self.model.labels(self.x)
        rows = points.flatten(1).isfinite().all(1).nonzero()[:, 0]
        for stretch in STRETCHES:
            if len(rows):
                tried = self.moved_as(points, stretch)[rows]
                is_across = self.model.labels(tried) != labels[rows]
                best[rows[is_across]], rows = tried[is_across], rows[~is_across]
        return best


def _least_share(holds: Callable[[Tensor], Tensor], high: Tensor) -> Tensor:
    """Bisect for the least multiple of a move at which something holds; NaN if none is found."""
    for _ in range(_DOUBLINGS):
        high = high.where(holds(high), 2 * high)
    low, is_found = 0 * high, holds(high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_met = holds(middle)
        low, high = low.where(is_met, middle), middle.where(is_met, high)
    return high.where(is_found, math.nan)


def set_up(model: Any, x: Any, box: BoxOrAuto, threshold: float | None, scale: Any = None) -> Setup:
    """Check a call's arguments. The model is a module, an estimator, or a function of batches."""
    x = gathered(x)[0]
    columns = tuple(x.columns) if isinstance(x, pd.DataFrame) else None
    index = x.index if columns else None
    model = model if callable(model) else getattr(model, "predict", model)
    given = None if isinstance(box, str) and box == "auto" else cast(Box, box)
    if table := table_of(model, x, scale):
        return replace(_set_up_table(model, table, box, threshold, scale, columns), index=index)
    if columns and (x.dtypes.nunique() > 1 or not isinstance(x.dtypes.iloc[0], np.dtype)):
        x = x.astype(float)
    subject: Classifier | Oracle
    if isinstance(model, nn.Module):
        subject, x = prepare(model, x, given, threshold)
        network: Classifier | None = subject
    else:
        subject, x = prepare_function(model, x, given, threshold, columns)
        network, x = _copy_of(subject, x, columns, threshold)
    units = checked_units(scale, x, columns)
    if units is not None and units.eq(1).all():  # the features' own, which need no conversion
        units = None
    limits = checked_box(given if given is box else assumed_box(x), x)
    return Setup(subject, x, limits, network, units, columns, given_box=limits, index=index)


def _set_up_table(
    model: Any, table: Table, box: Any, threshold: float | None, scale: Any, columns: Any
) -> Setup:
    if isinstance(box, str) and box == "auto":
        box = assumed_box(table.filled(None)[:, ~table.is_held])
    x = checked_inputs(table.filled(box), box)
    units = checked_units(scale, table.values, columns, table.is_held)
    assert units is not None
    if isinstance(model, nn.Module):
        module, x = prepare(model, table.values, box, threshold)
        box = checked_box(box, x)
        return Setup(module, x, box, module, units.to(x.device), columns, table, box)
    given = box = checked_box(box, x)
    try:
        oracle, x = prepare_function(model, table.numbered(x), None, threshold, columns, table)
    except ValueError as error:
        if "NaN" not in str(error) or not len(gaps := table.is_missing.nonzero()):
            raise
        raise ValueError(
            f"row {int(gaps[0, 0])} of x holds NaN, which this model does not take. Drop or repair "
            "that row, or put an imputer into the pipeline."
        ) from error
    network, x = _copy_of(oracle, x, tuple(table.rows), threshold)
    own, rest = x[0, : table.width], x[:, table.width :]
    if box:
        ends = zip(box, rest.aminmax(dim=0), strict=True)
        low, high = (torch.cat([limit + 0 * own, end]) for limit, end in ends)
        box = low, high
    units = torch.cat([units, 0 * rest[0]])
    return Setup(replace(oracle, shape=x.shape[1:]), x, box, network, units, columns, table, given)


def _copy_of(
    oracle: Oracle, x: Tensor, columns: Any, threshold: float | None
) -> tuple[Classifier | None, Tensor]:
    """Return an estimator as a network, and x as that takes it, if the two agree on x."""
    if threshold is not None or x.ndim != 2 or oracle.names is None:
        return None, x
    copy = network_of(oracle, x.double().numpy(), columns or range(x.shape[1]))
    with suppress(ValueError):  # its weights are not finite
        if copy:
            network, rows = prepare(*copy)
            head = rows[:256, : x.shape[1]]
            own = network.labels(rows[:256]).numpy()
            is_named = oracle.outputs(head).ndim == 1 and oracle.threshold is None
            if np.array_equal(oracle.classes(head), oracle.names[own] if is_named else own):
                return network, rows
    return None, x
