"""Keeps programs that were written against a release working. Nothing here is needed to read on.

A released module that has moved still imports, and a released name that has left its module is
still found there. `moved.txt` says where each went, and `retired.py` has those that are not used.
"""

import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")
_LINES = Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()
MOVED = dict(line.split(": ") for line in _LINES if not line.startswith("#"))
_FORMER_FOLDERS = {name.rpartition(".")[0] for name in MOVED}


def formerly(*, positional: bool = False, **renamed: str) -> Callable[[T], T]:
    """Accept what was released, with a warning: old names, or keyword arguments by position."""

    def decorate(target: Any) -> Any:
        if not isinstance(target, type):
            return _accepting(target, positional, renamed)
        for old, new in renamed.items():
            setattr(target, old, _renamed_attribute(old, new))
        return target

    return decorate


def _accepting(function: Any, positional: bool, renamed: dict[str, str]) -> Any:
    signature = inspect.signature(function)
    given, kind = list(signature.parameters.values()), inspect.Parameter
    keywords = [each.name for each in given if each.kind == kind.KEYWORD_ONLY and positional]
    count = len(given) - len(keywords)

    @functools.wraps(function)
    def released(*args: Any, **kwargs: Any) -> Any:
        if count < len(args) <= len(given):
            by_position = dict(zip(keywords, args[count:], strict=False))
            _warn(f"pass {', '.join(by_position)} to {function.__name__} by keyword")
            args, kwargs = args[:count], dict(**by_position, **kwargs)
        for old in renamed.keys() & kwargs.keys():
            _warn(f"{old} is now called {renamed[old]}")
            kwargs[renamed[old]] = kwargs.pop(old)
        return function(*args, **kwargs)

    if positional:
        given = [each.replace(kind=kind.POSITIONAL_OR_KEYWORD) for each in given]
    old_names = [kind(old, kind.KEYWORD_ONLY, default=None) for old in renamed]
    accepted = signature.replace(parameters=given + old_names)
    vars(released).update(__signature__=accepted, undecorated=function)
    return released


def _renamed_attribute(old: str, new: str) -> property:
    def read(self: Any) -> Any:
        _warn(f"{old} is now called {new}")
        return getattr(self, new)

    return property(read)


def _warn(text: str) -> None:
    warnings.warn(text, DeprecationWarning, stacklevel=3)


def released_names(path: str) -> Callable[[str], Any]:
    """Make the `__getattr__` of a released module. It imports nothing until a name is asked for."""

    def find(name: str) -> Any:
        if _homes(f"{path}.{name}"):
            return import_module(f"{path}.{name}")
        # Python asks for a folder's files by name before it imports them, and must hear "no".
        folder = vars(sys.modules[path]).get("__path__", [])
        is_file = name in {module.name for module in pkgutil.iter_modules(folder)}
        if not is_file and (name == "__all__" or not name.startswith("__")):
            names, advice = _names_of(path)
            if name == "__all__":
                return [key for key in names if not key.startswith("_")]
            if name in advice:
                _warn(f"{name} is deprecated: {advice[name]}")
            if name in names:
                return names[name]
        raise AttributeError(f"module {path!r} has no attribute {name!r}")

    return find


def _names_of(path: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return all names that the module has had, and advice on those that are retired."""
    old_paths = [old for old in _old_paths() if path in (old, _homes(old)[0])]
    homes = [path, *(home for old in old_paths for home in _homes(old))]
    names: dict[str, Any] = {}
    advice: dict[str, str] = {}
    for home in dict.fromkeys(homes):
        module, _, listed = home.partition("/")
        own = vars(import_module(module))
        for name in listed.split(",") if listed else own:
            if name not in names:
                names[name] = own[name]
                if module == "stablib.retired":
                    advice[name] = own["ADVICE"][name]
    return names, advice


def released_module(name: str) -> ModuleType:
    """Serve as the package's `__getattr__`, for `stablib.specs` after `import stablib`."""
    if name not in MOVED:
        raise AttributeError(f"module 'stablib' has no attribute {name!r}")
    return import_module(f"stablib.{name}")


@functools.cache
def stored_path(path: str) -> str:
    """Return a module's path as of release 9276303, since stored fingerprints hold that."""
    old_paths = (old for old in _old_paths() if old.count(".") > 1 and _homes(old)[0] == path)
    return next((old for old in old_paths if old.split(".")[-1] == path.split(".")[-1]), path)


def _old_paths() -> list[str]:
    return [f"stablib.{name}" for name in MOVED]


def _homes(path: str) -> list[str]:
    package, _, name = path.partition(".")
    homes = MOVED.get(name, "").split() if package == "stablib" else []
    return [f"stablib.{home}" for home in homes]


class _WithReleasedNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = released_names(module.__name__)


class ReleasedPaths(MetaPathFinder, Loader):
    """Answers for the paths in `MOVED`, and for no others."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not _homes(fullname):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:  # a folder that holds only stale bytecode has none
            spec.loader = _WithReleasedNames(fullname, spec.origin)
            return spec
        is_folder = fullname.removeprefix("stablib.") in _FORMER_FOLDERS
        return ModuleSpec(fullname, self, is_package=is_folder)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        if not hasattr(module, "__path__"):
            module = sys.modules[path] = import_module(_homes(path)[0])
        vars(module)["__getattr__"] = released_names(module.__name__)


sys.meta_path.insert(0, ReleasedPaths())
