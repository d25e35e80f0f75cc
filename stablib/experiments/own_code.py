"""Which code is the user's own, and what a function takes from outside itself."""

import dis
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


def is_own(value: Any) -> bool:
    """Say whether a module, function, class or instance is from no installed package."""
    if isinstance(value, FunctionType):  # a decorator may have changed its `__module__`
        return _is_own_scope(value.__globals__)
    if isinstance(value, ModuleType):
        return _is_own_scope(vars(value))
    kind = value if isinstance(value, type) else type(value)
    if not isinstance(kind.__module__, str) or kind.__module__.startswith("_cython"):
        return False
    module = sys.modules.get(kind.__module__)
    return _is_own_scope(vars(module) if module else {"__name__": kind.__module__})


def _is_own_scope(names: dict[str, Any]) -> bool:
    place = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    return _is_own_place(str(names.get("__name__")), place)


@functools.cache
def _is_own_place(module: str, place: str | None) -> bool:
    package = module.partition(".")[0]
    if package in ("stablib", "torch", "__main__"):  # wherever they lie
        return package == "__main__"
    if place is None:  # built in, or a part of a compiled package, or made from a string
        root = sys.modules.get(package) if package != module else None
        return package not in sys.stdlib_module_names and (root is None or is_own(root))
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)
    return not (is_installed or Path(place).is_relative_to(sysconfig.get_path("stdlib")))


def imports_in(function: FunctionType) -> Iterator[ModuleType]:
    """Carry out those imports in its body that lead to the user's own modules."""
    steps, scope = list(_instructions(function.__code__)), function.__globals__
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(Exception):  # training reports it, if that line is ever reached
                if level.argval or _is_own_package(step.argval.partition(".")[0]):
                    yield __import__(step.argval, scope, None, names.argval, level.argval)


def _is_own_package(name: str) -> bool:
    """Find out without importing it, since an installed package may be slow to load."""
    if name in sys.modules:
        return is_own(sys.modules[name])
    if (spec := importlib.util.find_spec(name)) is None:
        return False
    folders = spec.submodule_search_locations or ()
    return _is_own_place(name, spec.origin if spec.has_location else next(iter(folders), None))


def attributes_read(code: CodeType) -> set[str]:
    """Return the names that it may read from a module, with `__dict__` for any name at all."""
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    names = {step.argval for step in dis.get_instructions(code) if step.opname in reads}
    return names | ({"__dict__"} if {"getattr", "vars", "getmembers"} & {*code.co_names} else set())


def values_read(function: FunctionType) -> dict[str, Any]:
    """Return its outside variables, less those it writes: a log or a counter is no input."""
    steps = list(_instructions(function.__code__))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    # The body of a class reads globals in this way, and always reads its module's name.
    names |= {step.argval for step in steps if step.opname == "LOAD_NAME"} - {"__name__"}
    values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            values[name] = cell.cell_contents
    written = {
        this.argval
        for this, following in pairwise(steps)
        if this.opname in ("STORE_GLOBAL", "STORE_DEREF")
        or (this.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and following.argval == "append")
    }
    return {name: values[name] for name in sorted(values.keys() - written)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:  # comprehensions, classes and inner functions
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
