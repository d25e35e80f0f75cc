"""Paper A's optimisers: Muon on the hidden layers, Adam on the rest, and SAM around both."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["Muon", "has_bfloat16", "orthogonalise", "sam_backward"]

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the quintic of Jordan et al.
BLOCK = 256  # with fewer columns than this, a CPU's matrix product loses speed


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each update made nearly orthogonal (Jordan et al.).

    It follows `torch.optim.Muon` with no weight decay, but treats matrices of one shape as a
    batch, takes convolution kernels, and avoids bfloat16 where it would only be emulated.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 1e-3, momentum: float = 0.95) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})
        if any(p.ndim < 2 for group in self.param_groups for p in group["params"]):
            raise ValueError("Muon updates matrices and kernels only; give the rest to Adam")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape, parameter.device].append(parameter)
            for parameters in by_shape.values():
                updates = torch.stack([self._nesterov(p, group["momentum"]) for p in parameters])
                rate = group["lr"] * math.sqrt(max(1, updates.shape[1] / updates.shape[2]))
                for parameter, update in zip(parameters, orthogonalise(updates), strict=True):
                    parameter.add_(update.reshape(parameter.shape), alpha=-rate)
        return loss

    def _nesterov(self, parameter: Tensor, momentum: float) -> Tensor:
        state, gradient = self.state[parameter], parameter.grad
        assert gradient is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(state["momentum_buffer"], momentum).flatten(1)


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of a batch of matrices towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_(min=1e-7)
    if x.dtype != torch.float64 and has_bfloat16(x.device):
        x = x.bfloat16()
        if x.is_cpu and x.shape[1] >= 4 * BLOCK:
            return torch.stack([_by_symmetry(each, steps) for each in x])
    elif x.shape[1] >= 256 and torch.get_num_threads() == 1 and x.is_cpu and x.isfinite().all():
        return _on_the_spectrum(x, steps)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _by_symmetry(x: Tensor, steps: int) -> Tensor:
    """Take the same steps. Two of the three products are symmetric, so half of each will do."""
    a, b, c = NEWTON_SCHULZ
    gram, mixed = x.new_zeros(2, len(x), len(x))
    for _ in range(steps):
        for out, factor, beta, alpha in ((gram, x, 0, 1), (mixed, gram, b, c)):
            for start in range(0, len(x), BLOCK):
                own, rest = slice(start, start + BLOCK), slice(start, None)
                part = gram[rest, own].addmm(factor[rest], factor[own].T, beta=beta, alpha=alpha)
                out[rest, own], out[own, rest] = part, part.T
        x = x.addmm(mixed, x, beta=a)
    return x


def _on_the_spectrum(x: Tensor, steps: int) -> Tensor:
    """Apply the same polynomial to the singular values themselves.

    This takes about half the arithmetic, but unlike matrix products it gains little from threads.
    """
    a, b, c = NEWTON_SCHULZ
    squares, vectors = torch.linalg.eigh(x @ x.mT)
    squares, gain = squares.clamp_(min=0), torch.ones_like(squares)
    for _ in range(steps):
        now = squares * gain**2
        gain *= a + b * now + c * now**2
    return vectors * gain[:, None] @ (vectors.mT @ x)


def has_bfloat16(device: torch.device) -> bool:
    """Say whether the device computes in it natively. Emulated, it is slower than float32."""
    if device.type == "cuda" and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cuda" or cpu_has_bfloat16()  # a cluster's GPUs cannot be asked


@functools.cache
def cpu_has_bfloat16() -> bool:
    allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # a user may hold it to less
    return allowed and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def adam_and_muon(model: nn.Module, lr: float) -> list[torch.optim.Optimizer]:
    """Muon for the weights between the first and last layers; Adam for every other parameter."""
    weights = [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    hidden = {id(weight) for weight in weights[1:-1]}
    trainable = [p for p in model.parameters() if p.requires_grad]
    adam = torch.optim.Adam([p for p in trainable if id(p) not in hidden], lr=lr, fused=True)
    for_muon = [p for p in trainable if id(p) in hidden]
    return [adam, Muon(for_muon, lr=lr)] if for_muon else [adam]


def sam_backward(
    model: nn.Module, loss: Callable[[], Tensor], rho: float, adaptive: bool = False
) -> Tensor:
    """Leave in `.grad` the gradient at the worst nearby weights, and return the loss here.

    This is SAM (Foret et al.), or with `adaptive` ASAM (Kwon et al.), whose neighbourhood scales
    with each weight. BatchNorm's running statistics see the first of the two passes only.
    """
    value = loss()
    model.zero_grad()
    value.backward()
    with torch.no_grad():
        moving = [(p, p.grad) for p in model.parameters() if p.grad is not None]
        saved = [(t, t.clone()) for t in (*(p for p, _ in moving), *model.buffers())]
        scaled = [(p, g, p.abs() + 0.01 if adaptive else 1.0) for p, g in moving]
        length = torch.stack([(scale * g).norm() for _, g, scale in scaled]).norm()
        for parameter, gradient, scale in scaled:
            parameter.addcmul_(scale**2 * gradient, rho / (length + 1e-12))
    worst = loss()
    model.zero_grad()
    worst.backward()
    with torch.no_grad():
        for tensor, before in saved:
            tensor.copy_(before)
    return value.detach()
