import numpy as np
import pandas as pd
import pytest
import torch
from helpers import lin
from pytest import approx

from stablib.cli import main
from stablib.tools.audit.case import open_case
from stablib.tools.audit.findings import examine
from stablib.tools.audit.summary import witnessed
from stablib.tools.readers.options import Options, read_options

NAMES = ["=1+1", "<script>$\\x$"]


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
    inputs = [
        "--model",
        "my net.py:line",
        "--weights",
        "good.pt",
        "<b>$^$.pt",
        "--data",
        "données.npz",
    ]
    assert (
        main(
            [
                "audit",
                *inputs,
                "--train-data",
                "données.npz",
                "--classes",
                *NAMES,
                "--epsilon",
                "1/2",
                "--out",
                "mon audit",
            ]
        )
        == 0
    )
    page = (tmp_path / "mon audit" / "index.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert page.count("near chance") == 1 and "robust gap" in page and "import" not in page
    samples = pd.read_csv("mon audit/samples.csv").query("model == 'good.pt'")
    assert samples["correct"].all() and set(samples["label_name"]) == {"'=1+1", NAMES[1]}
    assert samples["lower"].tolist() == approx(np.abs(files[:, 0]))
    assert samples["upper"].tolist() == approx(np.abs(files[:, 0]), rel=1e-3)

    assert main(["audit", *inputs[:-1], "absent.npz", "--out", "mon audit"]) == 1
    assert (tmp_path / "mon audit" / "index.html").read_text() == page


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
    flags = [f"--{name}={value}" for name, value in given.items()]
    assert main(["audit", *flags, "--threshold", "50", "--out", str(out)]) == 0
    page = (out / "index.html").read_text()
    assert "the gradient is masked by" in page and "how much nearer high effort came" in page
    assert "No attack was run" in page and "robust test error" not in page


def test_units_by_column_name_and_a_limit_in_seconds(files):
    table = pd.DataFrame(files * [1000, 1], columns=["salary", "age"]).assign(label=files[:, 0] < 0)
    table.astype({"label": int}).to_csv("people.csv", index=False)
    torch.save(lin().state_dict(), "good.pt")
    given = {"model": "my net.py:line", "weights": "good.pt", "data": "people.csv", "epsilon": 1}

    def audited(**flags):
        case = open_case(read_options(given | flags))
        return case, examine(case, case.subjects[0])

    assert "--scale std" in audited()[1].doubts[0]
    case, findings = audited(scale=["age=0", "salary=500"], seconds=60)
    assert findings.stability.samples["lower"].tolist() == approx(2 * np.abs(files[:, 0]))
    assert findings.attacked.percent == approx(100 * (np.abs(files[:, 0]) < 0.5).mean())
    assert findings.certified.percent == approx(findings.attacked.percent) and not findings.doubts
    assert "salary (100%)" in " ".join(witnessed(case, findings))
    assert audited(scale="std")[0].units.tolist() == approx(table.std()[:2].tolist())
    assert audited(scale=["1000"])[1].stability.lower == approx(np.abs(files[:, 0]).mean())
    with pytest.raises(ValueError, match="no unit for"):
        audited(scale="age=1")
