"""Attacks within a fixed radius: PGD, and a stronger search for the robust error."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stablib.engine.attacks.breaking import Attack, Effort
from stablib.engine.attacks.threat import Threat
from stablib.engine.attacks.witnesses import Witnesses
from stablib.engine.network.classifier import Scores, rival_scores
from stablib.engine.network.gradients import (
    Gradients,
    gradients_for,
    input_gradient,
    vanishing_share,
)
from stablib.engine.network.graph import Chain
from stablib.engine.network.inputs import (
    BoxOrAuto,
    batches,
    gathered,
)
from stablib.engine.network.isolation import compiling, isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.surrogates import through_steps
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.resuming import in_parts
from stablib.engine.schedule import Schedule, check_time, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees

_FEW_VANISHING = 0.05  # share of rows without a gradient, which a small ReLU network may well have
Loss = Callable[[Scores, Tensor, Tensor], Tensor]


@isolated
def pgd(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    step_size: float,
    steps: int,
    norm: str = "linf",
    box: BoxOrAuto = "auto",
    random_start: bool = True,
    seed: int = 0,
    compiled: bool = False,
    threshold: float | None = None,
    scale: Any = None,
    check_gradient: bool = True,
) -> Tensor:
    """Projected gradient ascent on the cross-entropy (Madry et al.), in evaluation mode.

    Args:
        epsilon: the radius of the ball around each row of x, in `norm` ("linf" or "l2").
        box: as in `robust_error`.
        threshold, scale: as in `boundary_distance`.
        compiled: run the steps through `torch.compile`, with graph capture on CUDA.
        check_gradient: refuse a model whose gradient is 0 or masked. Turn it off only where the
            steps themselves are wanted, as in training or in following a published protocol.

    Returns:
        The last iterate for each row, with the shape, type and device of x.
    """
    if steps < 0 or not 0 <= step_size < math.inf:
        raise ValueError(f"steps and step_size must be at least 0, not {steps} and {step_size}")
    x, y = gathered(x, y)
    threat, setup = Threat(epsilon, norm), set_up(model, x, box, threshold, scale)
    classifier, inputs, labels = setup.searched.classifier, setup.searched.x, setup.class_numbers(y)
    threat = threat.on(setup.searched, inputs.shape[1:])
    scores = classifier.fast_scores(inputs)
    if check_gradient or not isinstance(scores, Chain):
        gradients = gradients_for(classifier, inputs)
        if check_gradient and not _can_be_followed(gradients, inputs):
            raise ValueError(
                "the model's gradient is 0 or masked, so PGD would leave standing rows that can be "
                "broken. Use robust_error, which does not rely on that gradient."
            )
        if gradients.steps and not isinstance(scores, Chain):
            scores = functools.partial(through_steps, scores)
    generator = torch.Generator(inputs.device).manual_seed(seed) if random_start else None
    attack = functools.partial(
        ascend, step_size=step_size, steps=steps, generator=generator, compiled=compiled
    )
    with compiling("default" if compiled else "force_eager"):
        points = in_parts(
            "PGD",
            batches(inputs),
            lambda i: attack(scores, inputs[i], labels[i], threat),
            inputs,
            generator,
        )
    if setup.table:  # whole numbers round towards the row, and so stay within epsilon
        moves = (points - inputs)[:, : setup.table.width]
        units = setup.units[: setup.table.width].to(moves) if setup.units is not None else 1
        whole = (moves * units + 1e-6 * moves.sign()).trunc() / units
        points[:, : setup.table.width] += (whole - moves).where(
            setup.table.is_whole.to(moves.device), 0
        )
    points = points if setup.units is None else setup.shown(setup.moved_as(points))
    return points.to(x) if isinstance(x, Tensor) else points


def _can_be_followed(gradients: Gradients, x: Tensor) -> bool:
    return not gradients.masked and vanishing_share(gradients, x) <= _FEW_VANISHING


def ascend(
    scores: Scores,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    step_size: float,
    steps: int,
    generator: torch.Generator | None = None,
    compiled: bool = False,
) -> Tensor:
    """Run the loop of `pgd`, without checks. It never waits for the device."""
    loss = _compiled_loss(x.is_cuda) if compiled else log_odds_against
    project = threat.projection(x)
    points = project(threat.random_points(x, generator) if generator else x.clone())
    for _ in range(steps):
        check_time()
        gradient = input_gradient(lambda z: loss(scores, z, y), points)[1]
        points = project(points.add_(threat.steepest(gradient), alpha=step_size))
    return points


def log_odds_against(scores: Scores, x: Tensor, y: Tensor) -> Tensor:
    """Return a rising function of the cross-entropy, which has the same gradient directions.

    Unlike the cross-entropy it does not underflow to a zero gradient on confident points.
    """
    logits = scores(x).to(x.dtype)
    return rival_scores(logits, y).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]


@functools.cache
def _compiled_loss(capture_graph: bool) -> Loss:
    return torch.compile(log_odds_against, mode="reduce-overhead" if capture_graph else None)


class DoubtfulResult(UserWarning):
    """An attack had poor gradients to follow, so the true robust error may be much higher."""


@isolated
def robust_error(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    epsilon: float,
    norm: str = "linf",
    box: BoxOrAuto = "auto",
    steps: int = 30,
    targets: int = 9,
    restarts: int = 2,
    seed: int = 0,
    threshold: float | None = None,
    seconds: float | None = None,
    scale: Any = None,
) -> float:
    """Return the share of rows that are wrong, or that an attack of radius epsilon makes so.

    Each of the `targets` best rival classes is attacked in turn, on the plain difference of two
    scores, so the scale of the scores plays no part. Every error counted was confirmed on the
    model, which makes the result a lower bound on the true robust error.

    Args:
        seconds: the most time to take. Every row's nearest rival is attacked first.
        box: (low, high), as numbers or for each feature; None allows all of space. "auto" is
            [0, 1] for images and None for other rows, but those within [0, 1] must be given one.
        threshold, scale: as in `boundary_distance`.

    Warns:
        DoubtfulResult: if the model's gradient is masked, or vanishes on rows that survived.
        CutShort: if `seconds` left some attacks untried.
    """
    if min(steps, targets, restarts) < 1:
        raise ValueError("steps, targets and restarts must each be at least 1")
    x, y = gathered(x, y)
    threat, effort = Threat(epsilon, norm), Effort(steps, targets, restarts, seed)
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        labels = setup.class_numbers(y)
        if not has_trees(setup):
            _ = setup.classifier  # a function is refused here
        if goes_by_distance(setup):
            near = nearest_within(setup, threat, "default", seed, schedule)
            if near.reason and setup.network is None:
                raise UnsupportedModel(near.reason)
            is_wrong = torch.from_numpy(setup.predictions(setup.x) != setup.true_labels(y))
            broken, doubts = is_wrong | near.points.flatten(1).isfinite().all(1).cpu(), []
        else:
            attack = Attack(setup, labels, threat, effort)
            schedule.take(attack.steps(), (), lambda: (attack.least > 0).double())
            broken, doubts = attack.least <= 0, attack.doubts
    schedule.warn_if_cut_short("the robust error may be too low")
    for doubt in doubts:
        warnings.warn(f"the robust error may be too low: {doubt}", DoubtfulResult, stacklevel=3)
    return int(broken.sum()) / len(broken)


@isolated
def least_margins(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Return the least margin found for each row: positive unless `robust_error` counts the row."""
    attack = Attack(set_up(model, x, threat.box, None), y, threat, Effort())
    with scheduled() as schedule:
        schedule.run(attack.steps())
    return attack.least


