"""Local certificates against exact answers, on random graphs, boxes and weight scales."""

import math
from dataclasses import replace

import pytest
import torch
from exact import cube_distance, plane_distance, random_network
from helpers import Forward, lin, linear, relu_net
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch import nn

import stablib
from stablib import certified_error, certified_margins, certified_radius
from stablib.engine.certificates.core import ellipsoid, generators
from stablib.engine.certificates.core.sectors import Wedges
from stablib.engine.certificates.lipschitz import output_grams, pair_constants
from stablib.engine.certificates.local import crown, proven_by_relaxing
from stablib.engine.certificates.proof import Proof
from stablib.engine.certificates.tuning import budget, energy, forecast, trial
from stablib.engine.certificates.tuning.semidefinite import ROUNDS, is_relaxable
from stablib.engine.network.activations import KINDS
from stablib.engine.network.classifier import prepare
from stablib.engine.network.layers import Activation

SEEDS, BOXES = st.integers(0, 10**6), st.sampled_from([None, (0, 1), (-0.5, 1.2)])
SCALES = st.sampled_from([1, 1e-3, 1e3, 1e-15, 1e15])


def points(count, size):
    return torch.rand(count, size, dtype=torch.float64).mul(1.4).sub(0.2).clamp(0, 1)


def check_cube(seed, box, scale):
    model, x = random_network(seed, 3, scale), points(1, 3)
    exact, y = cube_distance(model, x[0], box), model(x).argmax(1)
    lower = certified_radius(model, x, norm="linf", box=box).item()
    upper = stablib.boundary_distance(model, x, norm="linf", box=box, effort="low").distance.item()
    assert lower > 0 and min(lower, 2) <= exact + 1e-5 <= upper + 2e-5
    if exact < 2:
        beyond = {"epsilon": exact * 1.001 + 1e-5, "box": box}
        assert certified_margins(model, x, y, **beyond) <= 0
        assert certified_error(model, x, y, **beyond) == 1


def check_ball(seed, box, scale, smooth=False):
    model, x = random_network(seed, 2, scale, smooth), points(4, 2)
    lower = certified_radius(model, x, box=box)
    upper = stablib.boundary_distance(model, x, box=box, effort="low").distance
    assert (lower > 0).all() and (lower <= upper).all()
    assert (lower <= plane_distance(model, x, box, 1.05 * lower.clamp(max=10))).all()


@pytest.fixture
def no_attack(monkeypatch):
    """It would settle the rows that an unsound proof passes."""
    monkeypatch.setattr(
        "stablib.engine.certificates.error.Safety._survives", lambda _, rows: rows >= 0
    )


@pytest.mark.slow
@pytest.mark.usefixtures("no_attack")
@settings(max_examples=25)
@given(SEEDS, BOXES, SCALES)
def test_cubes_against_an_integer_program(seed, box, scale):
    check_cube(seed, box, scale)


@settings(max_examples=25)
@given(SEEDS, BOXES, SCALES, st.booleans())
def test_balls_against_a_grid(seed, box, scale, smooth):
    check_ball(seed, box, scale, smooth)


@pytest.mark.parametrize("seed", range(4))
def test_balls_that_are_widened_by_one_factor(seed, monkeypatch):
    monkeypatch.setattr(trial, "widens_evenly", lambda *_: True)
    monkeypatch.setattr(generators, "BLOCK_VALUES", 1)
    check_ball(seed, None, 1)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_cube, check_ball])
def test_a_sector_a_tenth_too_narrow_is_caught(check, monkeypatch, no_attack):
    true = Wedges.of

    def narrowed(layer, z, low, high):
        """Every slope moves a tenth of the way to the middle of its neuron's sector."""
        wedges = true(layer, z, low, high)
        middle = wedges.sector()[0]
        slopes = {name: getattr(wedges, name).lerp(middle, 0.1) for name in ("lowest", "highest")}
        return replace(wedges, start=wedges.start.lerp(middle * wedges.near, 0.1), **slopes)

    def fails(seed):
        try:
            check(seed, None, 1)
        except AssertionError:
            return True

    with monkeypatch.context() as patch:
        patch.setattr(Wedges, "of", narrowed)
        caught = next(filter(fails, range(25)))
    check(caught, None, 1)


ACTIVATIONS = [
    *(Activation(name, tuple(kind.arguments.values())) for name, kind in KINDS.items()),
    Activation("gelu", ("tanh",)),
    *(Activation(name, (a,)) for name in ("elu", "leaky_relu") for a in (-1.0, 0.2, 1.0, 3.0)),
    *(Activation("hardtanh", limits) for limits in ((-1.0, 0.5), (-math.inf, 1.0))),
]


