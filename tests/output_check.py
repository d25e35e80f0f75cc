"""Compare notebook outputs and tables: the words exactly, the numbers to within rounding."""

import re

import pandas as pd

from stablib.measurements.distances import unpacked
from stablib.progress import without_progress

TOLERANCE = 0.01
UNREPEATABLE = ["seconds", "hardware", "result", "image", "point"]  # the last two hold pixels
NUMBER = re.compile(r"(?<![A-Za-z\d.])(?<![A-Za-z]-)[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


def visible(outputs):
    """What a reader sees. A figure is its title, since pixels differ between machines."""
    parts = []
    for output in outputs:
        if output["output_type"] == "stream":
            parts.append(without_progress(output["text"]))
        else:
            data = output.get("data", {})
            parts.append(
                f" <{' '.join(sorted(data))}> {data.get('text/plain', output.get('ename'))} "
            )
    return "".join(parts)


def words(text):
    return " ".join(NUMBER.sub("#", text).split())


def last_digit(number):
    mantissa, _, exponent = number.partition("e")
    return 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))


def differences(expected, got):
    """A number with decimals may be off by one in its last digit, unless that is over 1% of it."""
    if words(expected) != words(got):
        return [f"The text differs. Expected:\n{expected}\nGot:\n{got}"]
    found = []
    for old, new in zip(NUMBER.findall(expected), NUMBER.findall(got), strict=True):
        allowed = min(("." in old) * last_digit(old), TOLERANCE * abs(float(old)))
        if abs(float(old) - float(new)) > allowed * (1 + 1e-9):
            found.append(f"Expected {old} within {allowed:g}, got {new}.")
    return found


def pinned(path):
    """The columns of a result table that must repeat. Figures are drawn from them."""
    table = pd.read_csv(path).drop(columns=UNREPEATABLE, errors="ignore")
    for column in {"correct", "lower", "upper"} & set(table.select_dtypes(exclude="number")):
        table[column] = [unpacked(text).sum() for text in table[column]]
    if "network" in table:  # on steps, rounding decides which boundary a search ends at
        searched = table.columns.intersection(["mean", "stderr", "default", "high"])
        table.loc[table["network"] == "Heaviside MLP", searched] = float("nan")
    return table


def table_differences(expected, got):
    try:
        pd.testing.assert_frame_equal(got, expected, check_dtype=False, rtol=TOLERANCE, atol=1e-9)
    except AssertionError as error:
        return [str(error)]
    return []
