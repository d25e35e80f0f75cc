"""Tuning is handed the proof's own tensors, since copies would cost too much. It may only read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


@contextmanager
def untouched(*values: Any) -> Iterator[None]:
    """Raise if a tensor within these values is changed in place, which PyTorch counts."""
    versions = [(tensor, tensor._version) for tensor in _tensors_in(values)]
    yield
    if any(tensor._version != version for tensor, version in versions):
        raise RuntimeError(
            "tuning changed a tensor that a proof rests on; this is a bug in stablib"
        )


def ask(proposer: Callable[..., T], *given: Any) -> T:
    """Call a proposer, and check that it left its arguments alone."""
    with untouched(*given):
        return proposer(*given)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Tensor) and not value.is_inference():  # those cannot be changed here
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
