import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import DISTANCES, wall
from pytest import approx
from scipy import stats

from stablib.replication.study import controls, distances
from stablib.training.data import Data, Split


def test_the_area_is_the_mean_distance_with_errors_at_0():
    row = {"status": "done", "run": "#0", "correct": "[1 1 0 1]", "upper": "[0.1 0.3 0.5 0.2]"}
    rows = [row | {"split": "test", "lower": "[0.05 0.1]"}]
    rows += [row | {"split": "train", "correct": "[1 1 1 1]", "lower": "[0.1 0.2]"}]
    (found,) = distances.areas(pd.DataFrame(rows)).itertuples()
    assert (found.test, found.train, found.gap) == approx((0.15, 0.275, 0.125))
    assert (found.gap_low, found.gap_high) == approx((0.15 - 0.2, 0.2 - 0.075))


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


def test_the_band_has_massarts_width_and_holds():
    assert distances.band_width(1000) == approx(0.04294694)
    samples = np.random.default_rng(0).random((400, 200))
    strays = stats.ks_1samp(samples, stats.uniform.cdf, axis=1).statistic
    assert 0.01 < (strays > distances.band_width(200)).mean() < 0.07


@pytest.mark.parametrize(("of_seeds", "of_points"), [(1, 0.1), (0.1, 1), (0.2, 1)])
def test_the_interval_covers_the_choice_of_seeds_and_of_points(of_seeds, of_points):
    random, missed = np.random.default_rng(0), 0
    for _ in range(400):
        effects = of_seeds * random.normal(size=(3, 1)) + of_points * random.normal(size=50)
        _, low, high = distances.crossed_interval(effects + random.normal(size=(3, 50)) / 4)
        missed += not low < 0 < high
    assert 4 <= missed <= 36


def test_both_ends_of_a_linear_models_co_stability_agree():
    rows = controls.co_stability_bracket(*wall(), None)
    assert [row["constant"] for row in rows] == approx([3 * math.sqrt(2)] * 2)
    assert [row["mean"] for row in rows] == approx([0.15 * math.sqrt(2)] * 2, rel=1e-5)
