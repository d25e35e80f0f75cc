"""The models and the arguments that people bring."""

import copy
import math
import random
import re
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Forward, lin, linear, relu_net, with_statistics
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stablib
from stablib import UnsupportedModel, boundary_distance, certified_radius, measure_stability

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
X = torch.tensor([[0.3, 0.5], [-0.1, 0.2], [0.01, 0.9], [-0.6, 0.1]])
Z = X @ torch.tensor([3.0, 4.0]) - 1


def ending(tail):
    return Forward(lambda self, x: tail(self.layer(x)), layer=linear([[3, 4]], [-1]))


def with_sigmoid():
    return nn.Sequential(linear([[3, 4]], [-1]), nn.Sigmoid())


PROBABILITIES = {
    "scripted": lambda: torch.jit.script(with_sigmoid()),
    "traced": lambda: torch.jit.trace(with_sigmoid(), X),
    "clamped": lambda: ending(lambda z: z.sigmoid().clamp(1e-7, 1 - 1e-7)),
    "expit": lambda: ending(torch.special.expit),
    "complement": lambda: ending(lambda z: 1 - (-z).sigmoid()),
    "complement in place": lambda: ending(lambda z: (-z).sigmoid().clone().neg_().add_(1)),
    "by hand": lambda: ending(lambda z: 1 / (1 + (-z).exp())),
    "from tanh": lambda: ending(lambda z: (z.tanh() + 1) / 2),
    "a column": lambda: ending(lambda z: torch.cat([0 * z, z], 1).softmax(1)[:, 1]),
    "averaged": lambda: nn.Sequential(
        linear([[3, 4], [6, 8]], [-1, -2]), nn.Sigmoid(), linear([[0.5, 0.5]])
    ),
    "centred, so a score": lambda: ending(lambda z: z.sigmoid() - 0.5),
    "small, so a score": lambda: ending(lambda z: z / 1000),
}


@pytest.mark.parametrize("build", PROBABILITIES.values(), ids=PROBABILITIES)
@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_one_output_changes_class_where_its_author_meant(build, rows):
    result = measure_stability(build(), X[rows])
    assert result.samples["predicted"].tolist() == (Z > 0)[rows].tolist()
    assert result.samples["upper"].tolist() == approx((Z.abs() / 5)[rows].tolist(), rel=2e-3)
    assert "changes a label" not in str(result.reason)


def test_a_score_that_happens_to_lie_between_0_and_1_keeps_its_sign():
    result = boundary_distance(linear([[1, 0]]), torch.tensor([[0.2, 0], [0.8, 0]]))
    assert result.distance.tolist() == approx([0.2, 0.8], rel=1e-3)


@pytest.mark.parametrize(
    ("tail", "threshold"),
    [
        (lambda z: 100 * z.sigmoid(), 50),
        (nn.functional.logsigmoid, math.log(0.5)),
        (nn.functional.softplus, math.log(2)),
    ],
)
def test_other_outputs_need_a_threshold(tail, threshold):
    with pytest.raises(ValueError, match="threshold="):
        measure_stability(ending(tail), X)
    result = measure_stability(ending(tail), X, threshold=threshold)
    assert result.upper == approx(Z.abs().mean().item() / 5, rel=2e-3)


def test_a_threshold_moves_the_boundary_for_every_measurement():
    exact, options = (Z - math.log(4)).abs() / 5, {"threshold": 0.8}
    assert certified_radius(with_sigmoid(), X, **options).tolist() == approx(exact.tolist(), 1e-5)
    found = boundary_distance(with_sigmoid(), X, **options).distance
    assert found.tolist() == approx(exact.tolist(), rel=1e-3)
    y, attack = math.log(4) < Z, {"epsilon": 0.2, "norm": "l2", "box": None}
    assert stablib.robust_error(with_sigmoid(), X, y, **attack, **options) == 0.25
    with pytest.raises(ValueError, match="for one output"):
        boundary_distance(lin(), X, **options)


