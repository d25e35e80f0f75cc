"""ECLipsE (Xu and Sivaranjani): a Lipschitz bound for dense layers, built one layer at a time.

With activation slopes in [0, 1] and M = I to begin with, each hidden layer W gives

    F = W M⁻¹ Wᵀ,    M ← Λ - Λ F Λ / 4,

and the last layer has Lipschitz constant at most √λmax(W M⁻¹ Wᵀ). Any positive diagonal Λ is sound
as long as each M has a Cholesky factor, so Λ can be tuned freely and checked afterwards.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from stablib.network.tracing import UnsupportedModel

RANGE = 1e200
TUNING_STEPS, TUNING_RATE = 40, 0.15
START = 0.6  # a share of 0.65, which beats one half on trained networks before any tuning
TUNING_BUDGET = 1.3e11  # in steps × Σ width³, which limits the steps on very wide networks


def within_range(squares: Tensor) -> Tensor:
    """Refuse what is near the ends of float64. A bound that underflowed to 0 would certify all."""
    if not 1 / RANGE < squares.abs().max() < RANGE:
        raise UnsupportedModel(
            "the weights, or the bound that they multiply to, lie too near the ends of float64's "
            "range. Rescale the layers, so that their products stay between 1e-100 and 1e100"
        )
    return squares


def output_grams(
    weights: Sequence[Tensor], tuned: bool, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """G = W M⁻¹ Wᵀ of the last layer by ECLipsE-Fast and, if asked, with tuned multipliers too.

    For each G, the output c·g(x) has Lipschitz constant at most √(cᵀGc).
    """
    first, later = weights[0] @ weights[0].T, weights[1:]
    grams = [_recursion(first, later)]
    if tuned and later and grams[0].any():
        grams.append(_recursion(first, later, _tune(first, later, dtype)))
    return grams


def _recursion(gram: Tensor, weights: Sequence[Tensor], tuning: Sequence[Tensor] = ()) -> Tensor:
    """From the first layer's F to the last layer's.

    `tuning` has a vector for each hidden layer: the logarithms of Λ's relative sizes, then the
    logit of the share of the largest valid Λ to take. All zeros give ECLipsE-Fast.
    """
    for layer, weight in enumerate(weights):
        if not gram.any():
            return weights[-1].new_zeros(len(weights[-1]), len(weights[-1]))
        gram = within_range(gram) if gram.dtype == torch.float64 else gram
        knobs = tuning[layer] if tuning else gram.new_zeros(len(gram) + 1)
        root, share = (knobs[:-1] / 2).exp(), knobs[-1].sigmoid()
        scaled = root[:, None] * gram * root
        top = torch.linalg.eigvalsh(scaled)[-1]
        # With Λ = 4 share root² / top, this is M with Λ^½ taken out on both sides.
        core = torch.eye(len(gram), dtype=gram.dtype, device=gram.device) - share / top * scaled
        whitened = torch.linalg.solve_triangular(
            torch.linalg.cholesky(core), (weight / root).T, upper=False
        )
        gram = whitened.T @ whitened * (top / (4 * share))
    return gram


def _tune(first: Tensor, later: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Adam on the logarithm of the bound, in any `dtype`, since the result is only a proposal."""
    gram = (first / first.diagonal().max()).to(dtype)
    weights = [(weight / weight.norm() * min(weight.shape) ** 0.5).to(dtype) for weight in later]
    tuning = [weight.new_zeros(weight.shape[1] + 1).requires_grad_() for weight in weights]
    steps = int(min(TUNING_STEPS, TUNING_BUDGET // sum(w.shape[1] ** 3 for w in weights)))
    optimiser = torch.optim.Adam(tuning, TUNING_RATE, betas=(0.7, 0.9))
    for knobs in tuning:
        knobs[-1] = START
    for step in range(steps):
        optimiser.zero_grad()
        with torch.enable_grad(), suppress(torch.linalg.LinAlgError):  # too deep for float32
            top = torch.linalg.eigvalsh(_recursion(gram, weights, tuning))[-1]
            if top > 0:
                top.log().backward()
        if not all(knobs.grad is not None and knobs.grad.isfinite().all() for knobs in tuning):
            break
        optimiser.param_groups[0]["lr"] = TUNING_RATE * (1 - step / steps)
        with first.device:  # PyTorch 2.9 would count the steps on the caller's default device
            optimiser.step()
        for knobs in tuning:  # keeps the factorisations well away from singular
            knobs.clamp_(-8, 8)[-1].clamp_(-5, 5)
    return [knobs.detach().to(first) for knobs in tuning]
