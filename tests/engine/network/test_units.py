"""Features with units and names, and scikit-learn's estimators."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import linear, relu_net
from pytest import approx
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import stablib

WEIGHT, UNITS = np.array([3.0, -0.5, 2.0, 1.0]), np.array([0.1, 40.0, 0.0, 1.0])
X = np.random.default_rng(0).normal(size=(8, 4)) * [1, 5, 1, 1]
DUAL = {"l2": 2, "linf": 1}


def exact(norm):
    return np.abs(X @ WEIGHT) / np.linalg.norm(WEIGHT * UNITS, DUAL[norm])


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_a_linear_model_in_units(norm):
    model, x = linear([WEIGHT.tolist(), [0] * 4]).double(), torch.tensor(X)
    found = stablib.measure_stability(model, x, scale=UNITS, norm=norm)
    assert found.samples["lower"].tolist() == approx(exact(norm), rel=1e-6)
    assert found.samples["upper"].tolist() == approx(exact(norm), rel=1e-3)
    assert (found.moves[2] == 0).all() and (
        model(found.points).argmax(1) != model(x).argmax(1)
    ).all()
    setting = {"epsilon": float(np.median(exact(norm))), "norm": norm, "box": None, "scale": UNITS}
    given = model, x, model(x).argmax(1)
    assert (
        stablib.robust_error(*given, **setting) == 0.5 == stablib.certified_error(*given, **setting)
    )
    moves = (stablib.pgd(*given, step_size=1, steps=3, **setting) - x).numpy()
    assert not moves[:, 2].any() and (np.abs(moves) <= 1.000001 * setting["epsilon"] * UNITS).all()


def test_a_function_in_units():
    def function(rows):
        return rows @ WEIGHT > 0

    found = stablib.boundary_distance(function, X, scale=UNITS)
    assert found.distance.tolist() == approx(exact("l2"), rel=0.02)
    assert (found.moves[2] == 0).all()


@pytest.mark.parametrize("box", [None, (-1, 2)])
def test_units_are_a_change_of_coordinates(box):
    model, x = relu_net((4, 10, 10, 3)).double(), torch.rand(5, 4).double()
    units = torch.tensor([0.5, 4, 1, 2]).double()
    changed = torch.nn.Sequential(linear(units.diag()).double(), *model)
    limits = box and (box[0] / units, box[1] / units)
    for method in ("eclipse", "local", "semidefinite"):
        radii = stablib.certified_radius(model, x, method=method, box=box, scale=units)
        other = stablib.certified_radius(changed, x / units, method=method, box=limits)
        assert radii.tolist() == approx(other.tolist(), rel=0.02)
    held = stablib.measure_stability(model, x, box=box, scale=units * torch.tensor([1, 0, 1, 1]))
    assert held.reason is None and held.lower > radii.mean() * 0.9 and not held.moves[1].any()


def test_a_table_keeps_its_names_and_is_asked_for_its_units():
    table, y = load_breast_cancer(return_X_y=True, as_frame=True)
    pipeline, x = make_pipeline(StandardScaler(), LogisticRegression()).fit(table, y), table[::20]
    with pytest.raises(ValueError, match=r"'worst area'.*scale="):
        stablib.measure_stability(pipeline.predict, x)
    found = stablib.measure_stability(pipeline, x, y[::20], scale=table.std(ddof=0)[::-1])
    weight = pipeline[-1].coef_[0]
    distances = np.abs(pipeline.decision_function(x)) / np.linalg.norm(weight)
    assert found.samples["lower"].tolist() == approx(distances, rel=1e-6)
    assert found.upper == approx(found.lower, rel=1e-5)
    assert found.features[list(table)].tolist() == approx(weight**2 / (weight**2).sum(), abs=1e-6)
    assert found.features.index[0] in repr(found)
    assert (pipeline.predict(x + found.moves.to_numpy()) != pipeline.predict(x)).all()
    by_std = stablib.certified_radius(pipeline, x, scale="std")
    assert by_std.tolist() == approx(stablib.certified_radius(pipeline, x, scale=dict(x.std())))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("steps", "is_certified"),
    [
        ([RidgeClassifier()], True),
        ([MinMaxScaler(), LinearSVC()], True),
        ([MLPClassifier((8, 8), learning_rate_init=0.02, random_state=1)], True),
        ([StandardScaler(), MLPClassifier((8,), "tanh", max_iter=100, random_state=0)], True),
        ([make_column_transformer((StandardScaler(), ["a", "c"])), LogisticRegression()], True),
        ([MinMaxScaler(clip=True), LinearSVC()], False),
        ([PolynomialFeatures(), RidgeClassifier()], False),
        ([make_column_transformer(("passthrough", ["a", "c"])), DecisionTreeClassifier()], False),
    ],
)
def test_estimators(steps, is_certified):
    rows, y = load_iris(return_X_y=True)
    table, names = pd.DataFrame(rows, columns=list("abcd")), np.array(["x", "y", "z"])[y]
    pipeline, x = make_pipeline(*steps).fit(table, names), table[::30]
    asked = {} if is_certified else {"max_queries": 200}
    found = stablib.measure_stability(pipeline.predict, x, names[::30], **asked)
    assert found.samples["predicted"].tolist() == pipeline.predict(x).tolist()
    assert (pipeline.predict(x + found.moves.to_numpy()) != pipeline.predict(x)).all()
    assert found.upper < 2 * found.lower if is_certified else found.lower == 0
    wrapped = stablib.boundary_distance(
        lambda t: pipeline.predict(t[list("abcd")]), x, max_queries=200
    )
    assert (wrapped.distance.numpy() >= found.samples["lower"]).all()


def test_an_estimators_scores_are_matched_to_its_classes():
    x, y = load_iris(return_X_y=True)
    model, rows = LogisticRegression(max_iter=500).fit(x, y + 1), [0, 1, 50, 51]
    found = stablib.measure_stability(model.predict_proba, x[rows], y[rows] + 1)
    assert found.samples["correct"].all() and found.samples["predicted"].tolist() == [1, 1, 2, 2]
    assert stablib.measure_stability(model.predict_proba, x[rows], y[rows]).accuracy == 0
    assert stablib.robust_error(model, x[rows], y[rows] + 1, epsilon=1e-3, box=None) == 0


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ("range", "only name is 'std'"),
        ([1, 2], "fit a sample"),
        ([1, -1, 1, 1], "not negative"),
        (0, "above 0"),
        ({"a": 1, "e": 1}, r"names \['e'\]"),
        ({"a": 1}, "no unit for"),
    ],
)
def test_units_that_do_not_fit_are_refused(scale, message):
    with pytest.raises(ValueError, match=message):
        stablib.boundary_distance(
            relu_net((4, 3)), pd.DataFrame(X, columns=list("abcd")), scale=scale
        )


@pytest.mark.parametrize("bound", [stablib.robust_error, stablib.certified_error])
def test_a_radius_for_each_feature_is_sent_to_scale(bound):
    with pytest.raises(ValueError, match="as scale"):
        bound(relu_net((4, 3)), torch.rand(2, 4), [0, 1], epsilon=torch.ones(4))


def test_starts_are_moved_into_a_box_that_pins_a_feature():
    x, box = np.array([[1.0, 0.5], [2.0, 0.5]]), ([-5, 0.5], [5, 0.5])
    found = stablib.boundary_distance(lambda rows: rows[:, 0] > 0, x, box=box, starts=-x)
    assert found.distance.tolist() == approx([1, 2], rel=1e-2)
