import math

import pytest
from helpers import wall
from pytest import approx

from stablib.replication.study import controls, measurements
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
