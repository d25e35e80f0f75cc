"""Figures and tables as files, for those who want them in a paper of their own."""

import io
import itertools
import os
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from stablib.engine.files import write_atomically

FOLDER = "STABLIB_EXPORTS"  # `stablib run` and `stablib audit` set it for each notebook
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = r"[-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?"


def slug(text: str) -> str:
    """Turn text into an anchor or a file name."""
    return "-".join(re.findall(r"[a-z0-9]+", text.lower().replace("'", "")))[:80] or "untitled"


def free_path(stem: str, suffix: str) -> Path | None:
    """Where this notebook's next file goes; None if nobody asked for files."""
    if not (folder := os.environ.get(FOLDER)):
        return None
    names = (f"{stem}-{k}" if k > 1 else stem for k in itertools.count(1))
    return next(path for name in names if not (path := Path(folder, name + suffix)).exists())


def write_pdf(path: Path, figure: Figure) -> None:
    """Save it with fonts that publishers accept, and no date, so a redraw changes no byte."""
    content = io.BytesIO()
    with plt.rc_context({"pdf.fonttype": 42}):
        figure.savefig(content, format="pdf", dpi=200, metadata={"CreationDate": None})
    write_atomically(path, content.getvalue())


def write_csv(path: Path, table: pd.DataFrame) -> None:
    text = table.map(_inert).to_csv(index=False, header=[_inert(str(c)) for c in table.columns])
    write_atomically(path, text.encode(errors="replace"))


def _inert(cell: object) -> object:
    """A spreadsheet would run some text as a formula; an apostrophe keeps it text."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula and not re.fullmatch(_NUMBER, str(cell)) else cell
