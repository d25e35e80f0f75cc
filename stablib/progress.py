"""Progress lines that reach both the notebook and the terminal."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

PREFIX = "[stablib] "  # marks the lines that reports and output checks leave out


def say(message: str) -> None:
    # A Jupyter kernel copies descriptor 2 to the cell and to its terminal; sys.stderr would reach
    # the cell only. Worker processes inherit the descriptor too.
    with suppress(OSError):
        os.write(2, f"{PREFIX}{' '.join(message.splitlines())}\n".encode())


def throttled(seconds: float = 10.0) -> Callable[[str], None]:
    """A `say` that stays silent until `seconds` have passed since it last spoke."""
    last = time.monotonic()

    def report(message: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            say(message)
            last = time.monotonic()

    return report


def without_progress(text: str) -> str:
    return "".join(line for line in text.splitlines(True) if not line.startswith(PREFIX))
