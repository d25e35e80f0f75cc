import math

import pytest
import torch
from helpers import Forward, largest_slope, lin, linear, relu_net, with_statistics
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn
from torch.nn import functional as F

import stablib
from stablib import UnsupportedModel, certified_radius, lipschitz_bound
from stablib.engine.certificates.core.operators import operator_norm
from stablib.engine.network.classifier import prepare
from stablib.engine.network.graph import lowered
from stablib.engine.network.tracing import read_chain
from stablib.training import models

METHODS = ("spectral", "eclipse", "tuned")


def chained(*weights):
    return nn.Sequential(*[m for weight in weights for m in (linear(weight), nn.ReLU())][:-1])


@pytest.mark.parametrize(
    ("model", "spectral", "fast", "full"),
    [
        (chained([[2, 0], [0, 1]], [[1, 1]]), 2.828427, 2.507133, 2.236068),
        (chained([[1, 2], [-1, 1]], [[1, -1], [2, 1]], [[1, -2]]), 11.85737, 10.53058, 10.24),
    ],
)
def test_worked_examples(model, spectral, fast, full):
    assert [lipschitz_bound(model, (2,), method=m) for m in METHODS[:2]] == approx([spectral, fast])
    assert largest_slope(model, (2,)) <= lipschitz_bound(model, (2,), method="tuned") <= full * 1.01


def test_the_linear_example():
    model, x = linear([[2, 0], [0, 1], [-1, -1]]), torch.tensor([[1, 0.5]])
    constant = lipschitz_bound(model, (2,))
    assert (constant, 1.5 / (math.sqrt(2) * constant)) == approx((2.302776, 0.4606007))
    assert certified_radius(model, x).item() == approx(0.6708204)


def test_batch_norm_folding():
    model = nn.Sequential(linear([[2]], [1]), nn.BatchNorm1d(1, eps=1)).eval()
    for tensor, value in zip(model[1].state_dict().values(), (3, 0.5, 3, 3), strict=False):
        tensor.fill_(value)
    (layer,) = read_chain(model, torch.ones(2, 1)).layers
    assert (layer.weight.item(), layer.bias.item()) == (3, -2.5)


@pytest.mark.parametrize("method", METHODS)
def test_lone_and_zero_layers(method):
    assert lipschitz_bound(linear([[3, 0], [0, -4]]), (2,), method=method) == approx(4)
    assert lipschitz_bound(chained([[1, 2]], [[0]], [[1]]), (2,), method=method) == 0


def hooked():
    layer = nn.Linear(4, 3)
    layer.register_forward_hook(lambda module, inputs, output: 30 * output)
    return layer


def around(*middle):
    return lambda: nn.Sequential(nn.Linear(4, 6), *middle, nn.Linear(6, 3))


def image_net(*layers):
    return lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 2, padding=3), *layers, nn.Flatten()
    )


def of(function):
    return lambda: Forward(lambda s, x: function(s.a, x), a=nn.Linear(4, 4))


def logged():
    model, log = around(nn.ReLU())(), []
    model[1].register_forward_hook(lambda _, x, y: log.append((y.detach().cpu(), y.detach().std())))
    return model


