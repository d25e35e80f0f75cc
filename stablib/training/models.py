"""The two architectures of the papers."""

from itertools import pairwise

from torch import nn

# Channels of each 3x3 convolution, in the five stages between poolings (Simonyan and Zisserman).
VGG_CHANNELS = (64, 128, 256, 512, 512)
VGG_REPEATS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def mlp(inputs: int, width: int, depth: int, classes: int, batch_norm: bool = True) -> nn.Module:
    """Paper A's network: `depth` hidden layers of Linear, BatchNorm and ReLU."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise([inputs] + [width] * depth):
        layers.append(nn.Linear(fan_in, fan_out))
        layers += [nn.BatchNorm1d(fan_out), nn.ReLU()] if batch_norm else [nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def vgg(depth: int, width: float = 1.0, channels: int = 3, classes: int = 10) -> nn.Module:
    """Paper B's network for 32x32 images, with every channel count multiplied by `width`."""
    if depth not in VGG_REPEATS:
        raise ValueError(f"a VGG has depth 11, 13, 16 or 19, not {depth}")
    layers: list[nn.Module] = []
    for full, repeats in zip(VGG_CHANNELS, VGG_REPEATS[depth], strict=True):
        for _ in range(repeats):
            fan_in, channels = channels, max(1, round(full * width))
            layers += [nn.Conv2d(fan_in, channels, 3, padding=1), nn.BatchNorm2d(channels)]
            layers.append(nn.ReLU(inplace=True))
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels, classes))


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
