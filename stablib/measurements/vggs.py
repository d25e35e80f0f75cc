"""What paper B measures on a trained network: errors under attack, margins and norms."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from stablib.bounds import arc
from stablib.bounds.norms import model_norms
from stablib.engine.attacks.distance import witnesses
from stablib.engine.attacks.within_radius import Threat, least_margins, pgd, robust_error
from stablib.engine.network.classifier import margins, percentile, prepare
from stablib.engine.network.inputs import batches
from stablib.engine.network.isolation import flushing_denormals, isolated
from stablib.experiments.fingerprint import fingerprint
from stablib.experiments.jobs import Rows
from stablib.training.data import Data, Split

PERCENTILES = (1, 3, 5)
PAPER_STEPS = 40  # of PGD in measurement
# The paper's protocol holds for every network, also for one that has collapsed to a constant.
_pgd = functools.partial(pgd, box=(0, 1), check_gradient=False)


def gaps_and_norms(
    model: nn.Module, data: Data, epsilon: float, steps: int, points: int | None
) -> Rows:
    """Paper B's measurements by its own protocol: errors, training margins and norm products.

    Clean figures use whole splits. Robust ones use PGD on the first `points` of each split.
    """
    robust = {name: _attacked(model, s, points, epsilon, steps) for name, s in data.splits.items()}
    return [_errors(model, data, robust) | _norms(model, data, epsilon)]


def strongest_gaps(
    model: nn.Module, data: Data, epsilon: float, train_points: int, test_points: int
) -> Rows:
    """Measure what `gaps_and_norms` does, by our strongest attack.

    That is the worst of PGD-40, `robust_error` and the boundary search for each image. The columns
    that begin with `pgd` hold PGD-40 alone. With no `test_points`, no test image is looked at.
    """
    row, robust = dict[str, float](), {}
    for name, points in (("train", train_points), ("test", test_points)):
        if points:
            part = data.splits[name].head(points)
            by_pgd = _attacked(model, part, None, epsilon, PAPER_STEPS)
            robust[name] = _strengthened(model, part, by_pgd, epsilon)
            row |= {f"{name}_points": len(part), f"pgd_{name}_error": _error(by_pgd)}
    with torch.no_grad():
        row["score_spread"] = float(model(data.train.head(train_points).x).std(1).mean())
    return [_errors(model, data, robust) | _norms(model, data, epsilon) | row]


def unused_error(model: nn.Module, data: Data, epsilon: float, points: int) -> Rows:
    """Return PGD-40's error on training images that the run's subset left out."""
    if not data.unused:
        raise ValueError("this run trains on every image; give it a smaller n")
    return [{"unused_error": _error(_attacked(model, data.unused, points, epsilon, PAPER_STEPS))}]


def both_targets(model: nn.Module, data: Data, epsilon: float, points: int) -> Rows:
    """Score the authors' attack against the true label, when it aims at that or at the prediction.

    Their attack is PGD-20 with no random start, and their code aims it at the prediction.
    """
    row = {}
    attack = functools.partial(
        _pgd, model, epsilon=epsilon, steps=20, step_size=epsilon / 4, random_start=False
    )
    for name, split in data.splits.items():
        part = split.head(points)
        with torch.no_grad():
            predicted = torch.cat([model(part.x[i]).argmax(1) for i in batches(part.x)])
        with flushing_denormals():
            moved = attack(part.x, part.y)
            row[f"true_target_{name}_error"] = _error(_margins(model, Split(moved, part.y)))
            if (is_wrong := predicted != part.y).any():  # elsewhere the two attacks are one
                moved[is_wrong] = attack(part.x[is_wrong], predicted[is_wrong])
        row[f"predicted_target_{name}_error"] = _error(_margins(model, Split(moved, part.y)))
    return [row]


@isolated
@flushing_denormals()
def _strengthened(model: nn.Module, part: Split, by_pgd: Tensor, epsilon: float) -> Tensor:
    """Lower these margins by further attacks. Each gets only the images that are still standing."""
    least = by_pgd.clone()
    if len(rows := (least > 0).nonzero()[:, 0]):
        found = least_margins(model, part.x[rows], part.y[rows], Threat(epsilon))
        least[rows] = least[rows].minimum(found)
    if len(rows := (least > 0).nonzero()[:, 0]):
        classifier, x = prepare(model, part.x[rows])
        nearest = witnesses(classifier, x, (0, 1), "linf", "default", recheck=False)
        # A witness that is too far still shows the way, so it is pulled into the ball.
        points = Threat(epsilon).projection(x)(nearest.points.where(nearest.points.isfinite(), x))
        found = _margins(model, Split(points, part.y[rows]))
        found = found.clamp(max=0).where(nearest.distance <= epsilon, found)
        least[rows] = least[rows].minimum(found)
    return least


def _errors(model: nn.Module, data: Data, attacked: dict[str, Tensor]) -> dict[str, float]:
    row = {}
    for name, robust in attacked.items():
        for kind, values in (("clean", _margins(model, data.splits[name])), ("robust", robust)):
            row[f"{kind}_{name}_error"] = _error(values)
            if name == "train":
                row |= {f"{kind}_margin_{k}": percentile(values, k) for k in PERCENTILES}
    for kind in ("clean", "robust") if "test" in attacked else ():
        row[f"{kind}_gap"] = row[f"{kind}_test_error"] - row[f"{kind}_train_error"]
    return row


def _error(values: Tensor) -> float:
    return float((values <= 0).double().mean())


def _norms(model: nn.Module, data: Data, epsilon: float) -> dict[str, float]:
    row = {}
    norms = model_norms(model, data.train.x)
    row["log10_frobenius"] = norms.log_product("frobenius") / math.log(10)
    row["log10_one_inf"] = norms.log_product("1,inf") / math.log(10)
    depth, n = len(norms.matrices), len(data.train)
    row["C_std"] = arc.standard_factor(input_norm=norms.input_norms[2], depth=depth, n=n)
    row["C_adv"] = arc.adversarial_factor(
        input_norm=norms.input_norms[math.inf],
        epsilon=epsilon,
        p=math.inf,
        d=norms.d,
        parameters=sum(w.numel() for w in norms.matrices),
        depth=depth,
        n=n,
    )
    return row


def complexity_bounds(
    model: nn.Module, data: Data, epsilon: float, steps: int, points: int | None
) -> Rows:
    """Bound the robust gap in every way, at the 5th percentile of attacked training margins."""
    gamma, n = percentile(_attacked(model, data.train, points, epsilon, steps), 5), len(data.train)
    bounds = model_norms(model, data.train.x).bounds(n=n, gamma=gamma, epsilon=epsilon, p=math.inf)
    return [
        {
            "bound": bound.name,
            "gamma": gamma,
            "log10_complexity": bound.log10,
            "log10_gap_bound": arc.risk_bound(0, bound, n=n, delta=0.05).log10,
            "shape_only": bound.shape_only,
            "needs": "; ".join(bound.unmet),
        }
        for bound in bounds
    ]


def attack_comparison(
    model: nn.Module, data: Data, epsilon: float, steps: int, points: int
) -> Rows:
    """Robust test error by the paper's PGD and by `robust_error`, on the same points."""
    test = data.test.head(points)
    worst = _attacked(model, data.test, points, epsilon, steps)
    strong = robust_error(model, test.x, test.y, epsilon=epsilon, box=(0, 1))
    return [{"points": len(test), "pgd": _error(worst), "strong": strong}]


@flushing_denormals()
def _attacked(
    model: nn.Module, split: Split, points: int | None, epsilon: float, steps: int
) -> Tensor:
    """Return the first samples' margins under PGD. A run's measurements share one attack."""
    kept, part = _attacks(fingerprint(model), split.fingerprint, epsilon, steps), split.head(points)
    if not kept or len(kept[0]) < len(part):
        moved = _pgd(model, part.x, part.y, epsilon=epsilon, step_size=epsilon / 4, steps=steps)
        kept[:] = [_margins(model, Split(moved, part.y)).minimum(_margins(model, part))]
    return kept[0][: len(part)].to(part.x.device)


@functools.lru_cache(maxsize=4)
def _attacks(*_: Any) -> list[Tensor]:
    return []


@torch.no_grad()
@flushing_denormals()
def _margins(model: nn.Module, split: Split) -> Tensor:
    return torch.cat([margins(model(split.x[i]), split.y[i]) for i in batches(split.x)])


# One table must not mix the results of attacks of two strengths.
vars(attack_comparison)["revision"] = 2
