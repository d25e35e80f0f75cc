"""ECLipsE (Xu and Sivaranjani): a Lipschitz bound for dense layers, built one layer at a time.

With activation slopes in [0, 1] and M = I to begin with, each hidden layer W gives

    F = W M⁻¹ Wᵀ,    M ← Λ - Λ F Λ / 4,

and the last layer has Lipschitz constant at most √λmax(W M⁻¹ Wᵀ). Any positive diagonal Λ is sound
as long as each M has a Cholesky factor, so Λ can be tuned freely and checked afterwards.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.schedule import check_time

RANGE = 1e200
# On the logarithms of Λ, and on the logit of its share. They keep each M well away from singular.
LOG_LIMIT, LOGIT_LIMIT = 8, 5


def within_range(squares: Tensor) -> Tensor:
    """Refuse what is near the ends of float64. A bound that underflowed to 0 would certify all."""
    if not 1 / RANGE < squares.abs().max() < RANGE:
        raise UnsupportedModel(
            "the weights, or the bound that they multiply to, lie too near the ends of float64's "
            "range. Rescale the layers, so that their products stay between 1e-100 and 1e100"
        )
    return squares


def output_gram(
    first: Tensor, later: Sequence[Tensor], multipliers: Sequence[Tensor] = ()
) -> Tensor:
    """Return the last layer's F, from the first layer's W Wᵀ and the later weights.

    An output c·g(x) has Lipschitz constant at most √(cᵀFc). `multipliers` has a vector for each
    hidden layer: the logarithms of Λ's relative sizes, then the logit of the share of the largest
    valid Λ to take. Zeros, or none at all, give ECLipsE-Fast.
    """
    gram = first
    for layer, weight in enumerate(later):
        check_time()
        if not gram.any():
            return later[-1].new_zeros(len(later[-1]), len(later[-1]))
        if gram.dtype == torch.float64:  # in any other type it only serves tuning
            within_range(gram)
        logs = multipliers[layer].nan_to_num(0) if multipliers else gram.new_zeros(len(gram) + 1)
        root = (logs[:-1].clamp(-LOG_LIMIT, LOG_LIMIT) / 2).exp()
        share = logs[-1].clamp(-LOGIT_LIMIT, LOGIT_LIMIT).sigmoid()
        scaled = root[:, None] * gram * root
        top = torch.linalg.eigvalsh(scaled)[-1]
        # With Λ = 4 share root² / top, this is M with Λ^½ taken out on both sides.
        inner = torch.eye(len(gram), dtype=gram.dtype, device=gram.device) - share / top * scaled
        whitened = torch.linalg.solve_triangular(
            torch.linalg.cholesky(inner), (weight / root).T, upper=False
        )
        gram = whitened.T @ whitened * (top / (4 * share))
    return gram
