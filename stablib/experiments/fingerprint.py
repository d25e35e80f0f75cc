"""What a user's function computes, as far as that can be read without running it."""

import dis
import functools
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import pairwise
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch

from stablib.engine.files import digest
from stablib.training.runs import Run

PLAIN = (Number, str, bytes, range, slice, PurePath, Enum, np.generic, torch.dtype, type(None))
# The public attributes of a library's object that are taken for its settings.
_SETTING = (*PLAIN, list, tuple, dict, np.ndarray, torch.Tensor)
BOOKKEEPING = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# Stored fingerprints of runs lack these fields, so they count only at other values.
_LATER_FIELDS = (("architecture", None), ("penalty", 0), ("snapshots", ()))
# Stored fingerprints name our modules by these paths. The first pattern that fits applies.
_STORED_PATHS = {
    r"measurements\.distances": "replication.study.distances",
    r"measurements\.controls": "study.controls",
    r"measurements(\.\w+)?": "study.measurements",
    r"bounds\.norms": "certificates.norms",
    r"display\.plots": "lab.plots",
    r"engine\.(.+)": r"\1",
}


def is_from_the_library(function: Callable[..., Any]) -> bool:
    """Say whether it is stablib's own. A wrapper that only borrowed its name is not."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    exported = getattr(module, getattr(function, "__name__", ""), None) is function
    return exported and function.__module__.startswith("stablib.")


def fingerprint(function: Any) -> str:
    """Return a hash of the code, and of the values and neighbouring code that it reads.

    Comments, layout and position play no part. docs/store.md lists what goes unnoticed.
    """
    # Code is followed within the modules that define the function. Beyond lie whole libraries.
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    home = {getattr(inner, "__module__", None), "__main__"}
    home -= {name for name in home if str(name).startswith(("torch.", "stablib."))}
    seen: dict[int, Any] = {}  # holding the values keeps their ids unique

    def is_followed(code: Any) -> bool:
        is_given = code is function and not is_from_the_library(code)
        return is_given or code.__module__ in home or "<" in code.__qualname__  # a lambda, or local

    def describe(value: Any) -> Any:
        if isinstance(value, PLAIN):
            return repr(value)
        if id(value) in seen:
            return "itself"
        seen[id(value)] = value
        description = [type(value).__name__, contents(value)]
        del seen[id(value)]
        return description

    def contents(value: Any) -> Any:
        match value:
            case list() | tuple() | deque() | ValuesView() | KeysView() | pd.Index():
                return [describe(item) for item in value]
            case set() | frozenset():
                return sorted(digest(describe(item)) for item in value)
            case Mapping():
                return describe(list(value.items()))
            case torch.Tensor():
                raw = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8)
                return describe((value.dtype, value.shape, raw.numpy()))
            case np.ndarray() if value.dtype != object:
                return [value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()]
            case np.ndarray():
                return describe(value.tolist())
            case SimpleNamespace() | Namespace():
                return describe(vars(value))
            case pd.DataFrame() | pd.Series():
                return value.to_csv()
            case CodeType():
                arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
                return [value.co_code.hex(), describe((arguments, value.co_names, value.co_consts))]
            case FunctionType() if is_followed(value):
                defaults = value.__defaults__, value.__kwdefaults__
                return describe((value.__code__, defaults, _values_read(value)))
            case functools.partial():
                return describe((value.func, value.args, value.keywords))
            case MethodType():
                return describe((value.__func__, value.__self__))
            case property():
                return describe(value.fget)
            case functools.cached_property():
                return describe(value.func)
            case classmethod() | staticmethod():
                return describe(value.__func__)
            case torch.nn.Module():
                own = {k: v for k, v in vars(value).items() if k not in BOOKKEEPING}
                return describe((type(value), own))
            case type() if is_followed(value):
                members = {k: v for k, v in vars(value).items() if _is_written(k, v)}
                return describe((value.__bases__, members))
            case ModuleType():
                return _stored_path(value.__name__)
            case type():
                return [_stored_path(value.__module__), value.__qualname__]
            case _ if callable(value) and hasattr(value, "__wrapped__"):
                return describe(value.__wrapped__)
            case Run():
                own = {k: v for k, v in vars(value).items() if (k, v) not in _LATER_FIELDS}
                is_home = type(value).__module__ in home
                return describe((type(value), own) if is_home else [type(value), *own.values()])
            case _ if type(value).__module__ in home:
                return describe((type(value), object.__getstate__(value)))
            case _ if is_dataclass(value):
                return describe(
                    [type(value), *(getattr(value, item.name) for item in fields(value))]
                )
        module, name = (getattr(value, key, None) for key in ("__module__", "__qualname__"))
        known_as = [_stored_path(module) if isinstance(module, str) else module, name]
        own = {} if inspect.isroutine(value) else getattr(value, "__dict__", {})
        shown = {k: v for k, v in own.items() if not k.startswith("_") and isinstance(v, _SETTING)}
        return [*known_as, describe(shown)] if shown else known_as

    return digest(describe(function))


def _stored_path(module: str) -> str:
    for today, stored in _STORED_PATHS.items():
        if found := re.fullmatch(rf"stablib\.{today}", module):
            return f"stablib.{found.expand(stored)}"
    return module


def _is_written(name: str, member: Any) -> bool:
    """Say whether a member of a class is its author's, and not Python's bookkeeping."""
    return not name.startswith("__") or isinstance(member, FunctionType)


def _values_read(function: FunctionType) -> dict[str, Any]:
    """Return its outside variables, less those it writes: a log or a counter is no input."""
    instructions = list(_instructions(function.__code__))
    names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            values[name] = cell.cell_contents
    written = {
        this.argval
        for this, following in pairwise(instructions)
        if this.opname in ("STORE_GLOBAL", "STORE_DEREF")
        or (following.argval == "append" and following.opname in ("LOAD_METHOD", "LOAD_ATTR"))
    }
    return {name: values[name] for name in sorted(values.keys() - written)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:  # comprehensions and inner functions
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
