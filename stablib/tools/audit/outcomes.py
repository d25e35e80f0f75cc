"""What becomes of each sample within the attack's radius."""

import math

import numpy as np
import pandas as pd

from stablib.engine.robustness import BROKEN, PROVEN, UNDECIDED, WRONG, Robustness
from stablib.engine.stability import Stability
from stablib.tools.audit.case import Case

ATTACKED, UNTRIED = "attacked", "no proof tried"  # as samples.csv has them


def outcomes_of(case: Case, at_radius: Robustness, found: Stability) -> pd.Series:
    """Return each sample's outcome, from the work at the radius and the distances known before."""
    # An l2 ball lies inside the cube of its radius, and holds the cube that is √d times smaller.
    around = math.sqrt(case.test.x[0].numel()) if at_radius.norm == "linf" else 1
    own, epsilon = at_radius.samples["outcome"], at_radius.epsilon
    cases = {
        WRONG: own == WRONG,
        ATTACKED: (own == BROKEN) | (found.samples["upper"] <= epsilon),
        PROVEN: (own == PROVEN) | (found.samples["lower"] > around * epsilon),
        UNDECIDED: at_radius.samples["tried"],
    }
    return pd.Series(np.select(list(cases.values()), list(cases), UNTRIED))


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
