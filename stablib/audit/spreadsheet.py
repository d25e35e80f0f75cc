"""Features and labels from a CSV file, as spreadsheets and people save it."""

import codecs
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stablib.audit.options import Options, check_size

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category"}
INDEX_NAMES = {"", "id", "index", "unnamed: 0"}
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
GROUPED = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"  # such as 12,345 with its separator filled in
TEXT_GROWTH = 32  # bytes of memory for each byte of a file, while its cells are Python strings
Lines = list[tuple[int, list[str]]]  # the line number and cells of each row


def read_spreadsheet(
    path: Path, options: Options, fits: Callable[[int], bool], notes: list[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """`fits(k)` says whether the model takes k features, which helps to find the label column."""
    check_size(TEXT_GROWTH * path.stat().st_size, f"reading {path}", "Save fewer rows, or an .npz.")
    header, lines = _header_and_rows(path, _lines(_decoded(path), notes), notes)
    columns = list(range(len(header)))
    for name in options.ignore_columns:
        columns.remove(_find(name, header, path))
    label = (
        None
        if options.label_column in (None, "none")
        else _find(options.label_column, header, path)
    )
    if columns[:1] == [0] != [label] and header[0].lower() in INDEX_NAMES:
        notes.append(f"The first column of {path.name} is an index, and was left out.")
        columns.pop(0)
    if options.label_column is None:
        label = _guess_label(path, header, lines, columns, fits)
    if label is not None:
        notes.append(f"The labels are column {header[label]!r} of {path.name}.")
    features = [column for column in columns if column != label]
    order = ", ".join(header[column] for column in features[:8]) + ", ..." * (len(features) > 8)
    notes.append(f"The model gets the features in the file's order: {order}.")
    decimal = options.decimal or _decimal_mark(path, lines, features)
    notes += ["Commas in numbers were read as decimal marks."] * (decimal == ",")
    x = np.empty((len(lines), len(features)))
    for row, (line, cells) in enumerate(lines):
        x[row] = [_number(cells[column], decimal) for column in features]
        bad = [features[i] for i in np.flatnonzero(~np.isfinite(x[row]))]
        if bad or (label is not None and not cells[label] and not options.no_labels):
            column = bad[0] if bad else label or 0
            raise ValueError(
                f"line {line} of {path} has {cells[column]!r} in column {header[column]!r}, which "
                f"is not a {'number' if bad else 'label'}. Repair or remove the line, or name the "
                "column with --label-column or --ignore-columns."
            )
    if label is None:
        return x, None
    labels = np.array([cells[label] for _, cells in lines])
    numbers = np.array([_number(text, "," if "," in text else ".") for text in labels])
    return x, numbers if np.isfinite(numbers).all() else labels


def _decoded(path: Path) -> str:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content:
        raise ValueError(f"{path} is not a text file; save it as CSV (UTF-8)")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")  # what Excel writes on Windows


def _lines(text: str, notes: list[str]) -> Lines:
    """The rows that are not blank, split at whichever delimiter yields the most numbers."""

    def split(text: str, delimiter: str) -> Lines:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        rows = (
            (reader.line_num, [cell.strip(" \t\xa0\x1a\u200b") for cell in row]) for row in reader
        )
        return [(line, cells) for line, cells in rows if any(cells)]

    def merit(delimiter: str) -> float:
        try:
            rows = [cells for _, cells in split("\n".join(text.splitlines()[:100]), delimiter)]
        except csv.Error:
            return -1
        cells = [cell for row in rows if len(row) > 1 for cell in row if cell]
        # A wrong delimiter can cut out numbers too, but it leaves the right one inside the cells.
        stray = sum(any(other in cell for other in ";\t|") for cell in cells)
        return (sum(map(_looks_numeric, cells)) - stray) / max(len(cells), 1)

    delimiter = max(";\t|,", key=merit)
    delimiter = delimiter if merit(delimiter) > 0 else ","
    notes += [f"Columns are separated by {delimiter!r}."] * (delimiter != ",")
    try:
        return split(text, delimiter)
    except csv.Error as error:
        raise ValueError(
            f"the CSV cannot be split into cells ({error}); check its quotes"
        ) from None


def _looks_numeric(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def _header_and_rows(path: Path, lines: Lines, notes: list[str]) -> tuple[list[str], Lines]:
    """Drops titles, repeated headers and empty columns. Unnamed columns are numbered from 1."""

    def is_data(cells: list[str]) -> bool:
        named = any(cell.lower() in LABEL_NAMES - {"y"} for cell in cells)
        return not named and 2 * sum(map(_looks_numeric, cells)) >= sum(map(bool, cells))

    def filled(cells: list[str]) -> int:
        return sum(map(bool, cells))

    usual = Counter(filled(cells) for _, cells in lines if is_data(cells)).most_common(1)
    if not usual:
        raise ValueError(f"{path} has no rows of numbers; it needs one sample on each line")
    full = [i for i, (_, cells) in enumerate(lines) if 2 * filled(cells) > usual[0][0]]
    start = next(i for i in full if is_data(lines[i][1]))
    counting = [cell for cell in lines[start][1] if _looks_numeric(cell)]
    if len(counting) > 2 and counting == [str(i) for i in range(len(counting))]:
        notes.append(f"Line {lines[start][0]} counts from 0, and was taken for column names.")
        start += 1
    at = max((i for i in full if i < start), default=None)
    named = [] if at is None else lines[at][1]
    skipped = start if at is None else at
    notes += [f"The title lines of {path.name} were skipped ({skipped} in all)."] * bool(skipped)
    rows = [
        (line, cells) for line, cells in lines[start if at is None else at + 1 :] if cells != named
    ]
    if not rows:
        raise ValueError(f"{path} has column names but no samples; it needs one on each line")
    width = max(len(named), *(len(cells) for _, cells in rows))
    named, rows = (
        named + [""] * (width - len(named)),
        [(n, c + [""] * (width - len(c))) for n, c in rows],
    )
    used = [i for i in range(width) if named[i] or any(cells[i] for _, cells in rows)]
    header = [str(k) if at is None else named[i] for k, i in enumerate(used, 1)]
    return header, [(line, [cells[i] for i in used]) for line, cells in rows]


def _find(name: str | None, header: list[str], path: Path) -> int:
    lowered = [column.lower() for column in header]
    if name is not None and name.lower() in lowered:
        return lowered.index(name.lower())
    if name is not None and name.isdigit() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise ValueError(f"{path} has no column {name!r}; its columns begin {header[:12]}")


def _guess_label(
    path: Path, header: list[str], lines: Lines, columns: list[int], fits: Callable[[int], bool]
) -> int | None:
    named = [c for c in columns if header[c].lower() in LABEL_NAMES]
    named = [c for c in named if header[c].lower() != "y"] or named  # y may be a coordinate
    surely_named = named and (header[named[0]].lower() != "y" or fits(len(columns) - 1))
    if fits(len(columns)) and not surely_named:
        return None
    if len(named) == 1:
        return named[0]

    def could_be_labels(column: int) -> bool:
        values = {cells[column] for _, cells in lines}
        return len(values) > 1 and all(re.fullmatch(r"-?\d+([.,]0+)?", value) for value in values)

    worded = [c for c in columns if not any(_looks_numeric(cells[c]) for _, cells in lines)]
    candidates = named or worded or [c for c in {columns[0], columns[-1]} if could_be_labels(c)]
    if len(candidates) != 1:
        raise ValueError(
            f"it is unclear which of the {len(columns)} columns of {path} holds the labels. Name "
            "it with --label-column (a name, a number from 1, or none), and leave out any other "
            "column that is not a feature with --ignore-columns."
        )
    return candidates[0]


def _decimal_mark(path: Path, lines: Lines, features: list[int]) -> str:
    """Decided by the numbers that can be read in only one way."""
    marks, unsure = set(), None
    for line, cells in lines:
        for cell in (cells[column].replace("−", "-") for column in features):
            if not ("," in cell or "." in cell) or not _looks_numeric(cell):
                continue
            readable = [mark for mark in ".," if math.isfinite(_number(cell, mark))]
            if len(readable) == 1:
                marks.add(readable[0])
            elif readable and "," in cell:
                unsure = unsure or (line, cell)
    if len(marks) > 1:
        raise ValueError(f"{path} mixes decimal points and commas; save it with one of them")
    if unsure and not marks:
        raise ValueError(
            f"line {unsure[0]} of {path} has {unsure[1]!r}, whose comma could mark decimals or "
            "thousands. Say which mark is the decimal one with --decimal , or --decimal ."
        )
    return marks.pop() if marks else "."


def _number(cell: str, decimal: str) -> float:
    """NaN unless the cell is a number with this decimal mark and, if any, thousands in threes."""
    if cell.isdecimal():
        return float(cell)
    whole, mark, rest = cell.replace("−", "-").partition(decimal)
    if re.fullmatch(GROUPED % r"[.,'’\s]", whole):
        whole = re.sub(r"[.,'’\s]", "", whole)
    try:
        return math.nan if "." in whole or "_" in cell else float(whole + "." * bool(mark) + rest)
    except ValueError:
        return math.nan
