"""Small random networks, and their exact distances by means that share nothing with the bounds."""

import math
import random

import numpy as np
import torch
from helpers import Forward
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn
from torch.nn import functional as F

FAR = 2.0  # the integer program looks no farther


def random_network(seed, features, scale=1, smooth=False):
    """Dense layers with random joints. The first is scaled by `scale`, and the next undoes it."""
    torch.manual_seed(seed)
    chance = random.Random(seed)
    joints = chance.choices(
        ["plain", "skip", "join", "pool", "convolve", "clamp"], k=chance.randint(1, 3)
    )
    bend = chance.choice([torch.tanh, F.gelu, F.silu, F.elu]) if smooth else F.relu
    layers = nn.ModuleList(
        nn.Linear(a, b) for a, b in [(features, 4), *[(4, 4)] * len(joints), (4, 3)]
    )
    for layer in layers:
        nn.init.normal_(layer.weight)
    kernel = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x, bend=bend, relu=None):
        """With `relu`, every nonlinearity goes through that function."""
        bend = relu or bend
        factor = 1 if relu or smooth else scale
        h = bend(self.layers[0](x) * factor) / factor
        for joint, layer in zip(joints, self.layers[1:], strict=False):
            z = layer(h)
            if joint == "skip":
                h = h - bend(z)
            elif joint == "join":
                h = torch.cat([h[:, ::2], bend(z)[:, :2]], 1)
            elif joint == "pool" and relu:
                h = F.pad(z[:, 1:] + relu(z[:, :-1] - z[:, 1:]), (0, 1), value=0.5)
            elif joint == "pool":
                h = F.pad(F.max_pool1d(z[:, None], 2, 1)[:, 0], (0, 1), value=0.5)
            elif joint == "convolve":
                h = bend(self.kernel(z.unsqueeze(1)).mean(1))
            elif joint == "clamp":
                h = relu(z + 1) - relu(z - 0.5) - 1 if relu else z.clamp(-1, 0.5)
            else:
                h = bend(z)
        return self.layers[-1](h)

    return Forward(forward, layers=layers, kernel=kernel).double().requires_grad_(False)


def plane_distance(model, x, box, reach):
    """For each row in two dimensions, the nearest change of label on a fine polar grid."""
    angles, found = torch.linspace(0, 2 * math.pi, 361).double(), []
    directions = torch.stack([angles.cos(), angles.sin()], 1)
    for row, most in zip(x, reach, strict=True):
        tried = (row + torch.linspace(0, most, 106).double().view(-1, 1, 1) * directions).view(
            -1, 2
        )
        tried = tried.clamp(*box) if box else tried
        other = model(tried).argmax(1) != model(row[None]).argmax(1)
        found.append((tried - row).norm(dim=1).where(other, math.inf).min())
    return torch.stack(found)


@torch.no_grad()
def cube_distance(model, x, box):
    """The l-infinity distance, up to FAR, with a binary variable for each ReLU.

    The network is affine in its input and its ReLUs' outputs, so running it on a basis of those
    gives the constraints.
    """
    most, inputs, d = 28, [], len(x)
    basis = torch.cat([torch.zeros(1, d + most), torch.eye(d + most)]).double()

    def relu(z):
        start = d + sum(len(each.T) for each in inputs)
        inputs.append(z)
        return basis[:, start : start + z.shape[1]]

    if isinstance(model, Forward):
        scores = model.function(model, x + basis[:, :d], relu=relu)
    else:
        scores = x + basis[:, :d]
        for layer in model:
            scores = relu(scores) if isinstance(layer, nn.ReLU) else layer(scores)
    z, label = torch.cat(inputs, 1).numpy(), int(model(x[None]).argmax())
    k = z.shape[1]
    offset, slope = z[0], (z[1 : d + k + 1] - z[0]).T
    size = np.concatenate([np.full(d, FAR), np.zeros(k)])
    for j in range(k):
        size[d + j] = abs(offset[j]) + abs(slope[j]) @ size
    big, eye, none = np.diag(size[d:]), np.eye(d + k), np.zeros((k, 1))
    # The variables are the move, the ReLUs' outputs, their states, and the distance.
    rules = [
        LinearConstraint(np.hstack([eye[d:] - slope, 0 * big, none]), lb=offset),
        LinearConstraint(np.hstack([eye[d:] - slope, big, none]), ub=offset + size[d:]),
        LinearConstraint(np.hstack([eye[d:], -big, none]), ub=0),
        *(
            LinearConstraint(np.hstack([sign * eye[:d], np.zeros((d, k)), -np.ones((d, 1))]), ub=0)
            for sign in (1, -1)
        ),
    ]
    low, high = ((limit - x.numpy()).clip(-FAR, FAR) for limit in box or (-math.inf, math.inf))
    limits = Bounds([*low, *[0] * (2 * k + 1)], [*high, *size[d:], *[1] * k, FAR])
    whole, best = [0] * (d + k) + [1] * k + [0], FAR
    for rival in set(range(scores.shape[1])) - {label}:
        gain = (scores[:, rival] - scores[:, label]).numpy()
        wins = LinearConstraint([*(gain[1 : d + k + 1] - gain[0]), *[0] * (k + 1)], lb=-gain[0])
        result = milp(
            np.eye(len(whole))[-1], constraints=[*rules, wins], integrality=whole, bounds=limits,
            options={"mip_rel_gap": 1e-7},
        )  # fmt: skip
        best = min(best, result.fun if result.success else FAR)
    return best
