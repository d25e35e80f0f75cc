"""The notebooks as users run them: under `stablib run`, bare papermill and nbval."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from output_check import differences

from stablib.cli import main
from stablib.report import runner
from stablib.report.pages import markdown_to_html

ROOT = Path(__file__).parents[2]
TINY = [
    "-p",
    "widths",
    "[8, 8]",
    "-p",
    "depths",
    "2",
    "-p",
    "epochs",
    "1",
    "-p",
    "seeds",
    "0",
    "-p",
    "lr",
    "1e-3",
    "-p",
    "sam",
    "false",
]


def test_run_rerun_and_redraw(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # ipykernel would stop copying progress to the cell
    out, store = tmp_path / "résultats 1", tmp_path / "store"
    folders = ["--out", str(out), "--store", str(store), "--device", "cpu"]
    assert main(["run", "03", *TINY, *folders]) == 0
    assert "MLP 2x8 mnist5k seed 0: training" in capfd.readouterr().err
    page = (out / "03_mlp_training.html").read_text()
    assert (
        "0 of 1 runs reached the target" in page
        and "[stablib]" not in page
        and str(tmp_path) not in page
    )
    assert not re.search(
        r"<script|(src|href)=\"(https?:)?//", page + (out / "index.html").read_text()
    )

    small = ["-p", "points", "5", "-p", "local_points", "2", "-p", "protocol_points", "2"]
    assert main(["run", "04", *TINY, *small, *folders]) == 0
    assert ": training" not in capfd.readouterr().err
    assert set(pd.read_csv(out / "claims.csv")["verdict"]) == {"inconclusive"}

    before = (out / "04_stability_estimation.ipynb").read_text()
    shutil.rmtree(store)
    assert main(["run", "04", "--redraw", *folders]) == 0 and not store.exists()
    figures = [
        re.findall(r'"image/png": "(.*)"', text)
        for text in (before, (out / "04_stability_estimation.ipynb").read_text())
    ]
    assert figures[0] and figures[0] == figures[1]


def test_a_failing_cell_is_named_and_the_partial_notebook_kept(tmp_path, monkeypatch, capfd):
    cells = [
        nbformat.v4.new_code_cell(source)
        for source in ("print('so far')", "ratio = 1 / 0", "print('never')")
    ]
    metadata = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "01_broken.ipynb"
    )
    monkeypatch.setattr(runner, "notebook_path", lambda step: tmp_path / "01_broken.ipynb")
    assert main(["run", "01", "--out", f"{tmp_path}/out"]) == 1
    assert re.search(
        r"cell \[3\], which begins `ratio = 1 / 0`:\nZeroDivisionError", capfd.readouterr().err
    )
    assert "so far" in (tmp_path / "out" / "01_broken.ipynb").read_text()
    assert "did not run to its end" in (tmp_path / "out" / "index.html").read_text()


def test_bare_papermill_rejects_an_unknown_parameter(tmp_path):
    command = [
        sys.executable,
        "-m",
        "papermill",
        runner.notebook_path("03"),
        "out.ipynb",
        "-p",
        "epohcs",
        "1",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "Did you mean 'epochs'" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.ipynb"]


def test_nbval_fails_on_a_tampered_number(tmp_path):
    notebook = nbformat.read(runner.notebook_path("01"), 4)
    last = next(i for i, cell in enumerate(notebook.cells) if "0.07979" in str(cell.get("outputs")))
    del notebook.cells[last + 1 :]
    (tmp_path / "01.ipynb").write_text(nbformat.writes(notebook).replace("0.07979", "0.07982"))
    for name in ("conftest.py", "pyproject.toml", "tests/output_check.py", "tests/tolerances.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--nbval", "01.ipynb"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "Expected 0.07982 within 1e-05, got 0.07979" in result.stdout
    assert re.search(r"1 failed, \d+ passed", result.stdout)


def test_the_comparison_of_outputs():
    assert not differences("S = 0.50,  n = 10", "S =  0.51, n = 10")
    assert not differences("gap -1.0 of 12.0", "gap +1.5 of 12.1", {"0.0": 2.5})
    for changed in (
        "S = 0.52, n = 10",
        "S = 0.50, n = 11",
        "T = 0.50, n = 10",
        "S = nan, n = 10",
        "S = -0.50, n = 10",
    ):
        assert differences("S = 0.50, n = 10", changed)
    assert differences("VGG-11", "VGG-13", {"00": 9})


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_all_mathematics_renders(path):
    prose = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"]
    page = "".join(map(markdown_to_html, prose))
    assert "\\" not in page and "$" not in page  # an unknown macro would be passed through


def test_the_readme_example(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert len(example.strip().splitlines()) == 5 and "S(f) in [" in capsys.readouterr().out
    assert 0 < names["result"].lower <= names["result"].upper
