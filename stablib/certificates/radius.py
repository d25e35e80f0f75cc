"""Lower bounds on the distance to the decision boundary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stablib.attacks.projection import check_norm
from stablib.certificates.lipschitz import METHODS as GLOBAL_METHODS
from stablib.certificates.local import ball_radius, cube_radius
from stablib.certificates.proof import Proof
from stablib.certificates.tuning.budget import LocalPlan, plan_local
from stablib.moved import formerly
from stablib.network.classifier import Classifier, prepare
from stablib.network.inputs import Box
from stablib.network.isolation import has_float64, isolated
from stablib.resuming import in_parts

METHODS = (*GLOBAL_METHODS, "local")
_SAMPLE = 4  # rows from which the cost of all is estimated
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
    """Prove for each row of x a radius within which the predicted label stays the same.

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
    methods = None if method == "auto" else [method]
    radii = certificates(classifier, inputs, methods, norm, box)
    largest = torch.stack(list(radii.values())).amax(0)
    return largest.to(x.device if isinstance(x, Tensor) and has_float64(x.device) else "cpu")


def check_method(method: str) -> None:
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")


@formerly(positional=True, brisk="light_tuning")
def certificates(
    classifier: Classifier,
    x: Tensor,
    methods: Sequence[str] | None = None,
    norm: str = "l2",
    box: Box = None,
    *,
    light_tuning: bool = False,
) -> dict[str, Tensor]:
    """Return the radii by each method; by default, by the strongest global one and the local one.

    With `light_tuning`, a large network's local bound gets no more tuning than a small one's.
    """
    return certify(Proof.of(classifier, x, box), methods, norm, light_tuning).radii


@formerly(brisk="light_tuning")
def certify(
    proof: Proof, methods: Sequence[str] | None, norm: str, light_tuning: bool = False
) -> Certified:
    """Do the work of `certificates`, and also say where a cheaper bound stood in."""
    check_norm(norm)
    radii, note = {}, None
    for method in methods or ("tuned", "local"):
        # The local bound starts from ECLipsE's.
        constants = proof.constants("eclipse" if method == "local" else method, norm)
        ratios = (proof.gaps - proof.stray) / constants
        # A gap of 0 that nothing can change gives 0 / 0. The label then rests on a tie.
        radii[method] = ratios.nan_to_num_(0, math.inf, 0).amin(1).clamp_(min=0)
    if "local" in radii:
        known = radii["local"] = radii.pop("local")
        rows = ((known > 0) & known.isfinite()).nonzero()[:, 0]
        if len(rows):
            sample, is_auto = proof.points(rows[:_SAMPLE]), methods is None
            plan = plan_local(
                proof.graph,
                sample,
                len(rows),
                norm=norm,
                is_auto=is_auto,
                light_tuning=light_tuning,
            )
            known[rows], note = _local(proof, rows, known[rows], plan, norm), plan.note
            if plan.ball is None and not plan.crown:
                del radii["local"]
    return Certified({name: radius * (1 - ROUNDING) for name, radius in radii.items()}, note)


def _local(proof: Proof, rows: Tensor, known: Tensor, plan: LocalPlan, norm: str) -> Tensor:
    """Raise the known radii of these rows by the local certificates of the plan."""
    if plan.ball is not None:
        around = proof.ball_around(norm)
        setting = proof.lowered, proof.x[rows], proof.labels[rows], proof.box, known * around
        found = ball_radius(
            *setting, budget=plan.ball, light_tuning=plan.light_tuning, stray=proof.stray
        )
        known = known.fmax(found / around)
    if not plan.crown:
        return known
    parts = proof.parts(torch.arange(len(rows), device=rows.device))
    return in_parts("CROWN", parts, lambda i: cube_radius(proof.points(rows[i]), known[i]), proof.x)
