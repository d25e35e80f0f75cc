"""Lower bounds on the distance to the decision boundary."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stablib.attacks.projection import check_norm
from stablib.certificates.ellipsoid import cost_per_point, local_radius
from stablib.certificates.lipschitz import METHODS as GLOBAL_METHODS
from stablib.certificates.lipschitz import pair_constants
from stablib.network.classifier import Classifier, margins, prepare
from stablib.network.inputs import batches
from stablib.network.isolation import isolated
from stablib.network.layers import RELU, Dense, Reshape, relu_mlp
from stablib.network.tracing import UnsupportedModel
from stablib.progress import counted

METHODS = (*GLOBAL_METHODS, "local")
LOCAL_BUDGET = 1e10  # multiplications per point and pass: above it, "auto" on a CPU skips "local"
ROUNDING = 1e-9  # given up from every radius, to cover float64 rounding


@isolated
def certified_radius(
    model: nn.Module,
    x: Any,
    *,
    method: str = "auto",
    norm: str = "l2",
    threshold: float | None = None,
) -> Tensor:
    """For each row of x, a radius within which the predicted label provably stays the same.

    Args:
        method: "spectral", "eclipse" or "tuned" divide each score gap by a global Lipschitz bound
            for that pair of classes; "local" bounds a ReLU MLP around each point; "auto" takes
            the largest radius among those that apply.
        norm: "l2", or "linf" for the largest cube within that ball.
        threshold: as in `boundary_distance`.

    Returns:
        A float64 tensor on x's device. The radii hold in all of space, and so in any box.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.
    """
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")
    classifier, inputs = prepare(model, x, threshold=threshold)
    radii = certificates(classifier, inputs, None if method == "auto" else [method], norm)
    return (
        torch.stack(list(radii.values())).amax(0).to(x.device if isinstance(x, Tensor) else "cpu")
    )


def certificates(
    classifier: Classifier, x: Tensor, methods: Sequence[str] | None = None, norm: str = "l2"
) -> dict[str, Tensor]:
    """The radii by each method; by default, by the strongest global one and the local one."""
    check_norm(norm)
    chain = classifier.sided(classifier.chain(x))
    dense = relu_mlp(chain)
    if methods is None:
        affordable = dense and (x.is_cuda or cost_per_point(dense) <= LOCAL_BUDGET)
        methods = ["tuned", "local"] if affordable else ["tuned"]
    if "local" in methods and not dense:
        others = (a for a in chain.layers if not isinstance(a, Dense | Reshape) and a != RELU)
        other = next(others, RELU)  # or else it has a ReLU ahead of every dense layer
        raise UnsupportedModel(
            "the local certificate takes dense layers with ReLU between them, but the model has "
            f"{getattr(other, 'name', type(other).__name__)}; use method='auto'"
        )
    own_scores, labels = classifier.scores_and_labels(x)
    scores = torch.cat([chain(x[i].double()) for i in batches(x, 2**17)])
    gaps = scores.gather(1, labels[:, None]) - scores

    kept = _steady_share(classifier.dtype, scores, own_scores, labels) * (1 - ROUNDING)
    kept /= math.sqrt(x[0].numel()) if norm == "linf" else 1

    def by_constants(method: str) -> Tensor:
        ratios = gaps / pair_constants(chain, method)[labels]
        # A gap of 0 that nothing can change gives 0 / 0. The label then rests on a tie.
        ratios = ratios.nan_to_num_(0, math.inf, 0).scatter_(1, labels[:, None], math.inf)
        return ratios.amin(1).clamp_(min=0)

    radii = {m: by_constants("eclipse" if m == "local" else m) for m in methods}
    if "local" in methods and dense and len(dense) > 1:
        known = radii["local"]
        rows = ((known > 0) & known.isfinite()).nonzero()[:, 0]
        size = max(x[0].numel(), *(len(layer.bias) ** 2 for layer in dense[:-1]))
        for part in counted("certifying", batches(x[rows], 2**22, size)) if len(rows) else ():
            i = rows[part]
            found = local_radius(dense, x[i].flatten(1).double(), labels[i], known[i])
            known[i] = torch.fmax(known[i], found)
    return {method: (radius * kept).nan_to_num(0, math.inf) for method, radius in radii.items()}


def _steady_share(dtype: torch.dtype, exact: Tensor, rounded: Tensor, labels: Tensor) -> Tensor:
    """The share of each margin that outlasts the rounding seen in a half-precision model."""
    if torch.finfo(dtype).bits > 16:
        return exact.new_ones(len(exact))
    stray = (rounded - exact).abs().max() + torch.finfo(dtype).eps * exact.abs().max()
    return (1 - 2 * stray / margins(exact, labels).clamp(min=0)).nan_to_num_(0).clamp_(0, 1)
