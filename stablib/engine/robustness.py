"""The robust error as an interval: an outcome for every sample, at one radius."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from stablib.engine.attacks.breaking import Attack, Effort
from stablib.engine.attacks.distance import result_of
from stablib.engine.attacks.efforts import check_effort
from stablib.engine.attacks.projection import distances
from stablib.engine.attacks.threat import Threat
from stablib.engine.attacks.within_radius import goes_by_distance, nearest_within
from stablib.engine.certificates.error import Safety
from stablib.engine.certificates.tuning.budget import allowance
from stablib.engine.network.inputs import Box, BoxOrAuto, box_in_words, gathered
from stablib.engine.network.isolation import isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.schedule import Schedule, Step, scheduled

OUTCOMES = WRONG, BROKEN, PROVEN, UNDECIDED = "misclassified", "broken", "proven", "undecided"
_MORE_ROWS = "rows were left without the full proof, to finish in time; pass fewer, or seconds="


@dataclass(frozen=True)
class Robustness:
    """The share of these samples that are wrong somewhere within epsilon lies in [lower, upper].

    Attributes:
        samples: a row per input, with its `outcome`: "misclassified" as it is, "broken" by a point
            within epsilon, "proven" correct throughout, or "undecided". Also `label`, `predicted`,
            `broken_to` (the witness's label; -1 without one), and `tried`, which is false where no
            proof reached an undecided row.
        points: the witnesses. A misclassified row is its own, and a row without one has NaN.
        witnesses: for a DataFrame, the broken rows' witnesses, with its index and columns.
        reason: why there is no certificate; None if there is one.
        note: where the proofs were cut short to finish in about ten minutes.
        doubts: reasons to think that `lower` is loose.
        cut_short: what `seconds` or Ctrl-C left undone; None if nothing.
        is_unfinished: some row did not get the whole attack.
    """

    samples: pd.DataFrame
    points: Tensor
    epsilon: float
    norm: str
    box: Box = None
    witnesses: pd.DataFrame | None = None
    reason: str | None = None
    note: str | None = None
    doubts: tuple[str, ...] = ()
    cut_short: str | None = None
    is_unfinished: bool = False

    @property
    def counts(self) -> pd.Series:
        """The number of rows with each outcome."""
        return self.samples["outcome"].value_counts().reindex(OUTCOMES, fill_value=0)

    @property
    def lower(self) -> float:
        """The share that is misclassified or broken."""
        return float(self.samples["outcome"].isin([WRONG, BROKEN]).mean())

    @property
    def upper(self) -> float:
        """The share that is not proven."""
        return float(self.samples["outcome"].ne(PROVEN).mean())

    def __repr__(self) -> str:
        parts = [
            f"Robust error in [{self.lower:.2%}, {self.upper:.2%}] within {self.epsilon:g} in "
            f"{self.norm}, {box_in_words(self.box)}",
            ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items()),
            self.note,
            *(f"doubt: {each}" for each in self.doubts),
            self.cut_short and f"cut short: {self.cut_short}",
            self.reason and f"not certified: {self.reason}",
        ]
        return "; ".join(filter(None, parts))


@isolated
def measure_robustness(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    norm: str = "linf",
    box: BoxOrAuto = "auto",
    effort: str = "default",
    seed: int = 0,
    threshold: float | None = None,
    seconds: float | None = None,
    scale: Any = None,
) -> Robustness:
    """Break each row within epsilon, or prove that nothing can.

    It makes the attack of `robust_error`, and then the proofs of `certified_error` on the rows that
    stand. In l-infinity, the cases that a proof leaves open are where it attacks again.

    Args:
        y: true labels, by default those of a Dataset or DataLoader, or else the predicted ones.
        effort: of the proofs, as in `certified_error`.
        seconds: the time to take. Spare time goes beyond `effort`. Ctrl-C also returns the outcomes
            so far.
        box, threshold, scale: as in `robust_error`.
    """
    check_effort(effort)
    threat, (x, y) = Threat(epsilon, norm), gathered(x, y)
    with scheduled(seconds, keeps_partial=True) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        predicted = setup.predictions(setup.x)
        is_right = predicted == (truth := predicted if y is None else setup.true_labels(y))
        is_open = torch.from_numpy(is_right).to(setup.x.device)
        points, is_safe, is_tried, remarks = _settled(
            setup, is_open, threat, effort, seed, schedule
        )
        beyond, rows = pd.Series(predicted), is_open & points.flatten(1).isfinite().all(1)
        if rows.any():  # the caller's model has the last word
            beyond[rows.cpu().numpy()] = setup.predictions(points[rows].to(setup.x))
    is_broken = (beyond != predicted).to_numpy()
    masks = [~is_right, is_broken, is_safe.cpu().numpy()]
    outcome = np.select(masks, [WRONG, BROKEN, PROVEN], UNDECIDED)
    columns = {"outcome": outcome, "label": truth, "predicted": predicted}
    columns |= {"broken_to": beyond.where(is_broken, -1)}
    columns |= {"tried": is_tried.cpu().numpy() | (outcome != UNDECIDED)}
    has_witness = torch.tensor(is_broken, device=setup.x.device)
    points[~has_witness] = math.nan
    lengths = distances((points - setup.x).flatten(1), points.new_zeros(()), norm)
    frame = result_of(setup, lengths.where(has_witness, math.inf), points, schedule, True).witnesses
    points[~is_open] = setup.x[~is_open].to(points)
    shown = setup.shown(points).to(x.device if isinstance(x, Tensor) else "cpu")
    remarks |= {"witnesses": frame, "cut_short": schedule.cut_short}
    return Robustness(pd.DataFrame(columns), shown, epsilon, norm, setup.given_box, **remarks)


def _settled(
    setup: Setup, is_open: Tensor, threat: Threat, effort: str, seed: int, schedule: Schedule
) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """Work on the open rows. Returns their witnesses, which are safe, and which a proof reached."""
    attack = None
    if goes_by_distance(setup):
        near = nearest_within(setup, threat, effort, seed, schedule)
        points, is_safe = near.points, near.lower > threat.epsilon
        remarks: dict[str, Any] = {"doubts": near.doubts, "is_unfinished": not near.is_finished}
        if setup.network is None:
            is_tried = torch.full_like(is_open, not near.reason)
            return points, is_safe, is_tried, remarks | {"reason": near.reason}
        is_open = is_open & ~points.flatten(1).isfinite().all(1)
    labels = setup.classifier.labels(setup.x)
    if not goes_by_distance(setup):
        attack = Attack(setup, labels, threat, Effort(seed=seed))
        attack.least[~is_open] = 0
    safety = Safety(setup, labels, threat, is_open.clone(), attack, allowance())
    steps: Iterable[Step] = attack.steps() if attack else ()
    spare: Iterable[Step] = ()
    reason = None
    try:
        proofs, spare = safety.steps(effort, is_timed=schedule.seconds is not None)
        steps = itertools.chain(steps, proofs)
    except UnsupportedModel as refusal:
        reason = str(refusal)
    try:
        schedule.take(steps, spare, lambda: safety.is_open.double())
    except UnsupportedModel as refusal:  # of the weights, which only a proof looks at
        reason = str(refusal)
    if attack:
        points = setup.moved_as(attack.points.view(setup.x.shape))
        points[attack.least > 0] = math.nan
        remarks = {"doubts": tuple(attack.doubts), "is_unfinished": not attack.is_finished}
    left_out = int((safety.is_left_out & safety.is_open).sum())
    remarks |= {"reason": reason, "note": f"{left_out} {_MORE_ROWS}" if left_out else None}
    return points, safety.is_safe, safety.is_tried, remarks
