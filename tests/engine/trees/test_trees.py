import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import stablib
from stablib.engine.trees import reading

KINDS = {
    "tree": lambda n: DecisionTreeClassifier(max_depth=n, random_state=0),
    "forest": lambda n: RandomForestClassifier(n, random_state=0),
    "shallow forest": lambda n: RandomForestClassifier(n, max_depth=2, random_state=0),
    "boosting": lambda n: GradientBoostingClassifier(
        n_estimators=n, learning_rate=1, random_state=0
    ),
    "histograms": lambda n: HistGradientBoostingClassifier(
        max_iter=n, min_samples_leaf=2, learning_rate=1
    ),
    "xgboost": lambda n: XGBClassifier(n_estimators=n, min_child_weight=0, n_jobs=1),
    "lightgbm": lambda n: LGBMClassifier(
        n_estimators=n, min_child_samples=2, min_data_in_bin=1, learning_rate=1, verbose=-1
    ),
}
LEVELS = 5
IRIS, SPECIES = load_iris(return_X_y=True)
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def enumerated(model, x, norm, box, units):
    """Trees that saw whole numbers split at multiples of ½. Try both sides of each."""
    halves = np.arange(0, LEVELS, 0.5)
    distances = []
    for row in x:
        axes = [np.r_[value, halves - 1e-5, halves + 1e-5].clip(*box) for value in row]
        axes = [axis if unit else axis[:1] for axis, unit in zip(axes, units, strict=True)]
        points = np.array(list(itertools.product(*axes)))
        moves = (points - row)[model.predict(points) != model.predict(row[None])]
        lengths = np.linalg.norm(moves / np.where(units, units, 1), norm, axis=1)
        distances.append(lengths.min(initial=math.inf))
    return np.array(distances)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    trees=st.integers(2, 6),
    classes=st.integers(2, 4),
    norm=st.sampled_from(["l2", "linf"]),
    box=st.sampled_from([None, (0.7, 3.2)]),
    units=st.sampled_from([(1, 1, 1), (0.3, 1, 7), (2, 0, 1)]),
    is_scaled=st.booleans(),
)
def test_small_ensembles_match_enumeration(kind, seed, trees, classes, norm, box, units, is_scaled):
    generator = np.random.default_rng(seed)
    seen, y = generator.integers(0, LEVELS, (36, 3)).astype(float), np.arange(36) % classes
    model = KINDS[kind](trees)
    model = (make_pipeline(MinMaxScaler(), model) if is_scaled else model).fit(seen, y)
    x = generator.integers(1, 3, (2, 3)) + generator.choice([-0.25, 0.1, 0.3, 0.6], (2, 3))
    truth = enumerated(model, x, 2 if norm == "l2" else math.inf, box or (-9, 9), units)
    result = stablib.measure_stability(model, x, norm=norm, box=box, scale=units)
    lower, upper, found = (result.samples[name] for name in ("lower", "upper", "found"))
    assert result.reason is None
    assert (lower <= truth).all() and (lower >= 0.99 * truth).all()
    assert (upper <= 1.001 * truth).all()
    if found.any():
        points = result.points.numpy()[found]
        assert (model.predict(points) != model.predict(x[found])).all()
        assert box is None or (points.min() >= box[0] and points.max() <= box[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["tree", "xgboost", "lightgbm"])
def test_a_witness_is_the_very_first_float_across(kind, dtype):
    x = np.linspace(0.1, 0.7, 12, dtype=dtype)[:, None]
    model = make_pipeline(StandardScaler(), KINDS[kind](1)).fit(x, np.arange(12) > 5)
    points = stablib.boundary_distance(model, x).points.numpy()
    assert (model.predict(points) != model.predict(x)).all()
    assert (model.predict(np.nextafter(points, x)) == model.predict(x)).all()


@pytest.fixture(scope="module")
def forest():
    return ExtraTreesClassifier(6, random_state=0).fit(IRIS, np.array(["a", "b", "c"])[SPECIES])


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_radii_and_errors_agree_with_the_distances(forest, norm):
    x, y = IRIS[::15], forest.predict(IRIS[::15])
    y[0] = "c"
    samples = stablib.measure_stability(forest, x, y, norm=norm).samples
    assert (samples["boundary_class"] != samples["predicted"]).all()
    assert np.allclose(stablib.certified_radius(forest, x, norm=norm), samples["upper"], rtol=2e-4)
    epsilon = 1.001 * samples["upper"].median()
    exact = (~samples["correct"] | (samples["upper"] <= epsilon)).mean()
    assert 0.4 < exact < 0.8
    for error in (stablib.robust_error, stablib.certified_error):
        assert error(forest.predict_proba, x, y, epsilon=epsilon, norm=norm) == exact


def test_less_work_or_time_still_brackets_the_distance():
    x, y = load_breast_cancer(return_X_y=True)
    forest, units = RandomForestClassifier(15, random_state=0).fit(x, y), x.std(0)
    exact = stablib.measure_stability(forest, x[:3], scale=units).samples
    assert (exact["upper"] <= 1.001 * exact["lower"]).all()
    for limit in ({"effort": "low"}, {"seconds": 1e-3}, {"seconds": 0.3}):
        rough = stablib.measure_stability(forest, x[:3], scale=units, **limit).samples
        assert (rough["lower"] <= exact["upper"]).all() and (rough["upper"] >= exact["lower"]).all()
        assert (rough["lower"] > 0).all()


def test_a_search_over_settings_and_early_stopping_are_read():
    search = GridSearchCV(DecisionTreeClassifier(), {"max_depth": [2]}, cv=2).fit(IRIS, SPECIES)
    stopped = XGBClassifier(early_stopping_rounds=2, n_jobs=1)
    stopped.fit(IRIS[::2], SPECIES[::2], eval_set=[(IRIS[1::2], SPECIES[1::2])], verbose=False)
    for model in (search, stopped):
        result = stablib.measure_stability(model, IRIS[::60])
        assert result.lower == pytest.approx(result.upper, rel=2e-4)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (make_pipeline(PCA(2), DecisionTreeClassifier(max_depth=2)), "only scalers"),
        (XGBClassifier(n_estimators=2, missing=3.0, n_jobs=1), "a number for a missing value"),
        (LGBMClassifier(n_estimators=9, linear_tree=True, verbose=-1), "trees"),
    ],
)
def test_trees_that_cannot_be_read_get_a_search_and_no_certificate(model, reason):
    result = stablib.measure_stability(model.fit(IRIS, SPECIES), IRIS[::60], effort="low")
    assert result.lower == 0 and reason in result.reason and result.not_found == 0
    with pytest.raises(stablib.UnsupportedModel, match=reason):
        stablib.certified_radius(model, IRIS[::60])


