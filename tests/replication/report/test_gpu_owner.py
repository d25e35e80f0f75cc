"""What the owner of a GPU runs first, as far as that can be tried without one."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from IPython.utils.text import DollarFormatter

from stablib.cli import _parser, main
from stablib.replication.lab.session import Lab, open_lab
from stablib.replication.report import checkup
from stablib.replication.report.pages import write_report
from stablib.replication.report.runner import plan
from stablib.training import data

ROOT = Path(__file__).parents[3]


@pytest.fixture
def trained(monkeypatch):
    """The runs that would be trained, with CIFAR-100 out of reach."""
    runs, download = [], data._download
    monkeypatch.setattr(Lab, "perform", lambda _, jobs: runs.extend(job.run for job in jobs))
    monkeypatch.setattr(data, "_download", lambda n, *rest: download({"cifar10": n}[n], *rest))
    return runs


def readmes_values():
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    plain, by_papermill, hosted = (
        re.search(pattern, text, re.M)[1]
        for pattern in (r"^stablib (run 05.*)", r"^papermill \S+ \S+ (.*)", r"&& stablib (run.*)")
    )
    assert shlex.split(DollarFormatter().format(hosted)) == shlex.split(plain)
    options, words = vars(_parser().parse_args(shlex.split(plain))), shlex.split(by_papermill)
    values = dict(options["parameters"]) | {k: options[k] for k in ("profile", "out_dir", "only")}
    assert dict(zip(words[1::3], words[2::3], strict=True)) == values | {"only": options["only"][0]}
    return values


@pytest.mark.slow
def test_the_readmes_command_trains_the_full_pair_and_its_rows_merge(
    reference, trained, tmp_path, monkeypatch
):
    out = shutil.copytree(ROOT / "reports" / "cpu", tmp_path / "report")
    values = readmes_values() | {"out_dir": str(out), "store_dir": str(tmp_path / "store")}
    values |= {"float64": None, "device": "cpu"}
    assert [lab.notebook for lab in plan(["05"], values)] == ["05"]
    published = pd.read_csv(out / "tables" / "vgg_runs.csv").query("status == 'done'")
    before = published.query("seed < 3")
    open_lab("05", values)[0].results()
    recipes = {(run.width, run.n, run.epochs, run.attack_steps, run.step_size) for run in trained}
    assert recipes == {(1, 10_000, 200, 0, 0), (1, 10_000, 200, 20, 2 / 255)} and len(trained) == 6

    (kept,) = (out / "tables").glob("grid-*/vgg_runs.csv")
    assert set(published["result"]) <= set(pd.read_csv(kept)["result"])

    # Had they been trained, with the published pair's results, they would decide the claim.
    table = pd.read_csv(path := out / "tables" / "vgg_runs.csv")
    assert table.query("status == 'done'")["result"].tolist() == before["result"].tolist()
    is_new, measured = table["width"] == 1, before.loc[:, "clean_train_error":].columns
    table.loc[is_new, [*measured, "status"]] = before[[*measured, "status"]].to_numpy()
    table.to_csv(path, index=False)
    page = write_report(out).read_text()
    claims = pd.read_csv(out / "claims.csv").query("table == 'vgg_runs' and role == 'primary'")
    assert claims["verdict"].iloc[0] == "supported" and "The tables have changed" in page
    assert "at 1× width; seeds 3/4/5; 20 steps of PGD" in page


def test_one_part_loads_only_its_own_data(reference, trained, tmp_path, monkeypatch):
    cuts, cut = [], data.prepared
    monkeypatch.setattr(data, "prepared", lambda d, n, *rest: cuts.append(n) or cut(d, 20, *rest))
    values = {"profile": "paper", "only": "headline", "device": "cpu", "float64": None}
    lab = open_lab("05", values | {"out_dir": str(tmp_path), "store_dir": str(tmp_path)})[0]
    monkeypatch.setattr("stablib.experiments.jobs._shared_data", data.load_data)
    with pytest.raises(RuntimeError, match="no run gave a result"):
        lab.results()
    assert len(trained) == 6 and set(cuts) == {50_000}
    assert pd.read_csv(tmp_path / "tables" / "vgg_runs.csv")["run"].nunique() == 240


@pytest.mark.slow
def test_the_check_passes_and_times_every_part(capsys, monkeypatch):
    monkeypatch.setattr("stablib.replication.report.listings._step_seconds", lambda *_: 0.0036)
    assert main(["check", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert report.count("\nok ") == 5 and "torch 2." in report and "Device cpu" in report
    # Six runs of 200 epochs, each with 3,125 of the steps that were timed, and their measurement.
    assert 3.75 < float(re.search(r"headline +6 +(\S+)", report)[1]) < 2 * 3.75


def test_the_check_reports_a_wrong_number_and_an_error(capsys, monkeypatch):
    true = checkup.measure_stability
    monkeypatch.setattr(checkup, "measure_stability", lambda model, x: true(model, 1.05 * x))
    monkeypatch.setattr(checkup, "start_training", lambda *_: 1 / 0)
    assert main(["check", "--device", "cpu"]) == 1
    said = capsys.readouterr()
    assert "FAILED  a distance and a certificate" in said.out and "ZeroDivisionError" in said.out
    assert "4 checks failed" in said.err
