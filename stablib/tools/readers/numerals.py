"""Numbers as people write them in a table: with either decimal mark, and grouped in threes."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
GROUPED = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"  # such as 12,345 with its separator filled in
_SEPARATOR = r"[.,'’\s]"


def number(cell: str, decimal: str) -> float:
    """Read a cell with this decimal mark. It is NaN if it is no number."""
    if cell.isdecimal():
        return float(cell)
    whole, mark, rest = cell.replace("−", "-").partition(decimal)
    if re.fullmatch(GROUPED % _SEPARATOR, whole):
        whole = re.sub(_SEPARATOR, "", whole)
    if "." in whole or "_" in cell:  # Python would read these, and wrongly
        return math.nan
    try:
        return float(f"{whole}.{rest}" if mark else whole)
    except ValueError:
        return math.nan


def decimal_mark(path: Path, cells: Iterable[tuple[int, str]]) -> str:
    """Decide it by the cells that can be read in only one way. Each comes with its line number."""
    marks, unsure = set(), None
    for line, cell in cells:
        if not ("," in cell or "." in cell) or not NUMBER.fullmatch(cell.replace("−", "-")):
            continue
        readable = [mark for mark in ".," if math.isfinite(number(cell, mark))]
        if len(readable) == 1:
            marks.add(readable[0])
        elif readable and "," in cell and not unsure:
            unsure = line, cell
    if len(marks) > 1:
        raise ValueError(f"{path} mixes decimal points and commas; save it with one of them")
    if unsure and not marks:
        raise ValueError(
            f"line {unsure[0]} of {path} has {unsure[1]!r}, whose comma could mark decimals or "
            "thousands. Say which mark is the decimal one with --decimal , or --decimal ."
        )
    return marks.pop() if marks else "."