UNDERSTOOD = {
    **{
        str(a): around(a)
        for a in (nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid(), nn.ReLU6())
    },
    **{
        str(a): around(a)
        for a in (nn.LeakyReLU(3), nn.LeakyReLU(-2), nn.ELU(4), nn.Dropout(), nn.ReLU(True))
    },
    "norm after activation": around(nn.ReLU(), nn.BatchNorm1d(6)),
    "two activations": around(nn.Sigmoid(), nn.BatchNorm1d(6), nn.ReLU()),
    "final activation": lambda: nn.Sequential(nn.Linear(4, 3), nn.Tanh()),
    "log softmax": lambda: nn.Sequential(linear(torch.eye(4) * 9), nn.LogSoftmax(1)),
    "hook": hooked,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "functional": lambda: Forward(
        lambda s, x: 5 * s.b(F.relu(s.a((x - 0.5) / 0.1))), b=nn.Linear(4, 3), a=nn.Linear(4, 4)
    ),
    "constants of x's type": lambda: Forward(
        lambda s, x: s.a((x - x.new_ones(4)) / torch.full((4,), 0.1).to(x)), a=nn.Linear(4, 3)
    ),
    "layer used twice": lambda: Forward(
        lambda s, x: s.a(s.a(x).relu()), a=linear(3 * torch.eye(4))
    ),
    "in place": lambda: Forward(
        lambda s, x: s.a(1 - x.mul_(7)).view(x.size(0), -1), a=nn.Linear(4, 3)
    ),
    "overlapping max": image_net(nn.MaxPool2d(3, 1, 1)),
    "dilated max": image_net(nn.MaxPool2d(2, 2, dilation=2, ceil_mode=True)),
    "averages": image_net(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(9)),
    "reflected padding": image_net(nn.Conv2d(4, 1, 3, padding=2, padding_mode="reflect")),
    "adaptive max": image_net(nn.ELU(), nn.AdaptiveMaxPool2d(1)),
    "one dimension": lambda: nn.Sequential(
        *(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 3, 2, 3, 2), nn.ReLU(), nn.MaxPool1d(3, 1, 1)),
        *(nn.AvgPool1d(2), nn.Flatten()),
    ),
    "three dimensions": lambda: nn.Sequential(
        *(nn.Unflatten(1, (1, 1, 2, 2)), nn.Conv3d(1, 2, 2, (1, 2, 1), 2), nn.BatchNorm3d(2)),
        *(nn.MaxPool3d(2, 1), nn.Tanh(), nn.AvgPool3d(2), nn.Flatten()),
    ),
    "skip": of(lambda a, x: x + a(x).relu()),
    "skip in place": of(lambda a, x: a(a(x).relu()).sub_(x, alpha=3).relu_()),
    "both branches the same": of(lambda a, x: a(x + x)),
    "join": of(lambda a, x: torch.cat([x, a(x).abs(), x[:, 1:3], x.new_ones(len(x), 1)], 1)),
    "split": of(lambda a, x: torch.stack(a(x).relu().chunk(2, 1), 1).permute(0, 2, 1).sum(1)),
    "clamp": of(lambda a, x: a(x.clamp(0, 1)).clamp(min=0).clamp_max(2) @ torch.eye(4).flip(0)),
    "mean": of(lambda a, x: a(x).relu().view(-1, 2, 1, 2).mean((-2, -1))),
    "amax": of(lambda a, x: a(x).view(-1, 2, 2).amax(1)),
    "logging hook": logged,
    "norm before padding": image_net(
        nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3, padding="same", groups=2)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNDERSTOOD)
def test_bounds_hold_for_each_kind_of_layer(name):
    model, x = with_statistics(UNDERSTOOD[name]()), torch.randn(8, 4)
    spectral, fast, tuned = (lipschitz_bound(model, (4,), method=method) for method in METHODS)
    assert largest_slope(model, (4,), 16) * (1 - 1e-5) <= tuned <= fast <= spectral * (1 + 1e-9)
    for norm in ("l2", "linf"):
        result = stablib.measure_stability(model, x, norm=norm)
        assert result.reason is None and "local" in result.methods
        assert (result.samples["lower"] <= result.samples["upper"]).all()
    graph = prepare(model, x)[0].graph(x)
    assert torch.allclose(lowered(graph)(x.double()), graph(x.double()))