def is_8bit(x: torch.Tensor) -> bool:
    return bool(x.max() > 1.5)


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (lambda x: x / 255 if torch.jit.script(is_8bit)(x) else x, "TorchScript"),
        (lambda x: x / 255 if is_8bit(x) else x, "`max`"),
        (lambda x: x * 20 if len(x) > 4 else x, "batch of"),
        (lambda x: x * 20 if x.shape[0] > 1000 else x, "batch of"),
        (lambda x: x * 1.001 if x.size(0) == 1 else x, "batch of"),
        (lambda x: x + 1e-5 * random.random(), "batch of"),
        (lambda x: x + 1e-5 * torch.randn(2), "batch of"),
    ],
)
def test_a_hidden_branch_gets_no_certificate(before, reason):
    model = Forward(lambda self, x: self.layer(before(x)), layer=lin())
    result = measure_stability(model, X)
    assert result.lower == 0 and reason in result.reason
    with pytest.raises(UnsupportedModel, match=reason):
        stablib.lipschitz_bound(model, 2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spectral", "eclipse", "tuned"])
@pytest.mark.parametrize(
    ("gain", "depth"), [(1e-60, 3), (1e60, 3), (1e-20, 3), (0.1, 200), (1, 200)]
)
def test_extreme_scales_get_a_sound_bound_or_a_refusal(gain, depth, method):
    """Every layer passes positive inputs on, times the gain."""
    layers = [m for _ in range(depth) for m in (linear(torch.eye(2)).double(), nn.ReLU())]
    for layer in layers[::2]:
        layer.weight.data *= gain
    model, x = nn.Sequential(*layers[:-1]), torch.tensor([[2.0, 1.0]], dtype=torch.float64)
    if not 1e-100 < gain**depth < 1e100:
        with pytest.raises(UnsupportedModel, match="Rescale"):
            certified_radius(model, x, method=method)
        return
    assert gain**depth * (1 - 1e-9) <= stablib.lipschitz_bound(model, 2, method=method) < math.inf
    assert 0 < certified_radius(model, x, method=method) <= 0.5**0.5


def test_a_bfloat16_bracket_is_never_inverted():
    model, x = relu_net((10, 16, 3)).bfloat16(), torch.randn(1000, 10).bfloat16()
    result = measure_stability(model, x)
    assert result.reason is None and result.lower > 0.3 * result.upper
    assert (result.samples["lower"] <= result.samples["upper"]).all()


def test_a_certificate_that_a_witness_refutes_is_withdrawn(monkeypatch):
    monkeypatch.setattr("stablib.engine.certificates.radius.ROUNDING", -0.1)
    result = measure_stability(lin(), X)
    assert result.lower == 0 and "changes a label within" in result.reason


def keeping(model):
    wrapped = Forward(
        lambda s, x: s.kept.update(last=[s.inner(x)]) or s.kept["last"][0], inner=model
    )
    wrapped.kept = {}
    wrapped(X)
    return wrapped


def returning(pack):
    return lambda model: Forward(lambda self, x: pack(self.inner(x), x), inner=model)


WRAPPERS = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "keeps an activation": keeping,
    "attribute": returning(lambda scores, x: SimpleNamespace(logits=scores)),
    "dict": returning(lambda scores, x: {"features": x, "logits": scores}),
    "tuple": returning(lambda scores, x: (scores, x)),
    "named tuple": returning(lambda scores, x: namedtuple("Out", "loss logits")(None, scores)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrapped_models_give_the_plain_result(wrap):
    model = relu_net((2, 6, 3))
    expected = measure_stability(model, X).samples
    pd.testing.assert_frame_equal(measure_stability(wrap(model), X).samples, expected)


def test_a_tuple_that_starts_with_features_is_refused():
    model = Forward(
        lambda s, x: (hidden := s.a(x), s.b(hidden)), a=nn.Linear(2, 6), b=nn.Linear(6, 3)
    )
    with pytest.raises(ValueError, match="either may hold the scores"):
        measure_stability(model, X)


def test_batch_statistics_are_refused_by_name():
    model = nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), lin())
    with pytest.raises(ValueError, match="BatchNorm1d '0' has track_running_stats=False"):
        measure_stability(model, X)


