"""Features and labels from a table. Libraries find its cells, and this file says what they mean."""

import csv
import io
import math
import re
from collections.abc import Callable
from pathlib import Path
from statistics import mode

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd

from stablib.audit.options import Options, check_size

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category"}
INDEX_NAMES = {"", "id", "index", "unnamed: 0"}
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251"]  # among more, a short file is often misread
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
GROUPED = r"[-+]?[1-9]\d{0,2}(%s\d{3})+"  # such as 12,345 with its separator filled in
TEXT_GROWTH = 32  # bytes of memory for each byte of a file, while its cells are Python strings
Lines = list[tuple[int, list[str]]]  # the line number and cells of each row


def read_spreadsheet(
    path: Path, options: Options, fits: Callable[[int], bool], notes: list[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """`fits(k)` says whether the model takes k features, which helps to find the label column."""
    check_size(TEXT_GROWTH * path.stat().st_size, f"reading {path}", "Save fewer rows, or an .npz.")
    header, lines = _header_and_rows(path, _lines(path, options, notes), options, notes)
    ignored = [_find(name, header, path) for name in options.ignore_columns]
    columns, chosen = [c for c in range(len(header)) if c not in ignored], options.label_column
    label = None if chosen in (None, "none") else _find(str(chosen), header, path)
    if columns[:1] == [0] != [label] and header[0].lower() in INDEX_NAMES:
        notes.append(f"The first column of {path.name} is an index, and was left out.")
        columns.pop(0)
    label = label if chosen else _guess_label(path, header, lines, columns, fits)
    notes += [] if label is None else [f"The labels are column {header[label]!r} of {path.name}."]
    features = [column for column in columns if column != label]
    order = ", ".join(header[column] for column in features[:8]) + ", ..." * (len(features) > 8)
    notes.append(f"The model gets the features in the file's order: {order}.")
    decimal = options.decimal or _decimal_mark(path, lines, features)
    notes += ["Commas in numbers were read as decimal marks."] * (decimal == ",")
    x = np.array([[_number(cells[column], decimal) for column in features] for _, cells in lines])
    for (line, cells), row in zip(lines, x, strict=True):
        bad = [features[i] for i in np.flatnonzero(~np.isfinite(row))]
        bad += [label] if label is not None and not (cells[label] or options.no_labels) else []
        if bad:
            found = ", ".join(
                f"{cells[column]!r} in column {header[column]!r}" for column in bad[:5]
            )
            raise ValueError(
                f"line {line} of {path} has {found}, where a value is missing or is no number. "
                "Repair or remove the line, or use --label-column or --ignore-columns."
            )
    if label is None:
        return x, None
    labels = np.array([cells[label] for _, cells in lines])
    numbers = np.array([_number(text, "," if "," in text else ".") for text in labels])
    return x, numbers if np.isfinite(numbers).all() else labels


def _lines(path: Path, options: Options, notes: list[str]) -> Lines:
    """The rows that are not blank."""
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
            known = [options.encoding] if options.encoding else ENCODINGS
            text = charset_normalizer.from_path(path, cp_isolation=known, threshold=1).best()
            if text is None or "\0" in str(text):
                raise ValueError(
                    "its encoding is unknown; name it with --encoding, or save as UTF-8"
                )
            file = io.StringIO(str(text), newline=None)
            dialect = clevercsv.Sniffer().sniff("".join(file.readlines()[:100]), [*",;\t| "])
            delimiter = (dialect and dialect.delimiter) or ","
            notes.append(
                f"{path.name} was read as {text.encoding} (--encoding), cut at {delimiter!r}."
            )
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, row) for row in reader]
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    lines = [(n, [str(cell).strip(" \t\xa0\x1a\u200b") for cell in row]) for n, row in rows]
    return [(line, cells) for line, cells in lines if any(cells)]


