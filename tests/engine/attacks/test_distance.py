import math

import pytest
import torch
from helpers import Forward, exact_distance, lin, linear, relu_net, with_statistics
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.datasets import load_digits
from torch import nn

import stablib
from stablib import boundary_distance
from stablib.bounds import geometry
from stablib.engine.network.classifier import prepare
from stablib.engine.network.gradients import input_gradient
from stablib.training import models

X = torch.tensor([[0.3, 0.5], [-0.1, 0.2], [0.01, 0.9], [0.001, 0.4]])


def opaque(model):
    """The same function, hidden from the fast path."""
    return Forward(lambda self, x: self.inner(x / 2 + x / 2), inner=model)


def assert_witnessed(model, x, result):
    labels, points = model(x).argmax(1), result.points
    assert result.found.all()
    assert (model(points).argmax(1) != labels).all()
    assert all(
        model(point[None]).argmax() != label for point, label in zip(points, labels, strict=True)
    )
    assert torch.allclose((points - x).flatten(1).norm(dim=1), result.distance)


@pytest.mark.parametrize("wrap", [lambda model: model, opaque])
@pytest.mark.parametrize(
    "model",
    [
        lin(),
        lin(1e-3),
        lin(1e3),
        nn.Sequential(lin(50), nn.Softmax(1)),
        nn.Sequential(lin(50), nn.LogSoftmax(1)),
    ],
)
def test_closed_form_whatever_the_scale_of_the_scores(model, wrap):
    result = boundary_distance(wrap(model), X)
    assert result.distance.tolist() == approx(X[:, 0].abs().tolist(), rel=1e-3)
    assert_witnessed(model, X, result)


@pytest.mark.parametrize(
    "tail",
    [
        [],
        [nn.Sigmoid()],
        [nn.Flatten(0)],
        [nn.Sigmoid(), nn.Flatten(0)],
        [Forward(lambda s, x: x.sigmoid()[:, 0])],
    ],
)
def test_one_output_is_read_by_its_sign(tail):
    model = nn.Sequential(linear([[3, 4]], [-1]), *tail)
    scores = model[0](X)[:, 0]
    samples = stablib.measure_stability(model, X).samples
    assert samples["predicted"].tolist() == (scores > 0).tolist()
    for side in ("lower", "upper"):
        assert samples[side].tolist() == approx((scores.abs() / 5).tolist(), rel=1e-3)


@pytest.mark.parametrize("wrap", [lambda model: model, opaque])
@pytest.mark.parametrize("classes", [2, 3, 12, 300])
def test_linear_models(classes, wrap):
    model, x = nn.Linear(6, classes), torch.randn(30, 6)
    model.weight.data[-1] *= 200  # mostly the lowest score, yet with the nearest boundary
    model.bias.data[-1] = -20
    x[:10] *= 0.01
    exact = geometry.linear_margin(x, model.weight.detach(), model.bias.detach())
    assert boundary_distance(wrap(model), x).distance.numpy() == approx(exact, rel=1e-3, abs=1e-5)


def test_the_nearest_boundary_may_belong_to_the_lowest_score():
    model = linear([[0, 0]] + [[0, 0.1]] * 10 + [[100, 0]], [0] + [-1] * 10 + [-50])
    assert boundary_distance(model, torch.zeros(1, 2)).distance.item() == approx(0.5, rel=1e-3)


def test_the_box_lengthens_the_way():
    model, x = linear([[1, 3], [0, 0]], [-0.5, 0]), torch.tensor([[0.9, 0.05]])
    result = boundary_distance(model, x, box=(0, 1))
    assert result.points[0].tolist() == approx([0.5, 0], abs=1e-4)
    assert not boundary_distance(linear([[1, 3], [0, 0]], [1, 0]), x, box=(0, 1)).found.any()


def test_a_point_on_the_boundary():
    x = torch.tensor([[0.0, 0.0], [0.0, 0.5]])
    result = boundary_distance(lin(), x)
    assert_witnessed(lin(), x, result)
    assert result.distance.max() < 1e-6 and stablib.certified_radius(lin(), x).tolist() == [0, 0]


