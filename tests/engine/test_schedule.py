"""Limited time and Ctrl-C. The clock here counts its own readings, so nothing is really timed."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import linear, relu_net
from pytest import approx
from torch import nn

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
    for seconds in (0.002, 0.3, 2, 8):
        started = ticks()
        results.append(stablib.measure_stability(*problem, seconds=seconds))
        assert ticks() - started < 1.1 * seconds + 0.02
        assert (results[-1].samples["lower"] <= results[-1].samples["upper"]).all()
    least, cheap, _, most = results
    assert (least.samples["lower"] > 0).all() and "rough search had reached 0 of 6" in repr(least)
    assert cheap.not_found == 0 and cheap.lower > least.lower and cheap.cut_short
    for shorter, longer in itertools.pairwise(each.samples for each in results):
        assert (shorter["lower"] <= longer["lower"]).all()
        assert (shorter["upper"] >= longer["upper"]).all()
    assert most.lower > 1.1 * stablib.measure_stability(*problem).lower


def test_a_deadline_that_is_not_met_steers_nothing():
    model, x = nn.Sequential(nn.Linear(40, 4), nn.Tanh(), nn.Linear(4, 2)), torch.rand(2, 40)
    one, other = (stablib.measure_stability(model, x, seconds=s) for s in (10, 1e6))
    assert one.cut_short is None and one.samples.equals(other.samples)


def test_the_cheapest_certificate_is_sound_and_decomposes_nothing(monkeypatch):
    layers = nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    # With weights of one value, the bound is nearly the true constant.
    tight = nn.Conv1d(1, 1, 3, padding=1), nn.Flatten(), nn.Linear(64, 1), linear([[1], [0]])
    for layer in tight[::2]:
        nn.init.ones_(layer.weight)
    for model, x in ((layers, torch.randn(5, 2, 4, 4)), (tight, torch.randn(5, 1, 64))):
        upper = stablib.boundary_distance(nn.Sequential(*model), x).distance
        with monkeypatch.context() as patch:
            patch.delattr(torch.linalg, "eigvalsh")
            found = stablib.measure_stability(nn.Sequential(*model), x, seconds=0.001)
        lower = torch.tensor(found.samples["lower"])
        assert found.methods == ("frobenius",) and ((lower > 0) & (lower <= upper)).all()
    assert (lower > 0.95 * upper).all()


def test_the_first_call_waits_for_no_import_of_the_compiler():
    code = "import sys, torch, stablib\n"
    code += "stablib.measure_stability(torch.nn.Linear(2, 2), torch.ones(1, 2), seconds=60)\n"
    code += "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rows_that_no_proof_reached_are_known(problem):
    model, x = problem
    radius = float(stablib.certified_radius(model, x, norm="linf", method="eclipse").max())
    given = {"epsilon": 2 * radius, "box": None}
    hurried = stablib.measure_robustness(model, x, seconds=0.002, **given)
    assert hurried.cut_short and hurried.is_unfinished
    assert hurried.samples["tried"].eq(hurried.samples["outcome"] != "undecided").all()
    assert not hurried.samples["tried"].all()
    assert stablib.measure_robustness(model, x, effort="low", **given).samples["tried"].all()


def test_the_widest_brackets_go_first():
    widths, order = torch.tensor([1.0, 0, 5, 3]), []
    step = schedule.Step(
        "a step", torch.arange(4), 1, lambda i: i, lambda i, _: order.append(int(i))
    )
    schedule.Schedule(10).run_to_deadline([step], [], widths.clone)
    assert order == [2, 3, 0]


def test_a_bare_number_warns_that_it_was_cut_short(problem):
    model, x = problem
    given = model, x, model(x).argmax(1)
    with pytest.warns(stablib.CutShort, match="radii"):
        assert stablib.certified_radius(model, x, seconds=0.002).all()
    with pytest.warns(stablib.CutShort, match="too low"):
        assert stablib.robust_error(*given, epsilon=0.5, box=(0, 1), seconds=0.002) == 0
    with pytest.warns(stablib.CutShort, match="too high"):
        assert stablib.certified_error(*given, epsilon=0.1, box=(0, 1), seconds=0.002) == 1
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


def test_a_bare_number_passes_ctrl_c_on(problem, monkeypatch):
    model, x = problem
    interrupt(monkeypatch, schedule.Schedule, "_part")
    for seconds in (None, 60):
        for bound in (stablib.robust_error, stablib.certified_error):
            with pytest.raises(KeyboardInterrupt):
                bound(model, x, model(x).argmax(1), epsilon=0.5, box=None, seconds=seconds)
        with pytest.raises(KeyboardInterrupt):
            stablib.certified_radius(model, x, seconds=seconds)


def test_ctrl_c_never_leaves_a_partial_result_to_be_stored(problem, monkeypatch):
    interrupt(monkeypatch, Search, "_try_optional")
    with pytest.raises(KeyboardInterrupt), checkpointed(None, 1):
        stablib.measure_stability(*problem)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "2 min"])
def test_a_time_that_is_none_is_refused(problem, seconds):
    with pytest.raises(ValueError, match="seconds must be"):
        stablib.measure_stability(*problem, seconds=seconds)
