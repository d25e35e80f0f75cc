"""The order in which a measurement's work is done, and how it ends early with what it has.

A measurement is a sequence of steps, from cheap to costly. Each can only narrow the bracket, so the
work may stop anywhere. No clock chooses a step or its size, so results repeat. A limit in seconds
is a deadline that only stops: a longer one does the same work, and then more.
"""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from stablib.engine.progress import repeating, say
from stablib.engine.resuming import in_parts, is_being_stored

T = TypeVar("T")
_FIRST_REPORT, _LONGEST_SILENCE = 3.0, 12.0  # seconds
_FIRST_OF_SIZE, _FIRST_OF_ROWS = 1 / 16, 1 / 4  # the most that a step under a deadline starts with

_DEADLINE = ContextVar("deadline", default=math.inf)
_IS_NESTED = ContextVar("is_nested", default=False)


class CutShort(UserWarning):
    """A measurement ended early. Its bound holds, and may be far looser than usual."""


class _OutOfTime(BaseException):
    """Like Ctrl-C, it must pass through a model's own `except Exception`."""


STOPS = (_OutOfTime, KeyboardInterrupt)


def check_time() -> None:
    """Stop the work under way if the deadline has passed. Every long loop calls this."""
    if time.monotonic() > _DEADLINE.get():
        raise _OutOfTime


def time_left() -> float:
    """Return the seconds until the deadline, for work that cannot call `check_time`."""
    return max(0.0, _DEADLINE.get() - time.monotonic())


@dataclass(frozen=True)
class Step:
    """One way to narrow the bracket of some rows.

    Attributes:
        size: the most rows to take at once.
        work: returns new bounds for some of the rows. It may `keep` early ones on its way.
        keep: takes rows and their bounds, and keeps those that are better than before.
        generator: the one that `work` draws from, so that a stored measurement can resume.
    """

    name: str
    rows: Tensor
    size: int
    work: Callable[[Tensor], Tensor]
    keep: Callable[[Tensor, Tensor], None]
    generator: torch.Generator | None = None


def in_turn(*sides: Iterator[Step]) -> Iterator[Step]:
    """Take a step from each side in turn. None is asked for its next one before it is due."""
    waiting = deque(sides)
    while waiting:
        side = waiting.popleft()
        if step := next(side, None):
            yield step
            waiting.append(side)


class Schedule:
    """The time of one call. `cut_short` says afterwards what was left undone, if anything."""

    def __init__(self, seconds: float | None = None, keeps_partial: bool = False) -> None:
        check_seconds(seconds)
        self.seconds, self.started = seconds, time.monotonic()
        self.keeps_partial = keeps_partial  # after Ctrl-C
        self.cut_short: str | None = None
        self._is_in_spare_time, self._next_report = False, 0.0
        self._step: Step | None = None
        self._rows_done, self._step_started = 0, self.started

    def take(
        self, steps: Iterable[Step], spare: Iterable[Step], widths: Callable[[], Tensor]
    ) -> None:
        """Call `run_to_deadline` if there is one, and else `run`."""
        if self.seconds is None:
            self.run(steps)
        else:
            self.run_to_deadline(steps, spare, widths)

    def run(self, steps: Iterable[Step]) -> None:
        """Take every step, in parts that a stored measurement can resume from."""
        with self._interruptible():
            for step in self._begun(steps):
                parts = step.rows.tensor_split(math.ceil(len(step.rows) / step.size))
                found = in_parts(
                    step.name, parts, self._part, step.rows, step.generator, is_quiet=True
                )
                step.keep(step.rows, found)  # for the parts that an earlier process did

    def run_to_deadline(
        self, steps: Iterable[Step], spare: Iterable[Step], widths: Callable[[], Tensor]
    ) -> None:
        """Take the steps, and then the spare ones, which a call without a limit leaves out.

        `widths` gives each row's bracket, and 0 where no more is needed.
        """
        assert self.seconds
        try:
            with self._interruptible(), _setting(_DEADLINE, self.started + self.seconds):
                for step in self._begun(steps):
                    self._widest_first(step, widths())
                self._is_in_spare_time = True
                for step in self._begun(spare):
                    self._widest_first(step, widths())
        except _OutOfTime:
            self._stop("the time ran out")

    def warn_if_cut_short(self, what: str, stacklevel: int = 4) -> None:
        """For a result that is a bare number, and cannot say so itself."""
        if self.cut_short and not self._is_in_spare_time:
            warnings.warn(f"{what}: {self.cut_short}", CutShort, stacklevel)

    def _begun(self, steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            if len(step.rows):
                self._step, self._rows_done, self._step_started = step, 0, time.monotonic()
                yield step
                self._step = None

    def _widest_first(self, step: Step, widths: Tensor) -> None:
        """The parts start small and double, since the one that the deadline stops may be lost."""
        check_time()
        rows = step.rows[widths[step.rows] != 0]
        rows = rows[widths[rows].argsort(descending=True, stable=True)]
        self._rows_done = len(step.rows) - len(rows)
        size = max(1, int(min(_FIRST_OF_SIZE * step.size, _FIRST_OF_ROWS * len(rows))))
        while len(rows):
            self._part(rows[:size])
            rows, size = rows[size:], min(2 * size, step.size)

    def _part(self, rows: Tensor) -> Tensor:
        assert self._step
        self._step.keep(rows, found := self._step.work(rows))
        self._rows_done += len(rows)
        return found

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self.keeps_partial:
                raise
            self._stop("it was interrupted")

    def _stop(self, cause: str) -> None:
        self.cut_short = f"{cause} when {self._position()}" if self._step else cause

    def _position(self) -> str:
        if step := self._step:
            return f"{step.name} had reached {self._rows_done} of {len(step.rows)} rows"
        return "preparing the next step"

    def _report(self) -> None:
        if (spent := time.monotonic() - self.started) >= self._next_report:
            step, done, left = self._step, self._rows_done, ""
            if self.seconds:
                left = f", {max(0, self.seconds - spent):.0f} s left"
            elif step and done:
                each = (time.monotonic() - self._step_started) / done
                left = f", about {each * (len(step.rows) - done):.0f} s more for this step"
            say(f"{spent:.0f} s: {self._position()}{left}")
            self._next_report = spent + min(spent / 2, _LONGEST_SILENCE)


@contextmanager
def scheduled(seconds: float | None = None, keeps_partial: bool = False) -> Iterator[Schedule]:
    """Start a call's clock, and report its progress.

    `keeps_partial` is for a result that can say that Ctrl-C cut it short. Even so, Ctrl-C is passed
    on where the result would be stored, or built on, as if it were whole.
    """
    is_nested = _IS_NESTED.get()
    schedule = Schedule(seconds, keeps_partial and not (is_nested or is_being_stored()))
    reporting = nullcontext() if is_nested else repeating(schedule._report, _FIRST_REPORT)
    with reporting, _setting(_IS_NESTED, True):
        yield schedule


def within(seconds: float | None, work: Callable[[], T]) -> T | None:
    """Do work that has no partial result. Returns None if it would take longer than this."""
    with suppress(_OutOfTime), _setting(_DEADLINE, time.monotonic() + (seconds or math.inf)):
        return work()
    return None


def check_seconds(seconds: Any) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"seconds must be a positive number, or None for no limit: {seconds!r}")


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
