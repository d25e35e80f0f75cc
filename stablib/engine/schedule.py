"""The order in which a measurement's work is done, and how it ends early with what it has.

A measurement offers a *ladder* of steps for each side of its bracket, from cheap to costly. Each
step can only narrow the bracket, so the work may stop anywhere. Without a limit the steps go in a
fixed order and no clock steers them, so results repeat. With one, the clock and the bracket do.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from stablib.engine.progress import repeating, say
from stablib.engine.resuming import in_parts, is_being_stored

T = TypeVar("T")
ALLOWANCE = 600.0  # estimated seconds of one core, within which an unlimited call plans its proofs
_FIRST_REPORT, _LONGEST_SILENCE = 3.0, 12.0  # seconds
_FIRST_PART, _GROWTH = 16, 8  # a step's parts start this many times too small, and grow so fast
_PART_SHARE = 0.25  # of the time left that a part aims to take
_TURN_SHARE = 0.6  # of it after which a part is stopped, while the other side is waiting

_DEADLINE = ContextVar("deadline", default=math.inf)
_ALLOWANCE = ContextVar("allowance", default=ALLOWANCE)
_IS_NESTED = ContextVar("is_nested", default=False)


class CutShort(UserWarning):
    """A measurement ended early. Its bound holds, and may be far looser than usual."""


class _OutOfTime(BaseException):
    """Like Ctrl-C, it must pass through a model's own `except Exception`."""


STOPS = (_OutOfTime, KeyboardInterrupt)


def check_time() -> None:
    """Stop the part under way if its time is up. Every long loop calls this."""
    if time.monotonic() > _DEADLINE.get():
        raise _OutOfTime


@dataclass(frozen=True)
class Step:
    """One way to narrow the bracket of some rows.

    Attributes:
        size: the most rows to take at once.
        work: returns new bounds for some of the rows. It may `keep` early ones on its way.
        keep: takes rows and their bounds, and keeps those that are better than before.
        is_extra: it goes beyond what the call would do without a limit.
        is_whole: it costs the same for one row as for all.
        generator: the one that `work` draws from, so that a stored measurement can resume.
    """

    name: str
    rows: Tensor
    size: int
    work: Callable[[Tensor], Tensor]
    keep: Callable[[Tensor, Tensor], None]
    is_extra: bool = False
    is_whole: bool = False
    generator: torch.Generator | None = None


