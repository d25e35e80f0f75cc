"""A chain rearranged so that its input gradients cost less. The function stays the same."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stablib.engine.network.graph import Chain
from stablib.engine.network.isolation import processor
from stablib.engine.network.layers import RELU, Conv, Layer, Pool

_FEW_CHANNELS = 16
# Winograd's F(4, 3) (Lavin and Gray): four outputs of a 3-tap filter from six products. The data
# transform has lost its first and last columns, which would only meet the zero padding.
DATA_TRANSFORM = [
    [0, -5, 0, 1], [-4, -4, 1, 1], [4, -4, -1, 1], [-2, -1, 2, 1], [2, -1, -2, 1], [4, 0, -5, 0],
]  # fmt: skip
KERNEL_TRANSFORM = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # / 24
OUTPUT_TRANSFORM = [
    [1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1],
]  # fmt: skip


def tuned_for_gradients(chain: Chain) -> Chain:
    layers: list[Layer] = []
    for layer in chain.layers:
        is_pooling = isinstance(layer, Pool) and layer.name == "max_pool2d"
        if isinstance(layer, Conv) and layer.weight.ndim == 4:
            layers.append(_fastest_form(layer))
        elif is_pooling and layers[-1:] == [RELU] and not chain.sources:
            in_float64 = chain.last.bias.dtype == torch.float64
            pool = _SteadyMaxPool(**vars(layer)) if in_float64 else layer
            layers[-1:] = pool, RELU  # they commute, and ReLU then sees fewer values
        else:
            layers.append(layer)
    return replace(chain, layers=tuple(layers))


def product_with(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Make x ↦ x Wᵀ, without gradients. oneDNN takes half MKL's time, except on Intel's CPUs."""
    is_usual = weight.is_cpu and weight.dtype == torch.float32
    if not (is_usual and torch.backends.mkldnn.is_available()) or "Intel" in processor():
        return lambda x: F.linear(x, weight)
    packed = weight.contiguous().to_mkldnn()

    def product(x: Tensor) -> Tensor:
        if x.numel() * len(weight) < 2**22:  # too small to repay the conversions
            return F.linear(x, weight)
        return F.linear(x.to_mkldnn(), packed).to_dense()

    return product


def _fastest_form(conv: Conv) -> Conv:
    """VGG's deep layers see tiny images, where a CPU's convolution routine wastes most work."""
    geometry = conv.weight.shape[2:], conv.stride, conv.padding, conv.dilation, conv.groups
    if conv.weight.is_cpu and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1):
        if conv.out_shape[1:] == (2, 2):
            return _TwoByTwo.of(conv)
        if conv.out_shape[1:] == (4, 4) and not torch.is_autocast_enabled("cpu"):
            return _FourByFour.of(conv)  # too sensitive to rounding for bfloat16
    conv = replace(conv, weight=conv.weight.contiguous(memory_format=torch.channels_last))
    is_plain = geometry[3:] == ((1, 1), 1) and not isinstance(conv.padding, str)
    is_small = conv.weight.shape[1] <= _FEW_CHANNELS and not torch.is_autocast_enabled("cpu")
    if conv.weight.is_cpu and is_plain and is_small and conv.stride == (2, 2):
        return _Strided(**vars(conv))
    return conv


@dataclass(frozen=True)
class _Strided(Conv):
    """With few channels, a CPU's routine for its gradient takes up to 15 times the forward pass."""

    def __call__(self, x: Tensor) -> Tensor:
        return _StridedGradient.apply(x, self) if x.requires_grad else super().__call__(x)

    @functools.cached_property
    def blocks(self) -> Tensor:
        """The kernel in blocks of 2×2 pixels: (rows, columns, outputs, 2 × 2 × inputs)."""
        outputs, inputs, height, width = self.weight.shape
        kernel = F.pad(self.weight, (0, width % 2, 0, height % 2))
        kernel = kernel.reshape(outputs, inputs, -1, 2, (width + 1) // 2, 2)
        return kernel.permute(2, 4, 0, 3, 5, 1).flatten(3).contiguous()

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Each output sends its gradient to the blocks of the padded image that it saw."""
        (count, _, height, width), (rows, columns) = gradient.shape, self.blocks.shape[:2]
        outputs = gradient.permute(0, 2, 3, 1)
        # With a margin around the outputs, a shift by a block is one along the flat rows.
        outputs = F.pad(outputs, (0, 0, 0, columns, 0, rows)).flatten(0, 2)
        image = outputs @ self.blocks[0, 0]
        for i, j in list(itertools.product(range(rows), range(columns)))[1:]:
            shift = i * (width + columns) + j
            image[shift:].addmm_(outputs[:-shift], self.blocks[i, j])
        image = image.view(count, height + rows, width + columns, 2, -1).transpose(2, 3)
        image = image.reshape(count, 2 * (height + rows), -1, shape[1]).permute(0, 3, 1, 2)
        top, left = map(int, self.padding)
        return image[:, :, top : top + shape[2], left : left + shape[3]]


class _StridedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: _Strided) -> Tensor:
        context.layer, context.shape = layer, x.shape
        return layer(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.backward(gradient, context.shape), None


@dataclass(frozen=True)
class _SteadyMaxPool(Pool):
    """Sends the gradient to the maximum as float32 sees it, which is the same pixel on every CPU.

    Equal patches tie, and a matrix product can break the tie in float64's last bit.
    """

    def __call__(self, x: Tensor) -> Tensor:
        values = x.detach()
        rounded = (values / values.abs().amax((1, 2, 3), keepdim=True)).float()
        places = F.max_pool2d_with_indices(rounded, *self.arguments)[1]
        picked = x.flatten(2).gather(2, places.flatten(2)).view(places.shape)
        return F.max_pool2d(values, *self.arguments) + (picked - picked.detach())


@dataclass(frozen=True)
class _TwoByTwo(Conv):
    """As one dense matrix, which skips the five products in nine that fall on the padding."""

    @classmethod
    def of(cls, conv: Conv) -> Conv:
        kernel = conv.weight.permute(0, 2, 3, 1)
        windows = [kernel[:, 1 - i : 3 - i, 1 - j : 3 - j] for i in range(2) for j in range(2)]
        dense = replace(conv, weight=torch.cat(windows).flatten(1), bias=conv.bias.repeat(4))
        return cls(**vars(dense))

    def __call__(self, x: Tensor) -> Tensor:
        flat = F.linear(x.permute(0, 2, 3, 1).flatten(1), self.weight, self.bias)
        return flat.view(len(x), 2, 2, -1).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class _FourByFour(Conv):
    """As one Winograd tile: 36 products for each pair of channels instead of 144."""

    before: Tensor
    after: Tensor

    @classmethod
    def of(cls, conv: Conv) -> Conv:
        transforms = map(
            conv.weight.new_tensor, (DATA_TRANSFORM, KERNEL_TRANSFORM, OUTPUT_TRANSFORM)
        )
        before, kernel, after = (torch.kron(t, t) for t in transforms)
        outputs, inputs = conv.weight.shape[:2]
        weight = (kernel / 24**2 @ conv.weight.reshape(-1, 9).T).view(36, outputs, inputs)
        return cls(**vars(replace(conv, weight=weight)), before=before, after=after)

    def __call__(self, x: Tensor) -> Tensor:
        tile = (self.before @ x.permute(2, 3, 0, 1).reshape(16, -1)).view(36, len(x), -1)
        pixels = self.after @ (tile @ self.weight.mT).view(36, -1)
        y = (pixels.view(4, 4, len(x), -1) + self.bias).permute(2, 3, 0, 1)
        return y.contiguous(memory_format=torch.channels_last)
