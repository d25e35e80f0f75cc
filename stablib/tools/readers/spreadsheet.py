"""Features and labels from the columns of a table."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from stablib.tools.readers.cells import LABEL_NAMES, MISSING, read_samples
from stablib.tools.readers.numerals import NUMBER, numbers, numbers_in
from stablib.tools.readers.options import WARNING, Options, check_size, first_few

INDEX_NAMES = {"", "id", "index", "unnamed: 0"}
TEXT_GROWTH = 32  # bytes of memory for each byte of a file, while its cells are text
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx))|.*[a-z]I[dD]")  # such as sample_id or PassengerId
_FEWEST_COUNTED = 8  # rows, from which a column that counts them is no coincidence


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
    table = read_samples(path, options, notes)
    header = list(table.columns)
    ignored = [_find(name, header, path) for name in options.ignore_columns]
    columns = [column for column in range(len(header)) if column not in ignored]
    chosen = options.label_column
    label = None if chosen is None or chosen == "none" else _find(chosen, header, path)
    for column in [column for column in columns if column != label]:
        is_spare = _is_id(table.iloc[:, column]) and not any(fits(len(columns) - k) for k in (0, 1))
        if is_spare or (column == 0 and header[0].lower() in INDEX_NAMES):
            notes.append(f"Column {header[column]!r} of {path.name} is an index, and was left out.")
            columns.remove(column)
    if not chosen:
        label = _guess_label(path, table, columns, fits)
    if label is not None:
        notes.append(f"The labels are column {header[label]!r} of {path.name}.")
    features = table.iloc[:, [column for column in columns if column != label]]
    names = [] if names is None else names
    names += list(features.columns)
    notes.append(f"The model gets the features in the file's order: {first_few(names)}.")

    x, decimal = numbers_in(path, features, options.decimal)
    if decimal == ",":
        notes.append("Commas in numbers were read as decimal marks.")
    _refuse_gaps(path, features, ~np.isfinite(x))
    for name in features.columns[(np.diff(x, axis=0) == 1).all(0) & (len(x) >= _FEWEST_COUNTED)]:
        notes.append(
            f"{WARNING} column {name!r} counts the rows, which can give the labels away. If it is "
            "no feature, leave it out with --ignore-columns."
        )
    if label is None or options.no_labels:
        return x, None
    return x, _labels(path, table.iloc[:, label], notes)


def _is_id(column: pd.Series) -> bool:
    return (
        bool(_ID_NAME.fullmatch(column.name))
        and column.is_unique
        and not {*".,"} & {*"".join(column)}
    )


def _refuse_gaps(path: Path, cells: pd.DataFrame, is_bad: np.ndarray) -> None:
    if is_bad.any():
        row = is_bad.any(1).argmax()
        bad = [
            f"{cell!r} in column {name!r}" for name, cell in cells.iloc[row, is_bad[row]].items()
        ]
        raise ValueError(
            f"line {cells.index[row]} of {path} has {first_few(bad, 5)}, where a value is missing "
            "or is no number. Repair or remove the line, or use --label-column or --ignore-columns."
        )


def _labels(path: Path, texts: pd.Series, notes: list[str]) -> np.ndarray:
    values = numbers(texts.str.replace(",", "."), ".")
    is_number, looks_missing = np.isfinite(values), texts.str.lower().isin({"", *MISSING})
    are_numbers = is_number.any() and (is_number | looks_missing & texts.ne("none")).all()
    _refuse_gaps(path, texts.to_frame(), np.c_[looks_missing if are_numbers else texts.eq("")])
    for name in texts[looks_missing].unique():  # among names, "none" or "NA" may be meant
        notes.append(f"{WARNING} the label {name!r} is taken for a class, and not for a gap.")
    return values if are_numbers and not texts.str.isalpha().any() else texts.to_numpy(str)


def _find(name: str, header: list[str], path: Path) -> int:
    lowered = [column.lower().removeprefix("# ") for column in header]
    if (wanted := name.lower().removeprefix("# ")) in lowered:
        return lowered.index(wanted)
    if name.isdigit() and 1 <= int(name) <= len(header):
        return int(name) - 1
    raise ValueError(f"{path} has no column {name!r}; its columns begin {header[:12]}")


def _guess_label(
    path: Path, table: pd.DataFrame, columns: list[int], fits: Callable[[int], bool]
) -> int | None:
    header = table.columns.str.lower()
    named = [c for c in columns if header[c] in LABEL_NAMES]
    named = [c for c in named if header[c] != "y"] or named  # y may be a coordinate
    surely_named = named and (header[named[0]] != "y" or fits(len(columns) - 1))
    if fits(len(columns)) and not surely_named:
        return None

    def matching(pattern: str, column: int) -> pd.Series:
        return table.iloc[:, column].str.fullmatch(pattern, case=False)

    def can_be_labels(column: int) -> bool:
        return matching(r"-?\d+([.,]0+)?", column).all() and table.iloc[:, column].nunique() > 1

    ends = sorted({columns[0], columns[-1]})
    truths = [c for c in columns if matching("true|false", c).all()]
    words = [c for c in columns if c not in truths and not matching(NUMBER.pattern, c).any()]
    candidates = named or words or [c for c in truths if c in ends]
    candidates = candidates or truths + [c for c in ends if can_be_labels(c)]
    if len(candidates) != 1:
        raise ValueError(
            f"it is unclear which of the {len(columns)} columns of {path} holds the labels. Name "
            "it with --label-column (a name, a number from 1, or none), and leave out any other "
            "column that is not a feature with --ignore-columns."
        )
    return candidates[0]
