"""Which goes with test accuracy: paper A's stability, or paper B's weight norms?"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from stablib.experiments.intervals import UNDEFINED, Interval
from stablib.replication.study.paper_a import correlation, log10_w

PREDICTORS = ("S(f)", "S*/L", "Frobenius product", "spectral product", "W")


def predictors(stability: pd.DataFrame, norms: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each run, with log₁₀ of every predictor."""
    means = stability.query("split == 'test'").pivot_table("mean", "run", "bound")
    logged = np.log10(means.reindex(index=norms["run"], columns=["attack", "co-stability"]))
    values = *logged.to_numpy().T, norms["log10_frobenius"], norms["log10_spectral"], log10_w(norms)
    return norms.assign(**dict(zip(PREDICTORS, values, strict=True)))


def correlations(
    runs: pd.DataFrame, names: Sequence[str] = PREDICTORS, outcome: str = "test_accuracy"
) -> pd.DataFrame:
    """Correlate each predictor with the outcome, with 95% intervals, for one data set and depth."""
    rows = []
    with np.errstate(all="ignore"):
        for name in names:
            own = runs.assign(y=runs[name], test_accuracy=runs[outcome])
            own = own[np.isfinite(own["y"]).groupby(own["width"]).transform("all")]
            across = correlation(own) if own["width"].nunique() > 2 else UNDEFINED
            rows.append({"predictor": name, "across": across, "within": _within_widths(own)})
    return pd.DataFrame(rows)


def weakest_within(runs: pd.DataFrame, name: str) -> Interval:
    """Return the correlation within widths, without the one network that does most for it."""
    found = [correlations(runs.drop(run), [name]).at[0, "within"] for run in runs.index]
    return min(found, key=lambda interval: abs(interval[0]))


def _within_widths(runs: pd.DataFrame) -> Interval:
    """Between seeds, once each width's mean is taken out. Each mean costs a degree of freedom."""
    pair = runs[["y", "test_accuracy"]]
    if (freedom := len(runs) - runs["width"].nunique() - 2) < 1:
        return UNDEFINED
    found = (pair - pair.groupby(runs["width"]).transform("mean")).corr().iloc[0, 1]
    half = stats.norm.ppf(0.975) / math.sqrt(freedom)
    ours, low, high = np.tanh(np.arctanh(found) + np.array([0, -half, half]))
    return ours, low, high
