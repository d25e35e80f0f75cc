"""The cells of a table file, and which of its lines are titles, column names and samples."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from pyarrow import parquet

from stablib.tools.readers.numerals import is_value
from stablib.tools.readers.options import Options, check_size, first_few

LABEL_NAMES = {"label", "labels", "target", "digit", "y", "class", "category"}
_SEPARATORS = "\t;|, "  # in a tie the first wins, since numbers may hold commas and spaces
_HEAD = 200  # lines that decide the separator and the header
_FAR = 3  # times a column's own range: a first line this far from it is hardly a sample
_SPARSE = 8  # times as many cells as the file holds: such a table comes of a stray cell
# Bytes of memory for each byte of text, each byte of a workbook's XML, and each typed value.
_TEXT_GROWTH, _XML_GROWTH, _VALUE_BYTES = 48, 4, 32
_SMALLER = "Save fewer rows, or an .npz."

_Rows = dict[int, list[Any]]  # by line number


def read_cells(path: Path, options: Options, notes: list[str]) -> tuple[pd.DataFrame, bool]:
    """Return the samples by line number, and whether this kind of file has decimal points.

    Unnamed columns are numbered from 1.
    """
    kind, separator = path.suffix.lower(), None
    try:
        if kind == ".parquet":
            return _parquet(path), True
        if kind == ".xlsx":
            rows = _only_table(path, options, notes)
        else:
            rows, separator = _text_rows(path, options.encoding)
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    return _table(path, rows, options.header, notes), separator == ","


def _parquet(path: Path) -> pd.DataFrame:
    sizes = parquet.read_metadata(path)
    check_size(_VALUE_BYTES * sizes.num_rows * sizes.num_columns, "it", _SMALLER)
    table = pd.read_parquet(path).rename(columns=str)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].astype(str).where(table[name].notna(), "")
    return table.set_axis(range(2, len(table) + 2))  # as if the names were line 1


def _only_table(path: Path, options: Options, notes: list[str]) -> _Rows:
    with zipfile.ZipFile(path) as archive:
        check_size(_XML_GROWTH * sum(part.file_size for part in archive.infolist()), "it", _SMALLER)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = [book[name] for name in options.keys] or book.worksheets
        rows = {sheet.title: dict(_sheet_rows(sheet)) for sheet in sheets}
    tables = [name for name in rows if _numeric_columns(_head(rows[name]))]
    if len(tables) > 1:  # a page of notes may hold a column of versions or page numbers
        tables = [n for n in tables if len(_numeric_columns(_head(rows[n]))) > 1] or tables
    if len(tables := tables or list(rows)) > 1:
        raise ValueError(
            f"the samples could be on any of the sheets {tables}; name one with --keys"
        )
    notes.append(f"{path.name} was read from the sheet {tables[0]!r}; --keys sets this.")
    return rows[tables[0]]


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # or every row would be padded to the widest
    for line, row in enumerate(sheet.values, 1):
        cells = [c if isinstance(c, int | float) else str(c or "").strip() for c in row]
        if any(cell != "" for cell in cells):
            yield line, cells


def _text_rows(path: Path, encoding: str | None) -> tuple[_Rows, str]:
    check_size(_TEXT_GROWTH * path.stat().st_size, "it", _SMALLER)
    try:
        text = path.read_text(encoding or "utf-8-sig")
    except (UnicodeError, LookupError):
        raise ValueError(
            f"it is not in {encoding or 'UTF-8'}. Name its encoding with --encoding, such as "
            "cp1252, cp1250 or utf-16, or save it as UTF-8."
        ) from None
    text = re.sub(r"(?m)^# (?![-+.\d])", "", text)  # numpy.savetxt begins its header so

    def agreeing_lines(separator: str) -> int:
        try:
            widths = Counter(len(row) for _, row in islice(_split(text[: 2**20], separator), _HEAD))
        except csv.Error:  # a long line, left in one piece
            return 0
        return max((count for width, count in widths.items() if width > 1), default=0)

    separator = max(_SEPARATORS, key=agreeing_lines)
    return dict(_split(text, separator)), separator


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))


def _table(path: Path, rows: _Rows, header: bool | None, notes: list[str]) -> pd.DataFrame:
    head = _head(rows)
    if not (numeric := _numeric_columns(head)):
        raise ValueError(f"{path} has no rows of numbers; it needs one sample on each line")
    first, has_header = _first_line(path, head, numeric, header)
    names = rows.pop(first) if has_header else None
    repeated = names if names and _is_worded(head[first], numeric) else None
    if left_out := [line for line, cells in rows.items() if line < first or cells == repeated]:
        shown = [f"line {n} ({' '.join(map(str, rows.pop(n))).strip()[:40]})" for n in left_out]
        notes.append(
            f"{len(left_out)} title lines or repeated headers of {path.name} were left out: "
            f"{first_few(shown, 5)}."
        )
    if not rows:
        raise ValueError(f"{path} has no rows below its header; it needs one sample on each line")
    return _framed(path, rows, None if names is None else [str(name).strip() for name in names])


def _framed(path: Path, rows: _Rows, names: list[str] | None) -> pd.DataFrame:
    """Give the lines one length, without letting a stray cell far to the right set it."""
    held = sum(map(len, rows.values()))
    for cells in rows.values():
        while cells[-1] == "":
            cells.pop()
    widest = max(rows, key=lambda line: len(rows[line]))
    labels = names or [""] * len(rows[widest])
    width = max([len(rows[widest]), *(k + 1 for k, name in enumerate(labels) if name)])
    if width > len(labels) or width * len(rows) > _SPARSE * held:
        where = f"line {widest}" if width == len(rows[widest]) else "the header"
        raise ValueError(
            f"{where} of {path} has {width} cells, which is more than other lines have. Remove "
            "the stray cells, or name every column."
        )
    for cells in rows.values():
        cells += [""] * (width - len(cells))
    table = pd.DataFrame(list(rows.values()), index=np.fromiter(rows, int), dtype=object)
    kept = [k for k in range(width) if labels[k] or table[k].ne("").any()]
    numbered = [str(k + 1) for k in range(len(kept))]
    return table[kept].set_axis([labels[k] for k in kept] if names else numbered, axis=1)


def _head(rows: _Rows) -> dict[int, dict[int, str]]:
    """Return the filled cells of the first lines, as text by column."""
    return {
        line: {k: text for k, cell in enumerate(cells) if (text := str(cell).strip())}
        for line, cells in islice(rows.items(), _HEAD)
    }


def _numeric_columns(head: dict[int, dict[int, str]]) -> set[int]:
    """Judge by the last lines of the head, which lie below any titles."""
    last = list(head.values())[len(head) // 2 :][-10:]
    counts = Counter(k for cells in last for k, cell in cells.items() if is_value(cell))
    return {k for k, count in counts.items() if 2 * count >= len(last)}


def _is_worded(cells: dict[int, str], numeric: set[int]) -> bool:
    """Say whether it has mostly words where the samples have numbers."""
    found = [is_value(cell) for k, cell in cells.items() if k in numeric]
    return 2 * sum(found) < len(found)


def _first_line(
    path: Path, head: dict[int, dict[int, str]], numeric: set[int], header: bool | None
) -> tuple[int, bool]:
    """Return the line below any titles, and whether it holds the columns' names."""
    usual = max(Counter(map(len, head.values())).items(), key=lambda pair: pair[::-1])[0]
    top = takewhile(lambda n: len(head[n]) < usual or _is_worded(head[n], numeric), head)
    worded = [n for n in top if 2 * len(head[n]) > usual and _is_worded(head[n], numeric)]
    if worded and header is not False:
        return max(worded, key=lambda line: len(head[line])), True
    # A title is short and begins with a word. A sample with gaps must not vanish as one.
    first = next(n for n, c in head.items() if 2 * len(c) > usual or is_value(c.get(0, "0")))
    if header is not None:
        return first, header
    lines = pd.DataFrame([cells for line, cells in head.items() if line >= first][:30])
    return first, _holds_names(f"line {first} of {path}", lines, numeric)


