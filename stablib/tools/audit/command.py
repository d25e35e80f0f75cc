"""`stablib audit`: run notebook 7 on the user's files, and render it without its code."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat

from stablib.display.execution import NotebookFailed, execute, notebook_path
from stablib.display.page import write_page
from stablib.experiments.workers import choose_device, is_exclusive
from stablib.tools.audit.case import open_case
from stablib.tools.audit.folder import EXPORTS, NOTEBOOK, PAGE, SAMPLES, replacing
from stablib.tools.readers.options import read_options


def run_audit(out: Path, values: dict[str, Any]) -> Path:
    out, options = out.expanduser().resolve(), read_options(values)
    choose_device(options.device)
    # Bad input fails here, in a plain sentence, and not in a cell.
    case = open_case(replace(options, device="cpu") if is_exclusive() else options)
    with replacing(out, options, [PAGE, NOTEBOOK, SAMPLES, EXPORTS]) as draft:
        folders = {"STABLIB_OUT": str(draft)}
        try:
            execute(notebook_path("07"), draft / NOTEBOOK, values, folders, draft / EXPORTS)
        except NotebookFailed as failure:
            cause = str(failure).partition("The partial notebook")[0]  # which goes with the draft
            raise NotebookFailed(f"{cause}Nothing in {out} was changed.") from None
        notebook = nbformat.read(draft / NOTEBOOK, as_version=4)
        if case.has_estimator:
            notebook.cells = [
                c for c in notebook.cells if "networks" not in c.metadata.get("tags", ())
            ]
        write_page(draft / PAGE, notebook, "Robustness audit", code=False)
    return out / PAGE
