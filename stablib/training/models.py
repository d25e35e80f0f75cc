"""The architectures of the papers."""

from itertools import pairwise

from torch import Tensor, nn

__all__ = ["Heaviside", "count_parameters", "mlp", "vgg"]

# Channels of each 3x3 convolution, in the five stages between poolings (Simonyan and Zisserman).
VGG_CHANNELS = (64, 128, 256, 512, 512)
VGG_SIDE = 32  # five poolings leave one pixel of it
VGG_REPEATS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


class Heaviside(nn.Module):
    """A step from 0 to 1. Its slope is 0, so in training it borrows that of sigmoid(2z)."""

    def forward(self, z: Tensor) -> Tensor:
        step = (z > 0).to(z.dtype)
        if not self.training:
            return step
        smooth = (2 * z).sigmoid()
        return step + (smooth - smooth.detach())


def mlp(
    inputs: int,
    width: int,
    depth: int,
    classes: int,
    *,
    batch_norm: bool = True,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Module:
    """Paper A's network: `depth` hidden layers of Linear, BatchNorm and the activation."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise([inputs] + [width] * depth):
        layers.append(nn.Linear(fan_in, fan_out))
        layers += [nn.BatchNorm1d(fan_out), activation()] if batch_norm else [activation()]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def cnn(sample_shape: tuple[int, ...], width: int, depth: int, classes: int) -> nn.Module:
    """Build convolutions that each halve the image's side, and then an MLP's last hidden layer.

    Their channels double, up to half the width.
    """
    channels, rows, columns = sample_shape
    layers: list[nn.Module] = []
    for halvings in range(depth - 1, 0, -1):
        fan_in, channels = channels, max(1, width >> halvings)
        layers += [nn.Conv2d(fan_in, channels, 3, 2, 1), nn.BatchNorm2d(channels), nn.ReLU()]
        rows, columns = (rows + 1) // 2, (columns + 1) // 2
    return nn.Sequential(*layers, *mlp(channels * rows * columns, width, 1, classes).children())


def vgg(
    depth: int, width: float = 1.0, channels: int = 3, classes: int = 10, *, cells: int = 1
) -> nn.Module:
    """Paper B's network, with every channel count multiplied by `width`.

    It takes images that hold so many `cells` of 32x32 pixels.
    """
    if depth not in VGG_REPEATS:
        raise ValueError(f"a VGG has depth 11, 13, 16 or 19, not {depth}")
    layers: list[nn.Module] = []
    for full, repeats in zip(VGG_CHANNELS, VGG_REPEATS[depth], strict=True):
        for _ in range(repeats):
            fan_in, channels = channels, max(1, round(full * width))
            layers += [nn.Conv2d(fan_in, channels, 3, padding=1), nn.BatchNorm2d(channels)]
            layers.append(nn.ReLU(inplace=True))
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * cells, classes))


def count_parameters(model: nn.Module) -> int:
    """Count the model's weights and biases, and BatchNorm's gains and shifts."""
    return sum(parameter.numel() for parameter in model.parameters())