def test_dead_relus_give_infinity_and_are_counted():
    model = nn.Sequential(linear([[0, 0]], [-1]), nn.ReLU(), linear([[1], [2]], [1, 0]))
    result = stablib.measure_stability(model, X)
    assert result.samples["upper"].tolist() == [math.inf] * 4 and not result.samples["found"].any()
    assert result.not_found == 4 and result.upper == math.inf and "found for 4" in repr(result)
    assert "the gradient vanishes on 100.0%" in repr(result)
    assert not result.samples.isna().any().any() and result.points.isnan().all()


def test_a_flat_neighbourhood_is_escaped():
    model = nn.Sequential(linear([[1, 0]], [-2]), nn.ReLU(), linear([[0], [1]], [1, 0]))
    assert boundary_distance(model, X).distance.tolist() == approx((3 - X[:, 0]).tolist(), rel=1e-3)


def test_a_misclassified_sample_is_measured_from_its_prediction():
    result = stablib.measure_stability(lin(), X, torch.tensor([1, 1, 0, 0]))
    assert result.samples["correct"].tolist() == [False, True, True, True]
    assert result.samples["upper"][0] == approx(0.3, rel=1e-3)
    assert result.accuracy_curves([0.05]).iloc[0].tolist() == [0.05, 0.25, 0.25]
    low, high = result.interval()
    assert low <= result.lower <= result.upper < high
    assert result.upper_stderr == approx(X[:, 0].abs().std().item() / 2, rel=1e-3)


@pytest.mark.parametrize("effort", ["low", "default", "high"])
def test_convolutional_models(effort):
    model, x = with_statistics(models.vgg(11, 1 / 16, 1)).eval(), torch.rand(2, 1, 32, 32)
    result = boundary_distance(model, x, box=(0, 1), effort=effort)
    assert_witnessed(model, x, result)
    assert result.points.min() >= 0 and result.points.max() <= 1


@given(
    st.integers(0, 10**6), st.sampled_from([(2, 5, 2), (3, 3, 3, 3), (2, 2, 2, 2, 2), (5, 6, 4)])
)
def test_the_bracket_holds_the_exact_distance(seed, widths):
    model = relu_net(widths, seed)
    x = torch.randn(3, widths[0])
    exact = torch.tensor([exact_distance(model, row) for row in x])
    assert (exact <= boundary_distance(model, x).distance * (1 + 1e-6)).all()
    for method in ("spectral", "eclipse", "local", "auto"):
        assert (stablib.certified_radius(model, x, method=method) <= exact * (1 + 1e-6)).all()


def test_the_bracket_is_close_to_the_exact_distance():
    model, x = relu_net((4, 4, 4, 3), seed=1), torch.randn(30, 4)
    exact = torch.tensor([exact_distance(model, row) for row in x])
    result = stablib.measure_stability(model, x, effort="high")
    assert (
        result.upper == approx(exact.mean().item(), rel=0.01) and result.lower > 0.6 * exact.mean()
    )


# Foolbox's DDN with 1,000 steps, on the same images.
@pytest.mark.parametrize(
    ("name", "count", "ddn"),
    [
        ("mnist_mlp_4x256", 500, 0.834),
        ("cifar10_mlp_4x256", 200, 0.2006),
        ("mnist_mlp_plain", 500, 0.710),
        ("mnist_mlp_certified", 500, 1.472),
        ("mnist_cnn_certified", 200, 2.053),
    ],
)
def test_no_farther_than_ddn(reference, name, count, ddn):
    model, x = reference.network(name), reference.test_images(name, count).x
    result = boundary_distance(model, x, box=(0, 1))
    assert_witnessed(model, x, result)
    assert result.distance.mean() <= ddn


@pytest.mark.parametrize("wrap", [lambda model: model, opaque])
@pytest.mark.parametrize("classes", [2, 7])
def test_linf_is_exact_on_linear_models(classes, wrap):
    model, x = nn.Linear(20, classes).requires_grad_(False), torch.randn(30, 20)
    scores, own = model(x), model(x).argmax(1)
    slopes = (model.weight[own, None] - model.weight).abs().sum(2)
    exact = ((scores.amax(1, keepdim=True) - scores) / slopes).nan_to_num(math.inf).amin(1)
    result = stablib.measure_stability(wrap(model), x, norm="linf")
    assert result.samples["upper"].tolist() == approx(exact.tolist(), rel=1e-3, abs=1e-5)
    assert torch.equal((result.points - x).abs().amax(1), result.search.distance)
    assert (stablib.certified_radius(model, x, norm="linf") <= exact * (1 + 1e-5)).all()


