"""Adam (Kingma and Ba), without the overhead that `torch.optim` has on tensors this small."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_BETAS = (0.6, 0.9)  # short memories, since a whole descent has a few dozen steps


def adam(
    loss: Callable[[], Tensor],
    parameters: Sequence[Tensor],
    steps: int,
    rate: float,
    *,
    betas: tuple[float, float] = _BETAS,
    textbook: bool = False,
) -> Iterator[None]:
    """Lower the loss at a rate that falls to 0, and pause after each step.

    The caller may then put the parameters back in range. The moments start as plain means, and no
    ε damps the step, since a bound's gradients can have any scale. `textbook` gives the published
    correction of their bias, and its ε.
    """
    means, squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
    for step in range(steps):
        with torch.enable_grad():
            leaves = [each.requires_grad_() for each in parameters]
            gradients = torch.autograd.grad(loss(), leaves, materialize_grads=True)
        if textbook:
            newest, epsilon = [(1 - beta) / (1 - beta ** (step + 1)) for beta in betas], 1e-8
        else:
            newest, epsilon = [max(1 - beta, 1 / (step + 1)) for beta in betas], 0
        for each, gradient, mean, square in zip(parameters, gradients, means, squares, strict=True):
            mean.lerp_(gradient, newest[0])
            square.lerp_(gradient.square(), newest[1])
            move = (mean / (square.sqrt() + epsilon)).nan_to_num_(0, 0, 0)
            each.requires_grad_(False).sub_(move, alpha=rate * (1 - step / steps))
        yield
