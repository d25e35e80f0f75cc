"""Inputs that invite a wrong number. Each is measured rightly, or refused with a remedy."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Forward, lin, linear, relu_net
from pytest import approx
from scipy import sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn

import stablib
from stablib.engine.certificates.core.operators import spectral_norm
from stablib.engine.certificates.tuning.multipliers import lanczos, ritz_value
from stablib.engine.network.units import checked_units

IRIS, SPECIES = load_iris(return_X_y=True)
AT_A_RADIUS = [stablib.robust_error, stablib.certified_error, stablib.certified_margins]
AT_A_RADIUS += [lambda *given, **threat: stablib.pgd(*given, step_size=0.1, steps=2, **threat)]


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_a_label_that_the_estimator_never_saw_is_no_position(method):
    model = getattr(LogisticRegression().fit(IRIS[SPECIES != 1], SPECIES[SPECIES != 1]), method)
    x, y = IRIS[:100:10], SPECIES[:100:10]
    for bound in AT_A_RADIUS:
        with pytest.raises(ValueError, match=r"y holds \[1\].*classes are \[0, 2\]"):
            bound(model, x, y, epsilon=0.01)
    found = stablib.measure_stability(model, x, y)
    assert found.samples["correct"].tolist() == (y == 0).tolist()
    assert found.accuracy == 0.5 and "accuracy 50.0%" in repr(found)


def test_a_summary_gives_the_accuracy_only_with_labels():
    x = torch.tensor([[1.0, 1], [2, 2]])
    assert "accuracy 0.0%" in repr(stablib.measure_stability(lin(), x, [1, 1]))
    assert "accuracy" not in repr(stablib.measure_stability(lin(), x))


def beyond_one(features):
    """Class 1 begins where the mean of the features is 1.02."""
    return nn.Sequential(
        nn.Flatten(), linear([[0] * features, [1 / features] * features], [1.02, 0])
    )


@pytest.mark.parametrize("bound", AT_A_RADIUS)
@pytest.mark.parametrize("shape", [(1,), (4,), (2, 2), (1, 1, 4), (8, 2, 2)])
def test_features_within_zero_and_one_are_asked_for_their_box(bound, shape):
    x = torch.full((2, *shape), 0.95)
    with pytest.raises(ValueError, match=r"box=\(0, 1\).*box=None"):
        bound(beyond_one(x[0].numel()), x, [0, 0], epsilon=0.1)


@pytest.mark.parametrize("bound", [stablib.robust_error, stablib.certified_error])
def test_only_images_get_a_box_unasked(bound):
    x, y = torch.tensor([[0.99], [0.95]]), [0, 0]
    assert bound(beyond_one(1), x, y, epsilon=0.1, box=None) == 1
    assert bound(beyond_one(1), x, y, epsilon=0.1, box=(0, 1)) == 0
    assert bound(beyond_one(1), x + 0.02, y, epsilon=0.1) == 1
    images = x.view(2, 1, 1, 1).repeat(1, 1, 2, 2)
    assert bound(beyond_one(4), images, y, epsilon=0.1) == 0
    assert bound(beyond_one(4), images, y, epsilon=0.1, box=None) == 1
    with pytest.raises(ValueError, match="outside the box"):
        bound(beyond_one(4), images + 0.02, y, epsilon=0.1)


@pytest.mark.parametrize("measure", [stablib.measure_stability, stablib.boundary_distance])
def test_a_result_says_which_box_it_used(measure):
    boxes = {"no box": None, "the box [-2, 2]": (-2, 2), "for each feature": ([-2, -3], [2, 3])}
    for words, box in boxes.items():
        found = measure(lin(), torch.ones(1, 2), box=box)
        assert words in repr(found) and np.array_equal(found.box, box)


@pytest.mark.parametrize("rows", [1, 2, 50])
@pytest.mark.parametrize("dollars", [1, 1e-2, 1e-5])
def test_mixed_units_are_asked_about(dollars, rows):
    age = np.linspace(25, 65, rows)
    table = pd.DataFrame({"salary": 2000 * dollars * age, "age": age})
    with pytest.raises(ValueError, match=r"scale='std'.*scale=1"):
        stablib.measure_stability(lin().double(), table)
    found = stablib.measure_stability(lin().double(), table, scale=1)
    assert found.lower == approx(table["salary"].mean())


@pytest.mark.parametrize("shape", [(3,), (300,), (400,), (5, 3)])
def test_mixed_units_are_seen_in_an_array_of_any_width(shape):
    x = torch.rand(30, *shape)
    x[..., 0] *= 30
    with pytest.raises(ValueError, match="scale='std'"):
        checked_units(None, x, None)


def test_pixels_and_features_of_one_unit_are_not_asked_about():
    digits = load_digits(as_frame=True).data
    assert checked_units(None, torch.tensor(digits.to_numpy()), list(digits)) is None
    for rows in (1, 2, 3, 4, 8, 16):
        for _ in range(10):
            sphere = nn.functional.normalize(torch.randn(rows, 32))
            assert checked_units(None, sphere, None) is None


@pytest.mark.parametrize(
    "front",
    [
        lambda _, x: torch.tanh(1e4 * (x - 0.5)),
        lambda _, x: x.detach().sin() + 0 * x,
        lambda _, x: (x - 0.95).relu(),
    ],
    ids=["saturated", "detached", "dead"],
)
def test_pgd_refuses_a_gradient_that_leads_nowhere(front):
    model, x = nn.Sequential(Forward(front), nn.Linear(4, 3)), torch.rand(20, 4)
    given, attack = (model, x, model(x).argmax(1)), {"epsilon": 0.3, "step_size": 0.1, "steps": 2}
    with pytest.raises(ValueError, match=r"0 or masked.*robust_error"):
        stablib.pgd(*given, box=(0, 1), **attack)
    assert stablib.pgd(*given, box=(0, 1), check_gradient=False, **attack).shape == x.shape


def test_scores_for_pairs_of_classes_are_refused():
    pairs = SVC(decision_function_shape="ovo")
    search = GridSearchCV(SVC(), {"decision_function_shape": ["ovo"]}, cv=2)
    for model in (pairs, make_pipeline(StandardScaler(), pairs), search):
        with pytest.raises(ValueError, match="pass its predict"):
            stablib.measure_stability(model.fit(IRIS, SPECIES).decision_function, IRIS[::30])
    scores = SVC().fit(IRIS, SPECIES).decision_function
    assert (
        stablib.measure_stability(scores, IRIS[::30], SPECIES[::30], max_queries=100).accuracy == 1
    )


@pytest.mark.parametrize("model", [relu_net((4, 3)), LogisticRegression().fit(IRIS / 9, SPECIES)])
def test_nullable_and_sparse_tables_are_measured(model):
    x, y = pd.DataFrame(IRIS[::30] / 9), pd.Series(SPECIES[::30])
    expected = stablib.measure_stability(model, x, y).samples
    forms = [(x.convert_dtypes(), y.convert_dtypes()), (sparse.csr_matrix(x), y)]
    for given in [*forms, (torch.tensor(x.to_numpy()).to_sparse(), y)]:
        found = stablib.measure_stability(model, *given).samples
        pd.testing.assert_frame_equal(found, expected, rtol=1e-4)
    x.iloc[2, 1] = None
    with pytest.raises(ValueError, match="row 2 of x holds NaN"):
        stablib.measure_stability(model, x.convert_dtypes())


def test_labels_in_another_order_are_asked_about():
    x, y = pd.DataFrame(IRIS[::30]), pd.Series(SPECIES[::30])
    with pytest.raises(ValueError, match=r"y\.loc\[x\.index\]"):
        stablib.certified_error(relu_net((4, 3)), x[::-1], y, epsilon=0.1)


def test_whole_numbers_that_pandas_made_nullable_are_measured():
    table = pd.DataFrame({"age": [20.0, 30.0]}).convert_dtypes()
    assert stablib.measure_stability(linear([[1], [0]]), table).lower == approx(25)


@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
def test_tokens_have_no_distance(dtype):
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 2))
    with pytest.raises(ValueError, match=r"no distance\. Measure after the embedding"):
        stablib.measure_stability(model, torch.randint(9, (5, 3)).to(dtype))


def test_no_decomposition_takes_more_matrices_than_a_gpu_does(monkeypatch):
    sizes, eigvalsh = [], torch.linalg.eigvalsh
    monkeypatch.setattr(
        torch.linalg, "eigvalsh", lambda m: sizes.append(m.shape[:-2].numel()) or eigvalsh(m)
    )
    tops = torch.arange(1.0, 5001).double()
    matrices = torch.diag_embed(torch.stack([tops, tops / 2], 1))
    assert spectral_norm(matrices.view(2, -1, 2, 2)) == approx(5000)
    assert torch.allclose(lanczos(matrices)[:, 0], tops)
    assert torch.allclose(ritz_value(lambda v: v @ matrices, matrices[:, :1] + 1, 2)[:, 0], tops)
    assert max(sizes) == 4096
