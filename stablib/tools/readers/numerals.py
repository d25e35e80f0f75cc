"""Numbers as people write them in a table: with either decimal mark, and grouped in threes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
GROUPED = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"  # such as 12,345 with its separator filled in


def numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """Read text with this decimal mark. True is 1, False is 0, and any other word is NaN."""
    if decimal == ",":
        cells = cells.str.translate(str.maketrans(".,", ",."))
    values = np.array(pd.to_numeric(cells, errors="coerce"), dtype=float)
    if (is_odd := np.isnan(values)).any():
        odd = cells[is_odd].str.lower().str.replace("−", "-").replace({"true": "1", "false": "0"})
        separator = "[,'’ \xa0\u2009\u202f]"
        is_grouped = odd.str.fullmatch(GROUPED % separator + r"(\.\d*)?")
        odd = odd.mask(is_grouped, odd.str.replace(separator, "", regex=True))
        values[is_odd] = pd.to_numeric(odd, errors="coerce")
    return values


def numbers_in(path: Path, table: pd.DataFrame, decimal: str | None) -> tuple[np.ndarray, str]:
    """Read a table of text. Unless it is given, cells with only one reading decide the mark."""
    cells = pd.Series(table.to_numpy().ravel(), dtype=str)
    has_comma = cells.str.contains(",", regex=False).to_numpy()
    if decimal is None and (has_comma.any() or cells.str.contains(r"\.\d+\.").any()):
        fits = {mark: np.isfinite(numbers(cells, mark)) for mark in ".,"}
        marks = [mark for mark, other in (".,", ",.") if (fits[mark] & ~fits[other]).any()]
        if len(marks) > 1:
            raise ValueError(f"{path} mixes decimal points and commas; save it with one of them")
        if not marks and len(unsure := np.flatnonzero(has_comma & fits[","])):
            raise ValueError(
                f"line {table.index[unsure[0] // table.shape[1]]} of {path} has "
                f"{cells[unsure[0]]!r}, whose comma could mark decimals or thousands. Say which "
                "mark is the decimal one with --decimal , or --decimal ."
            )
        decimal = marks[0] if marks else None
    return numbers(cells, decimal or ".").reshape(table.shape), decimal or "."