@pytest.mark.slow
def test_linf_against_the_exact_robust_error(reference):
    model, test = reference.network("mnist_mlp_certified"), reference.test_images("mnist_mlp")
    near = boundary_distance(model, test.x, box=(0, 1), norm="linf").distance <= 0.1
    assert 1400 <= (near | (model(test.x).argmax(1) != test.y)).sum() <= 1445


def test_a_nearer_boundary_behind_an_inactive_neuron():
    """The active neuron leads to a boundary 3 away, and the inactive one to one 0.55 away."""
    model = nn.Sequential(
        linear([[1, 0], [0, 1]], [1, -0.4]), nn.ReLU(), linear([[0, 0], [1, 20]], [4, 0])
    )
    found = boundary_distance(model, torch.zeros(1, 2), effort="default")
    assert found.distance.item() == approx(11 / 401**0.5, rel=0.01) and not found.doubts


# The best mean of both efforts of the first release and of DDN, on the same images.
@pytest.mark.parametrize(
    ("name", "count", "best"),
    [
        ("mnist_mlp_sparse", 100, 0.601),
        ("mnist_cnn_pgd", 50, 1.400),
        ("mnist_cnn_plain", 50, 0.943),
    ],
)
def test_networks_with_many_dead_neurons(reference, name, count, best):
    model, x = reference.network(name), reference.test_images(name, count).x
    assert boundary_distance(model, x, box=(0, 1)).distance.mean() <= best / 0.97


def test_the_blur_does_not_mislead_a_deep_narrow_network():
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels).float() / 16, torch.tensor(digits)
    model = models.mlp(64, 64, 10, 10, batch_norm=False)
    adam = torch.optim.Adam(model.parameters(), 5e-3)
    for rows in torch.randint(1500, (200, 100)):
        adam.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        adam.step()
    default, high = (
        boundary_distance(model, x[-100:], box=(0, 1), effort=e).distance
        for e in ("default", "high")
    )
    assert (torch.minimum(high, default) / default).mean() > 0.97


def test_a_poor_search_is_doubted_and_a_good_one_is_not(reference):
    model, x = reference.network("mnist_mlp_sparse"), reference.test_images("mnist_mlp", 500).x
    poor, good = (boundary_distance(model, x, box=(0, 1), effort=e) for e in ("low", "default"))
    assert poor.distance.mean() > 1.1 * good.distance.mean()
    assert f"{poor.nearer:.1%} nearer on 4" in repr(poor) and "not converged" in repr(poor)
    assert good.checked == 4 and not good.doubts


def test_in_a_plane_the_search_looks_all_around():
    for seed in range(30):
        torch.manual_seed(seed)
        model, x = relu_net((2, 6, 6, 3), seed).double(), torch.rand(8, 2).double()
        found = stablib.boundary_distance(model, x, box=(0, 1)).distance
        grid = torch.cartesian_prod(*[torch.linspace(0, 1, 151).double()] * 2)
        is_same = model(x).argmax(1, keepdim=True) == model(grid).argmax(1)
        assert (found <= 1.05 * torch.cdist(x, grid).masked_fill(is_same, torch.inf).amin(1)).all()


@pytest.mark.parametrize(("size", "padding", "side"), [(4, 1, 8), (3, 1, 9), (1, 0, 6), (5, 0, 10)])
def test_the_gradient_of_a_strided_convolution(size, padding, side):
    layers = torch.nn.Conv2d(3, 4, (size, 3), 2, padding), torch.nn.ReLU(), torch.nn.Flatten()
    model, x = torch.nn.Sequential(*layers).double(), torch.rand(2, 3, side, side + 1).double()
    fast = prepare(model, x)[0].fast_scores(x)
    found, true = (input_gradient(lambda z, f=f: f(z).sin().sum(1), x)[1] for f in (fast, model))
    assert type(fast.layers[0]).__name__ == "_Strided" and torch.allclose(found, true)


def test_a_forward_in_inference_mode_is_measured_as_any_other():
    model, x = relu_net((4, 8, 3)), torch.rand(3, 4)
    closed = Forward(torch.inference_mode()(lambda self, x: self.inner(x).softmax(1)), inner=model)
    found, plain = (stablib.measure_stability(each, x) for each in (closed, model))
    assert (found.lower, found.upper) == pytest.approx((plain.lower, plain.upper), rel=1e-3)
