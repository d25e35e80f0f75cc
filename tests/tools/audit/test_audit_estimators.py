import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from stablib.tools.audit import tables
from stablib.tools.audit.case import open_case
from stablib.tools.audit.command import run_audit
from stablib.tools.audit.findings import examine
from stablib.tools.readers.options import read_options

ROWS = pd.DataFrame({"job": ["none", "full"] * 4, "debts": [0, 1, 2, 2, 3, 3, 5, 7]})
ROWS["age"] = [30.5, np.nan] * 4
PAYS = np.where(ROWS["debts"] < 3, "pays", "defaults")


@pytest.fixture
def given(tmp_path, monkeypatch):
    """The estimator is loaded as the audit's own advice says."""
    monkeypatch.chdir(tmp_path)
    columns = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    joblib.dump(make_pipeline(columns, DecisionTreeClassifier()).fit(ROWS, PAYS), "tree.joblib")
    ROWS.assign(outcome=PAYS).iloc[:, ::-1].to_csv("rows.csv", index=False)
    with pytest.raises(ValueError, match=r"--model load\.py:model") as refusal:
        open_case(read_options({"model": "tree.joblib", "data": "rows.csv"}))
    (tmp_path / "load.py").write_text(str(refusal.value).partition("\n")[2])
    return {"model": "load.py:model", "data": "rows.csv", "epsilon": 1.5, "scale": 1}


def test_the_audit_says_what_changes(given):
    case = open_case(read_options(given | {"train_data": "rows.csv"}))
    found = examine(case, case.subjects[0])
    assert found.outcomes.tolist() == ["proven"] * 2 + ["attacked"] * 4 + ["proven"] * 2
    assert found.numbers["errors"]["robust training error"] == 50
    first = tables.changes(case, found).iloc[0].tolist()
    assert first == [2, "pays", "defaults", "debts", "2", "3"]
    with pytest.raises(ValueError, match="--mean is for networks"):
        open_case(read_options(given | {"mean": [1]}))


def test_an_estimator_without_column_names_gets_an_array(given):
    model = LogisticRegression().fit(ROWS[["debts"]].to_numpy(), PAYS)
    joblib.dump(model, "tree.joblib")
    np.savez("rows.npz", x=ROWS[["debts"]], y=PAYS)
    case = open_case(read_options(given | {"data": "rows.npz"}))
    found = examine(case, case.subjects[0])
    exact = np.abs(model.decision_function(ROWS[["debts"]].to_numpy()) / model.coef_[0])
    assert np.allclose(found.stability.samples["lower"], exact, rtol=1e-3) and found.accuracy == 1


@pytest.mark.slow
def test_the_page_leaves_out_what_is_for_networks(given, tmp_path):
    page = run_audit(tmp_path / "audit", given).read_text()
    assert "an attack broke 4 of 8 samples" in page and "job (a category)" in page
    assert "Lipschitz" not in page and "ARC" not in page
