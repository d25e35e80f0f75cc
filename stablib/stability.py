"""Class stability as an interval: a certified and a witnessed bound for every sample."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stablib.attacks.distance import BoundaryDistance, examined, witnesses
from stablib.bounds.result import standard_error
from stablib.certificates.proof import Proof
from stablib.certificates.radius import Certified, certify, check_method
from stablib.network.classifier import Classifier, margins
from stablib.network.inputs import Box, checked_labels, gathered
from stablib.network.isolation import isolated
from stablib.network.oracle import Oracle
from stablib.network.tracing import UnsupportedModel


@dataclass(frozen=True)
class Stability:
    """The mean distance to the boundary over these samples lies in [lower, upper].

    Attributes:
        samples: a row per input, with `lower`, `upper`, `found`, `predicted`, `boundary_class`
            (-1 where not found) and `margin`; given labels, also `label` and `correct`.
        points: the witnesses of `upper`, NaN where not found.
        methods: the certificates that were tried.
        reason: why there is no certificate, and so a lower bound of 0; None if there is one.
        search: the result of `boundary_distance`, with its check and its doubts.
        note: where a cheaper certificate stood in for the best one, and why.
    """

    samples: pd.DataFrame
    points: Tensor
    methods: tuple[str, ...] = ()
    reason: str | None = None
    search: BoundaryDistance | None = None
    note: str | None = None

    @property
    def lower(self) -> float:
        return float(self.samples["lower"].mean())

    @property
    def upper(self) -> float:
        """Infinite if any search failed, since a failed attack bounds nothing."""
        return float(self.samples["upper"].mean())

    @property
    def lower_stderr(self) -> float:
        return standard_error(self.samples["lower"])

    @property
    def upper_stderr(self) -> float:
        return standard_error(self.samples["upper"])

    @property
    def not_found(self) -> int:
        return int((~self.samples["found"]).sum())

    @property
    def doubts(self) -> tuple[str, ...]:
        """Reasons to think that `upper` is loose."""
        return self.search.doubts if self.search else ()

    def interval(self, standard_errors: float = 1.96) -> tuple[float, float]:
        """Widen the bracket by sampling error, by default to about 95% for the population."""
        below, above = (standard_errors * e for e in (self.lower_stderr, self.upper_stderr))
        return max(0.0, self.lower - below), self.upper + above

    def accuracy_curves(self, radii: Iterable[float]) -> pd.DataFrame:
        """Certified and attacked accuracy, between which the robust accuracy lies.

        Without labels, these are the shares of predictions that stay unchanged.
        """
        correct = self.samples.get("correct", True)
        lower, upper = self.samples["lower"], self.samples["upper"]
        rows = [(r, (correct & (lower >= r)).mean(), (correct & (upper > r)).mean()) for r in radii]
        return pd.DataFrame(rows, columns=["radius", "certified", "attacked"])

    def __repr__(self) -> str:
        text = (
            f"S(f) in [{self.lower:.4g} ± {self.lower_stderr:.2g}, "
            f"{self.upper:.4g} ± {self.upper_stderr:.2g}] from {len(self.samples)} samples"
        )
        text += self.search.remarks if self.search else ""
        text += f"; no boundary point found for {self.not_found}" if self.not_found else ""
        text += f"; {self.note}" if self.note else ""
        return text + (f"; not certified: {self.reason}" if self.reason else "")


@isolated
def measure_stability(
    model: nn.Module | Callable[..., Any],
    x: Any,
    y: Any = None,
    *,
    box: Box = None,
    effort: str = "default",
    method: str = "auto",
    norm: str = "l2",
    threshold: float | None = None,
    max_queries: int | None = None,
    starts: Any = None,
) -> Stability:
    """Bracket the distance from each row of x to the boundary of its predicted class.

    Args:
        y: true labels, by default those of a Dataset or DataLoader. They only mark which
            predictions are correct.
        method: as in `certified_radius`. The other arguments are as in `boundary_distance`.
    """
    check_method(method)
    x, y = gathered(x, y)
    subject, x = examined(model, x, box, threshold)
    truth = None if y is None else _true_labels(subject, x, y)
    attack = witnesses(subject, x, box, norm, effort, max_queries=max_queries, starts=starts)
    upper = attack.distance.double()
    try:
        proven = _certificates(subject, x, method, norm, box)
        lower, reason = torch.stack(list(proven.radii.values())).amax(0), None
        if (lower > upper).any():
            raise UnsupportedModel(
                "the model changes a label within the radius that its weights certify, as rounding "
                "in its own precision can; measure model.double()"
            )
    except UnsupportedModel as refusal:
        proven, lower, reason = Certified({}), torch.zeros_like(upper), str(refusal)
    found = attack.found.cpu().numpy()
    predicted, margin = _predictions(subject, x)
    beyond = _predictions(subject, torch.where(attack.points.isnan(), x, attack.points))[0]
    columns = {"lower": lower.cpu().numpy(), "upper": upper.cpu().numpy(), "found": found}
    columns |= {"predicted": predicted, "boundary_class": pd.Series(beyond).where(found, -1)}
    columns |= {"margin": margin}
    columns |= {} if truth is None else {"label": truth, "correct": predicted == truth}
    return Stability(
        pd.DataFrame(columns), attack.points, tuple(proven.radii), reason, attack, proven.note
    )


def _certificates(
    subject: Classifier | Oracle, x: Tensor, method: str, norm: str, box: Box
) -> Certified:
    if isinstance(subject, Oracle):
        raise UnsupportedModel("the inside of a function cannot be read, as a module's can")
    return certify(Proof.of(subject, x, box), None if method == "auto" else [method], norm)


def _predictions(subject: Classifier | Oracle, x: Tensor) -> tuple[np.ndarray, Any]:
    """Return the labels, and their leads in score."""
    if isinstance(subject, Oracle):
        return subject.classes(x), math.nan
    scores, labels = subject.scores_and_labels(x)
    return labels.cpu().numpy(), margins(scores, labels).double().cpu().numpy()


def _true_labels(subject: Classifier | Oracle, x: Tensor, y: Any) -> np.ndarray:
    if isinstance(subject, Classifier):
        return checked_labels(y, x, subject.classes).cpu().numpy()
    return subject.true_labels(x, y)
