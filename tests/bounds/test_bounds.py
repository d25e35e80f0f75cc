import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import relu_net, with_statistics
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.integrate import quad
from torch import nn

import stablib
from stablib.bounds import arc, comparators, rademacher
from stablib.bounds import stability as paper_a
from stablib.engine.network.classifier import percentile
from stablib.training import models

A = {"n": 10_000, "d": 1000, "c": 1}
LAW = {**A, "epsilon": 0.2, "delta": 0.05, "noise": 0.2}
SCORES = paper_a.ScoreClass(20_000, co_stability=1, lipschitz=2, diameter=10, parameter_lipschitz=2)
NETS = arc.NetworkClass((4, 3, 1), (2, 3))
B = {"n": 100, "input_norm": 1, "epsilon": 0.1}
POINTS, LABELS = [[1, 0], [0, 1], [1, 1]], [1, -1, 1]


def terms(bound):
    return approx(list(bound.terms.values()), rel=1e-6, abs=0)


def test_theorems_4_and_5_of_paper_a():
    finite = paper_a.theorem_4(**A, log_size=20_000, stability=0.5)
    assert terms(finite) == [0.01, 0.08944272, 5.362008e-14]
    assert finite.value == approx(0.08944272) and finite.shape_only and not finite.unmet
    assert terms(paper_a.theorem_5(SCORES, **A, eta=0.001)) == [
        0.01,
        0.3346381,
        5.362008e-14,
        0.002,
    ]
    known = paper_a.theorem_4(**A, log_size=20_000, stability=0.5, K=3)
    assert known.value == approx(3 * finite.value) and not known.shape_only


def test_explicit_bounds():
    finite = {**A, "log_size": 20_000, "stability": 0.5}
    assert paper_a.explicit_finite(**finite).value == approx(0.5159732)
    assert paper_a.explicit_finite(**finite, convex=False).value == approx(0.7689598)
    infinite = paper_a.explicit_infinite(SCORES, **A, eta=0.001)
    assert infinite.value == approx(1.610267) and infinite.vacuous and not infinite.shape_only


def test_multi_class_forms():
    steeper = replace(SCORES, lipschitz=2 * math.sqrt(2), parameter_lipschitz=4)
    for bound in (paper_a.theorem_5, paper_a.explicit_infinite):
        assert bound(SCORES, **A, eta=0.001, classes=10).value == approx(
            10 * bound(steeper, **A, eta=0.001).value
        )
    assert paper_a.theorem_4(**A, log_size=20_000, stability=0.5, classes=3).value == approx(
        3 * 0.08944272
    )
    binary = paper_a.corollary_7(steeper, **LAW, K=3).value
    assert paper_a.corollary_7(SCORES, **LAW, classes=3).value == approx(math.sqrt(2) * binary)


def test_laws_of_robustness():
    assert terms(paper_a.corollary_6(**LAW, log_size=20_000)) == [0.6708204, 0.1649533]
    assert paper_a.explicit_ceiling(**LAW, log_size=20_000).value == approx(1.423182)
    assert paper_a.corollary_7(SCORES, **LAW).value == approx(2.172806)
    needed = paper_a.parameters_needed(**LAW, stability=0.6708204)
    assert needed.value == approx(20_000) and not needed.unmet


def test_failed_preconditions_are_named():
    assert "ln|F| >= n" in str(paper_a.theorem_4(**A, log_size=10, stability=1))
    assert paper_a.theorem_5(replace(SCORES, p=10), **A, eta=1).unmet == ("p >= n",)
    mnist = {"n": 60_000, "d": 784, "c": 1, "log_size": 1e6, "delta": 0.05, "noise": 0.1}
    assert paper_a.corollary_6(**mnist, epsilon=0.022177).unmet == ("√(2 ln(2/δ)/n) < ε/2",)
    assert not paper_a.corollary_6(**mnist, epsilon=0.022178).unmet
    assert paper_a.explicit_ceiling(**LAW | {"n": 10}, log_size=20).unmet
    assert "at least 0.165" in str(paper_a.parameters_needed(**LAW, stability=0.1))
    assert comparators.golowich(arc.NetworkClass((4, 3), (1,)), n=9, input_norm=1).unmet


def test_covers():
    assert arc.kappa(3072, math.inf) == approx(55.42563)
    assert arc.lemma_6(2, 0.5, 6) == approx(13.18335)
    radius, log_size = arc.lemma_2(
        NETS, (0.01, 0.02), input_norm=1, epsilon=0.1, p=2, loss_lipschitz=2
    )
    assert (radius.value, log_size) == approx((0.154, 89.04887))


@given(st.lists(st.floats(-9, 9), min_size=8, max_size=8))
def test_the_intermediate_example(values):
    for first, second in (np.reshape(values, (2, 4)), np.outer([2, -1], [0.9, 1.1])):
        at = arc.intermediate_example(first, second)
        assert abs(first.max() - second.max()) <= abs(first[at] - second[at])
    assert (first.max() - second.max(), first[at] - second[at]) == approx((3.1, 3.3))


