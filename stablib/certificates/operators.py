"""Upper bounds on how much each kind of layer can stretch a difference of inputs."""

import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.network.gradients import input_gradient
from stablib.network.layers import Activation, Conv, Dense, Layer, Pool, Scale
from stablib.network.tracing import pair

FFT_BUDGET = 2e10  # operations for one layer; beyond it only the cheaper bound is used
# A wide layer takes seconds, and several bounds on one chain ask for it.
_KNOWN: WeakKeyDictionary[Dense | Conv, float] = WeakKeyDictionary()


def operator_norm(layer: Layer, p: float = 2) -> float:
    """A Lipschitz constant of the layer, from lp to lp, for p = 2 or infinity."""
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
    return 1.0  # a reshape


def spectral_norm(matrices: Tensor) -> float:
    """The largest singular value in a batch, from a full decomposition.

    Power iteration would approach it from below, which a certificate cannot use.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mH
    return math.sqrt(max(0.0, float(torch.linalg.eigvalsh(matrices @ matrices.mH).max())))


def _convolution_norm(layer: Conv) -> float:
    """Zero padding makes the layer part of a circular convolution, which the FFT diagonalises."""
    kernel = _unit_stride_kernel(layer)
    _, outputs, inputs, height, width = kernel.shape
    # Each input value is seen by at most height * width patches.
    by_patches = math.sqrt(height * width) * spectral_norm(kernel.flatten(2))
    grid = layer.out_shape[1] + height - 1, layer.out_shape[2] + width - 1
    if (
        math.prod(grid) * layer.groups * outputs * inputs * max(min(outputs, inputs), 8)
        > FFT_BUDGET
    ):
        return by_patches
    rows = torch.fft.rfft(kernel, grid[1], dim=4).unbind(4)  # a row of frequencies at a time
    spectra = (torch.fft.fft(row, grid[0], dim=3).movedim(3, 0) for row in rows)
    return min(by_patches, max(spectral_norm(spectrum) for spectrum in spectra))


def _unit_stride_kernel(layer: Conv) -> Tensor:
    """An equivalent kernel without stride or dilation: each phase of the stride is a channel.

    Its axes are group, output, input, height and width.
    """
    (dy, dx), (sy, sx) = layer.dilation, layer.stride
    outputs, inputs, height, width = layer.weight.shape
    kernel = layer.weight.new_zeros(outputs, inputs, (height - 1) * dy + 1, (width - 1) * dx + 1)
    kernel[..., ::dy, ::dx] = layer.weight
    kernel = F.pad(kernel, (0, -kernel.shape[3] % sx, 0, -kernel.shape[2] % sy))
    phases = torch.cat([kernel[..., i::sy, j::sx] for i in range(sy) for j in range(sx)], 1)
    return phases.unflatten(0, (layer.groups, -1))


def _pool_norm(layer: Pool, p: float) -> float:
    if layer.name == "max_pool2d":
        size, stride, _, dilation, _ = layer.arguments
        axes = zip(pair(size), pair(stride or size), pair(dilation), strict=True)
        windows = math.prod(math.ceil(((k - 1) * d + 1) / s) for k, s, d in axes)
        return windows ** (1 / p)  # one value can be the maximum of every window that holds it
    # An average is a matrix of one sign, so its row and column sums bound it (Schur's test).
    ones = torch.ones(1, 1, *layer.in_shape[1:], dtype=torch.float64, device="cpu")
    rows, columns = (float(sums.abs().max()) for sums in input_gradient(layer, ones))
    return rows ** (1 - 1 / p) * columns ** (1 / p)
