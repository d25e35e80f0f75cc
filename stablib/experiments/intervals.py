"""An effect over several seeds: its interval, and the verdict that follows from it."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

Interval = tuple[float, float, float]
UNDEFINED = (math.nan, math.nan, math.nan)
GROWTH, LOG_RATIO = "100 ln of the factor for a doubling", "log10 of the ratio"
_OF_A_CHECK = {"supported": "agrees", "contradicted": "disagrees"}


@dataclass(frozen=True)
class Claim:
    paper: str
    claim: str
    dataset: str
    paper_value: str
    effect: str
    ours: float
    low: float
    high: float
    scale: str
    architecture: str = ""
    role: str = "exploratory"  # or "primary"; or "check", if the paper does not make it
    level: float = 0.95  # of the interval
    requires: str = ""  # what its runs must meet
    reason: str = ""  # why it is not tested; empty if it is
    unit: str = ""  # of `ours` and its interval, where they are logarithms

    @property
    def stated(self) -> str:
        """The effect and its interval as every page gives them, with any logarithm undone."""
        values = np.array([self.ours, self.low, self.high])
        if self.unit == GROWTH:
            (ours, low, high), words = (
                (f"{v:+.0f}" for v in 100 * np.expm1(values / 100)),
                "% a doubling",
            )
        elif self.unit == LOG_RATIO:
            (ours, low, high), words = (f"{v:#.3g}".rstrip(".") for v in 10**values), " times"
        else:
            (ours, low, high), words = (f"{v:#.3g}".rstrip(".") for v in values), ""
        text = f"{ours}{words} [{low}, {high}]" if self.low <= self.high else ours + words
        return "undefined" if math.isnan(self.ours) else text.replace("-", "−")

    @property
    def verdict(self) -> str:
        verdict = "not tested" if self.reason else verdict_of(self.low, self.high)
        return _OF_A_CHECK.get(verdict, verdict) if self.role == "check" else verdict


def verdict_of(low: float, high: float) -> str:
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive"


def seed_interval(effects: pd.Series, level: float = 0.95) -> Interval:
    """Return the mean and interval of effects, one per seed. Undefined ones are left out."""
    values = effects[np.isfinite(effects)]
    if len(values) < 2:
        return values.mean(), math.nan, math.nan
    half = stats.t.ppf((1 + level) / 2, len(values) - 1) * values.sem()
    return values.mean(), values.mean() - half, values.mean() + half


def slope(x: pd.Series, y: pd.Series) -> float:
    """Fit it by least squares. It is undefined if any value is."""
    defined = x.nunique() > 1 and np.isfinite(x).all() and np.isfinite(y).all()
    return x.cov(y) / x.var() if defined else math.nan
