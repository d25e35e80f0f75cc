"""Long loops whose finished parts outlast a kill, so that a time limit cannot undo them."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from stablib.files import digest, read_tensors, write_tensors
from stablib.progress import counted

T = TypeVar("T")


@dataclass
class _Journal:
    folder: Path
    seconds: float  # the least time between two files
    done: dict[str, Tensor]
    loops: Iterator[int] = field(default_factory=itertools.count)
    unsaved: dict[str, Tensor] = field(default_factory=dict)
    saved_at: float = field(default_factory=time.monotonic)

    def note(self, tensors: dict[str, Tensor]) -> None:
        self.unsaved |= tensors
        if time.monotonic() - self.saved_at >= self.seconds:
            write_tensors(self.folder / f"{digest(list(self.unsaved))}.safetensors", self.unsaved)
            self.unsaved, self.saved_at = {}, time.monotonic()


_JOURNAL: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def checkpointed(folder: Path | None, seconds: float) -> Iterator[None]:
    """Keep finished parts. A loop is known by its turn, so the work must repeat its calls."""
    if folder is None:
        yield
        return
    files = filter(None, map(read_tensors, folder.glob("*.safetensors")))
    token = _JOURNAL.set(_Journal(folder, seconds, {k: v for f in files for k, v in f[0].items()}))
    try:
        yield
    finally:
        _JOURNAL.reset(token)
    shutil.rmtree(folder, ignore_errors=True)


def in_parts(
    task: str,
    parts: Iterable[T],
    work: Callable[[T], Tensor],
    x: Tensor,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Do `work` on each part of the rows x, and join them. It may draw from the generator."""
    journal, results, parts = _JOURNAL.get(), [], list(parts)
    if journal is None:
        return torch.cat([work(part) for part in counted(task, parts)])
    # Another device cuts other parts, and may round its way to other rows.
    loop = digest([next(journal.loops), task, len(parts), x.shape, x.device.type, float(x.sum())])
    token = _JOURNAL.set(None)  # a loop inside a part would have no turn once that part is done
    try:
        for k, part in counted(task, enumerate(parts)):
            if (key := f"{loop}/{k}") in journal.done:
                results.append(journal.done[key].to(x.device))
                if generator:
                    generator.set_state(journal.done[f"{key}/state"])
            else:
                results.append(work(part))
                state = {f"{key}/state": generator.get_state()} if generator else {}
                journal.note({key: results[-1], **state})
    finally:
        _JOURNAL.reset(token)
    return torch.cat(results)
