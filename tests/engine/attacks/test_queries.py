"""Functions of NumPy batches, searched by their labels alone."""

import foolbox
import numpy as np
import pytest
from pytest import approx
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

from stablib import boundary_distance, measure_stability

PIXELS, DIGITS = load_digits(return_X_y=True)
TRAIN, X = (PIXELS[:1200] / 16, DIGITS[:1200]), PIXELS[1200:1220] / 16
PLANE = np.random.default_rng(0).normal(size=(12, 2))


def score(x):
    return x @ [3, 4] - 1


def leaves(tree, node, low, high):
    if tree.children_left[node] < 0:
        yield low, high, tree.value[node].argmax()
        return
    at = np.arange(len(low)) == tree.feature[node]
    yield from leaves(tree, tree.children_left[node], low, np.where(at, tree.threshold[node], high))
    yield from leaves(
        tree, tree.children_right[node], np.where(at, tree.threshold[node], low), high
    )


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("linf", np.inf)])
def test_a_tree_against_its_leaves(norm, order):
    tree = DecisionTreeClassifier(max_depth=6, random_state=0).fit(*TRAIN)
    boxes = list(leaves(tree.tree_, 0, np.full(64, -np.inf), np.full(64, np.inf)))
    exact = [
        min(np.linalg.norm(x - x.clip(low, high), order) for low, high, c in boxes if c != own)
        for x, own in zip(X, tree.predict(X), strict=True)
    ]
    result = boundary_distance(lambda rows: tree.predict(rows), X, norm=norm)  # by labels alone
    assert (tree.predict(result.points.numpy()) != tree.predict(X)).all()
    assert (result.distance.numpy() >= exact).all()
    assert np.median(result.distance.numpy() / np.maximum(exact, 1e-9)) <= 1.1


def test_a_linear_svm_against_its_closed_form():
    svm = LinearSVC().fit(*TRAIN)
    scores, own = svm.decision_function(X), svm.predict(X)
    slopes = np.linalg.norm(svm.coef_[own][:, None] - svm.coef_, axis=2)
    gaps = np.where(slopes > 0, scores.max(1, keepdims=True) - scores, np.inf)
    exact = (gaps / np.maximum(slopes, 1e-9)).min(1)
    assert boundary_distance(svm.predict, X).distance.numpy() == approx(exact, rel=0.02)


@pytest.mark.parametrize(
    "kind", [RandomForestClassifier(10, random_state=0), KNeighborsClassifier()]
)
def test_no_farther_than_hopskipjump_on_the_same_queries(kind):
    model, x, asked = kind.fit(*TRAIN), X[:10], []

    def votes(batch):
        asked.append(len(batch))
        return np.eye(10)[model.predict(batch)]

    own = model.predict(x)
    apart = np.linalg.norm(x[:, None] - x, axis=2) + 1e9 * (own[:, None] == own)
    np.random.seed(0)
    peer, wrapped = foolbox.attacks.HopSkipJumpAttack(steps=6), foolbox.NumPyModel(votes, (0, 1))
    theirs = peer.run(wrapped, x, own, starting_points=x[apart.argmin(1)])
    cap, asked[:] = sum(asked) // len(x), []
    ours = measure_stability(votes, x, box=(0, 1), max_queries=cap)
    assert sum(asked) <= cap * len(x) and len(asked) < sum(asked) / 10
    assert ours.upper <= np.linalg.norm(theirs - x, axis=1).mean()
    assert ours.points.min() >= 0 and ours.points.max() <= 1


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (score, [0, 1]),
        (lambda x: score(x)[:, None], [0, 1]),
        (lambda x: 1 / (1 + np.exp(-score(x).clip(-50, 50))), [0, 1]),
        (lambda x: np.stack([0 * score(x), score(x)], 1), [0, 1]),
        (lambda x: score(x) > 0, [False, True]),
        (lambda x: np.where(score(x) > 0, 7.0, -1.0), [-1, 7]),
        (lambda x: ["yes" if s > 0 else "no" for s in score(x)], ["no", "yes"]),
    ],
)
def test_every_form_of_output(function, names):
    y = np.array(names)[(score(PLANE) > 0).astype(int)]
    result = measure_stability(function, PLANE, y, effort="low")
    assert result.samples["upper"].to_numpy() == approx(abs(score(PLANE)) / 5, rel=0.01)
    assert result.samples["correct"].all() and (result.samples["boundary_class"] != y).all()
    assert result.lower == 0 and "cannot be read" in result.reason


@pytest.mark.parametrize("rows", [1, 12])
def test_the_cap_holds_and_the_rows_are_untouched(rows):
    asked, x = [], PLANE[:rows].copy()

    def careless(batch):
        asked.append(len(batch))
        scores, batch[:] = score(batch), 0
        return scores

    assert measure_stability(careless, x, np.zeros(rows), max_queries=100).not_found == 0
    assert sum(asked) <= 100 * rows and (x == PLANE[:rows]).all()


def test_a_small_region_is_reached_from_a_start():
    def inside(x):
        return np.linalg.norm(x - 3, axis=1) < 0.1

    x = np.zeros((1, 8), dtype=int)
    assert not boundary_distance(inside, x).found.any()
    result = boundary_distance(inside, x, starts=np.full((1, 8), 3.0))
    assert result.distance.item() == approx(3 * 8**0.5 - 0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (LinearSVC(), {}, "not fitted"),
        ("model.pkl", {}, r"\.predict"),
        (lambda x: x.sum(), {}, "for each sample"),
        (lambda x: np.random.randint(9, size=len(x)), {}, "randomness"),
        (lambda x: 5 + np.tanh(score(x)), {}, "threshold="),
        (score, {"max_queries": 5}, "at least 100"),
        (score, {"y": ["a"] * 12}, "both be numbers"),
        (score, {"starts": np.zeros((3, 5))}, "x's shape"),
    ],
)
def test_bad_functions_are_named(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        measure_stability(function, PLANE, **options)
