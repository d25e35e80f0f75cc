"""Proofs at a fixed radius: margins from below, and so the robust error from above."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stablib.attacks.within_radius import Threat, ascend
from stablib.certificates.local import ball_radius, crown, proven_by_cases
from stablib.certificates.proof import Proof
from stablib.certificates.radius import ROUNDING
from stablib.certificates.tuning import branching
from stablib.certificates.tuning.ball import ball_work
from stablib.certificates.tuning.work import PER_SECOND, POINT_BUDGET, cube_work, row_costs
from stablib.network.classifier import Classifier, prepare
from stablib.network.inputs import Box, batches, checked_box, checked_labels, gathered
from stablib.network.isolation import isolated
from stablib.progress import counted, say
from stablib.resuming import in_parts

# The work, and the number of cases, for each row that CROWN leaves undecided.
EFFORTS = {"low": (0, 0), "default": (0.7 * PER_SECOND, 256), "high": (20 * PER_SECOND, 4096)}
_PASSES_A_STEP = 3  # of tuning: back to the input, and then the gradient of that
_ATTACK_STEPS = 15  # enough to break most rows that can be broken


@isolated
def certified_error(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    norm: str = "linf",
    box: Box = (0, 1),
    effort: str = "default",
    threshold: float | None = None,
) -> float:
    """Return the share of rows that are not proven correct throughout epsilon and the box.

    It is at least the true robust error, which `robust_error` bounds from below.

    Args:
        effort: in l-infinity, "low" is CROWN alone. "default" and "high" go on to tune its slopes
            and to split neurons into cases, on the rows that it leaves undecided.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.
    """
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    classifier, x, proof, threat = _prepared(model, x, y, Threat(epsilon, norm, box), threshold)
    correct = classifier.labels(x) == proof.labels
    safe = correct & (_global_margins(proof, threat) > 0) if epsilon else correct
    rows = _survivors(classifier, x, proof.labels, threat, (correct & ~safe).nonzero()[:, 0])
    by_crown = norm == "linf" and cube_work(proof.points(slice(1))) <= POINT_BUDGET
    if by_crown:
        for i in counted("certifying", proof.parts(rows)):
            safe[i] = _safe_in_cubes(proof, i, epsilon, effort)
        rows = rows[:0] if effort == "low" else rows[~safe[rows]]
    if len(rows) and ball_work(proof.points(rows[:1]))[0] <= POINT_BUDGET:
        if norm == "linf" and not by_crown:
            say("CROWN would take too long, so the l2 ball around each cube is tried instead")
        safe[rows] = _safe_in_balls(proof, rows, epsilon * proof.ball_around(norm))
    elif len(rows) and not by_crown:
        say("only the far looser global bound was used, as the model is too large for a local one")
    return int((~safe).sum()) / len(x)


def _safe_in_cubes(proof: Proof, rows: Tensor, epsilon: float, effort: str) -> Tensor:
    points, (budget, most_cases) = proof.points(rows), EFFORTS[effort]
    each_case = _PASSES_A_STEP * branching.STEPS * row_costs(points)[-1]
    bounds = crown(points, proof.x.new_full((len(rows),), epsilon))
    leads = points.gaps * (1 - ROUNDING)
    return proven_by_cases(bounds, leads, min(most_cases, int(budget / each_case)))


def _safe_in_balls(proof: Proof, rows: Tensor, radius: float) -> Tensor:
    needed = proof.x.new_full((len(rows),), radius / (1 - ROUNDING))
    setting = proof.lowered, proof.x[rows], proof.labels[rows], proof.box, ROUNDING * needed
    return ball_radius(*setting, enough=needed, stray=proof.stray) >= needed


@isolated
def certified_margins(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    box: Box = (0, 1),
    threshold: float | None = None,
) -> Tensor:
    """Bound from below each row's lead of class y, within epsilon in l-infinity.

    It is CROWN's. Where that would take over a minute a row, the later layers get intervals.
    """
    _, x, proof, threat = _prepared(model, x, y, Threat(epsilon, "linf", box), threshold)

    def by_crown(i: Tensor) -> Tensor:
        points = proof.points(i)
        bounds = crown(points, proof.x.new_full((len(i),), epsilon), POINT_BUDGET)
        return _less(points.gaps, bounds.rises())

    parts = proof.parts(torch.arange(len(x), device=x.device))
    return _global_margins(proof, threat).fmax(in_parts("CROWN", parts, by_crown, x))


@isolated
def affordable_rows(model: nn.Module, x: Any, norm: str, seconds: float) -> int:
    """Estimate how many rows of x `certified_error` takes in that time; at least one."""
    classifier, x = prepare(model, x, labelled=False)
    sample = Proof.of(classifier, x[:1], None).points(slice(1))
    cost = cube_work(sample)
    if norm != "linf" or cost > POINT_BUDGET:
        cost = min(ball_work(sample)[1], POINT_BUDGET)
    return int(min(len(x), max(1, seconds * PER_SECOND / (cost + EFFORTS["default"][0]))))


def _prepared(
    model: nn.Module, x: Any, y: Any, threat: Threat, threshold: float | None
) -> tuple[Classifier, Tensor, Proof, Threat]:
    x, y = gathered(x, y)
    classifier, x = prepare(model, x, threat.box, threshold)
    proof = Proof.of(classifier, x, threat.box, checked_labels(y, x, classifier.classes))
    return classifier, x, proof, Threat(threat.epsilon, threat.norm, checked_box(threat.box, x))


def _global_margins(proof: Proof, threat: Threat) -> Tensor:
    return _less(proof.gaps - proof.stray, threat.epsilon * proof.constants("eclipse", threat.norm))


def _less(gaps: Tensor, rises: Tensor) -> Tensor:
    margins = gaps * (1 - ROUNDING * gaps.sign()) - rises * (1 + ROUNDING)
    return margins.amin(1).nan_to_num(-math.inf, math.inf, -math.inf)


def _survivors(
    classifier: Classifier, x: Tensor, y: Tensor, threat: Threat, rows: Tensor
) -> Tensor:
    """A short attack costs far less than a proof that must fail."""
    if len(rows) == 0:
        return rows
    scores, kept, size = classifier.fast_scores(x), [], threat.epsilon / 4
    for i in (rows[part] for part in batches(x[rows])):
        points = ascend(scores, x[i], y[i], threat, step_size=size, steps=_ATTACK_STEPS)
        kept.append(i[classifier.labels(points) == y[i]])
    return torch.cat(kept)
