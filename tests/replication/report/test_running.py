"""The notebooks as users run them: under `stablib run`, bare papermill and nbval."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from output_check import NUMBER, differences, pinned, table_differences, visible

from stablib.cli import main
from stablib.display.notebooks import markdown_to_html
from stablib.replication.report import runner
from stablib.replication.study import paper_b
from stablib.replication.study.profiles import default_grid

ROOT = Path(__file__).parents[3]
TINY = shlex.split("-p widths '[8, 8]' -p depths 2 -p epochs 1 -p seeds 0 -p lr 1e-3 -p sam false")


@pytest.mark.slow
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
        r"<script|(src|<link[^>]* href)=\"(https?:)?//", page + (out / "index.html").read_text()
    )

    small = ["-p", "points", "5", "-p", "local_points", "2", "-p", "protocol_points", "2"]
    assert main(["run", "04", *TINY, *small, *folders]) == 0
    assert ": training" not in capfd.readouterr().err
    assert set(pd.read_csv(out / "claims.csv")["verdict"]) == {"not tested"}

    before = (out / "04_stability_estimation.ipynb").read_text()
    shutil.rmtree(store)
    assert main(["run", "04", "--redraw", *folders]) == 0 and not store.exists()
    figures = [
        re.findall(r'"image/png": "(.*)"', text)
        for text in (before, (out / "04_stability_estimation.ipynb").read_text())
    ]
    assert figures[0] and figures[0] == figures[1]
    assert len(list(out.glob("exports/04/*.pdf"))) == len(figures[1])  # none left from before


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_nbval_fails_on_a_tampered_number(tmp_path):
    notebook = nbformat.read(runner.notebook_path("01"), 4)
    last = next(i for i, cell in enumerate(notebook.cells) if "0.07979" in str(cell.get("outputs")))
    del notebook.cells[last + 1 :]
    (tmp_path / "01.ipynb").write_text(nbformat.writes(notebook).replace("0.07979", "0.07982"))
    for name in ("conftest.py", "pyproject.toml", "tests/output_check.py"):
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
    assert not differences("S = 0.500,  n = 10", "S =  0.501, n = 10")
    for changed in (
        "S = 0.51, n = 10",
        "S = 0.50, n = 11",
        "T = 0.50, n = 10",
        "S = nan, n = 10",
        "S = -0.50, n = 10",
    ):
        assert differences("S = 0.50, n = 10", changed)
    assert differences("VGG-11", "VGG-13")


@pytest.mark.parametrize("step", runner.CHAIN)
def test_a_trained_number_is_printed_finely_enough_to_show_two_per_cent(step):
    grid = str(default_grid(step.replace("09", "06"), "quick"))  # notebook 9 shows 6's decays
    for cell in nbformat.read(runner.notebook_path(step), 4).cells:
        if "trained" in cell.metadata.get("tags", []):
            for number in NUMBER.findall(visible(cell.outputs)):
                digits = re.sub(r"e.*|\D", "", number).lstrip("0")
                is_given = number in grid or number in inspect.getsource(paper_b)
                assert "." not in number or len(digits) not in (1, 2) or is_given, cell.source


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/quick_tables/*/*.csv")), ids=lambda p: p.stem
)
def test_a_result_behind_a_figure_fails_if_it_is_two_per_cent_off(path):
    table = pinned(path)
    assert not table_differences(table, table.copy())
    for column, values in table.select_dtypes("float").items():
        nonzero = values[values.abs().between(1e-6, 1e300)]
        if len(nonzero):
            changed = table.copy()
            changed.loc[nonzero.abs().idxmin(), column] *= 1.02
            assert table_differences(table, changed), column


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_all_mathematics_renders(path):
    prose = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"]
    page = "".join(map(markdown_to_html, prose))
    assert "\\" not in page and "$" not in page  # an unknown macro would be passed through


def test_the_readme_example(capsys):
    example, _ = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert len(example.strip().splitlines()) == 5 and "S(f) in [" in capsys.readouterr().out
    assert 0 < names["result"].lower <= names["result"].upper
