"""Models whose gradient is masked: steps, roundings, and what cannot be seen into."""

import pytest
import torch
from helpers import Forward, linear
from pytest import approx
from torch import nn

import stablib
from stablib import DoubtfulResult, boundary_distance, robust_error

ROUNDINGS = {
    "round": lambda x: (x * 255).round() / 255,
    "floor": lambda x: torch.floor(x * 255 + 0.5) / 255,
    "in place": lambda x: x.mul(255).round_().div_(255),
    "bytes": lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255,
    "integers": lambda x: (x * 255 + 0.5).long() / 255,
    "floor division": lambda x: (x + 1 / 510) // (1 / 255) / 255,
    "rounding mode": lambda x: torch.div(x * 510 + 1, 2, rounding_mode="floor") / 255,
}
STEPS = {
    "sign": lambda z: (z.sign() + 1) / 2,
    "greater": lambda z: (z > 0).float(),
    "less": lambda z: 1.0 - 1.0 * (z <= 0),
    "reflected": lambda z: (torch.zeros(()) < z).type_as(z),
    "negated": lambda z: (~(z < 0)).to(z.dtype),
    "where": lambda z: torch.where(z >= 0, 1.0, 0.0),
    "filled": lambda z: torch.zeros_like(z).masked_fill(z > 0, 1),
    "heaviside": lambda z: torch.heaviside(z, torch.zeros(())),
    "in place": lambda z: z.gt_(0),
}


@pytest.fixture
def pixels():
    layer, x = nn.Linear(100, 4), torch.randint(40, 215, (40, 100)) / 255
    layer.bias.data = -layer(x).mean(0).detach() + layer.bias.data
    return layer, x, layer(x).argmax(1)


def behind(function, layer):
    return Forward(lambda self, x: self.layer(function(x)), layer=layer)


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ROUNDINGS.values(), ids=ROUNDINGS)
def test_rounding_hides_no_error(rounding, pixels):
    layer, x, y = pixels
    expected = robust_error(layer, x, y, epsilon=4 / 255, box=(0, 1))
    with pytest.warns(DoubtfulResult, match="masked by"):
        assert (
            0.3
            < expected
            == robust_error(behind(rounding, layer), x, y, epsilon=4 / 255, box=(0, 1))
        )
    result = boundary_distance(behind(rounding, layer), x, box=(0, 1))
    assert result.distance.mean() <= 1.02 * boundary_distance(layer, x, box=(0, 1)).distance.mean()
    assert (layer(rounding(result.points)).argmax(1) != y).all() and "masked by" in repr(result)


def cheapest_votes(x):
    """Five features vote by their signs. The cheapest way is to bring the weakest votes to 0."""
    winning = (x * (2 * ((x > 0).sum(1, keepdim=True) > 2) - 1)).clamp(min=0)
    return winning.sort().values[:, :3].norm(dim=1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_vote_of_steps_has_its_closed_form(step, scale):
    model = behind(lambda x: step(scale * x), linear([[1] * 5, [0] * 5], [-2.5, 0]))
    x = torch.randn(20, 5)
    exact, found = cheapest_votes(x), boundary_distance(model, x).distance
    assert (found >= exact * (1 - 1e-5)).all() and (found / exact).median() < 1.1


def test_a_step_network_with_few_features_is_searched_as_well_as_its_labels_allow():
    model = nn.Sequential(nn.Linear(8, 100), Forward(lambda s, z: z.sign()), nn.Linear(100, 3))
    x = torch.randn(30, 8)
    by_labels = boundary_distance(lambda rows: model(torch.tensor(rows)), x).distance
    assert boundary_distance(model, x).distance.mean() <= 1.02 * by_labels.mean()


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda z: z.tanh() / 2 + 0.5])
def test_a_saturated_activation_is_found_out_as_a_step(squash):
    model = behind(lambda x: squash(1e4 * x), linear([[1] * 5, [0] * 5], [-2.5, 0]))
    x = torch.randn(20, 5)
    result = boundary_distance(model, x)
    assert (result.distance / cheapest_votes(x)).mean() < 1.1 and "masked" in repr(result)


def test_a_comparison_that_masks_nothing_raises_no_doubt():
    model = nn.Sequential(nn.Linear(5, 20), nn.ReLU(), nn.Linear(20, 3, bias=False))
    by_hand = nn.Sequential(model[0], Forward(lambda s, z: z * (z > 0)), model[2])
    x = torch.randn(30, 5)
    result = boundary_distance(by_hand, x)
    assert not any("masked" in doubt for doubt in result.doubts)
    assert result.distance.mean() == approx(
        boundary_distance(model, x).distance.mean().item(), rel=0.05
    )


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: x.detach() + 0 * x.sin(),
        lambda x: torch.from_numpy(x.detach().numpy()),
        lambda x: x.detach() + 1e-3 * (x - x.detach()).sin().flip(1),
    ],
)
def test_a_gradient_that_cannot_be_mended_is_reported_and_done_without(hide):
    layer, x = linear([[1, 2, 0], [0, 0, 0]], [-1.5, 0]), torch.rand(20, 3)
    y, exact = layer(x).argmax(1), layer(x)[:, 0].detach().abs()
    result = stablib.measure_stability(behind(hide, layer), x)
    assert result.upper == approx(exact.mean().item() / 5**0.5, rel=0.01) and "masked" in repr(
        result
    )
    with pytest.warns(DoubtfulResult, match="masked"):
        share = robust_error(behind(hide, layer), x, y, epsilon=0.15, box=None)
    assert share == approx((exact / 3 < 0.15).float().mean().item(), abs=0.051)


def test_a_detach_that_can_be_read_hides_nothing():
    layer, x = linear([[1, 2, 0], [0, 0, 0]], [-1.5, 0]), torch.rand(20, 3)
    result = stablib.measure_stability(behind(lambda x: x.detach() + 0 * x, layer), x)
    assert result.upper == approx(result.lower, rel=1e-3) and not result.doubts


def test_pgd_follows_the_surrogate(pixels):
    layer, x, y = pixels
    attack = {"epsilon": 4 / 255, "step_size": 1 / 255, "steps": 10}
    points = stablib.pgd(behind(ROUNDINGS["round"], layer), x, y, box=(0, 1), **attack)
    assert (layer(points).argmax(1) != y).float().mean() > 0.3


def test_the_step_network(reference):
    """Foolbox's HopSkipJump gives 1.94, and DDN 0.637 when it is told the training sigmoid."""
    model, x = reference.network("mnist_mlp_step"), reference.test_images("mnist_mlp_step", 40).x
    result = boundary_distance(model, x, box=(0, 1))
    assert result.distance.mean() <= 0.637
    assert (model(result.points).argmax(1) != model(x).argmax(1)).all()
