"""Class stability as an interval: a certified and a witnessed bound for every sample."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stablib.engine.attacks.distance import BoundaryDistance, result_of, searched_result
from stablib.engine.attacks.witnesses import Witnesses
from stablib.engine.certificates.radius import Radii, check_method
from stablib.engine.network.classifier import margins
from stablib.engine.network.inputs import Box, box_in_words, gathered
from stablib.engine.network.isolation import isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.schedule import Schedule, in_turn, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees

_CLOSED = 1.002  # a bracket this tight gets no more of a limited time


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
        box: the limits within which the distances were measured; None for all of space.
    """

    samples: pd.DataFrame
    points: Tensor
    methods: tuple[str, ...] = ()
    reason: str | None = None
    search: BoundaryDistance | None = None
    note: str | None = None
    box: Box = None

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
    def accuracy(self) -> float | None:
        """The share of correct predictions; None without labels."""
        return float(self.samples["correct"].mean()) if "correct" in self.samples else None

    @property
    def not_found(self) -> int:
        return int((~self.samples["found"]).sum())

    @property
    def doubts(self) -> tuple[str, ...]:
        """Reasons to think that `upper` is loose."""
        return self.search.doubts if self.search else ()

    @property
    def cut_short(self) -> str | None:
        """What `seconds` or Ctrl-C left undone; None if nothing."""
        return self.search.cut_short if self.search else None

    @property
    def moves(self) -> pd.DataFrame | None:
        """For rows of features, how far each feature of each witness moved."""
        return self.search.moves if self.search else None

    @property
    def features(self) -> pd.Series | None:
        """For rows of features, each one's mean share of a squared move; the largest first."""
        return self.search.features if self.search and self.moves is not None else None

    @property
    def held(self) -> dict[Any, str]:
        """The columns that stayed still unasked, each with the reason."""
        return self.search.held if self.search else {}

    @property
    def witnesses(self) -> pd.DataFrame | None:
        """For a DataFrame, the witnesses that were found, as rows with its index and columns."""
        return self.search.witnesses if self.search else None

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
            f"{self.upper:.4g} ± {self.upper_stderr:.2g}] from {len(self.samples)} samples, "
            f"{box_in_words(self.box)}"
        )
        text += "" if self.accuracy is None else f"; accuracy {self.accuracy:.1%}"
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
    seconds: float | None = None,
    scale: Any = None,
) -> Stability:
    """Bracket the distance from each row of x to the boundary of its predicted class.

    Args:
        y: true labels, by default those of a Dataset or DataLoader. They only mark which
            predictions are correct.
        seconds: the time to take. Every row first gets a cheap witness and a cheap certificate,
            and the rest goes where the bracket is widest. Ctrl-C also returns the bracket so far.
        method: as in `certified_radius`. The other arguments are as in `boundary_distance`.
    """
    with scheduled(seconds, keeps_partial=True) as schedule:
        x, y = gathered(x, y)
        setup = set_up(model, x, box, threshold, scale)
        predicted, margin = setup.predictions(setup.x), _margins(setup)
        truth = None if y is None else setup.true_labels(y)
        reason, note, exact, methods = None, None, None, tuple[str, ...]()
        if has_trees(setup):
            check_method(method)
            try:
                if max_queries is not None:
                    raise UnsupportedModel("max_queries asks for a search by labels; leave it out")
                exact = solved(setup, norm, schedule, effort)
            except UnsupportedModel as refusal:
                reason = str(refusal)
        if exact:
            lower, points, methods = exact.lower, exact.points, ("milp",)
            attack = result_of(setup, exact.upper, points, schedule, exact.is_finished)
        else:
            above = Witnesses(setup, norm, effort, max_queries=max_queries, starts=starts)
            below = Radii.of(setup, method, norm)
            if seconds is None:
                schedule.run(in_turn(above.steps(), below.steps()))
            else:
                _narrow_to_deadline(above, below, schedule)
            distance, points = above.found()
            attack = searched_result(above, distance, points, schedule)
            lower, methods, note = below.largest, tuple(below.by_method), below.note
            reason = reason or (str(below.refusal) if below.refusal else None)
        found = attack.found.cpu().numpy()
        beyond = pd.Series(predicted)
        if found.any():
            beyond[found] = setup.predictions(points[attack.found].to(setup.x))
    upper = attack.distance.double()
    if (lower > upper).any():
        reason = (
            "the model changes a label within the radius that its weights certify, as rounding "
            "in its own precision can; measure model.double()"
        )
    if reason:
        lower, methods, note = torch.zeros_like(upper), (), None
    columns = {"lower": lower.cpu().numpy(), "upper": upper.cpu().numpy(), "found": found}
    columns |= {"predicted": predicted, "boundary_class": beyond.where(found, -1)}
    columns |= {"margin": margin}
    columns |= {} if truth is None else {"label": truth, "correct": predicted == truth}
    return Stability(
        pd.DataFrame(columns), attack.points, methods, reason, attack, note, attack.box
    )


def _narrow_to_deadline(above: Witnesses, below: Radii, schedule: Schedule) -> None:
    def widths() -> Tensor:
        is_open = above.distance > _CLOSED * below.largest
        return (above.distance - below.largest).where(is_open, 0)

    below.prove_cheaply()
    steps = in_turn(above.timed_steps(), below.timed_steps())
    # The certificates go first in spare time, since most of a bracket's slack is theirs.
    schedule.run_to_deadline(steps, in_turn(below.spare_steps(), above.spare_steps()), widths)


def _margins(setup: Setup) -> Any:
    if setup.network is None:
        return math.nan
    return margins(*setup.network.scores_and_labels(setup.x)).double().cpu().numpy()


def standard_error(values: Iterable[float]) -> float:
    array = np.asarray(values, dtype=float)
    if len(array) < 2 or not np.isfinite(array).all():
        return math.inf
    return float(array.std(ddof=1) / math.sqrt(len(array)))
