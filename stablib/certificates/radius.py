"""Lower bounds on the distance to the decision boundary."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stablib.certificates.ellipsoid import cost_per_point, local_radius
from stablib.certificates.lipschitz import METHODS as GLOBAL_METHODS
from stablib.certificates.lipschitz import pair_constants
from stablib.network.classifier import Classifier, batches, isolated, prepare
from stablib.network.layers import RELU, Dense, Reshape, relu_mlp, two_sided
from stablib.network.tracing import UnsupportedModel

METHODS = (*GLOBAL_METHODS, "local")
LOCAL_BUDGET = 1e10  # multiplications per point and pass: above it, "auto" on a CPU skips "local"
ROUNDING = 1e-9  # given up from every radius, to cover float64 rounding


@isolated
def certified_radius(model: nn.Module, x: Tensor, *, method: str = "auto") -> Tensor:
    """For each row of x, an l2 radius within which the predicted label provably stays the same.

    Args:
        method: "spectral", "eclipse" or "tuned" divide each score gap by a global Lipschitz bound
            for that pair of classes; "local" bounds a ReLU MLP around each point; "auto" takes
            the largest radius among those that apply.

    Returns:
        A float64 tensor on x's device. The radii hold in all of space, and so in any box.

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.
    """
    if method not in ("auto", *METHODS):
        raise ValueError(f"method must be one of auto, {', '.join(METHODS)}, not {method!r}")
    classifier, inputs = prepare(model, x)
    radii = certificates(classifier, inputs, None if method == "auto" else [method])
    return (
        torch.stack(list(radii.values())).amax(0).to(x.device if isinstance(x, Tensor) else "cpu")
    )


def certificates(
    classifier: Classifier, x: Tensor, methods: Sequence[str] | None = None
) -> dict[str, Tensor]:
    """The radii by each method; by default, by the strongest global one and the local one."""
    chain = two_sided(classifier.chain(x))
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
    labels = classifier.labels(x)
    scores = torch.cat([chain(x[i].double()) for i in batches(x, 2**17)])
    gaps = scores.gather(1, labels[:, None]) - scores

    def by_constants(method: str) -> Tensor:
        ratios = gaps / pair_constants(chain, method)[labels]
        # A gap of 0 that nothing can change gives 0 / 0. The label then rests on a tie.
        ratios = ratios.nan_to_num_(0, math.inf, 0).scatter_(1, labels[:, None], math.inf)
        return ratios.amin(1).clamp_(min=0)

    radii = {m: by_constants("eclipse" if m == "local" else m) for m in methods}
    if "local" in methods and dense and len(dense) > 1:
        known = radii["local"]
        rows = ((known > 0) & known.isfinite()).nonzero()[:, 0]
        for part in batches(x[rows]) if len(rows) else ():
            i = rows[part]
            found = local_radius(dense, x[i].flatten(1).double(), labels[i], known[i])
            known[i] = torch.fmax(known[i], found)
    return {method: radius * (1 - ROUNDING) for method, radius in radii.items()}
