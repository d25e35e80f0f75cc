"""Lower bounds on the distance to the decision boundary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from stablib.attacks.projection import check_norm
from stablib.certificates.ball import (
    POINT_BUDGET,
    ball_radius,
    ball_work,
    cost_per_point,
    search_work,
)
from stablib.certificates.cube import cube_radius, cube_work
from stablib.certificates.forecast import PER_SECOND
from stablib.certificates.lipschitz import METHODS as GLOBAL_METHODS
from stablib.certificates.proof import Proof
from stablib.network.classifier import Classifier, prepare
from stablib.network.graph import relu_mlp
from stablib.network.inputs import Box
from stablib.network.isolation import has_float64, isolated
from stablib.network.tracing import UnsupportedModel
from stablib.progress import say
from stablib.resuming import in_parts

METHODS = (*GLOBAL_METHODS, "local")
AUTO_BUDGET = 600 * PER_SECOND  # for all rows together
LOCAL_BUDGET = (
    1e10  # a ReLU MLP within it, for one row and pass, is certified for any number of rows
)
GPU_BUDGETS = 20  # times a CPU's
CUBE_TRIALS = 3  # full ones that a search in l-infinity costs, since few neurons are undecided
ROUNDING = 1e-9  # given up from every radius, to cover float64 rounding


@dataclass(frozen=True)
class Certified:
    radii: dict[str, Tensor]  # by method
    note: str | None = None  # where a cheaper bound stood in for the best, and why


@isolated
def certified_radius(
    model: nn.Module,
    x: Any,
    *,
    method: str = "auto",
    norm: str = "l2",
    box: Box = None,
    threshold: float | None = None,
) -> Tensor:
    """For each row of x, a radius within which the predicted label provably stays the same.

    Args:
        method: "spectral", "eclipse" or "tuned" divide each score gap by a global Lipschitz bound
            for that pair of classes. "local" bounds the network around each point, in up to a
            minute a row. "auto" takes the larger of "tuned" and "local", and says so if it cuts
            the second short to finish in about ten minutes.
        norm, box, threshold: as in `boundary_distance`. With a box, the radii hold within it.

    Returns:
        A float64 tensor on x's device.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.
    """
    check_method(method)
    classifier, inputs = prepare(model, x, box, threshold)
    radii = certificates(classifier, inputs, None if method == "auto" else [method], norm, box)
    largest = torch.stack(list(radii.values())).amax(0)
    return largest.to(x.device if isinstance(x, Tensor) and has_float64(x.device) else "cpu")


def check_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")


def certificates(
    classifier: Classifier,
    x: Tensor,
    methods: Sequence[str] | None = None,
    norm: str = "l2",
    box: Box = None,
    brisk: bool = False,
) -> dict[str, Tensor]:
    """The radii by each method; by default, by the strongest global one and the local one.

    With `brisk`, a large network's local bound gets no more tuning than a small one's.
    """
    return certify(Proof.of(classifier, x, box), methods, norm, brisk).radii


def certify(
    proof: Proof, methods: Sequence[str] | None, norm: str, brisk: bool = False
) -> Certified:
    check_norm(norm)
    radii, note = {}, None
    for method in methods or ("tuned", "local"):
        # A gap of 0 that nothing can change gives 0 / 0. The label then rests on a tie.
        ratios = proof.gaps / proof.constants("eclipse" if method == "local" else method, norm)
        radii[method] = ratios.nan_to_num_(0, math.inf, 0).amin(1).clamp_(min=0)
    if "local" in radii:
        known = radii.pop("local")
        rows = ((known > 0) & known.isfinite()).nonzero()[:, 0]
        found, note = _local(proof, rows, known[rows], norm, methods is None, brisk)
        if found is not None:
            radii["local"] = known.index_put((rows,), found)
    kept = (1 - proof.stray / proof.gaps.amin(1)).nan_to_num_(0).clamp_(0, 1) * (1 - ROUNDING)
    return Certified({name: (r * kept).nan_to_num(0, math.inf) for name, r in radii.items()}, note)


def _local(
    proof: Proof, rows: Tensor, known: Tensor, norm: str, is_auto: bool, brisk: bool
) -> tuple[Tensor | None, str | None]:
    """The radii of these rows, or None if they cost too much; and what to tell the caller.

    In l-infinity both bounds are tried: the cube inside the l2 ball is often the larger on a deep
    network that was trained without attacks, and CROWN's on the others.
    """
    if len(rows) == 0:
        return known, None
    sample, speed = proof.points(rows[:4]), GPU_BUDGETS if proof.x.is_cuda else 1
    budget = speed * min(POINT_BUDGET, AUTO_BUDGET / len(rows) if is_auto else math.inf)
    (least, usual), crown = ball_work(sample), CUBE_TRIALS * cube_work(sample)
    if (dense := relu_mlp(proof.graph)) and cost_per_point(dense) <= LOCAL_BUDGET:
        budget = max(budget, 8 * cost_per_point(dense), 2 * usual)
    crown = crown if norm == "linf" and crown <= budget else 0
    allowed = budget - crown if is_auto else max(budget - crown, 1.2 * least)
    note = _shortfall(len(rows), least / speed, usual / speed, allowed / speed) if is_auto else None
    if least == math.inf and not (is_auto or crown):
        raise UnsupportedModel("the local certificate would take over 4 GB; use method='auto'")
    in_a_ball = 1.2 * least <= allowed < math.inf
    if norm == "linf" and (crown or in_a_ball):
        note = None if crown else "CROWN would take too long, so the cubes lie inside l2 balls"
    if note:
        say(note)
    _announce(
        len(rows), (crown + in_a_ball * min(search_work(usual, brisk), allowed, 1e30)) / speed
    )
    if in_a_ball:
        ball, setting = proof.ball_around(norm), (proof.x[rows], proof.labels[rows], proof.box)
        found = ball_radius(proof.lowered, *setting, known * ball, allowed, brisk=brisk)
        known = known.fmax(found / ball)
    if crown:
        parts, start = proof.parts(torch.arange(len(rows), device=rows.device)), known
        known = in_parts(
            "CROWN", parts, lambda i: cube_radius(proof.points(rows[i]), start[i]), proof.x
        )
    return known if in_a_ball or crown else None, note


def _shortfall(rows: int, least: float, usual: float, allowed: float) -> str | None:
    fallback = "only the far looser global bound was used, as the local one needs"
    remedy = "pass fewer rows, or method='local'"
    if least == math.inf:
        return f"{fallback} over 4 GB"
    if 1.2 * least > allowed:
        return f"{fallback} at least {_time(rows * least)} for {rows} rows; {remedy}"
    if allowed < min(usual, 0.9 * POINT_BUDGET):
        return f"the local bound was cut short to fit {rows} rows; {remedy}"
    return None


def _announce(rows: int, cost: float) -> None:
    if rows * cost > 10 * PER_SECOND:
        say(f"certifying {rows} rows, which should take about {_time(rows * cost)}")


def _time(work: float) -> timedelta:
    return timedelta(seconds=round(work / PER_SECOND))
