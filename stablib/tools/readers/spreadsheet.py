"""Features and labels from the columns of a table."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from stablib.tools.readers.cells import LABEL_NAMES, read_cells
from stablib.tools.readers.numerals import MISSING, TRUTHS, numbers_in
from stablib.tools.readers.options import Options, first_few

# The model's number of classes if it takes so many features; 0 if not, or if there is no model.
Fits = Callable[[int], int]

_INDEX_NAMES = {"", "id", "index", "unnamed: 0"}
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx))|.*[a-z]I[dD]")  # such as sample_id or PassengerId
_COUNTER_NAME = re.compile(r"(?i)(.*[\W_])?(no|nr)\.?|row|serial|number|index|#")
_SUMMARY = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):?")
_FEWEST_COUNTED = 8  # values, from which a column that counts them is no coincidence
_FEW_CLASSES = 10  # up to so many whole numbers could be labels, whatever they are
_FEW_COLUMNS = 50  # in a wider table, labels without a name are looked for at its ends only


def read_spreadsheet(
    path: Path, options: Options, fits: Fits, notes: list[str]
) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
    """Return the features, the labels if there are any, and the features' names."""
    table, has_points = read_cells(path, options, notes)
    chosen = options.label_column
    label = None if chosen in (None, "none") else _find(str(chosen), table, path)
    ignored = [_find(name, table, path) for name in options.ignore_columns if name != "none"]
    if label != 0 and table.columns[0].lower() in _INDEX_NAMES:
        notes.append(f"Column {table.columns[0]!r} of {path.name} is an index, and was left out.")
        ignored.append(0)
    _refuse_a_summary(path, table)
    kept = [k for k in range(table.shape[1]) if k not in ignored or k == label]
    table, label = table.iloc[:, kept], None if label is None else kept.index(label)
    x = numbers_in(path, table, options.decimal, has_points, notes)
    _refuse_other_lines(path, table, x)

    ids, suspects = ([], []) if "none" in options.ignore_columns else counters(table, x)
    if chosen is None:
        label = _label_column(path, table, x, ids, fits)
    features = [k for k in range(x.shape[1]) if k != label]
    for spare in (ids + suspects, ids, []):  # a model may have been trained with them
        if fits(len(fewer := [k for k in features if k not in spare])):
            break
    else:
        fewer = [k for k in features if k not in ids]
        if unsure := [repr(table.columns[k]) for k in fewer if k in suspects]:
            raise ValueError(
                f"the column {first_few(unsure)} of {path} seems to count or group the rows, which "
                "can give the labels away. Leave it out with --ignore-columns, or keep it as a "
                "feature by adding the word none there."
            )
    for k in sorted({*features} - {*fewer}):
        notes.append(f"Column {table.columns[k]!r} of {path.name} is an index, and was left out.")
    names = list(table.columns[fewer])
    notes.append(f"The model gets the features in the file's order: {first_few(names)}.")
    _refuse_gaps(path, table.iloc[:, fewer], ~np.isfinite(x)[:, fewer])
    if label is None or options.no_labels:
        return x[:, fewer], None, names
    notes.append(f"The labels are column {table.columns[label]!r} of {path.name}.")
    return x[:, fewer], _labels(path, table.iloc[:, label], x[:, label], options), names


def _find(name: str, table: pd.DataFrame, path: Path) -> int:
    lowered = [column.lower().removeprefix("# ") for column in table.columns]
    if (wanted := name.lower().removeprefix("# ")) in lowered:
        return lowered.index(wanted)
    if name.isdigit() and 1 <= int(name) <= len(lowered):
        return int(name) - 1
    raise ValueError(f"{path} has no column {name!r}; its columns begin {[*table.columns[:12]]}")


def _refuse_a_summary(path: Path, table: pd.DataFrame) -> None:
    for k, cell in enumerate(table.iloc[-1] if len(table) > 2 else ()):
        if _SUMMARY.fullmatch(str(cell).strip()) and table.iloc[:, k].eq(cell).sum() == 1:
            raise ValueError(
                f"line {table.index[-1]} of {path} is named {cell!r}, so it is no sample; remove it"
            )


def _refuse_other_lines(path: Path, table: pd.DataFrame, x: np.ndarray) -> None:
    if not x.size:
        raise ValueError(f"{path} has no rows of numbers; it needs one sample on each line")
    if (is_wordy := np.isnan(x).all(1)).any():
        row = is_wordy.argmax()
        cells = [f"{c!r} in column {name!r}" for name, c in table.iloc[row].items() if c]
        raise ValueError(
            f"line {table.index[row]} of {path} holds no number, but {first_few(cells, 5)}. "
            "Remove it if it is a row of units or a note, or else fill it in."
        )
    sums, is_filled = x[:-1].sum(0), np.isfinite(x[-1]) & (x[-1] != 0)
    if len(x) >= _FEWEST_COUNTED and (np.isclose(sums, x[-1]) & is_filled).mean() > 0.5:
        raise ValueError(f"line {table.index[-1]} of {path} is the sum of the others; remove it")


