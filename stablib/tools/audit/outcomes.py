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
# Without --seconds, each kind of proof gets this much work, so that an audit repeats exactly.
_WORK = {"low": 12 * PER_SECOND, "default": 12 * PER_SECOND, "high": 120 * PER_SECOND}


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
    """Try a cheap proof and then a costly one, on as many open samples as can be afforded."""
    (x, y, threat), reading = _arguments(case, found)
    outcomes, work = outcomes.copy(), _WORK[case.options.effort]
    # Under a deadline the engine begins with the cheap proof by itself, and l2 has none.
    for effort in ["default"] if seconds or threat.norm == "l2" else ["low", "default"]:
        if len(rows := np.flatnonzero(outcomes.isin([UNTRIED, UNDECIDED]))):
            if not seconds:
                count = affordable_rows(model, x[rows], threat.norm, work, effort)
                rows = rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]
            proofs = safe_rows(
                model, x[rows], y[rows], threat, effort=effort, seconds=seconds, **reading
            )
            outcomes[rows[proofs.is_tried.cpu().numpy()]] = UNDECIDED
            outcomes[rows[proofs.is_safe.cpu().numpy()]] = PROVEN
    return outcomes


def by_distance(case: Case, found: Stability) -> pd.Series:
    """Return each sample's outcome, from distances in the attack's own norm."""
    samples = found.samples
    cases = {
        WRONG: samples["predicted"] != samples.get("label", samples["predicted"]),
        ATTACKED: samples["upper"] <= case.options.epsilon,
        PROVEN: samples["lower"] > case.options.epsilon,
    }
    rest = UNTRIED if found.reason else UNDECIDED
    return pd.Series(np.select(list(cases.values()), list(cases), rest))


def _arguments(case: Case, found: Stability) -> tuple[tuple[Any, Any, Threat], dict[str, Any]]:
    """Without labels, the predictions stand in for them."""
    assert case.threat
    reading = dict(case.threat)
    threat = Threat(*(reading.pop(name) for name in ("epsilon", "norm", "box")))
    predicted = torch.from_numpy(found.samples["predicted"].to_numpy(copy=True))
    return (case.test.x, predicted if case.test.y is None else case.test.y, threat), reading
