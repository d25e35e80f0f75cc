"""The notebooks as users run them: under `stablib run`, bare papermill and nbval."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from output_check import differences, pinned, table_differences

from stablib.cli import main
from stablib.display.execution import NOTEBOOKS, notebook_path
from stablib.display.notebooks import markdown_to_html
from stablib.report import runner

ROOT = Path(__file__).parents[2]
TOYS_ONLY = ("01", "10")  # nbval runs all that they do


def own_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    metadata = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    return str(path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_rehearsal_trains_every_sweep_and_draws_no_conclusion(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # ipykernel would stop copying progress to the cell
    out, store = tmp_path / "résultats 1", tmp_path / "store"
    folders = [
        "--out",
        str(out),
        "--store",
        str(store),
        "--device",
        "cpu",
        "--data-dir",
        str(tmp_path),
    ]
    steps = [p.stem for p in sorted(NOTEBOOKS.glob("profiles/quick/*")) if p.stem not in TOYS_ONLY]
    assert main(["run", *steps, "--profile", "quick", *folders]) == 0
    assert capfd.readouterr().err.count("4x64 mnist5k seed 0: training") == 1
    expected = sorted(ROOT.glob("tests/quick_tables/*.csv"))
    assert [path.name for path in sorted(out.glob("tables/*.csv"))] == [
        path.name for path in expected
    ]
    for path in expected:
        assert not table_differences(pinned(path), pinned(out / "tables" / path.name)), path.name
    assert set(pd.read_csv(out / "claims.csv")["verdict"]) == {"not tested"}
    for page in map(Path.read_text, out.glob("*.html")):
        assert 'id="conclusion"' not in page and "as paper A says" not in page
        assert "[stablib]" not in page and str(tmp_path) not in page and "Warning:" not in page

    def figures():
        return re.findall(
            r'"image/png": "(.*)"', (out / "04_stability_estimation.ipynb").read_text()
        )

    before, tables = figures(), contents(out / "tables")
    (mine := out / "exports" / "04" / "mine.pdf").write_text("mine")
    shutil.rmtree(store)
    assert main(["run", "04", "--redraw", *folders]) == 0 and not store.exists()
    assert before and figures() == before and contents(out / "tables") == tables
    assert len(list(mine.parent.glob("*.pdf"))) == len(before) + 1 and mine.exists()
    assert "06_weight_decay.html" in (out / "index.html").read_text()


@pytest.mark.slow
def test_a_copy_with_another_rule_is_rendered_without_the_conclusion(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STABLIB_OUT", raising=False)
    notebook = nbformat.read(notebook_path("06"), 4)
    start, end = (
        next(k for k, cell in enumerate(notebook.cells) if heading in cell.source)
        for heading in ("## A puzzle", "## The experiment")
    )
    del notebook.cells[start:end]
    notebook.cells = [cell for cell in notebook.cells if "answer" not in cell.metadata.tags]
    text = nbformat.writes(notebook)
    assert text.count("< 0.1") == 1
    Path("my_copy.ipynb").write_text(text.replace("< 0.1", "< 0.3"))
    assert main(["run", "my_copy.ipynb", "--data-dir", "none"]) == 0
    page = (out := Path("reports/my_copy")).joinpath("my_copy.html").read_text()
    assert page.count('.pdf">PDF') == len(list(out.glob("exports/my_copy/*.pdf"))) == 2
    assert 'id="conclusion"' not in page and "18 runs read from the published tables" in page
    assert pd.read_csv(out / "claims.csv").query("role == 'primary'")["ours"].item() > 5


@pytest.mark.slow
def test_a_failing_cell_is_named_and_the_old_report_stays_whole(tmp_path, capfd):
    out = tmp_path / "out"
    (out / "settings").mkdir(parents=True)
    for step in ("00", "mine"):
        (out / "settings" / f"{step}.json").write_text("{}")
    own_notebook(out / "mine.ipynb", "1")
    (out / "index.html").write_text("This report was made by stablib.")
    before = contents(out)
    broken = own_notebook(tmp_path / "mine.ipynb", "print('so far')", "ratio = 1 / 0", "print(3)")
    assert main(["run", broken, "--out", str(out)]) == 1
    said = capfd.readouterr().err
    assert re.search(r"cell \[2\], which begins `ratio = 1 / 0`:\nZeroDivisionError", said)
    after, partial = contents(out), out / "mine.failed.ipynb"
    assert str(partial) in said and b"so far" in after.pop(partial) and after == before


def test_an_interrupt_leaves_no_draft(tmp_path, monkeypatch):
    def interrupted(source, target, *_):
        target.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "execute", interrupted)
    assert main(["run", "01", "--out", str(tmp_path)]) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["settings"]


@pytest.mark.parametrize("is_report", [False, True])
@pytest.mark.parametrize("name", ["index.html", "mine.html", "mine.ipynb"])
def test_no_file_of_the_users_is_replaced(name, is_report, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    if is_report:
        (out / "settings").mkdir()
        (out / "settings" / "01.json").write_text("{}")
    own_notebook(out / name, "1")
    before = contents(out)
    source = own_notebook(tmp_path / "mine.ipynb", "2")
    for notebook in {source, str(out / name) if name == "mine.ipynb" else source}:
        assert main(["run", notebook, "--out", str(out)]) == 1
        assert "choose another --out" in capsys.readouterr().err and contents(out) == before


def test_no_default_folder_is_the_published_one(monkeypatch):
    monkeypatch.delenv("STABLIB_OUT", raising=False)
    folders = [runner.plan(["01"], {}, profile).out.name for profile in ("cpu", "quick", "paper")]
    assert folders == ["local", "quick", "paper"]


@pytest.mark.slow
def test_bare_papermill_rejects_an_unknown_parameter(tmp_path):
    command = [
        sys.executable,
        "-m",
        "papermill",
        notebook_path("03"),
        "out.ipynb",
        "-p",
        "epohcs",
        "1",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "Did you mean 'epochs'" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.ipynb"]


@pytest.mark.slow
def test_nbval_fails_on_a_trained_number_that_is_three_per_cent_off(tmp_path):
    notebook = nbformat.read(notebook_path("04"), 4)
    last = next(
        i for i, cell in enumerate(notebook.cells) if "S(f) ≤ 0." in str(cell.get("outputs"))
    )
    del notebook.cells[last + 1 :]
    true = re.search(r"S\(f\) ≤ (0\.\d+)", str(notebook.cells[-1].outputs))[1]
    tampered = f"{1.03 * float(true):.4f}"
    (tmp_path / "01.ipynb").write_text(nbformat.writes(notebook).replace(true, tampered))
    for name in ("conftest.py", "pyproject.toml", "tests/output_check.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--nbval", "01.ipynb"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert f"Expected {tampered} within" in result.stdout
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


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/quick_tables/*.csv")), ids=lambda p: p.stem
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


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_all_mathematics_renders(path):
    prose = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"]
    page = "".join(map(markdown_to_html, prose))
    assert "\\" not in page and "$" not in page  # an unknown macro would be passed through


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("[0-9]*.ipynb")), ids=lambda path: path.stem)
def test_no_experiment_or_claim_is_folded_away(path):
    for cell in nbformat.read(path, 4).cells:
        assert "folded" not in cell.metadata.get("tags", []) or not re.search(
            r"lab\.(measure|claim)\(", cell.source
        )


def test_the_readme_example(capsys):
    example, _ = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert len(example.strip().splitlines()) == 5 and "S(f) in [" in capsys.readouterr().out
    assert 0 < names["result"].lower <= names["result"].upper