def test_a_misreading_is_caught(forest, monkeypatch):
    monkeypatch.setattr(reading, "_LESS", 3)  # which takes ≤ for <
    whole = DecisionTreeClassifier().fit([[0.0], [1.0]], [0, 1])
    with pytest.raises(stablib.UnsupportedModel, match="estimator's scores"):
        stablib.certified_radius(whole, np.array([[0.0], [1.0]]))


@pytest.mark.parametrize("kind", ["forest", "histograms", "xgboost", "lightgbm"])
def test_missing_values_and_native_categories_stay_as_they_are(kind):
    table = pd.DataFrame(IRIS[:, 2:], columns=["length", "width"])
    table.loc[::3, "width"] = math.nan
    if kind == "lightgbm":
        table["site"] = pd.Categorical(np.where(SPECIES == 1, 7, np.arange(150) % 2))
    model = KINDS[kind](3)
    rows = table[::25]
    result = stablib.measure_stability(model.fit(table, SPECIES), rows)
    found, kept = result.witnesses, rows.loc[result.witnesses.index]
    assert result.reason is None and len(found) > 1
    assert np.allclose(result.samples["lower"], result.samples["upper"], rtol=2e-4)
    assert (model.predict(found) != model.predict(kept)).all()
    assert found.isna().equals(kept.isna()) and found.iloc[:, 2:].equals(kept.iloc[:, 2:])
