"""Progress lines that reach both the notebook and the terminal."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
PREFIX = "[stablib] "  # marks the lines that reports and output checks leave out
_IS_MUTED = ContextVar("is_muted", default=False)


def say(message: str) -> None:
    """Write a line of progress to the terminal."""
    if not _IS_MUTED.get():
        write(f"{PREFIX}{' '.join(message.splitlines())}\n")


def write(text: str) -> None:
    """Write to the terminal, and in a notebook to the cell as well."""
    with suppress(OSError):
        os.write(2, text.encode(errors="replace"))
    # Most kernels copy that descriptor to the cell, but not Colab's, nor any on Windows.
    if hasattr(sys.stderr, "pub_thread") and not hasattr(sys.stderr, "watch_fd_thread"):
        sys.stderr.write(text)


@contextmanager
def muted() -> Iterator[None]:
    token = _IS_MUTED.set(True)
    try:
        yield
    finally:
        _IS_MUTED.reset(token)


def throttled(seconds: float = 10.0) -> Callable[[str], None]:
    """Return a `say` that stays silent until `seconds` have passed since it last spoke."""
    last = time.monotonic()

    def report(message: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            say(message)
            last = time.monotonic()

    return report


def counted(task: str, parts: Iterable[T], seconds: float = 10.0) -> Iterator[T]:
    """Yield the parts of a task. If it takes long, a bar says how much time is left."""
    # Whole lines, since workers share the terminal and a Slurm log cannot redraw.
    lines = SimpleNamespace(write=lambda t: say(t.strip()) if t.strip() else None, flush=tuple)
    form = "{desc}: {percentage:.0f}% {bar:20} about {remaining} left"
    pace = {"delay": seconds, "mininterval": seconds, "miniters": 1, "smoothing": 0}
    pace["position"] = 0  # a nested bar would move the cursor
    yield from tqdm(list(parts), task, file=lines, bar_format=form, leave=False, **pace)


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` at this interval, from another thread, for as long as the block runs."""
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
