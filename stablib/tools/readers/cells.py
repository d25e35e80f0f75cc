"""The cells of a table file, and which of its lines are titles, column names and samples."""

import csv
import io
import math
from pathlib import Path
from statistics import mode

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd

from stablib.tools.readers.numerals import NUMBER, number
from stablib.tools.readers.options import Options

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category"}
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251"]  # among more, a short file is often misread
_PADDING = (
    " \t\xa0\x1a\u200b"  # with the no-break space, DOS's end of file and the zero-width space
)
_SNIFFED, _COMPARED = 100, 200  # lines that decide the delimiter, and whether the first is a header
_FAR = 3  # times a column's own range: a first line this far from it is hardly a sample
Lines = list[tuple[int, list[str]]]  # the line number and cells of each row


def read_lines(path: Path, options: Options, notes: list[str]) -> Lines:
    """Return the rows that are not blank, as text."""
    try:
        if path.suffix.lower() == ".parquet":
            table = pd.read_parquet(path)
            rows = list(enumerate([table.columns, *table.astype(object).fillna("").to_numpy()], 1))
        elif path.suffix.lower() == ".xlsx":
            sheets = pd.read_excel(path, [*options.keys] or None, header=None, na_filter=False)
            if len(filled := [name for name, table in sheets.items() if table.size]) != 1:
                raise ValueError(f"its sheets with data are {filled}; name one with --keys")
            rows = list(enumerate(sheets[filled[0]].to_numpy(object), 1))
        else:
            rows = _text_rows(path, options, notes)
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    lines = [(line, [str(cell).strip(_PADDING) for cell in row]) for line, row in rows]
    return [(line, cells) for line, cells in lines if any(cells)]


def _text_rows(path: Path, options: Options, notes: list[str]) -> Lines:
    known = [options.encoding] if options.encoding else ENCODINGS
    text = charset_normalizer.from_path(path, cp_isolation=known, threshold=1).best()
    if text is None or "\0" in str(text):
        raise ValueError("its encoding is unknown; name it with --encoding, or save as UTF-8")
    file = io.StringIO(str(text), newline=None)
    dialect = clevercsv.Sniffer().sniff("".join(file.readlines()[:_SNIFFED]), [*",;\t| "])
    delimiter = (dialect and dialect.delimiter) or ","
    notes.append(f"{path.name} was read as {text.encoding} (--encoding), cut at {delimiter!r}.")
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, row) for row in reader]


def header_and_rows(
    path: Path, lines: Lines, options: Options, notes: list[str]
) -> tuple[list[str], Lines]:
    """Only a header and what is above it are no samples. Unnamed columns are numbered from 1."""
    width = mode(_filled(cells) for _, cells in lines[::-1]) if lines else 0
    at, start = _header_and_start(path, lines, width, options, notes)
    names = [] if at is None else lines[at][1]
    rows, left_out = [], lines[: start if at is None else at]
    for line, cells in lines[start:]:
        if cells == names and not _is_sample(cells, width):
            left_out.append((line, cells))
        else:
            rows.append((line, cells))
    if not rows:
        raise ValueError(f"{path} has no rows of numbers; it needs one sample on each line")
    if left_out:
        shown = "; ".join(
            f"line {n}, {' '.join(cells).strip()[:40]!r}" for n, cells in left_out[:5]
        )
        notes.append(
            f"{len(left_out)} title lines or repeated headers of {path.name} were left out: "
            f"{shown}."
        )

    # Short lines are filled up, and columns that are empty throughout are dropped.
    size = max(len(names), *(len(cells) for _, cells in rows))
    names, rows = (
        names + [""] * size,
        [(n, cells + [""] * (size - len(cells))) for n, cells in rows],
    )
    used = [i for i in range(size) if names[i] or any(cells[i] for _, cells in rows)]
    header = [str(k) if at is None else names[i] for k, i in enumerate(used, 1)]
    return header, [(line, [cells[i] for i in used]) for line, cells in rows]


def _header_and_start(
    path: Path, lines: Lines, width: int, options: Options, notes: list[str]
) -> tuple[int | None, int]:
    """Return the place of the header, if there is one, and of the line where the samples start."""
    start = next((i for i, (_, cells) in enumerate(lines) if _is_sample(cells, width)), len(lines))
    worded = [i for i in range(start) if 2 * _filled(lines[i][1]) > width]  # a title is shorter
    first = worded[-1] if worded else start
    if options.header is not None:
        has_header = options.header
    elif worded or path.suffix.lower() == ".parquet":
        has_header = True
    else:
        has_header = start < len(lines) and _holds_names(path, lines[start:], notes)
    return (first, first + 1) if has_header and first < len(lines) else (None, first)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_sample(cells: list[str], width: int) -> bool:
    """A sample is mostly values, present or missing, and no short line that starts with words."""
    if 2 * _filled(cells) <= width:
        return not cells[0] and len(cells) >= width
    values = sum(bool(NUMBER.fullmatch(cell)) or cell.lower() in MISSING for cell in cells)
    return 2 * values >= _filled(cells)


def _holds_names(path: Path, lines: Lines, notes: list[str]) -> bool:
    """Say whether a first line of numbers names the columns, judging by the lines below it."""
    (line, first), others = lines[0], [cells for _, cells in lines[1:_COMPARED]]
    columns = [(cell, [row[i] for row in others if i < len(row)]) for i, cell in enumerate(first)]
    if any(cell.lower() in LABEL_NAMES - {"y"} and cell not in below for cell, below in columns):
        return True
    numeric = [(cell, below) for cell, below in columns if math.isfinite(_loosely(cell))]
    own = np.array([_loosely(cell) for cell, _ in numeric])
    if len(own) > 2 and own.tolist() == list(range(len(own))):
        notes.append(
            f"Line {line} counts from 0, and was taken for column names; --header sets this."
        )
        return True
    table = pd.DataFrame([[_loosely(cell) for cell in below] for _, below in numeric]).T
    is_far = (own - table.median()).abs() > _FAR * (table.max() - table.min())
    counts = [_counts_evenly(row) for row in (own, *table.to_numpy())]
    if (len(table) > 2 and is_far.mean() > 0.5) or (counts[0] and np.mean(counts) <= 0.5):
        raise ValueError(
            f"line {line} of {path} ({', '.join(first[:6])}) could be column names or a sample. "
            "Pass --header yes or --header no."
        )
    return False


def _counts_evenly(row: np.ndarray) -> bool:
    """Say whether it steps evenly, as years do. The last column may be the label's."""
    steps = np.diff(row[: max(3, len(row) - 1)])
    return len(steps) > 1 and steps[0] != 0 and np.allclose(steps, steps[0])


def _loosely(cell: str) -> float:
    return number(cell.replace(",", "."), ".")
