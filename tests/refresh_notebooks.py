"""Rewrite the committed outputs and tables: `python tests/refresh_notebooks.py [NN ...]`."""

import shutil
import sys
import tempfile
from pathlib import Path

from output_check import pinned

from stablib.display.execution import execute, notebook_path
from stablib.engine.files import read_json
from stablib.replication.report.runner import CHAIN

with tempfile.TemporaryDirectory() as scratch:
    folders = {"STABLIB_STORE": f"{scratch}/store", "STABLIB_OUT": scratch, "STABLIB_DEVICE": "cpu"}
    for step in sys.argv[1:] or (*CHAIN, "07", "08"):
        execute(notebook_path(step), Path(scratch, "done.ipynb"), {}, folders)
        shutil.copy(Path(scratch, "done.ipynb"), notebook_path(step))
        shutil.rmtree(folder := Path(__file__).parent / "quick_tables" / step, ignore_errors=True)
        for name in (read_json(Path(scratch, "settings", f"{step}.json")) or {}).get("tables", ()):
            folder.mkdir(parents=True, exist_ok=True)
            table = pinned(Path(scratch, "tables", f"{name}.csv"))
            table.to_csv(folder / f"{name}.csv", index=False, float_format="%.6g")
