import math

import numpy as np
import pytest
import torch
from helpers import DISTANCES, wall
from pytest import approx

from stablib.experiments.intervals import crossed_interval
from stablib.measurements import controls, distances
from stablib.training.data import Data, Split


def test_a_table_keeps_each_bound_on_its_safe_side():
    model, data = wall()
    data = Data("wall", data.train, Split(data.test.x, torch.tensor([1, 1, 0, 1])), 2)
    train, test = distances.l2_distances(model, data, None, 3)
    exact = data.test.x[:, 0].double().numpy() - 0.5
    lower, upper = distances.unpacked(test["lower"]), distances.unpacked(test["upper"])
    assert (lower <= exact[:3]).all() and (exact <= upper).all()
    assert lower == approx(exact[:3], rel=2e-3) and upper == approx(exact, rel=2e-3)
    assert distances.robust_radii(test, "upper") == approx([0.03, 0.07, 0, 0.35], rel=2e-3)
    assert distances.robust_radii(train, "upper") == approx(DISTANCES.numpy(), rel=2e-3)
    in_linf = distances.linf_distances(model, data, 2)[1]
    assert distances.unpacked(in_linf["upper"]) == approx(exact[:2], rel=2e-3)
    for side, other in (("lower", "upper"), ("upper", "lower")):
        (row,) = distances.tightest_distances(model, data, 4, side)
        assert distances.unpacked(row[side]) == approx(exact, rel=2e-3) and row[other] == "[]"


@pytest.mark.parametrize(("of_seeds", "of_points"), [(1, 0.1), (0.1, 1), (0.2, 1)])
def test_the_interval_covers_the_choice_of_seeds_and_of_points(of_seeds, of_points):
    random, missed = np.random.default_rng(0), 0
    for _ in range(400):
        effects = of_seeds * random.normal(size=(3, 1)) + of_points * random.normal(size=50)
        _, low, high = crossed_interval(effects + random.normal(size=(3, 50)) / 4)
        missed += not low < 0 < high
    assert 4 <= missed <= 36


def test_both_ends_of_a_linear_models_co_stability_agree():
    rows = controls.co_stability_bracket(*wall(), None)
    assert [row["constant"] for row in rows] == approx([3 * math.sqrt(2)] * 2)
    assert [row["mean"] for row in rows] == approx([0.15 * math.sqrt(2)] * 2, rel=1e-5)