REFUSED = {
    "LayerNorm": around(nn.LayerNorm(6)),
    "Hardswish": around(nn.Hardswish()),
    "softmax": around(nn.Softmax(1)),
    "mean": lambda: Forward(lambda s, x: s.a(x + 1e-9 * x.mean(0)), a=nn.Linear(4, 3)),
    "flip": lambda: Forward(lambda s, x: s.a(x + 1e-9 * x.flip(0)), a=nn.Linear(4, 3)),
    "argmax": lambda: Forward(lambda s, x: s.a(x)[:, : 3 + 0 * x.argmax()], a=nn.Linear(4, 3)),
    "data": lambda: Forward(lambda s, x: (x.data.mul_(1), s.a(x))[1], a=nn.Linear(4, 3)),
    "gt": lambda: Forward(lambda s, x: s.a(x) * (len(x[x > 99]) + 1), a=nn.Linear(4, 3)),
    "in place": lambda: Forward(lambda s, x: (x[:, :2].mul_(1), s.a(x))[1], a=nn.Linear(4, 3)),
    "mul": lambda: Forward(lambda s, x: s.a(x * x), a=nn.Linear(4, 3)),
    "rdiv|rtruediv|reciprocal": lambda: Forward(lambda s, x: s.a(1 / (x + 9)), a=nn.Linear(4, 3)),
    "max": lambda: Forward(lambda s, x: s.a(x) * (1 if x.max() < 99 else 99), a=nn.Linear(4, 3)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_unknown_operations_are_refused_by_name(name):
    model, x = REFUSED[name](), torch.randn(5, 4)
    for call in (lambda: certified_radius(model, x), lambda: lipschitz_bound(model, (4,))):
        with pytest.raises(UnsupportedModel, match=name) as refusal:
            call()
    result = stablib.measure_stability(model, x)
    assert (
        result.lower == 0 and result.reason == str(refusal.value) and result.samples["found"].any()
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_hidden_change_in_place_is_refused():
    model = nn.Sequential(lin(), torch.jit.script(nn.LeakyReLU(5.0, inplace=True)), lin())
    with pytest.raises(UnsupportedModel, match="cannot be seen"):
        certified_radius(model, torch.ones(3, 2))


@given(
    st.integers(0, 10**6),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(1, 2),
    st.integers(1, 2),
)
def test_convolution_bounds_hold(seed, size, stride, padding, dilation, groups):
    torch.manual_seed(seed)
    conv = nn.Conv2d(2, 4, (size, 3), (stride, 2), padding, dilation, groups, bias=False).double()
    basis = torch.eye(2 * 8 * 7).double().view(-1, 2, 8, 7)
    matrix, layer = conv(basis).flatten(1).detach().T, read_chain(conv, basis[:2]).layers[0]
    for p in (2, math.inf):
        exact = torch.linalg.matrix_norm(matrix, p).item()
        assert exact * (1 - 1e-9) <= operator_norm(layer, p) <= 2 * exact


def test_vgg_has_a_certificate_and_its_fast_form_agrees():
    model, x = with_statistics(models.vgg(16, 1 / 16)).eval(), torch.rand(3, 3, 32, 32)
    assert (certified_radius(model, x, method="tuned") > 0).all()
    assert torch.allclose(prepare(model, x)[0].fast_scores(x)(x), model(x), rtol=1e-3, atol=1e-4)


@given(st.integers(0, 10**6))
def test_local_certificates_of_larger_networks_stay_below_the_attack(seed):
    model, x = relu_net((10, 24, 24, 24, 4), seed), torch.randn(16, 10)
    local, fast = (certified_radius(model, x, method=method) for method in ("local", "eclipse"))
    assert (fast <= local).all() and (local <= stablib.boundary_distance(model, x).distance).all()


def test_published_constants(reference):
    assert lipschitz_bound(reference.network("eclipse_demo"), (4,)) == approx(
        0.80903519727888, rel=1e-12
    )
    assert lipschitz_bound(reference.network("mnist_mlp_elu"), (784,)) == approx(83.52, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fast", "ratio"), [("mnist_mlp_4x256", 100.8, 5), ("cifar10_mlp_4x256", 478.8, 2.5)]
)
def test_tightness_on_the_papers_architecture(reference, name, fast, ratio):
    model, x = reference.network(name), reference.test_images(name, 40).x
    assert lipschitz_bound(model, x.shape[1:]) == approx(fast, abs=0.05)
    assert lipschitz_bound(model, x.shape[1:], method="tuned") <= 0.8 * fast
    result = stablib.measure_stability(model, x)
    assert (
        result.samples["lower"] <= result.samples["upper"]
    ).all() and result.upper <= ratio * result.lower


def test_a_common_shift_of_the_scores_costs_nothing():
    model = lin()
    model.weight.data += 1000
    assert certified_radius(model, torch.tensor([[0.25, 0.5]])).item() == approx(0.25, rel=1e-6)


@pytest.mark.parametrize("box", [None, (-4.0, 4.0)])
def test_rounding_does_not_steer_the_certificate_of_a_float64_model(box):
    torch.manual_seed(0)
    hidden = [part for n in (60, 32, 32) for part in (nn.Linear(n, 32), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(32, 10)).double()
    x = 8 * torch.rand(20, 60, dtype=torch.float64) - 4
    before = stablib.certified_radius(model, x, box=box)
    for weight in model.parameters():
        weight.data *= 1 + 1e-14 * torch.randn_like(weight)
    assert torch.allclose(stablib.certified_radius(model, x, box=box), before, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: F.elu_(x.clone(), 1.0, 1.0, 4.0),
        lambda x: torch.ops.aten.elu(x, input_scale=4.0),
        lambda x: torch.ops.aten.elu(x, 1.0, 4.0),
        lambda x: torch.addmm(x.new_zeros(1), x, x.new_ones(1, 1), alpha=4),
    ],
)
def test_an_argument_that_is_not_understood_is_refused(operation):
    model = Forward(lambda _, x: F.pad(operation(x) + 0.5, (1, 0)))
    with pytest.raises(UnsupportedModel, match="is not understood with its"):
        certified_radius(model, torch.tensor([[0.5]]))


@pytest.mark.parametrize("shape", [(3,), (1, 3), ()])
def test_addmm_is_certified_as_a_linear_layer_is(shape):
    weight, bias, x = torch.randn(3, 4), torch.randn(shape), torch.randn(5, 4)
    model = Forward(lambda _, x: torch.addmm(bias, x, weight.T))
    same = linear(weight.tolist(), bias.expand(1, 3)[0].tolist())
    assert certified_radius(model, x) == approx(certified_radius(same, x))
