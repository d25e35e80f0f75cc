"""Paper B's norm product as a term of the loss."""

import torch
from torch import Tensor, nn

__all__ = ["scores_and_log_product"]


def scores_and_log_product(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Run a VGG on a batch, and return its scores and ln ∏‖W‖ with BatchNorm folded in.

    Folding takes the batch's own variance. With the running one, the term would shrink a kernel
    that BatchNorm then scales up again.
    """
    squares = []  # for each layer, the squared norm of each of its rows
    for layer in model.children():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            squares.append(layer.weight.flatten(1).square().sum(1))
        elif isinstance(layer, nn.BatchNorm2d):
            variance = x.to(layer.weight.dtype).var((0, 2, 3), correction=0)
            squares[-1] = squares[-1] * layer.weight.square() / (variance + layer.eps)
        x = layer(x)
    return x, torch.stack([rows.sum() for rows in squares]).log().sum() / 2
