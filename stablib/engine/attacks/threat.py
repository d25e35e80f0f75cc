"""The set in which an attacker may move a point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stablib.engine.attacks.projection import check_norm
from stablib.engine.network.inputs import Box, checked_box, held
from stablib.engine.network.setup import Setup


@dataclass(frozen=True)
class Threat:
    """A norm ball, cut by a box."""

    epsilon: float
    norm: str = "linf"
    box: Box = (0, 1)
    free: Tensor | None = None  # the features that may move, if some may not

    def __post_init__(self) -> None:
        check_norm(self.norm)
        if np.prod(np.shape(self.epsilon)) != 1 or hasattr(self.epsilon, "keys"):
            raise ValueError(
                "epsilon must be one number. For a radius of its own in each feature, pass those "
                "as scale, with epsilon=1."
            )
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon must be a finite number, at least 0, not {self.epsilon}")

    def on(self, searched: Setup, shape: Sequence[int] = (-1,)) -> "Threat":
        """Return it for a setup's rows, in that shape."""
        box, free = checked_box(searched.box, searched.x), searched.classifier.free
        if box and isinstance(box[0], Tensor):
            box = box[0].reshape(shape), box[1].reshape(shape)
        return replace(self, box=box, free=None if free is None else free.view(*shape))

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that pulls points back into the set around x. It may overwrite them."""
        low, high = self.box or (-math.inf, math.inf)
        if self.norm == "linf":
            radius = self.epsilon if self.free is None else self.epsilon * self.free
            floor, ceiling = (x - radius).clamp_(min=low), (x + radius).clamp_(max=high)
            return lambda points: points.clamp_(floor, ceiling)

        def project(points: Tensor) -> Tensor:
            delta = held(points.clamp_(low, high) - x, self.free)
            shrink = (self.epsilon / _lengths(delta)).clamp_(max=1)
            return torch.addcmul(x, delta, shrink).clamp_(low, high)

        return project

    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the direction of unit norm that gains most."""
        gradient = held(gradient, self.free)
        return gradient.sign() if self.norm == "linf" else gradient / _lengths(gradient)

    def random_points(self, x: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        if self.norm == "linf":
            return x + noise.uniform_(-self.epsilon, self.epsilon, generator=generator)
        return x + self.epsilon * self.steepest(noise.normal_(generator=generator))


def _lengths(x: Tensor) -> Tensor:
    lengths = x.flatten(1).norm(dim=1).clamp_(min=torch.finfo(x.dtype).tiny)
    return lengths.view(-1, *[1] * (x.ndim - 1))
