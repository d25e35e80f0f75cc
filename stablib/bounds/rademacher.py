"""Rademacher complexity, plain and adversarial, estimated over draws of random signs."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stablib.bounds.arc import NetworkClass
from stablib.bounds.geometry import Array
from stablib.bounds.result import not_negative, positive
from stablib.engine.network.gradients import input_gradient
from stablib.engine.network.isolation import isolated
from stablib.engine.stability import standard_error

__all__ = ["finite_class_complexity", "linear_complexity", "network_complexity"]


@dataclass(frozen=True)
class Estimate:
    """A mean over sign draws. The standard error is 0 when every sign vector was used."""

    mean: float
    stderr: float
    draws: int


def sign_draws(n: int, draws: int, seed: int = 0) -> Array:
    """Rows of n signs: all 2^n of them if `draws` allows, otherwise `draws` random ones."""
    positive(n=n, draws=draws)
    if 2**n <= draws:
        return np.array(list(product((-1.0, 1.0), repeat=n)))
    return np.random.default_rng(seed).choice((-1.0, 1.0), (draws, n))


def _estimate(suprema: Array, n: int) -> Estimate:
    stderr = 0.0 if len(suprema) == 2**n else standard_error(suprema)
    return Estimate(float(suprema.mean()), stderr, len(suprema))


def finite_class_complexity(outputs: ArrayLike, draws: int = 200, seed: int = 0) -> Estimate:
    """E max_f |Σ σ_i f(x_i)| / n, as in paper A. `outputs` has a row of n values for each f."""
    values = np.atleast_2d(np.asarray(outputs, dtype=np.float32))
    n = values.shape[1]
    signs = sign_draws(n, draws, seed).astype(np.float32)
    return _estimate(np.abs(values @ signs.T).max(0).astype(float) / n, n)


def linear_complexity(
    x: ArrayLike, y: ArrayLike, *, norm: float = 1.0, epsilon: float = 0.0,
    p: float = 2, r: float = 2, draws: int = 2000, seed: int = 0,
) -> Estimate:  # fmt: skip
    """The ARC of the margins y w·x with ‖w‖r <= norm, exact for each sign draw.

    Labels are ±1. Epsilon 0 gives the plain complexity. The supremum has a closed form for
    p = r = 2, and for p = ∞ with any r.
    """
    points, labels = _labelled(x, y)
    not_negative(norm=norm, epsilon=epsilon)
    if not r >= 1 or (epsilon and not (p == r == 2 or p == math.inf)):
        raise ValueError(f"no closed form for p = {p}, r = {r}; use p = r = 2, or p = inf, r >= 1")
    signs = sign_draws(len(points), draws, seed)
    u, penalty = signs @ (labels[:, None] * points), epsilon * signs.sum(1)
    if p == r == 2:
        best = np.maximum(0, np.linalg.norm(u, axis=1) - penalty)
    else:
        dual = math.inf if r == 1 else 1 / (1 - 1 / r)
        best = np.linalg.norm(np.maximum(0, np.abs(u) - penalty[:, None]), dual, axis=1)
    return _estimate(norm * best / len(points), len(points))


@isolated
def network_complexity(
    networks: NetworkClass, x: ArrayLike, y: ArrayLike, *, epsilon: float = 0.0, p: float = 2,
    draws: int = 32, restarts: int = 4, steps: int = 60, seed: int = 0,
) -> Estimate:  # fmt: skip
    """The ARC of the margins y f(x) of small ReLU networks, by training within the norm limits.

    One network is trained for each sign draw and restart, all at once. Training can miss the
    supremum, which lowers the estimate; the inner attack can miss the worst case, which moves it
    either way. With epsilon 0 there is no attack, and it estimates a lower bound.
    """
    points, labels = map(torch.from_numpy, _labelled(x, y))  # float64, to repeat on any CPU
    not_negative(epsilon=epsilon)
    if p not in (2, math.inf) or networks.widths[-1] != 1 or networks.widths[0] != points.shape[1]:
        raise ValueError(f"needs p = 2 or inf, and widths from {points.shape[1]} to 1")
    drawn = sign_draws(len(points), draws, seed)
    signs = torch.from_numpy(drawn).to(points).repeat(restarts, 1)
    generator = torch.Generator("cpu").manual_seed(seed)
    weights = [
        points.new_empty(len(signs), fan_in, fan_out).normal_(generator=generator)
        for fan_in, fan_out in pairwise(networks.widths)
    ]

    def margin(inputs: Tensor) -> Tensor:
        for weight in weights[:-1]:
            inputs = (inputs @ weight).relu()
        return (inputs @ weights[-1])[..., 0] * labels

    def constrain() -> None:
        # Margins are homogeneous in each layer, so the best weights lie on the edge of the class.
        for weight, limit in zip(weights, networks.norms, strict=True):
            order, axes = (2, (1, 2)) if networks.norm == "frobenius" else (1, (1,))
            size = torch.linalg.vector_norm(weight, order, axes, keepdim=True)
            weight *= limit / size.clamp(min=1e-12)

    def worst_inputs(attack_steps: int) -> Tensor:
        delta = best = points.new_zeros(len(signs), *points.shape)
        lowest = torch.full_like(signs, math.inf)
        for step in range(attack_steps + 1 if epsilon else 0):
            values, gradient = input_gradient(margin, points + delta)
            best = torch.where((values < lowest)[..., None], delta, best)
            lowest = torch.minimum(lowest, values)
            delta = _attack_step(delta, gradient, epsilon, 2 * epsilon / (step + 1), p)
        return points + best

    constrain()
    for step in range(steps):
        inputs = worst_inputs(2)
        with torch.enable_grad():
            trainable = [weight.requires_grad_() for weight in weights]
            gradients = torch.autograd.grad((signs * margin(inputs)).sum(), trainable)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(False)
            size = weight.norm(dim=(1, 2), keepdim=True) * (1 - step / steps)
            weight += size * gradient / gradient.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
        constrain()
    reached = (signs * margin(worst_inputs(20))).mean(1).view(restarts, -1).amax(0)
    return _estimate(reached.clamp(min=0).numpy(), len(points))  # f = 0 is in the class


def _attack_step(delta: Tensor, gradient: Tensor, epsilon: float, size: float, p: float) -> Tensor:
    if p == math.inf:
        return (delta - size * gradient.sign()).clamp(-epsilon, epsilon)
    delta = delta - size * gradient / gradient.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    return delta * (epsilon / delta.norm(dim=-1, keepdim=True)).clamp(max=1)


def _labelled(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    points, labels = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    if points.ndim != 2 or labels.shape != points.shape[:1] or not np.isin(labels, (-1, 1)).all():
        raise ValueError("x must have shape (n, d), and y must hold n labels, each -1 or +1")
    return points, labels
