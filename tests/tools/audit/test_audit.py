import hashlib
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import browser, lin
from pytest import approx

from stablib.cli import main
from stablib.tools.audit.case import open_case
from stablib.tools.audit.findings import examine, write_samples
from stablib.tools.audit.origin import command
from stablib.tools.audit.outcomes import UNTRIED
from stablib.tools.audit.summary import answer, proven, witnessed
from stablib.tools.readers.options import Options, read_options

NAMES = ["=1+1", "<script>$\\x$"]


def as_a_reader_sees(out):
    """Check the page on a phone. Returns its first line, and all its text."""
    with browser() as opened:
        page = opened.new_page(viewport={"width": 390, "height": 800}, java_script_enabled=False)
        page.goto((out / "index.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        boxes = [cell.bounding_box() for cell in page.locator("td").all()]
        assert len(boxes) > 20 and all(box["x"] + box["width"] <= 390 for box in boxes)
        links = page.locator("a:not([href^='#'], [href^='http'])").all()
        files = {unquote(link.get_attribute("href")) for link in links}
        assert "samples.csv" in files and all((out / name).is_file() for name in files)
        assert not any(Path(name).name.startswith("table") for name in files)
        first, text = page.locator("h1 >> xpath=following::blockquote[1]"), page.inner_text("main")
        assert first.bounding_box()["y"] < 250 and "isoperimetric" not in text
        assert not re.search(r"\b(inf|nan|certified (lower|error)|witnessed)\b", text)
        return first.inner_text(), text


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my net.py").write_text(
        "from torch import nn\n"
        "def line(): return nn.Linear(2, 2, bias=False)\n"
        "def odd(): return nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Linear(8, 2))\n"
    )
    x = np.random.default_rng(0).normal(size=(20, 2))
    np.savez("données.npz", x=x, y=x[:, 0] < 0)
    return x


@pytest.mark.slow
def test_a_comparison_from_the_command_line(files, tmp_path):
    torch.save(lin().state_dict(), "good.pt")
    torch.save(lin(-1).state_dict(), "<b>$^$.pt")
    inputs = ["--model", "my net.py:line", "--weights", "good.pt", "<b>$^$.pt", "--data"]
    flags = ["--train-data", "train.npz", "--classes", *NAMES, "--epsilon", "1/2"]
    out = tmp_path / "mon audit"
    np.savez("train.npz", x=2 * files, y=files[:, 0] < 0)
    assert main(["audit", *inputs, "données.npz", *flags, "--out", "mon audit"]) == 0
    page = (out / "index.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert 'data-label="undecided"' in page
    assert page.count("near chance") == 1 and "robust gap" in page and "import" not in page
    samples = pd.read_csv("mon audit/samples.csv").query("model == 'good.pt'")
    assert samples["correct"].all() and set(samples["label_name"]) == {"'=1+1", NAMES[1]}
    assert samples["lower"].tolist() == approx(np.abs(files[:, 0]))
    assert samples["upper"].tolist() == approx(np.abs(files[:, 0]), rel=1e-3)
    is_near = np.abs(files[:, 0]) < 0.5
    assert samples["outcome"].tolist() == np.where(is_near, "attacked", "proven").tolist()
    assert (out / "exports" / "margins.csv").is_file()

    first, text = as_a_reader_sees(out)
    broken, safe = is_near.sum(), 20 - is_near.sum()
    assert first == (
        f"good.pt, within ε = 0.5 in ℓ∞ and with no box: an attack broke {broken} of 20 samples. "
        f"{safe} are proven safe, so robust accuracy is {5 * safe}%."
    )
    assert "cannot be compared" in text and all(
        f"{column}" in text for column in samples.columns[:8]
    )
    assert hashlib.sha256(Path("good.pt").read_bytes()).hexdigest() in text
    assert re.search(r"Lipschitz bound, eclipse\s+1\s", text) and torch.__version__[:4] in text

    assert main(["audit", *inputs, "absent.npz", "--out", "mon audit"]) == 1
    assert (out / "index.html").read_text() == page


@pytest.mark.slow
def test_the_page_of_a_table_in_l2_with_a_class_of_one(files, tmp_path):
    labels = ["the_commonest_kind_of_customer_by_far"] * 19 + ["the_rarest"]
    pd.DataFrame(files, columns=["u", "v"]).assign(label=labels).to_csv("t.csv", index=False)
    torch.save(lin().state_dict(), name := "a_checkpoint_with_a_very_long_name_epoch_0099.pt")
    flags = ["--weights", name, "--data", "t.csv", "--norm", "l2", "--epsilon", "0.3"]
    assert main(["audit", "--model", "my net.py:line", *flags, "--out", "o"]) == 0
    first, text = as_a_reader_sees(tmp_path / "o")
    assert (
        "in ℓ2 and with no box: an attack" in first
        and "more are misclassified as they are" in first
    )
    assert "so they can be compared" in text
    assert re.search(r"the_rarest\s+([\d.]+\s+){4}none\s+none", text)


def test_the_command_on_the_page_repeats_the_audit(monkeypatch):
    asked = {"model": "my net.py:line", "data": "-d.csv", "weights": ["a b.pt", "$x.pt"]}
    asked |= {"box": [-1e-7, 2], "epsilon": "8/255", "scale": ["a b=2", "c=0"], "header": False}
    options, seen = read_options(asked | {"no_labels": True, "store_dir": "s"}), []
    monkeypatch.setattr("stablib.tools.audit.command.run_audit", lambda _, v: seen.append(v))
    assert main(shlex.split(command(options))[1:]) == 0 and read_options(seen[0]) == options


def test_samples_that_there_was_no_time_to_prove_are_counted(files, monkeypatch):
    monkeypatch.setattr("stablib.tools.audit.findings._RADIUS_WORK", {"default": 1})
    torch.save(lin().state_dict(), "good.pt")
    given = {"model": "my net.py:line", "weights": "good.pt", "data": "données.npz"}
    case = open_case(read_options(given | {"epsilon": 0.5}))
    findings, far = examine(case, case.subjects[0]), np.abs(files[:, 0])
    untried = ((far > 0.5) & (far < 0.5 * 2**0.5)).sum() - 1  # the l2 radius proves the others
    assert untried > 0 and f"counts {untried} samples" in " ".join(proven(case, findings))
    low, high = 5 * ((far > 0.5).sum() - untried), 5 * (far > 0.5).sum()
    assert answer(case, findings).endswith(f"lies between {low}% and {high}%.")


def test_what_cannot_be_computed_is_explained(files):
    case = open_case(
        Options(model="my net.py:odd", data="données.npz", no_labels=True, device="cpu")
    )
    findings = examine(case, case.subjects[0])
    assert findings.stability.lower == 0 < findings.stability.upper and not findings.bounds
    assert all(
        cause in " ".join(findings.missing) for cause in ("LayerNorm", "no labels", "--train-data")
    )


@pytest.mark.slow
def test_masked_gradients_are_doubted_and_a_table_gets_no_pixel_radius(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return {'logits': 100 * (x.round().sum(1) - 60.5).sigmoid()}\n"
    )
    x = 30 + 5 * np.random.default_rng(0).normal(size=(20, 2)).astype("float32")
    np.savez(tmp_path / "data.npz", x=x, y=(x.round().sum(1) > 60.5).astype(int))
    given = {"model": f"{tmp_path}/net.py:Net", "data": f"{tmp_path}/data.npz"}
    with pytest.raises(ValueError, match="--threshold"):
        open_case(read_options(given))
    case = open_case(read_options(given | {"threshold": 50, "epsilon": 2}))
    assert "robust error may be too low" in examine(case, case.subjects[0]).doubts[-1]
    out = tmp_path / "o{x}"
    flags = [f"--{name}={value}" for name, value in given.items()] + ["--no-labels"]
    assert main(["audit", *flags, "--threshold", "50", "--out", str(out)]) == 0
    page = (out / "index.html").read_text()
    assert "the gradient is masked by" in page and "how much nearer high effort came" in page
    assert "No attack was run" in page and "robust test error" not in page
    first, text = as_a_reader_sees(out)
    assert first.startswith("On 20 samples, Net has a mean ℓ2 distance") and "No radius" in first
    assert "the data has no labels" in text


def test_units_by_column_name_and_a_limit_in_seconds(files):
    table = pd.DataFrame(files * [1000, 1], columns=["salary", "age"]).assign(label=files[:, 0] < 0)
    table.astype({"label": int}).to_csv("people.csv", index=False)
    torch.save(lin().state_dict(), "good.pt")
    given = {"model": "my net.py:line", "weights": "good.pt", "data": "people.csv", "epsilon": 1}

    def audited(**flags):
        case = open_case(read_options(given | flags))
        return case, examine(case, case.subjects[0])

    with pytest.raises(ValueError, match=r"'salary' spreads .* --scale std"):
        audited()
    assert audited(scale=1)[1].stability.lower == approx(1000 * np.abs(files[:, 0]).mean())
    case, findings = audited(scale=["age=0", "salary=500"], seconds=20)
    assert findings.stability.samples["lower"].tolist() == approx(2 * np.abs(files[:, 0]))
    expected = np.where(np.abs(files[:, 0]) < 0.5, "attacked", "proven")
    assert findings.outcomes.tolist() == expected.tolist() and not findings.doubts
    assert "salary (100%)" in " ".join(witnessed(case, findings))
    assert audited(scale="std")[0].units.tolist() == approx(table.std()[:2].tolist())
    assert audited(scale=["1000"])[1].stability.lower == approx(np.abs(files[:, 0]).mean())
    with pytest.raises(ValueError, match="no unit for"):
        audited(scale="age=1")


def test_samples_that_the_deadline_left_are_not_called_undecided(files, monkeypatch):
    Path("deep.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))\n"
    )
    given = {"model": "deep.py:net", "data": "données.npz", "no_labels": True, "epsilon": 0.3}
    case = open_case(read_options(given))
    assert UNTRIED not in set(examine(case, case.subjects[0]).outcomes)
    monkeypatch.setattr("stablib.tools.audit.findings._LEAST_SECONDS", 1e-9)
    case = open_case(read_options(given | {"seconds": 1e-9}))
    hurried = examine(case, case.subjects[0])
    assert UNTRIED in set(hurried.outcomes) and "undecided" not in set(hurried.outcomes)
    assert any(doubt.startswith("the robust error may be too low") for doubt in hurried.doubts)


def test_the_gaps_leave_out_samples_that_were_trained_on(files):
    torch.save(lin().state_dict(), "good.pt")
    y = (files[:, 0] < 0) ^ (np.arange(20) >= 17)
    np.savez("test.npz", x=files, y=y)
    given = {"model": "my net.py:line", "weights": "good.pt", "data": "test.npz"}
    for count, gap in ((5, approx(100 * 3 / 15)), (17, None)):
        np.savez("train.npz", x=files[:count], y=y[:count])
        case = open_case(read_options(given | {"train_data": "train.npz"}))
        assert examine(case, case.subjects[0]).numbers["errors"].get("clean gap") == gap


def test_the_notebook_by_itself_keeps_a_table_that_is_not_its_own(files):
    case = open_case(
        Options(model="my net.py:line", data="données.npz", no_labels=True, out_dir=".")
    )
    found = [examine(case, case.subjects[0])]
    for _ in range(2):
        write_samples(case, found)
    Path("samples.csv").write_text("mine")
    with pytest.raises(ValueError, match="did not write"):
        write_samples(case, found)
    assert Path("samples.csv").read_text() == "mine"
