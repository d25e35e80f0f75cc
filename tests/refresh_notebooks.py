"""Rewrite the committed outputs: `python tests/refresh_notebooks.py [NN ...]`."""

import shutil
import sys
import tempfile
from pathlib import Path

from stablib.report.runner import CHAIN, execute, notebook_path

with tempfile.TemporaryDirectory() as scratch:
    folders = {"STABLIB_STORE": f"{scratch}/store", "STABLIB_OUT": scratch, "STABLIB_DEVICE": "cpu"}
    for step in sys.argv[1:] or (*CHAIN, "07"):
        execute(notebook_path(step), Path(scratch, "done.ipynb"), {}, folders)
        shutil.copy(Path(scratch, "done.ipynb"), notebook_path(step))
