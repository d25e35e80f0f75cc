"""A bound together with what may be concluded from it, and arithmetic in log space."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

__all__ = ["Bound"]


@dataclass(frozen=True)
class Bound:
    """A number that a theorem gives.

    Attributes:
        log: its natural logarithm, which stays finite where the value would overflow.
        trivial: the value from which it says nothing, such as 1 for a probability.
        shape_only: it rests on an unknown constant, so only its trends mean anything.
        unmet: the preconditions that fail. With any, the theorem does not apply.
        terms: the parts of a maximum or a sum.
    """

    name: str
    log: float
    trivial: float = math.inf
    shape_only: bool = False
    unmet: tuple[str, ...] = ()
    terms: dict[str, float] = field(default_factory=dict)

    @property
    def value(self) -> float:
        return exp(self.log)

    @property
    def log10(self) -> float:
        return self.log / math.log(10)

    @property
    def vacuous(self) -> bool:
        return self.log >= math.log(self.trivial)

    @property
    def caveats(self) -> list[str]:
        found = [f"does not apply: needs {condition}" for condition in self.unmet]
        if self.shape_only:
            found.append("shape only: the constant is unknown")
        if self.vacuous:
            found.append(f"vacuous: the trivial bound is {self.trivial:.3g}")
        return found

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        huge = math.isinf(self.value) and math.isfinite(self.log)
        number = f"10^{self.log10:.1f}" if huge else f"{self.value:.4g}"
        return f"{self.name}: {number}" + "".join(f" ({caveat})" for caveat in self.caveats)


def log(value: float) -> float:
    return -math.inf if value == 0 else math.log(value)


def exp(value: float) -> float:
    return math.inf if value > math.log(sys.float_info.max) else math.exp(value)


def log_product(factors: Iterable[float]) -> float:
    return sum(log(factor) for factor in factors)


def log_sum(*logs: float) -> float:
    with np.errstate(invalid="ignore"):  # NaN stands for a bound that is undefined
        return float(np.logaddexp.reduce(logs))


def unmet(conditions: dict[str, bool]) -> tuple[str, ...]:
    return tuple(condition for condition, holds in conditions.items() if not holds)


def positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive finite number, not {value}")


def not_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, at least 0, not {value}")


def probability(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < 1:
            raise ValueError(f"{name} must lie strictly between 0 and 1, not {value}")
