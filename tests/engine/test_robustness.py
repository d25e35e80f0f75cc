"""An outcome for every row, at one radius."""

import numpy as np
import pandas as pd
import pytest
import torch
from exact import cube_distance, random_network
from helpers import Forward, lin, relu_net
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import stablib
from stablib import measure_robustness
from stablib.engine.certificates.tuning.budget import allowing
from stablib.experiments import reference

X, Y = torch.tensor([[0.3, 0], [2.0, 1], [-0.1, 5], [-3.0, 0]]), [0, 0, 0, 1]
FATES = ["broken", "proven", "misclassified", "proven"]


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("seconds", [None, 30])
def test_a_linear_model_has_its_exact_outcomes_and_witnesses(norm, seconds):
    found = measure_robustness(lin(), X, Y, epsilon=0.5, norm=norm, scale=1, seconds=seconds)
    assert found.samples["outcome"].tolist() == FATES and found.lower == found.upper == 0.5
    assert found.samples["broken_to"].tolist() == [1, -1, -1, -1]
    assert -0.2001 <= found.points[0, 0] < 0 and found.points[2].equal(X[2])
    assert found.points[[1, 3]].isnan().all() and found.counts.tolist() == [1, 1, 2, 0]
    assert "[50.00%, 50.00%]" in repr(found) and not found.cut_short


def test_without_labels_the_predictions_must_hold():
    found = measure_robustness(lin(), X, epsilon=0.5, scale=1)
    assert found.samples["outcome"].tolist() == ["broken", "proven", "broken", "proven"]


def test_a_witness_keeps_to_the_units_and_the_box():
    found = measure_robustness(lin(), X, Y, epsilon=1, scale=[2.5, 0], box=(-3, 5))
    assert found.samples["outcome"].tolist() == ["broken", "broken", "misclassified", "proven"]
    assert found.points[:2, 1].equal(X[:2, 1]) and (found.points[:2, 0] >= X[:2, 0] - 2.5001).all()
    walled = measure_robustness(lin(), X[:2], epsilon=9, scale=1, box=(0.01 * torch.eye(2)[0], 5))
    assert walled.upper == 0


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([None, (0, 1)]))
def test_outcomes_agree_with_the_exact_distance(seed, box):
    model, x = random_network(seed, 3), torch.rand(3, 3).double()
    exact = np.array([cube_distance(model, row, box) for row in x])
    epsilon = min(1.1 * np.median(exact), 1.5)
    found = measure_robustness(model, x, epsilon=epsilon, box=box, scale=1)
    is_broken, is_proven = (found.samples["outcome"].eq(o).tolist() for o in ("broken", "proven"))
    assert (exact[is_broken] <= epsilon + 1e-5).all() and (exact[is_proven] > epsilon - 1e-5).all()
    points, rows = found.points[is_broken], x[is_broken]
    assert ((points - rows).abs() <= epsilon + 1e-12).all()
    assert box is None or ((points >= 0) & (points <= 1)).all()
    assert not len(rows) or (model(points).argmax(1) != model(rows).argmax(1)).all()


def test_it_is_at_least_as_tight_as_the_two_shares():
    model, x = relu_net((10, 16, 16, 3)), torch.rand(30, 10)
    middle = float(stablib.boundary_distance(model, x, norm="linf", box=(0, 1)).distance.median())
    threat, y = {"epsilon": middle, "box": (0, 1)}, model(x).argmax(1)
    found = measure_robustness(model, x, y, **threat)
    assert 0 < stablib.robust_error(model, x, y, **threat) <= found.lower
    assert found.lower <= found.upper <= stablib.certified_error(model, x, y, **threat) < 1


def test_a_model_without_a_certificate_is_still_attacked():
    model = Forward(lambda self, x: self.line(x * x.abs()), line=lin())
    found = measure_robustness(model, X, Y, epsilon=0.5, scale=1)
    assert found.samples["outcome"].tolist() == [f.replace("proven", "undecided") for f in FATES]
    assert "`mul`" in found.reason and found.upper == 1 and not found.samples["tried"][1]


def test_rows_beyond_the_allowance_are_counted():
    model, x = relu_net((10, 16, 16, 3)), torch.rand(30, 10)
    with allowing(1):
        found = measure_robustness(model, x, epsilon=0.03, box=(0, 1))
    untried = (~found.samples["tried"]).sum()
    assert untried and found.note.startswith(f"{untried} rows")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", [LogisticRegression, DecisionTreeClassifier, KNeighborsClassifier])
def test_an_estimator_takes_a_table_and_its_own_labels(kind, whole):
    rows = pd.DataFrame({"debt": np.arange(-9, 10, 2), "age": 40}, index=list("abcdefghij"))
    rows = rows if whole else rows.astype(float)
    y = np.where(rows["debt"] > 0, "late", "pays")
    model = kind().fit(rows, y)
    y[0] = "late"
    found = measure_robustness(model, rows, y, epsilon=2.5, scale={"debt": 1, "age": 0})
    safe = "undecided" if kind is KNeighborsClassifier else "proven"
    expected = ["misclassified", *[safe] * 3, "broken", "broken", *[safe] * 4]
    assert found.samples["outcome"].tolist() == expected
    assert found.witnesses.index.tolist() == ["e", "f"]
    assert model.predict(found.witnesses).tolist() == ["late", "pays"]
    assert (found.witnesses - rows.loc[["e", "f"]]).abs().le([2.5, 0]).all(axis=None)


def test_open_cases_lead_to_a_point_that_no_gradient_does():
    """The rival wins only where all twenty features lie near their upper limits."""
    first, last = nn.Linear(20, 1), nn.Linear(1, 2)
    model = nn.Sequential(first, nn.ReLU(), last).requires_grad_(False)
    first.weight[:], first.bias[:] = 1, -19.9
    last.weight[:], last.bias[:] = torch.tensor([[0], [100.0]]), torch.tensor([1.0, 0])
    x, threat = torch.zeros(1, 20), {"epsilon": 1, "box": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stablib.engine.attacks.breaking.Attack._on_rival", lambda *_: None)
        assert measure_robustness(model, x, effort="low", **threat).lower == 0
        assert measure_robustness(model, x, **threat).lower == 1


@pytest.mark.slow
@pytest.mark.skipif(bool(reference.unavailable()), reason=reference.unavailable() or "")
def test_most_of_the_rows_that_attacks_miss_are_broken():
    rows = reference.hard_rows()
    model, test = reference.network("mnist_cnn_hard"), reference.test_images("mnist_cnn_hard")
    found = measure_robustness(model, test.x[rows], test.y[rows], epsilon=0.3)
    assert found.counts["broken"] >= 12 and found.counts["proven"] == 0
