"""A model and its samples, made ready for a proof."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.engine.certificates.core.backward import Points
from stablib.engine.certificates.core.generators import Generators, first_generators, live_widths
from stablib.engine.certificates.lipschitz import CHEAPEST, pair_constants
from stablib.engine.network.classifier import Classifier
from stablib.engine.network.graph import Graph, lowered
from stablib.engine.network.inputs import Box, batch_size, batches, flat_box
from stablib.engine.network.layers import Scale, Units
from stablib.engine.network.memory import most_values
from stablib.engine.network.tracing import UnsupportedModel

# In a batch. Small networks gain from batches, and large ones do not.
_BACKWARD_VALUES, _BALL_VALUES = 2**16, 2**20
# A GPU takes as many rows as fit. A row comes to hold so many times the values that it starts with.
_BACKWARD_GROWTH, _BALL_GROWTH = 512, 8


@dataclass(frozen=True)
class Proof:
    """What is to be proven: that each row keeps its label. All is float64, and the box is flat."""

    graph: Graph
    x: Tensor
    labels: Tensor
    box: Box
    gaps: Tensor  # the label's score less each score; infinite for the label itself
    stray: float  # how far a half-precision model's gaps were seen to stray from these
    units: Tensor | None = None  # of the features, in which every move is then measured

    @staticmethod
    def of(
        classifier: Classifier,
        x: Tensor,
        box: Box,
        labels: Tensor | None = None,
        units: Tensor | None = None,
    ) -> "Proof":
        """Set it up for these labels, or else the predicted ones."""
        graph, box = classifier.sided(classifier.graph(x)), flat_box(box, x)
        rounded, predicted = classifier.scores_and_labels(x)
        labels, precision = predicted if labels is None else labels, torch.finfo(classifier.dtype)
        scores = torch.cat([graph(x[i].double()) for i in batches(x, 2**17)])
        gaps = (scores.gather(1, labels[:, None]) - scores).scatter_(1, labels[:, None], math.inf)
        stray = 0.0
        if precision.bits <= 16:  # twice, since a gap is a difference of two scores
            stray = 2 * float((rounded - scores).abs().max() + precision.eps * scores.abs().max())
        return Proof(graph, x.double(), labels, box, gaps, stray, units)

    @functools.cached_property
    def lowered(self) -> Graph:
        return self._in_units(lowered(self.graph), Units)

    @functools.cached_property
    def first(self) -> Generators:
        return first_generators(self.points(slice(1)))

    def _in_units(self, graph: Graph, kind: type[Scale]) -> Graph:
        if self.units is None:
            return graph
        return graph.starting_with(kind(self.units, 0 * self.units, tuple(self.units.shape)))

    def points(self, rows: Tensor | slice) -> Points:
        return Points.of(self.lowered, self.x[rows], self.labels[rows], self.box, self.stray)

    @functools.cached_property
    def backward_size(self) -> int:
        values = sum(shape.numel() for shape in self.points(slice(1)).shapes)
        return self._rows_at_once(values, _BACKWARD_VALUES, _BACKWARD_GROWTH)

    @functools.cached_property
    def ball_size(self) -> int:
        """The most rows in a batch for the ellipsoid."""
        one = self.points(slice(1))
        widths = live_widths(one.graph, one.shapes)[next(one.activations())[0] - 1 :]
        values = min(self.x[0].numel(), widths[0]) * max(widths)
        return self._rows_at_once(values, _BALL_VALUES, _BALL_GROWTH)

    def _rows_at_once(self, per_row: int, on_a_cpu: int, growth: int) -> int:
        if self.x.is_cuda:
            return max(1, int(most_values(self.x) / (growth * per_row)))
        return batch_size(self.x, on_a_cpu, per_row)

    def constants(self, method: str, norm: str) -> Tensor:
        """Return a global Lipschitz constant of each gap, (rows, classes)."""
        graph = self._in_units(self.graph, Scale)
        try:
            return pair_constants(graph, method, self.labels) * self.ball_around(norm)
        except UnsupportedModel:
            if method != CHEAPEST:  # which may leave float64's range where a finer bound does not
                raise
            return torch.full_like(self.gaps, math.inf)

    def ball_around(self, norm: str) -> float:
        """Return the l2 radius of the smallest ball that holds the unit ball of the norm."""
        features = self.x[0].numel() if self.units is None else int(self.units.count_nonzero())
        return math.sqrt(features) if norm == "linf" else 1.0