def counters(table: pd.DataFrame, x: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the columns that number the rows, and those that may number or group them."""
    ids, suspects = [], []
    for k, name in enumerate(table.columns):
        steps, is_named = np.diff(x[:, k]), _ID_NAME.fullmatch(name)
        if name.lower() in LABEL_NAMES:
            continue
        if (is_named or _COUNTER_NAME.fullmatch(name)) and not (x[:, k] % 1 > 0).any():
            if table.iloc[:, k].is_unique:
                ids.append(k)
                continue
            suspects += [k] if is_named else []
        gaps = np.diff(np.unique(x[:, k]))
        if len(gaps) + 1 < _FEWEST_COUNTED:
            continue
        is_in_order = (steps >= 0).all() or (steps <= 0).all()
        is_shuffled_count = len(gaps) == len(steps) and (gaps == 1).all()
        if (steps == 1).all():
            ids.append(k)
        elif is_shuffled_count or (is_in_order and gaps.mean() < 3 * gaps.min()):
            suspects.append(k)
    return ids, suspects


def _label_column(
    path: Path, table: pd.DataFrame, x: np.ndarray, ids: list[int], fits: Fits
) -> int | None:
    """Return the only column that could hold the labels, or None if the model takes them all."""
    header = list(table.columns.str.lower())
    columns = [k for k in range(len(header)) if k not in ids]
    named = [k for k in columns if header[k] in LABEL_NAMES]
    classes = fits(len(columns) - 1) or fits(len(header) - 1)
    # A passenger has a class, and a point has a y.
    if not classes and fits(len(columns)):
        named = [k for k in named if header[k] != "y"]
    vague = {"class", "category", *(["y"] if "x" in header else [])}
    if len(sure := [k for k in named if header[k] not in vague]) == 1:
        return sure[0]
    words = [k for k in columns if np.isnan(x[:, k]).all()]
    usual = {*columns[:1], *columns[-1:], *named, *words}

    def could_be(k: int) -> bool:
        if k in words:
            return table.iloc[:, k].nunique() <= max(_FEW_CLASSES, len(x) / 2)
        values = np.unique(x[np.isfinite(x[:, k]), k])
        if len(values) < 2 or (values % 1).any():
            return header[k] in LABEL_NAMES - {"y"}
        are_codes = values[0] >= -1 and values[-1] <= (classes or 2 * len(values))
        is_few = len(values) <= min(classes or _FEW_CLASSES, len(x) / 2)
        return k in named or are_codes or is_few

    found = [k for k in (columns if len(columns) <= _FEW_COLUMNS else sorted(usual)) if could_be(k)]
    takes_all = not named and (fits(len(columns)) or fits(len(header)))
    if takes_all and not (ids and classes and usual & {*found}):
        return None
    if len(found) == 1 and found[0] in usual and not takes_all:
        return found[0]
    choices = f" ({first_few([table.columns[k] for k in found])})" if found else ""
    raise ValueError(
        f"it is unclear which column of {path} holds the labels{choices}. Name it with "
        "--label-column (a name, a number from 1, or none), and leave out any other column that "
        "is not a feature with --ignore-columns."
    )


def _refuse_gaps(path: Path, cells: pd.DataFrame, is_bad: np.ndarray) -> None:
    if is_bad.any():
        row = is_bad.any(1).argmax()
        found = cells.iloc[row, is_bad[row]]
        bad = [f"{str(cell)!r} in column {name!r}" for name, cell in found.items()]
        raise ValueError(
            f"line {cells.index[row]} of {path} has {first_few(bad, 5)}, where a value is missing "
            "or is no number. Repair or remove the line, or use --label-column or --ignore-columns."
        )


def _labels(path: Path, cells: pd.Series, values: np.ndarray, options: Options) -> np.ndarray:
    codes, spelled = pd.factorize(cells.astype(object).fillna("").astype(str))
    names = pd.Series([unicodedata.normalize("NFC", name.strip()) for name in spelled])
    folded, is_number = names.str.casefold(), np.isfinite(values)
    if folded.isin(TRUTHS).all():
        return np.where(values, "True", "False")
    meant = {*options.classes, "none", *(["-"] if "+" in names.values else [])}
    meant |= set() if is_number.any() else {"None", "NONE"}
    is_gap = (folded.isin(MISSING) & ~names.isin(meant)).to_numpy()
    _refuse_gaps(path, cells.to_frame(), is_gap[codes, None])
    if is_number.all():
        return values
    return _in_one_spelling(names, np.bincount(codes), options).to_numpy(str)[codes]


def _in_one_spelling(names: pd.Series, counts: np.ndarray, options: Options) -> pd.Series:
    """Give names that differ only in case, spacing or a last period their commonest spelling."""
    totals = pd.Series(counts).groupby(names).transform("sum")
    keys = [
        " ".join(unicodedata.normalize("NFKC", n).casefold().rstrip(".").split()) for n in names
    ]
    commonest = totals.groupby(keys).transform("idxmax").to_numpy()
    # Letters and genotypes differ by their case, and there no spelling is a rare slip.
    is_apart = (names.str.len().max() <= 2) & (5 * totals >= totals.to_numpy()[commonest])
    return names.where(is_apart | names.isin(options.classes), names.to_numpy()[commonest])
