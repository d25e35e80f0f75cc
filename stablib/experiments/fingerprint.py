"""What a user's function computes, as far as that can be read without running it."""

import copy
import functools
import hashlib
import importlib
import inspect
import os
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, ValuesView
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch

from stablib.engine.files import digest
from stablib.experiments.own_code import attributes_read, imports_in, is_own, values_read
from stablib.training.runs import Run

_PLAIN = (Number, str, bytes, range, slice, PurePath, Enum, np.generic, torch.dtype, type(None))
# The public attributes of a library's object that are taken for its settings.
_SETTING = (*_PLAIN, list, tuple, dict, np.ndarray, torch.Tensor)
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# Stored fingerprints of runs lack these fields, so they count only at other values.
_LATER_FIELDS = {"architecture": None, "penalty": 0, "snapshots": ()}
_DATACLASS_METHODS = ("__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__")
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


def fingerprint(function: Any, built: Iterable[torch.nn.Module] = ()) -> str:
    """Return a hash of the code, and of all the user's own code and values that it reaches.

    Comments, layout and position play no part. docs/store.md lists what goes unnoticed.
    `built` holds models that it returned. Their layers show code that it found by name, as
    through `importlib` or a package's registry.
    """
    reader = _Reader(function)
    code = reader.read()
    kinds = dict.fromkeys(type(layer) for model in built for layer in model.modules())
    missed = [k for k in kinds if is_own(k) and k not in reader.met and "<" not in k.__qualname__]
    return fingerprint([code, missed]) if missed else code


@dataclass(frozen=True)
class Imports:
    """What another process takes from the user's files, where it may find other code."""

    names: tuple[tuple[str, str], ...]  # a module, and a name in it
    code: str
    process: int

    @classmethod
    def of(cls, value: Any) -> "Imports":
        (reader := _Reader(value)).read()
        names = tuple(sorted(reader.imported))
        return cls(names, _imported_code(names), os.getpid())

    @functools.cache  # noqa: B019
    def check(self) -> None:
        """Raise if they differ here. Once is enough, and a run may then fill their caches."""
        if os.getpid() != self.process and _imported_code(self.names) != self.code:
            raise ValueError(
                f"{', '.join(sorted({module for module, _ in self.names}))} on disk is not what "
                "this session imported. Restart it after an edit, or use one local worker."
            )


def _imported_code(names: tuple[tuple[str, str], ...]) -> str:
    return fingerprint([getattr(importlib.import_module(at), name, None) for at, name in names])


