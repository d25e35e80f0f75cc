"""What becomes of each sample within the attack's radius."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from stablib.engine.attacks.within_radius import Threat, least_margins
from stablib.engine.certificates.error import affordable_rows, safe_rows
from stablib.engine.certificates.tuning.work import PER_SECOND
from stablib.engine.stability import Stability
from stablib.tools.audit.case import Case

WRONG, ATTACKED, PROVEN = "misclassified", "attacked", "proven"
UNDECIDED, UNTRIED = "undecided", "no proof tried"
# Without --seconds, proofs are planned by estimates, so that an audit repeats exactly.
_PLANNED_SECONDS = {"low": 12, "default": 12, "high": 120}


def after_attack(
    case: Case, model: nn.Module, found: Stability, seconds: float | None
) -> pd.Series:
    """Return each sample's outcome, from the attack and from the distances already known."""
    (x, y, threat), reading = _arguments(case, found)
    # An l2 ball lies inside the cube of its radius, and holds the cube that is √d times smaller.
    around = math.sqrt(x[0].numel()) if threat.norm == "linf" else 1
    is_broken = least_margins(model, x, y, threat, seconds=seconds, **reading).cpu().numpy() <= 0
    cases = {
        WRONG: found.samples["predicted"] != y.numpy(),
        ATTACKED: is_broken | (found.samples["upper"] <= threat.epsilon),
        PROVEN: found.samples["lower"] > around * threat.epsilon,
    }
    return pd.Series(np.select(list(cases.values()), list(cases), UNTRIED))


def after_proofs(
    case: Case, model: nn.Module, found: Stability, outcomes: pd.Series, seconds: float | None
) -> pd.Series:
    """Try a cheap proof and then a costly one, each on as many open samples as the time allows."""
    (x, y, threat), reading = _arguments(case, found)
    outcomes, planned = outcomes.copy(), _PLANNED_SECONDS[case.options.effort]
    efforts = ["low", "default"] if threat.norm == "linf" else ["default"]  # l2 has no cheap one
    seconds = seconds and seconds / len(efforts)
    for effort in efforts:
        if len(rows := np.flatnonzero(outcomes.isin([UNTRIED, UNDECIDED]))):
            work = math.inf if seconds else planned * PER_SECOND
            count = affordable_rows(model, x[rows], threat.norm, work, effort)
            rows = rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]
            is_safe = safe_rows(
                model, x[rows], y[rows], threat, effort=effort, seconds=seconds, **reading
            ).is_safe
            outcomes[rows] = np.where(is_safe.cpu(), PROVEN, UNDECIDED)
    return outcomes


def _arguments(case: Case, found: Stability) -> tuple[tuple[Any, Any, Threat], dict[str, Any]]:
    """Without labels, the predictions stand in for them."""
    assert case.threat
    reading = dict(case.threat)
    threat = Threat(*(reading.pop(name) for name in ("epsilon", "norm", "box")))
    predicted = torch.from_numpy(found.samples["predicted"].to_numpy(copy=True))
    return (case.test.x, predicted if case.test.y is None else case.test.y, threat), reading
