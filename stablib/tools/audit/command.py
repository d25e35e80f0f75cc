"""`stablib audit`: run notebook 7 on the user's files, and render it without its code."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from stablib.display.execution import execute, notebook_path
from stablib.display.page import write_page
from stablib.experiments.workers import choose_device, is_exclusive
from stablib.tools.audit.case import open_case
from stablib.tools.readers.options import read_options


def run_audit(out: Path, values: dict[str, Any]) -> Path:
    out = out.expanduser().resolve()
    # Bad input fails here, before an earlier report is touched.
    choose_device((options := read_options(values)).device)
    open_case(replace(options, device="cpu") if is_exclusive() else options)
    if any(out.glob("0[1-6]_*.ipynb")):
        raise ValueError(f"{out} holds the report of `stablib run`; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    folders = {"STABLIB_OUT": str(out)}
    execute(notebook_path("07"), out / "audit.ipynb", values, folders, out / "exports")
    notebook = nbformat.read(out / "audit.ipynb", as_version=4)
    write_page(out / "index.html", notebook, "Robustness audit", code=False)
    return out / "index.html"