class _Reader:
    """Describes the function's own module in place, and the user's other modules after it."""

    def __init__(self, function: Any) -> None:
        inner = inspect.unwrap(function)
        while isinstance(inner, functools.partial):
            inner = inspect.unwrap(inner.func)
        home = {getattr(inner, "__module__", None), "__main__"}
        self.home = {name for name in home if not str(name).startswith(("torch.", "stablib."))}
        self.opened = function  # it is followed, wherever it is defined
        self.seen: dict[int, Any] = {}  # holding the values keeps their ids unique
        self.later: dict[int, Any] = {}  # each is read once, however many paths lead to it
        self.modules: dict[str, ModuleType] = {}
        self.names = {"__getattr__"}  # that the code may read from those modules
        self.met: set[Any] = set()  # the user's functions and classes
        self.imported: set[tuple[str, str]] = set()

    def read(self) -> str:
        first, rest = self.describe(self.opened), dict[Any, Any]()
        while unread := [item for item in self._reached() if item[0] not in rest]:
            for key, self.opened in unread:
                rest[key] = self.describe(self.opened)
        return digest([first, list(rest.items())] if rest else first)

    def _reached(self) -> Iterator[tuple[Any, Any]]:
        yield from enumerate(self.later.values())
        for path, module in self.modules.items():
            for name, value in vars(module).items():
                if name.startswith("__") and name != "__getattr__":
                    continue
                if name in self.names or "__dict__" in self.names:
                    self._note_import(module, name)
                    yield (path, name), [value]

    def _note_import(self, module: ModuleType | None, name: str) -> None:
        """A worker is sent the code of `__main__`, and imports any other module for itself."""
        path = getattr(module, "__name__", "__main__")
        if path != "__main__" and sys.modules.get(path) is module and name in vars(module):
            self.imported.add((path, name))

    def _is_followed(self, code: Any) -> bool:
        is_given = code is self.opened and not is_from_the_library(code)
        return is_given or code.__module__ in self.home or "<" in code.__qualname__  # or local

    def _defer(self, value: Any) -> int:
        self.later.setdefault(id(value), value)
        return list(self.later).index(id(value))

    def describe(self, value: Any) -> Any:
        if is_own(kind := type(value)) and not isinstance(value, type):
            is_data = isinstance(value, Enum | tuple | list | dict)  # described without its class
            has_methods = is_data and any(map(_is_own_function, vars(kind).values()))
            if has_methods or not self._is_followed(kind):
                self._defer(kind)
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self.seen:
            return "itself"
        if isinstance(value, FunctionType | type) and is_own(value):
            self.met.add(value)
            self._note_import(sys.modules.get(value.__module__), value.__qualname__)
            if not self._is_followed(value):
                return ["own", self._defer(value)]
        self.seen[id(value)] = value
        description = [type(value).__name__, self._contents(value)]
        del self.seen[id(value)]
        return description

    def _contents(self, value: Any) -> Any:
        describe = self.describe
        match value:
            case list() | tuple() | deque() | ValuesView() | KeysView() | pd.Index():
                return [describe(item) for item in value]
            case set() | frozenset():
                items = sorted(value, key=lambda item: getattr(item, "__qualname__", ""))
                return sorted(digest(describe(item)) for item in items)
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
                self.names |= attributes_read(value)
                arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
                return [value.co_code.hex(), describe((arguments, value.co_names, value.co_consts))]
            case FunctionType() if self._is_followed(value):
                for module in imports_in(value):
                    describe(module)
                defaults = value.__defaults__, value.__kwdefaults__
                return describe((value.__code__, defaults, values_read(value)))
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
                own = {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}
                for name, hooks in vars(value).items():
                    if name.endswith("_hooks") and isinstance(hooks, dict):
                        self._defer_own(hooks)
                return describe((type(value), own))
            case type() if self._is_followed(value):
                return describe((value.__bases__, self._members(value)))
            case ModuleType():
                self.modules |= {value.__name__: value} if is_own(value) else {}
                return _stored_path(value.__name__)
            case type():
                return [_stored_path(value.__module__), value.__qualname__]
        return self._instance(value)

    def _instance(self, value: Any) -> Any:
        kind, describe = type(value), self.describe
        if callable(value) and hasattr(value, "__wrapped__"):
            if is_own(kind):
                self._defer(kind)
                self._defer(vars(value))
            return describe(value.__wrapped__)
        is_written = kind.__module__ in self.home or is_own(kind)
        if isinstance(value, Run) and not hasattr(kind, "__slots__"):
            state = {k: v for k, v in vars(value).items() if (k, v) not in _LATER_FIELDS.items()}
            return describe((kind, state) if is_written else [kind, *state.values()])
        if is_written:
            return describe((kind, object.__getstate__(value)))
        if is_dataclass(value):
            return describe([kind, *(getattr(value, item.name) for item in fields(value))])
        module, name = (getattr(value, key, None) for key in ("__module__", "__qualname__"))
        known_as = [_stored_path(module) if isinstance(module, str) else module, name]
        held = {} if inspect.isroutine(value) else getattr(value, "__dict__", {})
        self._defer_own(held)
        shown = {k: v for k, v in held.items() if not k.startswith("_") and isinstance(v, _SETTING)}
        return [*known_as, describe(shown)] if shown else known_as

    def _defer_own(self, held: Mapping[Any, Any]) -> None:
        """A library's object may hold the user's code, as `transforms.Lambda` does."""
        for each in held.values():
            if _is_own_function(each) or is_own(each):
                self._defer(each)

    def _members(self, kind: type) -> dict[str, Any]:
        """Return its author's members, without Python's bookkeeping."""
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith("__") or isinstance(member, FunctionType)
        }
        if issubclass(kind, Run) and "__dataclass_fields__" in vars(kind):
            # Its generated methods list every field, so generate them as they were stored.
            kept = [(f.name, f.type, copy.copy(f)) for f in fields(kind)]
            kept = [field for field in kept if field[0] not in _LATER_FIELDS]
            body = {"__module__": kind.__module__, "__post_init__": None}
            twin = make_dataclass(kind.__name__, kept, frozen=True, namespace=body)
            self.seen[id(twin)] = twin
            for name in members.keys() & _DATACLASS_METHODS:
                if inspect.unwrap(members[name]).__code__.co_filename == "<string>":
                    members[name] = vars(twin)[name]
        return members


def _is_own_function(value: Any) -> bool:
    match value:
        case functools.partial(func=inner) | property(fget=inner) | MethodType(__func__=inner):
            return _is_own_function(inner)
    return isinstance(value, FunctionType) and is_own(value)


def _stored_path(module: str) -> str:
    for today, stored in _STORED_PATHS.items():
        if found := re.fullmatch(rf"stablib\.{today}", module):
            return f"stablib.{found.expand(stored)}"
    return module
