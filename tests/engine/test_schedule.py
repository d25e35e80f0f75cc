"""Limited time and Ctrl-C. The clock here counts its own readings, so nothing is really timed."""

import itertools

import numpy as np
import pytest
import torch
from helpers import relu_net
from pytest import approx

import stablib
from stablib.engine import schedule
from stablib.engine.attacks.descent import Search
from stablib.engine.resuming import checkpointed


@pytest.fixture(autouse=True)
def ticks(monkeypatch):
    """Each reading of the clock takes a millisecond."""
    readings = itertools.count()

    class Clock:
        monotonic = staticmethod(lambda: next(readings) / 1000)

    monkeypatch.setattr(schedule, "time", Clock)
    monkeypatch.setattr("stablib.engine.certificates.tuning.budget._measured_speed", lambda _: 2e10)
    return Clock.monotonic


@pytest.fixture
def problem():
    model = relu_net((20, 30, 30, 30, 3))
    return model, torch.rand(6, 20)


def interrupt(monkeypatch, holder, name):
    def stopped(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(holder, name, stopped)


def test_more_time_buys_a_tighter_bracket_and_none_is_overdrawn(problem, ticks):
    results = []
    for seconds in (0.002, 0.3, 2, 12):
        started = ticks()
        results.append(stablib.measure_stability(*problem, seconds=seconds))
        assert ticks() - started < 1.1 * seconds + 0.02
        assert (results[-1].samples["lower"] <= results[-1].samples["upper"]).all()
    nothing, cheap, _, most = results
    assert nothing.not_found == 6 and "rough search had reached 0 of 6" in repr(nothing)
    assert cheap.not_found == 0 and (cheap.samples["lower"] > 0).all() and cheap.cut_short
    widths = [each.upper - each.lower for each in results]
    assert widths == sorted(widths, reverse=True)
    assert most.lower > 1.1 * stablib.measure_stability(*problem).lower


def test_the_widest_brackets_go_first():
    widths, order = torch.tensor([1.0, 0, 5, 3]), []
    step = schedule.Step(
        "a step", torch.arange(4), 1, lambda i: i, lambda i, _: order.append(int(i))
    )
    schedule.Schedule(10).run([step], widths=widths.clone)
    assert order == [2, 3, 0]


def test_a_bare_number_warns_that_it_was_cut_short(problem):
    model, x = problem
    given = model, x, model(x).argmax(1)
    with pytest.warns(stablib.CutShort, match="radii"):
        assert not stablib.certified_radius(model, x, seconds=0.002).any()
    with pytest.warns(stablib.CutShort, match="too low"):
        assert stablib.robust_error(*given, epsilon=0.5, box=(0, 1), seconds=0.002) == 0
    with pytest.warns(stablib.CutShort, match="too high"):
        assert stablib.certified_error(*given, epsilon=1e-6, box=(0, 1), seconds=0.002) == 1
    for bound, epsilon in ((stablib.robust_error, 0.5), (stablib.certified_error, 1e-3)):
        threat = {"epsilon": epsilon, "box": (0, 1)}
        assert bound(*given, seconds=30, **threat) == bound(*given, **threat)


def test_a_function_keeps_to_the_time_too(ticks):
    x, started = np.random.default_rng(0).normal(size=(40, 5)), ticks()
    found = stablib.boundary_distance(lambda rows: rows[:, 0] > 0, x, seconds=1)
    assert ticks() - started < 1.1 and found.found.all() and found.is_unfinished
    assert (found.distance.numpy() >= np.abs(x[:, 0])).all()


def test_ctrl_c_keeps_the_bracket_so_far(problem, monkeypatch):
    whole = stablib.measure_stability(*problem, method="eclipse")
    interrupt(monkeypatch, stablib.engine.certificates.tuning.ball, "search")
    kept = stablib.measure_stability(*problem)
    assert "interrupted when the local bound" in kept.cut_short and whole.cut_short is None
    assert kept.upper == approx(whole.upper) and kept.lower >= whole.lower > 0
    interrupt(monkeypatch, Search, "_try_optional")
    assert stablib.boundary_distance(*problem).found.any()


def test_ctrl_c_never_leaves_a_partial_result_to_be_stored(problem, monkeypatch):
    interrupt(monkeypatch, Search, "_try_optional")
    with pytest.raises(KeyboardInterrupt), checkpointed(None, 1):
        stablib.measure_stability(*problem)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "2 min"])
def test_a_time_that_is_none_is_refused(problem, seconds):
    with pytest.raises(ValueError, match="seconds must be"):
        stablib.measure_stability(*problem, seconds=seconds)