def _header_and_rows(
    path: Path, lines: Lines, options: Options, notes: list[str]
) -> tuple[list[str], Lines]:
    """Only a header and what is above it are no samples. Unnamed columns are numbered from 1."""
    width = mode(sum(map(bool, cells)) for _, cells in lines[::-1]) if lines else 0
    start = next((i for i, (_, cells) in enumerate(lines) if _is_sample(cells, width)), len(lines))
    at = max((i for i in range(start) if 2 * sum(map(bool, lines[i][1])) > width), default=None)
    if options.header is not None or path.suffix.lower() == ".parquet":
        first = at if at is not None else start
        at, start = (None, first) if options.header is False else (first, first + 1)
    elif at is None and start < len(lines) and _holds_names(path, lines[start:], notes):
        at = start
    named, rest = ([], lines[start:]) if at is None else (lines[at][1], lines[at + 1 :])
    rows = [(line, cells) for line, cells in rest if cells != named or _is_sample(cells, width)]
    if not rows:
        raise ValueError(f"{path} has no rows of numbers; it needs one sample on each line")
    left = [
        *lines[: start if at is None else at],
        *(row for row in rest if row[1] == named and not _is_sample(named, width)),
    ]
    if left:
        shown = "; ".join(
            f"line {line}, {' '.join(cells).strip()[:40]!r}" for line, cells in left[:5]
        )
        notes.append(
            f"{len(left)} title lines or repeated headers of {path.name} were left out: {shown}."
        )
    size = max(len(named), *(len(cells) for _, cells in rows))
    named, rows = (
        named + [""] * size,
        [(n, cells + [""] * (size - len(cells))) for n, cells in rows],
    )
    used = [i for i in range(size) if named[i] or any(cells[i] for _, cells in rows)]
    header = [str(k) if at is None else named[i] for k, i in enumerate(used, 1)]
    return header, [(line, [cells[i] for i in used]) for line, cells in rows]


def _is_sample(cells: list[str], width: int) -> bool:
    """Mostly values, present or missing, and not a short line that starts with words."""
    values = [bool(NUMBER.fullmatch(cell)) or cell.lower() in MISSING for cell in cells]
    filled, is_short = sum(map(bool, cells)), 2 * sum(map(bool, cells)) <= width
    return not cells[0] and len(cells) >= width if is_short else 2 * sum(values) >= filled


def _holds_names(path: Path, lines: Lines, notes: list[str]) -> bool:
    """Whether a first line of numbers names the columns, judged by the lines below it."""
    (line, first), others = lines[0], [cells for _, cells in lines[1:200]]
    below = [[cells[i] for cells in others if i < len(cells)] for i in range(len(first))]
    pairs = list(zip(first, below, strict=True))
    if any(cell.lower() in LABEL_NAMES - {"y"} and cell not in column for cell, column in pairs):
        return True
    numbers = [
        (v, c) for cell, c in pairs if math.isfinite(v := _number(cell.replace(",", "."), "."))
    ]
    own = np.array([value for value, _ in numbers])
    if len(own) > 2 and own.tolist() == list(range(len(own))):
        notes.append(
            f"Line {line} counts from 0, and was taken for column names; --header sets this."
        )
        return True
    table = pd.DataFrame([[_number(t.replace(",", "."), ".") for t in c] for _, c in numbers]).T
    span = table.max() - table.min()
    apart = len(table) > 2 and ((own - table.median()).abs() > 3 * span).mean() > 0.5
    steps = [np.diff(row[: max(3, len(own) - 1)]) for row in (own, *table.to_numpy())]
    counts = [len(each) > 1 and each[0] != 0 and np.allclose(each, each[0]) for each in steps]
    if apart or (counts[0] and np.mean(counts) <= 0.5):
        raise ValueError(
            f"line {line} of {path} ({', '.join(first[:6])}) could be column names or a sample. "
            "Pass --header yes or --header no."
        )
    return False


def _find(name: str, header: list[str], path: Path) -> int:
    lowered = [column.lower() for column in header]
    if name.lower() in lowered:
        return lowered.index(name.lower())
    if name.isdigit() and 1 <= int(name) <= len(header):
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

    worded = [c for c in columns if not any(NUMBER.fullmatch(cells[c]) for _, cells in lines)]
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
            if not ("," in cell or "." in cell) or not NUMBER.fullmatch(cell):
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