def test_a_patched_forward_leaves_the_callers_model_alone():
    model = with_statistics(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    twin, old = copy.deepcopy(model), model.forward
    model.forward = lambda x: old(x)
    assert measure_stability(model, X).upper == measure_stability(twin, X).upper
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.rand, random.random])
def test_a_noisy_model_leaves_the_random_state_alone(draw):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()

    model, before = Forward(lambda s, x: s.layer(x) + 1e-7 * draw(), layer=lin()), states()
    assert boundary_distance(model, X).found.all() and states() == before


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_box_for_each_feature(form):
    model, x = linear([[1, 1], [0, 0]], [-3, 0]), torch.zeros(1, 2)
    box = form([-math.inf, 0.0]), form([1.0, 10.0])
    assert boundary_distance(model, x, box=box).distance.item() == approx(5**0.5, rel=1e-4)
    assert boundary_distance(model, x, box=box, norm="linf").distance.item() == approx(2, rel=1e-3)
    found = boundary_distance(lambda x: x.sum(1) > 3, x, box=box).distance
    assert found.item() == approx(5**0.5, rel=0.01)
    for norm, exact in (("l2", 5**0.5), ("linf", 2)):
        radii = exact * 0.97, exact * 1.03
        errors = [stablib.robust_error(model, x, [1], epsilon=e, norm=norm, box=box) for e in radii]
        assert errors == [0, 1]
    point = stablib.pgd(model, x, [1], epsilon=3, step_size=1, steps=9, box=box)
    assert point.tolist() == [[1, 3]]
    with pytest.raises(ValueError, match=r"feature 1 ranges over \[11, 11\]"):
        boundary_distance(model, torch.tensor([[0, 11.0]]), box=box)
    with pytest.raises(ValueError, match="fits a sample"):
        boundary_distance(model, x, box=(0, form([1.0, 2.0, 3.0])))


def test_loaders_and_views_give_the_tensors_result():
    model, y = relu_net((2, 6, 3)), torch.tensor([0, 1, 2, 0])
    expected, pairs = measure_stability(model, X, y).samples, TensorDataset(X, y)
    backwards = X.flip(0).numpy()[::-1], y.flip(0).numpy()[::-1]
    table = pd.DataFrame(X.numpy()), pd.Series(y)
    for data in ((pairs,), (DataLoader(pairs, 3),), (TensorDataset(X), y), backwards, table):
        pd.testing.assert_frame_equal(measure_stability(model, *data).samples, expected)
    attack = {"epsilon": 0.1, "box": None}
    error = stablib.robust_error(model, X, y, **attack)
    assert stablib.robust_error(model, DataLoader(pairs, 3, shuffle=True), **attack) == error
    assert torch.equal(certified_radius(model, pairs), certified_radius(model, X))
    with pytest.raises(ValueError, match="reorder"):
        measure_stability(model, DataLoader(TensorDataset(X), shuffle=True), y)


@pytest.mark.parametrize(
    "x", [(X, X), [X, X[:, :1]], (X.numpy(), X.numpy()), {"a": X}, TensorDataset(X, X, X), X]
)
def test_several_inputs_are_told_how_to_join(x):
    with pytest.raises(ValueError, match=r"torch\.cat"):
        measure_stability(nn.Bilinear(2, 2, 3), x)


def test_long_work_says_what_it_is_doing(monkeypatch, capfd):
    monkeypatch.setattr("stablib.engine.schedule._FIRST_REPORT", 0.001)
    measure_stability(relu_net((64, 64, 64, 3)), torch.rand(600, 64))
    lines = capfd.readouterr().err
    assert re.search(r"the local bound had reached [1-9]\d* of 600 rows, about \d+ s more", lines)


@pytest.mark.parametrize("shape", [(1, 3), (4, 3), (2, 2, 3)])
@pytest.mark.parametrize("by_product", [False, True])
def test_a_dense_layer_may_act_along_the_last_of_several_axes(shape, by_product):
    def forward(self, x):
        z = x @ self.first.weight.T + self.first.bias if by_product else self.first(x)
        return self.last(z.relu().flatten(1))

    torch.manual_seed(0)
    places, x = math.prod(shape[:-1]), torch.randn(5, *shape).double()
    first, last = nn.Linear(3, 4), nn.Linear(4 * places, 3)
    model = Forward(forward, first=first, last=last).double()
    flat = nn.Sequential(nn.Flatten(), nn.Linear(3 * places, 4 * places), nn.ReLU(), last).double()
    flat[1].weight.data = torch.block_diag(*[first.weight.data] * places)
    flat[1].bias.data = first.bias.data.repeat(places)
    setting = {"epsilon": 0.1, "box": None, "scale": 1}
    ours, theirs = (
        stablib.certified_margins(each, x, model(x).argmax(1), **setting) for each in (model, flat)
    )
    assert torch.allclose(ours, theirs, atol=1e-3)
    for norm in ("l2", "linf"):
        found = stablib.measure_stability(model, x, norm=norm, scale=1)
        assert not found.reason and 0.5 * found.upper < found.lower <= found.upper
