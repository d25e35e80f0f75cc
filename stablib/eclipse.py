"""ECLipsE (Xu and Sivaranjani): a Lipschitz bound for dense layers, built one layer at a time.

With activation slopes in [0, 1] and M = I to begin with, each hidden layer W gives

    F = W M⁻¹ Wᵀ,    M ← Λ - Λ F Λ / 4,

and the last layer has Lipschitz constant at most √λmax(W M⁻¹ Wᵀ). Any positive diagonal Λ is sound
as long as each M has a Cholesky factor, so Λ can be tuned freely and checked afterwards.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

TUNING_STEPS, TUNING_RATE = 40, 0.15
TUNING_BUDGET = 2e11  # in steps × Σ width³, which limits the steps on very wide networks


def output_gram(weights: Sequence[Tensor], tuning: Sequence[Tensor] | None = None) -> Tensor:
    """G = W M⁻¹ Wᵀ of the last layer: the output c·g(x) has Lipschitz constant at most √(cᵀGc).

    Without `tuning` this is ECLipsE-Fast. With it, each hidden layer has a vector that holds the
    logarithms of Λ's relative sizes, then the logit of the share of the largest valid Λ to take.
    """
    gram = weights[0] @ weights[0].T
    for layer, weight in enumerate(weights[1:]):
        if not gram.any():
            return weights[-1].new_zeros(len(weights[-1]), len(weights[-1]))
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


def tuned_gram(weights: Sequence[Tensor]) -> Tensor:
    """`output_gram` after Adam has lowered its largest eigenvalue.

    The search runs in float32; the result is computed afresh in the precision of the weights.
    """
    hidden = weights[:-1]
    if not hidden or not all(weight.any() for weight in weights):
        return output_gram(weights)
    rough = [(weight / weight.norm() * min(weight.shape) ** 0.5).float() for weight in weights]
    tuning = best = [w.new_zeros(len(w) + 1).requires_grad_() for w in rough[:-1]]
    cost = sum(len(weight) ** 3 for weight in hidden)
    steps = int(min(TUNING_STEPS, max(3, TUNING_BUDGET // cost)))
    optimiser = torch.optim.Adam(tuning, TUNING_RATE, betas=(0.7, 0.9))
    lowest = float("inf")
    for step in range(steps):
        with torch.enable_grad():
            loss = torch.linalg.eigvalsh(output_gram(rough, tuning))[-1].log()
            if not loss.isfinite():
                break
            if loss < lowest:
                lowest, best = loss.item(), [knobs.detach().clone() for knobs in tuning]
            optimiser.zero_grad()
            loss.backward()
        optimiser.param_groups[0]["lr"] = TUNING_RATE * (1 - step / steps)
        optimiser.step()
        for knobs in tuning:  # keeps the factorisations well away from singular
            knobs.nan_to_num_(0).clamp_(-8, 8)[-1].clamp_(-5, 5)
    return output_gram(weights, [knobs.detach().to(weights[0]) for knobs in best])
