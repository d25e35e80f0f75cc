"""Progress lines for work that has no steps to count."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from stablib.engine.progress import PREFIX, repeating, say

__all__ = ["say", "working"]


@contextmanager
def working(task: str, seconds: float = 15.0) -> Iterator[None]:
    """Announce a task that has no steps to count, and keep saying that it is still going."""
    started = time.monotonic()
    say(task)
    with repeating(lambda: say(f"{task} ({time.monotonic() - started:.0f} s so far)"), seconds):
        yield


def without_progress(text: str) -> str:
    noise = PREFIX, "HighsMipSolverData"  # SciPy's solver prints that, however it is set
    return "".join(line for line in text.splitlines(True) if not line.startswith(noise))
