import math
from dataclasses import replace

import pytest
import torch
from helpers import wall
from pytest import approx

from stablib import measurements
from stablib.measurements import controls, vggs
from stablib.training.data import Split
from stablib.training.models import Heaviside


@pytest.mark.parametrize("middle", [(), (Heaviside(),)])
def test_the_full_grid_rounds_up_and_the_search_does_not(middle):
    model, data = wall(*middle)
    train, test = measurements.radius_grid_protocol(model, data, None, measurements.FULL_RADII, 0.5)
    assert [train["capped"], test["capped"]] == approx([0.15 / 2, (0.05 + 0.1 + 0.2 + 0.5) / 4])
    assert not any(layer.training for layer in model.modules())
    means = {row["bound"]: row["mean"] for row in controls.two_measures(model, data, None)}
    lipschitz = {} if middle else {"co-stability": 0.15 * math.sqrt(2)}
    assert means == approx({"attack": 0.15} | lipschitz, rel=1e-3)
    (row,) = controls.high_effort(model, data, 2)
    assert [row["default"], row["high"]] == approx([0.05, 0.05], rel=1e-3)


def test_the_norms_of_a_wall():
    (row,) = controls.weight_norms(*wall())
    assert 10 ** row["log10_frobenius"] == approx(10 ** row["log10_spectral"]) == 3 * math.sqrt(2)
    assert row["gamma"] == approx(6 * (0.03 + 0.15 * 0.04), rel=1e-5)


def test_the_strongest_attack_finds_a_walls_exact_margins_though_pgd_is_blind(monkeypatch):
    monkeypatch.setattr(vggs, "_pgd", lambda model, x, *_, **__: x)
    monkeypatch.setattr(vggs, "_attacks", lambda *_: [])
    (row,) = measurements.strongest_gaps(*wall(), epsilon=0.1, train_points=4, test_points=3)
    assert (row["pgd_train_error"], row["robust_train_error"]) == (0, 0.5)
    assert row["robust_gap"] == approx(2 / 3 - 0.5)
    (row,) = measurements.strongest_gaps(*wall(), epsilon=0.01, train_points=4, test_points=0)
    assert row["robust_margin_5"] == approx(6 * (0.02 + 0.15 * 0.04), rel=1e-4)
    assert not any("test" in name for name in row)


def test_the_boundary_search_counts_where_the_other_attacks_fail(monkeypatch):
    monkeypatch.setattr(vggs, "least_margins", lambda model, x, *_: torch.ones(len(x)))
    model, data = wall()
    assert (vggs._strengthened(model, data.test, torch.ones(4), 0.1) <= 0).tolist() == [1, 1, 0, 0]


def test_an_attack_on_the_predicted_label_repairs_an_error():
    model, data = wall()
    data = replace(data, test=Split(data.test.x, torch.tensor([0, 1, 1, 1])), unused=data.train)
    (row,) = measurements.both_targets(model, data, epsilon=0.1, points=4)
    assert (row["true_target_test_error"], row["predicted_target_test_error"]) == (0.5, 0.25)
    assert measurements.unused_error(model, data, epsilon=0.1, points=4) == [{"unused_error": 0.5}]
