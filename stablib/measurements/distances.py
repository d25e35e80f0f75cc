"""Each sample's distance to the boundary, which is what the two papers have in common.

The area under a robust accuracy curve is the mean of these distances, with errors counted as 0.
A row of a table keeps all the distances of one split, so any curve or interval can be redrawn.
"""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stablib.engine.attacks.distance import boundary_distance, witnesses
from stablib.engine.certificates.radius import certificates, certified_radius
from stablib.engine.network.classifier import prepare
from stablib.engine.network.isolation import flushing_denormals, isolated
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
