"""A counterexample for each entry of docs/errata.md, under the name given there."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from helpers import lin, linear
from pytest import approx
from scipy import stats
from torch import nn

import stablib
from stablib import measurements
from stablib.bounds import arc, geometry, isoperimetry, rademacher
from stablib.bounds import stability as paper_a
from stablib.training.data import Data, Split


def test_the_page_and_these_tests_agree():
    page = (Path(__file__).parents[2] / "docs" / "errata.md").read_text()
    tests = {name for name in globals() if name.startswith("test_")}
    assert set(re.findall(r"`(test_\w+)`", page)) == tests - {"test_the_page_and_these_tests_agree"}


def test_convexity():
    angle = np.linspace(0, 2 * np.pi, 20_000)
    circle = np.c_[np.cos(angle), np.sin(angle)]
    margins = geometry.grid_margin([[0, 1], [0, -1]], [1, -1], circle, geometry.sign(circle[:, 1]))
    assert margins.sum() / 2 == approx(math.sqrt(2), rel=1e-3)


def test_root_two():
    model, x = linear([[1], [-1]]), torch.tensor([[0.5]])
    assert 1.0 / stablib.lipschitz_bound(model, (1,)) == approx(0.5 * math.sqrt(2))
    assert stablib.certified_radius(model, x).item() == approx(0.5)


def test_radius_grid():
    split = Split(torch.tensor([[0.03, 0.5], [0.5, 0.5], [0.9, 0.5]]), torch.zeros(3).long())
    model = linear([[1, 0], [0, 0]], [-0.01, 0])
    row = measurements.radius_grid_protocol(model, Data("toy", split, split, 2), None)[0]
    assert (row["unresolved"], row["capped"], row["resolved_mean"]) == approx(
        (2 / 3, 0.25 / 3, 0.05)
    )
    assert stablib.measure_stability(model, split.x).lower == approx(1.4 / 3)


def test_vector_isoperimetry():
    x = isoperimetry.sample("gaussian", 5000, 100, np.random.default_rng(0))
    share, bound = (np.abs(x).max(1) >= 0.25).mean(), isoperimetry.tail_bound(0.25, 100, 1)
    assert 5 * bound < share <= 100 * bound


def test_net_precision():
    # With η → ∞ the printed ceiling loses all dependence on p, while Theorem 5 turns vacuous.
    scores, setting = paper_a.ScoreClass(1e12, 1, 1, 10, 1), {"n": 10_000, "d": 1000, "c": 1}
    law = {**setting, "epsilon": 0.2, "delta": 0.05, "noise": 0.2}
    assert paper_a.corollary_6(**law, log_size=scores.log_net_size(1e15)).value < 0.2
    assert paper_a.theorem_5(scores, **setting, eta=1e15).vacuous
    assert paper_a.corollary_7(scores, **law).value > 1000


def test_batch_norm_gain():
    model = nn.Sequential(lin(), nn.BatchNorm1d(2, eps=1e-12), nn.ReLU(), lin())
    model[1].weight.data.fill_(10)
    assert stablib.lipschitz_bound(model, (2,)) == approx(10)  # the two matrices have norm 1
    split = Split(torch.tensor([[3.0, 1.0]]), torch.zeros(1).long())
    rows = measurements.batch_norm_readings(model.eval(), Data("toy", split, split, 2), None)
    assert {row["reading"]: row["mean"] for row in rows} == approx({"folded": 3, "left out": 30})


def test_kappa():
    # A unit row in l2 gains √d on a point of the unit cube; the appendix's exponent gives 1.
    d = 16
    assert (
        np.full(d, d**-0.5) @ np.ones(d)
        == arc.kappa(d, math.inf)
        > max(1, d ** (1 / 2 - 1 / 2 - 0))
    )


def test_row_norm():
    model = linear([[1, 1, 1], [0, 0, 0]])
    gain = model(torch.ones(3)).max().item()
    assert stablib.model_norms(model, torch.ones(1, 3)).norms("1,inf") == [gain]
    assert model.weight.abs().amax(1).sum() < gain  # the other order of the two norms


def test_small_ball_cover():
    assert (3 * 1 / 6) ** 2 < 1 <= math.exp(arc.lemma_6(radius=1, precision=6, dimension=2))


def test_loss_constant():
    networks, setting = (
        arc.NetworkClass((1, 1), (1,)),
        {"n": 4, "input_norm": 1, "epsilon": 0, "p": 2},
    )
    scaled = 100 * rademacher.linear_complexity(np.ones((4, 1)), np.ones(4)).mean  # the loss 100 t
    assert arc.theorem_6(networks, **setting).value < scaled
    assert scaled <= arc.theorem_6(networks, **setting, loss_lipschitz=100).value


def test_class_count():
    setting = {"gamma": 1, "n": 100, "input_norm": 1, "epsilon": 0.1, "p": 2}
    few, many = (arc.theorem_9(arc.NetworkClass((4, k), (1,)), **setting).value for k in (2, 200))
    assert many == approx(10 * few)


def test_loss_range():
    # All losses in [0, C] on a continuous domain: one is 0 on the sample and C elsewhere.
    limit, n = 0.1, 1000
    complexity = limit * stats.binom(n, 0.5).mean() / n
    printed = 2 * limit * complexity + 3 * limit * math.sqrt(math.log(2 / 0.05) / (2 * n))
    assert printed < limit <= arc.risk_bound(0, complexity, n=n, delta=0.05, loss_range=limit).value


def test_linear_lower_bound():
    exact = rademacher.linear_complexity(np.zeros((2, 1)), [1, 1], epsilon=1).mean
    assert exact == 0.25 < 1 / (2 * math.sqrt(2)) == approx(0.3535534)
    assert arc.proposition_4(0, d=1, norm=1, n=2, epsilon=1, p=2).value == approx(exact)


def test_adversarial_factor():
    setting = {"input_norm": 1, "epsilon": 0.1, "depth": 1, "n": 4}
    exact = rademacher.linear_complexity(np.ones((4, 1)), np.ones(4), epsilon=0.1).mean
    assert arc.printed_adversarial_factor(**setting, width=1) == 0 < exact
    assert exact < arc.adversarial_factor(**setting, p=2, d=1, parameters=1)


def test_kernel_norm():
    conv = nn.Conv2d(1, 1, 3, padding=1, bias=False)
    nn.init.ones_(conv.weight)
    matrix = conv(torch.eye(64).view(64, 1, 8, 8)).flatten(1).detach()
    assert conv.weight.norm() == 3 and torch.linalg.matrix_norm(matrix, 2).item() == approx(
        8.290859
    )
    assert stablib.lipschitz_bound(nn.Sequential(conv, nn.Flatten()), (1, 8, 8)) == approx(9)


def test_biases():
    model = nn.Sequential(linear([[0]], [1]), nn.ReLU(), linear([[2]]))
    norms = stablib.model_norms(model, torch.ones(1, 1))
    assert norms.log_product() == -math.inf
    assert model(torch.ones(1)).item() == 2 == approx(math.exp(norms.log_reach(0, 2)))


def test_attacked_margins():
    # PGD follows the gradient away from a narrow dip, so its margin is too large for Corollary 8.
    model = nn.Sequential(linear([[1], [1]], [1, -0.55]), nn.ReLU(), linear([[1, -100], [0, 0]]))
    x, y = torch.tensor([[0.5]]), torch.tensor([0])
    attack = {"epsilon": 0.1, "step_size": 0.02, "steps": 20, "random_start": False}
    point = stablib.pgd(model, x, y, box=(0, 1), **attack)
    assert model(point)[0, 0] > 1 and model(x + 0.1)[0, 0] < 0


def test_predicted_target():
    # The model is wrong on its one sample, and an attack on what it predicts puts it right.
    model, x, y = linear([[1], [-1]], [-0.5, 0.5]), torch.tensor([[0.55]]), torch.tensor([1])
    attack = {"epsilon": 0.1, "step_size": 0.02, "steps": 20, "random_start": False}
    assert model(stablib.pgd(model, x, model(x).argmax(1), box=(0, 1), **attack)).argmax(1) == y
    assert model(stablib.pgd(model, x, y, box=(0, 1), **attack)).argmax(1) != y
