import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import stablib

RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, 3, 200)
CREDIT = pd.DataFrame(
    {"age": RANDOM.uniform(20, 70, 200), "income": RANDOM.normal(4e4, 1e4, 200)},
    index=range(100, 300),
).assign(job=np.array(["none", "part", "full"])[CODES])
PAYS = CREDIT["age"] / 15 + CREDIT["income"] / 1e4 + CODES + RANDOM.normal(0, 0.3, 200) > 8
UNITS = {"age": 15, "income": 1e4}
MODELS = {
    "linear": LogisticRegression,
    "forest": lambda: RandomForestClassifier(5, random_state=0),
    "other": GaussianNB,
}


def encoded(last, **options):
    columns = (OneHotEncoder(**options), ["job"]), (StandardScaler(), ["age", "income"])
    return make_pipeline(make_column_transformer(*columns), last)


def measured(model, rows, **options):
    result = stablib.measure_stability(model, rows, effort="low", **options)
    assert result.witnesses.index.equals(rows.index)
    assert (model.predict(result.witnesses) != model.predict(rows)).all()
    return result


@pytest.mark.parametrize(
    ("kind", "job", "unknown"),
    [
        ("linear", CREDIT["job"], "error"),
        ("linear", CODES, "ignore"),
        ("linear", CODES * 1.0, "error"),
        ("forest", CREDIT["job"].astype("category"), "error"),
        ("forest", CODES, "ignore"),
        ("other", CREDIT["job"], "error"),
    ],
)
def test_a_category_stays_still(kind, job, unknown):
    table = CREDIT.assign(job=job)
    model, rows = encoded(MODELS[kind](), handle_unknown=unknown).fit(table, PAYS), table[:4]
    result = measured(model, rows, scale=UNITS)
    assert result.witnesses["job"].equals(rows["job"])
    assert result.held == {"job": "a category"} and "job (a category)" in repr(result)
    assert (result.lower > 0) == (kind != "other")
    if kind == "linear":
        slopes = model[-1].coef_[0, 3:] / model[0].transformers_[1][1].scale_ * [15, 1e4]
        exact = np.abs(model.decision_function(rows)) / np.linalg.norm(slopes)
        assert np.allclose(result.samples[["lower", "upper"]].T, exact, rtol=2e-3)


def test_an_encoder_is_found_in_a_wrapper_and_by_position():
    x = CREDIT.assign(job=CODES).to_numpy()
    columns = make_column_transformer((OneHotEncoder(), [2]), remainder=StandardScaler())
    model = CalibratedClassifierCV(make_pipeline(columns, LogisticRegression()), cv=2).fit(x, PAYS)
    result = stablib.boundary_distance(model, x[:2], scale=x.std(0), max_queries=100)
    assert result.held == {2: "a category"} and (result.points[:, 2].numpy() == x[:2, 2]).all()


@pytest.mark.parametrize(("dtype", "count"), [(float, 20), (bool, 20), (int, 1)])
def test_dummies_stay_still(dtype, count):
    table = pd.get_dummies(CREDIT, dtype=dtype)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(table, PAYS)
    result = measured(model, table[:count], scale=table.std())
    assert list(result.held) == ["job_full", "job_none", "job_part"]
    assert result.witnesses.iloc[:, 2:].equals(table.iloc[:count, 2:])


def test_a_truth_value_flips_if_it_is_given_a_unit_by_name():
    table = CREDIT.assign(job=CODES > 0)
    tree = DecisionTreeClassifier().fit(table, table["job"])
    assert stablib.measure_stability(tree, table[:5], scale=UNITS).lower == math.inf
    assert measured(tree, table[:5], scale=UNITS | {"job": 2}).upper == 0.5


@pytest.mark.parametrize("kind", MODELS)
def test_counts_stay_whole_and_keep_their_sign(kind):
    table = CREDIT[["age"]].assign(defaults=CODES.astype("uint8"))
    model = MODELS[kind]().fit(table, table["age"] / 20 - 1.3 * CODES > 1.8)
    rows, units = table[:8], {"age": 5, "defaults": 1}
    result = measured(model, rows, scale=units)
    assert (
        result.witnesses["defaults"].dtype.kind == "i" and result.witnesses["defaults"].min() >= 0
    )
    assert result.search.whole == ("defaults",)
    grid = pd.MultiIndex.from_product([np.arange(0, 100, 0.02), range(6)], names=list(table))
    grid = grid.to_frame(index=False)
    lengths = np.hypot(*((grid.to_numpy() - rows.to_numpy()[:, None]) / [5, 1]).T).T
    exact = np.where(model.predict(grid) != model.predict(rows)[:, None], lengths, np.inf).min(1)
    assert (result.samples["lower"] <= exact).all() and result.upper <= 1.05 * exact.mean()
    if kind != "other":
        error = stablib.robust_error(
            model, rows, model.predict(rows), epsilon=0.9, scale=units, norm="l2"
        )
        assert error == (exact <= 0.9).mean()


def test_no_certificate_rests_on_the_sign_of_the_rows_at_hand():
    table = pd.DataFrame({"balance": [-2, -1, 0, 2, 9, 11]})
    tree = DecisionTreeClassifier().fit(table, [1, 1, 0, 0, 0, 1])
    result = measured(tree, table[3:4])
    assert result.lower == pytest.approx(3, rel=2e-4) and result.upper == 9


@pytest.mark.parametrize("kind", MODELS)
def test_a_missing_value_stays_missing(kind):
    table = CREDIT[["age", "income"]].assign(age=CREDIT["age"].where(np.arange(200) % 2 > 0))
    model = make_pipeline(SimpleImputer(), StandardScaler(), MODELS[kind]()).fit(table, PAYS)
    result = measured(model, table[:4], scale=UNITS, box=([18, 0], [99, 1e5]))
    assert result.witnesses.isna().equals(table[:4].isna())
    assert result.points.isnan().sum() == 2 and result.held == {"age": "where missing"}
    assert result.moves["age"][::2].eq(0).all() and result.moves["age"][1::2].ne(0).any()
    assert result.box[0].tolist() == [18, 0]


def test_a_module_keeps_dummies_and_whole_numbers():
    table = pd.DataFrame({"count": [2, 3, 5], "size": [0.5, 1.5, 2.5], "flag": [True, False, True]})
    model = torch.nn.Linear(3, 2)
    model.weight.data, model.bias.data = (
        torch.tensor([[0.0] * 3, [1, 1, 9]]),
        torch.tensor([0, -7.0]),
    )
    points = stablib.boundary_distance(model, table).points
    stepped = stablib.pgd(model, table, [1, 0, 1], epsilon=1.5, step_size=1, steps=4)
    for moved in (points, stepped):
        assert moved[:, 2].tolist() == [1, 0, 1] and moved[:, 0].frac().eq(0).all()
    assert stepped[:, 0].tolist() == [1, 4, 4]
    with pytest.raises(ValueError, match="hold no numbers"):
        stablib.boundary_distance(model, table.assign(flag="yes"))
    with pytest.raises(ValueError, match="none can move"):
        stablib.boundary_distance(model, table > 1)
