"""The cells of a table file, and which of its lines are titles, column names and samples."""

import io
import math
import re
from pathlib import Path

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd

from stablib.tools.readers.numerals import NUMBER, numbers
from stablib.tools.readers.options import Options

LABEL_NAMES = {"label", "labels", "class", "target", "y", "digit", "category"}
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
# Among more, a short file is often misread. The first wins wherever it fits.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1251"]
_PADDING = " \t\xa0\x1a\u200b"  # with the no-break and zero-width spaces, and DOS's end of file
_HEAD = 200  # lines that decide the delimiter and the header
_FAR = 3  # times a column's own range: a first line this far from it is hardly a sample


def read_samples(path: Path, options: Options, notes: list[str]) -> pd.DataFrame:
    """Return the samples as text, by line number. Unnamed columns are numbered from 1."""
    try:
        cells = _cells(path, options, notes).fillna("").astype(str)
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"{path} cannot be read as a table: {error}") from None
    cells = cells.apply(lambda column: column.str.strip(_PADDING)).set_axis(cells.index + 1)
    cells = cells[cells.ne("").any(axis=1)]
    if cells.empty:
        raise ValueError(f"{path} has no rows; it needs one sample on each line")
    first, has_header = _first_line(path, cells.head(_HEAD), options, notes)
    names, body = cells.loc[first], cells.loc[first:]
    is_header = body.eq(names).all(axis=1) & (has_header and not _is_sample(names))
    is_header[first] = has_header
    samples = body.loc[~is_header, body.ne("").any()]
    if samples.empty:
        raise ValueError(f"{path} has no rows of numbers; it needs one sample on each line")
    if len(left_out := cells.drop(index=[first, *samples.index])):
        shown = [f"line {n}, {' '.join(row).strip()[:40]!r}" for n, row in left_out[:5].iterrows()]
        notes.append(
            f"{len(left_out)} title lines or repeated headers of {path.name} were left out: "
            f"{'; '.join(shown)}."
        )
    numbered = [str(k + 1) for k in range(samples.shape[1])]
    return samples.set_axis(list(names[samples.columns]) if has_header else numbered, axis=1)


def _cells(path: Path, options: Options, notes: list[str]) -> pd.DataFrame:
    if path.suffix.lower() == ".parquet":
        table = pd.read_parquet(path)
        return pd.DataFrame(np.vstack([table.columns, table.to_numpy(object)]))
    if path.suffix.lower() == ".xlsx":
        sheets = pd.read_excel(
            path, [*options.keys] or None, header=None, na_filter=False, dtype=str
        )
        if len(filled := [name for name, table in sheets.items() if table.size]) != 1:
            raise ValueError(f"its sheets with data are {filled}; name one with --keys")
        return sheets[filled[0]]
    known = [options.encoding] if options.encoding else ENCODINGS
    readings = charset_normalizer.from_path(path, cp_isolation=known, threshold=math.inf)
    found = next((r for r in readings if known[0] in r.could_be_from_charset), readings.best())
    if found is None or "\0" in str(found):
        raise ValueError("its encoding is unknown; name it with --encoding, or save as UTF-8")
    # numpy.savetxt begins its header with "# ".
    lines = re.sub(r"(?m)^# (?![-+.\d])", "", io.StringIO(str(found), newline=None).read()).split(
        "\n"
    )
    dialect = clevercsv.Sniffer().sniff("\n".join(lines[:_HEAD]), [*",;\t| "])
    delimiter = (dialect and dialect.delimiter) or ","
    notes.append(f"{path.name} was read as {found.encoding} (--encoding), cut at {delimiter!r}.")
    return pd.read_csv(
        io.StringIO("\n".join(lines)),
        sep=delimiter,
        names=range(1 + max(line.count(delimiter) for line in lines)),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )


def _first_line(
    path: Path, head: pd.DataFrame, options: Options, notes: list[str]
) -> tuple[int, bool]:
    """Return the line below any titles, and whether it holds the columns' names."""
    filled = head.ne("").sum(axis=1)
    is_full = 2 * filled > filled.mode().max()  # a title is shorter
    is_sample = head.apply(_is_sample, axis=1)
    worded = head.index[is_full & ~(is_full & is_sample).cummax()]
    if len(worded):
        return worded[-1], options.header is not False
    # A short line that begins with a gap may be a sample, and must not vanish as a title.
    first = (is_sample & (is_full | head.iloc[:, 0].eq(""))).idxmax()
    if options.header is not None or path.suffix.lower() == ".parquet":
        return first, options.header is not False
    return first, _holds_names(path, head.loc[first:], notes)


def _is_sample(line: pd.Series) -> bool:
    """A sample is mostly values, present or missing."""
    words = MISSING | {"true", "false"}
    cells = [cell.lower() for cell in line if cell]
    return 2 * sum(bool(NUMBER.fullmatch(cell)) or cell in words for cell in cells) >= len(cells)


def _holds_names(path: Path, lines: pd.DataFrame, notes: list[str]) -> bool:
    """Say whether a first line of numbers names the columns, or ask if that is unclear."""
    line, first = lines.index[0], lines.iloc[0]
    if (first.str.lower().isin(LABEL_NAMES - {"y"}) & lines[1:].ne(first).all()).any():
        return True
    cells = pd.Series(lines.to_numpy().ravel()).str.replace(",", ".")
    values = pd.DataFrame(numbers(cells, ".").reshape(lines.shape))
    values = values.loc[:, values.iloc[0].notna()]
    own, below = values.iloc[0], values[1:]
    if len(own) > 2 and own.tolist() == list(range(len(own))):
        notes.append(f"Line {line} counts from 0, so it names the columns; --header sets this.")
        return True
    is_far = (own - below.median()).abs() > _FAR * (below.max() - below.min())
    counts = [_counts_evenly(row) for row in values.to_numpy()]
    if (len(below) > 2 and is_far.mean() > 0.5) or (counts[0] and np.mean(counts) <= 0.5):
        raise ValueError(
            f"line {line} of {path} ({', '.join(first[:6])}) could be column names or a sample. "
            "Pass --header yes or --header no."
        )
    return False


def _counts_evenly(row: np.ndarray) -> bool:
    """Say whether it steps evenly, as years do. The last column may be the label's."""
    steps = np.diff(row[: max(3, len(row) - 1)])
    return len(steps) > 1 and steps[0] != 0 and np.allclose(steps, steps[0])