@dataclass
class _Side:
    """How far a ladder has got."""

    ladder: Iterator[Step]
    step: Step | None = None
    pending: Tensor = field(default_factory=lambda: torch.zeros(0, device="cpu"))
    steps_begun: int = 0
    size: int = 1  # of the next part
    rate: float = math.inf  # of narrowing for each second, in the last part
    seconds: float = 0.0

    def has_work(self) -> bool:
        """Go on to the next step if this one is done, and say whether there is one."""
        while len(self.pending) == 0:
            self.step = next(self.ladder, None)
            if self.step is None:
                return False
            self.pending, self.steps_begun = self.step.rows, self.steps_begun + 1
            self.size = max(1, self.step.size // (1 if self.step.is_whole else _FIRST_PART))
            self.rate = math.inf
        return True

    @property
    def urgency(self) -> tuple[bool, float]:
        """The first steps come first, and share the time. Then it goes where it gains most."""
        return (True, -self.seconds) if self.steps_begun == 1 else (False, self.rate)

    def __str__(self) -> str:
        assert self.step
        count = len(self.step.rows)
        return f"{self.step.name} had reached {count - len(self.pending)} of {count} rows"


class Schedule:
    """The time of one call. `cut_short` says afterwards what was left undone, if anything."""

    def __init__(self, seconds: float | None = None, keeps_partial: bool = False) -> None:
        check_seconds(seconds)
        self.seconds, self.started = seconds, time.monotonic()
        self.keeps_partial = keeps_partial  # after Ctrl-C
        self.cut_short: str | None = None
        self.undone: list[Step] = []
        self._doing = "reading the model"

    @property
    def is_timed(self) -> bool:
        return self.seconds is not None

    def left(self) -> float:
        """Return the seconds that the remaining steps may plan for."""
        if self.seconds is None:
            return _ALLOWANCE.get()
        return max(0.0, self.started + self.seconds - time.monotonic())

    def run(self, *ladders: Iterable[Step], widths: Callable[[], Tensor] | None = None) -> None:
        """Climb the ladders. `widths` gives each row's bracket, and 0 where no more is needed."""
        sides, cause = [_Side(iter(ladder)) for ladder in ladders], "the time ran out"
        try:
            if widths and self.is_timed:
                self._by_the_clock(sides, widths)
            else:
                self._in_turn(sides)
        except _OutOfTime:
            if not self.is_timed:  # so the limit is that of an outer call
                raise
        except KeyboardInterrupt:
            if not self.keeps_partial:
                raise
            cause = "it was interrupted"
        else:
            return
        unfinished = [side for side in sides if side.step and len(side.pending)]
        self.undone = [side.step for side in unfinished if side.step]
        where = " and ".join(map(str, unfinished))
        self.cut_short = f"{cause} when {where}" if where else cause

    def warn_if_cut_short(self, what: str, stacklevel: int = 4) -> None:
        """For a result that is a bare number, and cannot say so itself."""
        if self.cut_short and not (self.undone and all(step.is_extra for step in self.undone)):
            warnings.warn(f"{what}: {self.cut_short}", CutShort, stacklevel)

    def _in_turn(self, sides: list[_Side]) -> None:
        while sides := [side for side in sides if side.has_work()]:
            for side in sides:
                self._whole_step(side)

    def _whole_step(self, side: _Side) -> None:
        step, started = side.step, time.monotonic()
        assert step

        def work(rows: Tensor) -> Tensor:
            self._announce(side, started)
            step.keep(rows, found := step.work(rows))
            side.pending = side.pending[len(rows) :]
            return found

        parts = step.rows.tensor_split(math.ceil(len(step.rows) / step.size))
        found = in_parts(step.name, parts, work, step.rows, step.generator, is_quiet=True)
        step.keep(step.rows, found)  # for the parts that an earlier process did
        side.pending = side.pending[:0]

    def _by_the_clock(self, sides: list[_Side], widths: Callable[[], Tensor]) -> None:
        waiting = sides
        with _setting(_DEADLINE, time.monotonic() + self.left()):
            while waiting := [side for side in waiting if side.has_work()]:
                check_time()
                side = max(waiting, key=lambda each: each.urgency)
                may_last = self.left() * (_TURN_SHARE if len(waiting) > 1 and side.rate else 1)
                try:
                    with _setting(_DEADLINE, time.monotonic() + may_last):
                        self._part(side, widths)
                except _OutOfTime:
                    side.rate, side.size = 0, max(1, side.size // _GROWTH)
                    side.steps_begun += 1  # even a first step now waits for the other side

    def _part(self, side: _Side, widths: Callable[[], Tensor]) -> None:
        """Work on the widest of the step's rows, and learn from the time that it took."""
        step, before, started = side.step, widths(), time.monotonic()
        assert step
        wide = side.pending[before[side.pending] != 0]
        side.pending = wide[before[wide].argsort(descending=True, stable=True)]
        if len(rows := side.pending[: side.size]) == 0:
            return
        self._announce(side, None)
        step.keep(rows, step.work(rows))
        side.pending, seconds = side.pending[len(rows) :], time.monotonic() - started + 1e-6
        side.rate = float((before - widths()).nan_to_num(0, 0, 0).sum()) / seconds + 1e-30
        side.seconds += seconds
        affordable = int(_PART_SHARE * self.left() * len(rows) / seconds)
        side.size = max(1, min(step.size, _GROWTH * len(rows), affordable))

    def _announce(self, side: _Side, started: float | None) -> None:
        assert side.step
        left, count = len(side.pending), len(side.step.rows)
        self._doing = f"{side.step.name}, {count - left} of {count} rows done"
        if started and left < count:
            seconds = (time.monotonic() - started) * left / (count - left)
            self._doing += f", about {seconds:.0f} s more for this step"

    def _reporter(self) -> Callable[[], None]:
        due = 0.0

        def report() -> None:
            nonlocal due
            if (spent := time.monotonic() - self.started) >= due:
                limit = f" of {self.seconds:g}" if self.seconds else ""
                say(f"{spent:.0f}{limit} s: {self._doing}")
                due = spent + min(spent / 2, _LONGEST_SILENCE)

        return report


@contextmanager
def scheduled(seconds: float | None = None, keeps_partial: bool = True) -> Iterator[Schedule]:
    """Start a call's clock, and report its progress.

    Ctrl-C is passed on where the result would be stored, or built on, as if it were whole.
    """
    is_nested = _IS_NESTED.get()
    schedule = Schedule(seconds, keeps_partial and not (is_nested or is_being_stored()))
    reporting = nullcontext() if is_nested else repeating(schedule._reporter(), _FIRST_REPORT)
    with reporting, _setting(_IS_NESTED, True):
        yield schedule


def within(seconds: float | None, work: Callable[[], T]) -> T | None:
    """Do work that has no partial result. Returns None if it would take longer than this."""
    with suppress(_OutOfTime), _setting(_DEADLINE, time.monotonic() + (seconds or math.inf)):
        return work()
    return None


def planning_for(seconds: float) -> Any:
    """Within this block, calls without a limit plan for so many estimated seconds."""
    return _setting(_ALLOWANCE, seconds)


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
