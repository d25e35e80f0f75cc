"""What paper A measures on a trained network: stability, and the bounds on it."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from stablib.engine.attacks.distance import boundary_distance
from stablib.engine.certificates.lipschitz import lipschitz_bound
from stablib.engine.certificates.radius import certificates
from stablib.engine.network.classifier import margins, prepare
from stablib.engine.network.inputs import batches
from stablib.engine.network.isolation import isolated
from stablib.engine.resuming import in_parts
from stablib.engine.stability import measure_stability, standard_error
from stablib.experiments.jobs import Rows
from stablib.training.data import Data
from stablib.training.loop import accuracy
from stablib.training.models import Heaviside

PAPER_RADII = (0.002, 0.01, 0.05, 0.1)  # of paper A's short version
FULL_RADII = (0.01, 0.05, 0.1, 0.2, 0.5, 1, 2)  # of its full version, at second hand


def accuracies(model: nn.Module, data: Data) -> Rows:
    """Return the accuracy on each split."""
    return [{f"{name}_accuracy": accuracy(model, split) for name, split in data.splits.items()}]


@isolated
def stability(
    model: nn.Module, data: Data, points: int | None, local_points: int, train_share: float = 1.0
) -> Rows:
    """Return for each split the mean of each bound on the distance, in all of space.

    "attack" is the upper bound; "co-stability" is paper A's mean score gap over ECLipsE's
    constant, and "paper" the same over √2. The rest are certificates. `looseness` is the attack's
    mean over the bound's, on the same points. The training split gets `train_share` of both counts.
    """
    # One batch for both splits, so that the global constants are computed once.
    parts = list(_first(data, points, train_share).values())
    classifier, x = prepare(model, torch.cat(parts))
    bounds = {"attack": boundary_distance(model, x).distance}
    bounds["co-stability"] = margins(*classifier.scores_and_labels(x)) / torch.tensor(
        lipschitz_bound(model, x.shape[1:]), device=x.device
    )
    bounds["paper"] = bounds["co-stability"] / math.sqrt(2)
    bounds |= certificates(classifier, x, ["spectral", "eclipse", "tuned"])
    rows, shared = [], {"test_accuracy": accuracy(model, data.test)}
    for i, (name, part) in enumerate(zip(data.splits, parts, strict=True)):
        own = {key: b.split([len(p) for p in parts])[i].cpu().numpy() for key, b in bounds.items()}
        few = part[: len(_first(data, local_points, train_share)[name])]
        # Lightly, or the wider networks would get more tuning, and that would pass for a trend.
        local = certificates(classifier, few, ["local"], light_tuning=True)["local"].cpu().numpy()
        own["local"] = np.maximum(local, own["tuned"][: len(few)])
        for bound, values in own.items():
            looseness = own["attack"][: len(values)].mean() / values.mean()
            summary = {"mean": float(values.mean()), "stderr": standard_error(values)}
            summary |= {"points": len(values), "looseness": float(looseness), **shared}
            rows.append({"split": name, "bound": bound, "not_found": _infinite(values), **summary})
    return rows


def _first(data: Data, points: int | None, train_share: float) -> dict[str, Tensor]:
    train = data.train.head(points).x
    return {"train": train[: math.ceil(len(train) * train_share)], "test": data.test.head(points).x}


def _infinite(values: np.ndarray) -> int:
    return int(np.isinf(values).sum())


@isolated
def batch_norm_readings(model: nn.Sequential, data: Data, points: int | None) -> Rows:
    """Normalised co-stability on test points, with BatchNorm folded into L and with it left out.

    The second is no certificate, since that L belongs to another function.
    """
    classifier, x = prepare(model, data.test.head(points).x)
    gap = float(margins(*classifier.scores_and_labels(x)).mean())
    bare = nn.Sequential(*(layer for layer in model if not isinstance(layer, nn.BatchNorm1d)))
    return [
        {"reading": reading, "mean": gap / lipschitz_bound(chain, x.shape[1:])}
        for reading, chain in (("folded", model), ("left out", bare))
    ]


def radius_grid_protocol(
    model: nn.Module,
    data: Data,
    points: int | None,
    radii: Sequence[float] = PAPER_RADII,
    train_share: float = 1.0,
) -> Rows:
    """Paper A's protocol: the smallest of the radii at which any of three Foolbox attacks succeeds.

    The paper does not say what becomes of the other points, so both readings are returned:
    `capped` counts them at the largest radius, and `resolved_mean` leaves them out.
    """
    rows, shared = [], {"test_accuracy": accuracy(model, data.test)}
    for name, x in _first(data, points, train_share).items():
        smallest = _smallest_radii(model, x, radii)
        resolved = smallest.isfinite()
        row = {"split": name, "points": len(x), "unresolved": float((~resolved).float().mean())}
        row["capped"] = float(smallest.clamp(max=max(radii)).mean())
        rows.append(row | {"resolved_mean": float(smallest[resolved].mean())} | shared)
    return rows


def _smallest_radii(model: nn.Module, x: Tensor, radii: Sequence[float]) -> Tensor:
    return in_parts("Foolbox", batches(x), lambda i: _smallest_radius(model, x[i], radii), x)


def _smallest_radius(model: nn.Module, x: Tensor, radii: Sequence[float]) -> Tensor:
    import foolbox  # slow to import, and needed only here

    classifier, x = prepare(model, x)  # a copy, since Foolbox fills the gradients of the weights
    for layer in classifier.model.modules():
        if isinstance(layer, Heaviside):  # Foolbox needs a slope, so it gets the one of training
            layer.train()
    wrapped = foolbox.PyTorchModel(classifier.model, bounds=(0, 1), device=x.device)
    labels, radii = classifier.labels(x), sorted(radii)
    with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []), torch.enable_grad():
        torch.manual_seed(0)
        successes = foolbox.attacks.L2DeepFoolAttack()(wrapped, x, labels, epsilons=radii)[2]
        smallest = x.new_tensor(radii)[:, None].where(successes, math.inf).amin(0)
        for attack, radius in product((foolbox.attacks.FGM(), foolbox.attacks.L2PGD()), radii):
            # A point that is resolved within this radius has nothing to gain from it.
            if len(rows := (smallest > radius).nonzero()[:, 0]):
                smallest[rows[attack(wrapped, x[rows], labels[rows], epsilons=radius)[2]]] = radius
    return smallest


def accuracy_curves(model: nn.Module, data: Data, points: int) -> Rows:
    """Certified and attacked test accuracy against the l2 radius."""
    test = data.test.head(points)
    result = measure_stability(model, test.x, test.y)
    curves = result.accuracy_curves(np.geomspace(0.01, 4, 60).tolist())
    return list(curves.assign(points=len(test)).to_dict("records"))


def boundary_images(model: nn.Module, data: Data, count: int) -> Rows:
    """Test images and their nearest boundary points within [0, 1], as hexadecimal pixels."""
    x = data.test.head(count).x
    result = measure_stability(model, x, box=(0, 1))
    return [
        {
            "predicted": row["predicted"],
            "becomes": row["boundary_class"],
            "distance": row["upper"],
            "certified": row["lower"],
            "channels": x.shape[1],
            "image": _hex(x[i]),
            "point": _hex(result.points[i]),
        }
        for i, row in enumerate(result.samples.to_dict("records"))
        if row["found"]
    ]


def _hex(image: Tensor) -> str:
    return "x" + (image * 65535).round().cpu().numpy().astype(">u2").tobytes().hex()


# One table must not mix the results of two local certificates.
for _function in (stability, accuracy_curves, boundary_images):
    vars(_function)["revision"] = 3