def _holds_names(where: str, lines: pd.DataFrame, numeric: set[int]) -> bool:
    """Say whether a first line of numbers names the columns, or ask if that is unclear."""
    first = lines.iloc[0].dropna()
    if any(
        c.lower() in LABEL_NAMES - {"y"} and lines[k].eq(c).sum() == 1 for k, c in first.items()
    ):
        return True
    cells = pd.Series(lines.to_numpy(object).ravel()).str.replace(",", ".")
    values = pd.DataFrame(pd.to_numeric(cells, errors="coerce").to_numpy().reshape(lines.shape))
    values = values.loc[:, values.iloc[0].notna()]
    own, below = values.iloc[0], values[1:]
    is_far = (own - below.median()).abs() > _FAR * (below.max() - below.min())
    counts = [_counts_evenly(row) for row in values.to_numpy()]
    if own.tolist() == list(range(len(own))) and len(own) > 4:  # as pandas names columns
        return True
    has_word = not all(is_value(cell) for k, cell in first.items() if k in numeric)
    is_unlike = (len(below) > 2 and is_far.mean() > 0.5) or (counts[0] and np.mean(counts) <= 0.5)
    if has_word or is_unlike:
        raise ValueError(
            f"{where} ({', '.join(first[:6])}) could be column names or a sample. "
            "Pass --header yes or --header no."
        )
    return False


def _counts_evenly(row: np.ndarray) -> bool:
    """Say whether it steps evenly, as years do. The last column may be the label's."""
    steps = np.diff(row[: max(3, len(row) - 1)])
    return len(steps) > 1 and steps[0] != 0 and np.allclose(steps, steps[0])
