"""What an audit does to its folder. A stand-in writes the notebook's files."""

from pathlib import Path

import nbformat
import pytest

from stablib.cli import main
from stablib.display.execution import NotebookFailed


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (here := tmp_path / "work").mkdir()
    monkeypatch.chdir(here)
    Path("net.py").write_text("from torch import nn\ndef line(): return nn.Linear(2, 2)\n")
    Path("data.csv").write_text("a,b,label\n1.5,2.5,0\n2.5,1.5,1\n")
    return here


@pytest.fixture
def audit(monkeypatch):
    def run(out, text="1,2", data="data.csv", failure=None):
        def execute(source, target, parameters, environment, files):
            files.mkdir()
            for path in (Path(environment["STABLIB_OUT"], "samples.csv"), files / f"{text}.csv"):
                path.write_text(f"a,b,label\n{text},0\n")
            if failure:
                raise failure
            nbformat.write(nbformat.v4.new_notebook(), target)

        monkeypatch.setattr("stablib.tools.audit.command.execute", execute)
        return main(["audit", "--model", "net.py:line", "--data", data, "--out", out])

    return run


def contents():
    files = (path for path in Path("..").rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ["index.html", "samples.csv", "audit.ipynb", "exports/a.csv"])
def test_a_users_file_is_never_replaced(audit, name, capsys):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    before = contents()
    assert audit(".") == 1 and contents() == before and name in capsys.readouterr().err


def test_neither_is_an_input_nor_a_report_that_was_edited(audit, capsys):
    assert audit("out") == 0
    before = contents()
    assert audit("out", data="out/samples.csv") == 1 and contents() == before
    assert "its input" in capsys.readouterr().err
    Path("out/index.html").write_text("with my remarks")
    assert audit("out") == 1 and Path("out/index.html").read_text() == "with my remarks"


@pytest.mark.parametrize("out", [".", "new/out"])
def test_a_second_audit_replaces_the_first_and_nothing_else(audit, out):
    assert audit(out) == 0
    Path(out, "notes.txt").write_text("mine")
    assert audit(out, "3,4") == 0 and Path(out, "notes.txt").read_text() == "mine"
    assert "3,4" in Path(out, "samples.csv").read_text() and Path(out, "index.html").is_file()
    assert [path.name for path in Path(out, "exports").iterdir()] == ["3,4.csv"]
    assert not list(Path("..").rglob(".audit-*"))


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), NotebookFailed("The partial notebook is x; it resumes")]
)
def test_the_old_report_outlasts_a_stop(audit, failure, capsys):
    assert audit("out") == 0
    before = contents()
    assert audit("out", "3,4", failure=failure) != 0 and contents() == before
    assert "resumes" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["samples.csv", "3,4.csv"])
def test_a_swap_that_fails_midway_is_undone(audit, name, monkeypatch):
    assert audit("out") == 0
    before, move = contents(), Path.replace

    def locked(source, target):
        if source.name == name:  # as Windows has it while a spreadsheet shows the file
            raise PermissionError(source)
        return move(source, target)

    monkeypatch.setattr(Path, "replace", locked)
    assert audit("out", "3,4") == 1 and contents() == before
