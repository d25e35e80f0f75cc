"""How a model is built and trained. Both papers' recipes are variants, and so are a user's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

__all__ = ["Variant"]


@dataclass(frozen=True)
class Variant:
    """A model, and anything that sets its training apart.

    Attributes:
        model: `model(width, sample_shape, classes)` returns a module with a score for each class.
        loss: `loss(scores, labels)` returns a number. The default is the cross-entropy.
        objective: `objective(model, x, labels)` returns a number, in place of `loss`. It can
            penalise a gradient, or make an attack of its own.
        optimiser: `optimiser(model)` returns one, or a list. The default is Adam.
        schedule: `schedule(epoch, epochs)` multiplies every rate; epochs count from 0.
        epsilon: above 0, each batch is first attacked by PGD of this radius in l-infinity.
        step_size: of that attack. The default is 2.5 epsilon / attack_steps.
        sam: above 0, the radius of SAM, or of ASAM if `adaptive`.
        target_accuracy: training stops once it reaches this accuracy.
        augment: shift and mirror each image at random.
        channels_last: a memory layout in which convolutions are faster, and `view` may fail.
        revision: change it to train again after an edit that cannot be seen, as of a data file.
    """

    model: Callable[[Any, tuple[int, ...], int], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    _: KW_ONLY
    objective: Callable[[nn.Module, Tensor, Tensor], Tensor] | None = None
    optimiser: Callable[[nn.Module], Optimizer | Sequence[Optimizer]] | None = None
    schedule: Callable[[int, int], float] | None = None
    epsilon: float = 0.0
    step_size: float | None = None
    attack_steps: int = 7
    sam: float | None = None
    adaptive: bool = False
    target_accuracy: float | None = None
    augment: bool = False
    channels_last: bool = False
    revision: int | str = 1

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TypeError(
                "a variant needs a function that builds a new model for each width and seed, as in "
                "Variant(lambda width, sample_shape, classes: ...), and not a "
                f"{type(self.model).__name__}"
            )
        for name in ("loss", "objective", "optimiser", "schedule"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be a function, not a {type(value).__name__}")
        if self.loss is not None and self.objective is not None:
            raise ValueError("objective takes the place of loss; give only one of them")
        for name in ("epsilon", "step_size", "attack_steps", "sam"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"{name} must be at least 0, not {getattr(self, name)}")
        if self.target_accuracy is not None and not 0 < self.target_accuracy <= 1:
            raise ValueError(f"target_accuracy is a share in (0, 1], not {self.target_accuracy}")

    @property
    def parts(self) -> dict[str, Any]:
        """What a run's key covers. An absent objective is left out, as stored keys lack it."""
        parts = {item.name: getattr(self, item.name) for item in fields(self)}
        return {k: v for k, v in parts.items() if k != "objective" or v is not None}