@pytest.mark.parametrize("layer", ACTIVATIONS, ids=str)
def test_sectors_hold_each_activation_and_are_nearly_tight(layer):
    z = torch.cat([4 * torch.randn(300).double(), torch.tensor(layer.bends).double()])[None]
    low, high = -(torch.randn_like(z) * 1.5).exp(), (torch.randn_like(z) * 1.5).exp()
    wedges = Wedges.of(layer, z, low, high)
    steps = torch.linspace(1e-4, 1, 500).double().view(-1, 1, 1)
    t = torch.cat([steps * low, steps * high])
    change, (slope, spread) = layer(z + t) - layer(z), wedges.sector()
    assert ((change - slope * t).abs() <= spread * t.abs() + 1e-12).all()
    assert spread.sum() <= 1.4 * ((change / t).amax(0) - (change / t).amin(0)).sum() / 2 + 1e-9
    secants = change / t
    assert (
        layer.slopes.lowest - 1e-6 <= secants.min() <= secants.max() <= layer.slopes.highest + 1e-6
    )
    c, b, penalty = torch.randn(3, 1, 1, z.shape[1]).double()
    worst_t, worst = wedges.worst(c, b, penalty.abs())
    tried = (c * change - b * t - penalty.abs() * t * t).amax(0)
    assert (tried <= c * worst - b * worst_t - penalty.abs() * worst_t**2 + 1e-12).all()


def test_a_linear_model_is_exact_in_both_norms_and_in_a_box():
    model, x = linear([[1, 1], [0, 0]], [-3, 0]).double(), torch.zeros(1, 2).double()
    box = torch.tensor([-9, -9]), torch.tensor([1, 10])
    assert certified_radius(model, x, norm="linf").item() == approx(1.5)
    assert 1.98 < certified_radius(model, x, norm="linf", box=box).item() <= 2
    assert 0.98 * math.sqrt(5) < certified_radius(model, x, box=box).item() <= math.sqrt(5)
    assert certified_margins(model, x, [1], epsilon=1.25, box=box).item() == approx(0.75)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_the_certified_error_of_a_linear_model(norm):
    x = torch.tensor([[0.1, 0], [0.3, 0], [-0.5, 0], [0.9, 0]])
    errors = [
        certified_error(lin(), x, [0, 0, 1, 1], epsilon=e, norm=norm, box=None)
        for e in (0, 0.2, 0.4, 0.6)
    ]
    assert errors == [0.25, 0.5, 0.75, 1]


@pytest.mark.slow
def test_cases_decide_what_crown_cannot(no_attack):
    model, x = relu_net((4, 8, 8, 3), 1).double(), points(30, 4)
    y = model(x).argmax(1)
    exact = sum(cube_distance(model, row, (0, 1)) <= 0.25 for row in x) / len(x)
    crown, cases = (
        certified_error(model, x, y, epsilon=0.25, box=(0, 1), effort=e) for e in ("low", "high")
    )
    assert exact <= cases <= exact + 1 / 30 < crown


@pytest.mark.parametrize("fault", ["estimate", "factorisation", "forecast"])
def test_a_numerical_failure_weakens_the_bound(fault, monkeypatch):
    model, x = relu_net((10, 24, 24, 4)), torch.randn(6, 10)
    sound, fast = (certified_radius(model, x, method=m) for m in ("local", "eclipse"))
    if fault == "estimate":
        true = trial.lanczos
        for module in (trial, energy):
            monkeypatch.setattr(module, "lanczos", lambda matrices: true(matrices) / 10)
    elif fault == "factorisation":
        monkeypatch.setattr(ellipsoid, "checked_factor", lambda g, s: (g, (s * 0).bool()))
    else:
        monkeypatch.setattr(forecast.Forecast, "provable", lambda self: self.linear * math.nan)
    weaker = certified_radius(model, x, method="local")
    upper = stablib.boundary_distance(model, x).distance
    assert (sound > fast).all() and (fast <= weaker).all() and (weaker <= upper).all()
    exact = weaker > 0.999 * upper  # no neuron is undecided, so no eigenvalue is needed
    assert fault == "forecast" or ((weaker < sound) | exact).all()
    assert not exact.all()


