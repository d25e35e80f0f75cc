"""`compare`, as it is called from a notebook or a script."""

import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import stablib
from stablib import Variant
from stablib.cli import main
from stablib.tools.comparison.result import Comparison
from stablib.tools.readers.splits import own_data
from stablib.training.data import load_data
from stablib.training.loop import start_training
from stablib.training.runs import MLPRun, VariantRun, VGGRun

X = torch.randn(150, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
X[:, 0] += 2 * Y - 1
NUMBERS = ["lower", "upper", "test_accuracy", "co_stability", "log10_norm_product"]


def net(*middle):
    return lambda width, shape, classes: nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(shape), width), *middle, nn.Linear(width, classes)
    )


@pytest.fixture
def compare(tmp_path, capfd):
    def call(variants, data=(X, Y), **given):
        small = {"widths": [6], "seeds": [0, 1], "epochs": 8, "lr": 0.05, "points": 5}
        capfd.readouterr()
        result = stablib.compare(variants, data, store=tmp_path / "store", **small | given)
        call.trained = sorted(
            set(re.findall(r"\] (.*) width .*: training", capfd.readouterr().err))
        )
        return result

    return call


def test_equal_variants_differ_by_exactly_nothing(compare):
    state = torch.get_rng_state()
    result = compare({name: net(nn.ReLU(), nn.Dropout(0.2)) for name in ("a", "<b>")})
    a, b = (rows[NUMBERS].to_numpy() for _, rows in result.runs.groupby("variant"))
    assert (a == b).all() and (a[0] != a[1]).any() and torch.equal(state, torch.get_rng_state())
    (row,) = result.verdicts.itertuples()
    assert (row.difference, row.low, row.high, row.verdict) == (0, 0, 0, "inconclusive")
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()
    assert result.plot()._repr_mimebundle_()[0]["image/png"]
    x = result.jobs[0].data.test.x[:5]
    assert stablib.measure_stability(result.model("a", seed=1), x).upper == a[1, 1]


def test_an_edit_trains_only_its_own_variant_again(compare):
    def variants(slope=0.1, smoothing=0.1, revision=1):
        loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
        return {
            "base": Variant(net(nn.ReLU()), revision=revision),
            "leaky": net(nn.LeakyReLU(slope)),
            "loss": Variant(net(nn.ReLU()), loss),
        }

    for change, trained in (
        ({}, ["base", "leaky", "loss"]),
        ({}, []),
        ({"slope": 0.2}, ["leaky"]),
        ({"smoothing": 0.2}, ["loss"]),
        ({"revision": 2}, ["base"]),
    ):
        compare(variants(**change), seeds=0, method="eclipse")
        assert compare.trained == trained


SCRIPT = """import sys, torch, stablib
from torch import nn
class Scaled(nn.Module):
    def forward(self, z):
        return GAIN * z.relu()
GAIN = float(sys.argv[1])
def net(middle):
    return lambda w, shape, classes: nn.Sequential(nn.Linear(2, w), middle(), nn.Linear(w, classes))
x = torch.randn(40, 2, generator=torch.Generator().manual_seed(0))
result = stablib.compare({"base": net(nn.ReLU), "mine": net(Scaled)}, (x, x[:, 0] > 0), seeds=0,
    epochs=1, points=2, workers=2, measure=lambda model, data: model[0].weight.norm())
assert result.runs["lambda"].notna().all() and (result.runs["status"] == "done").all()
"""


@pytest.mark.slow
def test_a_script_with_two_workers_and_a_new_process(tmp_path, monkeypatch, capsys):
    (tmp_path / "study.py").write_text(SCRIPT)
    monkeypatch.setenv("STABLIB_STORE", str(tmp_path / "store"))
    for gain, expected in (("2", 2), ("3", 1)):
        command = [sys.executable, "study.py", gain]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert not done.returncode and done.stderr.count(": training") == expected, done.stderr
    assert main(["runs"]) == 0 and capsys.readouterr().out.count("mine width 64") == 2
    assert {path.suffix for path in tmp_path.glob("store/**/*.*")} == {".json", ".safetensors"}


def test_failures_are_reported_and_the_rest_go_on(compare):
    result = compare(
        {
            "base": net(nn.ReLU()),
            "raises": lambda width, shape, classes: 1 / 0,
            "diverges": Variant(net(nn.ReLU()), lambda scores, y: scores.sum() * math.nan),
            "idle": Variant(net(nn.ReLU()), lambda scores, y: 0 * scores.sum()),
            "one score": lambda width, shape, classes: nn.Linear(4, 1),
            "uncertified": net(nn.Hardswish()),
        },
        measure=lambda model, data: {"size": len(list(model.parameters()))},
    )
    notes = result.verdicts.set_index("variant")["note"]
    assert (result.verdicts["verdict"][:4] == "not tested").all()
    assert "failed" in notes["raises"] and "diverged" in notes["diverges"]
    assert "did not fit" in notes["idle"] and not result.verdicts["fair"][2]
    assert "not certified" in notes["uncertified"]
    assert "ZeroDivisionError" in repr(result) and "shape (2, 2)" in repr(result)
    assert result.runs.query("variant == 'base'")["size"].tolist() == [4, 4] and result.plot()


