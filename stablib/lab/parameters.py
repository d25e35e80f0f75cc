"""Notebook parameters: their names, their types, and what papermill and shells make of them."""

import ast
import difflib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar, get_type_hints

import numpy as np
import yaml
from pydantic import PositiveInt, TypeAdapter, ValidationError

from stablib.study.grids import ComplexityGrid, DataGrid, Grid, LawGrid, MLPGrid
from stablib.study.parts import PARTS
from stablib.study.profiles import default_grid
from stablib.study.sweeps import planned_runs
from stablib.training.data import DATASETS
from stablib.training.runs import MLPRun

T = TypeVar("T")
# These hold for every data set alike, since one table measures them all.
UNIFORM = {"datasets", "per_dataset", "epsilon", "test_steps", "target_accuracy"}
UNIFORM |= {
    "points",
    "protocol_points",
    "local_points",
    "strong_points",
    "other_points",
    "per_depth",
}
UNIFORM |= {"map_sizes", "map_taus", "map_rates", "map_steps", "map_short_recipe"}
UNIFORM |= {"certified_points", "train_share", "check_points", "proof_points", "distance_points"}
UNIFORM |= {"confirmation_seeds", "confirmation", "radii"}
# Far beyond any sensible run. Past them lies an allocator's error, or a wait without end.
LIMITS = {"workers": 512, "widths": 32_768, "depths": 1000, "width": 8, "epochs": 10**6}
LIMITS |= {"draws": 10**7, "dimensions": 10**5, "resolution": 10**4, "map_steps": 10**7}
LIMITS |= {"attack_steps": 10**5, "test_steps": 10**5}
MOST_VALUES = 10**9  # weights of a network, or numbers in one draw of samples


@dataclass(frozen=True)
class Settings:
    """The parameters that every notebook takes. docs/parameters.md explains them."""

    profile: Literal["quick", "cpu", "paper"] = "quick"
    device: str = "auto"
    data_dir: str | None = None
    out_dir: str | None = None
    store_dir: str | None = None
    workers: PositiveInt | None = None
    executor: Literal["local", "slurm"] = "local"
    slurm: dict[str, Any] = field(default_factory=dict)
    mixed_precision: bool | None = None
    float64: bool | None = None
    compiled: bool = False
    redraw: bool = False
    only: tuple[str, ...] = ()


def names_of(*holders: Any) -> list[str]:
    return [item.name for holder in holders for item in fields(holder)]


def parameter_names(notebook: str) -> list[str]:
    return names_of(Settings, default_grid(notebook, "quick"))


def reject_unknown(names: Collection[str], known: Collection[str], kind: str = "parameter") -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(known)}."
            raise ValueError(f"unknown {kind} {name!r}. {advice}")


def resolve(notebook: str, values: Mapping[str, Any]) -> tuple[Settings, Grid]:
    """Check the values and lay them over the profile. None leaves the profile's value."""
    settings = overridden(Settings(), values)
    reject_unknown(settings.only, list(PARTS), "part")
    grid = overridden(default_grid(notebook, settings.profile), values)
    if isinstance(grid, DataGrid):
        grid = replace(grid, per_dataset=_exceptions(grid, "per_dataset", values))
    if isinstance(grid, MLPGrid) and values.get("widths") is not None:
        grid = _proof_within_widths(grid) if values.get("proof_widths") is None else grid
    if isinstance(grid, ComplexityGrid):
        grid = replace(grid, per_depth=_exceptions(grid, "per_depth", values))
        grid = replace(grid, confirmation=_changes(grid, grid.confirmation))
        if repeated := set(grid.confirmation_seeds) & set(grid.seeds):
            raise ValueError(
                f"confirmation_seeds must be new, but seeds has {sorted(repeated)} too"
            )
        if values.get("weight_decay") is not None and values.get("least_tau") is None:
            grid = replace(grid, least_tau=0)  # a decay that the user chose is not raised
    images = [name for name, facts in DATASETS.items() if len(facts.shape) == 3]
    for name in (*getattr(grid, "datasets", ()), *getattr(grid, "per_dataset", ())):
        if name not in images:
            raise ValueError(f"there is no image data set {name!r}; choose from {images}")
    if isinstance(grid, LawGrid) and grid.draws * max(grid.dimensions) > MOST_VALUES:
        raise ValueError(f"draws × dimensions may be at most {MOST_VALUES:,}; lower one of them")
    for run in planned_runs(notebook, grid):  # building the runs checks each one
        if isinstance(run, MLPRun) and (run.depth - 1) * run.width**2 > MOST_VALUES:
            raise ValueError(f"{run} has over {MOST_VALUES:,} weights; lower widths or depths")
        if run.n is not None and not 2 <= run.n <= DATASETS[run.dataset].size:
            size = DATASETS[run.dataset].size
            raise ValueError(f"{run.dataset} allows 2 to {size} training samples, not {run.n}")
    return settings, grid


