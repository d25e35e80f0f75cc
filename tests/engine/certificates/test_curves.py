"""Curved activations: each line touches its curve, and the whole is as tight as CROWN."""

import pytest
import torch
from exact import random_network
from helpers import linear
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stablib
from stablib.engine.certificates.core import curves
from stablib.engine.certificates.core.sectors import Wedges
from stablib.engine.network.activations import KINDS, Activation
from stablib.experiments import reference

CURVES = [Activation(name, tuple(kind.arguments.values())) for name, kind in KINDS.items()]
CURVES = [layer for layer in CURVES if not layer.is_piecewise_linear]
CURVES += [Activation("gelu", ("tanh",)), *(Activation("elu", (a,)) for a in (-1.0, 0.2, 3.0))]
SHARES = torch.linspace(0, 1, 4001).double()[:, None]


def slack(layer, seed, size):
    """Return how far the bound lies above the greatest value on a fine grid."""
    torch.manual_seed(seed)
    low, c, share = torch.randn(3, 50).double()
    low, b = size * low, c * share * layer.slopes.highest
    high = low + size * torch.randn(50).double().exp()
    t, beyond = curves.summit(layer, low, high, c, b)
    grid = low.asinh().lerp(high.asinh(), SHARES).sinh()
    grid = torch.cat([grid, torch.tensor(layer.bends)[:, None].clamp(low, high)])
    assert ((low <= t) & (t <= high)).all()
    return c * layer(t) - b * t + beyond - (c * layer(grid) - b * grid).amax(0)


@given(st.sampled_from(CURVES), st.integers(0, 10**6), st.sampled_from([1e-6, 0.1, 3, 30]))
def test_a_line_clears_its_curve_and_touches_it(layer, seed, size):
    found = slack(layer, seed, size)
    assert found.min() >= -1e-11 and found.max() <= 1e-3


@pytest.mark.parametrize("layer", CURVES, ids=str)
def test_a_wrong_table_only_weakens_the_bound(layer, monkeypatch):
    monkeypatch.setattr(curves, "_looked_up", lambda *given: 3 * torch.randn_like(given[2]))
    found = slack(layer, 0, 3)
    assert found.min() >= -1e-11 and found.max() > 0.01


@pytest.mark.parametrize("layer", CURVES, ids=str)
def test_a_range_of_any_length_has_a_sector(layer):
    z = torch.cat([3 * torch.randn(199), torch.zeros(1)]).double().expand(60, -1)
    reach = torch.logspace(-20, 9, 60).double()[:, None].expand_as(z)
    slope, spread = Wedges.of(layer, z, -reach, reach).sector()
    for t in (-reach, reach / 7, reach):
        change = layer(z + t) - layer(z)
        assert ((change - slope * t).abs() <= (spread + 1e-12) * t.abs() + 1e-13).all()


def test_a_sigmoid_that_saturates_is_known_to():
    model = nn.Sequential(linear([[20]]), nn.Sigmoid(), linear([[1], [0]], [1.5, 0]))
    x = torch.tensor([[0.3]])
    assert 0.9 < stablib.certified_margins(model, x, [0], epsilon=1, box=None) <= 1.5
    assert stablib.certified_error(model, x, [0], epsilon=1, box=None, effort="low") == 0


def tightest_lines(activation, low, high):
    """CROWN's lines: those of least area, found here by a ternary search on a fine grid."""
    t = low.lerp(high, SHARES[::10])
    for sign in (1, -1):
        y, away = sign * activation(t), t - (low + high) / 2
        least, most = -1.2 + 0 * low, 1.2 + 0 * low
        for _ in range(40):
            a, b = least.lerp(most, 1 / 3), least.lerp(most, 2 / 3)
            is_left = (y - a * away).amax(0) < (y - b * away).amax(0)
            least, most = least.where(is_left, a), b.where(is_left, most)
        yield sign * least, sign * (y - least * t).amax(0)


def crown_margin(model, x, epsilon):
    """The textbook's backward pass, for dense layers with one activation between them."""
    dense, label, lines = list(model[::2]), model(x).argmax(), []

    def greatest(rows, depth):
        total = 0
        for k in range(depth, 0, -1):
            total, rows = total + rows @ dense[k].bias, rows @ dense[k].weight
            (upper, above), (lower, below) = lines[k - 1]
            total = total + rows.clamp(min=0) @ above + rows.clamp(max=0) @ below
            rows = rows * upper.where(rows > 0, lower)
        return total + rows @ dense[0](x) + epsilon * (rows @ dense[0].weight).abs().sum(1)

    for depth, layer in enumerate(dense[:-1]):
        each = torch.eye(layer.out_features).double()
        low, high = -greatest(-each, depth), greatest(each, depth)
        lines.append(list(tightest_lines(model[1], low, high)))
    each = torch.eye(dense[-1].out_features).double()
    return -greatest((each - each[label])[each[label] == 0], len(lines)).max()


@pytest.mark.parametrize("kind", [nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU])
@pytest.mark.parametrize("epsilon", [0.03, 0.2])
def test_low_effort_gives_up_no_more_of_a_margin_than_crown(kind, epsilon):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 12), kind(), nn.Linear(12, 12), kind(), nn.Linear(12, 12), kind()]
    model = nn.Sequential(*layers, nn.Linear(12, 3)).double().requires_grad_(False)
    for layer in model[::2]:
        layer.weight.normal_(0, 0.7)
    x = torch.randn(4, 8).double()
    clean, y = -model(x).topk(2).values.diff()[:, 0], model(x).argmax(1)
    ours = stablib.certified_margins(model, x, y, epsilon=epsilon, box=None, scale=1)
    theirs = torch.stack([crown_margin(model, row, epsilon) for row in x])
    assert (clean - ours).sum() <= 1.01 * (clean - theirs).sum()


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([None, (0, 1)]))
def test_tuned_lines_and_cases_prove_no_cube_that_holds_another_label(seed, box):
    model, x = random_network(seed, 2, smooth=True), torch.rand(1, 2).double()
    steps = torch.linspace(-1, 1, 201).double()
    points = (x + torch.cartesian_prod(steps, steps)).clamp(*box or (-9, 9))
    across = points[model(points).argmax(1) != model(x).argmax(1)]
    if len(across):
        epsilon, y = float((across - x).abs().amax(1).min()), model(x).argmax(1)
        with pytest.MonkeyPatch.context() as patch:  # the attack would settle it first
            patch.setattr("stablib.engine.certificates.error.Safety._survives", lambda _, i: i >= 0)
            assert stablib.certified_error(model, x, y, epsilon=epsilon, box=box, scale=1) == 1


@pytest.mark.slow
@pytest.mark.skipif(bool(reference.unavailable()), reason=reference.unavailable() or "")
def test_the_published_count_for_crown_is_reached_and_tuning_goes_beyond_it():
    model, test = reference.network(name := "mnist_mlp_sigmoid"), reference.test_images(name, 100)
    threat = {"epsilon": 0.012, "box": (0, 1)}
    margins = stablib.certified_margins(model, test.x, test.y, **threat)
    assert (margins > 0).sum() >= 72
    rows = ((margins > -5) & (margins <= 0)).nonzero()[:, 0]
    assert stablib.certified_error(model, test.x[rows], test.y[rows], **threat) < 0.5
