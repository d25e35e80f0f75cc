"""A call's model, rows, box and units, checked against each other."""

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stablib.engine.network.classifier import Classifier, prepare
from stablib.engine.network.estimators import network_of
from stablib.engine.network.inputs import (
    Box,
    BoxOrAuto,
    assumed_box,
    checked_box,
    checked_labels,
    clipped,
    gathered,
)
from stablib.engine.network.oracle import Oracle, prepare_function
from stablib.engine.network.units import InUnits, checked_units

# A witness from other coordinates, or from a copy, is taken this far until the model agrees.
STRETCHES = (1, 1 + 1e-9, 1 + 1e-5, 1 + 1e-2)


@dataclass(frozen=True)
class Setup:
    """What is measured.

    Attributes:
        model: the caller's own, which has the last word on every label.
        network: the same, or a copy of an estimator, where its inside can be read.
        units: float64, in the shape of a sample; None for the features' own.
        columns: the names of a DataFrame's features.
    """

    model: Classifier | Oracle
    x: Tensor
    box: Box
    network: Classifier | None = None
    units: Tensor | None = None
    columns: tuple[Any, ...] | None = None

    @property
    def classifier(self) -> Classifier:
        if self.network is None:
            raise TypeError(
                "the model must be a torch.nn.Module, or one of scikit-learn's linear models or "
                "MLPs. Only boundary_distance and measure_stability take other functions."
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
            y = [names.index(label) for label in y]
        return checked_labels(y, self.x, self.classifier.classes)

    @functools.cached_property
    def _divisors(self) -> Tensor:
        assert self.units is not None
        dtype = self.network.dtype if self.network else self.x.dtype
        return self.units.where(self.units > 0, 1).to(dtype)

    def in_units(self, values: Tensor) -> Tensor:
        return values if self.units is None else values / self._divisors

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
        zero = self.x.new_zeros(())
        box = self.box and (self.in_units(zero + self.box[0]), self.in_units(zero + self.box[1]))
        return Setup(model, self.in_units(self.x), box, network)

    def moved_as(self, points: Tensor, stretch: float = 1) -> Tensor:
        """Turn points of `searched` into the caller's coordinates. Unmoved features stay exact."""
        moves = (points - self.searched.x) * (1 if self.units is None else self._divisors)
        return clipped(self.x + stretch * moves, self.box)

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


def set_up(model: Any, x: Any, box: BoxOrAuto, threshold: float | None, scale: Any = None) -> Setup:
    """Check a call's arguments. The model is a module, an estimator, or a function of batches."""
    x = gathered(x)[0]
    columns = tuple(x.columns) if isinstance(x, pd.DataFrame) else None
    if columns and (text := list(x.select_dtypes(exclude=["number", "bool"]))):
        raise ValueError(
            f"the columns {text} of x hold no numbers, so no distance is defined. Encode them, "
            "and give them the unit 0 in scale to hold them still."
        )
    if columns and (x.dtypes.nunique() > 1 or not isinstance(x.dtypes.iloc[0], np.dtype)):
        x = x.astype(float)
    subject: Classifier | Oracle
    given = None if isinstance(box, str) and box == "auto" else cast(Box, box)
    if isinstance(model, nn.Module):
        subject, x = prepare(model, x, given, threshold)
        network: Classifier | None = subject
    else:
        function = model if callable(model) else getattr(model, "predict", model)
        subject, x = prepare_function(function, x, given, threshold, columns)
        network = None if threshold is not None else _copy_of(subject, x)
        x = x.double() if network else x
    units = checked_units(scale, x, columns)
    if units is not None and units.eq(1).all():  # the features' own, which need no conversion
        units = None
    limits = checked_box(given if given is box else assumed_box(x), x)
    return Setup(subject, x, limits, network, units, columns)


def _copy_of(oracle: Oracle, x: Tensor) -> Classifier | None:
    """Return an estimator as a network, if it is of a known kind and the two agree on x."""
    module = network_of(oracle.function, x[0].numel(), oracle.as_batch) if x.ndim == 2 else None
    with suppress(ValueError):  # its weights are not finite
        if module and oracle.names is not None:
            network, rows = prepare(module, x.double())
            said = oracle.outputs(rows[:256])
            own = network.labels(rows[:256]).numpy()
            is_named = said.ndim == 1 and oracle.threshold is None
            if np.array_equal(oracle.classes(rows[:256]), oracle.names[own] if is_named else own):
                return network
    return None
