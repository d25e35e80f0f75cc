"""Rewrite what is committed of the notebooks: `python tests/refresh_notebooks.py [NN ...]`.

That is their outputs, the published pages, and the tables of the rehearsal.
"""

import base64
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from output_check import pinned

from stablib.display.execution import NOTEBOOKS, execute, notebook_path
from stablib.lab import PUBLISHED
from stablib.report import runner

APART = ["07", "08"]
steps = [step for step in sys.argv[1:] if step not in (*APART, "quick")]
with tempfile.TemporaryDirectory() as scratch:
    # With no store and no data, as a new reader has them.
    os.environ.update(STABLIB_STORE=f"{scratch}/store", STABLIB_DATA=scratch, STABLIB_DEVICE="cpu")
    if steps or not sys.argv[1:]:
        values = {"out_dir": str(PUBLISHED)} | ({"redraw": True} if steps == ["benchmark"] else {})
        runner.run(runner.plan(steps, values))
        runner.run(
            runner.Plan({}, {}, PUBLISHED, is_whole=True)
        )  # now its claims are the published
        for path in PUBLISHED.glob("*.ipynb"):
            notebook = nbformat.read(path, 4)
            notebook.cells = [
                c for c in notebook.cells if "injected-parameters" not in c.metadata.tags
            ]
            nbformat.write(notebook, NOTEBOOKS / path.name)
            path.unlink()
        outputs = (
            o for c in nbformat.read(notebook_path("00"), 4).cells for o in c.get("outputs", [])
        )
        image = next(
            output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})
        )
        (PUBLISHED / "findings.png").write_bytes(base64.b64decode(image))
    for step in set(APART) & set(sys.argv[1:] or APART):
        execute(notebook_path(step), Path(scratch, "done.ipynb"), {}, {"STABLIB_OUT": scratch})
        shutil.copy(Path(scratch, "done.ipynb"), notebook_path(step))
    if "quick" in (sys.argv[1:] or ["quick"]):
        runner.run(runner.plan([], {"out_dir": f"{scratch}/quick"}, "quick"))
        shutil.rmtree(folder := Path(__file__).parent / "quick_tables")
        folder.mkdir()
        for path in Path(scratch).glob("quick/tables/*.csv"):
            pinned(path).to_csv(folder / path.name, index=False, float_format="%.6g")