def test_auto_says_when_it_falls_back(capfd):
    model, x = random_network(0, 2, 1, smooth=True), points(5, 2)
    with budget.allowing(work=0.02):
        result = stablib.measure_stability(model, x)
        asked_for = certified_radius(model, x, method="local")
    assert result.methods == ("tuned",) and "global bound" in result.note in repr(result)
    assert "method='local'" in capfd.readouterr().err
    assert asked_for.mean() > result.lower


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "crown"),
    [("mnist_cnn_certified", 5, 0.156), ("cifar10_resnet2b", 3, 0.036)],
)
def test_tightness_beside_crown(reference, name, count, crown):
    model, x = reference.network(name), reference.test_images(name, count).x
    result = stablib.measure_stability(model, x)
    assert result.reason is None and 1.4 * crown <= result.lower <= result.upper


@pytest.mark.slow
def test_the_certified_error_lies_between_crowns_and_the_exact_one(reference):
    model = reference.network("mnist_mlp_certified")
    test = reference.test_images("mnist_mlp_certified")
    crown = certified_error(model, test.x, test.y, epsilon=0.1, box=(0, 1), effort="low")
    assert 0.1445 <= crown <= 0.1784


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("name", ["mnist_mlp_plain", "mnist_mlp_elu", "mnist_mlp_sparse"])
def test_high_effort_stays_outside_the_certificate(reference, name, norm):
    """The benchmark does the same on every reference network, which takes too long for a test."""
    model, x = reference.network(name), reference.test_images(name, 6).x
    lower = certified_radius(model, x, norm=norm, box=(0, 1))
    upper = stablib.boundary_distance(model, x, norm=norm, box=(0, 1), effort="high").distance
    assert (lower > 0).all() and (lower <= upper).all()


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([None, (0, 1)]))
def test_the_semidefinite_bound_on_a_cube_stops_at_the_exact_distance(seed, box):
    model, x = random_network(seed, 3), torch.rand(1, 3).double()
    exact, points = (
        cube_distance(model, x[0], box),
        Proof.of(*prepare(model, x, box), box).points(slice(1)),
    )
    if exact < 2 and is_relaxable(points):
        bounds = crown(points, x.new_tensor([1.001 * exact + 1e-5]))
        assert not proven_by_relaxing(bounds, points.gaps, ROUNDS[0], math.inf)[0]


def test_the_semidefinite_bound_proves_what_crown_and_the_ellipsoid_cannot():
    model, x = relu_net((30, 40, 40, 40, 3)), torch.rand(2, 30)
    radii = [stablib.certified_radius(model, x, method=m) for m in ("local", "semidefinite")]
    assert (1.1 * radii[0] < radii[1]).all()
    assert (radii[1] <= stablib.boundary_distance(model, x, effort="high").distance).all()
    points = Proof.of(*prepare(model, x), None).points(slice(None))
    bounds = crown(points, 1.1 * stablib.certified_radius(model, x, norm="linf"))
    assert (bounds.rises() > points.gaps).any(1).all()
    assert proven_by_relaxing(bounds, points.gaps, ROUNDS[0], math.inf)[0].all()


def test_a_convolution_with_a_skip_and_max_pooling_under_the_semidefinite_bound():
    torch.manual_seed(0)
    layers = {
        "a": nn.Conv2d(1, 2, 2, padding=1),
        "b": nn.Conv2d(2, 2, 3, padding=1),
        "c": nn.Linear(2, 3),
    }

    def forward(self, x):
        h = self.a(3 * x.view(-1, 1, 1, 2)).relu()
        return self.c(nn.functional.max_pool2d((h + self.b(h)).relu(), 2).flatten(1))

    model, x = Forward(forward, **layers).double(), torch.randn(4, 2).double()
    radii = stablib.certified_radius(model, x, method="semidefinite")
    assert (radii > 0).all()
    assert (radii <= plane_distance(model, x, None, 1.05 * radii.clamp(max=10))).all()


def test_many_classes_cost_no_square_matrix():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 150)).double()
    graph = prepare(model, x := torch.rand(3, 6).double())[0].graph(x)
    weights = [model[0].weight, model[2].weight]
    (gram,) = output_grams([w.detach() for w in weights], tuned=False)
    squares = gram.diag()[:, None] + gram.diag() - 2 * gram
    found = pair_constants(graph, "eclipse", torch.tensor([7, 0]))
    assert torch.allclose(found, squares[[7, 0]].clamp(min=0).sqrt(), atol=1e-5)
    model[2] = nn.Linear(4, 100_000).double()  # whose square would take 80 GB
    assert stablib.certified_radius(model, x, method="tuned").min() > 0
