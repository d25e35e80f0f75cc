"""Attacks within a fixed radius: PGD, and a stronger search for the robust error."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stablib.engine.attacks.distance import search, witnesses
from stablib.engine.attacks.threat import Threat
from stablib.engine.attacks.witnesses import Witnesses
from stablib.engine.network.classifier import Scores, margins, rival_scores
from stablib.engine.network.gradients import (
    Gradients,
    gradient_doubts,
    gradients_for,
    input_gradient,
    score_gap,
    vanishing_share,
)
from stablib.engine.network.graph import Chain
from stablib.engine.network.inputs import (
    BoxOrAuto,
    batch_size,
    batches,
    gathered,
)
from stablib.engine.network.isolation import compiling, isolated
from stablib.engine.network.setup import Setup, set_up
from stablib.engine.network.surrogates import through_steps
from stablib.engine.resuming import in_parts
from stablib.engine.schedule import Schedule, Step, check_time, scheduled
from stablib.engine.trees.bracket import solved
from stablib.engine.trees.ensemble import has_trees

SOFTNESSES = (0.3, 0, 0.1, 1)  # with which the starts of `robust_error` begin, in turn
_CLOSE, _STUCK = 0.3, 0.99  # shares of the clean gap that a start has left
_SHARP = 0.3  # the last share of a descent, which follows the true slopes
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


class _Effort(NamedTuple):
    steps: int
    targets: int
    restarts: int
    seed: int


_USUAL_EFFORT = _Effort(steps=30, targets=9, restarts=2, seed=0)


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
    threat, effort = Threat(epsilon, norm), _Effort(steps, targets, restarts, seed)
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, box, threshold, scale)
        broken = _least_margins(setup, y, threat, effort, schedule) <= 0
    return int(broken.sum()) / len(broken)


@isolated
def least_margins(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat,
    *,
    seconds: float | None = None,
    threshold: float | None = None,
    scale: Any = None,
) -> Tensor:
    """Return the least margin found for each row: positive unless `robust_error` counts the row."""
    with scheduled(seconds) as schedule:
        setup = set_up(model, x, threat.box, threshold, scale)
        return _least_margins(setup, y, threat, _USUAL_EFFORT, schedule)


def _least_margins(
    setup: Setup, y: Any, threat: Threat, effort: _Effort, schedule: Schedule
) -> Tensor:
    if has_trees(setup) or (setup.table and setup.table.has_gaps):
        return _margins_by_distance(setup, y, threat, effort.seed, schedule)
    classifier, x, y = setup.searched.classifier, setup.searched.x, setup.class_numbers(y)
    gradients = functools.cache(lambda: gradients_for(classifier, x))
    generator = torch.Generator(x.device).manual_seed(effort.seed)
    threat, flat = threat.on(setup.searched), x.flatten(1)
    clean_scores, predicted = classifier.scores_and_labels(x)
    rivals = rival_scores(clean_scores, y).topk(min(effort.targets, classifier.classes - 1)).indices
    least = _signed_margins(clean_scores, predicted, y)

    def attacked(target: Tensor, rows: Tensor) -> Tensor:
        clean_gap, i = score_gap(lambda _: clean_scores, y, target, x), rows
        for restart in range(2 * effort.restarts):
            if len(i) == 0:
                break
            start = threat.random_points(flat[i], generator) if restart else flat[i]
            gap = functools.partial(gradients().gap, labels=y[i], targets=target[i])
            softness = SOFTNESSES[restart % len(SOFTNESSES)]
            points, lowest = _descend(
                gap, flat[i], start, threat, steps=effort.steps, softness=softness
            )
            found = classifier.scores_and_labels(points.view(-1, *x.shape[1:]))
            least[i] = least[i].minimum(_signed_margins(*found, y[i]))
            # A new start is worth its cost where this one came close, or never got going.
            is_worth_it = lowest < _CLOSE / (restart + 1) * clean_gap[i]
            if restart == 0:
                is_worth_it |= lowest > _STUCK * clean_gap[i]
            i = i[(least[i] > 0) & is_worth_it]
        return least[rows]

    def by_labels(rows: Tensor) -> Tensor:
        box = setup.searched.box
        found = witnesses(classifier, x[rows], box, threat.norm, "low", seed=effort.seed, starts=x)
        return least[rows].masked_fill(found.distance <= threat.epsilon, 0)

    def step(name: str, work: Callable[[Tensor], Tensor]) -> Step:
        rows = (least > 0).nonzero()[:, 0]
        return Step(name, rows, batch_size(x), work, least.__setitem__, generator=generator)

    def steps() -> Iterator[Step]:
        for k, target in enumerate(rivals.T, 1):
            yield step(f"the attack on rival {k}", functools.partial(attacked, target))
        if gradients().masked:
            yield step("the search by labels", by_labels)
        if (least > 0).any() and threat.epsilon:
            doubts.extend(gradient_doubts(gradients(), x[least > 0]))

    doubts: list[str] = []
    if schedule.seconds is None:
        schedule.run(steps())
    else:
        schedule.run_to_deadline(steps(), (), widths=lambda: (least > 0).double())
    schedule.warn_if_cut_short("the robust error may be too low", stacklevel=5)
    for doubt in doubts:
        warnings.warn(f"the robust error may be too low: {doubt}", DoubtfulResult, stacklevel=4)
    return least


def _margins_by_distance(
    setup: Setup, y: Any, threat: Threat, seed: int, schedule: Schedule
) -> Tensor:
    """Where no gradient leads to a possible row: 0 if a row is wrong or near enough, and else 1."""
    if has_trees(setup):
        y, exact = (
            setup.class_numbers(y),
            solved(setup, threat.norm, schedule, epsilon=threat.epsilon),
        )
        predicted, distance = exact.labels, exact.upper
    else:
        predicted, y = setup.classifier.labels(setup.x), setup.class_numbers(y)
        search(upper := Witnesses(setup, threat.norm, "default", seed=seed), schedule)
        distance = upper.found()[0]
    schedule.warn_if_cut_short("the robust error may be too low", stacklevel=6)
    return ((predicted == y) & (distance > threat.epsilon)).double()


def _signed_margins(scores: Tensor, predicted: Tensor, y: Tensor) -> Tensor:
    """The model's own label decides the sign, since ties and rounding may disagree with it."""
    found = margins(scores, y).nan_to_num()
    return found.clamp(min=torch.finfo(found.dtype).tiny).where(predicted == y, found.clamp(max=0))


def _descend(
    gap: Callable[..., tuple[Tensor, Tensor]],
    x: Tensor,
    start: Tensor,
    threat: Threat,
    *,
    steps: int,
    softness: float,
) -> tuple[Tensor, Tensor]:
    """Return the best point seen and its gap.

    The steps and the blur of the slopes shrink to nothing.
    """
    project = threat.projection(x)
    points = best = project(start.clone())
    lowest = x.new_full((len(x),), math.inf)
    for step in range(steps + 1):
        left = 1 - step / steps
        blurred = softness and left > _SHARP
        value, gradient = gap(
            points, softness=lowest.new_full((len(x),), softness * left**2) if blurred else None
        )
        best = torch.where((value < lowest)[:, None], points, best)
        lowest = torch.minimum(lowest, value)
        points = project(points.add(threat.steepest(gradient), alpha=-2 * threat.epsilon * left**2))
    return best, lowest