def test_upper_bounds_of_paper_b():
    assert stablib.arc_bound((4, 3, 1), (2, 3), **B, p=2) == approx(82.11843)
    assert stablib.arc_bound((4, 3, 1), (2, 3), **B, p=math.inf) == approx(164.2369)
    assert arc.theorem_6(NETS, **B, p=math.inf, loss_lipschitz=2).value == approx(164.2369)
    ramp = arc.theorem_9(replace(NETS, widths=(4, 3, 5)), gamma=0.5, **B, p=math.inf)
    assert ramp.value == approx(881.3875) and ramp.vacuous
    assert not arc.theorem_5(NETS, **B | {"n": 10**6}, p=2).vacuous


@pytest.mark.parametrize(("depth", "value"), [(1, 0.7078674), (17, 1.105426)])
def test_dudley_integral(depth, value):
    assert arc.dudley_integral(depth) == approx(value)
    assert quad(lambda t: math.sqrt(math.log(1.5 * depth / t)), 0, 0.5)[0] == approx(value)


def test_products_stay_in_log_space():
    bound = arc.theorem_5(arc.NetworkClass([10] * 41, [1e20] * 40), **B, p=2)
    assert (
        bound.value == math.inf
        and bound.log10 == approx(802.56, abs=0.01)
        and "10^802" in str(bound)
    )


def test_risk_bounds():
    assert arc.risk_bound(0.1, 0.05, n=1000, delta=0.05).value == approx(0.3288408)
    setting = {"delta": 0.05, "input_norm": 1, "epsilon": 0.1, "p": 2}
    margins = [0.1] * 10 + [0.6] * 10 + [2] * 80
    fixed = arc.corollary_8(margins, NETS, gamma=0.7, **setting, certified=True)
    assert fixed.terms["empirical"] == 0.2 and fixed.vacuous and not fixed.unmet
    assert fixed.terms["complexity"] == approx(2 * 82.11843 * 2 / 0.7)
    chosen = arc.corollary_8(
        margins, NETS, gamma=0.7, **setting, certified=False, chosen_afterwards=True
    )
    sampling = 3 * math.sqrt(math.log(2 * 12 * 12 * 24 / 0.05) / 200)
    assert terms(chosen) == [0.1, 2 * 82.11843 * 4 * 8 / 6, sampling]
    assert chosen.unmet == ("certified margins",)


def test_comparators():
    setting = {"n": 100, "input_norm": 1}
    assert comparators.golowich(NETS, **setting).value == approx(1.599066)
    assert comparators.golowich(replace(NETS, norm="1,inf"), **setting).value == approx(2.513218)
    assert comparators.neyshabur(NETS, **setting).value == approx(2.4)
    bartlett = comparators.bartlett([4, math.sqrt(2)], [7, math.sqrt(2)], **setting)
    awasthi = comparators.awasthi(NETS, **B, p=2)
    assert (bartlett.value, awasthi.value) == approx((2.172240, 4.906337))
    assert bartlett.shape_only and awasthi.shape_only


def test_the_factors_c_and_w():
    assert arc.standard_factor(input_norm=1, depth=2, n=100) == approx(0.1414214)
    assert arc.printed_adversarial_factor(**B, width=4, depth=2) == approx(0.5180604)
    assert arc.adversarial_factor(**B, p=math.inf, d=4, parameters=15, depth=2) == approx(1.140534)
    gamma = percentile(torch.arange(1.0, 22), 5)
    assert (gamma, arc.weight_factor(math.log(6), gamma).value) == approx((2, 3))
    assert arc.weight_factor(1, -0.5).unmet == ("a positive margin γ",)


@pytest.mark.parametrize(
    ("epsilon", "p", "value"), [(0, 2, 0.5690356), (0.5, 2, 0.5898689), (0.5, math.inf, 0.6133899)]
)
def test_linear_complexity_exactly_and_by_training(epsilon, p, value):
    exact = rademacher.linear_complexity(POINTS, LABELS, epsilon=epsilon, p=p)
    assert exact == rademacher.Estimate(approx(value), 0, 8)
    trained = rademacher.network_complexity(
        arc.NetworkClass((2, 1), (1,)), POINTS, LABELS, epsilon=epsilon, p=p
    )
    assert trained.mean == approx(value, rel=0.01)


def test_the_standard_error_covers_the_exact_value():
    x, y = np.random.default_rng(0).normal(size=(12, 3)), np.ones(12)
    exact, sampled = (rademacher.linear_complexity(x, y, epsilon=0.3, draws=k) for k in (4096, 400))
    assert 0 < abs(sampled.mean - exact.mean) < 3 * sampled.stderr < 0.1 * exact.mean


def test_finite_classes():
    assert rademacher.finite_class_complexity(rademacher.sign_draws(5, 32)).mean == 1
    assert rademacher.finite_class_complexity(np.ones(5)).mean == approx(
        arc.mean_absolute_sum(5) / 5
    )


