"""Proposals for the multipliers of ECLipsE."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from stablib.engine.certificates.core.eclipse import LOG_LIMIT, LOGIT_LIMIT, output_gram
from stablib.engine.certificates.tuning.adam import adam

TUNING_STEPS, TUNING_RATE = 40, 0.15  # each step decomposes every layer's matrix, so they are few
_BETAS = (0.7, 0.9)
START = 0.6  # a share of 0.65, which beats one half on trained networks before any tuning
TUNING_BUDGET = 1.3e11  # in steps × Σ width³, which limits the steps on very wide networks


def tuned_multipliers(first: Tensor, later: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Lower the logarithm of `output_gram`'s top eigenvalue, working in any `dtype`."""
    gram = (first / first.diagonal().max()).to(dtype)
    weights = [(weight / weight.norm() * min(weight.shape) ** 0.5).to(dtype) for weight in later]
    multipliers = [weight.new_zeros(weight.shape[1] + 1) for weight in weights]
    for logs in multipliers:
        logs[-1] = START
    steps = int(min(TUNING_STEPS, TUNING_BUDGET // sum(w.shape[1] ** 3 for w in weights)))

    def loss() -> Tensor:
        top = torch.linalg.eigvalsh(output_gram(gram, weights, multipliers))[-1]
        if not top > 0:
            raise torch.linalg.LinAlgError("the bound has underflowed")
        return top.log()

    with suppress(torch.linalg.LinAlgError):  # too deep for float32, so keep the steps so far
        for _ in adam(loss, multipliers, steps, TUNING_RATE, betas=_BETAS, textbook=True):
            for logs in multipliers:
                logs.clamp_(-LOG_LIMIT, LOG_LIMIT)[-1].clamp_(-LOGIT_LIMIT, LOGIT_LIMIT)
    return [logs.detach().to(first) for logs in multipliers]