def _proof_within_widths(grid: MLPGrid) -> MLPGrid:
    """The profile's proof must not train widths that the user has left out."""
    per_dataset = {name: dict(own) for name, own in grid.per_dataset.items()}
    for own in per_dataset.values():
        if not set(own.get("proof_widths", ())) <= set(own.get("widths", grid.widths)):
            del own["proof_widths"]
    return replace(grid, per_dataset=per_dataset)


def _exceptions(grid: Grid, kind: str, values: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """Checked and parsed. The profile's own give way to a value that the user set for all."""
    own, exceptions = values.get(kind) is not None, {}
    for case, given in getattr(grid, kind).items():
        changes = _changes(grid, given)
        exceptions[case] = {k: v for k, v in changes.items() if own or values.get(k) is None}
    return exceptions


def _changes(grid: Grid, given: Mapping[str, Any]) -> dict[str, Any]:
    reject_unknown(given, [name for name in names_of(grid) if name not in UNIFORM])
    return {key: getattr(overridden(grid, given), key) for key in given}


def overridden(holder: T, values: Mapping[str, Any]) -> T:
    """A copy of a dataclass with the given values, parsed to the types of its fields."""
    types = get_type_hints(type(holder), include_extras=True)
    given = [name for name in names_of(holder) if values.get(name) is not None]
    parsed = {name: _parse(name, values[name], types[name]) for name in given}
    for name in LIMITS.keys() & parsed.keys():
        if (largest := np.max(parsed[name])) > LIMITS[name]:
            raise ValueError(f"parameter {name!r} may be at most {LIMITS[name]:,}, not {largest:,}")
    if isinstance(holder, Grid):  # a repeated width or seed would count the same run twice
        parsed |= {k: tuple(dict.fromkeys(v)) for k, v in parsed.items() if isinstance(v, tuple)}
    return replace(holder, **parsed)  # type: ignore[type-var]


def _parse(name: str, value: Any, kind: Any) -> Any:
    """Accepts what a command line delivers: "false", "1e-3", "[8, 8]", or one item for a list."""
    adapter, readings = TypeAdapter(kind), [value]
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            readings.append(yaml.safe_load(value))
    if not isinstance(readings[-1], list | tuple | dict):
        readings += [[readings[-1]]] if "tuple" in str(kind) else [str(value)]
    problem = "a truth value is not a number"
    for reading in readings:
        items = reading if isinstance(reading, list | tuple) else [reading]
        if reading is None or ("bool" not in str(kind) and any(type(i) is bool for i in items)):
            continue
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].lower()
    raise ValueError(f"parameter {name!r} cannot be {value!r}: {problem}")


def injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """The names that papermill set in this kernel. It only warns about unknown ones."""
    cells = [source for source in namespace.get("In", []) if source.startswith("# Parameters\n")]
    return [
        node.id
        for node in ast.walk(ast.parse(cells[-1] if cells else ""))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
