"""A user's measurement is taken again when, and only when, it may give another result."""

import functools

import pytest

from stablib import measurements
from stablib.experiments.fingerprint import fingerprint, is_from_the_library
from stablib.lab import open_lab
from stablib.training.runs import MLPRun

CELL = """
import functools, numpy as np, torch
from dataclasses import dataclass
@dataclass
class Options:
    power: int = 2
    def raised(self, value):
        return value ** self.power
RADII, SHIFT, TABLE, OPTIONS, LOG = [0.1, 0.2], np.ones(3), {"a": torch.ones(2)}, Options(), []
def helper(value, again=True):
    return helper(value, False) if again else value + 1
def make(scale):
    @torch.no_grad()
    def mine(model, data, offset=5):
        LOG.append(1)
        total = sum(helper(r) for r in RADII) * scale + SHIFT.sum() + float(TABLE["a"].max())
        return [{"value": OPTIONS.raised(total) + offset, "kind": "u" in {"u", "v"}}]
    return mine
mine = make(3)
"""
EDITS = [
    ("+ offset", "- offset"),
    ("SHIFT.sum()", "SHIFT.max()"),
    ('"value"', '"score"'),
    ("offset=5", "offset=6"),
    ("make(3)", "make(4)"),
    ("0.2]", "0.3]"),
    ("np.ones(3)", "np.zeros(3)"),
    ("torch.ones(2)", "torch.zeros(2)"),
    ("value + 1", "value + 2"),
    ("Options(), []", "Options(3), []"),
    ("** self.power", "* self.power"),
]


def defined(cell):
    exec(cell, names := {"__name__": __name__})
    return names["mine"]


@pytest.mark.parametrize(("old", "new"), EDITS)
def test_an_edit_is_noticed(old, new):
    assert fingerprint(defined(CELL.replace(old, new))) != fingerprint(defined(CELL))


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        ("def g(m, d, k): return 1 + k\nmine = functools.partial(g, k=1)", "1 + k", "2 + k"),
        ("class A:\n def k(s): return 1\nclass B(A): pass\nmine = lambda: B().k()", "1", "2"),
        ("class A:\n @classmethod\n def k(c): return 1\nmine = lambda: A.k()", "1", "2"),
        ("class A:\n def __call__(s, m, d): return 1\nmine = A()", "1", "2"),
        ("class A:\n __slots__ = 'k',\na = A(); a.k = 1\nmine = lambda: a.k", "1", "2"),
        ("def h(a, b): return a\nmine = lambda: h(a=1, b=2)", "a, b): return a", "b, a): return b"),
        ("v = types.SimpleNamespace(k=collections.deque([1]))\nmine = lambda: v.k", "1", "2"),
    ],
)
def test_other_ways_to_write_a_measurement(cell, old, new):
    first, again, edited = (
        fingerprint(defined(f"import collections, functools, types\n{text}"))
        for text in (cell, cell, cell.replace(old, new))
    )
    assert first == again != edited


def test_comments_position_and_logs_are_not():
    function = defined("\n\nunused = 1" + CELL.replace("LOG.append(1)", "LOG.append( 1 )  # why"))
    function(None, None)
    assert fingerprint(function) == fingerprint(defined(CELL))


def test_a_wrapper_is_not_the_library_function_that_it_is_named_after():
    def scaled(factor):
        return functools.wraps(measurements.accuracies)(lambda model, data: [{"a": factor}])

    assert is_from_the_library(measurements.stability) and not is_from_the_library(scaled(1))
    assert fingerprint(scaled(1)) != fingerprint(scaled(2))


def test_an_edited_measurement_is_measured_again_and_not_retrained(tmp_path, capfd):
    lab = open_lab("03", {"store_dir": str(tmp_path), "out_dir": str(tmp_path), "device": "cpu"})
    runs, logs, values = [MLPRun(dataset="noisy_sphere", n=20, depth=1, width=2, epochs=1)], [], []
    for cell in (CELL, CELL, CELL.replace(*EDITS[0])):
        values.append(lab.measure("mine", runs, defined(cell))["value"].item())
        logs.append(capfd.readouterr().err)
    assert values == pytest.approx([123.81, 123.81, 113.81])
    assert [(": training" in log, ": measuring" in log) for log in logs] == [
        (True, True),
        (False, False),
        (False, True),
    ]
