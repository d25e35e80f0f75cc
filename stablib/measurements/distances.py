"""Each sample's distance to the boundary, which is what the two papers have in common.

The area under a robust accuracy curve is the mean of these distances, with errors counted as 0.
A row of a table keeps all the distances of one split, so any curve or interval can be redrawn.
"""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor, nn

from stablib.engine.attacks.distance import boundary_distance, witnesses
from stablib.engine.certificates.radius import certificates, certified_radius
from stablib.engine.network.classifier import prepare
from stablib.engine.network.isolation import flushing_denormals, isolated
from stablib.experiments.intervals import Interval
from stablib.experiments.jobs import Rows
from stablib.measurements.controls import weight_norms
from stablib.training.data import Data, Split

_DIGITS = 4  # of a distance in a table. Each bound is rounded to its safe side.


def l2_distances(model: nn.Module, data: Data, points: int | None, local_points: int) -> Rows:
    """Paper A's distance, in all of space, with paper B's norms of the same weights.

    Of each split, `points` are attacked and the first `local_points` of those are certified.
    """
    (norms,) = weight_norms(model, data)
    rows = []
    for name, split in data.splits.items():
        part = split.head(points)
        upper = boundary_distance(model, part.x).distance
        # Lightly, or the wider networks would get more tuning, and that would pass for a trend.
        lower = _lightly_certified(model, part.x[:local_points])
        rows.append({"split": name, "norm": "l2", **_packed(model, part, lower, upper), **norms})
    return rows


@isolated
def linf_distances(model: nn.Module, data: Data, points: int | None) -> Rows:
    """Paper B's distance, with pixels kept in [0, 1]. A VGG's certificate takes minutes a point."""
    rows = []
    for name, split in data.splits.items():
        part = split.head(points)
        classifier, x = prepare(model, part.x)
        with flushing_denormals():
            upper = witnesses(classifier, x, (0, 1), "linf", "default", recheck=False).distance
        rows.append({"split": name, "norm": "linf", **_packed(model, part, upper[:0], upper)})
    return rows


def tightest_distances(model: nn.Module, data: Data, points: int, side: str) -> Rows:
    """Return the "lower" or the "upper" bounds on test points, at the highest effort."""
    part = data.test.head(points)
    lower = upper = part.x.new_zeros(0)
    if side == "lower":
        lower = certified_radius(model, part.x, method="semidefinite")
    else:
        upper = boundary_distance(model, part.x, effort="high").distance
    return [{"split": "test", "norm": "l2", "side": side, **_packed(model, part, lower, upper)}]


@isolated
def _lightly_certified(model: nn.Module, x: Tensor) -> Tensor:
    radii = certificates(*prepare(model, x), ["tuned", "local"], light_tuning=True)
    return radii["tuned"].maximum(radii["local"])


@torch.no_grad()
def _packed(model: nn.Module, split: Split, lower: Tensor, upper: Tensor) -> dict[str, Any]:
    def text(values: Tensor, rounding: str) -> str:
        rounded = Context(_DIGITS, rounding).create_decimal_from_float
        return f"[{' '.join(str(float(rounded(value))) for value in values.tolist())}]"

    return {
        "points": len(split),
        "correct": text(model(split.x).argmax(1) == split.y, ROUND_FLOOR).replace(".0", ""),
        "lower": text(lower, ROUND_FLOOR),
        "upper": text(upper, ROUND_CEILING),
    }


def unpacked(text: str) -> np.ndarray:
    """Return the numbers in a cell of the columns `correct`, `lower` and `upper`."""
    return np.array(text.strip("[]").split(), dtype=float)


def robust_radii(row: Any, bound: str) -> np.ndarray:
    """Return a row's "lower" or "upper" bounds, with 0 for each misclassified sample."""
    distances = unpacked(row[bound])
    return np.where(unpacked(row["correct"])[: len(distances)], distances, 0)


def areas(table: pd.DataFrame) -> pd.DataFrame:
    """Tabulate for each run the area under each split's curve, and the area between the two.

    `train`, `test` and `gap` are the attack's. `gap_low` and `gap_high` bracket the gap on the
    certified samples, and are undefined without any.
    """
    rows = []
    for _, run in table[table["status"] == "done"].groupby("run", sort=False):
        train, test = (run[run["split"] == name].iloc[0] for name in ("train", "test"))
        row = dict(test.drop(["split", "correct", "lower", "upper"]))
        row["train"], row["test"] = (robust_radii(s, "upper").mean() for s in (train, test))
        (train_low, train_high), (test_low, test_high) = _bracket(train), _bracket(test)
        row |= {"gap": row["train"] - row["test"]}
        rows.append(row | {"gap_low": train_low - test_high, "gap_high": train_high - test_low})
    return pd.DataFrame(rows)


def _bracket(row: pd.Series) -> tuple[float, float]:
    lower, upper = robust_radii(row, "lower"), robust_radii(row, "upper")
    return (lower.mean(), upper[: len(lower)].mean()) if len(lower) else (math.nan, math.nan)


def band_width(n: int, delta: float = 0.05) -> float:
    """Return how far the population's curve can lie from that of n test points, at any radius.

    This is the inequality of Dvoretzky, Kiefer and Wolfowitz, with Massart's constant. It fails
    with probability at most δ, or δ/2 on each side.
    """
    return math.sqrt(math.log(2 / delta) / (2 * n))


def crossed_interval(effects: np.ndarray, level: float = 0.95) -> Interval:
    """Return the mean of a table of seeds by points, with an interval over the choice of both.

    The two variances of the mean are added, which counts their interaction twice and so errs on
    the wide side. The degrees of freedom are Satterthwaite's.
    """
    mean, counts = float(effects.mean()), np.array(effects.shape)
    if counts.min() < 2:
        return mean, math.nan, math.nan
    variances = np.array([effects.mean(1).var(ddof=1), effects.mean(0).var(ddof=1)]) / counts
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    half = stats.t.ppf((1 + level) / 2, freedom) * math.sqrt(variances.sum())
    return mean, mean - half, mean + half
