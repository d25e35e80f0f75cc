"""An effect over several seeds: its interval, and the verdict that follows from it."""

import math

import numpy as np
import pandas as pd
from scipy import stats

__all__ = ["correlation_interval", "crossed_interval", "seed_interval", "slope", "verdict_of"]

Interval = tuple[float, float, float]
UNDEFINED = (math.nan, math.nan, math.nan)


def verdict_of(low: float, high: float) -> str:
    """Judge the interval of an effect that a claim says is positive."""
    return "supported" if low > 0 else "contradicted" if high < 0 else "inconclusive"


def seed_interval(effects: pd.Series, level: float = 0.95) -> Interval:
    """Return the mean and interval of effects, one per seed. Undefined ones are left out."""
    values = effects[np.isfinite(effects)]
    if len(values) < 2:
        return values.mean(), math.nan, math.nan
    half = stats.t.ppf((1 + level) / 2, len(values) - 1) * values.sem()
    return values.mean(), values.mean() - half, values.mean() + half


def slope(x: pd.Series, y: pd.Series) -> float:
    """Fit a line by least squares, and return its slope. It is undefined if any value is."""
    defined = x.nunique() > 1 and np.isfinite(x).all() and np.isfinite(y).all()
    return x.cov(y) / x.var() if defined else math.nan


def correlation_interval(correlations: pd.Series) -> Interval:
    """Average one correlation per seed. They crowd against ±1, so it is done in Fisher's z."""
    ours, low, high = np.tanh(seed_interval(np.arctanh(correlations.clip(-1 + 1e-9, 1 - 1e-9))))
    return ours, low, high


def crossed_interval(effects: np.ndarray, level: float = 0.95) -> Interval:
    """Return the mean of a table of seeds by points, with an interval over the choice of both.

    The two variances of the mean are added, which counts their interaction twice and so errs on
    the wide side. The degrees of freedom are Satterthwaite's.
    """
    if not effects.size:
        return UNDEFINED
    mean, counts = float(effects.mean()), np.array(effects.shape)
    if counts.min() < 2:
        return mean, math.nan, math.nan
    variances = np.array([effects.mean(1).var(ddof=1), effects.mean(0).var(ddof=1)]) / counts
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    half = stats.t.ppf((1 + level) / 2, freedom) * math.sqrt(variances.sum())
    return mean, mean - half, mean + half
