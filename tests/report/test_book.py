"""What a student is promised of the notebooks."""

import ast
import re

import nbformat
import pytest
from notebook_cells import profile, run_cells

from stablib.display.execution import NOTEBOOKS
from stablib.display.notebooks import our_metadata

PATHS = sorted(NOTEBOOKS.glob("*.ipynb"))


def cells_of(path):
    return nbformat.read(path, 4).cells


@pytest.mark.parametrize("path", PATHS[1:7], ids=lambda path: path.stem)
def test_a_chapter_opens_with_its_answer_and_ends_on_exercises(path):
    cells = cells_of(path)
    assert "conclusion" in cells[1].metadata.tags
    end = next(k for k, cell in enumerate(cells) if cell.source.startswith("## Exercises"))
    assert cells[end - 1].source.startswith("## Conclusion")
    answers = [cell for cell in cells[end:] if cell.cell_type == "code"]
    assert len(answers) in (3, 4)
    assert all(cell.metadata.tags == ["answer"] and cell.outputs for cell in answers)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_caption_says_what_is_shown_and_a_download_what_it_holds(path):
    titles = [own["title"] for own in our_metadata(nbformat.read(path, 4)) if "title" in own]
    assert not [title for title in titles if title.endswith("?")]
    code = "\n".join(cell.source for cell in cells_of(path) if cell.cell_type == "code")
    assert "deviation over seeds" not in code  # `lab.scale` says so, if there are several
    for call in ast.walk(ast.parse(code)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "plots.tabulate":
            assert len(call.args) == 3 or "name" in [k.arg for k in call.keywords], call.lineno


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_listed_symbol_is_one_that_its_notebook_uses(path):
    prose = [cell.source for cell in cells_of(path) if cell.cell_type == "markdown"]
    text = " ".join(cell.source for cell in cells_of(path)[:-1])
    formulas = " ".join(re.findall(r"\$+([^$]+)\$+", text))
    if prose[-1].startswith("## Symbols"):
        names = " ".join(row.split("|")[1] for row in prose[-1].splitlines()[4:])
        assert not [name for name in re.findall(r"\$(.+?)\$", names) if name not in formulas]


@pytest.mark.slow
def test_the_values_that_a_reader_changes_first_are_safe(tmp_path):
    values = profile("quick", "03") | {"rounds": 3, "toy_width": 64, "widths": [64], "seeds": [0]}
    names = run_cells("03", "all", out_dir=str(tmp_path), store_dir=str(tmp_path / "s"), **values)
    assert names["G"].shape == (64, 64) and len(names["table"]) == 1
    assert "seeds" not in names["lab"].scale(names["table"], averaged=True)
