"""What a model's output means: where its scores are, and where a single score changes class."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

SETTLE = "Pass threshold=T (--threshold in an audit), and outputs above T count as class 1."


class Logits(nn.Module):
    """A model that returns its scores inside something else."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return scores_in(self.model(x))


def scores_in(output: Any) -> Any:
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if hasattr(output, "logits"):
        return output.logits
    return output[0] if isinstance(output, tuple | list) and output else output


@torch.enable_grad()
def starts_with_features(model: nn.Module, probe: Tensor) -> bool:
    """Say whether a later output is a matrix of another width, made from the first."""
    output = model(probe.clone().requires_grad_().clone())
    if not isinstance(output, tuple | list) or hasattr(output, "logits"):
        return False
    first, *rest = (t for t in output if isinstance(t, Tensor))
    later = [t.sum() for t in rest if t.requires_grad and t.ndim == 2 and t.shape != first.shape]
    if not (later and first.requires_grad):
        return False
    return torch.autograd.grad(later, first, allow_unused=True)[0] is not None


def far_and_near(x: Tensor, count: int = 32) -> Tensor:
    """Random points around rows of x, from 0.01 to 1,000 times their size away."""
    generator = torch.Generator(x.device).manual_seed(0)
    centres = x[torch.arange(count, device=x.device) % len(x)]
    spread = torch.logspace(-2, 3, count, device=x.device).to(x) * x.abs().max().clamp(min=1e-3)
    noise = torch.empty_like(centres).normal_(generator=generator)
    noise *= spread.view(-1, *[1] * (x.ndim - 1))
    return torch.cat([centres + noise, centres - noise])


def threshold_from(outputs: Tensor) -> float:
    """Return 0 for a score that takes both signs, and ½ for one that stays within [0, 1].

    The last operation cannot tell them apart: a probability may come from TorchScript, a clamp or
    an average. So `outputs` should come from inputs near and far.
    """
    low, high = (float(value) for value in outputs[outputs.isfinite()].aminmax())
    rounding = 1e-6
    if -rounding <= low < 0.5 < high <= 1 + rounding:
        return 0.5
    if low < 0 < high or low == high:
        return 0.0
    raise ValueError(
        f"the model has one output, which stayed within [{low:.3g}, {high:.3g}] on every input "
        f"tried, so it is not clear where its class changes. {SETTLE}"
    )
