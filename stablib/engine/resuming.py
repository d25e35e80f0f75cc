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

from stablib.engine.files import digest, read_tensors, write_tensors
from stablib.engine.progress import counted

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
_IS_STORED = ContextVar("is_stored", default=False)


@contextmanager
def checkpointed(folder: Path | None, seconds: float) -> Iterator[None]:
    """Keep finished parts. A loop is known by its turn, so the work must repeat its calls."""
    files = filter(None, map(read_tensors, folder.glob("*.safetensors") if folder else ()))
    done = {key: tensor for file in files for key, tensor in file[0].items()}
    journal = _JOURNAL.set(_Journal(folder, seconds, done) if folder else None)
    stored = _IS_STORED.set(True)
    try:
        yield
    finally:
        _JOURNAL.reset(journal)
        _IS_STORED.reset(stored)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


def is_being_stored() -> bool:
    """Say whether the work under way is a measurement for the run store."""
    return _IS_STORED.get()


def in_parts(
    task: str,
    parts: Iterable[T],
    work: Callable[[T], Tensor],
    x: Tensor,
    generator: torch.Generator | None = None,
    *,
    is_quiet: bool = False,
) -> Tensor:
    """Do `work` on each part of the rows x, and join them. It may draw from the generator."""
    journal, results, parts = _JOURNAL.get(), [], list(parts)
    numbered = enumerate(parts) if is_quiet else counted(task, enumerate(parts))
    if journal is None:
        return torch.cat([work(part) for _, part in numbered])
    # Another device cuts other parts, and may round its way to other rows.
    loop = digest([next(journal.loops), task, len(parts), x.shape, x.device.type, float(x.sum())])
    token = _JOURNAL.set(None)  # a loop inside a part would have no turn once that part is done
    try:
        for k, part in numbered:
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
