"""`compare` runs the experiment that it was given, and asks before training where that is open."""

import importlib
import math
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stablib
from stablib import Variant
from stablib.tools.comparison.result import Comparison
from stablib.training.loop import start_training

Y = torch.arange(60) % 2
X = (torch.rand(60, 4, generator=torch.Generator().manual_seed(0)) + Y[:, None]) / 2
IMAGES = X.view(60, 1, 2, 2)
MY_NET = """from torch import nn
class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))
"""


def line(width, shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, classes))


@pytest.fixture
def compare(tmp_path):
    small = {"seeds": 0, "epochs": 2, "points": 3, "effort": "low", "store": tmp_path / "store"}
    return lambda variants, data=(X, Y), **given: stablib.compare(variants, data, **small | given)


@pytest.fixture
def my_net(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(MY_NET)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("my_net")
    del sys.modules["my_net"]


@pytest.mark.parametrize("by_name", [False, True])
def test_an_edit_to_an_imported_model_trains_again(compare, my_net, tmp_path, by_name):
    variants = {"net": lambda width, shape, classes: my_net.Net(width)}
    if by_name:
        variants["net"] = lambda width, *_: importlib.import_module("my_net").Net(width)
    before = compare(variants)
    assert compare(variants).runs.equals(before.runs)
    (tmp_path / "my_net.py").write_text(MY_NET.replace("ReLU", "Sigmoid"))
    importlib.reload(my_net)
    after = compare(variants)
    assert after.runs["run"][0] != before.runs["run"][0]
    assert isinstance(after.model("net")[1], nn.Sigmoid)
    with pytest.raises(ValueError, match="has changed since these weights were trained"):
        before.model("net")


@pytest.mark.slow
def test_workers_train_no_other_code_than_the_sessions(compare, my_net, tmp_path):
    (tmp_path / "my_net.py").write_text(MY_NET.replace("ReLU", "Sigmoid"))
    runs = compare({"net": lambda w, *_: my_net.Net(w), "line": line}, workers=2).runs
    assert "my_net on disk is not what" in runs["problem"][0] and runs["problem"][1] == ""


def test_a_hook_that_notes_activations_is_no_edit(compare):
    def hooked(*sizes):
        (model := line(*sizes)).register_forward_hook(lambda m, x, z: noted.update(scores=z))
        return model

    noted = {}
    result = compare({"hooked": hooked})
    assert result.model("hooked")(X).equal(result.model("hooked")(X))


@pytest.mark.parametrize(
    ("variant", "data", "given", "question"),
    [
        (line, (X, Y), {"epsilon": 0.1}, r"box=\(0, 1\) if"),
        (Variant(line, epsilon=0.1), (X, Y), {}, r"box=\(0, 1\) if"),
        (Variant(line, epsilon=0.1), [(X + 1, Y), (X, Y)], {"box": (0, 1)}, "outside the box"),
        (line, (X * torch.tensor([1, 1, 1, 20]), Y), {}, "scale='std'"),
    ],
)
def test_questions_come_before_any_training(compare, tmp_path, variant, data, given, question):
    with pytest.raises(ValueError, match=question):
        compare({"a": variant}, data, **given)
    assert not (tmp_path / "store").exists()


def test_no_question_comes_after_training(compare):
    test = X[:20] * torch.tensor([1, 1, 1, 0.01])
    assert compare({"a": line}, [(X, Y), (test, Y[:20])], points=20).runs["problem"][0] == ""


def test_the_attack_in_training_keeps_to_the_box_that_the_result_names(compare):
    def attacked(x, **given):
        result = compare({"a": Variant(line, epsilon=0.5)}, (x, Y), **given)
        (job,) = result.jobs
        points = start_training(job.run, job.data)._attacked(x, Y, torch.Generator())
        return job.entry.key, float(points.max()), result.scale.split("attacks in training ")[1]

    boxes = ({}, {"box": (0, 1)}, {"box": None}, {"box": (0, np.full((1, 2, 2), 1.25))})
    keys, tops, words = zip(*(attacked(IMAGES, **given) for given in boxes), strict=True)
    assert keys[0] == keys[1] and len(set(keys)) == 3
    assert tops[:2] == (1, 1) and tops[2] > tops[3] == 1.25
    assert words[0].startswith("in the box [0, 1]") and words[2].startswith("with no box")
    assert attacked(2 * IMAGES - 1)[2].startswith("with no box")


def test_images_get_their_box_at_a_radius_only(compare):
    def far(width, shape, classes):  # class 1 begins outside the box
        model = line(width, shape, classes)
        model[1].weight.data = torch.tensor([[0.0] * 4, [1, 0, 0, 0]])
        model[1].bias.data = torch.tensor([1.5, 0])
        return model

    setting = {"data": (IMAGES, Y), "epsilon": 2, "lr": 1e-9, "points": 12}
    boxed, free = compare({"a": far}, **setting), compare({"a": far}, box=None, **setting)
    assert (boxed.runs["certified_error"][0], free.runs["robust_error"][0]) == (0.5, 1)
    assert boxed.runs["upper"][0] == free.runs["upper"][0] < math.inf
    assert "l2 with no box, and attacked within 2 in linf in the box [0, 1]" in boxed.scale


def test_a_loader_brings_its_batch_size(compare):
    loader = DataLoader(TensorDataset(X, Y), 16, shuffle=True)
    results = compare({"a": line}, [loader, (X / 2, Y)]), compare({"a": line}, loader, batch_size=8)
    assert [result.jobs[0].run.batch_size for result in results] == [16, 8]


def test_the_first_of_a_measures_rows_does_not_stand_for_all(compare):
    runs = compare({"a": line}, measure=lambda model, data: [{"k": 1}, {"k": 2}]).runs
    assert "k" not in runs and "returned 2 rows" in runs["problem"][0]


def test_the_seeds_that_finished_do_not_stand_for_all():
    runs = pd.DataFrame({"variant": [*"aaabbb"], "seed": [0, 1, 2] * 2, "width": 8, "fitted": True})
    runs = runs.assign(status="done", remarks="", train_accuracy=1)
    runs["lower"] = runs["upper"] = runs["test_accuracy"] = [0.5, 0.5, 0.5, 0.7, 0.8, math.nan]
    result = Comparison(runs, 0.02, "")
    assert result.verdicts[["difference", "low", "accuracy_difference"]].isna().all(axis=None)
    assert result.differences.set_index("measure").loc["upper", "difference":].isna().all()
    heights = [bar.get_height() for bar in result.plot().axes[0].patches]
    assert np.isnan(heights).tolist() == [False, True]


@pytest.mark.parametrize(
    "header", [["age", "sex", "chol", "outcome"], ["survived", "class", "age", "fare"]]
)
def test_two_columns_that_could_be_the_label(compare, tmp_path, header):
    label, rows = next(name for name in header if name in ("outcome", "survived")), np.arange(60)
    values = {"sex": np.array(["M", "F"])[rows // 2 % 2], "class": 1 + rows % 3, label: Y.numpy()}
    table = pd.DataFrame({name: values.get(name, X.numpy()[:, k]) for k, name in enumerate(header)})
    table.to_csv(path := tmp_path / "d.csv", index=False)
    with pytest.raises(ValueError, match=r"reading=\{'label_column': ..., 'ignore_columns'"):
        compare({"a": line}, path)
    reading = {"label_column": label, "ignore_columns": [header[1]]}
    (job,) = compare({"a": lambda *_: nn.Linear(2, 2)}, path, reading=reading).jobs
    assert label not in job.data.columns and job.problem() is None


COUNTERS = {"No": range(1, 61), "patient_id": np.arange(60) // 4, "sample_id": np.arange(1.0, 61)}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_column_that_counts_the_rows_is_no_feature(compare, tmp_path, name):
    table = pd.DataFrame({name: COUNTERS[name], **dict(zip("abcd", X.numpy().T, strict=True))})
    table.assign(label=np.sort(Y.numpy())).to_csv(path := tmp_path / "d.csv", index=False)
    with pytest.raises(ValueError, match=rf"x.drop\(columns=\['{name}'\]"):
        compare({"a": line}, (table, Y), scale="std")
    reading = {}
    if name == "patient_id":  # it might be a feature
        with pytest.raises(ValueError, match=r"reading=\{'ignore_columns'"):
            compare({"a": line}, path, scale="std")
        reading = {"ignore_columns": [name]}
    assert compare({"a": line}, path, reading=reading).jobs[0].data.columns == tuple("abcd")
