"""Global Lipschitz bounds of a model, from l2 to l2, in float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stablib.engine.certificates.core.eclipse import output_gram, within_range
from stablib.engine.certificates.core.guard import ask
from stablib.engine.certificates.core.operators import stretched
from stablib.engine.certificates.tuning.eclipse import tuned_multipliers
from stablib.engine.network.classifier import prepare
from stablib.engine.network.graph import Graph, Node
from stablib.engine.network.isolation import isolated
from stablib.engine.network.layers import Activation, Affine, Dense, Reshape

METHODS = ("spectral", "eclipse", "tuned")
CHEAPEST = "frobenius"  # far looser than any of those, but it decomposes no matrix
_FEW_CLASSES = 100  # whose square matrix costs nothing
_MIXING_ERROR = 1e-12  # covers the rounding of a QR factorisation


@isolated
def lipschitz_bound(
    model: nn.Module, input_shape: Sequence[int] | int, *, method: str = "eclipse"
) -> float:
    """Bound the Lipschitz constant of the model's output from above, in evaluation mode.

    Args:
        input_shape: the shape of one sample, without a batch axis.
        method: "spectral" (the product of operator norms), "eclipse" (ECLipsE-Fast on the final
            run of dense layers) or "tuned" (the same with optimised multipliers).

    Raises:
        UnsupportedModel: naming an operation for which no sound bound is known.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    shape = (input_shape,) if isinstance(input_shape, int) else tuple(input_shape)
    generator = torch.Generator("cpu").manual_seed(0)
    classifier, x = prepare(
        model, torch.rand(3, *shape, generator=generator, device="cpu"), labelled=False
    )
    return chain_bound(classifier.graph(x), method)


def chain_bound(chain: Graph, method: str) -> float:
    found = grams(_with_few_outputs(chain)[0], method)
    bound = min(float(torch.linalg.eigvalsh(gram)[-1].sqrt()) for gram in found)
    # Softmax and the sigmoid only shrink differences; log-softmax can stretch them.
    return bound * math.sqrt(len(chain.last.bias)) if chain.head == "log_softmax" else bound


def pair_constants(chain: Graph, method: str, labels: Tensor | None = None) -> Tensor:
    """Return L, where L[j, k] bounds the Lipschitz constant of score j less score k.

    Given `labels`, it has only their rows.
    """
    # Differences from the first row give the same pairs, without cancellation when rows are alike.
    centred = Dense(chain.last.weight - chain.last.weight.mean(0), chain.last.bias)
    few, mixing = _with_few_outputs(chain.ending_in(centred))
    found, rows = torch.stack(grams(few, method)), slice(None) if labels is None else labels
    if mixing is None:
        own, across = found.diagonal(dim1=1, dim2=2), found[:, rows]
    else:
        mixed = mixing @ found
        own, across = (mixed * mixing).sum(2), mixed[:, rows] @ mixing.T
        own = own + _MIXING_ERROR * own.amax(1, keepdim=True)
    total = own[:, rows, None] + own[:, None]
    return (total * (1 + 1e-12) - 2 * across).clamp_(min=0).amin(0).sqrt_()


def _with_few_outputs(chain: Graph) -> tuple[Graph, Tensor | None]:
    """With more classes than features, split the last weight as Q R, end in R, and return Q too."""
    classes, features = chain.last.weight.shape
    if classes <= max(features, _FEW_CLASSES):
        return chain, None
    mixing, weight = torch.linalg.qr(chain.last.weight)
    return chain.ending_in(Dense(weight, chain.last.bias[:features])), mixing


def grams(chain: Graph, method: str) -> list[Tensor]:
    """Return matrices G, each such that any c·scores has Lipschitz constant at most √(cᵀGc)."""
    for layer in chain.layers:
        if isinstance(layer, Affine) and layer.weight.any():
            within_range(layer.weight.square())
    layers, zero = list(chain.layers[:-1]), chain.last.weight @ chain.last.weight.T * 0
    weights, activated = [chain.last.weight], False
    # Peel off the final run of dense layers and monotone activations, which ECLipsE can take.
    while layers and method not in ("spectral", "rough", CHEAPEST):
        layer = layers[-1]
        if isinstance(layer, Dense):
            joined = [layer.weight, weights[0]] if activated else [weights[0] @ layer.weight]
            weights = [*joined, *weights[1:]]
            if not all(weight.any() for weight in (layer.weight, *weights)):
                return [zero]
            within_range(weights[0].square())
            activated = False
        elif isinstance(layer, Activation) and layer.slopes.lowest >= 0:
            weights[0], activated = weights[0] * layer.slopes.highest, True
        elif not isinstance(layer, Reshape):
            break
        layers.pop()
    stretch = _value_bounds(chain.nodes[: len(layers)], method)[-1]
    if not (stretch and all(weight.any() for weight in weights)):
        return [zero]
    found = [gram * stretch**2 for gram in output_grams(weights, method == "tuned", chain.tuning)]
    return [within_range(gram) for gram in found]


def output_grams(
    weights: Sequence[Tensor], tuned: bool, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """Return ECLipsE-Fast's matrix for dense layers and, if asked, one tuned in `dtype` too."""
    first, later = weights[0] @ weights[0].T, weights[1:]
    found = [output_gram(first, later)]
    if tuned and later and found[0].any():
        found.append(output_gram(first, later, ask(tuned_multipliers, first, later, dtype)))
    return found


def _value_bounds(nodes: Sequence[Node], method: str) -> list[float]:
    """Return a Lipschitz constant of the input and of each output. Only a constant gets 0."""
    bounds = [1.0]
    for layer, sources in nodes:
        bounds.append(stretched(layer, [bounds[s] for s in sources], method))
        if bounds[-1]:
            within_range(torch.tensor(bounds[-1], dtype=torch.float64, device="cpu") ** 2)
    return bounds
