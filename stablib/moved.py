"""Released module paths that now lie elsewhere. Programs written against them keep working."""

import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each released module, with the modules that hold its names today.
MOVED = {
    "attacks": "attacks.within_radius",
    "certificates": "certificates.radius certificates.ball certificates.lipschitz "
    "network.layers network.graph",
    "claims": "study.claims study.verdicts study.paper_b study.tables",
    "classifier": "network.classifier network.inputs network.isolation "
    "network.graph network.tracing",
    "data": "training.data",
    "distance": "attacks.distance attacks.descent attacks.projection",
    "eclipse": "certificates.eclipse",
    "experiments": "experiments.jobs",
    "geometry": "bounds.geometry",
    "gradients": "network.gradients",
    "grids": "study.grids",
    "isoperimetry": "bounds.isoperimetry",
    "lab": "lab.session study.tables",
    "layers": "network.layers network.graph",
    "lipschitz": "certificates.lipschitz certificates.operators network.graph",
    "listings": "report.listings",
    "local": "certificates.ball certificates.multipliers",
    "measurements": "study.measurements",
    "models": "training.models",
    "norms": "certificates.norms",
    "operators": "certificates.operators network.tracing",
    "optim": "training.optim",
    "parameters": "lab.parameters",
    "plots": "lab.plots",
    "profiles": "study.profiles",
    "projection": "attacks.projection",
    "rademacher": "bounds.rademacher",
    "rearranged": "network.fast_layers",
    "reference": "study.reference",
    "report": "report.pages report.notebooks",
    "runner": "report.runner",
    "slurm": "experiments.slurm",
    "specs": "training.runs",
    "store": "experiments.store",
    "sweep": "experiments.workers",
    "tracing": "network.tracing network.rules network.graph",
    "training": "training.loop training.runs",
}


def released_names(path: str) -> Callable[[str], Any]:
    """The `__getattr__` of a released module. It imports nothing until a name is asked for."""

    def find(name: str) -> Any:
        # Python asks for a folder's files by name before it imports them, and must hear "no".
        folder = vars(sys.modules[path]).get("__path__", [])
        is_file = name in {module.name for module in pkgutil.iter_modules(folder)}
        if not is_file and (name == "__all__" or not name.startswith("__")):
            homes = [import_module(f"stablib.{home}") for home in _homes(path)]
            names = {key: value for home in homes for key, value in vars(home).items()}
            names["__all__"] = [key for key in names if not key.startswith("_")]
            if name in names:
                return names[name]
        raise AttributeError(f"module {path!r} has no attribute {name!r}")

    return find


def released_module(name: str) -> ModuleType:
    """The `__getattr__` of the package, for `stablib.specs` after a bare `import stablib`."""
    if name not in MOVED:
        raise AttributeError(f"module 'stablib' has no attribute {name!r}")
    return import_module(f"stablib.{name}")


def _homes(path: str) -> list[str]:
    package, _, name = path.partition(".")
    return MOVED.get(name, "").split() if package == "stablib" else []


class ReleasedPaths(MetaPathFinder, Loader):
    """Asked last, so it answers only for paths that no longer exist."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if _homes(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        home, *others = _homes(module.__name__)
        if others:
            vars(module)["__getattr__"] = released_names(module.__name__)
        else:  # the very same module, so that setting one of its names still has an effect
            sys.modules[module.__name__] = import_module(f"stablib.{home}")
