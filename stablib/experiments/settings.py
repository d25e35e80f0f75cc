"""Where and how runs are made, and the parsing of parameters as papermill and shells pass them."""

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar, get_type_hints

import yaml
from pydantic import PositiveInt, TypeAdapter, ValidationError
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
# Far beyond any sensible run. Past them lies an allocator's error, or a wait without end.
LIMITS = {"workers": 512, "widths": 32_768, "depths": 1000, "width": 8, "epochs": 10**6}
LIMITS |= {"draws": 10**7, "dimensions": 10**5, "resolution": 10**4}
LIMITS |= {"attack_steps": 10**5, "test_steps": 10**5, "steps": 10**7}


@dataclass(frozen=True)
class Settings:
    """The parameters that every notebook takes. docs/running.md explains them."""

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
    retrain: bool = False
    rehearsal: bool = False
    dry_run: bool = False
    only_checks: bool = False  # a dry run that builds the runs, and looks for none


def names_of(*holders: Any) -> list[str]:
    return [item.name for holder in holders for item in fields(holder)]


def reject_unknown(names: Collection[str], known: Collection[str], kind: str = "parameter") -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"There are: {', '.join(known)}."
            raise ValueError(f"unknown {kind} {name!r}. {advice}")


def overridden(holder: T, values: Mapping[str, Any]) -> T:
    """Copy a dataclass with the given values, parsed to the types of its fields."""
    types = get_type_hints(type(holder), include_extras=True)
    given = [name for name in names_of(holder) if values.get(name) is not None]
    parsed = {name: parse(name, values[name], types[name]) for name in given}
    return replace(holder, **parsed)  # type: ignore[type-var]


class _Decimal(yaml.SafeLoader):
    """YAML itself reads 064 as octal, and 1:30 in base 60."""


_Decimal.add_constructor(
    "tag:yaml.org,2002:int",
    lambda _, n: int(n.value) if n.value.lstrip("+-").isdigit() else n.value,
)


def fraction(value: Any) -> Any:
    """Turn text such as "4/255" into a number, in a list too, and leave anything else alone."""
    if isinstance(value, list | tuple):
        return [fraction(item) for item in value]
    if isinstance(value, str) and "/" in value:
        with suppress(ValueError, ZeroDivisionError):
            above, below = map(float, value.split("/"))
            return above / below
    return value


def parse(name: str, value: Any, kind: Any) -> Any:
    """Accept what a command line delivers: "false", "4/255", "[8, 8]", or one item for a list."""
    adapter, readings = TypeAdapter(kind), [value]
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            readings.append(yaml.load(value, _Decimal))
    if not isinstance(readings[-1], list | tuple | dict):
        readings += [[readings[-1]]] if re.search("tuple|list", str(kind)) else [str(value)]
    problem = "a truth value is not a number"
    for reading in [*readings, *map(fraction, readings)]:
        items = reading if isinstance(reading, list | tuple) else [reading]
        if reading is None or ("bool" not in str(kind) and any(type(i) is bool for i in items)):
            continue
        try:
            parsed = adapter.validate_python(reading)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].lower()
            continue
        if name in LIMITS and (largest := max(tree_leaves(parsed), default=0)) > LIMITS[name]:
            raise ValueError(f"parameter {name!r} may be at most {LIMITS[name]:,}, not {largest:,}")
        return parsed
    raise ValueError(f"parameter {name!r} cannot be {value!r}: {problem}")


def injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """List the names that papermill set in this kernel. It only warns about unknown ones."""
    cells = [source for source in namespace.get("In", []) if source.startswith("# Parameters\n")]
    return list(assigned(cells[-1])) if cells else []


def assigned(cell: str) -> dict[str, Any]:
    """Return the values that a cell of parameters sets."""
    exec(cell, {}, values := dict[str, Any]())
    return values