@pytest.mark.parametrize(
    ("lower", "upper", "accuracy", "verdict", "evidence"),
    [
        (0.9, 1.5, 0.9, "supported", "witnessed"),
        (1.2, 1.5, 0.9, "supported", "proven"),
        (0.1, 0.3, 0.9, "contradicted", "proven"),
        (0.5, 1.0, 0.9, "inconclusive", ""),
        (1.2, 1.5, 0.8, "trade-off", "proven"),
        (0.4, 0.6, 0.99, "trade-off", "witnessed"),
        (1.2, 1.5, 0.99, "supported", "proven"),
        (0.4, 0.6, 0.8, "contradicted", "witnessed"),
        (0.5, 1.0, 0.8, "inconclusive", ""),
    ],
)
def test_the_rules(lower, upper, accuracy, verdict, evidence):
    shared = {"width": 8, "fitted": True, "train_accuracy": 1, "status": "done", "remarks": ""}
    rows = [
        {"variant": name, "seed": seed, "lower": low + noise, "upper": high + noise, **shared}
        | {"test_accuracy": share}
        for name, low, high, share in (("a", 0.5, 1.0, 0.9), ("b", lower, upper, accuracy))
        for seed in range(3)
        for noise in [0.01 * (seed - 1) * (name == "b")]
    ]
    (row,) = Comparison(pd.DataFrame(rows), 0.02, "").verdicts.itertuples()
    assert (row.verdict, row.evidence, row.fair) == (verdict, evidence, accuracy == 0.9)
    assert (f"test accuracy {100 * (accuracy - 0.9):+.1f} points" in row.note) != row.fair
    assert row.high - row.low == pytest.approx(2 * 4.3027 * 0.01 / 3**0.5, rel=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        MLPRun(dataset="mnist5k", depth=3, width=8, sharpness="sam", rho=0.05),
        VGGRun(dataset="mnist5k", width=1 / 32, epsilon=0.1, step_size=0.05, attack_steps=1),
    ],
    ids=str,
)
def test_the_papers_recipes_are_variants(run, compare, tmp_path):
    run, data = replace(run, epochs=2, batch_size=10), load_data("mnist5k", tmp_path, 20, 32)
    data = replace(data, test=data.test.head(10))
    list((trainer := start_training(run, data)).epochs())
    parts = [(split.x, split.y) for split in data.splits.values()]
    setting = {"epochs": 2, "batch_size": 10, "points": 1, "method": "spectral"}
    model = compare({"paper": run.recipe}, parts, widths=run.width, seeds=0, **setting).model(
        "paper"
    )
    assert all(map(torch.equal, model.parameters(), trainer.model.parameters()))


def test_a_variant_resumes_to_the_same_weights():
    class Counting(torch.optim.SGD):
        def step(self):
            state = self.state[self.param_groups[1]["params"][0]]
            state["steps"] = state.get("steps", 0) + 1
            self.param_groups[1]["params"][0].grad /= state["steps"]
            super().step()

    variant = Variant(
        net(nn.Dropout(0.3), nn.Hardswish()),
        optimiser=lambda m: Counting([{"params": [p]} for p in m.parameters()], 0.1, 0.9),
        schedule=lambda epoch, epochs: 1 - epoch / epochs,
        epsilon=0.1,
    )
    setting = {"width": 5, "epochs": 4, "batch_size": 32, "lr": 0.1}
    run = VariantRun(name="", variant=variant, code="", dataset="", **setting)
    whole, first, second = (start_training(run, own_data((X, Y), {}, [])) for _ in range(3))
    list(whole.epochs())
    list(zip(range(2), first.epochs(), strict=False))
    second.restore(first.state(), first.history)
    list(second.epochs())
    assert all(map(torch.equal, whole.model.parameters(), second.model.parameters()))


def test_every_form_of_data_gives_the_same_split(tmp_path):
    clean = own_data((X, Y), {}, notes := [])
    assert (len(clean.train), len(clean.test)) == (120, 30) and "20% of each class" in notes[0]
    np.savez(tmp_path / "d.npz", x=X, y=Y + 1)
    table = pd.DataFrame(X.double().numpy(), columns=list("abcd")).assign(
        kind=np.array(["p", "q"])[Y]
    )
    table.to_csv(tmp_path / "d.csv", index=False)
    for form in (TensorDataset(X, Y), (X.numpy(), Y.tolist()), *tmp_path.glob("d.*")):
        data = own_data(form, {}, [])
        assert [s.fingerprint for s in data.splits.values()] == [
            s.fingerprint for s in clean.splits.values()
        ]


def test_a_given_test_part_is_kept(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X[:100], y_train=Y[:100], x_test=X[100:], y_test=Y[100:])
    for form in (tmp_path / "d.npz", [TensorDataset(X[:100], Y[:100]), (X[100:], Y[100:])]):
        data = own_data(form, {}, [])
        assert torch.equal(data.train.x, X[:100]) and len(data.test) == 50
    for i, name in enumerate(["train/a", "train/a", "train/b", "test/b"]):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (5, 5), 200).save(tmp_path / "images" / name / f"{i}.png")
    data = own_data(tmp_path / "images", {}, [])
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 0, 1], [1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"variants": {"a": nn.Linear(4, 2)}}, "function that builds"),
        ({"variants": [net()]}, "must be a dict"),
        ({"data": (X, X[:, 0])}, "classifiers"),
        ({"data": (X, Y[:9])}, "one label for each row"),
        ({"data": X}, "must be a name"),
        ({"data": "absent.npz"}, "not a file"),
        ({"widths": []}, "list of numbers"),
        ({"epochs": 0}, "at least 1"),
        ({"box": (0, 1)}, "outside the box"),
        ({"epsilon": -1}, "at least 0"),
        ({"effort": "most"}, "effort must be"),
        ({"scale": [1, 2]}, "fit a sample"),
        ({"worker": 2}, "no keyword 'worker'"),
    ],
)
def test_mistakes_are_named_before_any_training(compare, given, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(**{"variants": {"a": net()}} | given)
    assert not (tmp_path / "store").exists()


def test_the_readme_example(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    np.savez("my_data.npz", x=X, y=Y)
    exec(example, names := {})
    assert len(example.strip().splitlines()) <= 10 and len(names["result"].verdicts) == 1