@given(st.integers(1, 9), st.floats(0, 3), st.sampled_from([2, math.inf]))
def test_theorem_7_is_attained_by_linear_models(n, epsilon, p):
    x = np.full((n, 4), 0.5 if p == 2 else 1.0)
    bound = arc.theorem_7(arc.NetworkClass((4, 1), (1,)), n=n, input_norm=1, epsilon=epsilon, p=p)
    assert rademacher.linear_complexity(x, np.ones(n), epsilon=epsilon, p=p).mean == approx(
        bound.value
    )
    assert bound.terms["simple"] <= bound.value * (1 + 1e-12)


def test_theorem_7_values():
    bound = arc.theorem_7(NETS, **B, p=2)
    assert (bound.value, bound.terms["simple"]) == approx((0.4775354, 0.2333452))


@given(
    st.integers(0, 10**6), st.floats(0, 2), st.sampled_from([(2, 2), (math.inf, 2), (math.inf, 1)])
)
def test_linear_arc_lies_between_its_bounds(seed, epsilon, orders):
    (p, r), random = orders, np.random.default_rng(seed)
    x, y = random.normal(size=(7, 3)), random.choice([-1, 1], 7)
    plain, worst = (
        rademacher.linear_complexity(x, y, epsilon=e, p=p, r=r).mean for e in (0, epsilon)
    )
    networks = arc.NetworkClass((3, 1), (1,), "frobenius" if r == 2 else "1,inf")
    upper = arc.theorem_5(
        networks, n=7, input_norm=np.linalg.norm(x, p, axis=1).max(), epsilon=epsilon, p=p
    )
    assert (
        arc.proposition_4(plain, d=3, norm=1, n=7, epsilon=epsilon, p=p, r=r).value - 1e-12
        <= worst
        <= upper.value
    )


@pytest.mark.parametrize("norm", ["frobenius", "1,inf"])
def test_a_relu_class_lies_between_half_the_linear_class_and_golowich(norm):
    x, y = np.random.default_rng(0).normal(size=(6, 3)), np.ones(6)
    networks, frobenius = arc.NetworkClass((3, 4, 1), (1, 1), norm), norm == "frobenius"
    measured = rademacher.network_complexity(networks, x, y, draws=64).mean
    largest = np.linalg.norm(x, 2 if frobenius else np.inf, axis=1).max()
    assert measured <= comparators.golowich(networks, n=6, input_norm=largest).value
    assert measured >= rademacher.linear_complexity(x, y, r=2 if frobenius else 1).mean / 2


def test_the_sound_extension_on_a_worked_example():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)
    )
    for parameter, value in zip(model.parameters(), (1, 0.5, 1 / 8, 0.1), strict=True):
        nn.init.constant_(parameter, value)
    norms = stablib.model_norms(model, torch.ones(1, 1, 4, 4))
    reach = norms.log_reach(0.1, math.inf)  # for this kernel the FFT bound equals k‖kernel‖_F
    assert (math.exp(reach), norms.parameters) == approx((36.19986, 47))
    assert arc.chaining_bound("", reach, 47, 2, 100, loss_lipschitz=2).value == approx(1594.546)
    assert arc.one_scale_bound(reach, 47, 2, 10_000, loss_lipschitz=2, alpha=0.01).value == approx(
        0.1653808
    )
    assert 4.4 * math.exp(norms.log_product()) == approx(11.43154)
    assert model(torch.full((1, 1, 4, 4), 1.1)).norm().item() == approx(18.18653)


@given(st.integers(0, 10**6), st.sampled_from([2, math.inf]))
def test_the_reach_bounds_a_vggs_scores(seed, q):
    torch.manual_seed(seed)
    model, x = with_statistics(models.vgg(11, 1 / 32, 1)).eval(), torch.rand(4, 1, 32, 32)
    norms = stablib.model_norms(model, x)
    assert norms.depth == 9
    assert model(x + 0.1 * torch.randn_like(x).sign()).norm(
        q, dim=1
    ).max().log() <= norms.log_reach(0.1, math.inf, q)


def test_printed_bounds_apply_only_to_a_plain_mlp():
    model, x = relu_net([4, 3, 1]), torch.eye(4)

    def theorem_9():
        bounds = stablib.model_norms(model, x).bounds(n=100, gamma=0.5, epsilon=0.1, p=2)
        return next(bound for bound in bounds if bound.name == "Theorem 9")

    assert theorem_9().unmet == ("an MLP without biases",)
    model[0].bias = model[2].bias = None
    norms = [layer.weight.norm().item() for layer in model[::2]]
    assert not theorem_9().unmet
    assert theorem_9().value == approx(
        stablib.arc_bound((4, 3, 1), norms, **B, p=2, loss_lipschitz=4)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 0}, "n must"),
        ({"p": 0.5}, "p must"),
        ({"epsilon": -1}, "epsilon must"),
        ({"norms": (1,)}, "one longer"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        stablib.arc_bound(**{"widths": (4, 3, 1), "norms": (2, 3), "p": 2, **B} | change)
