"""Measurements that check paper A's trends against other explanations. Each returns rows."""

import math
from contextlib import suppress

import torch
from torch import nn

from stablib.bounds.norms import model_norms
from stablib.engine.attacks.distance import boundary_distance
from stablib.engine.certificates.core.operators import spectral_norm
from stablib.engine.certificates.lipschitz import lipschitz_bound
from stablib.engine.network.classifier import margins, percentile, prepare
from stablib.engine.network.inputs import batches
from stablib.engine.network.isolation import isolated
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.stability import standard_error
from stablib.experiments.jobs import Rows
from stablib.training.data import Data
from stablib.training.loop import accuracy


@isolated
def two_measures(model: nn.Module, data: Data, points: int | None) -> Rows:
    """Measure the test rows "attack" and "co-stability" of `stability`, at far less cost.

    A network with steps has no Lipschitz constant, and so no co-stability.
    """
    classifier, x = prepare(model, data.test.head(points).x)
    bounds = {"attack": boundary_distance(model, x).distance}
    with suppress(UnsupportedModel):
        constant = lipschitz_bound(model, x.shape[1:])
        bounds["co-stability"] = margins(*classifier.scores_and_labels(x)) / constant
    shared = {"split": "test", "points": len(x), "test_accuracy": accuracy(model, data.test)}
    return [
        {
            "bound": name,
            "mean": float(values.mean()),
            "stderr": standard_error(values.cpu().numpy()),
        }
        | shared
        for name, values in bounds.items()
    ]


@isolated
def co_stability_bracket(model: nn.Module, data: Data, points: int | None) -> Rows:
    """Divide the mean score gap on test points by each end of a bracket on the constant L.

    ECLipsE's bound is at least the constant, and the largest Jacobian norm found is at most it.
    """
    classifier, x = prepare(model, data.test.head(points).x)
    gap = float(margins(*classifier.scores_and_labels(x)).mean())
    jacobians = torch.vmap(torch.func.jacrev(lambda sample: classifier.model(sample[None])[0]))
    steepest = max(spectral_norm(jacobians(x[i]).flatten(2)) for i in batches(x, 2**17))
    constants = {"ECLipsE": lipschitz_bound(model, x.shape[1:]), "Jacobian": steepest}
    shared = {"points": len(x), "test_accuracy": accuracy(model, data.test)}
    return [
        {"end": end, "constant": constant, "mean": gap / constant if constant else math.nan}
        | shared
        for end, constant in constants.items()
    ]


def high_effort(model: nn.Module, data: Data, points: int | None) -> Rows:
    """Return the mean distance by the default search, and with a thorough one added."""
    x = data.test.head(points).x
    default = boundary_distance(model, x).distance
    high = boundary_distance(model, x, effort="high").distance.minimum(default)
    return [{"points": len(x), "default": float(default.mean()), "high": float(high.mean())}]


@torch.no_grad()
def weight_norms(model: nn.Module, data: Data) -> Rows:
    """Paper B's predictors: norm products with BatchNorm folded in, and the training margin."""
    train, norms = data.train, model_norms(model, data.train.x[:2])
    gaps = torch.cat([margins(model(train.x[i]), train.y[i]) for i in batches(train.x)])
    row = {"log10_frobenius": norms.log_product() / math.log(10), "gamma": percentile(gaps, 5)}
    row["log10_spectral"] = sum(math.log10(spectral_norm(weight)) for weight in norms.matrices)
    return [row | {"test_accuracy": accuracy(model, data.test)}]
