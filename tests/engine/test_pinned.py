"""Brackets of small networks. Without `seconds`, only a change of method may move them."""

import pytest
import torch
from pytest import approx
from torch import nn

import stablib

# In float64, another CPU's rounding moves a value far less, and any change of method far more.
TOLERANCE = 1e-4
ROWS, ROWS_AT_A_RADIUS = 3, 24
PINNED = {
    ("mlp", "l2", 0.2): {
        "lower": [0.2152974, 0.2496922, 0.2132385],
        "upper": [0.2791746, 0.3224765, 0.2359696],
        "in the box": [0.2494085, 0.2669828, 0.2219766],
        "broken": 12,
        "unproven": 13,
    },
    ("mlp", "linf", 0.062): {
        "lower": [0.08461364, 0.08680888, 0.07690335],
        "upper": [0.1035308, 0.1140806, 0.08857595],
        "in the box": [0.0924983, 0.08712653, 0.07998181],
        "broken": 12,
        "unproven": 12,
    },
    ("cnn", "l2", 1.2): {
        "lower": [0.689421, 0.7146133, 0.8413713],
        "upper": [1.17488, 1.611494, 1.585171],
        "in the box": [0.8129965, 1.076228, 1.120848],
        "broken": 1,
        "unproven": 21,
    },
    ("cnn", "linf", 0.38): {
        "lower": [0.1490514, 0.1744655, 0.2146047],
        "upper": [0.2617189, 0.3477915, 0.3436498],
        "in the box": [0.1588483, 0.1895324, 0.2343237],
        "broken": 7,
        "unproven": 9,
    },
}


def problem(kind, rows):
    generator = torch.Generator().manual_seed(0)
    if kind == "mlp":
        shape, layers = (10,), [nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 16)]
    else:
        shape, layers = (1, 6, 6), [nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 16)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(16, 3)).double().requires_grad_(False)
    for weight in model.parameters():
        weight.uniform_(-1, 1, generator=generator)
    x = torch.rand(rows, *shape, generator=generator, dtype=torch.float64)
    return model, x, model(x).argmax(1)


def measured(kind, norm, epsilon):
    model, x, _ = problem(kind, ROWS)
    bracket = stablib.measure_stability(model, x, norm=norm).samples
    given = problem(kind, ROWS_AT_A_RADIUS)
    threat = {"epsilon": epsilon, "norm": norm, "box": (0, 1)}
    return {
        "lower": bracket["lower"].tolist(),
        "upper": bracket["upper"].tolist(),
        "in the box": stablib.certified_radius(model, x, norm=norm, box=(0, 1)).tolist(),
        "broken": round(ROWS_AT_A_RADIUS * stablib.robust_error(*given, **threat)),
        "unproven": round(ROWS_AT_A_RADIUS * stablib.certified_error(*given, **threat)),
    }


@pytest.mark.parametrize(("kind", "norm", "epsilon"), PINNED)
def test_brackets_are_the_pinned_ones(kind, norm, epsilon):
    found = measured(kind, norm, epsilon)
    for name, expected in PINNED[kind, norm, epsilon].items():
        assert found[name] == approx(expected, rel=TOLERANCE), name
