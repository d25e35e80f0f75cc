"""Features and labels from the columns of a table."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from stablib.tools.readers.cells import LABEL_NAMES, Lines, header_and_rows, read_lines
from stablib.tools.readers.numerals import NUMBER, decimal_mark, number
from stablib.tools.readers.options import Options, check_size, first_few

INDEX_NAMES = {"", "id", "index", "unnamed: 0"}
TEXT_GROWTH = 32  # bytes of memory for each byte of a file, while its cells are Python strings


def read_spreadsheet(
    path: Path,
    options: Options,
    fits: Callable[[int], bool],
    notes: list[str],
    names: list[str] | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the features (rows, columns), and the labels if there are any.

    `fits(k)` says whether the model takes k features, which helps to find the label column.
    The features' names are added to `names`.
    """
    check_size(TEXT_GROWTH * path.stat().st_size, f"reading {path}", "Save fewer rows, or an .npz.")
    header, lines = header_and_rows(path, read_lines(path, options, notes), options, notes)

    ignored = [_find(name, header, path) for name in options.ignore_columns]
    columns = [column for column in range(len(header)) if column not in ignored]
    chosen = options.label_column
    label = None if chosen is None or chosen == "none" else _find(chosen, header, path)
    if 0 in columns and label != 0 and header[0].lower() in INDEX_NAMES:
        notes.append(f"The first column of {path.name} is an index, and was left out.")
        columns.remove(0)
    if not chosen:
        label = _guess_label(path, header, lines, columns, fits)
    if label is not None:
        notes.append(f"The labels are column {header[label]!r} of {path.name}.")
    features = [column for column in columns if column != label]
    names = [] if names is None else names
    names += [header[column] for column in features]
    order = first_few(names)
    notes.append(f"The model gets the features in the file's order: {order}.")

    every_cell = ((line, cells[column]) for line, cells in lines for column in features)
    decimal = options.decimal or decimal_mark(path, every_cell)
    if decimal == ",":
        notes.append("Commas in numbers were read as decimal marks.")
    x = np.array([[number(cells[column], decimal) for column in features] for _, cells in lines])
    for (line, cells), row in zip(lines, x, strict=True):
        bad = [features[i] for i in np.flatnonzero(~np.isfinite(row))]
        if label is not None and not cells[label] and not options.no_labels:
            bad.append(label)
        if bad:
            found = ", ".join(f"{cells[c]!r} in column {header[c]!r}" for c in bad[:5])
            raise ValueError(
                f"line {line} of {path} has {found}, where a value is missing or is no number. "
                "Repair or remove the line, or use --label-column or --ignore-columns."
            )
    return x, None if label is None else _labels([cells[label] for _, cells in lines])


def _labels(texts: list[str]) -> np.ndarray:
    numbers = np.array([number(text, "," if "," in text else ".") for text in texts])
    return numbers if np.isfinite(numbers).all() else np.array(texts)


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
