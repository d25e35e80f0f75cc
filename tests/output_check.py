"""Compare notebook outputs: the words exactly, the numbers within a tolerance."""

import re

from stablib.progress import without_progress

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


def form(number):
    """Numbers printed alike drift alike: 12.3 and 45.6 both have the form 00.0."""
    return re.sub(r"\d", "0", number.lstrip("+-"))


def last_digit(number):
    mantissa, _, exponent = number.partition("e")
    return 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))


def differences(expected, got, drift=None):
    """`drift` gives the tolerance of each form of number, for a cell that depends on training.

    Every number with decimals may also differ by one in its last digit, which rounding can cause.
    """
    if words(expected) != words(got):
        return [f"The text differs. Expected:\n{expected}\nGot:\n{got}"]
    found = []
    for old, new in zip(NUMBER.findall(expected), NUMBER.findall(got), strict=True):
        allowed = (drift or {}).get(form(old), 0) + ("." in old) * last_digit(old)
        if abs(float(old) - float(new)) > allowed * (1 + 1e-9):
            found.append(f"Expected {old} within {allowed:g}, got {new}.")
    return found
