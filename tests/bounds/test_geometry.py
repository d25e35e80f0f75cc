import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from stablib.bounds import geometry, isoperimetry
from stablib.bounds.stability import balanced_ceiling

SQUARE = [[1, 0], [-1, 0], [0, 1], [0, -1]], [1, 1, 1, 1]


def test_closed_forms():
    assert geometry.halfspace_distance([3, 4], [3, 4], -5) == approx([4])
    assert geometry.ball_distance([3, 4], [0, 0], 2) == approx([-3])
    assert geometry.polytope_distance([[0.5, 0], [2, 3]], *SQUARE) == approx([0.5, -math.sqrt(5)])
    assert geometry.linear_margin([1, 0.5], [[2, 0], [0, 1], [-1, -1]]) == approx([0.6708204])


def test_a_constant_classifier_has_no_boundary():
    assert geometry.grid_margin([[0, 0]], [1], [[1, 1]], [1]) == [math.inf]


def test_ramp_and_sign():
    assert geometry.ramp(0.2, 0.5) == approx(0.4)
    assert geometry.sign(0.2) - geometry.ramp(0.2, 0.5) == approx(0.6)
    assert geometry.sign(0) == 1
    with pytest.raises(ValueError, match="gamma"):
        geometry.ramp(1, 0)


@given(st.integers(0, 10**6))
def test_polytope_distance_matches_a_grid_and_is_1_lipschitz(seed):
    random = np.random.default_rng(seed)
    a = np.vstack([SQUARE[0], random.normal(size=(2, 2))])
    b, x = np.r_[SQUARE[1], 0.8 * np.linalg.norm(a[4:], axis=1)], random.uniform(-2, 2, (20, 2))
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 201)] * 2), -1).reshape(-1, 2)
    exact = geometry.polytope_distance(x, a, b)
    brute = geometry.grid_margin(x, exact >= 0, grid, (grid @ a.T <= b).all(1))
    assert np.abs(exact) == approx(brute, abs=0.05)
    assert (np.abs(np.diff(exact)) <= np.linalg.norm(np.diff(x, axis=0), axis=1) + 1e-9).all()


def test_stability_of_a_halfspace_under_a_gaussian():
    x = isoperimetry.sample("gaussian", 100_000, 100, np.random.default_rng(0))
    stability = np.abs(geometry.halfspace_distance(x, np.eye(100)[0])).mean()
    assert stability == approx(0.07978846, rel=0.01)


def test_isoperimetric_values():
    assert isoperimetry.tail_bound(0.3, d=100, c=1) == approx(0.02221799)
    assert isoperimetry.valid_constant("cube", 784) == approx(79.43581)
    assert isoperimetry.valid_constant("sphere", 10, scale=2) == approx(40 / 9)


@pytest.mark.parametrize("law", isoperimetry.LAWS)
@pytest.mark.parametrize("d", [2, 5, 40])
def test_each_constant_bounds_tails_and_moment_generating_functions(law, d):
    x = isoperimetry.sample(law, 100_000, d, np.random.default_rng(0), scale=3)
    c = isoperimetry.valid_constant(law, d, scale=3)
    spread, t = math.sqrt(c / d), np.linspace(0, 3.5, 30)
    # The sine is the function that attains the cube's constant.
    for values in (x[:, 0], np.linalg.norm(x - 1, axis=1), np.sin(x[:, 0] * np.pi / 3) * 3 / np.pi):
        assert (
            isoperimetry.measured_tail(values, t * spread)
            <= isoperimetry.tail_bound(t * spread, d, c)
        ).all()
        assert np.exp((values - values.mean()) / spread).mean() <= math.exp(0.5) * 1.01  # sampling
    assert np.abs(x[:, 0]).mean() <= balanced_ceiling(d=d, c=c, minority=0.5).value


def test_the_estimated_constant_is_close_below_that_of_a_gaussian():
    x = np.random.default_rng(0).normal(size=(40_000, 6)) * [3, 1, 1, 1, 1, 1]
    estimate = isoperimetry.constant_lower_bound(x)
    assert estimate.from_variance == approx(6 * 9, rel=0.03)
    assert 0.5 * 54 < estimate.from_tails < 54


def test_mnist_needs_a_constant_in_the_thousands(reference):
    x = reference.test_images("mnist").x
    assert isoperimetry.constant_lower_bound(x).from_variance == approx(4000, rel=0.1)
