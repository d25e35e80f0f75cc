"""Concentration of Lipschitz functions: the bound, laws that meet it, and what data needs."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stablib.bounds.geometry import Array

__all__ = [
    "LAWS",
    "constant_lower_bound",
    "measured_tail",
    "sample",
    "tail_bound",
    "valid_constant",
]

LAWS = ("gaussian", "sphere", "cube")


def tail_bound(t: ArrayLike, d: int, c: float, lipschitz: float = 1.0) -> Array:
    """Paper A's Eq. 5: a bound on P(|φ - Eφ| >= t) for every Lipschitz function φ."""
    return 2 * np.exp(-d * np.asarray(t, dtype=float) ** 2 / (2 * c * lipschitz**2))


def valid_constant(law: str, d: int, scale: float = 1.0) -> float:
    """A c for which `sample(law, ...)` is c-isoperimetric, in the sub-Gaussian (MGF) sense too."""
    _check(law, d)
    return scale**2 * {"gaussian": 1, "sphere": d / max(d - 1, 1), "cube": d / math.pi**2}[law]


def sample(law: str, n: int, d: int, random: np.random.Generator, scale: float = 1.0) -> Array:
    """n points of N(0, scale² I/d), of the sphere of that radius, or of the cube of that side."""
    _check(law, d)
    if law == "cube":
        return scale * random.uniform(-0.5, 0.5, (n, d))
    x = random.standard_normal((n, d))
    return scale * x / (np.linalg.norm(x, axis=1, keepdims=True) if law == "sphere" else d**0.5)


def _check(law: str, d: int) -> None:
    if law not in LAWS or d < 1:
        raise ValueError(f"law must be one of {LAWS} and d at least 1, not {law!r} and {d}")


def measured_tail(values: ArrayLike, t: ArrayLike) -> Array:
    """The share of values at least t from their mean."""
    array = np.asarray(values, dtype=float)
    deviations = np.sort(np.abs(array - array.mean()))
    return 1 - np.searchsorted(deviations, np.asarray(t)) / len(deviations)


@dataclass(frozen=True)
class ConstantLowerBound:
    """Estimates of a lower bound on c. Only one test function is tried; another may need more.

    Attributes:
        from_variance: d times the largest variance, which the sub-Gaussian (MGF) form needs.
        from_tails: the least c for which Eq. 5 covers that direction's measured tails.
    """

    from_variance: float
    from_tails: float
    d: int


def constant_lower_bound(x: ArrayLike) -> ConstantLowerBound:
    """How large c must at least be for the law of these samples, judged by the top component.

    One half of the rows chooses the direction and the other measures it, since doing both on the
    same rows would overstate the spread.
    """
    rows = np.asarray(x, dtype=float)
    if rows.ndim < 2 or len(rows) < 4 or not np.isfinite(rows).all():
        raise ValueError("x must hold at least 4 rows of finite numbers")
    rows = np.random.default_rng(0).permutation(rows.reshape(len(rows), -1))
    (choose, measure), d = np.array_split(rows, 2), rows.shape[1]
    choose = choose - choose.mean(0)
    direction = np.ones(d) / math.sqrt(d) + choose[0]
    for _ in range(50):  # any unit vector gives a valid bound, so power iteration is enough
        direction = choose.T @ (choose @ direction)
        direction /= np.linalg.norm(direction) or 1
    values = measure @ direction
    t = np.quantile(np.abs(values - values.mean()), np.linspace(0.05, 0.99, 95), method="lower")
    needed = d * t**2 / (2 * np.log(2 / measured_tail(values, t)))
    return ConstantLowerBound(float(d * values.var(ddof=1)), float(needed.max()), d)
