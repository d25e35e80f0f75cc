"""Upper bounds on how much each kind of layer can stretch a difference of inputs."""

import math
from collections.abc import Sequence
from itertools import product
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stablib.engine.certificates.core.matrices import top_eigenvalues
from stablib.engine.network.gradients import input_gradient
from stablib.engine.network.layers import (
    Activation,
    Conv,
    Dense,
    Layer,
    Pool,
    Scale,
    Sum,
    Take,
    per_axis,
)
from stablib.engine.schedule import check_time

FFT_BUDGET = 2e10  # operations for one layer; beyond it only the cheaper bound is used
# A wide layer takes seconds, and several bounds on one chain ask for it.
_KNOWN: WeakKeyDictionary[Dense | Conv, float] = WeakKeyDictionary()


def operator_norm(layer: Layer, p: float = 2) -> float:
    """Return a Lipschitz constant of the layer, from lp to lp, for p = 2 or infinity."""
    match layer:
        case Dense() | Conv() if p == math.inf:
            return float(layer.weight.flatten(1).abs().sum(1).max())
        case Dense() | Conv():
            if layer not in _KNOWN:
                _KNOWN[layer] = (
                    _convolution_norm(layer)
                    if isinstance(layer, Conv)
                    else spectral_norm(layer.weight)
                )
            return _KNOWN[layer]
        case Scale():
            return float(layer.weight.abs().max())
        case Activation():
            return float(max(abs(slope) for slope in layer.slopes))
        case Pool():
            return _pool_norm(layer, p)
        case Take():
            return float(_copies(layer).max()) ** (1 / p)
        case Sum():
            return 1 + abs(layer.weight)
    return 1.0  # a reshape


def stretched(layer: Layer, bounds: Sequence[float], method: str) -> float:
    """Return an l2 Lipschitz constant of the layer's output, from those of its inputs."""
    match layer:
        case Dense() | Conv() if method == "frobenius":  # by patches, as below
            return math.sqrt(layer.weight[0, 0].numel()) * float(layer.weight.norm()) * bounds[0]
        case Conv() if method == "rough":
            return _by_patches(_unit_stride_kernel(layer)) * bounds[0]
        case Sum():
            return bounds[0] + abs(layer.weight) * bounds[1]
        case Take():
            parts = zip(_copies(layer).split(list(layer.sizes)), bounds, strict=True)
            return math.hypot(*(math.sqrt(int(copies.max())) * bound for copies, bound in parts))
    return operator_norm(layer) * bounds[0]


def _copies(layer: Take) -> Tensor:
    """Count how often each input value appears in the output."""
    return layer.index[layer.weight.expand_as(layer.index) != 0].bincount(
        minlength=sum(layer.sizes)
    )


def spectral_norm(matrices: Tensor) -> float:
    """Return the largest singular value in a batch, from a full decomposition.

    Power iteration would approach it from below, which a certificate cannot use.
    """
    check_time()
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mH
    return math.sqrt(max(0.0, float(top_eigenvalues(matrices @ matrices.mH).max())))


def _convolution_norm(layer: Conv) -> float:
    """Zero padding makes the layer part of a circular convolution, which the FFT diagonalises."""
    kernel = _unit_stride_kernel(layer)
    _, outputs, inputs, *window = kernel.shape
    by_patches = _by_patches(kernel)
    grid = [side + size - 1 for side, size in zip(layer.out_shape[1:], window, strict=True)]
    work = math.prod(grid) * layer.groups * outputs * inputs * max(min(outputs, inputs), 8)
    if work > FFT_BUDGET:
        return by_patches
    spectra = torch.fft.rfft(kernel, grid[-1]).unbind(-1)  # a slice of frequencies at a time
    largest = 0.0
    for spectrum in spectra:
        spectrum = torch.fft.fftn(spectrum, grid[:-1]) if grid[:-1] else spectrum
        largest = max(largest, spectral_norm(spectrum.movedim((1, 2), (-2, -1))))
    return min(by_patches, largest)


def _by_patches(kernel: Tensor) -> float:
    """Each input value is seen by at most as many patches as a window has places."""
    return math.sqrt(math.prod(kernel.shape[3:])) * spectral_norm(kernel.flatten(2))


def _unit_stride_kernel(layer: Conv) -> Tensor:
    """Return an equivalent kernel without stride or dilation: a stride's phases become channels.

    Its axes are group, output, input, and then those of the window.
    """
    axes = list(zip(layer.weight.shape[2:], layer.dilation, layer.stride, strict=True))
    window = [math.ceil(((k - 1) * d + 1) / s) * s for k, d, s in axes]
    kernel = layer.weight.new_zeros(*layer.weight.shape[:2], *window)
    every = slice(None)
    kernel[every, every, *(slice(0, (k - 1) * d + 1, d) for k, d, _ in axes)] = layer.weight
    phases = product(*([slice(start, None, s) for start in range(s)] for s in layer.stride))
    return torch.cat([kernel[every, every, *phase] for phase in phases], 1).unflatten(
        0, (layer.groups, -1)
    )


def _pool_norm(layer: Pool, p: float) -> float:
    if layer.is_max:
        size, stride, _, dilation, _ = layer.arguments
        geometry = (per_axis(v, len(layer.in_shape) - 1) for v in (size, stride or size, dilation))
        axes = zip(*geometry, strict=True)
        windows = math.prod(math.ceil(((k - 1) * d + 1) / s) for k, s, d in axes)
        return windows ** (1 / p)  # one value can be the maximum of every window that holds it
    # An average is a matrix of one sign, so its row and column sums bound it (Schur's test).
    ones = torch.ones(1, 1, *layer.in_shape[1:], dtype=torch.float64, device="cpu")
    rows, columns = (float(sums.abs().max()) for sums in input_gradient(layer, ones))
    return rows ** (1 - 1 / p) * columns ** (1 / p)
