"""Class stability as an interval: a certified and a witnessed bound for every sample."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor, nn

from stablib.attacks.distance import boundary_distance
from stablib.bounds.result import standard_error
from stablib.certificates.radius import METHODS, certificates
from stablib.network.classifier import Box, checked_labels, isolated, margins, prepare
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
    """

    samples: pd.DataFrame
    points: Tensor
    methods: tuple[str, ...] = ()
    reason: str | None = None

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

    def interval(self, standard_errors: float = 1.96) -> tuple[float, float]:
        """The bracket widened by sampling error: by default about 95% for the population's S(f)."""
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
        text += f"; no boundary point found for {self.not_found}" if self.not_found else ""
        return text + (f"; not certified: {self.reason}" if self.reason else "")


@isolated
def measure_stability(
    model: nn.Module,
    x: Tensor,
    y: Tensor | None = None,
    *,
    box: Box = None,
    effort: str = "default",
    method: str = "auto",
) -> Stability:
    """Bracket the l2 distance from each row of x to the boundary of its predicted class.

    Args:
        y: true labels. They only mark which predictions are correct.
        box, effort: as in `boundary_distance`.
        method: as in `certified_radius`.
    """
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")
    classifier, inputs = prepare(model, x, box)
    labels = None if y is None else checked_labels(y, inputs, classifier.classes)
    attack = boundary_distance(model, inputs, box=box, effort=effort)
    try:
        radii = certificates(classifier, inputs, None if method == "auto" else [method])
        lower, reason = torch.stack(list(radii.values())).amax(0), None
    except UnsupportedModel as refusal:
        radii, lower, reason = {}, torch.zeros_like(attack.distance), str(refusal)
    scores, predicted = classifier.scores_and_labels(inputs)
    beyond = classifier.labels(attack.points.nan_to_num().to(inputs.dtype))
    columns = {
        "lower": lower.double(),
        "upper": attack.distance.double(),
        "found": attack.found,
        "predicted": predicted,
        "boundary_class": torch.where(attack.found, beyond, -1),
        "margin": margins(scores, predicted).double(),
    }
    if labels is not None:
        columns |= {"label": labels, "correct": predicted == labels}
    samples = pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})
    return Stability(samples, attack.points, tuple(radii), reason)
