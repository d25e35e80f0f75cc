"""Small models with known answers, and the exact distance for tiny ReLU networks."""

import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from scipy.optimize import nnls
from torch import nn

from stablib.training.data import Data, Split
from stablib.training.runs import MLPRun, VGGRun

MLP = MLPRun(dataset="mnist5k", depth=2, width=8, epochs=2, batch_size=8, target_accuracy=1)
VGG = VGGRun(dataset="mnist5k", width=1 / 16, epochs=2, batch_size=8, lr=0.01)
ATTACKED = replace(VGG, epsilon=0.1, step_size=0.05, attack_steps=2, augment=True)
RUNS = [
    MLP,
    replace(MLP, sharpness="asam", rho=0.5),
    VGG,
    ATTACKED,
    replace(ATTACKED, mixed_precision=True),
]


@contextmanager
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def nine_samples():
    split = Split(torch.rand(9, 1, 32, 32), torch.arange(9) % 3)
    return Data("toy", split, split, 3)


def linear(weight, bias=None):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    layer.weight.data = weight
    if bias is not None:
        layer.bias.data = torch.as_tensor(bias, dtype=torch.float32)
    return layer


def lin(scale=1.0):
    """Logits (scale · x1, 0): the distance to the boundary is |x1|."""
    return linear([[scale, 0], [0, 0]])


def relu_net(widths, seed=0):
    torch.manual_seed(seed)
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())][:-1]
    for layer in layers[::2]:
        nn.init.normal_(layer.weight)
    return nn.Sequential(*layers)


def with_statistics(model):
    """BatchNorm as after training, instead of the identity that it starts as."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.05, 0.5)
            module.weight.data.normal_(1, 0.5)
            module.bias.data.normal_(0, 0.2)
    return model


class Forward(nn.Module):
    """A module whose forward method is `function(self, x)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x):
        return self.function(self, x)


def largest_slope(model, shape, count=64):
    """The largest spectral norm of the Jacobian at random inputs: below any valid bound."""
    model.eval()
    jacobian = torch.func.jacrev(lambda x: model(x[None] + 0)[0])
    slopes = (jacobian(x).reshape(-1, x.numel()) for x in torch.randn(count, *shape))
    return max(float(torch.linalg.matrix_norm(slope.detach(), 2)) for slope in slopes)


def exact_distance(model, x):
    """The least distance from x to where a rival wins, over every activation region."""
    layers = [
        (m.weight.detach().double().numpy(), m.bias.detach().double().numpy()) for m in model[::2]
    ]
    label, x, best = int(model(x[None]).argmax()), x.double().numpy(), np.inf
    for pattern in product(*(product((0, 1), repeat=len(b)) for _, b in layers[:-1])):
        slope, value, rows, offsets = np.eye(len(x)), x, [], []
        for (weight, bias), active in zip(layers, map(np.array, pattern), strict=False):
            slope, value = weight @ slope, weight @ value + bias
            rows.append((2 * active - 1)[:, None] * slope)
            offsets.append((2 * active - 1) * value)
            slope, value = active[:, None] * slope, active * value
        slope, value = layers[-1][0] @ slope, layers[-1][0] @ value + layers[-1][1]
        for rival in set(range(len(value))) - {label}:
            g = np.vstack([*rows, slope[rival] - slope[label]])
            h = -np.concatenate([*offsets, [value[rival] - value[label]]])
            best = min(best, _least_norm(g, h))
    return best


def _least_norm(g, h):
    """min ‖z‖ subject to g z >= h, through its dual (Lawson and Hanson); infinite if infeasible."""
    system, target = np.vstack([g.T, h]), np.eye(g.shape[1] + 1)[-1]
    residual = system @ nnls(system, target)[0] - target
    if abs(residual[-1]) < 1e-12:
        return np.inf
    z = -residual[:-1] / residual[-1]
    return np.linalg.norm(z) if (g @ z >= h - 1e-7).all() else np.inf


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


DISTANCES = torch.tensor([0.03, 0.07, 0.15, 0.35])


def wall(*middle):
    """Class 1 lies beyond x₁ = ½, and the samples lie at DISTANCES from it."""
    model = nn.Sequential(nn.Linear(2, 1), *middle, nn.Linear(1, 2)).requires_grad_(False)
    model[0].weight[:], model[0].bias[:] = torch.tensor([[3.0, 0]]), -1.5
    model[-1].weight[:] = torch.tensor([[-1.0], [1.0]])
    model[-1].bias[:] = torch.tensor([1.0 * bool(middle), 0])
    split = Split(torch.stack([0.5 + DISTANCES, 0.5 + 0 * DISTANCES], 1), torch.ones(4).long())
    return model.eval(), Data("wall", split, split, 2)
