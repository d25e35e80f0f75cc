"""Numbers as people write them in a table: with either decimal mark, and grouped in threes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
TRUTHS = ("false", "true")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
_PADDING = " \t\n\xa0\u200b"  # with the no-break and zero-width spaces
# By the decimal mark: what may stand between thousands, and a whole cell that is a number.
_GROUPING = {".": "[,'’ \xa0\u2009\u202f]", ",": "[.'’ \xa0\u2009\u202f]"}
_WRITTEN = {
    mark: rf"^[-+−]?((\d+|[1-9]\d{{0,2}}({between}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][-+]?\d+)?$"
    for mark, between in _GROUPING.items()
}


def is_value(cell: str) -> bool:
    """Say whether it is a number in any spelling, a truth, or the sign of a missing value."""
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in MISSING or cell.lower() in TRUTHS


def numbers_in(
    path: Path, table: pd.DataFrame, decimal: str | None, has_points: bool, notes: list[str]
) -> np.ndarray:
    """Return the cells as numbers, and NaN for words and gaps. Typed cells keep their values."""
    x = np.empty(table.shape)
    is_typed = np.array([kind.kind in "buif" for kind in table.dtypes], bool)
    x[:, is_typed] = table.loc[:, is_typed].to_numpy(float, na_value=np.nan)
    rest = table.loc[:, ~is_typed].to_numpy(object)
    codes, cells = pd.factorize(rest.ravel())  # each spelling is read once
    codes = codes.reshape(rest.shape)
    is_text = np.fromiter((isinstance(cell, str) for cell in cells), bool, len(cells))
    text = compute.utf8_trim(pa.array(np.where(is_text, cells, ""), pa.string()), _PADDING)
    fits = {m: np.array(compute.match_substring_regex(text, p)) for m, p in _WRITTEN.items()}

    def example(among: np.ndarray) -> str:
        row = (codes == among.argmax()).any(1).argmax()
        return f"line {table.index[row]} of {path} has {cells[among.argmax()]!r}"

    if decimal is None:  # cells with only one reading decide
        only_point, only_comma = fits["."] & ~fits[","], fits[","] & ~fits["."]
        if only_point.any() and only_comma.any():
            raise ValueError(
                f"{example(only_point)}, and {example(only_comma)}. Save it with one decimal mark, "
                "or leave a column out with --ignore-columns."
            )
        marked = np.array(compute.match_substring_regex(text, "," if has_points else "[.,]"))
        if not (only_point | only_comma).any() and (unsure := marked & fits["."]).any():
            raise ValueError(
                f"{example(unsure)}, whose mark could stand for decimals or for thousands. Say "
                "which is the decimal one with --decimal , or --decimal ."
            )
        decimal = "," if only_comma.any() else "."
    if decimal == ",":
        notes.append("Commas in numbers were read as decimal marks.")
    plain = compute.replace_substring_regex(text.filter(fits[decimal]), _GROUPING[decimal], "")
    for old, new in (("−", "-"), ("+", ""), (",", ".")):
        plain = compute.replace_substring(plain, old, new)
    values = np.array(compute.index_in(compute.ascii_lower(text), pa.array(TRUTHS)), float)
    values[fits[decimal]], values[~is_text] = plain.cast(pa.float64()), cells[~is_text]
    x[:, ~is_typed] = values[codes]
    return x