class Nearest(NamedTuple):
    points: Tensor  # with another label, where one is within epsilon; and else NaN
    lower: Tensor  # no such point is nearer
    is_finished: bool
    doubts: tuple[str, ...] = ()
    reason: str | None = None  # why nothing was proven


def goes_by_distance(setup: Setup) -> bool:
    """Say whether no gradient leads to a possible row, so that the nearest one is searched for."""
    return setup.network is None or bool(setup.table and setup.table.has_gaps)


def nearest_within(
    setup: Setup, threat: Threat, effort: str, seed: int, schedule: Schedule
) -> Nearest:
    def within(distance: Tensor, points: Tensor) -> Tensor:
        points[distance > threat.epsilon] = math.nan
        return points

    reason = "the inside of a function cannot be read, as a module's can"
    if has_trees(setup):
        try:
            exact = solved(setup, threat.norm, schedule, effort, threat.epsilon)
            return Nearest(within(exact.upper, exact.points), exact.lower, exact.is_finished)
        except UnsupportedModel as refusal:
            reason = str(refusal)
    upper = Witnesses(setup, threat.norm, effort, seed=seed)
    steps = upper.timed_steps() if schedule.seconds else upper.steps()
    schedule.take(steps, (), upper.distance.clone)  # spare time is left to the proofs
    distance, points = upper.found()
    zeros = torch.zeros_like(distance)
    return Nearest(within(distance, points), zeros, upper.is_searched, tuple(upper.doubts), reason)
