"""A model and its samples, made ready for a proof."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stablib.certificates.core.backward import Points
from stablib.certificates.lipschitz import pair_constants
from stablib.network.classifier import Classifier
from stablib.network.graph import Graph, lowered
from stablib.network.inputs import Box, batches, flat_box


@dataclass(frozen=True)
class Proof:
    """What is to be proven: that each row keeps its label. All is float64, and the box is flat."""

    graph: Graph
    x: Tensor
    labels: Tensor
    box: Box
    gaps: Tensor  # the label's score less each score; infinite for the label itself
    stray: float  # how far a half-precision model's gaps were seen to stray from these

    @staticmethod
    def of(classifier: Classifier, x: Tensor, box: Box, labels: Tensor | None = None) -> "Proof":
        """Set it up for these labels, or else the predicted ones."""
        graph, box = classifier.sided(classifier.graph(x)), flat_box(box, x)
        rounded, predicted = classifier.scores_and_labels(x)
        labels, precision = predicted if labels is None else labels, torch.finfo(classifier.dtype)
        scores = torch.cat([graph(x[i].double()) for i in batches(x, 2**17)])
        gaps = (scores.gather(1, labels[:, None]) - scores).scatter_(1, labels[:, None], math.inf)
        stray = 0.0
        if precision.bits <= 16:  # twice, since a gap is a difference of two scores
            stray = 2 * float((rounded - scores).abs().max() + precision.eps * scores.abs().max())
        return Proof(graph, x.double(), labels, box, gaps, stray)

    @functools.cached_property
    def lowered(self) -> Graph:
        return lowered(self.graph)

    def points(self, rows: Tensor | slice) -> Points:
        return Points.of(self.lowered, self.x[rows], self.labels[rows], self.box, self.stray)

    def parts(self, rows: Tensor) -> list[Tensor]:
        """Cut the rows into batches for the backward bounds."""
        size = sum(shape.numel() for shape in self.points(slice(1)).shapes)
        return [rows[part] for part in batches(self.x[rows], 2**16, size)] if len(rows) else []

    def constants(self, method: str, norm: str) -> Tensor:
        """Return a global Lipschitz constant of each gap, (rows, classes)."""
        return pair_constants(self.graph, method)[self.labels] * self.ball_around(norm)

    def ball_around(self, norm: str) -> float:
        """Return the l2 radius of the smallest ball that holds the unit ball of the norm."""
        return math.sqrt(self.x[0].numel()) if norm == "linf" else 1.0
